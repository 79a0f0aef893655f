"""Reads ordinary Python values without calling any method or property that the user's classes define."""

from __future__ import annotations

import argparse
import contextlib
import copyreg
import enum
import functools
import inspect
import logging
import random
import sys
import types
import weakref
from typing import Any

import numpy as np
import torch

from ezpz_nb.state import code
from ezpz_nb.state.walking import attributes_of, has_attributes, is_a, is_atom
from ezpz_nb.system.imports import is_users

SCALARS: tuple[Any, ...] = (bool, int, float, complex, str, bytes, bytearray, type(None), range, type(...))
# Other classes whose repr shows all of an instance, by module.
_SPELLED_CLASSES = {
    "datetime": ("date", "time", "timedelta"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "numpy": ("generic", "dtype"),
    "pathlib": ("PurePath",),
    "re": ("Pattern",),
    "torch": ("dtype", "device"),
    "uuid": ("UUID",),
}
_POINTER_BYTES = 8


class _Plain:
    pass


def spelled(value: Any) -> str | None:
    """Return the text of a value that has no parts, as its standard class and not a subclass gives it."""
    kind: Any = type(value)
    if kind is int and value.bit_length() > 10_000:  # Python refuses to print it in decimal
        return hex(value)
    if is_atom(value):
        return repr(value)
    if kind is dict or kind is list or kind is tuple or kind is torch.Tensor:  # the search below is slow
        return None
    if not is_a(value, np.generic):  # some of NumPy's scalars derive from Python's
        for base in SCALARS:
            if issubclass(kind, base):
                return base.__repr__(value)
    for module, names in _SPELLED_CLASSES.items():
        if any(is_a(value, getattr(sys.modules.get(module), name, ())) for name in names):
            standard = next(
                base for base in kind.__mro__ if base.__module__.partition(".")[0] in _SPELLED_CLASSES
            )
            return standard.__str__(value) if is_a(value, np.number) else standard.__repr__(value)
    if is_a(value, enum.Enum):
        return f"{kind.__name__}.{vars(value).get('_name_')}"
    return None


def attributes_and_slots(value: Any) -> dict[str, Any]:
    found = attributes_of(value)
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # the slot is empty
                    found[name] = slot.__get__(value)
    return found


def field_names(value: Any) -> tuple[str, ...]:
    """Return the names of a named tuple's items."""
    fields = inspect.getattr_static(type(value), "_fields", ())
    return fields if type(fields) is tuple and is_a(value, tuple) else ()


def is_transparent(kind: type) -> bool:
    """Whether its attributes are all that an instance has. One that is implemented in C has more."""
    if kind is types.SimpleNamespace:
        return True
    slot_count = sum(len(vars(base).get("__slots__", ())) for base in kind.__mro__)
    is_in_python = all(base.__flags__ & copyreg._HEAPTYPE for base in kind.__mro__[:-1])  # type: ignore[attr-defined]
    has_no_other_fields = kind.__basicsize__ <= _Plain.__basicsize__ + _POINTER_BYTES * slot_count
    is_proxy = kind.__dictoffset__ and not has_attributes(kind)
    return is_in_python and has_no_other_fields and not is_proxy


def may_be_config(value: Any) -> bool:
    """Whether it is a container, a namespace, a dataclass or an instance of the user's own class."""
    kind = type(value)
    if issubclass(kind, (dict, list, tuple, argparse.Namespace, types.SimpleNamespace)):
        return True
    return "__dataclass_fields__" in vars(kind) or is_users(sys.modules.get(vars(kind).get("__module__", "")))


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return any(type(value) is getattr(pandas, name, None) for name in ("DataFrame", "Series"))


def class_data(kind: type) -> dict[str, Any]:
    """Return the values that the user's own classes set in their bodies, or have been given since."""
    found = {}
    for base in reversed(kind.__mro__):
        if is_users(sys.modules.get(vars(base).get("__module__", ""))):
            for name, each in vars(base).items():
                if not name.startswith("_") and not hasattr(type(each), "__get__"):
                    found[name] = each
    return found


def settings_of(value: Any) -> dict[str, Any] | None:
    """Return the named parts of a class or a module, either of which may serve as a config."""
    if is_a(value, type):
        members = {name: each for base in reversed(value.__mro__) for name, each in vars(base).items()}
        public = {name: each for name, each in members.items() if not name.startswith("_")}
        constants = {name: each for name, each in public.items() if spelled(each) is not None}
        own = vars(value) if code.is_from_cells(value) else {}
        methods = {name: each for name, each in own.items() if hidden_state(each) is not None}
        return {"": value.__qualname__, **constants, **methods, **class_data(value)}
    if is_a(value, types.ModuleType):
        module_name = vars(value).get("__name__")
        own = vars(value) if is_users(value) and module_name != "__main__" else {}
        public = {name: each for name, each in own.items() if not name.startswith("_")}
        return {
            "": module_name,
            **{name: each for name, each in public.items() if not is_a(each, types.ModuleType)},
        }
    return None


def hidden_state(value: Any) -> Any:
    """Return what stands for a value of a standard class whose attributes do not show its state."""
    kind = type(value)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is torch.ScriptObject:  # such as the weights of a quantised layer
        return [value.__getstate__()]
    if kind is weakref.ref:
        return [value()]
    if kind is types.BuiltinFunctionType:
        return value.__name__, value.__self__
    if issubclass(kind, logging.Logger):  # its handlers lead to the rank's own machinery
        return [vars(value).get("name"), vars(value).get("level")]
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is torch.Generator:
        return [value.get_state().tolist()]
    if kind is random.Random:
        return value.getstate()
    if kind is np.random.Generator:
        return value.bit_generator.state
    if kind is np.random.RandomState:
        return value.get_state(legacy=False)
    return code.parts_of_code(value)
