"""Makes `%run` start a script afresh each time, as a launcher would."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import json
import linecache
import multiprocessing
import os
import re
import symtable
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from IPython.utils.contexts import preserve_keys

from ezpz_nb.dist import world
from ezpz_nb.loops import compiling
from ezpz_nb.protocol.requests import SUBMITTED_SCRIPT

_MODULE_AND_FLAGS = re.compile(r"^(\s*(?:-\w+\s+)*?-m\s*[\w.]+)\s+(?!--(?:\s|$))")
# If these stayed in the namespace, a spawned worker would mistake the cells for the script.
_MODULE_ATTRIBUTES = ("__spec__", "__package__", "__loader__", "__doc__", "__cached__")


def with_flags_passed_on(line: str) -> str:
    """Put `--` after `-m module`, or IPython would read the module's flags as its own."""
    return _MODULE_AND_FLAGS.sub(r"\1 -- ", line)


@contextlib.contextmanager
def fresh_start(namespace: dict[str, Any]) -> Iterator[None]:
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)  # a script may set it, which works only once
    try:
        # Many scripts silence all ranks but the first. That must end with the script.
        streams = preserve_keys(vars(sys), "stdout", "stderr")
        printing = preserve_keys(vars(builtins), "print")
        with preserve_keys(namespace, *_MODULE_ATTRIBUTES), streams, printing, world.in_script():
            yield
    finally:
        multiprocessing.set_start_method(method, force=True)


class Script:
    """A running script. IPython copies its globals into the cells' variables only when it has ended."""

    def __init__(self, filename: str, name: str) -> None:
        # IPython would empty the last run's module, and so break the models that that run made.
        self.module = ModuleType(name)
        self.module.__file__ = filename
        self._file = filename

    def over(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Return the cells' variables with the script's globals on top.

        A name that the script has yet to assign is left out, so that an earlier run's value is not shown.
        """
        older = {name: value for name, value in dict(variables).items() if name not in self._assigned}
        return {**older, **self.variables()}

    def variables(self) -> dict[str, Any]:
        return {name: value for name, value in dict(vars(self.module)).items() if not name.startswith("__")}

    @functools.cached_property
    def _assigned(self) -> set[str]:
        try:
            table = symtable.symtable("".join(linecache.getlines(self._file)), self._file, "exec")
        except (SyntaxError, ValueError):  # it is being edited
            return set()
        return {
            each.get_name() for each in table.get_symbols() if each.is_assigned() or each.is_declared_global()
        }


class HandedOver:
    """Remembers the variables that a script has left in the cells, to tell which the user has set since."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._by_name: dict[str, tuple[int, int]] = {}  # the ids of the value, and of the script's globals

    def note(self, script: Script) -> None:
        scope = id(vars(script.module))
        self._by_name.update({name: (id(value), scope) for name, value in script.variables().items()})

    def set_since(self, scope: dict[str, Any]) -> dict[str, Any]:
        """Return the script's variables to which a cell, a push or a restore has given another value."""
        left = {
            name: value for name, value in self._variables.items() if name in self._by_name and name in scope
        }
        return {name: value for name, value in left.items() if id(value) != self._by_name[name][0]}

    def replaced_by_another_script(self, scope: dict[str, Any]) -> list[str]:
        others = [name for name, (_, owner) in self._by_name.items() if owner != id(scope) and name in scope]
        return [name for name in others if self._variables.get(name) is not scope[name]]


@contextlib.contextmanager
def on_path(folder: str) -> Iterator[None]:
    is_added = folder not in sys.path
    if is_added:
        sys.path.insert(0, folder)
    try:
        yield
    finally:
        if is_added and folder in sys.path:
            sys.path.remove(folder)


def run_file(file: str, scope: dict[str, Any], tracks_loops: bool) -> None:
    with open(file, "rb") as script:
        content = script.read()
    code = compile(content, file, "exec", dont_inherit=True)
    if tracks_loops:
        code = compiling.with_tracking(code, importlib.util.decode_source(content))
    if _submitted_as(file):
        scope["__file__"] = original_of(file)
        sys.argv = arguments_of(file)
    with on_path(os.path.dirname(original_of(file))):
        exec(code, scope)


def _submitted_as(file: str) -> dict[str, Any] | None:
    submitted = json.loads(os.environ.get(SUBMITTED_SCRIPT, "null"))
    return submitted if submitted and submitted["copy"] == file else None


def arguments_of(file: str) -> list[str]:
    submitted = _submitted_as(file)
    return list(submitted["arguments"] if submitted else sys.argv)


def original_of(file: str) -> str:
    """A job runs a copy of its script, under the name of the original."""
    submitted = _submitted_as(file)
    return str(submitted["file"]) if submitted else file


@contextlib.contextmanager
def as_main(
    script: Script | None, file: str, arguments: list[str], variables: dict[str, Any]
) -> Iterator[None]:
    """Set up the rest of a script as `%run` did its start. A restored one runs in the cells' variables."""
    scope = vars(script.module) if script else variables
    file = original_of(file)
    kept = (preserve_keys(vars(sys), "argv"), preserve_keys(sys.modules, "__main__"))
    with (
        fresh_start(variables),
        preserve_keys(variables, "__file__"),
        on_path(os.path.dirname(file)),
        kept[0],
        kept[1],
    ):
        scope.update(__name__="__main__", __file__=file)
        sys.argv = list(arguments)
        if script:
            sys.modules["__main__"] = script.module
        yield


def run_module(name: str, namespace: dict[str, Any]) -> None:
    """Unlike runpy, leave the variables in `namespace` however the module ends."""
    spec: Any = importlib.util.find_spec(name)
    if spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    namespace.update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
    exec(spec.loader.get_code(spec.name), namespace)
