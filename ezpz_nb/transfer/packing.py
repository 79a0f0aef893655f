"""Turns a variable into a small pickle and the large buffers that it points to, and back."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle

from ezpz_nb.compat.storage import storage_key, storage_of, typed
from ezpz_nb.job.hosts.resources import available_memory
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.transfer import classes, tensors
from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.fingerprints import fingerprint, is_hook, look_up, own_attributes

_ARRIVAL = object()  # stands for the receiver's Arrival


@dataclass(frozen=True)
class Parcel:
    """One variable. `buffers` and `storages` are the variable's own memory, not copies."""

    name: str
    body: memoryview
    buffers: list[memoryview]
    storages: list[memoryview]


class _Packer(cloudpickle.Pickler):
    def __init__(self, make_whole: Callable[[Any], Any], with_outer: bool) -> None:
        self.has_outer = False
        self._with_outer = with_outer
        self.body = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.storages: dict[int, tuple[int, Any]] = {}
        self._make_whole = make_whole
        self._with_torch = "torch" in sys.modules
        super().__init__(self.body, protocol=5, buffer_callback=self.buffers.append)

    def persistent_id(self, value: Any) -> Any:
        if value is _ARRIVAL:
            return "arrival"
        found = storage_of(value) if self._with_torch and "Storage" in type(value).__name__ else None
        if found is None:
            return None
        storage, dtype = found
        index, _ = self.storages.setdefault(storage_key(storage), (len(self.storages), storage))
        return index, dtype

    def reducer_override(self, value: Any) -> Any:
        reduced = tensors.reduce(value, self._make_whole) if self._with_torch else NotImplemented
        if reduced is NotImplemented:
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return classes.reduce_marker(value)
        parts = classes.take_apart(value, reduced)
        return self._reduce_class(value, parts) if parts else reduced

    def _reduce_class(self, cls: type, parts: classes.Parts) -> Any:
        cells, name = vars(sys.modules["__main__"]), cls.__qualname__
        is_current = look_up(cells, name) is cls
        token = classes.origin_of(cls).token
        sent = classes.Description(token, cls.__module__, name, cls.__bases__, fingerprint(cls), is_current)
        # pickle finds a nested class through the outer one.
        outer = cells[name.partition(".")[0]] if self._with_outer and is_current and "." in name else None
        self.has_outer |= outer is not None
        setter, attributes, members = parts.content
        own = own_attributes(cls)  # the receiver puts on hooks of its own
        attributes = {
            key: own[key] if is_hook(each) else each
            for key, each in attributes.items()
            if key in own or not is_hook(each)
        }
        state = (_ARRIVAL, (setter, attributes, members), outer)
        return Arrival.build, (_ARRIVAL, sent, parts.frame), state, None, None, Arrival.fill

    def pack(self, name: str, value: Any) -> Parcel:
        # Functions from cells share one dict of globals, which the receiver may add to.
        shared_globals = self.globals_ref.setdefault(
            id(vars(sys.modules["__main__"])), {"__name__": "__main__"}
        )
        self.dump((shared_globals, value))
        storages = [tensors.view_of(storage.cpu()) for _, storage in self.storages.values()]
        return Parcel(name, self.body.getbuffer(), [buffer.raw() for buffer in self.buffers], storages)


@contextmanager
def blaming(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except tensors.Sharded:
        raise
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise UsageError(f"`{name}` cannot be {action}: {reason}. Nothing was changed.") from None


def check_room(name: str, size: int) -> None:
    free = available_memory()
    if size > free:
        raise UsageError(
            f"`{name}` needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB of memory is free: "
            "move a part of it, or go through a file. Nothing was changed."
        )


def _pack(namespace: Mapping[str, Any], name: str, make_whole: Callable[[Any], Any]) -> Parcel:
    if name not in namespace:
        raise UsageError(f"There is no variable `{name}`. Nothing was changed.")
    with blaming(name, "sent"):
        packer = _Packer(make_whole, with_outer=True)
        try:
            return packer.pack(name, namespace[name])
        except Exception:
            if not packer.has_outer:
                raise
        return _Packer(make_whole, with_outer=False).pack(name, namespace[name])


def _refuse(shard: Any) -> Any:
    raise tensors.Sharded


def _nothing(shard: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=shard.dtype)


def pack(namespace: Mapping[str, Any], names: Sequence[str], gather: bool = False) -> list[Parcel]:
    """With `gather`, this is a collective: the other ranks call `help_gather`."""
    return [
        _pack(namespace, name, (lambda shard: shard.full_tensor().cpu()) if gather else _refuse)
        for name in names
    ]


def _shards(namespace: Mapping[str, Any], name: str) -> list[Any]:
    found: list[Any] = []
    _pack(namespace, name, lambda shard: found.append(shard) or _nothing(shard))  # type: ignore[func-returns-value]
    return found


def list_shards(namespace: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    """Describe the sharded tensors in these variables. Ranks must agree on this before they gather."""
    described = []
    for name in names:
        shards = _shards(namespace, name)
        check_room(name, sum(shard.numel() * shard.element_size() for shard in shards))
        described += [[name, list(shard.shape), str(shard.placements)] for shard in shards]
    return described


def help_gather(namespace: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in names:
        for shard in _shards(namespace, name):
            shard.full_tensor()


def unpack(
    body: Any, buffers: list[Any], storages: list[Any], defaults: Mapping[str, Any], arrival: Arrival
) -> Any:
    """Rebuild a value. Its functions find in `defaults` the global names that did not come with them."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return arrival if key == "arrival" else typed(storages[key[0]], key[1])

    shared_globals, value = Unpacker(_Reader(body), buffers=buffers).load()
    for name, default in defaults.items():
        shared_globals.setdefault(name, default)
    return value


class _Reader(io.BufferedReader):
    """Reads a buffer as a file. BytesIO would copy it first."""

    class Raw(io.RawIOBase):
        def __init__(self, data: Any) -> None:
            self._rest = memoryview(data)

        def readable(self) -> bool:
            return True

        def readinto(self, target: Any) -> int:
            size = min(len(target), len(self._rest))
            target[:size], self._rest = self._rest[:size], self._rest[size:]
            return size

    def __init__(self, data: Any) -> None:
        super().__init__(self.Raw(data))
