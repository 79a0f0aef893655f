"""A rank's side of %ezpz_resume."""

from __future__ import annotations

from functools import partial

from ezpz_nb.dist import get_placement
from ezpz_nb.engine.execution.cut_off import CutOffCells
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.history import rewinding
from ezpz_nb.loops import mending
from ezpz_nb.loops.going_on import Continuation
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.replies import CutOffCell, Readiness
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.registry import registry


class Resumer:
    def __init__(self, shell: ZMQRankShell, cut_off: CutOffCells) -> None:
        self._shell = shell
        self._cut_off = cut_off
        self._prepared: Continuation | None = None

    def list_cells(self) -> tuple[list[CutOffCell], bool]:
        has_trained = any(part.updates for part in registry.living(parts.Optimizer))
        return [each.describe() for each in self._cut_off.cells], has_trained

    def prepare(self, request: requests.PrepareToResume) -> Readiness:
        cut_off = self._cut_off.find(request.run)
        point = cut_off.point
        assert point
        scripts = [frame for frame in point.frames[1:] if frame.place.function is None]
        try:
            edited = mending.take_edits(scripts)
            for frame in scripts:
                frame.globals.update(self._shell.handed_over.set_since(frame.globals))
            has_lost_gradients = cut_off.backward_passes != tracker.backward_passes
            continuation = Continuation(point, has_lost_gradients, self._shell.user_ns)
        except UsageError as refusal:
            return {"problem": str(refusal), "notes": [], "runs_prefix": "", "rows": {}}
        cut_off.repair_iterators()
        continuation.on_arrival = self._cut_off.note_arrival
        continuation.run_script = partial(self._shell.go_on_with_script, cut_off.script)
        self._prepared = continuation
        notes = [f"The functions of {file} are now as that file has them." for file in edited]
        return {
            "problem": "",
            "notes": [*notes, *continuation.notes],
            "runs_prefix": point.metrics.prefix if point.metrics else "",
            "rows": point.metrics.repeated_rows() if point.metrics else {},
        }

    def rewind_metrics(self, request: requests.RewindMetrics) -> None:
        if str(get_placement().rank) in request.rows:
            point = self._cut_off.find(request.run).point
            if point and point.metrics:
                point.metrics.rewind()
        rewinding.remove_rows({int(rank): rows for rank, rows in request.rows.items()})

    def begin_cell(self, request: requests.Run) -> None:
        prepared, self._prepared = self._prepared, None
        self._shell.rest_of_cell = prepared.begin if prepared and request.goes_on else None
