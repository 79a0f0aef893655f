"""Counts the operations that this rank begins in each process group, and closes and rebuilds the groups."""

from __future__ import annotations

import functools
import resource
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch.distributed as dist

from ezpz_nb.compat import c10d
from ezpz_nb.dist import world
from ezpz_nb.dist.devices import own_device
from ezpz_nb.dist.logs import notice
from ezpz_nb.engine.groups.agreement import Agreement
from ezpz_nb.engine.groups.gate import Gate
from ezpz_nb.engine.groups.graphs import Graphs
from ezpz_nb.engine.interrupts import Interrupts
from ezpz_nb.protocol.collective_counts import NEW_GROUP, message_channel
from ezpz_nb.protocol.errors import EzpzError

_FEW_REPAIRS = 25
_WARN_AT_SHARE = 0.75


def _warn_of_limits(groups: Collection[Any]) -> None:
    advice = "Run %ezpz_cluster restart --keep-variables"
    if groups and (left := min(map(c10d.renewals_left, groups))) <= _FEW_REPAIRS:
        notice(f"Repairs that torch still allows: {left}. After those, a fault costs collectives. {advice}.")
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit > 0 and psutil.Process().num_fds() > _WARN_AT_SHARE * limit:
        notice(
            f"Over {_WARN_AT_SHARE:.0%} of this rank's {limit} file descriptors are in use, and a repair "
            f"fails without free ones. {advice}, or raise `ulimit -n`."
        )


class _Corrections:
    """Corrects torch's count of a group's operations, which includes calls that only some members make."""

    def __init__(self) -> None:
        self.excess = 0  # how much of torch's count comes from such calls
        self.messages: Counter[tuple[int, int]] = Counter()  # by sender and receiver
        self.connected_peers = {dist.get_rank()}  # with which this rank has a communicator for messages


class Groups:
    """What a rank has when recovery is off. It knows of no group, and changes nothing in torch."""

    def counts(self) -> dict[str, int]:
        return {}

    def programs_counts(self) -> dict[str, int]:
        """As `counts`, without the operations that closing a group has added."""
        counts = self.counts()
        for name, group in c10d.groups().items() if c10d.added_by_closing else ():
            if name in counts:
                counts[name] -= c10d.added_by_closing.get(group, 0)
        return counts

    def refusal(self) -> str:
        """Say why the ranks that wait for others cannot be freed, or return "" if they can."""
        return "recovery is off"

    def close(self, names: Collection[str] | None) -> None:
        pass

    def any_asynchronous(self) -> bool:
        return False

    def any_aborted(self) -> bool:
        return False

    def is_voting(self) -> bool:
        return False

    def adopt_all(self) -> None:
        pass


