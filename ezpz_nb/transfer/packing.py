"""Turns variables into small pickles and the large buffers that they point to, and back.

The pickles of one move share a memo, so an object that several variables hold arrives as one.
"""

from __future__ import annotations

import io
import itertools
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle

from ezpz_nb.compat.storage import storage_key, storage_of, typed
from ezpz_nb.job.hosts.resources import available_memory
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.transfer import classes, functions, tensors
from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.fingerprints import CACHED, fingerprint, is_hook, look_up, own_attributes
from ezpz_nb.transfer.functions import Terms
from ezpz_nb.transfer.memory import Layout, Memory
from ezpz_nb.transfer.shards import Layouts, shard_of

_ARRIVAL = object()  # stands for the receiver's Arrival
_ALWAYS_FITS = 1 << 20  # bytes; asking the system would take longer than moving them


@dataclass(frozen=True)
class Parcel:
    """One variable. `buffers` and `storages` are its own memory, but for the first buffer: its layouts."""

    name: str
    body: memoryview
    buffers: list[memoryview]
    storages: list[memoryview]


@dataclass(frozen=True)
class Order:
    """What to pack."""

    namespace: Mapping[str, Any]
    names: Sequence[str]
    terms: Terms
    cells: Mapping[str, Any]  # the globals of the sender's cells


@dataclass(frozen=True)
class _LeftOut:
    """Stands for a sharded tensor that the receiver puts together itself."""

    entry: int


class _Packer(cloudpickle.Pickler):
    def __init__(
        self, order: Order, layouts: Layouts, make_whole: Callable[[str, Any], Any], bare: Collection[str]
    ) -> None:
        """The variables in `bare` leave the outer classes of their nested ones behind."""
        self.name, self.has_outer = "", False  # of the variable that is being packed
        self._layouts = layouts
        self._values = {name: self._layouts.in_place_of(order.namespace[name]) for name in order.names}
        self._make_whole, self._bare = make_whole, bare
        self._functions = functions.Sender(order.cells, self._values, order.terms)
        self._memory, self._variable = Memory(len(self._values)), 0
        self._body = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        self._with_torch = "torch" in sys.modules
        super().__init__(self._body, protocol=5, buffer_callback=self._buffers.append)

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is object:
            return ("arrival",) if value is _ARRIVAL else ("scope",) if value is functions.SCOPE else None
        if kind is tensors.View:
            return "view", self._memory.defer(value.tensor, self._variable)
        if kind is _LeftOut:
            return "whole", value.entry
        if kind is functions.Within:
            value.note(self._functions.trail)
            return "within", value.name
        found = storage_of(value) if self._with_torch and "Storage" in kind.__name__ else None
        return found and ("storage", *self._memory.add(found[0], self._variable), found[1])

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CACHED and value.__module__ == "__main__":
            return functions.cached, (value.__wrapped__, value.cache_parameters())
        reduced = tensors.reduce(value, self._whole, self._layouts) if self._with_torch else NotImplemented
        if reduced is NotImplemented:
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return classes.reduce_marker(value)
        if type(value) is FunctionType:
            return self._functions.reduce(value, reduced)
        parts = classes.take_apart(value, reduced)
        return self._reduce_class(value, parts) if parts else reduced

    def _whole(self, shard: Any) -> Any:
        return self._make_whole(self.name, shard)

    def _reduce_class(self, cls: type, parts: classes.Parts) -> Any:
        cells, name = vars(sys.modules["__main__"]), cls.__qualname__
        is_current = look_up(cells, name) is cls
        token = classes.origin_of(cls).token
        sent = classes.Description(token, cls.__module__, name, cls.__bases__, fingerprint(cls), is_current)
        # pickle finds a nested class through the outer one.
        with_outer = self.name not in self._bare and is_current and "." in name
        outer = cells[name.partition(".")[0]] if with_outer else None
        self._functions.note_class(cls)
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

    def pack(self) -> list[Parcel]:
        ends = [(0, 0)]
        for variable, (name, value) in enumerate(self._values.items()):
            self._variable, self.name, self.has_outer = variable, name, False
            with blaming(name, "sent", self._functions.trail):
                self.dump(value)
            ends.append((self._body.tell(), len(self._buffers)))
        parcels, body, self.has_outer = [], self._body.getbuffer(), False
        for variable, (name, start, end) in enumerate(zip(self._values, ends, ends[1:])):
            with blaming(name, "sent"):
                layouts = memoryview(pickle.dumps(self._memory.settle(variable)))
                buffers = [layouts, *(buffer.raw() for buffer in self._buffers[start[1] : end[1]])]
                storages = [tensors.view_of(storage.cpu()) for storage in self._memory.storages[variable]]
            parcels.append(Parcel(name, body[start[0] : end[0]], buffers, storages))
        return parcels


