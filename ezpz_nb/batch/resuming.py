"""The outer wrapper of a Cluster whose notebook was submitted with --requeue.

Every operation on the ranks' variables goes into a journal. In the next job, the calls that the snapshot
holds are answered from the journal, so that a push changes nothing and a pull gives what it gave then. The
snapshot is restored just before the first call that has work to do.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ezpz_nb.batch.job_rules import JobRules, note_how_to_restore
from ezpz_nb.batch.journal import Journal, JournalEntry, ResumePoint, call_for
from ezpz_nb.batch.notes import RESTORED, note
from ezpz_nb.batch.submission import Submission
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.metrics import RunFile
from ezpz_nb.session import operations
from ezpz_nb.session.cluster import Cluster, Proceed
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.cell import CellResult
from ezpz_nb.session.operations import Operation
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.snapshots.cluster_snapshots import OnSaved
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import AUTOMATIC, AUTOSAVE, Snapshot

_WORTH_SAVING_SECONDS = 60.0
_RUN_CELLS = (operations.RunCell, operations.ResumeCell)
_REPLACE_RANKS = (operations.StopRanks, operations.RestartRanks)
# Autosave must be able to run during these. During any other it waits until the call is in the journal.
_MAY_WAIT_FOR_CELL = (*_RUN_CELLS, operations.WaitForCell, operations.InterruptCell, *_REPLACE_RANKS)


class Resumer:
    def __init__(
        self, cluster: Cluster, rules: JobRules, submission: Submission, namespace: dict[str, Any]
    ) -> None:
        self.cell = 0  # the number in the running cell's prompt
        self._cluster = cluster
        self._session = cluster.session
        self._rules = rules
        self._submission = submission
        self._namespace = namespace
        self._journal = Journal(submission, namespace)
        self._point = self._journal.points[-1] if self._journal.points else None  # this job goes on from it
        self._is_restored = self._point is None
        self._refusal: EzpzError | None = None  # why this job's ranks are not where the earlier job's were
        self._open_call: JournalEntry | None = None  # the one in progress
        self._is_replacing_ranks = False
        self._last_cell_call = 0  # the index of the latest cell's call
        self._last_cell_number = 0  # the number that the ranks know that cell by
        self._ranks_of_last_cell = self._session.ranks
        self._noted_runs: list[RunFile] = []
        self._saved_at = time.monotonic()
        self._save_seconds = 0.0
        self._session.snapshots.on_captured = self._on_captured

    def __call__(self, proceed: Proceed, operation: Operation[Any]) -> Any:
        call = call_for(operation, self.cell)
        if call is None or self._open_call:  # a call that is made during another counts as a part of it
            return proceed(operation)
        self.require_exact()
        earlier = self._earlier_call()
        if earlier:
            self._catch_up(earlier, call)
        if earlier and not self._is_cut_off_call_next():
            result = self._replay(proceed, operation, call, earlier)
        else:
            result = self._do(proceed, operation, call)
        if isinstance(result, CellResult) and result.profile:
            self._session.coordinator.profile = result.profile
        if isinstance(operation, operations.PullVariables) and operation.into is not None:
            operation.into.update(result)
        return result

    def require_exact(self) -> None:
        """Raise if this job has departed from an unbroken run, even if the notebook caught that error."""
        if self._refusal:
            raise self._refusal

    def finish(self) -> None:
        """Called after the notebook's last cell."""
        earlier = self._earlier_call()
        final_wait = call_for(operations.WaitForCell(), self.cell)
        if earlier and final_wait and earlier.is_same(final_wait):
            self._cluster.wait()  # the earlier job had come this far too
        if earlier := self._earlier_call():
            raise _diverged(earlier, "it has come to its end")
        self._rules.finish()

    def leave_snapshot(self, has_failed: bool) -> None:
        if self._point and (self._refusal or not self._is_restored):
            note_how_to_restore(folders.read(Path(self._point.snapshot)))
            return
        self._session.snapshots.on_captured = lambda _: lambda _: None
        self._rules.leave_snapshot(has_failed)
        if has_failed:
            return
        self._journal.drop_results()
        final = self._rules.final_snapshot
        if final and not final.lost_tensors:
            with contextlib.suppress(OSError):
                self._remove_autosaves(needed={final.path})

    # Calls that the snapshot holds

    def _earlier_call(self) -> JournalEntry | None:
        """Return the call that the earlier job made next, or None once this job has passed the snapshot."""
        index = len(self._journal.calls)
        if self._point and index < len(self._point.calls):
            return self._point.calls[index]
        return None

    def _is_cut_off_call_next(self) -> bool:
        return self._point is not None and self._point.cut == len(self._journal.calls)

    def _catch_up(self, earlier: JournalEntry, call: JournalEntry) -> None:
        """Check that this job makes the same call as the earlier one, and learn of that call's runs."""
        if not earlier.is_same(call):
            other = "other code" if call.what == earlier.what else call.what
            raise _diverged(earlier, f"it is {other} in cell {call.cell}")
        files = self._session.runs.files
        for run in earlier.runs:
            files.pop(run["id"], None)  # the latest run comes last
            files[run["id"]] = run

    def _replay(
        self, proceed: Proceed, operation: Operation[Any], call: JournalEntry, earlier: JournalEntry
    ) -> Any:
        value = error = None
        if earlier.has_result or earlier.problem:
            value, error = self._journal.result(len(self._journal.calls), earlier)
        self._journal.calls.append(earlier)
        if error:
            raise error
        if isinstance(operation, _REPLACE_RANKS):  # done again, since they decide which flags the ranks have
            if isinstance(operation, operations.RestartRanks):
                operation = replace(operation, keep_variables=False)
            proceed(operation)
        changed = [
            name for name, digest in call.pushed.items() if not digest or digest != earlier.pushed[name]
        ]
        if changed:
            note(
                f"The ranks go on with the {exchange.listed(changed)} that the earlier job pushed. "
                "This job's notebook has computed another value, or one too large to compare."
            )
        return value

    def _restore_once(self) -> None:
        if self._is_restored or self._point is None:
            return
        snapshot = folders.read(Path(self._point.snapshot))
        try:
            outcome = self._session.snapshots.restore(self._rules.require_ranks(), snapshot, current_output())
            if outcome.not_restored:
                raise UsageError(
                    f"The job cannot go on without {exchange.listed(outcome.not_restored)}, which could not "
                    "be restored. Its snapshots remain."
                )
        except UsageError as error:
            self._refusal = error
            raise
        self._is_restored = True
        self._saved_at = time.monotonic()
        if self._point.cut is None:
            note(f"The notebook goes on with cell {self.cell}, from a snapshot taken before it.", RESTORED)
        else:
            note(f"Cell {self.cell} goes on from its snapshot of step {snapshot.step}.", RESTORED)

    # Calls that have work to do

    def _do(self, proceed: Proceed, operation: Operation[Any], call: JournalEntry) -> Any:
        work: Callable[[], Any] = partial(proceed, operation)
        if isinstance(operation, _RUN_CELLS):
            work = partial(self._run_cell, proceed, operation)
        elif isinstance(operation, operations.PullVariables) and operation.into is not None:
            work = partial(_pull_and_return_changes, proceed, operation, operation.into)
        self._is_replacing_ranks = isinstance(operation, _REPLACE_RANKS)
        try:
            self._restore_once()
            may_wait = isinstance(operation, _MAY_WAIT_FOR_CELL)
            with contextlib.nullcontext() if may_wait else exchange.alone(self._session.ranks):
                result = self._record(call, work)
            self._save_if_worth_it()
        finally:
            self._is_replacing_ranks = False
        return result

    def _run_cell(
        self, proceed: Proceed, operation: operations.RunCell | operations.ResumeCell
    ) -> CellResult | None:
        ranks = self._rules.require_ranks()
        if not ranks.state.in_cell:  # or else the cell is about to be refused
            self._last_cell_call = len(self._journal.calls)
            self._last_cell_number = ranks.state.last_cell + 1
            self._ranks_of_last_cell = ranks
        if not self._is_cut_off_call_next():
            result = proceed(operation)
        else:
            flags = (operation.timeout, operation.profile, operation.background, operation.find_nan)
            try:
                result = proceed(operations.ResumeCell(None, *flags))
            except UsageError as error:
                self._refusal = error
                raise
        return replace(result, text="") if result else None  # the output notebook has the text

    def _record(self, call: JournalEntry, work: Callable[[], Any]) -> Any:
        before = dict(self._namespace)
        value = error = None
        self._open_call = call
        try:
            value = work()
            return value
        except BaseException as raised:  # the notebook may catch it, or allow it by a tag
            error = raised
            raise
        finally:
            is_worth_storing = bool(value.profile) if isinstance(value, CellResult) else value is not None
            if error or is_worth_storing:
                self._journal.store_result(len(self._journal.calls), call, (value, error), before)
            with exchange.alone(self._session.ranks):
                call.runs = self._take_changed_runs()
                self._journal.calls.append(call)
                self._open_call = None

    def _take_changed_runs(self) -> list[RunFile]:
        """Return the runs in order, from the first that has changed since this was last called."""
        runs = list(self._session.runs.files.values())
        unchanged = 0
        for noted, run in zip(self._noted_runs, runs):
            if noted != run:
                break
            unchanged += 1
        self._noted_runs = runs
        return runs[unchanged:]

    # Snapshots for the next job

    def _save_if_worth_it(self) -> None:
        """A cell with no loop can be saved only at its end, and autosave would miss that moment."""
        session = self._session
        state = session.ranks.state
        if state.phase != "running" or state.in_cell or state.activity == session.snapshots.saved_activity:
            return
        minutes = session.settings.autosave or self._submission.seconds / 60 / 4
        least_seconds = min(_WORTH_SAVING_SECONDS, 60 * minutes / 4)
        began = time.monotonic()
        if began - self._saved_at < max(least_seconds, 10 * self._save_seconds) or self._refusal:
            return
        try:
            session.snapshots.take(session.repaired_ranks(), AUTOSAVE)
        except (EzpzError, OSError) as error:
            note(f"No snapshot could be taken after cell {self.cell}. {error}")
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - began

    def _on_captured(self, snapshot: Snapshot) -> OnSaved:
        """This and `_on_saved` are called on any thread, while nothing else can be asked of the ranks."""
        return partial(self._on_saved, self._point_at(snapshot))

    def _on_saved(self, point: ResumePoint | None, snapshot: Snapshot) -> None:
        snapshots = self._session.snapshots
        if snapshot.reason not in AUTOMATIC:
            snapshots.saved_activity = None  # the user may move or replace it, so an autosave is still due
            return
        if self._refusal:  # it must not push out a good snapshot, nor be taken for one
            snapshot.remove()
            return
        if point:
            self._journal.add_point(point)
            self._saved_at = time.monotonic()
        else:
            snapshots.saved_activity = None
        self._remove_autosaves(
            needed={snapshot.path, *(Path(each.snapshot) for each in self._journal.points)}
        )

    def _point_at(self, snapshot: Snapshot) -> ResumePoint | None:
        """Return None unless it is certain which calls the snapshot holds."""
        is_whole = not (snapshot.after_fault or snapshot.stand_ins or snapshot.lost_tensors)
        if not is_whole or not self._is_restored or self._is_replacing_ranks:
            return None
        state = self._session.ranks.state
        calls = list(self._journal.calls)
        is_restarted = self._session.ranks is not self._ranks_of_last_cell  # so they number their cells anew
        has_sent_cell = self._last_cell_call == len(calls) and (
            is_restarted or state.last_cell == self._last_cell_number
        )
        open_cell = self._open_call if has_sent_cell else None  # the ranks have it, and the journal has not
        if snapshot.in_cell:
            has_better = any(each.cut == self._last_cell_call for each in self._journal.points)
            if has_better and not snapshot.can_go_on_with(None):
                return None
            if open_cell:
                calls.append(open_cell)
            # The next job must know of every run, even if the cell logs nothing more there.
            calls[-1] = replace(calls[-1], runs=list(self._session.runs.files.values()))
            return ResumePoint(str(snapshot.path), calls, self._last_cell_call)
        has_background_failed = state.faulted_in == state.last_cell and self._session.background is not None
        # Ranks that were restored from the middle of a cell are not between two cells until it has gone on.
        if open_cell or has_background_failed or self._is_cut_off_call_next():
            return None
        return ResumePoint(str(snapshot.path), calls, None)

    def _remove_autosaves(self, needed: set[Path]) -> None:
        for old in self._session.snapshots.listed():
            is_ours = old.path.parent == self._submission.snapshots and old.reason in AUTOMATIC
            if is_ours and old.path not in needed:
                old.remove()


def _pull_and_return_changes(
    proceed: Proceed, operation: operations.PullVariables, namespace: dict[str, Any]
) -> dict[str, Any]:
    """A pull also brings the classes and functions that its values need, under their own names."""
    before = set(namespace)
    proceed(operation)
    return {name: value for name, value in namespace.items() if name in operation.names or name not in before}


def _diverged(earlier: JournalEntry, instead: str) -> UsageError:
    return UsageError(
        "The notebook cannot go on from the earlier job's snapshot. That job's next call on the ranks "
        f"was {earlier.what} in cell {earlier.cell}, and now {instead}. Local cells must take the "
        "same path each time, so do not let them depend on the time or on files that the run writes."
    )
