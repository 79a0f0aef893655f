"""A run as a dashboard draws it."""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz_nb.history.storage.timeline import is_counter
from ezpz_nb.protocol.metrics import MAX_PANELS, RunFile, RunView, Snapshot
from ezpz_nb.views.text import describe_flag, plain

if TYPE_CHECKING:
    import numpy as np

    from ezpz_nb.history.storage.curve import Curve

MAX_RUNS_SHOWN = 8
_SNAPSHOT_BUCKETS = 720  # shared by all curves, which bounds a snapshot at about 35 kB
_MAX_CURVES = 1024
_TRAINING_LOSS = re.compile(r"(train(ing)?[_/])?loss(_step)?")


class RunCurves:
    """One curve for each metric of a run, live or saved."""

    def __init__(self, name: str | None) -> None:
        self.id = uuid.uuid4().hex
        self.name = name
        self.path: Path | None = None
        self.first_keys: tuple[str, ...] = ()
        self.curves: dict[str, Curve] = {}
        self.leg_shifts: dict[int, float] = {0: 0}  # a restored rank's axis begins anew
        self.problem = ""

    def extend(
        self, key: str, rank: int, series: np.ndarray, times: tuple[float, float], leg: int = 0
    ) -> None:
        if leg not in self.leg_shifts:
            self.leg_shifts[leg] = self._shift_after_restore(float(series[1, 0]))
        if shift := self.leg_shifts[leg]:
            series = series.copy()
            series[3] += shift
        if key not in self.curves and len(self.curves) < _MAX_CURVES:
            from ezpz_nb.history.storage.curve import Curve  # NumPy loads only when something is logged

            self.curves[key] = Curve(key)
        if key in self.curves:
            self.curves[key].add(rank, series, times, leg)

    def _shift_after_restore(self, step: float) -> float:
        last = max(self.curves.values(), key=lambda curve: curve.x, default=None)
        return 0 if last is None else last.x + 1 - step if step < last.step else last.x - last.step

    def panels(self) -> list[Curve]:
        """What is worth drawing: `first_keys`, the loss, the rest. Counters only if they are all there is."""
        losses = sorted(filter(_TRAINING_LOSS.fullmatch, self.curves), key=lambda key: key != "loss")
        losses = [key for key in losses if key == "loss" or self.curves[key].count > 1]
        keys = [key for key in dict.fromkeys([*self.first_keys, *losses, *self.curves]) if key in self.curves]
        drawn = [key for key in keys if not is_counter(key) or self.curves[key].flag]
        return [self.curves[key] for key in drawn or keys]

    def lead(self) -> Curve:
        """The curve whose step stands for the run. Validation may have more values, on a count of its own."""
        losses = [
            each for key, each in self.curves.items() if each.count > 1 and _TRAINING_LOSS.fullmatch(key)
        ]
        return max(losses or self.curves.values(), key=lambda curve: curve.count)

    def file(self) -> RunFile:
        name = plain(self.name or "run", 80)
        return RunFile(id=self.id, name=name, path=str(self.path or ""), problem=self.problem)

    def view(self, curves: Sequence[Curve], buckets: int) -> RunView:
        lead, panels = self.lead(), self.panels()
        notes = [self.problem] if self.problem else []
        if any(curve.restarts for curve in curves):
            notes.append("The step count starts again within this run, so its passes are drawn end to end.")
        flags = [(curve, flag) for curve in panels if (flag := curve.flag)]
        notes += [
            f"{plain(curve.key, 80)}: {describe_flag(flag)}" for curve, flag in flags if curve not in curves
        ][:3]
        return RunView(
            **self.file(),
            step=lead.step,
            x=int(lead.x),
            rate=lead.rate(),
            curves=[curve.view(buckets, lead.step) for curve in curves],
            hidden=len(panels) - len(curves),
            flagged=bool(flags),
            notes=notes,
        )


def make_snapshot(runs: Sequence[RunCurves], keys: Sequence[str] = ()) -> Snapshot:
    runs = [run for run in runs if run.curves][-MAX_RUNS_SHOWN:]
    wanted = [
        [run.curves[key] for key in keys if key in run.curves] if keys else run.panels() for run in runs
    ]
    share = MAX_PANELS
    while sum(min(len(curves), share) for curves in wanted) > MAX_PANELS:
        share -= 1
    shown = [curves[:share] for curves in wanted]
    buckets = min(240, _SNAPSHOT_BUCKETS // max(1, sum(map(len, shown))))
    views = [run.view(curves, buckets) for run, curves in zip(runs, shown)]
    for view in views if keys else ():
        view["hidden"] = 0
    return Snapshot(runs=views)
