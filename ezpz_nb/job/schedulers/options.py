"""The options of sbatch, qsub and bsub, as they stand in a job script's directives."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")


@dataclass(frozen=True)
class Option:
    """One directive. A script holds at most one option of each name."""

    name: str  # the same for every spelling, such as `--account`, `-q` or `-l walltime`
    value: str
    words: tuple[str, ...]  # as they are written


def split_at_flags(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each flag together with the values that follow it."""
    groups: list[tuple[str, ...]] = []
    for word in words:
        if not groups or _FLAG.match(word):
            groups.append((word,))
        else:
            groups[-1] += (word,)
    return groups


def merge_settings(earlier: str, later: str) -> str:
    """Merge two lists like `2:ncpus=8:ngpus=1`, where the later one wins. A part with no name comes first."""
    parts = {}
    for part in (*earlier.split(":"), *later.split(":")):
        name, has_name, _ = part.partition("=")
        parts[name if has_name else ""] = part
    return ":".join(filter(None, [parts.pop("", ""), *parts.values()]))
