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

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat.storage import storage_key, storage_of, typed
from ezpz_nb.snapshot import objects
from ezpz_nb.state import classes, code, torch_objects
from ezpz_nb.state.leaving_out import LeavingPickler, Survey, explain
from ezpz_nb.state.owners import LeftOut
from ezpz_nb.state.pickling import Call, Globals, Unpickler, module_of_globals
from ezpz_nb.state.walking import are_atoms, attributes_of

Reference = tuple[str, int]  # a variable, and a place in the memo of its pickle
WHOLE = -1  # that place, for the variable's own value
# Copies of these are as good as the original. The first are by id, since not every class can be hashed.
_IMMUTABLE = {*map(id, (type(None), bool, int, float, complex, str, bytes, tuple, frozenset, range, slice))}
_PYTHON_CONSTANTS = (
    enum.Enum,
    types.ModuleType,
    types.BuiltinFunctionType,
    types.CodeType,
    types.MethodDescriptorType,
)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.Size, torch.memory_format)
_CONSTANTS = _PYTHON_CONSTANTS + _TORCH_CONSTANTS
_MANY_ITEMS = 10_000


def _has_identity(value: Any) -> bool:
    """Whether it matters that all who hold this object get the same one back."""
    kind = type(value)
    if id(kind) in _IMMUTABLE or issubclass(kind, _CONSTANTS) or kind.__module__ == "numpy.dtypes":
        return False
    if issubclass(kind, (type, types.FunctionType)):
        return not code.is_importable(value)
    return id(value) not in classes.MARKERS


def _is_large_and_flat(value: Any) -> bool:
    """Whether it is a built-in container with many items, all of them numbers or text."""
    kind = type(value)
    if not (kind is list or kind is dict or kind is set) or len(value) < _MANY_ITEMS:
        return False
    return are_atoms(value) and (kind is not dict or are_atoms(value.values()))


class _PickledApart(Call):
    """A large, flat container in a pickle of its own. No Python code then runs for each of its items."""

    def __init__(self, container: Any) -> None:
        self.container = container
        super().__init__(pickle.loads, pickle.PickleBuffer(pickle.dumps(container, protocol=5)))


@dataclass
class Pickled:
    body: memoryview
    buffers: list[memoryview]
    storages: set[int]
    needs: set[str]  # the variables to whose pickles it refers
    groups: set[str]
    attributes: dict[int, str] = field(default_factory=dict)  # of the value, by their places in the memo
    objects: list[Any] = field(default_factory=list)  # all that are in this pickle


