"""IPython's magics and shell lines, for an exported script. Each expands `{x}` and `$x` as IPython does."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ezpz_nb.protocol.errors import UsageError


def expand(text: str, variables: Mapping[str, Any]) -> str:
    if "$" not in text and "{" not in text:
        return text
    from IPython.utils.text import DollarFormatter

    try:
        return DollarFormatter().vformat(text, args=[], kwargs=dict(variables))
    except Exception:  # IPython then leaves all of it to the shell, which is how $HOME works
        return text


def _expand_for_caller(text: str) -> str:
    frame = sys._getframe(2)
    return expand(text, {**frame.f_globals, **frame.f_locals})


def show(value: Any) -> None:
    """Print the value of a cell's last expression."""
    if value is not None:
        print(repr(value))


def close_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def shell(command: str) -> None:
    """`!command`. As in a notebook, a failure only sets `_exit_code`."""
    from IPython.utils.process import system

    sys._getframe(1).f_globals["_exit_code"] = system(_expand_for_caller(command))


def shell_output(command: str) -> list[str]:
    """`lines = !command`"""
    from IPython.utils.process import getoutput
    from IPython.utils.text import SList

    return SList(getoutput(_expand_for_caller(command)).splitlines())


def split_setting(line: str) -> tuple[str, str]:
    """Return the name and the value in `NAME=VALUE` or `NAME VALUE`."""
    name, separator, value = line.partition("=" if "=" in line else " ")
    if not separator or len(name.split()) != 1:
        raise UsageError(f"Cannot read %env {line}: write it as NAME=VALUE.")
    return name.strip(), value.strip()


def set_variable(line: str) -> None:
    """`%env NAME=VALUE`"""
    name, value = split_setting(_expand_for_caller(line))
    os.environ[name] = value


def require_variables(**variables: str) -> None:
    """Check variables that only the launcher can set, since a process reads them as it starts."""
    for name, value in variables.items():
        if value not in os.environ.get(name, ""):
            raise UsageError(
                f"The notebook starts its ranks with {name}={value}, which a script cannot set for itself: "
                "export it in the shell, or give it to `ezpz-nb launch` with --env."
            )


def change_directory(folder: str) -> None:
    """`%cd folder`"""
    os.chdir(os.path.expanduser(_expand_for_caller(folder)))


def write_file(name: str, text: str, append: bool = False) -> None:
    """`%%writefile name`"""
    with open(os.path.expanduser(_expand_for_caller(name)), "a" if append else "w", encoding="utf-8") as file:
        file.write(text)


@contextlib.contextmanager
def exit_ends_cell() -> Iterator[None]:
    """On a notebook's rank, `sys.exit(0)` ends only the cell."""
    try:
        yield
    except SystemExit as request:
        if request.code not in (None, 0):
            raise


def run(line: str, module: bool = False, shared: bool = False) -> None:
    """`%run line`, with `-m` if `module` and `-i` if `shared`. The script's variables become the cells'."""
    from IPython.utils.path import get_py_filename, shellglob
    from IPython.utils.process import arg_split

    from ezpz_nb.engine.execution import script_modules, scripts

    variables = sys._getframe(1).f_globals
    target, *words = arg_split(_expand_for_caller(line), posix=True)
    if module:
        spec = importlib.util.find_spec(target)
        if spec is None:
            raise UsageError(f"There is no module {target} to run: check its name.")
        name, folder = spec.origin or target, ""
        words = words[1:] if words[:1] == ["--"] else words
    else:
        name = get_py_filename(target)
        folder = os.path.dirname(name)
    file = os.path.abspath(name)
    script = None if shared else scripts.Script(file, "__main__")
    scope = vars(script.module) if script else variables
    # A module finds its imports from the working directory, and not beside its own file.
    place = os.path.abspath("__main__.py") if module else file
    with (
        scripts.as_main(script, place, [name, *shellglob(words)], variables),
        script_modules.of_folder(os.path.realpath(folder)),
        exit_ends_cell(),
    ):
        scope["__file__"] = file
        if module:
            scripts.run_module(target, scope)
        else:
            scripts.run_file(file, scope, tracks_loops=False)
    if script:
        variables.update(script.variables())
