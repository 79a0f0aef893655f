"""What a notebook has asked of its ranks, and how much of that each snapshot holds.

The next job runs every cell again. Calls that its snapshot holds already are answered from here.
"""

from __future__ import annotations

import contextlib
import pickle
import types
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from ezpz_nb.batch.submission import Submission
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.metrics import RunFile
from ezpz_nb.snapshot import folders, functions

_POINTS = "journal.json"
_KEPT = 2  # so that a damaged snapshot does not cost everything


@dataclass
class Call:
    cell: int  # the number in its prompt
    what: str  # such as "%ezpz_push lr"
    digest: str = ""  # of the code that it runs
    pushed: dict[str, str | None] = field(default_factory=dict)  # digests
    runs: list[RunFile] = field(default_factory=list)  # that the kernel learnt of meanwhile
    has_result: bool = False
    problem: str = ""  # why its result could not be kept

    def is_same(self, other: Call) -> bool:
        return (self.cell, self.what, self.digest) == (other.cell, other.what, other.digest)


@dataclass
class ResumePoint:
    snapshot: str
    calls: list[Call]  # all that had begun
    cut: int | None  # the one among them whose cell was still running

    @property
    def replayed_cells(self) -> set[int]:
        return {call.cell for call in self.calls}


def resume_points(submission: Submission) -> list[ResumePoint]:
    """Those whose snapshots are whole, oldest first."""
    points = []
    for fields in (submission.read_record(_POINTS) or {}).get("points", ()):
        with contextlib.suppress(UsageError):
            folders.read(Path(fields["snapshot"])).check_files()
            points.append(ResumePoint(**{**fields, "calls": [Call(**call) for call in fields["calls"]]}))
    return points


class Journal:
    def __init__(self, submission: Submission, namespace: dict[str, Any]) -> None:
        self.calls: list[Call] = []
        self.points = resume_points(submission)
        self._submission, self._namespace = submission, namespace

    def add_point(self, point: ResumePoint) -> None:
        points = [*self.points, point][-_KEPT:]
        self._submission.write_record(_POINTS, {"points": [asdict(each) for each in points]})
        self.points = points

    def keep_result(self, index: int, call: Call, result: Any, before: Mapping[str, Any]) -> None:
        """`before` is the notebook's variables as they were before the call."""
        try:
            with open(self._file(index), "wb") as file:
                _Pickler(file, self._namespace, before).dump(result)
            call.has_result = True
        except Exception as error:  # it matters only if there is a next job
            call.problem = f"{type(error).__name__}: {error}"

    def result(self, index: int, call: Call) -> Any:
        problem = call.problem
        if not problem:
            try:
                with open(self._file(index), "rb") as file:
                    return _Unpickler(file, self._namespace).load()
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


class _Pickler(cloudpickle.Pickler):
    """The notebook's own classes and globals go by name, since the next job makes them again."""

    def __init__(self, file: Any, namespace: dict[str, Any], before: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._namespace = namespace
        self._names = {
            id(value): name
            for name, value in before.items()
            if issubclass(type(value), type) and value.__module__ == "__main__" and value.__name__ == name
        }

    def persistent_id(self, value: Any) -> str | None:
        return "" if value is self._namespace else self._names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.FunctionType and value.__globals__ is self._namespace:
            return functions.reduce_function(value, self._namespace)
        if type(value) is types.CellType:
            return functions.reduce_cell(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, namespace: dict[str, Any]) -> None:
        super().__init__(file)
        self._namespace = namespace

    def persistent_load(self, name: str) -> Any:
        return self._namespace[name] if name else self._namespace
