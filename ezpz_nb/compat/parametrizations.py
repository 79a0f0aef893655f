"""torch gives each parametrized module a class of its own, which refuses to be pickled."""

from __future__ import annotations

from typing import Any

from torch.nn.utils import parametrize

from ezpz_nb.compat.abilities import SAVE_PARAMETRIZED


def _is_injected(function: Any) -> bool:
    return getattr(function, "__module__", None) == parametrize.__name__


def is_parametrized(kind: type) -> bool:
    return _is_injected(getattr(kind, "__getstate__", None))


def take_class_apart(cls: type) -> tuple[type, list[str]] | None:
    """Return the arguments of `make_class`, or None if torch has not made this class."""
    if not _is_injected(vars(cls).get("__getstate__")):
        return None
    SAVE_PARAMETRIZED.require()
    return cls.__bases__[0], [name for name, each in vars(cls).items() if isinstance(each, property)]


def make_class(original: type, tensor_names: list[str]) -> type:
    SAVE_PARAMETRIZED.require()
    blank: Any = object.__new__(original)  # torch makes the class only by changing that of an instance
    parametrize._inject_new_class(blank)
    for name in tensor_names:
        parametrize._inject_property(blank, name)
    return type(blank)


def state_of(module: Any) -> Any:
    """Return what its original class would pickle."""
    for base in type(module).__mro__:
        get_state = vars(base).get("__getstate__")
        if get_state and not _is_injected(get_state):
            return get_state(module)
    return vars(module)
