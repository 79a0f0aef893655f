"""Pickles a namespace one variable at a time, so that one which fails costs only itself.

An object that two variables share is in the first one's pickle, and the second refers to it there. A
variable comes after those whose values it holds.
"""

from __future__ import annotations

import enum
import io
import pickle
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from ezpz_nb.compat import compiling, pickling
from ezpz_nb.compat.storage import storage_key, storage_of, typed
from ezpz_nb.snapshot import functions, objects
from ezpz_nb.snapshot.renamed import name_today
from ezpz_nb.transfer import classes

Reference = tuple[str, int]  # a variable, and a place in its pickle's memo; or WHOLE for its value
WHOLE = -1
# By id, since not every class can be hashed.
_ATOMS = {*map(id, (type(None), bool, int, float, complex, str, bytes, tuple, frozenset, range, slice))}
_CONSTANTS = (
    *(enum.Enum, types.ModuleType, types.BuiltinFunctionType, types.CodeType, types.MethodDescriptorType),
    *(torch.dtype, torch.device, torch.layout, torch.Size, torch.memory_format),
)


def _has_identity(value: Any) -> bool:
    """Whether it matters that all who hold this object get the same one back."""
    kind = type(value)
    if id(kind) in _ATOMS or issubclass(kind, _CONSTANTS) or kind.__module__ == "numpy.dtypes":
        return False
    if id(value) in classes.MARKERS:
        return False
    if issubclass(kind, type) and value.__module__ == "builtins":  # such as the type of methods
        return False
    return not issubclass(kind, (type, types.FunctionType)) or not functions.is_importable(value)


def attributes_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    return dict(vars(value)) if kind.__dictoffset__ and not issubclass(kind, (type, types.ModuleType)) else {}


def explain(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")[:200]
    return (
        text
        if isinstance(error, (TypeError, pickle.PickleError)) and text
        else f"{type(error).__name__}: {text}"
    )


@dataclass
class Pickled:
    body: memoryview
    buffers: list[memoryview]
    storages: set[int]
    needs: set[str]  # other variables
    groups: set[str]
    attributes: dict[int, str] = field(default_factory=dict)  # of the value, by their places in the memo
    objects: list[Any] = field(default_factory=list)  # all that it has brought along


class Packer:
    def __init__(
        self, namespace: dict[str, Any], groups: Mapping[str, Any], keeps_gradient: Callable[[Any], bool]
    ) -> None:
        self.namespace, self.keeps_gradient = namespace, keeps_gradient
        self.groups = {id(group): key for key, group in groups.items()}
        self.pickled: dict[str, Pickled] = {}  # in the order in which to load them
        self.failed: dict[str, str] = {}
        self.storages: dict[int, tuple[int, Any]] = {}  # each with its number
        self.references: dict[int, Reference] = {}
        self.waiting: dict[int, str] = {}  # the values that have not been begun

    def pack(self, values: Mapping[str, Any]) -> None:
        self.waiting = {
            id(value): name for name, value in reversed([*values.items()]) if _has_identity(value)
        }
        for name in values:
            self._pack(name, values)

    def _pack(self, name: str, values: Mapping[str, Any]) -> None:
        value = values[name]
        self.waiting.pop(id(value), None)
        while name not in self.pickled and name not in self.failed:
            pickler = _Pickler(self)
            try:
                pickler.dump(value)
                if not pickler.first:
                    self._keep(name, value, pickler)
            except (Exception, SystemExit) as error:
                if not pickler.first:
                    self.failed[name] = explain(error)
                    return
            for other in pickler.first:
                self._pack(other, values)

    def _keep(self, name: str, value: Any, pickler: _Pickler) -> None:
        buffers = [buffer.raw() for buffer in pickler.buffers]
        kept = Pickled(pickler.body.getbuffer(), buffers, pickler.storages, pickler.needs, pickler.groups)
        attributes = {id(each): attribute for attribute, each in attributes_of(value).items()}
        for key, (index, each) in pickler.memo.copy().items():
            if _has_identity(each):
                self.references[key] = (name, WHOLE if each is value else index)
                if key in attributes:
                    kept.attributes[index] = attributes[key]
                kept.objects.append(each)  # so that no other object gets its id
        self.pickled[name] = kept


class _Pickler(cloudpickle.Pickler):
    def __init__(self, packer: Packer) -> None:
        self.body = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.storages: set[int] = set()
        self.needs: set[str] = set()
        self.groups: set[str] = set()
        self.first: dict[str, None] = {}  # the variables that must be pickled ahead of this one
        self._packer = packer
        super().__init__(self.body, protocol=5, buffer_callback=self.buffers.append)

    def persistent_id(self, value: Any) -> Any:
        kind, packer = type(value), self._packer
        if id(kind) in _ATOMS:
            return None
        if value is packer.namespace:
            return ("namespace",)
        if reference := packer.references.get(id(value)):
            self.needs.add(reference[0])
            return ("shared", *reference)
        if issubclass(kind, dist.ProcessGroup):
            if id(value) not in packer.groups:
                raise TypeError("its process group has been destroyed")
            self.groups.add(packer.groups[id(value)])
            return ("group", packer.groups[id(value)])
        if kind is torch.UntypedStorage or kind is torch.storage.TypedStorage:
            storage, dtype = storage_of(value) or (value.untyped(), getattr(value, "dtype", None))
            if storage.device.type == "meta":
                raise TypeError("it holds a storage that has no values")
            number, _ = packer.storages.setdefault(storage_key(storage), (len(packer.storages), storage))
            self.storages.add(number)
            return ("storage", number, dtype)
        if id(value) in packer.waiting:
            self.first[packer.waiting[id(value)]] = None
            return ("later",)
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType and not functions.is_importable(value):
            reduced = compiling.reduce(value)
            if reduced is not NotImplemented:
                return reduced
        if kind is types.FunctionType:
            reduced = functions.reduce_function(value, self._packer.namespace)
        elif kind is functions.CACHED and not functions.is_importable(value):
            reduced = functions.reduce_cached(value)
        elif kind is types.CellType:
            reduced = functions.reduce_cell(value)
        elif kind is types.CodeType:
            reduced = functions.reduce_code(value)
        elif issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            raise TypeError("it holds an open file")  # cloudpickle would read it into a string
        else:
            reduced = objects.reduce(value, self._packer.keeps_gradient)
        if reduced is NotImplemented:
            return classes.reduce_stored(value, super().reducer_override(value))
        return reduced


class _Unpickler(pickle.Unpickler):
    look_up: Callable[..., Any]

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*name_today(module, name))

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        if key[0] != "storage":
            return self.look_up(*key)
        storage = self.look_up(*key[:2])
        return storage if key[2] is None else typed(storage, key[2])


def unpickle(body: Any, buffers: list[Any], look_up: Callable[..., Any]) -> dict[int, Any]:
    """Return the objects of a variable by their references. `look_up` takes the parts of a persistent id."""
    unpickler = _Unpickler(io.BytesIO(body), buffers=buffers)
    unpickler.look_up = look_up
    try:
        value = unpickler.load()
        while pickling.unfinished:
            pickling.unfinished.pop(0)()
    finally:
        pickling.unfinished.clear()
    return {**unpickler.memo.copy(), WHOLE: value}  # type: ignore[attr-defined]
