"""Digests a variable part by part, so that the kernel can say in which part the ranks differ.

Unlike the digester that it derives from, it never pickles, since that would run the user's code.
"""

from __future__ import annotations

import collections
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.hooks import RemovableHandle

from ezpz_nb.compat import torchscript
from ezpz_nb.compat.abilities import READ_SCRIPTED
from ezpz_nb.compat.spellings import FORWARD_HOOKS
from ezpz_nb.frameworks.lookup import attribute_prefixes
from ezpz_nb.frameworks.parameters import join
from ezpz_nb.inspection import reading, values
from ezpz_nb.inspection.holdings import (
    OF_EVERY_MODULE,
    Holdings,
    NamedTensor,
    class_name,
    groups_of,
    innermost,
    is_model,
    is_optimizer,
)
from ezpz_nb.state.digests import Digest, Digester, digest_text
from ezpz_nb.state.walking import are_atoms, attributes_of, is_a

SEQUENCES = (list, tuple, collections.deque)
_COLLECTIONS = (*SEQUENCES, set, frozenset)
_MOST_DEPTH = 128  # a level takes six of the 1,000 frames that Python allows
_MOST_DEPTH_IN_LIBRARIES = 16  # a library's object may lead to everything in the process
_MOST_NAMED_ITEMS = 10_000  # of a list
_MOST_PARTS = 32
_CACHED_HASH = re.compile(r"_(\w+_)?hash")  # each process hashes text differently


def digest_of(*parts: object) -> Digest:
    """The parts must be plain values, whose repr shows all of them."""
    return Digest(digest_text(repr(parts))[:12])


