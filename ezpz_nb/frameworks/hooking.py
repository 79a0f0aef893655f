"""Wraps a method of a framework's class when, and if, the user imports that framework.

A class that a cell defines is pickled with its hooks, so each hook only calls a function of a module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import wrapt

Hook = Callable[..., Any]  # called with the original method, the object and the arguments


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
