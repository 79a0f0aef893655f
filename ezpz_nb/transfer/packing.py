"""Turns variables into small pickles, and the large buffers to which they point.

The pickles of one transfer share a memo, so an object that several variables hold arrives as one.
"""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from ezpz_nb.compat.storage import storage_of
from ezpz_nb.job.hosts.resources import available_memory
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state import classes, code, hook_ids
from ezpz_nb.state.digests import fingerprint
from ezpz_nb.state.leaving_out import LeavingPickler, Survey
from ezpz_nb.state.owners import LeftOut
from ezpz_nb.state.pickling import Call, Globals, reduce_code
from ezpz_nb.transfer import functions, sources
from ezpz_nb.transfer.arrival import Arrival, SentClass
from ezpz_nb.transfer.functions import Destination
from ezpz_nb.transfer.memory import TensorMemory, View

_ARRIVAL = object()  # stands for the receiver's Arrival
_ALWAYS_FITS = 1 << 20  # bytes; asking the system for its free memory would take longer than moving them

MakeWhole = Callable[[str, Any], Any]  # gets a variable's name and a sharded tensor in it


class Sharded(Exception):
    """A value has parts on other ranks, which must join in to make it whole."""


@dataclass(frozen=True)
class PackedVariable:
    """The first of `buffers` is a header. The others, and `storages`, are the variable's own memory."""

    name: str
    body: memoryview
    buffers: list[memoryview]
    storages: list[memoryview]


@dataclass(frozen=True)
class _ToAssemble:
    """Stands for a sharded tensor that the receiver puts together itself."""

    entry: int


class _Packer(LeavingPickler):
    reuses_classes = False  # the receiver's Arrival decides that

    def __init__(
        self,
        values: Mapping[str, Any],
        cells: Mapping[str, Any],
        destination: Destination,
        make_whole: MakeWhole,
        without_outer_classes: Collection[str],
        left_out: Mapping[int, LeftOut],
        survey: Survey | None = None,
    ) -> None:
        """`cells` are the globals of the sender's cells."""
        self._body = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._body, self._buffers.append, left_out, survey)
        # The variable that is being packed, and whether it has brought the outer class of a nested one.
        self.name, self._number = "", 0
        self.has_outer_class = False
        self._without_outer_classes = without_outer_classes
        self._rules = None
        if "torch" in sys.modules:
            from ezpz_nb.transfer.tensors import TensorRules

            self._rules = TensorRules(cells.values(), make_whole)
            values = {name: self._rules.as_the_user_knows_it(value) for name, value in values.items()}
        self._values, self._cells = values, cells
        self._readers: dict[str, str] = {}  # for each global that comes along, the variable that reads it
        self._functions = functions.Sender(cells, values, destination)
        self._sources: dict[str, tuple[str, str]] = {}
        self._memory = TensorMemory(len(values))

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if value is _ARRIVAL:
            return ("arrival",)
        if value is functions.SCOPE:
            return ("scope",)
        if kind is View:
            return "view", self._memory.add_view(value, self._number)
        if kind is _ToAssemble:
            return "whole", value.entry
        if kind is functions.Within:
            value.note(self._functions.trail)
            if value.name and value.name not in self._values:
                self._readers[value.name] = self.name
            return "within", value.name
        if self._rules and "Storage" in kind.__name__ and (found := storage_of(value)):
            storage, dtype = found
            return "storage", *self._memory.add_storage(storage, self._number), dtype
        return None

    def reduce_stand_in(self, label: str, class_name: str, reason: str) -> Any:
        return Arrival.stand_in, (_ARRIVAL, label, class_name, reason)

    def reduce_function(self, function: FunctionType) -> Any:
        if self._rules:
            from ezpz_nb import frameworks

            if (reduced := frameworks.reduce(function)) is not NotImplemented:
                return reduced
        return super().reduce_function(function)

    def globals_of(self, function: FunctionType) -> Globals:
        return self._functions.globals_of(function) or super().globals_of(function)

    def reduce_tensor(self, tensor: Any) -> Any:
        assert self._rules
        return self._rules.reduce_tensor(tensor)

    def reduce_object(self, value: Any) -> Any:
        if type(value) is CodeType:
            file = value.co_filename
            if file not in self._sources:
                self._sources[file] = sources.source_of(file)
            rebuild, arguments = reduce_code(value)
            return sources.with_source, (Call(rebuild, *arguments), *self._sources[file])
        if self._rules and (reduced := self._rules.reduce_object(value)) is not NotImplemented:
            return reduced
        return super().reduce_object(value)

    def reduce_class(self, cls: type, parts: classes.Parts) -> Any:
        main, name = vars(sys.modules["__main__"]), cls.__qualname__
        is_current = code.look_up(main, name) is cls
        token = classes.origin_of(cls).token
        sent = SentClass(token, cls.__module__, name, cls.__bases__, fingerprint(cls), is_current)
        outer = None
        if is_current and "." in name and self.name not in self._without_outer_classes:
            outer = main[name.partition(".")[0]]  # pickle finds a nested class through the outer one
            self.has_outer_class = True
        self._functions.note_class(cls)
        set_attributes, attributes, members = parts.content
        state = (_ARRIVAL, (set_attributes, _without_hooks(cls, attributes), members), outer)
        return Arrival.build, (_ARRIVAL, sent, parts.frame), state, None, None, Arrival.fill

    def choose_left_out(self) -> dict[int, LeftOut]:
        """Go through the variables with a survey, and return the attributes that must stay behind."""
        assert self._survey
        self._dump_all()
        chosen: dict[int, LeftOut] = {}
        for name in (*self._values, *self._readers):
            value = self._cells[name] if name in self._readers else self._values[name]
            with naming_errors(self._readers.get(name, name), "sent", [name]):
                chosen = {**self._survey.choose(name, value, self._cells), **chosen}
        return chosen

    def _dump_all(self) -> tuple[list[int], list[int]]:
        """Return where the pickle and the buffers of each variable end, after a first 0."""
        body_ends, buffer_ends = [0], [0]
        for number, (name, value) in enumerate(self._values.items()):
            self.name, self._number = name, number
            if self._rules:
                self._rules.name = name
            self.has_outer_class = False
            with naming_errors(name, "sent", self._functions.trail):
                self.dump(value)
            body_ends.append(self._body.tell())
            buffer_ends.append(len(self._buffers))
        self.has_outer_class = False
        return body_ends, buffer_ends

    def pack(self) -> list[PackedVariable]:
        body_ends, buffer_ends = self._dump_all()
        packed = []
        for number, name in enumerate(self._values):
            body = self._body.getbuffer()[body_ends[number] : body_ends[number + 1]]
            with naming_errors(name, "sent"):
                header = pickle.dumps((self._memory.place_views(number), hook_ids.next_id()))
                buffers = [
                    each.raw() for each in self._buffers[buffer_ends[number] : buffer_ends[number + 1]]
                ]
                storages = [_bytes_on_host(storage) for storage in self._memory.storages[number]]
            packed.append(PackedVariable(name, body, [memoryview(header), *buffers], storages))
        return packed


