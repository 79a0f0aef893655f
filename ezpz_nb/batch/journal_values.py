"""How the journal digests and pickles values. No other module of `batch` does either."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import IO, Any

import xxhash

from ezpz_nb.state.code import is_from_cells
from ezpz_nb.state.digests import summarize
from ezpz_nb.state.pickling import Globals, Pickler, Unpickler
from ezpz_nb.state.walking import is_a


def digest_of_value(value: Any) -> str | None:
    """Return None for a value that is too large to compare."""
    return summarize(value).digest


def digest_of_cell(source: str, ranks: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii((source, ranks)).encode())


def dump(value: Any, file: IO[bytes], namespace: dict[str, Any], before: Mapping[str, Any]) -> None:
    """`namespace` is the notebook's, and `before` a copy of it from before the call that gave the value."""
    _JournalPickler(file, namespace, before).dump(value)


def load(file: IO[bytes], namespace: dict[str, Any]) -> Any:
    return _JournalUnpickler(file, namespace).load()


class _JournalPickler(Pickler):
    """The notebook's own classes and globals go by name, since the next job makes them again."""

    def __init__(self, file: Any, namespace: dict[str, Any], before: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._namespace = namespace
        self._names = {
            id(value): name
            for name, value in before.items()
            if is_a(value, type) and is_from_cells(value) and value.__name__ == name
        }

    def persistent_id(self, value: Any) -> str | None:
        return "" if value is self._namespace else self._names.get(id(value))

    def globals_of(self, function: types.FunctionType) -> Globals:
        if function.__globals__ is self._namespace:
            return Globals(self._namespace)
        return super().globals_of(function)


class _JournalUnpickler(Unpickler):
    def __init__(self, file: Any, namespace: dict[str, Any]) -> None:
        super().__init__(file)
        self._namespace = namespace

    def persistent_load(self, name: str) -> Any:
        return self._namespace[name] if name else self._namespace
