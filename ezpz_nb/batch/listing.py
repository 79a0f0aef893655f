"""Our jobs as the user thinks of them: one entry for each submission, or each job that a cell asked for."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ezpz_nb.batch import chain
from ezpz_nb.batch.submission import JobRecord, Submission, number_of
from ezpz_nb.history.storage import job_runs, runfile
from ezpz_nb.job.batch import BatchJob, all_jobs
from ezpz_nb.job.hosts.allocation import CANCELLED
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot.folders import shown
from ezpz_nb.views.text import plain, text_table

_SILENT_SECONDS = 60.0  # a running job writes its record far more often
_CORRECTED = "corrected.json"  # a record of the submission, written once its output says how it has ended


@dataclass(frozen=True)
class EntryState:
    word: str  # waiting, running, unknown; finished, failed, cancelled, cut off or ended
    detail: str = ""
    message: str = ""  # the job's own account of its end
    exit_code: int = 1

    @property
    def is_over(self) -> bool:
        return self.word not in ("waiting", "running", "unknown")

    def __str__(self) -> str:
        return f"{self.word} ({self.detail})" if self.detail else self.word


@dataclass(frozen=True)
class Entry:
    """The jobs of one submission, or one job that a cell submitted."""

    jobs: list[BatchJob]

    @property
    def submission(self) -> Submission | None:
        """None for a cell's job, or if the folder has been deleted."""
        folder = self.jobs[0].details.get("submission")
        if folder:
            with contextlib.suppress(UsageError):
                return Submission.open(Path(folder))
        return None

    def state(self) -> EntryState:
        submission = self.submission
        records = submission.job_records() if submission else []
        last = records[-1] if records else None
        if last and last.ends_the_chain:
            return EntryState(last.outcome, "", last.message, last.exit_code)
        number = last.number if last else 0
        if state := self._state_in_queue(first=number):
            return state
        job = self.jobs[min(number, len(self.jobs) - 1)]
        if submission:
            return self._state_after(job, last)
        if job.given_back:
            return EntryState("ended", "it was given back")
        return EntryState("ended", job.status().cause or "")

    def _state_in_queue(self, first: int) -> EntryState | None:
        """Return the state of the first job, from that number on, which has not finished."""
        for number, job in enumerate(self.jobs[first:], first):
            status = job.status()
            if status.finished:
                continue
            if status.running is None:
                return EntryState("unknown", "the scheduler does not answer")
            details = []
            if number > 0:
                details.append(f"as job {job.job_id}, {number + 1} of {len(self.jobs)}")
            if status.waiting == "suspended":
                details.append("suspended")
            if status.waiting and status.reason:
                details.append(status.reason)
            if status.waiting and status.start_time:
                details.append(f"may start at {status.start_time}")
            return EntryState("waiting" if status.waiting else "running", "; ".join(details))
        return None

    def _state_after(self, job: BatchJob, record: JobRecord | None) -> EntryState:
        """No job is left in the queue, and the last to run did not end the chain itself."""
        cause = chain.cause_of_end(job, record)
        if cause == CANCELLED or self.jobs[-1].withdrawn:
            return EntryState("cancelled")
        if record and record.outcome == "rank died" and not cause:
            return EntryState("failed", "", record.message, record.exit_code)
        if not record and not cause:
            return EntryState("ended", "it never began", f"Its log is {job.log}.")
        message = record.message if record and record.outcome != "running" else ""
        return EntryState("cut off", cause or "", message)

    def correct_output(self, state: EntryState) -> bool:
        """Say in the output notebook how the jobs have ended, if none of them could say so itself.

        That is the case for one that was cancelled in the queue, or that vanished with its node.
        Returns whether there was anything to say.
        """
        submission = self.submission
        if not (submission and state.is_over) or submission.read_record(_CORRECTED):
            return False
        records = submission.job_records()
        if records and not _has_left_output_behind(records[-1], submission):
            return False
        job = records[-1].job if records else self.jobs[0]
        sentences = {
            "cancelled": f"{self.jobs[0]} was cancelled.",
            "ended": f"{job} left the queue before it began: it was cancelled, or could not be started.",
            "cut off": f"{job} was cut off: {state.detail or 'it vanished'}. No job follows it.",
        }
        sentence = sentences.get(state.word, state.message)
        chain.restate(submission, sentence)
        with contextlib.suppress(UsageError):
            submission.write_record(_CORRECTED, {"state": sentence})
        return True

    def latest_step(self) -> int | None:
        folder = self.jobs[0].details.get("submission")
        if not folder:
            return None
        for path in reversed(job_runs.runs_of(Path(folder))):
            with contextlib.suppress(UsageError):
                step, _ = runfile.read_last(path)
                if step is not None:
                    return step
        return None

    def cancel(self) -> str:
        """Cancel the jobs, and return a line for the user."""
        first = self.jobs[0]
        before = self.state()
        self.correct_output(before)
        if before.is_over and all(job.status().finished for job in self.jobs):
            return f"{first} is over already: {before}."
        chain.cancel(self.jobs)
        if before.word == "waiting":  # a running one says so itself
            self.correct_output(EntryState("cancelled"))
        more = f", and the {len(self.jobs) - 1} for --requeue" if len(self.jobs) > 1 else ""
        return f"Cancelled {first} ({plain(first.title)}){more}."


