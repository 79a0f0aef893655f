"""Finds objects among the user's variables, to speak of them as the user does."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ezpz_nb.compat.spellings import COMPILED_MODULE
from ezpz_nb.recovery.parts import FormerWrapper

_LONGEST = 64  # a larger container holds data


def has_attributes(kind: type) -> bool:
    """Whether an instance has a `__dict__` that can be read without running a proxy's code."""
    found = [vars(each)["__dict__"] for each in kind.__mro__ if "__dict__" in vars(each)]
    return bool(kind.__dictoffset__ and found) and property not in map(type, found)


def variables(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the variables, and then what they hold directly, each with an expression for it."""
    own = [(name, value) for name, value in list(namespace.items()) if not str(name).startswith("_")]
    yield from own
    for name, value in own:
        kind = type(value)  # isinstance would run the code of a proxy
        if kind in (list, tuple, dict) and len(value) <= _LONGEST:
            items = value.items() if kind is dict else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items if type(key) in (int, str))
        elif issubclass(kind, torch.nn.Module):
            children = torch.nn.Module.named_children(value) if "training" in vars(value) else ()
            yield name, dict(children).get(COMPILED_MODULE)
        elif not issubclass(kind, (type, type(inspect), torch.Tensor)) and has_attributes(kind):
            attributes = list(object.__getattribute__(value, "__dict__").items())[:_LONGEST]
            yield from ((f"{name}.{key}", item) for key, item in attributes if not str(key).startswith("_"))


class Names:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._names: dict[int, str] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        for name, value in variables(namespace):
            if id(value) not in self._names:
                self._names[id(value)] = f"`{name}`"
                if issubclass(type(value), torch.nn.Module) and vars(value):
                    self.modules.setdefault(f"`{name}`", value)

    def of(self, item: Any) -> str:
        if type(item) is FormerWrapper:
            item = item.module
        return self._names.get(id(item), getattr(type(item), "described_as", f"the {type(item).__name__}"))

    def of_module_with(self, parameter: torch.Tensor) -> str:
        """Name the largest module that holds a parameter."""
        holders = [
            (len(list(module.modules())), name)
            for name, module in self.modules.items()
            if any(each is parameter for each in module.parameters())
        ]
        return max(holders, key=lambda holder: holder[0])[1] if holders else "the model"
