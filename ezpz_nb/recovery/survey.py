"""Describes a rank's training state after a fault, for the kernel to compare with the other ranks'."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import torch

from ezpz_nb.compat import c10d, fsdp2
from ezpz_nb.compat.versions import changes
from ezpz_nb.dist import world
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.protocol.replies import PartView, TrainingSurvey
from ezpz_nb.recovery import parts, updates
from ezpz_nb.recovery.gradients import Marks
from ezpz_nb.recovery.names import Names
from ezpz_nb.recovery.parts import Part, Team
from ezpz_nb.recovery.registry import registry
from ezpz_nb.recovery.state import digest, sample, structure
from ezpz_nb.recovery.tensors import is_whole


class Loose(Part):
    """A module among the user's variables: those of its tensors that no other part answers for."""

    role = "module"

    def __init__(self, item: torch.nn.Module, covered: Collection[int]) -> None:
        super().__init__(item)
        self._tensors = [
            [each for each in tensors if id(each) not in covered and is_whole(each)]
            for tensors in (item.parameters(), item.buffers())
        ]

    def parameters(self) -> list[torch.Tensor]:
        return self._tensors[0]

    def state(self) -> Any:
        return [*chain(*self._tensors)]

    def samples(self) -> list[torch.Tensor]:
        return [each for tensors in self._tensors for each in sample(tensors)]


class Surveyor:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._cell = 0
        self._raised = False
        self._interlude: dict[Part, Any] | None = None  # set during a cell between a fault and its repair
        self._gradients = Marks(())
        self._fingerprints: dict[tuple[str, int], Any] = {}

    def begin_cell(self, cell: int, awaits_repair: bool) -> None:
        """Note how things stand, so that a fault's own doing can be told from what was there before."""
        if awaits_repair:  # what is known of the failed cell is still needed
            registry.cell, self._interlude = cell, {part: _progress(part) for part in registry.living(Part)}
            return
        self._cell, self._gradients, self._fingerprints = cell, Marks(()), {}
        if not registry.on:
            return
        registry.begin_cell(cell)
        updates.status.open.clear()
        for kept in registry.living(parts.Kept):
            updates.take_baseline(kept)
        # Whatever is not noted counts as changed. A spoilt device must not keep cells from running.
        with contextlib.suppress(Exception):
            unhooked = self._unhooked(Names(self.namespace)).values()
            everything = [*registry.living(parts.Optimizer), *registry.living(parts.Replicated), *unhooked]
            self._gradients = Marks(each for part in everything for each in part.parameters())
            self._fingerprints = {(part.role, id(part.item)): _fingerprint(part) for part in unhooked}

    def end_cell(self, raised: bool) -> bool:
        """Return whether the cell began any update."""
        interlude, self._interlude = self._interlude, None
        registry.cell, self._raised = 0, raised if interlude is None else self._raised
        for part, before in (interlude or {}).items():
            if part.item is not None and _progress(part) != before:
                part.baseline = ""  # so it is named, and not copied
        updates.status.open.clear()
        return any(part.torn or part.updates > part.updates_before for part in registry.living(Part))

    def parts(self, names: Names) -> dict[str, Part]:
        """Return the parts by keys that only their twins on other ranks have."""
        found: dict[str, Part] = dict(_models())
        owners = {id(model): key for key, model in found.items()}
        seen = Counter[str]()
        # Counted from the newest, since ranks differ in which older ones they have collected.
        for part in reversed(registry.living(Part)):
            if part.role == "model" or part.inside:
                continue
            stem = part.origin
            if isinstance(part, parts.Optimizer):
                trained = [owners[id(model)] for model in registry.owners(part) if id(model) in owners]
                team, together = registry.team(part)
                stem = f"{stem}:{format_ranks(team)}:{trained}"
                stem += f":{_positions(part)}" if trained and not together else ""
            seen[stem] += 1
            found[f"{part.role}:{stem}:{seen[stem]}"] = part
        return {**found, **self._unhooked(names)}

    def survey(self, compare: Collection[str]) -> TrainingSurvey:
        """`compare` has the keys of the parts whose values are to be read."""
        names = Names(self.namespace)
        found = self.parts(names)
        keys = {id(part): key for key, part in found.items()}
        views = {key: self._view(part, names, keys) for key, part in found.items()}
        for key in views.keys() & compare:
            _add_digests(views[key], found[key])
        wrappers = [model for model in registry.living(parts.Model) if not model.replicated]
        return {
            "cell": self._cell,
            "raised": self._raised,
            "mid_iteration": any(map(fsdp2.is_mid_iteration, fsdp2.roots()))
            or any(model.is_mid_iteration() for model in wrappers),
            "parts": views,
            "loaders": world.loader_positions(),
        }

    def _unhooked(self, names: Names) -> dict[str, Part]:
        """The parts that change without an update that could be counted."""
        found: dict[str, Part] = {}
        wrappers = [*registry.living(parts.Model), *registry.living(parts.Engine)]
        covered = {id(each) for wrapper in wrappers for each in wrapper.parameters()}
        for key, model in _models():
            buffers = parts.Buffers(model.item)
            if tensors := buffers.state():
                found[f"{key}|buffers"] = buffers
                covered.update(map(id, tensors))
        for part in (*registry.living(parts.Average), *registry.living(parts.Kept)):
            if isinstance(part.item, torch.nn.Module):
                covered.update(map(id, chain(part.item.parameters(), part.item.buffers())))
        for name, module in names.modules.items():
            if (loose := Loose(module, covered)).state():
                found[f"module:{name}"] = loose
        return found

    def _view(self, part: Part, names: Names, keys: dict[int, str]) -> PartView:
        team, together = _team(part)
        parameters, in_cell = part.parameters(), part.updates - part.updates_before
        trains = part.role == "optimizer" and parameters
        return {
            "name": names.of(part.item),
            "role": part.role,
            "model": names.of_module_with(parameters[0]) if trains else "",
            "team": format_ranks(team),
            "group": _group_name(team),
            "together": together,
            "leader": keys.get(id(part.leader.outermost), "") if part.leader else "",
            "updates": in_cell,
            "torn": part.torn,
            "owes": names.of(leader.item) if (leader := _owed_leader(part)) else "",
            "changed": bool(in_cell) or part.torn or self._has_changed(part),
            "gradients": self._gradients.changed(parameters),
            "mid_iteration": isinstance(part, parts.Model) and part.is_mid_iteration(),
            "structure": structure(part.state() if isinstance(part, (Loose, parts.Buffers)) else parameters),
            "digest": "",
            "baseline": "",
            "samples": ["", ""],
        }

    def _has_changed(self, part: Part) -> bool:
        if isinstance(part, (Loose, parts.Buffers)):
            return self._fingerprints.get((part.role, id(part.item))) != _fingerprint(part)
        return isinstance(part, parts.Kept) and part.baseline != updates.safe_digest(part)


