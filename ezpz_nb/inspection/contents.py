"""Digests any value by what it holds. It calls no method or property that the user's classes define."""

from __future__ import annotations

import collections
import copyreg
import functools
import gc
import random
import re
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch
import xxhash

from ezpz_nb.compat.spellings import COMPILED_CALL, FORWARD_HOOKS, FSDP_ATTRIBUTES, FSDP_REGISTRY
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import (
    OF_EVERY_MODULE,
    Held,
    Holdings,
    groups_of,
    innermost,
    is_a,
    is_model,
    is_optimizer,
)
from ezpz_nb.recovery.names import has_attributes
from ezpz_nb.system.imports import is_users
from ezpz_nb.transfer.shards import Flattened

SCALARS: tuple[Any, ...] = (bool, int, float, complex, str, bytes, bytearray, type(None), range, type(...))
SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (*SEQUENCES, set, frozenset, np.ndarray)
_SPELLED = (
    *(("datetime", name) for name in ("date", "time", "timedelta")),
    *(("decimal", "Decimal"), ("fractions", "Fraction"), ("pathlib", "PurePath"), ("uuid", "UUID")),
    *(("numpy", "generic"), ("numpy", "dtype"), ("torch", "dtype"), ("torch", "device"), ("re", "Pattern")),
)
_DEEPEST = 16
_MOST_PARTS = 32
_WORD = 8
_CACHED_HASH = re.compile(r"_(\w+_)?hash")


class _Plain:
    pass


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode(errors="backslashreplace"))[:12]


def spelled(value: Any) -> str | None:
    """The text of a value that has no parts, by its standard class and not by a subclass's own."""
    kind: Any = type(value)
    if kind is int and value.bit_length() > 10_000:  # Python refuses to print it
        return hex(value)
    for base in SCALARS if not is_a(value, np.generic) else ():
        if issubclass(kind, base):
            return base.__repr__(value)
    if any(is_a(value, getattr(sys.modules.get(module), name, ())) for module, name in _SPELLED):
        standard = next(base for base in kind.__mro__ if base.__module__.partition(".")[0] in dict(_SPELLED))
        return standard.__str__(value) if is_a(value, np.number) else standard.__repr__(value)
    if is_a(value, sys.modules["enum"].Enum):
        return f"{kind.__name__}.{vars(value).get('_name_')}"
    return None


def attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if has_attributes(kind) else {}
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:
                    continue
    return found


def is_transparent(kind: type) -> bool:
    """Whether its attributes are all that an instance has. One that is built in C has more."""
    slots = sum(len(vars(base).get("__slots__", ())) for base in kind.__mro__)
    is_python = all(base.__flags__ & copyreg._HEAPTYPE for base in kind.__mro__[:-1])  # type: ignore[attr-defined]
    fits = kind.__basicsize__ <= _Plain.__basicsize__ + _WORD * slots
    is_proxy = kind.__dictoffset__ and not has_attributes(kind)
    return (is_python and fits and not is_proxy) or kind is types.SimpleNamespace