class Contents(Digester):
    """Reads one variable, and notes on the way what memory it takes and what could not be read."""

    def __init__(self, holdings: Holdings, digest_tensor: Callable[[Any], str] | None) -> None:
        """`digest_tensor` is None if tensors cannot be read now."""
        super().__init__()
        self.unread = ""  # why some of the value is in no digest
        self.devices: set[str] = set()
        self.sizes: dict[object, int] = {}  # in bytes, by the id of an object or the memory of a tensor
        self.shards: list[tuple[object, str]] = []  # where each lies, and its digest
        self.with_graphs: list[torch.Tensor] = []  # the tensors that have a `grad_fn`
        self._holdings, self._digest_tensor = holdings, digest_tensor
        self._levels_left = _MOST_DEPTH

    def digest(self, value: Any) -> str:
        if type(value) is Digest:
            return value
        if self._levels_left == 0 and id(value) not in self.known:
            self._note_unread("it is nested too deeply")
            return ""
        if type(value) in values.SCALARS:
            self._note_size(value, sys.getsizeof(value))
        return super().digest(value)

    def compute(self, value: Any) -> str:
        levels = self._levels_left
        allowed = levels if values.may_be_config(value) else min(levels, _MOST_DEPTH_IN_LIBRARIES)
        self._levels_left = allowed - 1
        try:
            parts = self.digests_by_part(value)
        finally:
            self._levels_left = levels
        return digest_of(type(value).__name__, sorted(parts.items()))

    def digests_by_part(self, value: Any) -> dict[str, str]:
        """If the value has too many parts to name, or none, the only key is the empty one."""
        self.assume(value, "itself")
        found = {name: self.digest(each)[:12] for name, each in self._parts(value).items()}
        return found if len(found) <= _MOST_PARTS else {"": digest_of(sorted(found.items()))}

    def named_parts(self, value: Any) -> dict[str, Any]:
        """Return all the parts in which it can differ. Some have only a Digest in place of their value.

        A part's name is an attribute's, or a key or an index in brackets.
        """
        if is_model(value):
            found = self._model(value)
            if found.pop("settings", None):
                found.update(_each_object_once(self._model_settings(value)))
        elif is_optimizer(value):
            found = self._optimizer(value)
            del found["settings"]
            found["param_groups"] = _group_settings(value)
        elif base := next((base for base in SEQUENCES if is_a(value, base)), None):
            items = list(base.__iter__(value))  # type: ignore[attr-defined]
            names = values.field_names(value) or (f"[{index}]" for index in range(len(items)))
            found = dict(zip(names, items)) if len(items) <= _MOST_NAMED_ITEMS else {}
        else:
            found = {} if is_a(value, torch.Tensor) else self._any_other(value)
        return {name: each for name, each in found.items() if name}

    def _parts(self, value: Any) -> dict[str, Any]:
        if is_a(value, torch.Tensor):
            tensor = NamedTensor("", self._holdings.parameters.behind(value))
            found = {"": Digest(self._tensor(tensor)), "requires_grad": Digest(tensor.trained.requires_grad)}
            return {**found, **self._attributes_of_tensors([tensor])}
        if is_model(value):
            return self._model(value)
        if is_optimizer(value):
            return self._optimizer(value)
        return self._any_other(value)

    def _any_other(self, value: Any) -> dict[str, Any]:
        if is_a(value, dict):
            self._note_size(value, dict.__sizeof__(value))
            found = self._items(dict.items(value))
        elif is_a(value, types.MappingProxyType):
            found = self._items(value.items())
        elif (whole := self._without_named_parts(value)) is not None:
            found = {"": Digest(whole)}
            if not is_a(value, (*_COLLECTIONS, np.ndarray)):  # a subclass of these may have attributes too
                return found
        elif (settings := values.settings_of(value)) is not None:
            return settings
        else:
            if not values.is_transparent(type(value)):
                self._note_unread(f"a {type(value).__name__} cannot be compared")
            found = values.class_data(type(value))
        attributes = values.attributes_and_slots(value).items()
        return {
            **found,
            **{str(name): each for name, each in attributes if not _CACHED_HASH.fullmatch(str(name))},
        }

    def _items(self, items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        return {f"[{values.spelled(key) or self._spell_key(key)}]": each for key, each in list(items)}

    def _spell_key(self, key: Any) -> str:
        if type(key) is tuple and are_atoms(key):
            return repr(key)
        return f"<{type(key).__name__} {self.digest(key)}>"

    def _without_named_parts(self, value: Any) -> str | None:
        if (text := values.spelled(value)) is not None:
            if type(value) in values.SCALARS:
                self._note_size(value, sys.getsizeof(value))
            return digest_of(text)
        for base in _COLLECTIONS:
            if is_a(value, base):
                return self._collection(value, base)
        if is_a(value, np.ndarray):
            return self._array(np.asarray(value))
        if values.is_table(value):
            return self._table(value)
        stand_in = values.hidden_state(value)
        if stand_in is None:
            return None
        sizes, self.sizes = self.sizes, {}  # what stands for the value is not its memory
        found = self.digest(stand_in)
        self.sizes = sizes
        return found

    def _collection(self, value: Any, base: Any) -> str:
        items = list(base.__iter__(value))
        self._note_size(value, base.__sizeof__(value))
        if base in SEQUENCES and set(map(type, items)) <= {bool, int, float, str}:  # there may be millions
            self._note_size(items, sum(map(sys.getsizeof, items)))
            return digest_of(items)
        digests = [self.digest(each) for each in items]
        return digest_of(digests if base in SEQUENCES else sorted(digests))

    def _array(self, array: Any) -> str:
        self._note_size(array, array.nbytes)
        if array.dtype.hasobject:
            return self.digest(array.tolist())
        summary = xxhash.xxh3_64()
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for chunk in np.nditer(array, flags, order="C", buffersize=1 << 18):
            summary.update(chunk.tobytes())  # type: ignore[attr-defined]
        return digest_of(array.shape, str(array.dtype), summary.hexdigest())

    def _table(self, table: Any) -> str:
        self._note_size(table, int(np.sum(table.memory_usage())))
        rows = sys.modules["pandas"].util.hash_pandas_object(table).to_numpy()
        columns = [str(column) for column in getattr(table, "columns", ())]
        return digest_of(xxhash.xxh3_64_hexdigest(rows), columns, str(table.dtypes))

    def _model(self, model: Any) -> dict[str, Any]:
        tensors, modules = self._holdings.of_model(model), list(self._holdings.modules(model))
        found = {
            "parameters": self._tensors(each for each in tensors if each.role == "parameter"),
            "buffers": self._tensors(each for each in tensors if each.role == "buffer"),
        }
        if any(stage is not None for _, _, stage in modules):  # the stages of a pipeline have other layers
            return found
        # An attribute may refer to a layer or a parameter, which are compared in their own right.
        for tensor in tensors:
            self.known.setdefault(id(tensor.source), (digest_of(tensor.name), tensor.source))
        for path, module, _ in modules:
            self.known.setdefault(id(module), (digest_of(path), module))
        unwrapped = {path: module for path, module, _ in modules}.values()
        settings = {name: self.digest(each) for name, each in self._model_settings(model).items()}
        return {
            **found,
            "layers": digest_of([(path, class_name(module)) for path, module, _ in modules]),
            "requires_grad": digest_of([each.trained.requires_grad for each in tensors]),
            "settings": digest_of(sorted(settings.items())),
            "hooks": digest_of([_hook_names(module) for module in unwrapped]),
            "training mode": digest_of([_is_training(module) for _, module, _ in modules]),
            **self._attributes_of_tensors(tensors),
        }

    def _model_settings(self, model: Any) -> dict[str, Any]:
        """Return the layers' own attributes, such as a convolution's stride or a quantised weight."""
        # A wrapper knows its rank. It has the same path as the module inside, which replaces it here.
        unwrapped = {path: module for path, module, _ in self._holdings.modules(model)}
        prefixes = attribute_prefixes()
        found = {}
        for path, module in unwrapped.items():
            if is_a(module, torch.jit.ScriptModule) and not READ_SCRIPTED.on:
                self._note_unread(READ_SCRIPTED.problem)
                continue
            for name, value in _attributes_of_layer(module).items():
                if name in OF_EVERY_MODULE or name.startswith(prefixes) or type(value) is RemovableHandle:
                    continue
                if not name.startswith("_") or self._is_data(value):
                    found[join(path, name)] = value
                else:  # such as a trainer, which knows its rank and leads to much else
                    self._note_unread(f"{type(module).__name__}.{name} was not compared")
        return found

    def _is_data(self, value: Any, depth: int = 3) -> bool:
        """Whether it consists of plain values, tensors and code."""
        if type(value) in (list, tuple, set, frozenset, dict, collections.OrderedDict):
            items = value.values() if is_a(value, dict) else value
            return depth > 0 and all(self._is_data(each, depth - 1) for each in items)
        kinds = (torch.Tensor, np.ndarray, torch.ScriptObject, types.FunctionType, type, weakref.ref)
        return id(value) in self.known or is_a(value, kinds) or values.spelled(value) is not None

    def _attributes_of_tensors(self, tensors: list[NamedTensor]) -> dict[str, Any]:
        """Digest what has been set on whole tensors, such as the scales of quantised ones."""
        found = []
        for tensor in tensors:
            if is_a(tensor.source, torch.Tensor) and not tensor.value().placement:
                found.append(
                    {name: each for name, each in vars(tensor.source).items() if not name.startswith("_")}
                )
        return {"attributes": Digest(self.digest(found))} if any(found) else {}

    def _optimizer(self, optimizer: Any) -> dict[str, Any]:
        holdings = self._holdings
        found = {"settings": Digest(self.digest(_group_settings(optimizer)))}
        trained, state = holdings.trained_by(optimizer), holdings.state_of(optimizer)
        stages = sorted({each.stage for each in trained if each.stage is not None})
        if stages or holdings.shards_state(optimizer) or any(each.value().is_split for each in trained):
            # Which entries a rank has depends on its shards, so all of them count as shards.
            place = stages, [each.value().region() for each in trained], [each.name for each in state]
            self.shards.append((place, ""))
            for each in state:
                self._tensor(each, is_shard=True)
            return found
        counters = []
        for entry in innermost(optimizer).state.values():
            if type(entry) is dict and (
                others := {key: each for key, each in entry.items() if not is_a(each, torch.Tensor)}
            ):
                counters.append(self.digest(others))
        return {**found, "state": digest_of([self._tensor(each) for each in state], sorted(counters))}

    def _tensors(self, tensors: Iterable[NamedTensor]) -> str:
        digests = [(each.name, self._tensor(each)) for each in tensors]
        return digest_of([(name, digest) for name, digest in digests if digest])

    def _tensor(self, tensor: NamedTensor, is_shard: bool = False) -> str:
        """Digest what should be equal on all ranks. The values of a shard go into `shards` instead."""
        shard = tensor.value()
        outline = (tuple(map(str, shard.shape)), str(shard.local.dtype))
        if is_a(tensor.source, torch.Tensor) and tensor.source.grad_fn is not None:
            self.with_graphs.append(tensor.source)
        self.devices.add(str(shard.local.device))
        self.sizes[reading.place_of(shard.local)] = reading.size_of(shard.local)
        of_values = ""
        try:
            if self._digest_tensor is None:
                raise reading.Unreadable("the ranks are running")
            of_values = self._digest_tensor(shard.local)
        except reading.Unreadable as error:
            self._note_unread(str(error))
        if not (is_shard or shard.is_split or tensor.stage is not None):
            return digest_of(outline, of_values)
        is_partial_sum = shard.start is None  # those are meant to differ
        self.shards.append(((tensor.stage, tensor.name, shard.region()), "" if is_partial_sum else of_values))
        return digest_of(outline) if tensor.stage is None else ""

    def _note_size(self, value: Any, size: int) -> None:
        self.sizes[id(value)] = size
        self.known.setdefault(id(value), ("", value))  # so that no other value gets its id

    def _note_unread(self, reason: str) -> None:
        self.unread = self.unread or reason


def _each_object_once(settings: dict[str, Any]) -> dict[str, Any]:
    """Many layers may refer to one config, which keeps its first name."""
    first_names = {id(each): name for name, each in reversed(settings.items())}
    return {
        name: each
        for name, each in settings.items()
        if first_names[id(each)] == name or not attributes_of(each)
    }


def _group_settings(optimizer: Any) -> list[dict[str, Any]]:
    return [{**group, "params": None} for group in groups_of(optimizer)]


def _attributes_of_layer(module: Any) -> dict[str, Any]:
    if is_a(module, torch.jit.ScriptModule):
        return torchscript.settings_of(module)
    return {**values.class_data(type(module)), **vars(module)}


def _is_training(module: Any) -> bool | None:
    if is_a(module, torch.jit.ScriptModule):
        return getattr(module, "training", None)  # a frozen one has no mode
    return vars(module).get("training")


def _hook_names(module: Any) -> list[str]:
    """Hooks are compared only by name, since those of a wrapper hold its rank."""
    hooks = [hook for name in FORWARD_HOOKS for hook in vars(module).get(name, {}).values()]
    return [hook.__qualname__ if type(hook) is types.FunctionType else type(hook).__name__ for hook in hooks]
