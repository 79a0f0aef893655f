"""Finds objects among the user's variables, so that messages can call them as the user does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.state.walking import Attribute, is_a, items_of, public_attributes, walk

_MOST_ITEMS = 64  # a larger container holds data, and not models


def _children(value: Any) -> list[tuple[Any, Any]]:
    if type(value) in (list, tuple, dict):
        return items_of(value) if len(value) <= _MOST_ITEMS else []
    if is_a(value, (torch.nn.Module, torch.Tensor)):
        return []
    return public_attributes(value)[:_MOST_ITEMS]


def variables(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the variables, and then what they hold directly, each with an expression for it."""
    public = [(name, value) for name, value in list(namespace.items()) if not str(name).startswith("_")]
    yield from public
    for name, value in public:
        if (inner := frameworks.unwrap_local(value)) is not value:
            yield name, inner
        for path, item in walk(value, _children, depth=1):
            if path:
                yield f"{name}.{path[0]}" if isinstance(path[0], Attribute) else f"{name}[{path[0]!r}]", item


class Names:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._names: dict[int, str] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        for name, value in variables(namespace):
            if id(value) not in self._names:
                self._names[id(value)] = f"`{name}`"
                if is_a(value, torch.nn.Module) and vars(value):
                    self.modules.setdefault(f"`{name}`", value)

    def of(self, item: Any) -> str:
        if id(item) in self._names:
            return self._names[id(item)]
        return getattr(type(item), "described_as", f"the {type(item).__name__}")

    def of_module_with(self, parameter: torch.Tensor) -> str:
        """Name the largest module that holds a parameter."""
        sizes = {
            name: len(list(module.modules()))
            for name, module in self.modules.items()
            if any(each is parameter for each in module.parameters())
        }
        return max(sizes, key=lambda name: sizes[name], default="the model")