class Contents:
    """Of one variable."""

    def __init__(self, holdings: Holdings, read: Callable[[Any], str] | None) -> None:
        """`read` digests a tensor; it is None if they cannot be read now."""
        self.unread = ""
        self.devices: set[str] = set()
        self.sizes: dict[object, int] = {}
        self.shards: list[tuple[object, str]] = []  # where each lies, and its digest
        self._holdings, self._read = holdings, read
        self._known: dict[int, tuple[Any, str]] = {}  # each with its value, so that no other gets the id

    def parts(self, value: Any, depth: int = _DEEPEST) -> dict[str, str]:
        """Return digests, by the name of a part if it has a few that are worth naming."""
        self._known[id(value)] = (value, "itself")
        if is_a(value, torch.Tensor):
            held = Held("", self._holdings.layouts.behind(value))
            return {
                "": self._tensor(held),
                "requires_grad": str(_trains(held)),
                **self._extras([held], depth),
            }
        if is_model(value):
            return self._model(value, depth)
        if is_optimizer(value):
            return self._optimizer(value, depth)
        if is_a(value, dict) or is_a(value, types.MappingProxyType):
            items = list(dict.items(value) if is_a(value, dict) else value.items())
            self._count(value, dict.__sizeof__(value) if is_a(value, dict) else 0)
            found = {spelled(key) or self.digest(key, depth): self.digest(each, depth) for key, each in items}
        elif (whole := self._undivided(value, depth)) is not None:
            found = {"": whole}
            if not is_a(value, _CONTAINERS):  # a subclass of one may have attributes as well
                return found
        elif (settings := _settings_of(value)) is not None:
            found = {name: self.digest(each, depth) for name, each in settings.items()}
            return found if len(found) <= _MOST_PARTS else {"": digest_of(sorted(found.items()))}
        else:
            if not is_transparent(type(value)):
                self.unread = self.unread or f"a {type(value).__name__} cannot be compared"
            found = {name: self.digest(each, depth) for name, each in _class_data(type(value)).items()}
        # Each process hashes text differently, so a cached hash says nothing of the value.
        own = {
            name: each for name, each in attributes(value).items() if not _CACHED_HASH.fullmatch(str(name))
        }
        found.update({name: self.digest(each, depth) for name, each in own.items()})
        return found if len(found) <= _MOST_PARTS else {"": digest_of(sorted(found.items()))}

    def digest(self, value: Any, depth: int) -> str:
        if id(value) in self._known:
            return self._known[id(value)][1]
        if not depth:
            self.unread = self.unread or "it is nested too deeply"
            return ""
        found = digest_of(type(value).__name__, sorted(self.parts(value, depth - 1).items()))
        self._known[id(value)] = (value, found)
        return found

    def _undivided(self, value: Any, depth: int) -> str | None:
        kind = type(value)
        if (text := spelled(value)) is not None:
            self._count(value, sys.getsizeof(value) if kind in SCALARS else 0)
            return digest_of(text)
        for base in (*SEQUENCES, set, frozenset):
            if issubclass(kind, base):
                return self._collection(value, base, depth)
        if is_a(value, np.ndarray):
            return self._array(np.asarray(value), depth)
        if is_table(value):
            self._count(value, int(np.sum(value.memory_usage())))
            rows = sys.modules["pandas"].util.hash_pandas_object(value).to_numpy()
            return digest_of(
                xxhash.xxh3_64_hexdigest(rows),
                list(map(str, getattr(value, "columns", ()))),
                str(value.dtypes),
            )
        if (inside := _inside(value)) is None:
            return None
        sizes, self.sizes = self.sizes, {}  # what stands for it is not its memory
        found, self.sizes = self.digest(inside, depth), sizes
        return found

    def _collection(self, value: Any, base: Any, depth: int) -> str:
        items = list(base.__iter__(value))
        self._count(value, base.__sizeof__(value))
        if base in SEQUENCES and set(map(type, items)) <= {bool, int, float, str}:  # data, and maybe millions
            self._count(items, sum(map(sys.getsizeof, items)))
            return digest_of(items)
        digests = [self.digest(each, depth) for each in items]
        return digest_of(digests if base in SEQUENCES else sorted(digests))

    def _array(self, array: Any, depth: int) -> str:
        self._count(array, array.nbytes)
        if array.dtype.hasobject:
            return self.digest(array.tolist(), depth)
        summary = xxhash.xxh3_64()
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for chunk in np.nditer(array, flags, order="C", buffersize=1 << 18):
            summary.update(chunk.tobytes())  # type: ignore[attr-defined]
        return digest_of(array.shape, str(array.dtype), summary.hexdigest())

    def _model(self, model: Any, depth: int) -> dict[str, str]:
        tensors, modules = self._holdings.of_model(model), list(self._holdings.modules(model))
        found = {
            f"{role}s": self._tensors(held for held in tensors if held.role == role)
            for role in ("parameter", "buffer")
        }
        if any(stage is not None for *_, stage in modules):
            return found
        # An attribute may refer to a layer or a parameter, which are compared in their own right.
        for name, each in [*((held.name, held.source) for held in tensors), *(each[:2] for each in modules)]:
            self._known.setdefault(id(each), (each, name))
        unwrapped = {path: each for path, each, _ in modules}  # a wrapper knows its rank
        return {
            **found,
            "layers": digest_of([(path, type(each).__name__) for path, each, _ in modules]),
            "requires_grad": digest_of([_trains(held) for held in tensors]),
            "settings": digest_of([self._settings(each, depth) for each in unwrapped.values()]),
            "hooks": digest_of([_hooks(each) for each in unwrapped.values()]),
            "training mode": digest_of([vars(each).get("training") for _, each, _ in modules]),
            **self._extras(tensors, depth),
        }

    def _settings(self, module: Any, depth: int) -> list[tuple[str, str]]:
        """A layer's own attributes, such as a convolution's stride or a quantised weight."""
        found = {}
        for name, value in {**_class_data(type(module)), **vars(module)}.items():
            if name in OF_EVERY_MODULE or name.startswith((COMPILED_CALL, FSDP_ATTRIBUTES, FSDP_REGISTRY)):
                continue
            if not name.startswith("_") or _is_data(value, self._known):
                found[name] = self.digest(value, depth)
            else:  # such as a trainer, which knows its rank and leads to much else
                self.unread = self.unread or f"{type(module).__name__}.{name} was not compared"
        return sorted(found.items())

    def _extras(self, tensors: list[Held], depth: int) -> dict[str, str]:
        """What has been set on whole tensors, such as the scales of quantised ones."""
        whole = (
            held.source for held in tensors if is_a(held.source, torch.Tensor) and not held.value().placement
        )
        found = [{name: each for name, each in vars(tensor).items() if name[:1] != "_"} for tensor in whole]
        return {"attributes": self.digest(found, depth)} if any(found) else {}

    def _optimizer(self, optimizer: Any, depth: int) -> dict[str, str]:
        holdings = self._holdings
        found = {
            "settings": self.digest([{**group, "params": None} for group in groups_of(optimizer)], depth)
        }
        trained, state = holdings.trained_by(optimizer), holdings.state_of(optimizer)
        stages = sorted({held.stage for held in trained} - {None})  # type: ignore[type-var]
        if stages or holdings.is_spread(optimizer) or any(held.value().is_split for held in trained):
            # Which entries a rank has depends on its shards, so each counts as one.
            own = stages, [held.value().region() for held in trained], [held.name for held in state]
            self.shards.append((own, ""))
            self._tensors(state, apart=True)
            return found
        entries = (each for each in innermost(optimizer).state.values() if type(each) is dict)
        others = (
            {key: value for key, value in each.items() if not is_a(value, torch.Tensor)} for each in entries
        )
        counts = sorted(self.digest(each, depth) for each in others if each)
        return {**found, "state": digest_of(self._tensors(state, named=False), counts)}

    def _tensors(self, tensors: Iterable[Held], apart: bool = False, named: bool = True) -> str:
        found = [(held.name if named else "", self._tensor(held, apart)) for held in tensors]
        return digest_of([each for each in found if each[1]])

    def _tensor(self, held: Held, apart: bool = False) -> str:
        shard = held.value()
        local, outline = shard.local, (tuple(map(str, shard.shape)), str(shard.local.dtype))
        self.devices.add(str(local.device))
        self.sizes[reading.place_of(local)] = reading.size_of(local)
        values = ""
        try:
            if self._read is None:
                raise reading.Unreadable("the ranks are running")
            values = self._read(local)
        except reading.Unreadable as error:
            self.unread = self.unread or str(error)
        if not (apart or shard.is_split or held.stage is not None):
            return digest_of(outline, values)
        # Partial sums differ by their nature.
        self.shards.append(((held.stage, held.name, shard.region()), "" if shard.start is None else values))
        return digest_of(outline) if held.stage is None else ""

    def _count(self, value: Any, size: int) -> None:
        self.sizes[id(value)] = size
        self._known.setdefault(id(value), (value, ""))


