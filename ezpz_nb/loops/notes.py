"""What the tracker notes about the moment that a program has reached, and what it asks the engine for."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

from ezpz_nb.loops import frames


class Note(NamedTuple):
    """How things stood at the latest top, or after the latest backward pass or update."""

    random: Any
    counts: dict[str, int]
    graph_nodes: int
    stack: tuple[tuple[int, Any, int, int], ...]  # for each frame: its id, code, instruction and line


def stack_from(innermost: FrameType) -> tuple[tuple[int, Any, int, int], ...]:
    """Return the user's frames, from this one outwards."""
    found = []
    frame: FrameType | None = innermost
    while frame is not None:
        if frames.is_users(frame):
            found.append((id(frame), frame.f_code, frame.f_lasti, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


class Surroundings:
    """What the tracker asks of the engine."""

    def counts(self) -> dict[str, int]:
        """Return how many collectives this rank has begun."""
        return {}

    def may_have_garbage(self) -> bool:
        """Whether the device may have run past a collective that was aborted."""
        return False

    def is_top_wanted(self) -> bool:
        return False

    def at_top(self, grade: int, where: str) -> bool:
        """Hold or stop the cell here, if that is wanted. Return whether it has been held."""
        return False
