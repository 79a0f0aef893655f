"""What `History.plot` draws: the charts of a report, on demand."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ezpz_nb.history.storage.report import PLOT_BUCKETS, write_plots
from ezpz_nb.history.storage.table import Table
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views import charts, terminal


@dataclasses.dataclass(frozen=True, repr=False)
class Picture:
    """It shows as a chart when it ends a cell, and as text when it is printed."""

    svg: str
    text: str

    def _repr_html_(self) -> str:
        return charts.as_image(self.svg, "Metrics by step")

    def __repr__(self) -> str:
        return self.text


def table_of(values: Any, key: str) -> Table:
    """`values` has a number or a row for each step. A row's items are drawn as if each were a rank's."""
    try:
        array = np.array(values.tolist() if hasattr(values, "tolist") else values, np.float64)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(())  # no dimensions, so it is refused below
    if array.ndim not in (1, 2):
        raise UsageError(f"plot takes a metric's name, or numbers in 1 or 2 dimensions, not {values!r:.60}.")
    if array.ndim == 1:
        array = array[:, None]
    return Table.from_rows(
        (step, rank, 0.0, {key: value})
        for step, row in enumerate(array.tolist())
        for rank, value in enumerate(row)
    )


def draw(table: Table, key: str | None, warmup: float, folder: Path | None) -> Picture:
    if key is not None and table.columns and key not in table.columns:
        raise UsageError(f"There is no metric {key!r}: choose from {', '.join(table.columns)}.")
    table = table.after_warmup(warmup)
    if key is not None:
        table = Table({name: column for name, column in table.columns.items() if name == key})
    if not table.columns:
        raise UsageError("There is nothing to plot: log some values first, or lower warmup.")
    if folder is not None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_plots(folder, table, "run", show=False)
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another outdir.") from None
    run = table.to_run("run")
    view = run.view(run.panels(), PLOT_BUCKETS)
    return Picture(charts.draw([view]), "\n\n".join(map(terminal.plot, view["curves"])))