def _trains(held: Held) -> bool:
    return bool(
        held.source.share.trained.requires_grad
        if type(held.source) is Flattened
        else held.source.requires_grad
    )


def _hooks(module: Any) -> list[str]:
    """By name, since a wrapper's hooks hold its rank."""
    hooks = (hook for name in FORWARD_HOOKS for hook in vars(module).get(name, {}).values())
    return [hook.__qualname__ if type(hook) is types.FunctionType else type(hook).__name__ for hook in hooks]


def _is_data(value: Any, known: Container[int], depth: int = 3) -> bool:
    """Whether it consists of plain values, tensors and code."""
    if type(value) in (list, tuple, set, frozenset, dict, collections.OrderedDict):
        items = value.values() if is_a(value, dict) else value
        return depth > 0 and all(_is_data(each, known, depth - 1) for each in items)
    kinds = (torch.Tensor, np.ndarray, torch.ScriptObject, types.FunctionType, type, weakref.ref)
    return id(value) in known or is_a(value, kinds) or spelled(value) is not None


def _class_data(kind: type) -> dict[str, Any]:
    """The values that the user's own classes set in their bodies, or have been given since."""
    own = (
        base for base in reversed(kind.__mro__) if is_users(sys.modules.get(vars(base).get("__module__", "")))
    )
    return {
        name: each
        for base in own
        for name, each in vars(base).items()
        if not name.startswith("_") and not hasattr(type(each), "__get__")
    }


def _settings_of(value: Any) -> dict[str, Any] | None:
    """The named parts of a class or a module, either of which may serve as a config."""
    if is_a(value, type):
        members = {name: each for base in reversed(value.__mro__) for name, each in vars(base).items()}
        plain = {
            name: each for name, each in members.items() if name[:1] != "_" and spelled(each) is not None
        }
        own = vars(value) if vars(value).get("__module__") == "__main__" else {}
        code = {name: each for name, each in own.items() if _inside(each) is not None}
        return {"": value.__qualname__, **plain, **code, **_class_data(value)}
    if not is_a(value, types.ModuleType):
        return None
    own = vars(value) if is_users(value) and vars(value).get("__name__") != "__main__" else {}
    data = {name: each for name, each in own.items() if name[:1] != "_" and not is_a(each, types.ModuleType)}
    return {"": vars(value).get("__name__"), **data}


def is_table(value: Any) -> bool:
    return any(
        type(value) is getattr(sys.modules.get("pandas"), name, None) for name in ("DataFrame", "Series")
    )


def _inside(value: Any) -> Any:
    """What stands for a value of one of the standard classes that hide their state."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__
    if kind is types.CellType:
        return gc.get_referents(value)  # it may be empty
    if kind is types.CodeType:
        return value.co_code, value.co_names, value.co_consts
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is property:
        return [value.fget]
    if kind is torch.ScriptObject:  # as the weights of a quantised layer are
        return [value.__getstate__()]
    if kind is weakref.ref:
        return [value()]
    if kind is types.BuiltinFunctionType:
        return value.__name__, value.__self__
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is torch.Generator:
        return [value.get_state().tolist()]
    if kind is random.Random:
        return value.getstate()
    if kind is np.random.Generator:
        return value.bit_generator.state
    return value.get_state(legacy=False) if kind is np.random.RandomState else None
