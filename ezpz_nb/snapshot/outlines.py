"""Outlines a variable quickly, so that it can be compared with another rank's, or with its earlier self.

An outline has an entry for each place in the value. A small plain value is there itself, and anything else
as a digest. The work is bounded, and is the same on ranks whose values are alike.
"""

from __future__ import annotations

import collections
import enum
import io
import marshal
import sys
import types
import uuid
import weakref
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import cloudpickle
import torch
import xxhash

from ezpz_nb import frameworks
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.snapshot import paths
from ezpz_nb.snapshot.paths import Path
from ezpz_nb.state import code, tensors, torch_objects, walking
from ezpz_nb.state.checksums import digest_state
from ezpz_nb.state.digests import digest, digest_text
from ezpz_nb.state.walking import are_atoms, is_a, is_atom

# The cost of an outline is counted in objects. So many bytes take as long as one object does.
_BYTES_PER_OBJECT = 1 << 14
_MOST_OBJECTS = 20_000
_LONGEST_LIST = 1000  # of plain values, to be in the outline itself
_LARGEST_SMALL_TENSOR = 16  # elements
_WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
_ORDINARY_DTYPES = (
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.bool,
)
_WIDEST = 256  # a container with more items is one entry
_LONGEST_READ_WHOLE = 20_000  # items of a container
_LARGEST_READ_WHOLE = 16 << 20  # bytes of a tensor, an array or a text
_SAMPLED_ITEMS = 64
_SAMPLED_ELEMENTS = 1 << 12  # in each of those samples of a tensor
_SAMPLED_WEIGHTS = 64  # of each parameter

Entry = tuple[bool, Any]  # whether the second item is the value itself, or else its digest
_OF_A_LIBRARY = "library "  # begins the digest of such an object as a logger, a file or a progress bar


@dataclass(frozen=True)
class SmallTensor:
    """Such as a running loss."""

    dtype: str
    shape: tuple[int, ...]
    values: list[Any]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> SmallTensor:
        return cls(tensors.dtype_name(tensor), tuple(tensor.shape), tensor.detach().reshape(-1).tolist())


@dataclass
class Outline:
    entries: dict[Path, Entry] = field(default_factory=dict)
    cost: int = 0
    is_complete: bool = True  # if not, the value was too large or could not be read, and is equal to no other
    is_sampled: bool = False  # only samples of its largest parts were read


def outline(value: Any) -> Outline:
    return _Outliner(Outline()).run(value)


def is_of_a_library(entry: Entry) -> bool:
    is_plain, content = entry
    return not is_plain and content.startswith(_OF_A_LIBRARY)