def _without_hooks(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """The receiver puts hooks of its own on methods such as an optimizer's `step`."""
    own, result = code.own_attributes(cls), {}
    for name, value in attributes.items():
        if not code.is_hooked(value):
            result[name] = value
        elif name in own:
            result[name] = own[name]
    return result


def _bytes_on_host(storage: Any) -> memoryview:
    from ezpz_nb.state.tensors import memory_of

    return memory_of(storage.cpu())


@contextmanager
def naming_errors(name: str, action: str, trail: Sequence[str] = ()) -> Iterator[None]:
    """`trail` has the globals that were being moved for the variable's code when the error came."""
    try:
        yield
    except Sharded:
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


def _pack(
    namespace: Mapping[str, Any],
    names: Sequence[str],
    destination: Destination,
    cells: Mapping[str, Any],
    make_whole: MakeWhole,
) -> list[PackedVariable]:
    for name in names:
        if name not in namespace:
            raise UsageError(f"There is no variable `{name}`. Nothing was changed.")
    wholes: dict[Any, tuple[Any, Any]] = {}  # each entry holds its shard, so that no other gets that key

    def make_whole_once(name: str, source: Any) -> Any:
        from ezpz_nb.transfer.tensors import identity_of_shard

        key = identity_of_shard(source)
        if key not in wholes:
            wholes[key] = source, make_whole(name, source)
        whole = wholes[key][1]
        return whole if type(whole) is _ToAssemble else whole.detach()

    # If a variable fails while it brings an outer class along, it is packed again without.
    without_outer_classes: set[str] = set()
    values = {name: namespace[name] for name in names}
    new_packer = functools.partial(
        _Packer, values, cells, destination, make_whole_once, without_outer_classes
    )

    def pack_without(left_out: Mapping[int, LeftOut]) -> list[PackedVariable]:
        while True:
            packer = new_packer(left_out)
            try:
                return packer.pack()
            except UsageError:
                if not packer.has_outer_class:
                    raise
            without_outer_classes.add(packer.name)

    try:
        return pack_without({})
    except UsageError:
        if not (left_out := new_packer({}, Survey()).choose_left_out()):
            raise
    return pack_without(left_out)


def pack(
    namespace: Mapping[str, Any],
    names: Sequence[str],
    destination: Destination | None = None,
    cells: Mapping[str, Any] | None = None,
    shards: str = "refuse",
) -> list[PackedVariable]:
    """`shards` is as in the request `Offer`. To gather, the other ranks must go through `list_shards`."""
    entries = itertools.count()

    def make_whole(_: str, shard: Any) -> Any:
        if shards == "gather":
            return shard.detach().full_tensor().cpu()
        if shards == "leave out":
            return _ToAssemble(next(entries))
        raise Sharded

    return _pack(
        namespace, names, destination or Destination(), namespace if cells is None else cells, make_whole
    )


def list_shards(
    namespace: Mapping[str, Any], names: Sequence[str], destination: Destination, cells: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    """Return the sharded tensors in these variables, each with its variable, in the order of packing."""
    found: list[tuple[str, Any]] = []

    def note(name: str, source: Any) -> Any:
        found.append((name, source))
        return _ToAssemble(len(found))

    _pack(namespace, names, destination, cells, note)
    return found