class NamespacePickler:
    def __init__(
        self, namespace: dict[str, Any], groups: Mapping[str, Any], stores_gradient: Callable[[Any], bool]
    ) -> None:
        self.namespace, self.stores_gradient = namespace, stores_gradient
        self.scopes = [namespace]  # all of these come back as the new process's variables
        self.group_keys = {id(group): key for key, group in groups.items()}
        self.pickled: dict[str, Pickled] = {}  # in the order in which to load them
        self.failed: dict[str, str] = {}
        # The attributes that got stand-ins, by labels such as `net.log`: the reason, and the object itself.
        self.left_out: dict[str, tuple[str, Any]] = {}
        self.storages: dict[int, tuple[int, Any]] = {}  # each with its number
        self.references: dict[int, Reference] = {}  # by id
        self.not_begun: dict[int, str] = {}  # the first variable that has each value, by the value's id

    def pickle_all(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if _has_identity(value):
                self.not_begun.setdefault(id(value), name)
        for name in values:
            self._pickle(name, values)

    def _pickle(self, name: str, values: Mapping[str, Any]) -> None:
        if name in self.pickled or name in self.failed:
            return
        value = values[name]
        self.not_begun.pop(id(value), None)
        try:
            try:
                self._accept(name, value, self._dump(value, values, {}), {})
            except (Exception, SystemExit):
                survey = Survey()
                self._dump(value, values, {}, survey)
                if not (left_out := survey.choose(name, value, self.namespace)):
                    raise
                self._accept(name, value, self._dump(value, values, left_out), left_out)
        except (Exception, SystemExit) as error:
            self.failed[name] = explain(error)

    def _dump(
        self,
        value: Any,
        values: Mapping[str, Any],
        left_out: Mapping[int, LeftOut],
        survey: Survey | None = None,
    ) -> _VariablePickler:
        """If the value turns out to hold other variables, those are pickled first, and then it is again."""
        while True:
            if survey:
                survey.clear()
            pickler = _VariablePickler(self, left_out, survey)
            try:
                pickler.dump(value)
            except (Exception, SystemExit):
                if not pickler.must_follow:
                    raise
            if not pickler.must_follow:
                return pickler
            for other in pickler.must_follow:
                self._pickle(other, values)

    def _accept(
        self, name: str, value: Any, pickler: _VariablePickler, left_out: Mapping[int, LeftOut]
    ) -> None:
        buffers = [buffer.raw() for buffer in pickler.buffers]
        pickled = Pickled(pickler.body.getbuffer(), buffers, pickler.storages, pickler.needs, pickler.groups)
        attribute_names = {id(each): attribute for attribute, each in attributes_of(value).items()}
        for key, (index, each) in pickler.memo.copy().items():
            if type(each) is _PickledApart:
                key, each = id(each.container), each.container
            if _has_identity(each) and key not in left_out:
                self.references[key] = (name, WHOLE if each is value else index)
                if key in attribute_names:
                    pickled.attributes[index] = attribute_names[key]
                pickled.objects.append(each)  # this also stops another object from getting its id
        self.pickled[name] = pickled
        for label, reason, each in left_out.values():
            while label in self.left_out:  # the items of a set have no names of their own
                label += "'"
            self.left_out[label] = (reason, each)


class _VariablePickler(LeavingPickler):
    def __init__(
        self, shared: NamespacePickler, left_out: Mapping[int, LeftOut], survey: Survey | None
    ) -> None:
        self.body = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.storages: set[int] = set()
        self.needs: set[str] = set()
        self.groups: set[str] = set()
        self.must_follow: dict[str, None] = {}  # the variables that have to be pickled before this one
        self._shared = shared
        self._apart: dict[int, _PickledApart] = {}  # by the container's id
        super().__init__(self.body, self.buffers.append, left_out, survey)

    def persistent_id(self, value: Any) -> Any:
        kind, shared = type(value), self._shared
        if id(kind) in _IMMUTABLE:
            return None
        if kind is dict and any(value is each for each in shared.scopes):
            return ("namespace",)
        if reference := shared.references.get(id(value)):
            self.needs.add(reference[0])
            return ("shared", *reference)
        if id(value) in shared.group_keys:
            self.groups.add(shared.group_keys[id(value)])
            return ("group", shared.group_keys[id(value)])
        if kind is torch.UntypedStorage or kind is torch.storage.TypedStorage:
            storage, dtype = storage_of(value) or (value.untyped(), getattr(value, "dtype", None))
            if storage.device.type == "meta":
                raise TypeError("it holds a storage that has no values")
            number, _ = shared.storages.setdefault(storage_key(storage), (len(shared.storages), storage))
            self.storages.add(number)
            return ("storage", number, dtype)
        if id(value) in shared.not_begun:
            self.must_follow[shared.not_begun[id(value)]] = None
            return ("later",)
        if id(value) not in self._apart and _is_large_and_flat(value):
            self._apart[id(value)] = _PickledApart(value)
        return ("value", self._apart[id(value)]) if id(value) in self._apart else None

    def reduce_kept(self, value: Any) -> Any:
        is_found_by_name = type(value) is types.FunctionType and code.is_importable(value)
        reduced = NotImplemented if is_found_by_name else frameworks.reduce(value)
        return super().reduce_kept(value) if reduced is NotImplemented else reduced

    def globals_of(self, function: types.FunctionType) -> Globals:
        """The new process gets the old one's variables and modules, so their globals need no copy."""
        if any(function.__globals__ is each for each in self._shared.scopes):
            return Globals(self._shared.namespace)
        module = module_of_globals(function)
        return Globals(module.__name__) if module else super().globals_of(function)

    def reduce_class(self, cls: type, parts: classes.Parts) -> Any:
        """A class that was pushed or pulled stays one class with the notebook's."""
        arguments = (parts.frame, classes.stored_origin(cls))
        return classes.restore, arguments, parts.content, None, None, classes.fill

    def reduce_tensor(self, tensor: Any) -> Any:
        return torch_objects.reduce_exactly(tensor, self._shared.stores_gradient)

    def reduce_object(self, value: Any) -> Any:
        reduced = objects.reduce(value)
        return super().reduce_object(value) if reduced is NotImplemented else reduced


class _VariableUnpickler(Unpickler):
    look_up: Callable[..., Any]

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        if key[0] == "value":
            return key[1]
        if key[0] != "storage":
            return self.look_up(*key)
        _, number, dtype = key
        storage = self.look_up("storage", number)
        return storage if dtype is None else typed(storage, dtype)


def unpickle(body: Any, buffers: list[Any], look_up: Callable[..., Any]) -> dict[int, Any]:
    """Return the objects of a variable by their places. `look_up` takes the parts of a persistent id."""
    unpickler = _VariableUnpickler(io.BytesIO(body), buffers=buffers)
    unpickler.look_up = look_up
    value = unpickler.load()
    return {**unpickler.memo.copy(), WHOLE: value}  # type: ignore[attr-defined]
