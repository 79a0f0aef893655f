"""Makes `%run` start a script afresh each time, as a launcher would."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import multiprocessing
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from IPython.utils.contexts import preserve_keys

_MODULE_AND_FLAGS = re.compile(r"^(\s*(?:-\w+\s+)*?-m\s*[\w.]+)\s+(?!--(?:\s|$))")
# A spawned worker would take the cells for the script by these.
_IDENTITY = ("__spec__", "__package__", "__loader__", "__doc__", "__cached__")


def with_flags_passed_on(line: str) -> str:
    """IPython reads the flags after `-m module` as its own."""
    return _MODULE_AND_FLAGS.sub(r"\1 -- ", line)


@contextlib.contextmanager
def fresh_start(namespace: dict[str, Any]) -> Iterator[None]:
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)  # a script may set it, which works only once
    try:
        # Many scripts silence all ranks but the first, which must not outlast them.
        streams, printing = (
            preserve_keys(vars(sys), "stdout", "stderr"),
            preserve_keys(vars(builtins), "print"),
        )
        with preserve_keys(namespace, *_IDENTITY), streams, printing:
            yield
    finally:
        multiprocessing.set_start_method(method, force=True)


def new_main(filename: str, name: str) -> ModuleType:
    """IPython would empty the last run's module, and so break the models that that run made."""
    module = ModuleType(name)
    module.__file__ = filename
    return module


def run_module(name: str, namespace: dict[str, Any]) -> None:
    """Unlike runpy, leave the variables in `namespace` however the module ends."""
    spec: Any = importlib.util.find_spec(name)
    if spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    namespace.update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
    exec(spec.loader.get_code(spec.name), namespace)
