"""The cluster of a notebook: one object for the kernel's life, whose settings the magics can change."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ezpz_nb.notebook.cluster import Cluster
from ezpz_nb.notebook.output.target import current_output
from ezpz_nb.notebook.ranks import attaching, starting
from ezpz_nb.notebook.ranks.settings import Settings
from ezpz_nb.notebook.ranks.state import World
from ezpz_nb.notebook.recovery import error_report
from ezpz_nb.protocol.errors import UsageError

Result = TypeVar("Result")
_KEYSTROKE_SECONDS = 1.5


def _exclusive(method: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(method)
    def locked(self: NotebookCluster, *arguments: Any) -> Result:
        with self.changing:
            return method(self, *arguments)

    return locked


class NotebookCluster(Cluster):
    def __init__(self) -> None:
        super().__init__()
        self.changing = threading.RLock()  # the side panel starts and stops ranks from a thread of its own

    @_exclusive
    def stop(self) -> None:
        super().stop()

    @_exclusive
    def _require_world(self) -> World:
        return super()._require_world()

    def cancel_start(self) -> None:
        self._start_cancelled = True

    def stop_background_cell(self) -> None:
        """Stop it without waiting. The outcome goes under that cell."""
        if (cell := self._dispatcher.active) and cell.background:
            cell.reported = True
            cell.stop(unattended=True)

    @_exclusive
    def start_with(self, settings: Settings) -> None:
        world = self._world
        if world is None:
            if settings.keep and attaching.kept_clusters():
                current_output().write("A kept cluster is waiting too: %ezpz_cluster attach would find it.\n")
            self._start(settings)
        elif settings != self._settings:
            raise UsageError(
                "The cluster is running with other flags: %ezpz_cluster restart with the new ones "
                "replaces it, and its variables."
            )
        elif world.dead:
            starting.check_job(settings)
            raise UsageError(
                f"{error_report.describe_deaths(world, list(world.dead))[0]} Run %ezpz_cluster restart."
            )
        else:
            current_output().write(f"Cluster ready: reusing its {world.size} rank{'s' * (world.size > 1)}.\n")

    @_exclusive
    def restart_with(self, settings: Settings | None) -> None:
        starting.check_job(settings or self._settings)
        if settings:
            starting.plan_for(settings)  # a mistake in the flags must not cost the running ranks
        self.stop()
        self._start(settings or self._settings)

    @_exclusive
    def attach_here(self, name: str | None) -> None:
        if self._world:
            raise UsageError("This notebook has a cluster already: run %ezpz_cluster stop first.")
        self._attach(name)

    def pull_many(self, names: list[str], ranks: Sequence[int] | None) -> list[dict[str, Any]]:
        return self._pull(names, ranks)

    def stopped_at(self) -> float | None:
        cell = self._dispatcher.latest
        return cell.stopped_at if cell else None

    def serve_metrics(self, line: str) -> Any:
        return self._dispatcher.metrics.magic(line)

    def unreported_failure(self) -> BaseException | None:
        """Return, once, the error of a background cell that nobody has waited for."""
        cell = self._dispatcher.background
        if cell and cell.done.is_set() and cell.error and not cell.reported:
            cell.reported = True
            return cell.error
        return None

    def ask_first_rank(self, operation: str, even_if_busy: bool = False, **arguments: Any) -> Any:
        """Return rank 0's answer, or None if it cannot give one at once."""
        world, cell = self._world, self._dispatcher.active
        if not world or 0 not in world.free or (cell and 0 in cell.running and not even_if_busy):
            return None
        return world.link.ask([0], operation, **arguments).within(_KEYSTROKE_SECONDS).get(0)
