"""Writes plain values as JSON, so that any version of Python or torch reads them, and runs no pickle.

Numbers, text, None and lists stand for themselves. Anything else is a JSON object with one key, its kind.
"""

from __future__ import annotations

import collections
import math
import pathlib
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from ezpz_nb.state.walking import is_a

_AS_THEY_ARE = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_DICTS: dict[str, Any] = {"dict": dict, "counter": collections.Counter, "ordered": collections.OrderedDict}
_FACTORIES: dict[str, Any] = {"list": list, "int": int, "float": float, "dict": dict, "set": set}
_DEEPEST = 32


class NotPlain(Exception):
    """The value, or something in it, has no form in JSON."""


def _no_tensor(_: Any) -> Any:
    raise NotPlain


def encode(value: Any, name_tensor: Callable[[Any], str] = _no_tensor, most_items: float = math.inf) -> Any:
    """`name_tensor` stores a tensor, and returns the name under which it has."""
    return _Encoder(name_tensor, most_items).encode(value, 0)


class _Encoder:
    def __init__(self, name_tensor: Callable[[Any], str], most_items: float) -> None:
        self._name_tensor, self._items_left = name_tensor, most_items

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if any(kind is each for each in _AS_THEY_ARE):
            if kind is int and value.bit_length() > 1000:  # Python refuses to print it in decimal
                return {"hex": hex(value)}
            self._count(len(value) // 100 if kind is str else 0)
            return value
        if depth > _DEEPEST:
            raise NotPlain
        if kind is list:
            return self._all(value, depth)
        for name, collection in _COLLECTIONS.items():
            if kind is collection:
                return {name: self._all(value, depth)}
        for name, mapping in _DICTS.items():
            if kind is mapping:
                return {name: self._pairs(value, depth)}
        if kind is collections.defaultdict:
            for name, factory in _FACTORIES.items():
                if value.default_factory is factory:
                    return {"defaultdict": [name, self._pairs(value, depth)]}
        if kind is collections.deque:
            return {"deque": [value.maxlen, self._all(value, depth)]}
        return self._other(value, depth)

    def _other(self, value: Any, depth: int) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")
        if is_a(value, torch.Tensor):
            return {"tensor": self._name_tensor(value)}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if is_a(value, pathlib.PurePath):
            return {"path": str(value)}
        if kind is torch.Generator and value.device.type == "cpu":
            return {"torch generator": self._all(value.get_state().tolist(), depth)}
        if kind is random.Random:
            return {"python generator": self.encode(value.getstate(), depth + 1)}
        if numpy and kind is numpy.random.Generator:
            return {"numpy generator": self.encode(value.bit_generator.state, depth + 1)}
        if numpy and (kind is numpy.ndarray or is_a(value, numpy.generic)) and value.dtype.kind in "biuf":
            self._count(value.size)
            shape = list(value.shape) if kind is numpy.ndarray else None
            return {"array": [value.dtype.name, shape, value.tolist()]}
        raise NotPlain

    def _all(self, values: Any, depth: int) -> list[Any]:
        self._count(len(values))
        return [self.encode(each, depth + 1) for each in values]

    def _pairs(self, mapping: Any, depth: int) -> list[Any]:
        return [*map(list, zip(self._all(mapping.keys(), depth), self._all(mapping.values(), depth)))]

    def _count(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise NotPlain


def decode(encoded: Any, read_tensor: Callable[[str], Any] = _no_tensor) -> Any:
    if type(encoded) is list:
        return [decode(each, read_tensor) for each in encoded]
    if type(encoded) is not dict:
        return encoded
    ((kind, content),) = encoded.items()
    content = decode(content, read_tensor)
    if kind == "tensor":
        return read_tensor(content)
    if kind in _DICTS:
        return _DICTS[kind](dict(content))
    return {**_COLLECTIONS, **_DECODERS}[kind](content)


def _array(content: list[Any]) -> Any:
    import numpy

    dtype, shape, values = content
    array = numpy.array(values, dtype)
    return array[()] if shape is None else array.reshape(shape)


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _numpy_generator(state: dict[str, Any]) -> Any:
    import numpy

    kinds = {kind.__name__: kind for kind in numpy.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return numpy.random.Generator(bits)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "hex": lambda digits: int(digits, 16),
    "defaultdict": lambda content: collections.defaultdict(_FACTORIES[content[0]], content[1]),
    "deque": lambda content: collections.deque(content[1], content[0]),
    "dtype": lambda name: getattr(torch, name),
    "complex": lambda content: complex(*content),
    "path": pathlib.Path,
    "array": _array,
    "torch generator": lambda state: torch.Generator().set_state(
        torch.tensor(state, dtype=torch.uint8, device="cpu")
    ),
    "python generator": _python_generator,
    "numpy generator": _numpy_generator,
}


def overwrite(target: Any, value: Any) -> bool:
    """Give an object the contents of a decoded value, so that all who hold it see them. Say if it could."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if type(target) is not kind:
        return False
    if kind in (list, collections.deque):
        target.clear()
        target.extend(value)
    elif issubclass(kind, (dict, set)):
        target.clear()
        target.update(value)
    elif kind is torch.Generator and target.device.type == "cpu":
        target.set_state(value.get_state())
    elif kind is torch.Tensor and (target.shape, target.dtype) == (value.shape, value.dtype):
        target.detach().copy_(value)
    elif kind is random.Random:
        target.setstate(value.getstate())
    elif numpy and kind is numpy.random.Generator and type(target.bit_generator) is type(value.bit_generator):
        target.bit_generator.state = value.bit_generator.state
    elif numpy and kind is numpy.ndarray and target.shape == value.shape and target.flags.writeable:
        target[...] = value
    else:
        return False
    return True


def tensors_in(encoded: Any) -> list[str]:
    """Return the names of the tensors in an encoded value."""
    if type(encoded) is dict:
        return [encoded["tensor"]] if "tensor" in encoded else tensors_in(*encoded.values())
    if type(encoded) is list:
        return [name for each in encoded if type(each) in (dict, list) for name in tensors_in(each)]
    return []
