"""The cluster of a notebook: one object for the kernel's life, whose settings the magics can change."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.requests import Request, Value
from ezpz_nb.session import kept
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.faults import error_report
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.snapshots.autosave import mention_unasked
from ezpz_nb.views.status import status_html, status_text

if TYPE_CHECKING:
    from ezpz_nb.views.variables import Listing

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
        # The side panel starts and stops ranks from a thread of its own, and a cell waits until it has done.
        self.changing = threading.RLock()

    @_exclusive
    def stop(self) -> None:
        super().stop()

    @_exclusive
    def _require_ranks(self) -> Ranks:
        return super()._require_ranks()

    def expect_end(self) -> None:
        self._expect_end()

    def cancel_start(self) -> None:
        ranks = self._coordinator.ranks
        ranks.owner.post(ranks.change.start_cancelled)

    def stop_background_cell(self) -> None:
        """Stop it without waiting. The outcome goes under that cell."""
        coordinator = self._coordinator
        if (cell := coordinator.active) and coordinator.ranks.state.background:
            cell.reported = True
            coordinator.ranks.owner.post(lambda: coordinator.interrupt(cell, unattended=True))

    def describe_start(self, settings: Settings) -> str:
        return self._nodes.describe(self._nodes.complete(settings))

    def show_status(self) -> None:
        status = self.status(refresh=True)
        if not status.ranks and not status.job and (waiting := kept.mention()):
            current_output().write(f"{waiting}\n")
        else:
            current_output().display({"text/plain": status_text(status), "text/html": status_html(status)})

    @_exclusive
    def stop_and_say(self) -> None:
        if self.status().ranks:
            said = "Cluster stopped."
        elif self._nodes.held:
            said = "No ranks were running."
        elif own := kept.ours():
            said = f"Stopped the kept cluster {own.describe()}."
            self._attach(own.name, to_end_it=True)
        else:
            said = f"No cluster was running.\n{kept.mention()}".strip()
        self.stop()
        current_output().write(f"{said}\n")

    def _take_back(self) -> bool:
        """After a restart of the kernel, new ranks would train beside this notebook's kept ones."""
        if self._is_cut_off():
            self._let_go()
        own = None if self._coordinator.ranks.state.phase == "running" or self._nodes.held else kept.ours()
        if own and own.is_queued:
            self._nodes.take_over(own)
            self._settings = own.settings
        elif own:
            self._attach(own.name)
        return bool(own and not own.is_queued)

    @_exclusive
    def start_with(self, settings: Settings) -> None:
        taken_back = self._take_back()
        self._forget_ended_job()
        settings, ranks = self._nodes.complete(settings), self._coordinator.ranks
        if (state := ranks.state).phase != "running":
            if settings.keep and (waiting := kept.mention()):
                current_output().write(f"{waiting}\n")
            self._start(settings)
            mention_unasked(current_output())
        elif settings != self._settings:
            raise UsageError(
                "The cluster is running with other flags: %ezpz_cluster restart --reset-flags with the new "
                "ones replaces it, and with --keep-variables keeps its variables."
            )
        elif state.dead:
            self._nodes.check(settings)
            raise UsageError(
                f"{error_report.describe_deaths(ranks, list(state.dead))[0]} "
                "Run %ezpz_cluster restart --keep-variables."
            )
        elif state.lost_collectives:
            raise UsageError(state.lost_collectives)
        elif not taken_back:
            where = f", in {held.job}" if (held := self._nodes.held) else ""
            current_output().write(
                f"Cluster ready: reusing its {state.size} rank{'s' * (state.size > 1)}{where}.\n"
            )

    @_exclusive
    def restart_with(self, settings: Settings | None, keep_variables: bool = False) -> None:
        self._take_back()
        if settings:
            self._nodes.check(settings := self._nodes.complete(settings))
            self._nodes.count_ranks(settings)  # a mistake in the flags must not cost the running ranks
        self._restart(settings or self._present_flags(), keep_variables)

    @_exclusive
    def flags(self) -> Settings:
        """Return the flags that a restart keeps. It would first take back this notebook's kept cluster."""
        has_own = self._coordinator.ranks.state.phase == "running" or self._nodes.held
        waiting = None if has_own else kept.ours()
        return waiting.settings if waiting else self._present_flags()

    def _present_flags(self) -> Settings:
        held = self._nodes.held  # a start that failed in it has not left its flags
        return replace(self._settings, job=held.request) if held else self._settings

    @_exclusive
    def attach_here(self, name: str | None) -> None:
        if self._is_cut_off():
            self._let_go()
        if self._coordinator.ranks.state.phase == "running":
            raise UsageError("This notebook has a cluster already: run %ezpz_cluster stop first.")
        self._attach(name)

    def pull_into(
        self, namespace: dict[str, Any], names: list[str], ranks: Sequence[int] | None, expression: str | None
    ) -> None:
        """With `ranks` None, each variable becomes a list by rank."""
        self._pull(names, ranks, namespace, expression)

    def present_ranks(self) -> Ranks:
        """In whatever state they are. It does not wait for a start or a stop."""
        return self._coordinator.ranks

    def list_variables(self) -> Listing:
        return self._list_variables()

    def stopped_at(self) -> float | None:
        latest = self._coordinator.latest
        return latest.cell.stopped_at if latest else None

    def serve_metrics(self, line: str) -> Any:
        from ezpz_nb.notebook.metrics_magic import serve

        return serve(self._latest_runs(), line)

    def unreported_failure(self) -> BaseException | None:
        """Return, once, the error of a background cell that nobody has waited for."""
        cell = self._background
        if cell and isinstance(cell.outcome, Exception) and not cell.reported:
            cell.reported = True
            return cell.outcome
        return None

    def ask_first_rank(self, request: Request[Value], even_if_busy: bool = False) -> Value | None:
        """Return rank 0's answer, or None if it cannot give one at once."""
        ranks = self._coordinator.ranks
        state = ranks.state
        if state.phase != "running" or 0 not in state.free or (0 in state.running and not even_if_busy):
            return None
        return ranks.owner.run(ranks.poll([0], request, _KEYSTROKE_SECONDS)).get(0)
