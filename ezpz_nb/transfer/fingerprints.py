"""Digests that are equal in two processes where code and data are, whichever cell or line made them."""

from __future__ import annotations

import copyreg
import dis
import enum
import functools
import math
import pickle
import sys
import types
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

from ezpz_nb.transfer.tensors import view_of

CACHED = type(functools.lru_cache(len))
_ATOMS = frozenset({type(None), bool, int, float, complex, str})
_CODE_PARTS = "code consts names varnames freevars argcount posonlyargcount kwonlyargcount exceptiontable"
# Python's own notes and caches. A dataclass's __doc__ may hold addresses.
_INCIDENTAL = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"}
)


# A summary reads no more than about a quarter of a second's worth.
_MOST_BYTES = 1 << 28
_OBJECT_BYTES, _ATOM_BYTES = 1 << 12, 1 << 8  # what takes as long as these

Fingerprint = dict[str, str]  # a digest for each attribute of a class


class Summary(NamedTuple):
    digest: str | None  # None if the value is too large
    functions: list[types.FunctionType]  # that it is made of


class _TooLarge(BaseException):
    """Not an Exception, which would count as a part that cannot be read."""


def look_up(namespace: Mapping[str, Any], qualname: str) -> Any:
    """Return what pickle would find under that name, or None."""
    first, *rest = qualname.split(".")
    return functools.reduce(lambda outer, name: getattr(outer, name, None), rest, namespace.get(first))


def _is_importable(item: Any) -> bool:
    module = None if item.__module__ == "__main__" else sys.modules.get(item.__module__)
    return item.__module__ == "builtins" or bool(module and look_up(vars(module), item.__qualname__) is item)


def is_hook(method: Any) -> bool:
    """torch and a rank wrap methods such as an optimizer's `step` when a class gets its first instance."""
    marks = vars(method) if type(method) is types.FunctionType else {}
    return "__wrapped__" in marks and ("hooked" in marks or "ezpz_nb_hook" in marks)


def _unhooked(method: Any) -> Any:
    return _unhooked(method.__wrapped__) if is_hook(method) else method


def _written(cls: type) -> dict[str, Any]:
    return {name: _unhooked(each) for name, each in vars(cls).items()}


def own_attributes(cls: type) -> dict[str, Any]:
    """What its definition, or the user since, has put there."""
    inherited = {name: each for base in reversed(cls.__mro__[1:]) for name, each in _written(base).items()}
    found = {
        name: each
        for name, each in _written(cls).items()
        # cloudpickle leaves out what a base has too, and an empty __annotations__ appears when it is read.
        if name not in _INCIDENTAL and inherited.get(name, cls) is not each
        if name != "__annotations__" or each
    }
    if issubclass(cls, enum.Enum):
        members = {name: member.value for name, member in cls.__members__.items()}
        found = {name: each for name, each in found.items() if name[0] != "_" or name[:2] == "__"}
        found = {name: each for name, each in found.items() if name not in (*members, "__new__")}
        found["__members__"] = members
    return dict(sorted(found.items()))


def global_names(code: types.CodeType) -> Iterator[str]:
    """The globals that it reads. The body of a class reads them by LOAD_NAME."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in loads)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


class _Walk:
    def __init__(self, budget: float = math.inf) -> None:
        self.functions: list[types.FunctionType] = []
        self._budget = budget
        self._seen: dict[int, tuple[str, Any]] = {}  # with the object, so that no other gets its id

    def enter(self, value: Any) -> None:
        self._seen[id(value)] = ("itself", value)

    def digest(self, value: Any) -> str:
        kind = type(value)
        if self._budget < math.inf:
            self._budget -= _OBJECT_BYTES + (0 if id(value) in self._seen else _cost(value))
            if self._budget < 0:
                raise _TooLarge
        if kind in _ATOMS:
            return xxhash.xxh3_128_hexdigest(ascii(hex(value) if kind is int else [value]).encode())
        if kind in (bytes, bytearray, memoryview, pickle.PickleBuffer):
            return xxhash.xxh3_128_hexdigest(value.raw() if kind is pickle.PickleBuffer else value)
        if id(value) not in self._seen:
            self.enter(value)
            try:
                text = " ".join([kind.__name__, *map(self.digest, self._parts(value))])
            except Exception:  # what cannot be read is equal to nothing
                text = uuid.uuid4().hex
            self._seen[id(value)] = (xxhash.xxh3_128_hexdigest(text.encode()), value)
        return self._seen[id(value)][0]

    def _parts(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return [ascii(value)] if set(map(type, value)) <= _ATOMS else value
        if kind in (dict, types.MappingProxyType):
            return list(value), list(value.values())
        if kind in (set, frozenset):
            return sorted(map(self.digest, value))
        if issubclass(kind, (type, types.FunctionType, CACHED)) and _is_importable(value):
            return value.__module__, value.__qualname__
        if issubclass(kind, type):
            return value.__qualname__, value.__bases__, own_attributes(value)
        if kind is types.FunctionType:
            self.functions.append(value)
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
        if kind is types.CodeType:
            return [getattr(value, f"co_{part}", None) for part in _CODE_PARTS.split()]
        if kind is types.CellType:
            return [] if value == types.CellType() else [value.cell_contents]
        if kind is CACHED:
            return [value.__wrapped__]
        if issubclass(kind, (classmethod, staticmethod, types.MethodType)):
            return value.__func__, getattr(value, "__self__", None)
        if issubclass(kind, property):
            return value.fget, value.fset, value.fdel
        if issubclass(kind, (types.ModuleType, types.MemberDescriptorType, types.GetSetDescriptorType)):
            return [value.__name__]
        if torch and kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            return str(value.dtype), tuple(value.shape), None if value.is_meta else _bytes_of(value)
        try:
            reduced = copyreg.dispatch_table.get(kind, lambda each: each.__reduce_ex__(5))(value)
        except TypeError:  # a handle, such as a lock or a stream
            return []
        if isinstance(reduced, str):
            return [reduced]
        return *reduced[:3], *(list(items or ()) for items in reduced[3:5])


def _cost(value: Any) -> int:
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if kind in (str, bytes, bytearray):
        return len(value)
    if kind in (list, tuple, dict, set, frozenset):
        return _ATOM_BYTES * len(value)
    if torch and issubclass(kind, torch.Tensor):
        return value.numel() * value.element_size()
    return value.nbytes if numpy and issubclass(kind, numpy.ndarray) else 0


def _bytes_of(tensor: Any) -> memoryview:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    start, size = tensor.storage_offset(), tensor.element_size()
    return view_of(tensor.untyped_storage())[start * size : (start + tensor.numel()) * size]


def digest(value: Any) -> str:
    return _Walk().digest(value)


def summarize(value: Any) -> Summary:
    walk = _Walk(_MOST_BYTES)
    try:
        return Summary(walk.digest(value), walk.functions)
    except _TooLarge:
        return Summary(None, walk.functions)


def fingerprint(cls: type) -> Fingerprint:
    walk = _Walk()
    walk.enter(cls)
    return {name: walk.digest(each) for name, each in own_attributes(cls).items()}