class _Outliner:
    def __init__(self, result: Outline) -> None:
        self._result = result

    def run(self, value: Any, entries: dict[Path, Entry] | None = None) -> Outline:
        """Go breadth first, so that an outline which is cut short has the value's own attributes."""
        result = self._result
        entries = result.entries if entries is None else entries
        waiting: collections.deque[tuple[Path, Any]] = collections.deque([((), value)])
        seen: dict[int, Any] = {}
        while waiting and result.cost < _MOST_OBJECTS:
            path, item = waiting.popleft()
            result.cost += 1
            try:
                entries[path], children = self._entry(item, seen)
            except (Exception, SystemExit):  # the code of its class may have run, and no cell must fail by it
                entries[path], children, result.is_complete = (False, uuid.uuid4().hex), [], False
            waiting += [((*path, step), child) for step, child in children]
        result.is_complete &= not waiting
        return result

    def _entry(self, value: Any, seen: dict[int, Any]) -> tuple[Entry, paths.Children]:
        if _is_small_and_plain(value):
            return (True, list(value) if type(value) is list else value), []
        if _is_small_tensor(value):
            self._result.cost += 2 if value.is_cpu else 20
            return (True, SmallTensor.of(value)), []
        if _is_handle(value):
            return (False, f"{_OF_A_LIBRARY}handle"), paths.children(value)
        if id(value) in seen:
            return (False, "seen"), []
        seen[id(value)] = value
        summary, children = self._read(value)
        return (False, f"{summary} {type(value).__name__}"), children

    def _read(self, value: Any) -> tuple[str, paths.Children]:
        """Return a digest of all in a value that is not among its children, and those."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, torch.Tensor):
            return self._tensor(value), []
        if issubclass(kind, torch.nn.Module):
            return self._module(value), paths.children(value)
        if issubclass(kind, torch.optim.Optimizer):
            return self._weights([each for group in value.param_groups for each in group["params"]]), []
        if issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
            return "", [child for child in paths.children(value) if child[0][1] == "optimizer"]
        if issubclass(kind, (dict, set, frozenset, *paths.SEQUENCES)):
            return self._container(value)
        if numpy and issubclass(kind, numpy.ndarray) and not value.dtype.hasobject:
            return self._array(value), []
        if kind in (str, bytes, bytearray):
            return self._hash(value.encode(errors="backslashreplace") if kind is str else value), []
        if kind is int:
            return self._hash(hex(value).encode()), []
        if kind is types.FunctionType and not code.is_importable(value):
            return digest(value.__code__), paths.children(value)
        if issubclass(kind, (type, types.FunctionType, types.ModuleType, code.CachedFunction, enum.Enum)):
            return digest(value), []
        if kind is torch.Generator:
            return self._tensor(value.get_state()), []
        if kind is torch.device:  # a restore gives each rank its own
            return value.type, []
        if paths.is_opaque(value) or is_kind(value, "torch.", "GradScaler") or issubclass(kind, _WEAK):
            return _OF_A_LIBRARY, []
        if _is_all_attributes(kind):
            return "" if paths.is_users_object(value) else _OF_A_LIBRARY, paths.children(value)
        return self._by_pickling(value)

    def _by_pickling(self, value: Any) -> tuple[str, paths.Children]:
        """For an object whose class is written in C. A handle, such as a lock, equals any of its class."""
        if type(value).__module__ == "itertools":  # Python 3.12 warns if these are pickled
            self._result.is_complete = False
            return "", []
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except TypeError:
            reduced = None
        parts = reduced[:3] if type(reduced) is tuple else reduced
        return self._folded([parts]), paths.children(value)

    def _container(self, value: Any) -> tuple[str, paths.Children]:
        size = len(value)
        if size <= _WIDEST and len(children := paths.children(value)) == size:
            return "" if is_a(value, dict) else str(size), children
        if is_a(value, (set, frozenset)) and size <= _LONGEST_READ_WHOLE:  # each process has its own order
            self._result.cost += size // 10
            return digest(sorted(map(repr, value))) if are_atoms(value) else digest(value), []
        if size <= _LONGEST_READ_WHOLE and _is_built_in(value):
            try:
                self._result.cost += size // 50
                return self._hash(marshal.dumps(value, 2)), []  # later versions depend on what is interned
            except ValueError:
                pass
        stride = 1 if size <= _WIDEST else size // _SAMPLED_ITEMS
        self._result.is_sampled |= stride > 1
        if type(value) in (list, tuple):
            chosen = list(value[::stride])
        else:  # it can only be read from its beginning
            items = dict.items(value) if is_a(value, dict) else value
            chosen = list(
                islice(items, 0, _LONGEST_READ_WHOLE, min(stride, _LONGEST_READ_WHOLE // _SAMPLED_ITEMS))
            )
        return f"{size} {self._folded(chosen)}", []

    def _folded(self, values: list[Any]) -> str:
        entries: dict[Path, Entry] = {}
        self.run(values, entries)
        return digest_text(ascii(entries))

    def _hash(self, data: Any) -> str:
        self._result.cost += min(len(data) // _BYTES_PER_OBJECT, _MOST_OBJECTS // 20)
        return xxhash.xxh3_128_hexdigest(data)

    def _sample(self, values: Any, size: int, item_size: int) -> list[Any]:
        """Return parts of a tensor or an array, which are all of it unless it is large."""
        if size * item_size <= _LARGEST_READ_WHOLE:
            self._result.cost += size * item_size // _BYTES_PER_OBJECT
            return [values]
        self._result.is_sampled = True
        self._result.cost += 5 * _SAMPLED_ITEMS
        while len(values) < _SAMPLED_ITEMS and values.ndim > 1:
            values = values[len(values) // 2]
        rows = max(1, _SAMPLED_ELEMENTS * len(values) // size)
        starts = range(0, len(values), max(1, len(values) // _SAMPLED_ITEMS))
        return [values[start : start + rows].reshape(-1)[: 16 * _SAMPLED_ELEMENTS] for start in starts]

    def _array(self, array: Any) -> str:
        parts = self._sample(array, array.size, array.itemsize)
        return f"{array.dtype} {array.shape} {digest([part.tobytes() for part in parts])}"

    def _tensor(self, tensor: Any) -> str:
        if torch_objects.is_lazy(tensor):
            return "lazy"
        if not torch_objects.is_leaf(tensor):  # the result of this rank's forward pass
            self._result.is_complete = False
            return ""
        own = frameworks.shard_of(tensor).local.detach()
        if own.is_meta or not tensors.has_memory(own):
            return f"{tensor.dtype} {tensor.shape}"
        self._result.cost += 5 if own.is_cpu else 20
        own = own.dequantize() if own.is_quantized else own.resolve_conj().resolve_neg()
        is_sparse = own.layout != torch.strided
        if is_sparse:
            own = own.to_sparse().coalesce()
        parts = [own.indices(), own.values()] if is_sparse else [own]
        samples = [each for part in parts for each in self._sample(part, part.numel(), part.element_size())]
        return f"{tensor.dtype} {tensor.shape} {digest_state(samples)}"

    def _module(self, model: torch.nn.Module) -> str:
        kinds = [type(each).__name__ for each in model.modules()]
        weights: list[torch.Tensor] = list(model.parameters())
        if not any(each.requires_grad for each in weights):  # in training, each rank has its own buffers
            weights += model.buffers()
        self._result.cost += min(len(kinds), _MOST_OBJECTS // 20)
        adapter = frameworks.model_of(model)
        if adapter and adapter.is_distributed:  # its framework knows which ranks hold what
            return digest(kinds)
        return f"{digest(kinds)} {self._weights(weights)}"

    def _weights(self, weights: list[torch.Tensor]) -> str:
        """Read a few values of some. Weights that were drawn or trained apart differ all over."""
        chosen = weights[:: max(1, len(weights) // _SAMPLED_ITEMS)]
        whole = [each.detach() for each in chosen if frameworks.is_whole(each) and tensors.is_plain(each)]
        self._result.cost += 5 * len(whole)
        return digest_state([len(weights), [each.flatten()[:_SAMPLED_WEIGHTS] for each in whole]])


def _is_small_and_plain(value: Any) -> bool:
    kind = type(value)
    if kind is list or kind is tuple:
        return len(value) <= _LONGEST_LIST and are_atoms(value) and all(map(_is_short, value))
    return is_atom(value) and _is_short(value)


def _is_small_tensor(value: Any) -> bool:
    if type(value) is not torch.Tensor or not tensors.is_plain(value) or not tensors.has_memory(value):
        return False
    is_trained = value.requires_grad and torch_objects.is_leaf(value)
    return value.numel() <= _LARGEST_SMALL_TENSOR and not is_trained and value.dtype in _ORDINARY_DTYPES


def _is_handle(value: Any) -> bool:
    is_file = is_a(value, io.IOBase) and not is_a(value, (io.BytesIO, io.StringIO))
    return is_file or is_kind(value, "tqdm", "tqdm")


def _is_short(atom: Any) -> bool:
    if type(atom) is int:  # Python refuses to write a very long one as text
        return atom.bit_length() <= _LONGEST_LIST
    return type(atom) is not str or len(atom) <= _LONGEST_LIST


def _is_built_in(container: Any) -> bool:
    """Judge by its first item whether a container holds only small values of Python's own types."""
    item: Any = next(iter(dict.values(container) if is_a(container, dict) else container), None)
    if type(item) in (dict, list, tuple):
        return len(item) * len(container) <= 5 * _LONGEST_READ_WHOLE and _is_built_in(item)
    return is_atom(item)


def _is_all_attributes(kind: type) -> bool:
    """Whether its instances have no state but their attributes, as with most classes written in Python."""
    if kind in (types.SimpleNamespace, types.MethodType) or kind.__module__ == "functools":
        return True
    return all(base is object or "__module__" in vars(base) and _is_python(base) for base in kind.__mro__)


def _is_python(kind: type) -> bool:
    # Such a class adds nothing to the size of an instance but pointers to its dict, slots and references.
    slots = sum(type(each) is types.MemberDescriptorType for each in vars(kind).values())
    added = kind.__basicsize__ - (kind.__base__ or object).__basicsize__
    return added <= 8 * (slots + 2) and ("__slots__" in vars(kind) or walking.has_attributes(kind))