class WatchedGroups(Groups):
    """This rank's process groups, with recovery on."""

    def __init__(self, interrupts: Interrupts, check_collectives: bool) -> None:
        self._interrupts = interrupts
        self._checked = check_collectives
        self._store = world.default_store()
        self._gate = Gate(self._store, interrupts)
        self.agreement = Agreement(self._store, interrupts)
        self._corrections: WeakKeyDictionary[Any, _Corrections] = WeakKeyDictionary()
        self._countable: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._rank = dist.get_rank()
        self._aborted = False
        self._graphs = Graphs(own_device(), self.counts)
        c10d.around_group_creation(self._create)
        c10d.split_with_new_group()
        for method in ("send", "recv", "recv_anysource", "monitored_barrier"):
            self._count_calls(method)
        self.adopt_all()

    def counts(self) -> dict[str, int]:
        counts = {NEW_GROUP: c10d.group_count()}
        for name, group in self._counted().items():
            counts[name] = c10d.operations_begun(group)
            if corrections := self._corrections.get(group):
                counts[name] -= corrections.excess
                for ends, count in list(corrections.messages.items()):
                    counts[message_channel(name, *ends)] = count
        for channel, count in self._graphs.replayed.items():
            if channel in counts:  # its group may have been destroyed
                counts[channel] += count
        return counts

    def refusal(self, names: Collection[str] | None = None) -> str:
        for group in self._chosen(names).values():
            if problem := c10d.why_unclosable(group):
                return problem
        return ""

    def close(self, names: Collection[str] | None) -> None:
        """Free the ranks that wait in the named groups; None means all. Called on a side thread."""
        if refusal := self.refusal(names):
            raise EzpzError(refusal)
        if names is None or NEW_GROUP in names:
            self._gate.closed = True
        if names is None:
            self.agreement.abandon_all()
            self._aborted = True
        c10d.close(list(self._chosen(names).values()))

    def reopen_gate(self, generation: int) -> None:
        self._gate.reopen(generation)
        self._aborted = False

    def any_asynchronous(self) -> bool:
        return any(map(c10d.is_asynchronous, self._chosen(None).values()))

    def any_aborted(self) -> bool:
        return self._aborted or any(map(c10d.has_failed, self._chosen(None).values()))

    def is_voting(self) -> bool:
        return self.agreement.waiting

    def rebuild(self, names: Collection[str] | None, group_count: int) -> None:
        """Make closed groups work again. All ranks call this with the same arguments."""
        c10d.set_group_count(group_count)
        if names is None:
            self._graphs.note_repair()
        for name, group in self._chosen(names).items():
            self._gate.meet(f"repair/{name}", group.size())
            self._renew(name, group)
            c10d.connect(group)
        _warn_of_limits(self._chosen(names).values())

    def adopt_all(self) -> None:
        """Connect the groups that were made without the engine, and check their collectives if that is on."""
        for name, group in self._chosen(None).items():
            self._adopt(name, group)

    def _counted(self) -> dict[str, Any]:
        return {name: group for name, group in c10d.groups().items() if self._is_counted(group)}

    def _is_counted(self, group: Any) -> bool:
        if group not in self._countable:
            self._countable[group] = not c10d.why_uncounted(group)
        return self._countable[group]

    def _chosen(self, names: Collection[str] | None) -> dict[str, Any]:
        """Return the named groups that are counted and have more than one rank. None means all names."""
        return {
            name: group
            for name, group in self._counted().items()
            if group.size() > 1 and (names is None or name in names)
        }

    def _adopt(self, name: str, group: Any) -> None:
        if self._checked:
            self._renew(name, group)
        c10d.connect(group)

    def _renew(self, name: str, group: Any) -> None:
        prefix = f"ezpz_nb/renewed/{self._gate.generation}/{name}"
        c10d.renew(group, dist.PrefixStore(prefix, self._store), self._checked)
        self._corrections.pop(group, None)
        c10d.added_by_closing.pop(group, None)

    def _create(self, create: Callable[[], Any], new: c10d.NewGroup) -> Any:
        if self._rank not in new.members and not new.splits:
            return create()
        if new.splits:
            name, size = "split", dist.get_world_size()
        else:
            name, size = new.name, len(new.members)
        with self._interrupts.postponed():
            self._gate.meet(name, size)
            created = create()
            if self._rank in new.members:
                self._adopt_new(new, created[0])
        return created

    def _adopt_new(self, new: c10d.NewGroup, group: Any) -> None:
        reported_at_start = c10d.why_unclosable(dist.group.WORLD)
        if self._is_counted(group):
            self._adopt(new.name, group)
        problem = c10d.why_uncounted(group) or c10d.why_unclosable(group)
        is_new_problem = problem and problem != reported_at_start
        if is_new_problem and group.size() > 1 and self._rank == min(new.members):
            notice(f"{problem}, so a fault that leaves a rank waiting may take restart --keep-variables.")

    def _count_calls(self, method: str) -> None:
        """Wrap a method of ProcessGroup that torch's count of operations gets wrong."""
        original = getattr(dist.ProcessGroup, method)

        @functools.wraps(original)
        def counted(group: Any, *arguments: Any, **options: Any) -> Any:
            if not self._is_counted(group):
                return c10d.pass_on(original, group, *arguments, **options)
            corrections = self._corrections.setdefault(group, _Corrections())
            before = c10d.operations_begun(group)
            if method == "monitored_barrier":  # one collective, which torch counts as messages or not at all
                corrections.excess -= 1
            try:
                if method in ("send", "recv") and len(arguments) > 1 and isinstance(arguments[1], int):
                    peer = dist.get_global_rank(group, arguments[1])
                    ends = (self._rank, peer) if method == "send" else (peer, self._rank)
                    corrections.messages[ends] += 1
                    is_first_message = peer not in corrections.connected_peers
                    if is_first_message and c10d.connects_pairs(group, arguments[0][0]):
                        # Creating the pair's communicator blocks, as creating a group does.
                        with self._interrupts.postponed():
                            self._gate.meet(f"pair/{group.group_name}/{sorted(ends)}", 2)
                            corrections.connected_peers.add(peer)
                            return c10d.pass_on(original, group, *arguments, **options)
                return c10d.pass_on(original, group, *arguments, **options)
            finally:
                corrections.excess += c10d.operations_begun(group) - before

        setattr(dist.ProcessGroup, method, counted)
