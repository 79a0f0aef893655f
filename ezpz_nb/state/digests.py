"""Digests that are equal in two processes wherever the code and the data are equal.

Snapshots and submitted jobs store some of these, so the digest of a given value must not change.
"""

from __future__ import annotations

import copyreg
import pickle
import sys
import types
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from ezpz_nb.state import code
from ezpz_nb.state.walking import are_atoms, is_a, is_atom

_BYTES = (bytes, bytearray, memoryview, pickle.PickleBuffer)
_KNOWN_BY_NAME = (types.ModuleType, types.MemberDescriptorType, types.GetSetDescriptorType)
# `summarize` reads for about a quarter of a second at most. Its cost is counted in bytes, and an object or
# an item of a list takes as long as the number of bytes given here.
_SUMMARY_BYTES = 1 << 28
_OBJECT_BYTES = 1 << 12
_ITEM_BYTES = 1 << 8

Fingerprint = dict[str, str]  # a digest for each attribute of a class


class Digest(str):
    """A digest that stands for a value among the parts of another."""


def digest_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))


class Digester:
    """Digests a value by digesting its parts. A subclass decides otherwise what the parts of a value are."""

    # If so, a value that cannot be pickled raises. If not, a handle such as a lock is equal to any other of
    # its class, and a value that raises when it is read is equal to nothing.
    is_strict = False

    def __init__(self) -> None:
        # By id. Each entry holds its value, so that no other value gets that id.
        self.known: dict[int, tuple[str, Any]] = {}

    def assume(self, value: Any, digest: str) -> None:
        """Use this digest for the value from now on, without reading it."""
        self.known[id(value)] = (digest, value)

    def digest(self, value: Any) -> str:
        kind = type(value)
        if kind is Digest:
            return value
        if is_atom(value):
            return digest_text(ascii(hex(value) if kind is int else [value]))  # Python won't print a huge int
        if kind in _BYTES:
            return xxhash.xxh3_128_hexdigest(value.raw() if kind is pickle.PickleBuffer else value)
        if id(value) not in self.known:
            self.assume(value, "itself")  # for a part that refers back to it
            self.assume(value, self.compute(value))
        return self.known[id(value)][0]

    def compute(self, value: Any) -> str:
        try:
            return digest_text(" ".join([type(value).__name__, *map(self.digest, self.parts(value))]))
        except Exception:
            if self.is_strict:
                raise
            return uuid.uuid4().hex

    def parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (list, tuple):
            return [ascii(value)] if are_atoms(value) else value
        if kind in (dict, types.MappingProxyType):
            return list(value), list(value.values())
        if kind in (set, frozenset):
            return sorted(map(self.digest, value))
        if is_a(value, (type, types.FunctionType, code.CachedFunction)) and code.is_importable(value):
            return value.__module__, value.__qualname__
        if is_a(value, type):
            return value.__qualname__, value.__bases__, code.own_attributes(value)
        if kind is types.FunctionType:
            return *code.parts_of_code(value), vars(value)
        if (parts := code.parts_of_code(value)) is not None:
            return parts
        if is_a(value, _KNOWN_BY_NAME):
            return [value.__name__]
        torch = sys.modules.get("torch")
        if torch and kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            return _parts_of_tensor(value)
        return self._parts_by_pickling(value)

    def _parts_by_pickling(self, value: Any) -> Iterable[Any]:
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5)
        except TypeError:
            if self.is_strict:
                raise
            return []
        if isinstance(reduced, str):
            return [reduced]
        items = [list(iterator or ()) for iterator in reduced[3:5]]
        return [*reduced[:3], *items]


def _parts_of_tensor(tensor: Any) -> Iterable[Any]:
    from ezpz_nb.state.tensors import digest_values

    values = None if tensor.is_meta else Digest(digest_values([tensor.detach().resolve_conj().resolve_neg()]))
    return str(tensor.dtype), tuple(tensor.shape), values


def digest(value: Any) -> str:
    return Digester().digest(value)


def fingerprint(cls: type) -> Fingerprint:
    digester = Digester()
    digester.assume(cls, "itself")
    return {name: digester.digest(value) for name, value in code.own_attributes(cls).items()}


class Summary(NamedTuple):
    digest: str | None  # None if the value is too large
    functions: list[types.FunctionType]  # those in it that cannot be imported


class _TooLarge(BaseException):
    """This is no Exception, since that would count as a part that cannot be read."""


class _Summarizer(Digester):
    def __init__(self) -> None:
        super().__init__()
        self.functions: list[types.FunctionType] = []
        self._bytes_left = _SUMMARY_BYTES

    def digest(self, value: Any) -> str:
        self._bytes_left -= _OBJECT_BYTES
        if id(value) not in self.known:
            self._bytes_left -= _cost(value)
        if self._bytes_left < 0:
            raise _TooLarge
        return super().digest(value)

    def parts(self, value: Any) -> Iterable[Any]:
        if type(value) is types.FunctionType and not code.is_importable(value):
            self.functions.append(value)
        return super().parts(value)


def _cost(value: Any) -> int:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if type(value) in (str, bytes, bytearray):
        return len(value)
    if type(value) in (list, tuple, dict, set, frozenset):
        return _ITEM_BYTES * len(value)
    if torch and is_a(value, torch.Tensor):
        return value.numel() * value.element_size()
    if numpy and is_a(value, numpy.ndarray):
        return value.nbytes
    return 0


def summarize(value: Any) -> Summary:
    """Digest a value if that is quick, and list the functions in it."""
    summarizer = _Summarizer()
    try:
        return Summary(summarizer.digest(value), summarizer.functions)
    except _TooLarge:
        return Summary(None, summarizer.functions)
