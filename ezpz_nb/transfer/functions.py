"""Moves a function from a cell so that it reads the receiver's variables.

Of the globals that it reads, those that the receiver lacks travel with it. The rest are only compared.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from ezpz_nb.system.shell import current_shell
from ezpz_nb.transfer import fingerprints, sources
from ezpz_nb.transfer.fingerprints import CACHED
from ezpz_nb.transfer.instances import listed

SCOPE = object()  # stands for the receiver's Scope
_PER_RANK = frozenset({"rank", "local_rank", "world_size", "device"})
_CODE = (FunctionType, type, CACHED, functools.partial)
_ABSENT = object()


@dataclass(frozen=True)
class Terms:
    """What the sender must know of the receiver."""

    names: Callable[[], Collection[str]] = tuple  # of its variables; asked for only if code reads any
    assigns: bool = True  # if not, a function outside a class keeps globals of its own, such as its `rank`


@dataclass(frozen=True)
class Within:
    """Marks where a global begins in the pickle, or with no name where it ends, so an error can name it."""

    name: str = ""

    def note(self, trail: list[str]) -> None:
        trail[:] = [*trail, self.name] if self.name else trail[:-1]


class _Call:
    """Arrives as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Sender:
    def __init__(self, cells: Mapping[str, Any], values: Mapping[str, Any], terms: Terms) -> None:
        self.trail: list[str] = []  # the globals that are being pickled, outermost first
        self._cells, self._values, self._assigns = cells, values if terms.assigns else {}, terms.assigns
        self._theirs = functools.cache(terms.names)
        self._source_of = functools.cache(sources.source_of)
        self._seen: set[str] = set()
        self._methods: set[FunctionType] = set()

    def note_class(self, cls: type) -> None:
        if not self._assigns:
            self._methods.update(fingerprints.summarize(cls).functions)

    def reduce(self, function: FunctionType, reduced: Any) -> Any:
        """Improve on cloudpickle's `reduced`."""
        make, (code, *rest), (attributes, slots), _, _, setter = reduced
        code = _Call(sources.with_source, code, *self._source_of(code.co_filename))
        joins = self._assigns or self.trail or function in self._methods
        if function.__globals__ is not self._cells or not joins:
            return make, (code, *rest), *reduced[2:]
        reads = list(self._reads([function]))
        state = (setter, (attributes, {**slots, "__globals__": {}}), reads)
        return _make, (SCOPE, code, rest[1:]), state, None, None, _fill

    def _reads(self, functions: Iterable[FunctionType]) -> Iterator[Any]:
        for function in functions:
            if function.__globals__ is self._cells:
                for name in fingerprints.global_names(function.__code__):
                    if name not in self._seen and (name in self._values or name in self._cells):
                        yield _Read(self, function.__qualname__, name)

    def steps(self, reader: str, name: str) -> list[Any]:
        """What the receiver needs for one global."""
        if name in self._seen:
            return []
        self._seen.add(name)
        value = self._values[name] if name in self._values else self._cells[name]
        brought = [Within(name), _Call(Scope.lend, SCOPE, name, value), Within()]
        if name in self._values:
            return brought
        if name in self._theirs() and _is_given(name, value):
            return []
        summary = fingerprints.summarize(value)
        compared = _Call(Scope.compare, SCOPE, reader, name, summary.digest)
        if name not in self._theirs():
            return [*brought, compared]
        # A helper that stays behind may call one that has changed, or read what the receiver lacks.
        return [compared, *self._reads(summary.functions if issubclass(type(value), _CODE) else ())]


class _Read:
    """Worked out when the pickler reaches it, so that a global comes ahead of the first code to need it."""

    def __init__(self, sender: Sender, reader: str, name: str) -> None:
        self._steps = functools.partial(sender.steps, reader, name)

    def __reduce__(self) -> Any:
        return len, (self._steps(),)


def _is_given(name: str, value: Any) -> bool:
    """Python and IPython give each process its own."""
    shell = current_shell()
    return name.startswith("__") or bool(shell and shell.user_ns_hidden.get(name, _ABSENT) is value)


def _make(scope: Scope, code: CodeType, rest: list[Any]) -> FunctionType:
    return FunctionType(code, scope.namespace, *rest)


def _fill(function: FunctionType, state: tuple[Any, Any, Any]) -> None:
    setter, own, _reads = state
    kept = {name: each for name in ["__builtins__"] if (each := function.__globals__.get(name))}
    setter(function, own)
    function.__globals__.update(kept)


def cached(function: FunctionType, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)


class Scope:
    """The receiver's side."""

    def __init__(self, namespace: dict[str, Any], assigned: Collection[str], on_rank: bool) -> None:
        self.namespace, self._assigned, self._on_rank = namespace, assigned, on_rank
        self._brought: dict[str, Any] = {}
        self._covered: dict[str, Any] = {}
        self._digests: dict[str, list[str | None]] = {}  # one from each sender
        self._readers: dict[str, str] = {}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Unpickling runs code, such as `__setstate__`, that needs its globals before they are committed."""
        try:
            yield
        finally:
            for name, value in self._covered.items():
                if value is _ABSENT:
                    self.namespace.pop(name, None)
                else:
                    self.namespace[name] = value
            self._covered = {}

    def lend(self, name: str, value: Any) -> None:
        if name in self._assigned or name not in self.namespace:
            self._brought.setdefault(name, value)
            self._covered.setdefault(name, self.namespace.get(name, _ABSENT))
            self.namespace[name] = value

    def compare(self, reader: str, name: str, digest: str | None) -> None:
        if not (self._on_rank and name in _PER_RANK):
            self._digests.setdefault(name, []).append(digest)
            self._readers.setdefault(name, reader)

    def fill(self) -> dict[str, Any]:
        """Set the names that are lacking, and return them."""
        filled = {name: value for name, value in self._brought.items() if name not in self.namespace}
        self.namespace.update(filled)
        self._brought = {}
        return filled

    def notices(self, filled: Collection[str], covered: Collection[str]) -> Iterator[str]:
        """Other lines speak for the names in `covered`."""
        here, there = ("the ranks'", "the notebook's") if self._on_rank else ("the notebook's", "the ranks'")
        differing, large, uneven = [], [], []
        for name, digests in self._digests.items():
            if name in covered or name not in self.namespace:
                continue
            if name in filled:
                uneven += [name] * (len(digests) > 1 and (None in digests or len(set(digests)) > 1))
            elif None in digests or (ours := fingerprints.summarize(self.namespace[name]).digest) is None:
                large.append(name)
            elif set(digests) != {ours}:
                differing.append(name)
        for names, how in ((differing, "different from"), (large, "too large to compare with")):
            if names:
                magic = f"%ezpz_{'push' if self._on_rank else 'pull'} {' '.join(names)}"
                yield (
                    f"{self._read(f'{here} own', names)}, which {'is' if len(names) == 1 else 'are'} {how} "
                    f"{there}: {magic} brings {there}."
                )
        if uneven:
            yield self._read("the first rank's", uneven) + " here, and that of other ranks may differ."

    def _read(self, whose: str, names: list[str]) -> str:
        readers = dict.fromkeys(self._readers[name] for name in names)
        return f"{listed(readers)} {'reads' if len(readers) == 1 else 'read'} {whose} {listed(names)}"
