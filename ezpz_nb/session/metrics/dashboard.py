"""The kernel's side of metrics: the dashboard under a cell, and the runs that it has seen."""

from __future__ import annotations

import json
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.protocol.metrics import RunFile, RunView
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session.metrics import dashboard_widget
from ezpz_nb.session.metrics.origin import current_origin
from ezpz_nb.session.output.target import Output
from ezpz_nb.views.status import describe_snapshot

if TYPE_CHECKING:
    from ezpz_nb.views.dashboard import StripCell, Style

_LOST = "Rank 0 ended while its last rows were waiting for room on the disk."
_EARLIER_RUNS = 3  # of a cell that is run again
_EARLIER_BYTES = 28_000  # as much as the points of one full dashboard
_MAX_SEEN_RUNS = 256
_NEVER = float("-inf")


class SeenRuns:
    """The runs that this kernel has drawn. They are files, so they outlive the ranks."""

    def __init__(self) -> None:
        self.files: dict[str, RunFile] = {}  # by id, oldest first
        self._names: dict[str, str] = {}  # by path; rank 0 knows a run only by its first name
        self.dashboards: deque[CellDashboard] = deque(maxlen=64)

    @property
    def paths(self) -> list[Path]:
        return [Path(file["path"]) for file in self.files.values() if file["path"]]

    @property
    def incomplete(self) -> list[RunFile]:
        return [file for file in self.files.values() if file["problem"]]

    def rename(self, path: Path, name: str) -> None:
        self._names[str(path)] = name
        dashboard_widget.rename(path, name)
        for dashboard in list(self.dashboards):
            dashboard.rename(path, name)

    def note(self, runs: list[RunView]) -> None:
        for run in runs:
            run["name"] = self._names.get(run["path"], run["name"])
            run_id = run["id"]
            self.files.pop(run_id, None)  # so that it moves to the end
            self.files[run_id] = RunFile(
                id=run_id, name=run["name"], path=run["path"], problem=run["problem"]
            )
        while len(self.files) > _MAX_SEEN_RUNS:
            del self.files[next(iter(self.files))]

    def update(self, files: list[RunFile]) -> None:
        """Update the runs that have been seen already, without changing their order."""
        self.files.update({file["id"]: file for file in files if file["id"] in self.files})

    def lose_unwritten(self) -> list[RunFile]:
        """Mark the rows that wait in rank 0's memory as lost, as the ranks end. Return those runs."""
        lost = [file for file in self.incomplete if file["problem"] != _LOST]
        for file in lost:
            file["problem"] = _LOST
        return lost


def describe_problem(file: RunFile) -> str:
    return f"The run {file['name']} is not whole. {file['problem']}\n"


class Traffic:
    """Limits what reaches the browser to 4 messages and 100 kB in any second."""

    MESSAGES = 4
    BYTES = 100_000
    ENVELOPE = 700  # bytes of headers around each message

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._recent: deque[tuple[float, int]] = deque(maxlen=self.MESSAGES)  # times and sizes

    def delay(self, *sizes: int) -> float:
        """Seconds until messages of these sizes may all go."""
        count = len(sizes)
        total = sum(sizes) + self.ENVELOPE * count
        for sent_at, size in reversed(self._recent):
            count += 1
            total += size + self.ENVELOPE
            if count > self.MESSAGES or total > self.BYTES:  # wait until this message is a second old
                return max(0.0, sent_at + 1.05 - self._clock())
        return 0.0

    def is_quiet(self) -> bool:
        """Whether nothing has been sent in the last second."""
        return not self.delay(self.BYTES)

    def record(self, size: int) -> None:
        self._recent.append((self._clock(), size))


def _live_run(run: RunView) -> dict[str, Any]:
    """A run as dashboard.js reads it."""
    from ezpz_nb.views.dashboard import alias, describe_rate, describe_step
    from ezpz_nb.views.text import describe_flag

    curves = []
    for curve in run["curves"]:
        flag = curve["flag"]
        marker = {"x": flag["x"], "text": describe_flag(flag)} if flag else None
        curves.append({**curve, "flag": marker})
    return {
        "id": dashboard_widget.run_id(run["path"]),
        "name": run["name"],
        "alias": alias(run),
        "step": describe_step(run),
        "rate": describe_rate(run),
        "curves": curves,
    }


