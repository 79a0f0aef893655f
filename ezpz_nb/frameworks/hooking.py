"""Wraps a method of a framework's class when, and if, the user imports that framework.

A class that a cell defines is pickled with its hooks, so each hook only calls a function of a module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import wrapt

Hook = Callable[..., Any]  # called with the original method, the object and the arguments

# See `replaced_for`. The keys are the id of an object and the name of a method.
_replacements: dict[tuple[int, str], Callable[..., Any]] = {}


def when_imported(module: str, class_name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with the class, unless this version of the module does not have it."""

    def on_import(imported: Any) -> None:
        if hasattr(imported, class_name):
            action(getattr(imported, class_name))

    wrapt.register_post_import_hook(on_import, module)


def wrap_when_imported(module: str, class_name: str, **hooks: Hook) -> None:
    def wrap(cls: Any) -> None:
        for name, hook in hooks.items():
            wrap_method(cls, name, hook)

    when_imported(module, class_name, wrap)


def wrap_method(cls: Any, name: str, hook: Hook) -> None:
    method = getattr(cls, name, None)
    if method is None or hasattr(method, "ezpz_nb_hook"):
        return

    @functools.wraps(method)
    def hooked(self: Any, *arguments: Any, **options: Any) -> Any:
        return hook(method, self, *arguments, **options)

    vars(hooked)["ezpz_nb_hook"] = True
    setattr(cls, name, hooked)


@contextmanager
def replaced_for(items: Iterable[Any], **methods: Callable[..., Any]) -> Iterator[None]:
    """Give some objects other methods for a block. The objects do not change, so they can still be saved."""
    items = list(items)
    for cls in set(map(type, items)):
        for name in methods:
            wrap_method(cls, name, functools.partial(_call_replacement, name))
    keys = {(id(item), name) for item in items for name in methods} - _replacements.keys()
    try:
        _replacements.update({key: methods[key[1]] for key in keys})
        yield
    finally:
        for key in keys:
            _replacements.pop(key, None)


def _call_replacement(name: str, original: Any, item: Any, /, *arguments: Any, **options: Any) -> Any:
    return _replacements.get((id(item), name), original)(item, *arguments, **options)


def skip(*arguments: Any, **options: Any) -> None:
    """For `replaced_for`: a method that does nothing."""