def _progress(part: Part) -> tuple[int, str]:
    return part.updates, updates.safe_digest(part) if isinstance(part, parts.Kept) else ""


def _models() -> Iterator[tuple[str, parts.Replicated]]:
    groups = {group: name for name, group in c10d.groups().items()}
    for model in registry.living(parts.Replicated):
        if group := groups.get(model.item.process_group):
            yield f"{group}|{model.origin}", model


def _positions(optimizer: parts.Optimizer) -> str:
    """Which of its models' parameters an optimizer trains."""
    own = set(map(id, optimizer.parameters()))
    return digest(
        bytes(id(each) in own for model in registry.owners(optimizer) for each in model.parameters()).hex()
    )


def _team(part: Part) -> tuple[Team, bool]:
    if isinstance(part, parts.Optimizer):
        return registry.team(part)
    if isinstance(part, parts.Buffers):  # without the broadcast, each rank is meant to have its own
        return parts.team_of(part.item.process_group), not part.item.broadcast_buffers
    if isinstance(part, parts.Model):
        return part.members(), False
    return parts.team_of() if isinstance(part, parts.Kept) else frozenset(), False


def _group_name(team: Team) -> str:
    """The oldest group of just these ranks, or else the default group."""
    groups = c10d.groups()
    exact = (
        name for name, group in groups.items() if group.size() == len(team) and parts.team_of(group) == team
    )
    return next(exact, next(iter(groups), ""))


def _fingerprint(part: Part) -> tuple[int, str]:
    tensors = part.state()
    # Batch norms change their statistics without a count.
    return changes(tensors), digest(part.samples() if isinstance(part, Loose) else sample(tensors))


def _owed_leader(part: Part) -> Part | None:
    """Find the optimizer whose last update this part would have followed by now, going by its habit."""
    leader = updates.leader_of(part) if part.role in ("optimizer", "follower") and not part.nested else None
    if leader is None or leader.item is None or part.torn or leader.updates == leader.updates_before:
        return None
    if not part.updates:
        return leader if leader.updates == 1 and (part.leader or part.born == leader.born) else None
    return leader if part.timed_by is leader and 0 < part.pace == leader.updates - part.led else None


def _add_digests(view: PartView, part: Part) -> None:
    if isinstance(part, parts.Average) and part.shards():
        return
    view["digest"] = updates.safe_digest(part)
    view["baseline"] = view["digest"] if part.baseline is None else part.baseline
    if isinstance(part, parts.Optimizer):
        view["samples"] = [part.sample_digest(), digest(part.take_sample())]
