"""Reads the line `%ezpz_cluster start`, some of whose values may be variables of the notebook."""

from __future__ import annotations

import argparse
import re

from ezpz_nb.dist.options import whole_number
from ezpz_nb.exported.cells import SETUP_ARGUMENTS
from ezpz_nb.exporting.plan import Start, has_expansion
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import arguments

_EXPANSION = re.compile(r"\{[^{}]*\}|\$[\w.]+")
# These flags do not change what a cell computes, but they belong in the command that launches the script.
_LAUNCH_FLAGS = ("n", "ppn", "hostfile", "hosts", "launcher", "interface", "wrapper")


def read_line(line: str) -> argparse.Namespace:
    """Parse a line of `%ezpz_cluster`. If it names variables, its values stay text."""
    parser = arguments.cluster_parser()
    line_without_comment = re.sub(r"(?:^|\s)#.*", "", line)
    if not has_expansion(line_without_comment):
        flags = parser.read(line)
        arguments.settings_from(flags)
        return flags
    for action in parser._actions:
        action.type = None
    # The spaces in {a + b} must not split it.
    return parser.read(_EXPANSION.sub(lambda match: _as_one_word(match[0]), line))


def _as_one_word(text: str) -> str:
    return re.sub(r"""([\s'"\\])""", r"\\\1", text)


def start_from(flags: argparse.Namespace) -> Start:
    if flags.name:
        raise UsageError(
            f"%ezpz_cluster start has the word {flags.name!r}, which is no flag: write the flags out."
        )
    for name, values in (("--device", [flags.device or ""]), ("--env", flags.env or [])):
        if any(map(has_expansion, values)):
            raise UsageError(
                f"{name} names a variable, and a script needs its value before any cell has run: write the "
                f"value itself, or give {name} to `ezpz-nb launch` in its place."
            )
    start = Start(device=flags.device, variables=dict(each.split("=", 1) for each in flags.env or ()))
    start.setup = {
        name: str(value) for name in SETUP_ARGUMENTS if (value := getattr(flags, name)) is not None
    }
    for name, text in start.setup.items():
        if name != "backend" and not has_expansion(text):
            whole_number(text, f"--{name}", least=0)
    for name in _LAUNCH_FLAGS:
        value = getattr(flags, name)
        if value is not None and not has_expansion(str(value)):
            start.launch_flags += ["-n" if name == "n" else f"--{name}", str(value)]
    start.launch_flags += [f"--launcher-args={value}" for value in flags.launcher_args or ()]
    if str(flags.n).isdecimal():
        start.world_size = int(flags.n)
    return start
