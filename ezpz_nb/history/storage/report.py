"""What `History.finalize` leaves in a folder: the table, the plots and report.md."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ezpz_nb.history.settings import describe_environment, flatten
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.views import charts, terminal
from ezpz_nb.views.text import describe_flag, escape_csv, escape_markdown, file_stem, format_number

if TYPE_CHECKING:
    import pandas as pd

    from ezpz_nb.history.storage.table import Column, Table

PLOT_BUCKETS = 600


def write_outputs(
    folder: Path,
    table: Table,
    frame: pd.DataFrame,
    *,
    name: str,
    table_name: str | None,
    plot: bool,
    report: bool,
    sections: Mapping[str, Any],
    flags: Mapping[str, Any],
    in_notebook: bool,
) -> list[Path]:
    """Returns the files that it wrote."""
    written: list[Path] = []
    if not (table_name or plot or report):
        return written
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if table_name:
            path = folder / (table_name if table_name.endswith(".csv") else f"{table_name}.csv")
            frame.to_csv(path, index=False, header=[escape_csv(column) for column in frame])
            written.append(path)
        pictures = write_plots(folder, table, name, show=not in_notebook) if plot else {}
        written += [folder / picture for picture in pictures.values()]
        if report:
            text = "\n".join(_report_lines(name, table, len(frame), sections, flags, pictures))
            (folder / "report.md").write_text(text, encoding="utf-8")
            written.append(folder / "report.md")
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}. Call finalize again with another outdir."
        ) from None
    return written


def write_plots(folder: Path, table: Table, name: str, show: bool) -> dict[str, str]:
    """Returns each metric's picture, relative to `folder`."""
    run = table.to_run(name)
    pictures: dict[str, str] = {}
    drawings = []
    for curve in run.panels():
        (folder / "plots").mkdir(exist_ok=True)
        stem = file_stem(curve.key)
        taken = {path.lower() for path in pictures.values()}  # some file systems ignore case
        while f"plots/{stem}.svg".lower() in taken:
            stem += "_"
        pictures[curve.key] = f"plots/{stem}.svg"
        view = run.view([curve], PLOT_BUCKETS)
        (folder / pictures[curve.key]).write_text(charts.draw([view], wide=True), encoding="utf-8")
        drawings.append(terminal.plot(view["curves"][0]))
    if drawings:
        text = "\n\n".join(drawings) + "\n"
        (folder / "plots" / "terminal.txt").write_text(text, encoding="utf-8")
        if show:
            terminal.show(text)
    return pictures


def _report_lines(
    name: str,
    table: Table,
    steps: int,
    sections: Mapping[str, Any],
    flags: Mapping[str, Any],
    pictures: Mapping[str, str],
) -> Iterator[str]:
    yield f"# {escape_markdown(name)}\n\n## Summary\n"
    ranks = {int(rank) for column in table.columns.values() for rank in np.unique(column.rank)}
    yield f"Steps: {steps}. Ranks: {format_ranks(ranks) or 'none'}.\n"
    if table.columns:
        yield "Last is the lowest rank's last value. The others cover the finite values of all ranks.\n"
        yield "| Metric | Last | Mean | Std | Min | Max |\n|---|--:|--:|--:|--:|--:|"
    for key, column in table.columns.items():
        figures = " | ".join(map(format_number, _summary_figures(column)))
        yield f"| {escape_markdown(key)} | {figures} |"
    yield ""
    for key, flag in flags.items():
        yield f"- **Not finite:** {escape_markdown(key)}: {describe_flag(flag)}.\n"
    for title, content in sections.items():
        rows = dict(flatten(content))
        if title == "Environment":
            rows = {**describe_environment(), **rows}
        if rows:
            yield f"## {title}\n\n| Name | Value |\n|---|---|"
            for key, value in rows.items():
                yield f"| {escape_markdown(key)} | {escape_markdown(value)} |"
            yield ""
    if pictures:
        yield "## Plots\n"
        for key, path in pictures.items():
            yield f"![{escape_markdown(key)}]({path})\n"


def _summary_figures(column: Column) -> list[float]:
    """The last value, mean, standard deviation, minimum and maximum."""
    last = column.value[column.rank == column.rank[0]][-1]
    finite = column.value[np.isfinite(column.value)]
    if not len(finite):
        return [last, np.nan, np.nan, np.nan, np.nan]
    with np.errstate(all="ignore"):
        return [last, finite.mean(), finite.std(), finite.min(), finite.max()]
