"""The one pickler. Snapshots, push, pull, spawned workers, `all_gather` and the journal all derive from it.

It adds to cloudpickle what a training program needs. A subclass decides only what is particular to its
purpose: which globals a function gets, when two classes are the same, and where the bytes of tensors go.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import marshal
import operator
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from ezpz_nb.state import classes, code, rebuilding
from ezpz_nb.state.stored_names import name_today
from ezpz_nb.state.walking import is_a
from ezpz_nb.system.imports import is_users

_FUNCTION_ATTRIBUTES = (
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__doc__",
    "__module__",
    "__qualname__",
)
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")  # a relative import needs these
_LOCK = type(threading.Lock())
_REENTRANT_LOCK = type(threading.RLock())


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Globals(NamedTuple):
    """Where a pickled function gets its globals."""

    scope: Any  # unpickles as the dict of its globals, or as the name of a module
    to_load: tuple[Any, ...] = ()  # unpickled after the function, to put what it reads into that dict


class Pickler(cloudpickle.Pickler):
    # If so, a process that has a class from a cell already gets its attributes overwritten, and no new class.
    reuses_classes = True

    def __init__(
        self, file: Any, buffer_callback: Callable[[pickle.PickleBuffer], object] | None = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._private_scopes: dict[int, dict[str, Any]] = {}  # by the id of the globals that they stand for

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return NotImplemented if _goes_by_name(value) else self.reduce_function(value)
        if issubclass(kind, type):
            if "torch" in sys.modules and (reduced := _torch_objects().reduce_class(value)):
                return reduced
            reduced = super().reducer_override(value)
            parts = classes.take_apart(value, reduced, self.reuses_classes)
            return self.reduce_class(value, parts) if parts else reduced
        if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
            return self.reduce_tensor(value)
        return self.reduce_object(value)

    def reduce_function(self, function: types.FunctionType) -> Any:
        """This is called only for a function that cannot be imported."""
        decorated = code.imported_namesake(function)
        if decorated is not None and inspect.unwrap(decorated) is function and not _is_by_value(function):
            return rebuilding.undecorated, (function.__module__, function.__qualname__)
        scope, to_load = self.globals_of(function)
        arguments = (function.__code__, scope, function.__name__, function.__closure__)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        state = (attributes, vars(function), *to_load)
        return rebuilding.function, arguments, state, None, None, rebuilding.fill_function

    def globals_of(self, function: types.FunctionType) -> Globals:
        """An installed module is imported where the function arrives. Other globals are copied."""
        module = module_of_globals(function)
        if module and module.__spec__ and not is_users(module) and not _is_by_value(function):
            return Globals(module.__name__)
        # Functions that share their globals here share the copy.
        original = function.__globals__
        scope = self._private_scopes.setdefault(id(original), module_attributes(original))
        copy_in = Call(operator.ior, scope, code.globals_read_by(function))
        return Globals(scope, (code.submodules_read_by(function), copy_in))

    def reduce_class(self, cls: type, parts: classes.Parts) -> Any:
        """This is called only for a class that cannot be imported."""
        return classes.restore, (parts.frame, None), parts.content, None, None, classes.fill

    def reduce_tensor(self, tensor: Any) -> Any:
        return _torch_objects().reduce_with_hooks(tensor, _torch_objects().hooks_of(tensor))

    def reduce_object(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            return reduce_code(value)
        if kind is types.CellType:
            # Its contents come after it, since the cell of a method may hold the method's class.
            contents = tuple(code.cell_contents(value)) or None
            return rebuilding.cell, (), contents, None, None, rebuilding.fill_cell
        if kind is code.CachedFunction and not _goes_by_name(value):
            return rebuilding.cached, (value.__wrapped__, value.cache_parameters())
        if kind is weakref.ref:
            return rebuilding.weak_reference, (value(),)
        if kind is weakref.WeakMethod and value() is not None:
            return kind, (value(),)
        if kind is weakref.WeakKeyDictionary or kind is weakref.WeakValueDictionary:
            return kind, (list(value.items()),)
        if kind is _LOCK or kind is _REENTRANT_LOCK:
            return rebuilding.lock, (kind is _REENTRANT_LOCK,)
        if issubclass(kind, threading.Thread):  # its copy would pass for a thread that runs
            raise TypeError("it holds a thread")
        if id(value) in classes.MARKERS:
            return classes.reduce_marker(value)
        return reduce_torch_object(value)


def reduce_torch_object(value: Any) -> Any:
    """Act as a pickler's `reducer_override` for optimizers, scalers, loaders and generators."""
    return _torch_objects().reduce(value) if "torch" in sys.modules else NotImplemented


@functools.cache
def _torch_objects() -> Any:
    return importlib.import_module("ezpz_nb.state.torch_objects")


def reduce_code(value: types.CodeType) -> Any:
    value = code.forms.plain(value)
    place = (value.co_filename, value.co_name, value.co_firstlineno, value.co_freevars)
    return rebuilding.code, (importlib.util.MAGIC_NUMBER, marshal.dumps(value), place)


def module_of_globals(function: types.FunctionType) -> types.ModuleType | None:
    """Return None if its globals are no module's, as after `exec` or `%run`."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if is_a(module, types.ModuleType) and vars(module) is function.__globals__ else None


def module_attributes(scope: dict[str, Any]) -> dict[str, Any]:
    return {name: scope[name] for name in _MODULE_ATTRIBUTES if name in scope}


def _is_by_value(function: Any) -> bool:
    """Whether the user has called `cloudpickle.register_pickle_by_value` for its module."""
    packages = cloudpickle.list_registry_pickle_by_value()
    return any(f"{function.__module__}.".startswith(f"{package}.") for package in packages)


def _goes_by_name(function: Any) -> bool:
    return code.is_importable(function) and not _is_by_value(function)


class Unpickler(pickle.Unpickler):
    """Also loads what earlier releases have pickled, whose names may have moved since."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*name_today(module, name))

    def load(self) -> Any:
        try:
            value = super().load()
            while rebuilding.after_loading:
                rebuilding.after_loading.pop(0)()
        except BaseException:
            rebuilding.after_loading.clear()
            raise
        return value


def load(file: Any, **options: Any) -> Any:
    """With this function, the module can be the `pickle_module` of `torch.load`."""
    return Unpickler(file, **options).load()
