"""The interface for a framework's objects that depend on the state of their process."""

from __future__ import annotations

from typing import Any, ClassVar

from ezpz_nb.frameworks.base import Adapter


class ProcessBound(Adapter):
    # The beginnings of the names of environment variables in which the framework keeps its own settings.
    # A snapshot holds these, unlike the user's.
    environment_prefixes: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def get_settings(cls) -> dict[str, Any]:
        """Return plain values that are equal on all ranks. A rank that was dead gets its peer's."""
        return {}

    @classmethod
    def set_settings(cls, settings: dict[str, Any]) -> None:
        """This is called as a restore commits, with the values of all frameworks."""

    def reduce_for_transfer(self) -> Any:
        """Like `reduce`, for a push or a pull. The receiver is not the same rank of the same job."""
        return NotImplemented

    def with_loop_state(self) -> list[Any]:
        """Return the objects whose attributes go back when an iteration of a loop is taken again."""
        return []
