"""The cluster of a notebook that was submitted with --requeue.

Every call on the ranks goes into a journal. In the next job, the calls that the snapshot holds are answered
from the journal, so that a push changes nothing and a pull gives what it gave then. The snapshot is restored
just before the first call that has work to do. So it does not matter which cell or magic makes a call.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from ezpz_nb.batch.job_cluster import RESTORED, JobCluster, note
from ezpz_nb.batch.journal import Call, Journal, ResumePoint
from ezpz_nb.batch.submission import Submission
from ezpz_nb.protocol.errors import CellError, EzpzError, UsageError
from ezpz_nb.protocol.metrics import RunFile
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.cell import CellResult
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.snapshots.autosave import AUTOSAVE, JOB_END
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.transfer.fingerprints import summarize

Result = TypeVar("Result")
_AUTOSAVE_MINUTES = 15.0
_WORTH_SAVING_SECONDS = 60.0
_WAIT = "%ezpz_cluster wait"
_BOOKMARK = "__import__('importlib').import_module('ezpz_nb.batch.bookmark').install(globals(), {})"


class ResumingCluster(JobCluster):
    def __init__(self, submission: Submission, namespace: dict[str, Any]) -> None:
        super().__init__(submission)
        self._namespace, self._journal = namespace, Journal(submission, namespace)
        self._point = self._journal.points[-1] if self._journal.points else None
        self._is_restored = self._point is None
        self._lineage.on_saved = self._on_saved
        self._open: Call | None = None  # the call in progress
        self._is_replacing = False  # the ranks, in that call
        self._latest_cell = (0, 0)  # its call's index, and the number that the ranks know it by
        self._marked: Ranks | None = None  # those that have a bookmark
        self._noted_runs: list[RunFile] = []
        self._saved_at, self._save_seconds = time.monotonic(), 0.0
        self._refusal: EzpzError | None = None  # why this job's ranks are not where the earlier job's were

    def run(self, source: str, **options: Any) -> CellResult | None:
        def work() -> CellResult | None:
            ranks, index = self._require_ranks(), len(self._journal.calls)
            goes_on = self._point is not None and self._point.cut == index
            if not ranks.state.in_cell:  # or it is about to be refused
                if (goes_on or self._marked is not ranks) and len(ranks.state.free) == ranks.state.size:
                    JobCluster.run(self, _BOOKMARK.format(goes_on))
                    self._marked = ranks
                self._latest_cell = index, ranks.state.last_cell + 1
            result = JobCluster.run(self, source, **options)
            return result and replace(result, text="")  # the notebook has the text

        digest = xxhash.xxh3_64_hexdigest(ascii((source, options.get("ranks"))).encode())
        result = self._call(Call(self.cell, "%%distributed", digest), work, waits=True)
        self._coordinator.profile = (result and result.profile) or self._coordinator.profile
        return result

    def wait(self) -> CellResult | None:
        result = self._call(Call(self.cell, _WAIT), super().wait, waits=True)
        self._coordinator.profile = (result and result.profile) or self._coordinator.profile
        return result

    def interrupt(self) -> None:
        self._call(Call(self.cell, "%ezpz_cluster interrupt"), super().interrupt, waits=True)

    def push(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        values, earlier = {**(variables or {}), **more}, self._earlier_call()
        digests = {name: summarize(value).digest for name, value in values.items()}
        call = Call(self.cell, f"%ezpz_push {' '.join(values)}", pushed=digests)
        self._call(call, partial(super().push, values))
        if earlier and (other := [name for name in values if earlier.pushed[name] != (digests[name] or "")]):
            note(
                f"The ranks go on with the {exchange.listed(other)} that the earlier job pushed. This job's "
                "notebook has computed another value, or one too large to compare."
            )

    def pull_into(
        self, namespace: dict[str, Any], names: list[str], ranks: Sequence[int] | None, expression: str | None
    ) -> None:
        def work() -> dict[str, Any]:
            before = dict(namespace)
            JobCluster.pull_into(self, namespace, names, ranks, expression)
            # Classes and helpers come along under their own names.
            return {name: now for name, now in namespace.items() if name in names or name not in before}

        what = f"%ezpz_pull {f'{expression} as ' * bool(expression)}{' '.join(names)}"
        namespace.update(self._call(Call(self.cell, what, str(ranks)), work))

    def whos(self, *patterns: str) -> Any:
        return self._call(Call(self.cell, "%ezpz_whos"), partial(super().whos, *patterns))

    def inspect(self, expression: str) -> Any:
        return self._call(Call(self.cell, "%ezpz_inspect", expression), partial(super().inspect, expression))

    def serve_metrics(self, line: str) -> Any:
        return self._call(Call(self.cell, "%ezpz_metrics"), partial(super().serve_metrics, line))

    def save(self, path: folders.Where | None = None) -> Snapshot:
        return self._call(Call(self.cell, "%ezpz_cluster save"), partial(super().save, path))

    def restore(self, path: folders.Where | None = None) -> Snapshot:
        return self._call(Call(self.cell, "%ezpz_cluster restore"), partial(super().restore, path))

    def stop_and_say(self) -> None:
        self._replace_ranks("%ezpz_cluster stop", super().stop_and_say, super().stop_and_say)

    def restart_with(self, settings: Settings | None, keep_variables: bool = False) -> None:
        restart = partial(super().restart_with, settings)
        self._replace_ranks("%ezpz_cluster restart", partial(restart, keep_variables), restart)

    def finish(self) -> None:
        if (earlier := self._earlier_call()) and earlier.is_same(Call(self.cell, _WAIT)):
            self.wait()  # the earlier job had come this far too
        if earlier := self._earlier_call():
            raise self._diverged(earlier, "it has come to its end")
        super().finish()

    def leave_snapshot(self, has_failed: bool) -> None:
        if self._point and (self._has_gone_astray() or not self._is_restored):
            self._point_to(folders.read(Path(self._point.snapshot)))
            return
        self._open, self._lineage.on_saved = Call(self.cell, "the end"), None
        super().leave_snapshot(has_failed)
        if not has_failed:
            self._journal.drop_results()
            if self._final and not self._final.lost_tensors:
                with contextlib.suppress(OSError):
                    self._prune({self._final.path})

    def _has_gone_astray(self) -> bool:
        """Whether the restore was partial, or the cell that was cut off did not go on from where it was."""
        latest = self._coordinator.latest
        error = latest.cell.outcome if latest else None
        if isinstance(error, CellError) and error.ename == "StartedOver":
            self._refusal = self._refusal or error
        return self._refusal is not None

    def require_exact(self) -> None:
        """Fail the job even if the notebook has caught the first error, or allowed it by a tag."""
        if self._has_gone_astray() and self._refusal:
            raise self._refusal

    def _fitted(self, settings: Settings) -> Settings:
        """Nothing warns of a failing node, and not every site of a pre-emption."""
        minutes = settings.autosave or min(_AUTOSAVE_MINUTES, self._submission.seconds / 60 / 4)
        return replace(super()._fitted(settings), autosave=minutes)

    def _replace_ranks(self, what: str, work: Callable[[], None], replay: Callable[[], None]) -> None:
        """These are done again, since they decide which flags the ranks have."""
        is_replayed = self._earlier_call() is not None
        try:
            self._is_replacing = True
            self._call(Call(self.cell, what), work, waits=True)
            if is_replayed:
                replay()
        finally:
            self._is_replacing = False

    def _earlier_call(self) -> Call | None:
        """Return the journal's next call, while the snapshot is still ahead."""
        calls = self._point.calls if self._point else []
        return calls[len(self._journal.calls)] if len(self._journal.calls) < len(calls) else None

    def _diverged(self, earlier: Call, instead: str) -> UsageError:
        return UsageError(
            f"The notebook cannot go on from the earlier job's snapshot. That job's next call on the ranks "
            f"was {earlier.what} in cell {earlier.cell}, and now {instead}. Local cells must take the "
            "same path each time, so do not let them depend on the clock or on files that the run writes."
        )

    def _call(self, call: Call, work: Callable[[], Result], waits: bool = False) -> Result:
        """Unless a call `waits` for a cell, no snapshot comes between it and its entry in the journal."""
        if self._open:  # one that another is made of
            return work()
        self.require_exact()
        index = len(self._journal.calls)
        if (earlier := self._earlier_call()) and self._point:
            if not earlier.is_same(call):
                other = "other code" if call.what == earlier.what else call.what
                raise self._diverged(earlier, f"it is {other} in cell {call.cell}")
            for run in earlier.runs:
                self._runs.files.pop(run["id"], None)
                self._runs.files[run["id"]] = run
            if index != self._point.cut:
                return self._replay(index, earlier)  # type: ignore[no-any-return]
        self._restore_once()
        with contextlib.nullcontext() if waits else exchange.alone(self._coordinator.ranks):
            result = self._record(index, call, work)
        self._save_if_worth_it()
        return result

    def _replay(self, index: int, call: Call) -> Any:
        value, error = self._journal.result(index, call) if call.has_result or call.problem else (None, None)
        self._journal.calls.append(call)
        if error:
            raise error
        return value

    def _record(self, index: int, call: Call, work: Callable[[], Result]) -> Result:
        self._open, before = call, dict(self._namespace)
        value, error = None, None
        try:
            value = work()
            return value
        except BaseException as raised:  # the notebook may catch it, or allow it by a tag
            error = raised
            raise
        finally:
            if error or (value is not None and not (isinstance(value, CellResult) and not value.profile)):
                self._journal.keep_result(index, call, (value, error), before)
            with exchange.alone(self._coordinator.ranks):
                self._note_runs(call)
                self._journal.calls.append(call)
                self._open = None

    def _note_runs(self, call: Call) -> None:
        noted, self._noted_runs = self._noted_runs, list(self._runs.files.values())
        alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(noted, self._noted_runs))
        call.runs = self._noted_runs[len(list(alike)) :]

    def _restore_once(self) -> None:
        if self._is_restored or self._point is None:
            return
        snapshot = folders.read(Path(self._point.snapshot))
        try:
            outcome = self._lineage.restore(self._require_ranks(), snapshot, current_output())
            if lacking := outcome.not_restored:
                raise UsageError(
                    f"The job cannot go on without {exchange.listed(lacking)}, which could not be restored. "
                    "Its snapshots are kept."
                )
        except UsageError as error:
            self._refusal = error
            raise
        self._is_restored, self._saved_at = True, time.monotonic()
        if self._point.cut is None:
            note(f"The notebook goes on with cell {self.cell}, from a snapshot taken before it.", RESTORED)
        else:
            note(f"Cell {self.cell} runs again, on its snapshot of step {snapshot.step}.", RESTORED)

    def _save_if_worth_it(self) -> None:
        """A cell that logs nothing can be saved only at its end, and the next one would begin at once."""
        ranks, worked = self._coordinator.ranks, time.monotonic() - self._saved_at
        state, least = ranks.state, min(_WORTH_SAVING_SECONDS, 60 * self._settings.autosave / 4)
        if state.phase != "running" or state.in_cell or state.activity == self._lineage.saved_at:
            return
        if worked >= max(least, 10 * self._save_seconds) and not self._has_gone_astray():
            began = time.monotonic()
            try:
                self._lineage.take(self._repaired_ranks(), AUTOSAVE, None, None)
            except (EzpzError, OSError) as error:
                note(f"No snapshot could be taken after cell {self.cell}. {error}")
            self._saved_at, self._save_seconds = time.monotonic(), time.monotonic() - began

    def _on_saved(self, snapshot: Snapshot) -> None:
        """On any thread, while nothing else can be asked of the ranks."""
        if snapshot.reason not in (AUTOSAVE, JOB_END):
            self._lineage.saved_at = None  # the user's own may be moved or replaced
            return
        if self._has_gone_astray():  # it must not push out a good one, nor be taken for one
            snapshot.remove()
            return
        if point := self._point_at(snapshot):
            self._journal.add_point(point)
            self._saved_at = time.monotonic()
        else:
            self._lineage.saved_at = None
        self._prune({snapshot.path, *(Path(each.snapshot) for each in self._journal.points)})

    def _prune(self, needed: set[Path]) -> None:
        """Remove the other snapshots that nobody asked for."""
        for old in self._lineage.listed():
            is_ours = old.path.parent == self._submission.snapshots and old.reason in (AUTOSAVE, JOB_END)
            if is_ours and old.path not in needed:
                old.remove()

    def _point_at(self, snapshot: Snapshot) -> ResumePoint | None:
        """Return None unless it is certain which calls the snapshot holds."""
        state, calls = self._coordinator.ranks.state, list(self._journal.calls)
        index, number = self._latest_cell
        is_whole = not (snapshot.after_fault or snapshot.stand_ins or snapshot.lost_tensors)
        if not self._is_restored or self._is_replacing or not is_whole:
            return None
        is_open = self._open is not None and index == len(calls) and state.last_cell == number
        if snapshot.in_cell:
            calls += [self._open] if is_open and self._open else []
            calls[-1] = replace(calls[-1], runs=list(self._runs.files.values()))  # it may log no more
            return ResumePoint(str(snapshot.path), calls, index)
        has_failed = state.faulted_in == state.last_cell and self._background is not None
        # Restored from the middle of a cell that has yet to go on, the ranks are not between two cells.
        is_cut_off = self._point is not None and self._point.cut == len(calls)
        return None if is_open or has_failed or is_cut_off else ResumePoint(str(snapshot.path), calls, None)
