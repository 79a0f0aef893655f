"""A run as a dashboard draws it."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz_nb.history.storage.timeline import (
    RUN_X,
    STEP,
    is_counter,
    leading_metric,
    offset_after_restore,
    training_losses,
)
from ezpz_nb.protocol.metrics import MAX_PANELS, DashboardData, RunFile, RunView
from ezpz_nb.views.text import describe_flag, plain

if TYPE_CHECKING:
    import numpy as np

    from ezpz_nb.history.storage.curve import Curve

MAX_RUNS_SHOWN = 8
_DASHBOARD_BUCKETS = 720  # shared by all curves, which bounds a dashboard's data at about 35 kB
_CURVE_BUCKETS = 240
_MAX_CURVES = 1024


class RunCurves:
    """One curve for each metric of a run, live or saved."""

    def __init__(self, name: str | None) -> None:
        self.id = uuid.uuid4().hex
        self.name = name
        self.path: Path | None = None
        self.first_keys: tuple[str, ...] = ()
        self.curves: dict[str, Curve] = {}
        # After a restore each rank's `Timeline` starts again. By segment, what to add to its x.
        self.segment_shifts: dict[int, float] = {0: 0}
        self.problem = ""  # why the run's file lacks rows

    def extend(
        self, key: str, rank: int, series: np.ndarray, times: tuple[float, float], segment: int = 0
    ) -> None:
        if segment not in self.segment_shifts:
            self.segment_shifts[segment] = self._shift_after_restore(float(series[STEP, 0]))
        if shift := self.segment_shifts[segment]:
            series = series.copy()
            series[RUN_X] += shift
        if key not in self.curves and len(self.curves) < _MAX_CURVES:
            from ezpz_nb.history.storage.curve import Curve  # NumPy loads only when something is logged

            self.curves[key] = Curve(key)
        if key in self.curves:
            self.curves[key].add(rank, series, times, segment)

    def _shift_after_restore(self, first_step: float) -> float:
        if not self.curves:
            return 0
        furthest = max(self.curves.values(), key=lambda curve: curve.x)
        return offset_after_restore(first_step, furthest.x, furthest.step)

    def panels(self) -> list[Curve]:
        """The curves to draw: `first_keys`, then the training losses with "loss" first, then the rest.

        Counters, such as the epoch, are drawn only if they have a flag or there is nothing else.
        """
        losses = training_losses(self._counts())
        in_order = dict.fromkeys([*self.first_keys, "loss", *losses, *self.curves])
        curves = [self.curves[key] for key in in_order if key in self.curves]
        without_counters = [curve for curve in curves if not is_counter(curve.key) or curve.flag]
        return without_counters or curves

    def lead(self) -> Curve:
        """The curve whose step is shown as the run's."""
        return self.curves[leading_metric(self._counts())]

    def _counts(self) -> dict[str, int]:
        return {key: curve.count for key, curve in self.curves.items()}

    def file(self) -> RunFile:
        name = plain(self.name or "run", 80)
        return RunFile(id=self.id, name=name, path=str(self.path or ""), problem=self.problem)

    def view(self, curves: Sequence[Curve], buckets: int) -> RunView:
        lead = self.lead()
        panels = self.panels()
        notes = [self.problem] if self.problem else []
        if any(curve.restarts for curve in curves):
            notes.append("The step count starts again within this run, so its passes are drawn end to end.")
        flagged = False
        notes_on_hidden = []
        for curve in panels:
            if flag := curve.flag:
                flagged = True
                if curve not in curves:
                    notes_on_hidden.append(f"{plain(curve.key, 80)}: {describe_flag(flag)}")
        notes += notes_on_hidden[:3]
        return RunView(
            **self.file(),
            step=lead.step,
            x=int(lead.x),
            rate=lead.rate(),
            curves=[curve.view(buckets, lead.step) for curve in curves],
            hidden=len(panels) - len(curves),
            flagged=flagged,
            notes=notes,
        )


def make_dashboard_data(runs: Sequence[RunCurves], keys: Sequence[str] = ()) -> DashboardData:
    """What a dashboard draws of the latest of `runs`: the metrics in `keys`, or by default their panels."""
    runs = [run for run in runs if run.curves][-MAX_RUNS_SHOWN:]
    wanted = []
    for run in runs:
        if keys:
            wanted.append([run.curves[key] for key in keys if key in run.curves])
        else:
            wanted.append(run.panels())
    panels_per_run = MAX_PANELS
    while sum(min(len(curves), panels_per_run) for curves in wanted) > MAX_PANELS:
        panels_per_run -= 1
    shown = [curves[:panels_per_run] for curves in wanted]
    curve_count = sum(len(curves) for curves in shown)
    buckets = min(_CURVE_BUCKETS, _DASHBOARD_BUCKETS // max(1, curve_count))
    views = [run.view(curves, buckets) for run, curves in zip(runs, shown)]
    if keys:  # the user chose the panels, and needs no note about the others
        for view in views:
            view["hidden"] = 0
    return DashboardData(runs=views)
