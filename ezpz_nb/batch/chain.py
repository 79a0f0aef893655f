"""Whether a job goes on from the one before it, and what becomes of those after it."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Sequence

from ezpz_nb.batch.submission import Leg, Outcome, Submission
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import UsageError

CANCELLED, TIME_LIMIT = "it was cancelled", "it reached its time limit"
# Slurm forgets a job in minutes, but has told its output why it was ended.
_LAST_WORDS = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE TO ([^*]*?))? \*\*\*", re.IGNORECASE)
_DUE_TO = {"TIME LIMIT": TIME_LIMIT, "PREEMPTION": "it was preempted", "NODE FAILURE": "a node failed"}


def cause_of_end(job: BatchJob, leg: Leg | None) -> str | None:
    if job.withdrawn:
        return CANCELLED
    if cause := job.status().cause:
        return cause
    with contextlib.suppress(OSError):
        if said := _LAST_WORDS.search((job.folder / "scheduler.log").read_text(errors="replace")):
            return next((cause for why, cause in _DUE_TO.items() if why in (said[1] or "")), CANCELLED)
    if leg and leg.seen >= leg.end_time - min(60.0, (leg.end_time - leg.began) / 10):
        return TIME_LIMIT
    return None


def reason_to_stop(
    legs: Sequence[Leg], cause: str | None, has_progressed: bool | None
) -> tuple[Outcome, str] | None:
    """Why no job should go on from the last of `legs`. Of a script, progress is not known."""
    last = legs[-1]
    if cause == CANCELLED:
        return "cancelled", f"{last.job} was cancelled."
    if cause is None and last.outcome == "signalled":
        return "cancelled", f"{last.job} was ended before its time limit, so it is taken to be cancelled."
    if cause == TIME_LIMIT and has_progressed is False:
        return "failed", (
            f"{last.job} used all its time and left no new snapshot, so another would get no further. "
            "Call ezpz.log on every rank in the long cell, split the cell, or ask for more --time. "
            "A snapshot does not count if a variable with tensors could not be saved in it."
        )
    if not has_progressed and cause is None and [leg.outcome for leg in legs[-2:]] == ["rank died"] * 2:
        return "failed", f"A rank died in two jobs in a row, so no more are run. {last.message}"
    return None


def cancel(jobs: Sequence[BatchJob]) -> None:
    """The last one first, or the end of each would start the next."""
    errors = []
    for job in reversed(jobs):
        try:
            job.cancel()
        except UsageError as error:
            errors.append(str(error))
    if errors:
        raise UsageError("\n".join(errors))


def cancel_quietly(jobs: Sequence[BatchJob]) -> None:
    """One that stays in the queue ends as it starts."""
    try:
        cancel(jobs)
    except UsageError as error:
        print(error, file=sys.stderr, flush=True)


def restate(submission: Submission, state: str) -> None:
    """Change what the output notebook says of its job, while no job is writing it."""
    if submission.kind == "notebook":
        from ezpz_nb.batch import notebook_file  # nbformat takes seconds to import

        with contextlib.suppress(UsageError):
            notebook_file.publish(submission, notebook_file.executed(submission), state, submission.legs())


class Turn:
    """One job's place in the chain, from inside that job."""

    def __init__(self, submission: Submission, job: BatchJob) -> None:
        self.submission, self.job = submission, job
        self.earlier = submission.legs()
        now, end_time = time.time(), job.status().end_time
        self.leg = Leg(job.details["leg"], str(job), now, end_time or now + submission.seconds, now)

    def begin(self, snapshot: str | None = None) -> bool:
        """Return whether this job has work to do. `snapshot` is the one that a notebook would go on from."""
        leg, earlier = self.leg, self.earlier
        if any(each.ends_the_chain for each in earlier):
            return False
        jobs = {job.details["leg"]: job for job in self.submission.jobs()}
        for job in filter(None, map(jobs.get, range(earlier[-1].number + 1 if earlier else 0, leg.number))):
            if cause_of_end(job, None) in (None, CANCELLED):  # an earlier one may be running still
                print(f"{job} never ran, and is taken to be cancelled. So this one ends too.", flush=True)
                cancel_quietly(self._later())
                return False
        if earlier:
            last = earlier[-1]
            cause = cause_of_end(jobs[last.number], last) if last.number in jobs else None
            has_progressed = snapshot != last.resumed_from if self.submission.kind == "notebook" else None
            if stop := reason_to_stop(earlier, cause, has_progressed):
                self.end(*stop)
                restate(self.submission, self.leg.message)
                return False
            if cause or last.outcome == "running":
                last.message = f"It was cut off: {cause or 'it vanished, as when a node fails'}."
                self.submission.note(last)
        leg.resumed_from = snapshot
        self.submission.note(leg)
        return True

    def is_last(self) -> bool:
        return all(job.withdrawn for job in self._later())

    def cut_off(self) -> None:
        """The scheduler is ending this job, and may not wait for anything slow."""
        self.end("signalled", f"{self.job} was cut off.")
        cause = cause_of_end(self.job, self.leg)
        if cause == CANCELLED:
            self.end("cancelled", f"{self.job} was cancelled.")
            return
        then = "No job follows it." if self.is_last() else "The next job goes on from here." * bool(cause)
        self.end("signalled", f"{self.job} was cut off{f': {cause}' * bool(cause)}. {then}".strip())

    def end(self, outcome: Outcome, message: str, exit_code: int = 1) -> None:
        leg = self.leg
        leg.outcome, leg.message, leg.exit_code = outcome, message, 0 if outcome == "finished" else exit_code
        self.submission.note(leg)

    def close(self) -> int:
        """Return the job's exit code."""
        if self.leg.message:
            print(self.leg.message, flush=True)
        if any(leg.ends_the_chain for leg in (*self.earlier, self.leg)):
            cancel_quietly(self._later())
        return self.leg.exit_code

    def _later(self) -> list[BatchJob]:
        return [job for job in self.submission.jobs() if job.details["leg"] > self.leg.number]
