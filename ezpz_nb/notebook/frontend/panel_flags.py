"""The flags with which the panel starts ranks, and whether the notebook's own `start` line agrees."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import arguments
from ezpz_nb.session.nodes import Nodes
from ezpz_nb.session.ranks.settings import Settings

_PARSER = arguments.cluster_parser()
_VARIABLE = re.compile(r"\$(\w+)|\{(\w+)\}")


def read_flags(flags: str) -> argparse.Namespace:
    parsed = _PARSER.read(f"start {flags}")
    if parsed.name:
        raise UsageError(f"Start takes flags such as -n 4, not {parsed.name!r}.")
    return parsed


def would_be_refused(flags: str, running: Settings, nodes: Nodes, variables: Mapping[str, Any]) -> bool:
    """Whether a `start` line with these flags asks for other ranks than the running ones.

    The user has not run that line, so no expression in it is evaluated. A line that needs one, or that
    cannot be read, is not judged.
    """

    def value_of(match: re.Match[str]) -> str:
        value = variables.get(match[1] or match[2])
        return str(value) if type(value) in (int, float, str) else match[0]

    flags = _VARIABLE.sub(value_of, flags)
    if "$" in flags or "{" in flags:
        return False
    try:
        asked = arguments.settings_from(read_flags(flags))
    except UsageError:
        return False
    return nodes.complete(asked) != nodes.complete(running)
