"""What a notebook has asked of its ranks, and how much of that each snapshot holds.

The next job runs every cell again. Calls that its snapshot holds already are answered from here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ezpz_nb.batch import journal_values
from ezpz_nb.batch.submission import Submission
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.metrics import RunFile
from ezpz_nb.session import operations
from ezpz_nb.snapshot import folders

_POINTS_FILE = "journal.json"
_POINTS_TO_RETAIN = 2  # so that one unreadable snapshot does not cost everything

# Every operation is in one of these two, or else `call_for` refuses it. The names are stored.
RECORDED = {
    operations.RunCell: "%%distributed",
    operations.ResumeCell: "%ezpz_resume",
    operations.WaitForCell: "%ezpz_cluster wait",
    operations.InterruptCell: "%ezpz_cluster interrupt",
    operations.StopRanks: "%ezpz_cluster stop",
    operations.RestartRanks: "%ezpz_cluster restart",
    operations.SaveSnapshot: "%ezpz_cluster save",
    operations.RestoreSnapshot: "%ezpz_cluster restore",
    operations.PushVariables: "%ezpz_push",
    operations.PullVariables: "%ezpz_pull",
    operations.CompareVariables: "%ezpz_whos",
    operations.InspectValue: "%ezpz_inspect",
    operations.ReadMetrics: "%ezpz_metrics",
}
# These neither read nor change the ranks' variables, so each job simply does them again.
NOT_RECORDED = {
    operations.StartRanks,
    operations.AttachRanks,
    operations.ReadSettings,
    operations.DescribeStart,
    operations.ListSnapshots,
    operations.ReadStacks,
    operations.ReadLogs,
    operations.TakeBackgroundFailure,
}


@dataclass
class JournalEntry:
    """One operation, as the journal stores it."""

    cell: int  # the number in its prompt
    what: str  # such as "%ezpz_push lr"
    digest: str = ""  # what else must be the same in the next job, such as the code that it runs
    pushed: dict[str, str | None] = field(default_factory=dict)  # the digest of each value
    runs: list[RunFile] = field(default_factory=list)  # the runs of metrics that began or changed meanwhile
    has_result: bool = False
    problem: str = ""  # why its result could not be stored

    def is_same(self, other: JournalEntry) -> bool:
        return (self.cell, self.what, self.digest) == (other.cell, other.what, other.digest)


def call_for(operation: operations.Operation[Any], cell: int) -> JournalEntry | None:
    """Return the journal's entry for an operation, or None if it needs none. Raise if that is not known."""
    kind = type(operation)
    if kind in NOT_RECORDED:
        return None
    if kind not in RECORDED:
        raise UsageError(
            f"The operation {kind.__name__} is not known to the journal, so the next job could not "
            "go on after it: submit the notebook without --requeue."
        )
    call = JournalEntry(cell, RECORDED[kind])
    if isinstance(operation, operations.RunCell):
        call.digest = journal_values.digest_of_cell(operation.source, operation.ranks)
    elif isinstance(operation, operations.InspectValue):
        call.digest = operation.expression
    elif isinstance(operation, operations.PushVariables):
        call.what += f" {' '.join(operation.values)}"
        call.pushed = {
            name: journal_values.digest_of_value(value) for name, value in operation.values.items()
        }
    elif isinstance(operation, operations.PullVariables):
        if operation.expression:
            call.what += f" {operation.expression} as"
        call.what += f" {' '.join(operation.names)}"
        call.digest = str(operation.ranks)
    return call


@dataclass
class ResumePoint:
    snapshot: str
    calls: list[JournalEntry]  # all that had begun
    cut: int | None  # the index of the one whose cell was still running

    @property
    def replayed_cells(self) -> set[int]:
        return {call.cell for call in self.calls}


def resume_points(submission: Submission) -> list[ResumePoint]:
    """Return those whose snapshots are whole, oldest first."""
    record = submission.read_record(_POINTS_FILE) or {}
    points = []
    for fields in record.get("points", ()):
        with contextlib.suppress(UsageError):
            folders.read(Path(fields["snapshot"])).check_files()
            calls = [JournalEntry(**call) for call in fields["calls"]]
            points.append(ResumePoint(fields["snapshot"], calls, fields["cut"]))
    return points


class Journal:
    def __init__(self, submission: Submission, namespace: dict[str, Any]) -> None:
        self.calls: list[JournalEntry] = []  # those that have ended, in this job's run of the notebook
        self.points = resume_points(submission)
        self._submission = submission
        self._namespace = namespace

    def add_point(self, point: ResumePoint) -> None:
        points = [*self.points, point][-_POINTS_TO_RETAIN:]
        self._submission.write_record(_POINTS_FILE, {"points": [asdict(each) for each in points]})
        self.points = points

    def store_result(self, index: int, call: JournalEntry, result: Any, before: Mapping[str, Any]) -> None:
        """`before` is the notebook's variables as they were before the call."""
        try:
            with open(self._file(index), "wb") as file:
                journal_values.dump(result, file, self._namespace, before)
            call.has_result = True
        except Exception as error:  # it matters only if there is a next job
            call.problem = f"{type(error).__name__}: {error}"

    def result(self, index: int, call: JournalEntry) -> Any:
        problem = call.problem
        if not problem:
            try:
                with open(self._file(index), "rb") as file:
                    return journal_values.load(file, self._namespace)
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
        raise UsageError(
            f"The earlier job's result of {call.what} is lost ({problem}), and the ranks have moved on "
            "since. Pull plain values, or move the line below the long cell."
        )

    def drop_results(self) -> None:
        for file in self._submission.state.glob("result-*.pickle"):
            file.unlink(missing_ok=True)

    def _file(self, index: int) -> Path:
        return self._submission.state / f"result-{index}.pickle"