@contextmanager
def blaming(name: str, action: str, trail: Sequence[str] = ()) -> Iterator[None]:
    """`trail` holds the globals that were on their way when the error came."""
    try:
        yield
    except tensors.Sharded:
        raise
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        what = f"`{trail[-1]}`, which `{name}` reads," if trail and trail[-1] != name else f"`{name}`"
        raise UsageError(f"{what} cannot be {action}: {reason}. Nothing was changed.") from None


def check_room(name: str, size: int) -> None:
    if size > _ALWAYS_FITS and size > (free := available_memory()):
        raise UsageError(
            f"`{name}` needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB of memory is free: "
            "move a part of it, or go through a file. Nothing was changed."
        )


def _pack(order: Order, make_whole: Callable[[str, Any], Any]) -> list[Parcel]:
    for name in order.names:
        if name not in order.namespace:
            raise UsageError(f"There is no variable `{name}`. Nothing was changed.")
    wholes: dict[Any, tuple[Any, Any]] = {}  # each with its shard, so that no other gets its key

    def once(name: str, source: Any) -> Any:
        shard = shard_of(source)
        local = shard.local
        place = (storage_key(local.untyped_storage()), local.storage_offset(), local.stride())
        # Empty stretches of one flat shard look alike.
        key = id(source) if shard.flat else (*place, shard.shape, local.dtype, shard.placement)
        if key not in wholes:
            wholes[key] = source, make_whole(name, source)
        whole = wholes[key][1]
        return whole if type(whole) is _LeftOut else whole.detach()

    bare: set[str] = set()
    layouts = Layouts(list(order.cells.values()))
    while True:
        packer = _Packer(order, layouts, once, bare)
        try:
            return packer.pack()
        except UsageError:
            if not packer.has_outer:
                raise
        bare.add(packer.name)


def _refuse(name: str, shard: Any) -> Any:
    raise tensors.Sharded


def pack(
    namespace: Mapping[str, Any],
    names: Sequence[str],
    terms: Terms | None = None,
    cells: Mapping[str, Any] | None = None,
    shards: str = "refuse",
) -> list[Parcel]:
    """`shards` is as in the request `Offer`. To gather, all ranks must go through `list_shards`."""
    order = Order(namespace, names, terms or Terms(), namespace if cells is None else cells)
    entries = itertools.count()
    ways: dict[str, Callable[[str, Any], Any]] = {
        "refuse": _refuse,
        "gather": lambda _, shard: shard.detach().full_tensor().cpu(),
        "leave out": lambda *_: _LeftOut(next(entries)),
    }
    return _pack(order, ways[shards])


def list_shards(
    namespace: Mapping[str, Any], names: Sequence[str], terms: Terms, cells: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    """Return the sharded tensors in these variables, each with its variable, in the order of packing."""
    found: list[tuple[str, Any]] = []

    def note(name: str, source: Any) -> Any:
        found.append((name, source))
        return _LeftOut(len(found))

    _pack(Order(namespace, names, terms, cells), note)
    return found


def unpack(landed: Mapping[str, tuple[Any, list[Any], list[Any]]], arrival: Arrival) -> dict[str, Any]:
    """Rebuild the variables, each from its parcel's body, buffers and storages."""
    storages = [own for _, _, own in landed.values()]
    layouts: dict[int, Layout] = {}
    for name, (_, buffers, _) in landed.items():
        with blaming(name, "received"):
            layouts.update(pickle.loads(buffers[0]))
    reader = _Reader([body for body, _, _ in landed.values()])
    unpacker = _Unpacker(reader, buffers=[each for _, own, _ in landed.values() for each in own[1:]])
    unpacker.arrival, unpacker.storages, unpacker.layouts, unpacker.trail = arrival, storages, layouts, []
    values = {}
    with arrival.scope.loading():
        for name in landed:
            with blaming(name, "received", unpacker.trail):
                values[name] = unpacker.load()
    return values


class _Unpacker(pickle.Unpickler):
    arrival: Arrival
    storages: list[list[Any]]
    layouts: dict[int, Layout]
    trail: list[str]

    def persistent_load(self, key: Any) -> Any:
        kind, *details = key
        if kind == "storage":
            variable, index, dtype = details
            return typed(self.storages[variable][index], dtype)
        if kind == "view":
            return self.layouts[details[0]].view(self.storages)
        if kind == "whole":
            return self.arrival.wholes[details[0]].detach()
        if kind == "within":
            return functions.Within(*details).note(self.trail)
        return self.arrival if kind == "arrival" else self.arrival.scope


class _Reader(io.BufferedReader):
    """Reads buffers as one file. BytesIO would copy them first."""

    class Raw(io.RawIOBase):
        def __init__(self, pieces: list[Any]) -> None:
            self._rest = [memoryview(piece) for piece in reversed(pieces)]

        def readable(self) -> bool:
            return True

        def readinto(self, target: Any) -> int:
            if not self._rest:
                return 0
            piece = self._rest.pop()
            size = min(len(target), len(piece))
            target[:size] = piece[:size]
            if size < len(piece):
                self._rest.append(piece[size:])
            return size

    def __init__(self, pieces: list[Any]) -> None:
        super().__init__(self.Raw(pieces))
