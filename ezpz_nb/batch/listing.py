"""Our jobs as the user thinks of them: one entry for each submission, or each job that a cell asked for."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ezpz_nb.batch import chain
from ezpz_nb.batch.submission import Submission
from ezpz_nb.history.storage import job_runs, runfile
from ezpz_nb.job.batch import BatchJob, all_jobs
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot.folders import shown
from ezpz_nb.views.text import plain, text_table


@dataclass(frozen=True)
class State:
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
    jobs: list[BatchJob]

    @property
    def submission(self) -> Submission | None:
        """None for a cell's job, or if the folder has been deleted."""
        folder = self.jobs[0].details.get("submission")
        with contextlib.suppress(UsageError):
            return Submission.open(Path(folder)) if folder else None
        return None

    def state(self) -> State:
        submission = self.submission
        legs = submission.legs() if submission else []
        if legs and legs[-1].ends_the_chain:
            return State(legs[-1].outcome, "", legs[-1].message, legs[-1].exit_code)
        for place, job in enumerate(self.jobs):
            if (legs and place < legs[-1].number) or (status := job.status()).finished:
                continue
            details = [f"as job {job.job_id}, {place + 1} of {len(self.jobs)}"] * (place > 0)
            if status.running is None:
                return State("unknown", "the scheduler does not answer")
            if status.waiting:
                start = status.start_time and f"may start at {status.start_time}"
                details += filter(None, ["suspended" * (status.waiting == "suspended"), status.reason, start])
            return State("waiting" if status.waiting else "running", "; ".join(details))
        last = legs[-1] if legs else None
        job = self.jobs[min(last.number if last else 0, len(self.jobs) - 1)]
        if not submission:
            return State("ended", "it was given back" if job.given_back else job.status().cause or "")
        cause = chain.cause_of_end(job, last)
        if cause == chain.CANCELLED or self.jobs[-1].withdrawn:
            return State("cancelled")
        if last and last.outcome == "rank died" and not cause:
            return State("failed", "", last.message, last.exit_code)
        if not last and not cause:
            return State("ended", "it never began", f"Its log is {job.log}.")
        return State("cut off", cause or "", last.message if last and last.outcome != "running" else "")

    def latest_step(self) -> int | None:
        folder = self.jobs[0].details.get("submission")
        for path in reversed(job_runs.runs_of(Path(folder)) if folder else ()):
            with contextlib.suppress(UsageError):
                if (step := runfile.read_last(path)[0]) is not None:
                    return step
        return None

    def cancel(self) -> str:
        """Return what came of it."""
        first, before = self.jobs[0], self.state()
        if before.is_over and all(job.status().finished for job in self.jobs):
            return f"{first} is over already: {before}."
        chain.cancel(self.jobs)
        if before.word == "waiting" and (submission := self.submission):  # a running one says so itself
            chain.restate(submission, f"{first} was cancelled.")
        more = f", and the {len(self.jobs) - 1} for --requeue" * (len(self.jobs) > 1)
        return f"Cancelled {first} ({plain(first.title)}){more}."


def entries(on_damage: Callable[[UsageError], object] = lambda _: None) -> list[Entry]:
    """Oldest first."""
    grouped: dict[str, list[BatchJob]] = {}
    for job in all_jobs(on_damage):
        grouped.setdefault(job.details.get("submission", job.name), []).append(job)
    return [Entry(sorted(jobs, key=lambda job: job.details.get("leg", 0))) for jobs in grouped.values()]


def find(wanted: str) -> Entry:
    """By the id or name of any of its jobs. Of several that had one id, the one that is not over."""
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


def table(chosen: list[tuple[Entry, State]]) -> str:
    rows = [["id", "name", "nodes", "submitted", "state", "step", "output"]]
    for entry, state in chosen:
        job, submission, step = entry.jobs[0], entry.submission, entry.latest_step()
        values = submission.parameters if submission else {}
        cells = [
            job.job_id or job.name,
            plain(" ".join([job.title, *(f"{name}={value}" for name, value in values.items())]), 60),
            str(job.request.nodes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(job.submitted_at)),
            str(state),
            "" if step is None else str(step),
            shown(Path(submission.output)) if submission else "",
        ]
        rows.append([plain(cell) for cell in cells])
    return text_table(rows, left=len(rows[0]))
