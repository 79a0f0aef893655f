"""What a notebook does, in the order in which Run All would do it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ezpz_nb.protocol.errors import UsageError

SKIP_TAG = "skip-export"
STARTING_NAMES = frozenset({"rank", "local_rank", "world_size", "device", "torch", "dist", "ezpz"})

Kind = Literal["kernel", "ranks", "start", "push", "pull", "comment"]


@dataclass
class Step:
    kind: Kind
    code: str  # Python, with no magic left in it
    cell: int = 0  # counts the cells that have code, as In[N] does after Run All; 0 for text
    ranks: str | None = None  # the value of --ranks
    names: tuple[str, ...] = ()  # of the variables that a push or pull moves


@dataclass
class Start:
    """The flags of `%ezpz_cluster start`."""

    launch_flags: list[str] = field(default_factory=list)
    world_size: int | None = None
    setup: dict[str, str] = field(default_factory=dict)  # by flag, as typed
    device: str | None = None
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def names_variables(self) -> bool:
        return any(map(has_expansion, self.setup.values()))


@dataclass
class Plan:
    module: str  # the script's name for `ezpz_nb.exported`, which no cell uses
    flags: str  # likewise, its name for the parsed flags
    steps: list[Step] = field(default_factory=list)
    start: Start | None = None
    parameters: dict[str, str | None] = field(default_factory=dict)
    early_variables: dict[str, str] = field(default_factory=dict)  # set before the ranks start
    future_annotations: dict[Kind, int] = field(default_factory=dict)  # on each side, from which cell on
    files: dict[str, int] = field(default_factory=dict)  # that a cell runs or writes, each with that cell
    notes: list[tuple[int, str]] = field(default_factory=list)
    refusals: list[tuple[int, str]] = field(default_factory=list)
    first_lines: dict[int, str] = field(default_factory=dict)  # by cell, for the user to recognise it

    @contextlib.contextmanager
    def noting_refusal(self, cell: int) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.refusals.append((cell, str(error)))


def has_expansion(text: str) -> bool:
    """Whether IPython may put a variable's value into this part of a magic's line."""
    return "$" in text or "{" in text
