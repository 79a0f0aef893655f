"""Whether a job goes on from the one before it, and what becomes of those after it."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Sequence

from ezpz_nb.batch.submission import JobOutcome, JobRecord, Submission, number_of
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.job.hosts.allocation import CANCELLED, TIME_LIMIT
from ezpz_nb.protocol.errors import UsageError

_CLOCK_ERROR_SECONDS = 120.0  # of the time limit as a job knows it, since LSF gives it in minutes


def cause_of_end(job: BatchJob, record: JobRecord | None) -> str | None:
    if job.withdrawn:
        return CANCELLED
    if cause := job.status().cause or _cause_in_log(job):
        return cause
    if record:
        margin = min(60.0, (record.end_time - record.began) / 10)
        if record.seen >= record.end_time - margin:
            return TIME_LIMIT
    return None


def _cause_in_log(job: BatchJob) -> str | None:
    """A scheduler may forget a job within minutes, but the job's log keeps its reason for ending it."""
    try:
        return job.scheduler.cause_in_log((job.folder / "scheduler.log").read_text(errors="replace"))
    except OSError:
        return None


def reason_to_stop(
    records: Sequence[JobRecord], cause: str | None, has_progressed: bool | None
) -> tuple[JobOutcome, str] | None:
    """Return why no job should go on from the last of `records`. For a script, `has_progressed` is None."""
    last = records[-1]
    if cause == CANCELLED:
        return "cancelled", f"{last.job} was cancelled."
    if cause is None and last.outcome == "signalled":
        return "cancelled", f"{last.job} was ended before its time limit, so it is taken to be cancelled."
    if cause == TIME_LIMIT and has_progressed is False:
        return "failed", (
            f"{last.job} used all its time and left no new snapshot, so another would get no further. "
            "Split the long cell, or ask for more --time. "
            "A snapshot does not count if a variable with tensors could not be saved in it."
        )
    last_outcomes = [record.outcome for record in records[-2:]]
    if not has_progressed and cause is None and last_outcomes == ["rank died", "rank died"]:
        return "failed", f"A rank died in two jobs in a row, so no more are run. {last.message}"
    return None


def cancel(jobs: Sequence[BatchJob]) -> None:
    """Cancel the last one first, or the end of each would start the next."""
    errors = []
    for job in reversed(jobs):
        try:
            job.cancel()
        except UsageError as error:
            errors.append(str(error))
    if errors:
        raise UsageError("\n".join(errors))


def cancel_quietly(jobs: Sequence[BatchJob]) -> None:
    """Only print a failure, since a job that stays in the queue ends as soon as it starts."""
    try:
        cancel(jobs)
    except UsageError as error:
        print(error, file=sys.stderr, flush=True)


def restate(submission: Submission, state: str) -> None:
    """Change what the output notebook says of its job, while no job is writing it."""
    if submission.kind == "notebook":
        from ezpz_nb.batch import notebook_file  # nbformat takes seconds to import

        with contextlib.suppress(UsageError):
            notebook_file.restate(submission, state)


class ThisJob:
    """One job of a submission's chain, as seen from inside that job."""

    def __init__(self, submission: Submission, job: BatchJob) -> None:
        self.submission = submission
        self.job = job
        self.earlier = submission.job_records()
        now = time.time()
        end_time = job.status().end_time or now + submission.seconds
        self.record = JobRecord(number_of(job), str(job), began=now, end_time=end_time, seen=now)

    def begin(self, snapshot: str | None = None) -> bool:
        """Return whether this job has work to do. `snapshot` is the one that a notebook would go on from."""
        if any(record.ends_the_chain for record in self.earlier):
            return False
        jobs = {number_of(job): job for job in self.submission.jobs()}
        last = self.earlier[-1] if self.earlier else None
        first_unrecorded = last.number + 1 if last else 0
        for number in range(first_unrecorded, self.record.number):
            # Cancelling a waiting job starts the next at once, while an earlier one may still be running.
            if number in jobs and cause_of_end(jobs[number], None) in (None, CANCELLED):
                print(
                    f"{jobs[number]} never ran, and is taken to be cancelled. So this one ends too.",
                    flush=True,
                )
                cancel_quietly(self._later_jobs())
                return False
        if last:
            cause = cause_of_end(jobs[last.number], last) if last.number in jobs else None
            has_progressed = (snapshot != last.resumed_from) if self.submission.kind == "notebook" else None
            if stop := reason_to_stop(self.earlier, cause, has_progressed):
                self.end(*stop)
                restate(self.submission, self.record.message)
                return False
            if cause or last.outcome == "running":
                last.message = f"It was cut off: {cause or 'it vanished, as when a node fails'}."
                self.submission.write_job_record(last)
        self.record.resumed_from = snapshot
        self.submission.write_job_record(self.record)
        return True

    def is_last(self) -> bool:
        return all(job.withdrawn for job in self._later_jobs())

    def note_time_limit(self, signal_number: int) -> bool:
        """If this signal is how the scheduler announces the time limit, record that and return True.

        Earlier in the job, the same signal is a user's message to the program.
        """
        now = time.time()
        is_due = now >= self.record.end_time - _CLOCK_ERROR_SECONDS
        if not (is_due and signal_number in self.job.scheduler.time_limit_signals):
            return False
        self.record.end_time = min(self.record.end_time, now)
        return True

    def cut_off(self) -> None:
        """Record that the scheduler is ending this job."""
        self.end("signalled", f"{self.job} was cut off.")  # first, as it may be killed while it asks why
        cause = cause_of_end(self.job, self.record)
        if cause == CANCELLED:
            self.end("cancelled", f"{self.job} was cancelled.")
            return
        message = f"{self.job} was cut off: {cause}." if cause else f"{self.job} was cut off."
        if self.is_last():
            message += " No job follows it."
        elif cause:
            message += " The next job goes on from here."
        self.end("signalled", message)

    def end(self, outcome: JobOutcome, message: str, exit_code: int = 1) -> None:
        self.record.outcome = outcome
        self.record.message = message
        self.record.exit_code = 0 if outcome == "finished" else exit_code
        self.submission.write_job_record(self.record)

    def close(self) -> int:
        """Cancel the later jobs if they are not needed, and return this one's exit code."""
        if self.record.message:
            print(self.record.message, flush=True)
        if any(record.ends_the_chain for record in (*self.earlier, self.record)):
            cancel_quietly(self._later_jobs())
        return self.record.exit_code

    def _later_jobs(self) -> list[BatchJob]:
        return [job for job in self.submission.jobs() if number_of(job) > self.record.number]
