"""Makes `%run` start a script afresh each time, as a launcher would."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import linecache
import multiprocessing
import re
import symtable
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from IPython.utils.contexts import preserve_keys

from ezpz_nb.dist import world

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


def run_module(name: str, namespace: dict[str, Any]) -> None:
    """Unlike runpy, leave the variables in `namespace` however the module ends."""
    spec: Any = importlib.util.find_spec(name)
    if spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    namespace.update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
    exec(spec.loader.get_code(spec.name), namespace)
