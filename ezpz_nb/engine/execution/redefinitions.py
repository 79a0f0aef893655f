"""Says when a cell defines a class again while instances of the old one exist."""

from __future__ import annotations

from typing import Any


def watch(shell: Any) -> None:
    pass
