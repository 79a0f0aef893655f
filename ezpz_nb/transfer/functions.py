"""Moves a function from a cell so that it reads the receiver's variables.

Of the globals that it reads, those which the receiver lacks travel with it. The others are only compared.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from ezpz_nb.state import code
from ezpz_nb.state.digests import summarize
from ezpz_nb.state.pickling import Call, Globals
from ezpz_nb.state.walking import is_a
from ezpz_nb.system.shell import current_shell
from ezpz_nb.transfer.instances import listed

SCOPE = object()  # stands in a pickle for the receiver's Scope
_PER_RANK = frozenset({"rank", "local_rank", "world_size", "device"})
_CODE = (FunctionType, type, code.CachedFunction, functools.partial)
_ABSENT = object()


@dataclass(frozen=True)
class Destination:
    """What the sender must know about the receiver."""

    list_names: Callable[[], Collection[str]] = tuple  # of its variables; called only if code reads any
    # Whether the values become variables there. If not, a function that is no method takes a copy of its
    # globals along, so that it still reads the sender's `rank`, for example.
    assigns: bool = True


@dataclass(frozen=True)
class Within:
    """Marks in the pickle where a global begins, so that an error can name it. With no name, it ends."""

    name: str = ""

    def note(self, trail: list[str]) -> None:
        if self.name:
            trail.append(self.name)
        elif trail:
            trail.pop()


class Sender:
    def __init__(self, cells: Mapping[str, Any], values: Mapping[str, Any], destination: Destination) -> None:
        self.trail: list[str] = []  # the globals that are being pickled, outermost first
        self._cells, self._assigns = cells, destination.assigns
        self._assigned = values if destination.assigns else {}
        self._receivers_names = functools.cache(destination.list_names)
        self._handled: set[str] = set()
        self._methods: set[FunctionType] = set()

    def note_class(self, cls: type) -> None:
        if not self._assigns:
            self._methods.update(summarize(cls).functions)

    def globals_of(self, function: FunctionType) -> Globals | None:
        """Return None if the function is not to read the receiver's variables."""
        if function.__globals__ is not self._cells:
            return None
        if not (self._assigns or self.trail or function in self._methods):
            return None
        to_load = (code.submodules_read_by(function), *self._reads([function]))
        return Globals(Call(getattr, SCOPE, "namespace"), to_load)

    def _reads(self, functions: Iterable[FunctionType]) -> Iterator[_Read]:
        for function in functions:
            if function.__globals__ is self._cells:
                for name in code.global_names(function.__code__):
                    if name not in self._handled and (name in self._assigned or name in self._cells):
                        yield _Read(self, function.__qualname__, name)

    def what_to_send(self, reader: str, name: str) -> list[Any]:
        """Return what the receiver must unpickle for one global that the function `reader` reads."""
        if name in self._handled:
            return []
        self._handled.add(name)
        value = self._assigned[name] if name in self._assigned else self._cells[name]
        bring = [Within(name), Call(Scope.lend, SCOPE, name, value), Within()]
        if name in self._assigned:
            return bring
        if name in self._receivers_names() and _is_set_in_each_process(name, value):
            return []
        summary = summarize(value)
        compare = Call(Scope.compare, SCOPE, reader, name, summary.digest)
        if name not in self._receivers_names():
            return [*bring, compare]
        # A helper that stays behind may call one that has changed, or read what the receiver lacks.
        helpers = summary.functions if is_a(value, _CODE) else []
        return [compare, *self._reads(helpers)]


class _Read:
    """Worked out when the pickler reaches it, so that a global comes before the first code to need it."""

    def __init__(self, sender: Sender, reader: str, name: str) -> None:
        self._what_to_send = functools.partial(sender.what_to_send, reader, name)

    def __reduce__(self) -> Any:
        return list, (self._what_to_send(),)


def _is_set_in_each_process(name: str, value: Any) -> bool:
    """Whether Python or IPython has set this variable."""
    shell = current_shell()
    is_ipythons = shell is not None and shell.user_ns_hidden.get(name, _ABSENT) is value
    return name.startswith("__") or is_ipythons


class Scope:
    """The receiver's side."""

    def __init__(self, namespace: dict[str, Any], assigned: Collection[str], on_rank: bool) -> None:
        self.namespace, self._assigned, self._on_rank = namespace, assigned, on_rank
        self._brought: dict[str, Any] = {}
        self._before_lending: dict[str, Any] = {}
        self._digests: dict[str, list[str | None]] = {}  # one from each sender
        self._readers: dict[str, str] = {}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Unpickling runs code, such as `__setstate__`, that needs its globals before they are committed."""
        try:
            yield
        finally:
            for name, value in self._before_lending.items():
                if value is _ABSENT:
                    self.namespace.pop(name, None)
                else:
                    self.namespace[name] = value
            self._before_lending = {}

    def lend(self, name: str, value: Any) -> None:
        """Set a global until the loading ends."""
        if name in self._assigned or name not in self.namespace:
            self._brought.setdefault(name, value)
            self._before_lending.setdefault(name, self.namespace.get(name, _ABSENT))
            self.namespace[name] = value

    def compare(self, reader: str, name: str, digest: str | None) -> None:
        if not (self._on_rank and name in _PER_RANK):
            self._digests.setdefault(name, []).append(digest)
            self._readers.setdefault(name, reader)

    def set_lacking(self) -> dict[str, Any]:
        """Set the globals that came along and that the receiver lacks, and return them."""
        lacking = {name: value for name, value in self._brought.items() if name not in self.namespace}
        self.namespace.update(lacking)
        self._brought = {}
        return lacking

    def notices(self, newly_set: Collection[str], mentioned: Collection[str]) -> Iterator[str]:
        """Other notices speak about the names in `mentioned`."""
        differing, too_large, uneven = [], [], []
        for name, digests in self._digests.items():
            if name in mentioned or name not in self.namespace:
                continue
            if name in newly_set:
                if len(digests) > 1 and (None in digests or len(set(digests)) > 1):
                    uneven.append(name)
                continue
            own_digest = None if None in digests else summarize(self.namespace[name]).digest
            if own_digest is None:
                too_large.append(name)
            elif set(digests) != {own_digest}:
                differing.append(name)

        if self._on_rank:
            here, there, magic = "the ranks'", "the notebook's", "%ezpz_push"
        else:
            here, there, magic = "the notebook's", "the ranks'", "%ezpz_pull"
        for names, how in ((differing, "different from"), (too_large, "too large to compare with")):
            if names:
                verb = "is" if len(names) == 1 else "are"
                reads = self._who_reads(f"{here} own", names)
                yield f"{reads}, which {verb} {how} {there}: {magic} {' '.join(names)} brings {there}."
        if uneven:
            yield self._who_reads("the first rank's", uneven) + " here, and that of other ranks may differ."

    def _who_reads(self, whose: str, names: list[str]) -> str:
        readers = dict.fromkeys(self._readers[name] for name in names)
        verb = "reads" if len(readers) == 1 else "read"
        return f"{listed(readers)} {verb} {whose} {listed(names)}"
