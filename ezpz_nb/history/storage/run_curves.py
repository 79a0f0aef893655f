"""A run as a dashboard draws it."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz_nb.protocol.metrics import RunFile, RunView
from ezpz_nb.views.text import describe_flag, plain

if TYPE_CHECKING:
    import numpy as np

    from ezpz_nb.history.storage.curve import Curve

_MAX_CURVES = 1024
_COUNTERS = ("iter", "epoch")


class RunCurves:
    """One curve for each metric of a run, live or saved."""

    def __init__(self, name: str | None) -> None:
        self.id = uuid.uuid4().hex
        self.name = name
        self.path: Path | None = None
        self.first_keys: tuple[str, ...] = ()
        self.curves: dict[str, Curve] = {}
        self.problem = ""

    def extend(
        self, key: str, rank: int, series: np.ndarray, times: tuple[float, float], leg: int = 0
    ) -> None:
        if key not in self.curves and len(self.curves) < _MAX_CURVES:
            from ezpz_nb.history.storage.curve import Curve  # NumPy loads only when something is logged

            self.curves[key] = Curve(key)
        if key in self.curves:
            self.curves[key].add(rank, series, times, leg)

    def panels(self) -> list[Curve]:
        """The curves worth drawing: `first_keys` first, and no counters unless they are all there is."""
        keys = [key for key in dict.fromkeys([*self.first_keys, *self.curves]) if key in self.curves]
        drawn = [key for key in keys if key.rpartition("/")[2] not in _COUNTERS or self.curves[key].flag]
        return [self.curves[key] for key in drawn or keys]

    def file(self) -> RunFile:
        name = plain(self.name or "run", 80)
        return RunFile(id=self.id, name=name, path=str(self.path or ""), problem=self.problem)

    def view(self, curves: Sequence[Curve], buckets: int) -> RunView:
        busiest = max(self.curves.values(), key=lambda curve: curve.count)
        panels = self.panels()
        notes = [self.problem] if self.problem else []
        if any(curve.restarts for curve in curves):
            notes.append("The step count starts again within this run, so its passes are drawn end to end.")
        notes += [
            f"{plain(curve.key, 80)}: {describe_flag(curve.flag)}"
            for curve in panels
            if curve.flag and curve not in curves
        ][:3]
        return RunView(
            **self.file(),
            step=busiest.step,
            rate=busiest.rate(),
            curves=[curve.view(buckets) for curve in curves],
            hidden=len(panels) - len(curves),
            notes=notes,
        )
