"""Rebuilds the variables that `packing.py` has packed, in the memory into which they were received."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from ezpz_nb.compat.storage import typed
from ezpz_nb.state import hook_ids
from ezpz_nb.state.pickling import Unpickler
from ezpz_nb.transfer import functions
from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.memory import PlacedView
from ezpz_nb.transfer.packing import naming_errors


class ReceivedVariable(NamedTuple):
    body: bytearray
    buffers: list[bytearray]
    storages: list[Any]


def unpack(received: Mapping[str, ReceivedVariable], arrival: Arrival) -> dict[str, Any]:
    views: dict[int, PlacedView] = {}
    next_hook_id = 0
    for name, variable in received.items():
        with naming_errors(name, "received"):
            own_views, next_hook_id = pickle.loads(variable.buffers[0])
        views.update(own_views)
    unpacker = _Unpacker(list(received.values()), views, arrival)
    values = {}
    with arrival.scope.loading():
        for name in received:
            with naming_errors(name, "received", unpacker.trail):
                values[name] = unpacker.load()
    hook_ids.reserve(next_hook_id)
    return values


class _Unpacker(Unpickler):
    def __init__(
        self, variables: list[ReceivedVariable], views: dict[int, PlacedView], arrival: Arrival
    ) -> None:
        bodies = io.BufferedReader(_Concatenated([variable.body for variable in variables]))
        super().__init__(
            bodies, buffers=[buffer for variable in variables for buffer in variable.buffers[1:]]
        )
        self.trail: list[str] = []
        self._storages = [variable.storages for variable in variables]
        self._views, self._arrival = views, arrival

    def persistent_load(self, key: Any) -> Any:
        kind, *details = key
        if kind == "storage":
            variable, index, dtype = details
            return typed(self._storages[variable][index], dtype)
        if kind == "view":
            return self._views[details[0]].tensor(self._storages)
        if kind == "whole":
            return self._arrival.wholes[details[0]].detach()
        if kind == "within":
            return functions.Within(*details).note(self.trail)
        return self._arrival if kind == "arrival" else self._arrival.scope


class _Concatenated(io.RawIOBase):
    """Reads several buffers as one file. BytesIO would copy them first."""

    def __init__(self, buffers: list[Any]) -> None:
        self._unread = [memoryview(buffer) for buffer in reversed(buffers)]

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._unread:
            return 0
        buffer = self._unread.pop()
        size = min(len(target), len(buffer))
        target[:size] = buffer[:size]
        if size < len(buffer):
            self._unread.append(buffer[size:])
        return size