def _has_left_output_behind(last: JobRecord, submission: Submission) -> bool:
    """Whether the last job to run has left its output saying that it is running, or that another goes on."""
    if last.outcome == "running":
        return time.time() - last.seen > _SILENT_SECONDS
    return not last.ends_the_chain and last.number < submission.requeue


def correct_output_of(folder_name: str) -> bool:
    """Correct the output notebook of the submission whose folder has this name, if it needs that."""
    return any(
        entry.correct_output(entry.state())
        for entry in entries()
        if entry.submission and entry.submission.folder.name == folder_name
    )


def entries(on_unreadable: Callable[[UsageError], object] = lambda _: None) -> list[Entry]:
    """Return all entries, oldest first."""
    grouped: dict[str, list[BatchJob]] = {}
    for job in all_jobs(on_unreadable):
        grouped.setdefault(job.details.get("submission", job.name), []).append(job)
    return [Entry(sorted(jobs, key=number_of)) for jobs in grouped.values()]


def find(wanted: str) -> Entry:
    """Find an entry by the id or name of any of its jobs. Ids are reused, so prefer one that is not over."""
    found = [entry for entry in entries() if any(job_runs.is_meant(job, wanted) for job in entry.jobs)]
    if not found:
        raise UsageError(
            f"Job {plain(wanted, 60)} is not one that ezpz-nb submitted, so it was left alone. "
            "`ezpz-nb jobs` lists those."
        )
    live = [entry for entry in found if not entry.state().is_over]
    if len(live) > 1:
        names = " or ".join(entry.jobs[0].name for entry in live)
        raise UsageError(f"Several jobs have the id {plain(wanted, 60)}: give the name, {names}.")
    return (live or found)[-1]


def table(chosen: list[tuple[Entry, EntryState]]) -> str:
    rows = [["id", "name", "nodes", "submitted", "state", "step", "output"]]
    for entry, state in chosen:
        job = entry.jobs[0]
        submission = entry.submission
        step = entry.latest_step()
        parameters = submission.parameters if submission else {}
        settings = [f"{name}={value}" for name, value in parameters.items()]
        cells = [
            job.job_id or job.name,
            plain(" ".join([job.title, *settings]), 60),
            str(job.request.nodes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(job.submitted_at)),
            str(state),
            "" if step is None else str(step),
            shown(Path(submission.output)) if submission else "",
        ]
        rows.append([plain(cell) for cell in cells])
    return text_table(rows, left=len(rows[0]))
