"""The cluster of a notebook: one object for the kernel's life, whose settings the magics can change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ezpz_nb.notebook import attaching, starting, verdict
from ezpz_nb.notebook.cluster import Cluster
from ezpz_nb.notebook.output import current_output
from ezpz_nb.notebook.settings import Settings
from ezpz_nb.protocol.errors import UsageError

_KEYSTROKE_SECONDS = 1.5


class NotebookCluster(Cluster):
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
            raise UsageError(
                f"{verdict.describe_deaths(world, list(world.dead))[0]} Run %ezpz_cluster restart."
            )
        else:
            current_output().write(f"Cluster ready: reusing its {world.size} rank{'s' * (world.size > 1)}.\n")

    def restart_with(self, settings: Settings | None) -> None:
        if settings:
            starting.plan_for(settings)  # a mistake in the flags must not cost the running ranks
        self.stop()
        self._start(settings or self._settings)

    def attach_here(self, name: str | None) -> None:
        if self._world:
            raise UsageError("This notebook has a cluster already: run %ezpz_cluster stop first.")
        self._attach(name)

    def pull_many(self, names: list[str], ranks: Sequence[int] | None) -> list[dict[str, Any]]:
        return self._pull(names, ranks)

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
