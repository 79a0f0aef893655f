"""Notes: outputs of a submitted notebook's kernel that the runner repeats in the notebook's first cell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ezpz_nb.session.output.target import current_output

_KEY = "ezpz_nb_note"  # in the output's metadata
RESTORED = "restored"  # the kind of the note after which cells do real work again


def note(text: str, kind: str = "note") -> None:
    current_output().display({"text/plain": text}, {_KEY: kind})


def kind_of(output: Mapping[str, Any]) -> str | None:
    """Return None for an output that is no note."""
    return output.get("metadata", {}).get(_KEY)
