"""The flags of an exported script, one for each parameter. Values are read as by `ezpz-nb submit --set`."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from typing import Any

from ezpz_nb.batch.parameters import NOT_A_LITERAL, as_python
from ezpz_nb.job.launch.environment import launcher_rank

COMPUTED = NOT_A_LITERAL  # the default of a parameter whose value the cell works out
arguments: list[str] = []  # as the script was given them


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: Any = None) -> None:
        if not launcher_rank(os.environ):
            super().print_help(file)


def read_flags(**defaults: Any) -> argparse.Namespace:
    """Parse the command line. A parameter that is COMPUTED is in the result only if its flag was given."""
    parser = _Parser(allow_abbrev=False, conflict_handler="resolve")
    for name, default in defaults.items():
        spellings = dict.fromkeys([f"--{name}", f"--{name[0]}{name[1:].replace('_', '-')}"])
        options: dict[str, Any] = {"default": default, "help": f"default: {default!r}".replace("%", "%%")}
        if default is COMPUTED:
            options = {"default": argparse.SUPPRESS, "help": "default: computed by the script"}
        elif isinstance(default, bool):
            options.update(nargs="?", const=True)
        elif isinstance(default, str):
            options["default"] = argparse.SUPPRESS  # or argparse would read the default as it does a value
        read = functools.partial(_read_value, default)
        parser.add_argument(*spellings, dest=name, type=read, metavar="VALUE", **options)
    arguments[:] = sys.argv[1:]
    flags = parser.parse_args(arguments)
    for name, default in defaults.items():
        if default is not COMPUTED:
            vars(flags).setdefault(name, default)
    del sys.argv[1:]  # argparse in a cell finds no flags, as on a notebook's rank
    return flags


def _read_value(default: Any, text: str) -> Any:
    python = as_python(text, default)
    if python is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no Python value, and the default, {default!r}, is not text. "
            "Write it as Python; for text, add quotes."
        )
    return eval(python, {})  # a literal, or a call such as float('inf')