class CellDashboard:
    """Updates one output of a cell. It is used from one thread, except for `rename` and `redraw`.

    The output is always a static picture, which is what gets saved. A browser also gets the points,
    through a widget that has no view, and draws the live chart in the picture's place.
    """

    # Seconds between updates.
    LIVE_EVERY = 0.5
    LIVE_AT_LEAST_EVERY = 5.0  # even with nothing new, since the page takes a long silence for a lost kernel
    PICTURE_EVERY = 5.0
    TEXT_EVERY = 5.0

    def __init__(
        self,
        seen: SeenRuns,
        output: Output,
        status: Callable[[], ClusterStatus],
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.style: Style | None = None
        self.finds_nan = False  # whether the cell has --find-nan, which is then not suggested
        self._seen = seen
        self._output = output
        self._status = status
        self._clock = clock
        self._sleep = sleep
        self._origin = current_origin()
        # Takes the points to the page, and says whether it could. None where there is no page.
        self.feed_page = dashboard_widget.send if output.rich and self._origin.has_browser else None
        self._drawing = threading.RLock()
        self._earlier: list[RunView] = []  # from earlier executions of the same cell
        self._id = ""
        self._runs: list[RunView] = []
        self._warnings: dict[str, str] = {}  # by the kind of trouble
        self._strip: list[StripCell] = []  # the ranks' states and memory
        self._cluster = ClusterStatus("stopped")  # as of the strip
        self._traffic = Traffic(clock)
        self._first_data_at = _NEVER
        self._live_at = _NEVER
        self._picture_at = _NEVER
        self._strip_at = _NEVER
        self._live_is_stale = False
        self._picture_is_stale = False
        self._closed = False
        self._live_size = 0  # in bytes, of the latest update of the live chart
        self._picture_size = 0  # 0 until a picture has been shown

    def continue_from(self, earlier: CellDashboard) -> None:
        """Draw in the place of the chart that the same cell had before its ranks were replaced."""
        self.TEXT_EVERY, self.finds_nan = earlier.TEXT_EVERY, earlier.finds_nan
        self.feed_page, self._origin = earlier.feed_page, earlier._origin
        self._id, self._picture_size = earlier._id, earlier._picture_size
        self._warnings = earlier._warnings
        earlier._picture_size = 0

    def feed(self, payload: dict[str, Any]) -> None:
        """Take rank 0's latest `DashboardData`. `tick` draws it."""
        if not payload["runs"] or self._closed:
            return
        if not self._runs:
            self._first_data_at = self._clock()
            self._earlier = self._runs_of_previous_execution()
            self._seen.dashboards.append(self)
        self._runs = payload["runs"]
        self._seen.note(self._runs)
        self._mark_stale()

    def warn(self, kind: str, text: str) -> None:
        """Say once that the run is unwell: under the chart, or as a line of output where there is none."""
        if kind in self._warnings:
            return
        if self._runs and self._output.rich:
            self._warnings[kind] = text
            self._mark_stale()
        else:
            self._warnings[kind] = ""
            self._output.write(f"{text}\n", "stderr")

    @property
    def last_step(self) -> int | None:
        return self._runs[-1]["step"] if self._runs else None

    def _mark_stale(self) -> None:
        self._live_is_stale = True
        self._picture_is_stale = True

    def tick(self) -> None:
        """Send whichever update is due."""
        if not self._runs or self._closed:
            return
        now = self._clock()
        if not self._output.rich:
            self._write_line_if_due(now)
            return
        age = now - self._first_data_at
        if now < self._first_data_at + 0.2:  # a short cell is drawn once, at its end
            return
        if now >= self._strip_at + 2:
            self._read_strip()
        # Early on the picture comes more often: some front ends show nothing else.
        picture_due = self._picture_at + min(self.PICTURE_EVERY, max(1, age / 3))
        live_due = self._live_at + (
            0.9 * self.LIVE_EVERY if self._live_is_stale else self.LIVE_AT_LEAST_EVERY
        )
        if self._picture_is_stale and now >= picture_due:
            if self._has_room(self._picture_size):
                self._send_picture()
        elif self.feed_page and now >= live_due and self._has_room(self._live_size):
            self._send_live(self._live_state())

    def _write_line_if_due(self, now: float) -> None:
        # Counting from 4 s before the first data makes the first line come after 1 s.
        due = max(self._picture_at, self._first_data_at - 4) + self.TEXT_EVERY
        if self._picture_is_stale and now >= due:
            from ezpz_nb.views.dashboard import as_line

            self._output.write(as_line(self._runs) + "\n")
            self._picture_at = now
            self._picture_is_stale = False

    def close(self) -> None:
        if self._runs and not self._closed:
            self._read_strip()
            self.show(self._runs)
        self._closed = True

    def show(self, runs: list[RunView]) -> None:
        """Draw the last state now."""
        if not self._runs:
            self._seen.dashboards.append(self)
        self._runs = runs
        self._closed = True
        if not self._output.rich:
            from ezpz_nb.views.dashboard import as_text

            self._output.write(as_text(runs, self._strip, self.finds_nan) + "\n")
            return
        if self.feed_page:
            self._send_live(self._live_state())
        self._send_picture()

    def rename(self, path: Path, name: str) -> None:
        runs = [run for run in [*self._runs, *self._earlier] if run["path"] == str(path)]
        for run in runs:
            run["name"] = name
        if runs:
            self.redraw()

    def redraw(self) -> None:
        with self._drawing:
            self._picture_is_stale = True
            if self._closed and self._picture_size:
                self._show_picture(self._picture())

    def _runs_of_previous_execution(self) -> list[RunView]:
        """Running a cell again clears its chart, so the new one shows those runs too. The latest is first."""
        previous = self._previous_dashboard()
        if previous is None:
            return []
        runs = []
        room = _EARLIER_BYTES
        for run in [*reversed(previous._runs), *previous._earlier][:_EARLIER_RUNS]:
            room -= sum(len(curve["points"]) for curve in run["curves"])
            if room >= 0 and run["path"]:
                runs.append(run)
        return runs

    def _previous_dashboard(self) -> CellDashboard | None:
        """The latest dashboard under the same cell that showed a live run, and not a saved one."""
        if not self._origin.cell:
            return None
        for other in reversed(self._seen.dashboards):
            if other._origin.cell == self._origin.cell and other._first_data_at > _NEVER:
                return other
        return None

    def _overlaid(self) -> list[RunView]:
        """The earlier runs, with only the metrics that the present runs have too."""
        paths = {run["path"] for run in self._runs}
        keys = {curve["key"] for run in self._runs for curve in run["curves"]}
        runs = [run.copy() for run in self._earlier if run["path"] not in paths]
        for run in runs:
            run["curves"] = [curve for curve in run["curves"] if curve["key"] in keys]
        return [run for run in runs if run["curves"]]

    def _has_room(self, size: int) -> bool:
        # Leave room for the two last updates, so that the cell's end seldom has to wait.
        closing = [min(self._live_size, 22_000), min(self._picture_size, 22_000)]
        return not self._traffic.delay(size, *closing) or self._traffic.is_quiet()

    def _read_strip(self) -> None:
        from ezpz_nb.views.dashboard import rank_strip

        earlier, self._cluster = self._cluster, self._status()
        strip = rank_strip(self._cluster.ranks)
        self._picture_is_stale |= self._cluster.snapshot != earlier.snapshot
        self._live_is_stale |= self._cluster.snapshot is not None  # its age has changed
        self._strip_at = self._clock()
        if [cell["state"] for cell in strip] != [cell["state"] for cell in self._strip]:
            self._mark_stale()
        self._strip = strip

    def _display_id(self) -> str:
        self._id = self._id or uuid.uuid4().hex
        return self._id

    def _picture(self) -> dict[str, str]:
        from ezpz_nb.views import dashboard as view

        not_live = self.feed_page is not None and dashboard_widget.is_waiting_for_page(self.redraw)
        style = self.style or view.Style()
        saved = describe_snapshot(self._cluster, by_age=False)
        warnings = [text for text in self._warnings.values() if text]
        drawn_at = None if self._closed else time.time()
        return {
            "text/html": view.as_html(
                self._display_id(),
                self._runs,
                self._strip,
                style,
                self._overlaid(),
                not_live,
                self.finds_nan,
                saved,
                warnings,
                drawn_at,
            ),
            "text/plain": view.as_text(self._runs, self._strip, self.finds_nan, saved, warnings, drawn_at),
        }

    def _live_state(self) -> str:
        """The JSON that dashboard.js draws."""
        from ezpz_nb.views import dashboard as view

        style = self.style or view.Style()
        earlier = self._overlaid()
        state = {
            "id": self._display_id(),
            "sent": time.time(),
            "runs": [_live_run(run) for run in self._runs],
            "strip": self._strip,
            "notes": view.notes(self._runs, earlier, self.finds_nan),
            "snapshot": describe_snapshot(self._cluster, by_age=not self._closed),
            "warnings": [text for text in self._warnings.values() if text],
            "logScale": style.log_scale,
            "smoothing": style.smoothing,
            "earlier": [dashboard_widget.run_id(run["path"]) for run in earlier],
            "running": not self._closed,
        }
        return json.dumps(state, separators=(",", ":"))

    def _send_picture(self) -> None:
        with self._drawing:
            self._picture_is_stale = False
            bundle = self._picture()
            size = self._wait_for_room(bundle)
            self._show_picture(bundle)
            self._picture_size = size
            self._picture_at = self._clock()
        self._traffic.record(size)

    def _show_picture(self, bundle: dict[str, str]) -> None:
        if self._picture_size:
            self._output.update(bundle, self._display_id())
        else:
            self._output.display(bundle, display_id=self._display_id())

    def _send_live(self, state: str) -> None:
        size = self._wait_for_room(state)
        if self.feed_page and not self.feed_page(self._display_id(), state, self._output.write):
            self.feed_page = None
        self._live_size = size
        self._live_at = self._clock()
        self._live_is_stale = False
        self._traffic.record(size)

    def _wait_for_room(self, content: object) -> int:
        size = len(json.dumps(content))
        if delay := self._traffic.delay(size):
            self._sleep(delay)
        return size
