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

if TYPE_CHECKING:
    from ezpz_nb.views.dashboard import StripCell, Style

_LOST = "Rank 0 ended while its last rows were waiting for room on the disk."
_EARLIER_RUNS = 3  # of a cell that is run again
_EARLIER_BYTES = 28_000  # one full snapshot's points


class SeenRuns:
    """The runs that this kernel has drawn. It outlives the ranks: the runs are files."""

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
            self.files.pop(key := run["id"], None)
            self.files[key] = RunFile(id=key, name=run["name"], path=run["path"], problem=run["problem"])
        while len(self.files) > 256:
            del self.files[next(iter(self.files))]

    def update(self, files: list[RunFile]) -> None:
        """Take news of runs that have been seen, and leave their order alone."""
        self.files.update({file["id"]: file for file in files if file["id"] in self.files})

    def lose_unwritten(self) -> list[RunFile]:
        """The ranks are going, and with them the rows in their memory. Return the runs that this concerns."""
        lost = [file for file in self.incomplete if file["problem"] != _LOST]
        for file in lost:
            file["problem"] = _LOST
        return lost


def describe_problem(file: RunFile) -> str:
    return f"The run {file['name']} is not whole. {file['problem']}\n"


class Traffic:
    """Holds what reaches the browser to 4 messages and 100 kB in any second."""

    MESSAGES, BYTES = 4, 100_000
    ENVELOPE = 700  # bytes of headers round each message

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sent: deque[tuple[float, int]] = deque(maxlen=self.MESSAGES)

    def delay(self, *sizes: int) -> float:
        """Seconds until messages of these sizes may all go."""
        count, total = len(sizes), sum(sizes) + self.ENVELOPE * len(sizes)
        for when, size in reversed(self._sent):
            count, total = count + 1, total + size + self.ENVELOPE
            if count > self.MESSAGES or total > self.BYTES:
                return max(0.0, when + 1.05 - self._clock())
        return 0.0

    def is_quiet(self) -> bool:
        return not self.delay(self.BYTES)

    def record(self, size: int) -> None:
        self._sent.append((self._clock(), size))


class CellDashboard:
    """Keeps one output up to date, and is used from one thread, except for `rename` and `redraw`.

    The output is always a static picture, which is what gets saved. A browser also gets the points,
    through a widget that has no view, and draws the live chart in the picture's place.
    """

    LIVE_EVERY, PICTURE_EVERY, TEXT_EVERY = 0.5, 5.0, 5.0

    def __init__(
        self,
        seen: SeenRuns,
        output: Output,
        status: Callable[[], ClusterStatus],
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.style: Style | None = None
        self.finds_nan = False  # then it does not advise --find-nan
        self._seen, self._output, self._status = seen, output, status
        self._clock, self._sleep = clock, sleep
        self._origin = current_origin()
        # Takes the points to the page, and says whether it could. None where there is no page.
        self.feed_page = dashboard_widget.send if output.rich and self._origin.has_browser else None
        self._drawing = threading.RLock()
        self._earlier: list[RunView] = []
        self._identity = ""
        self._runs: list[RunView] = []
        self._strip: list[StripCell] = []
        self._traffic = Traffic(clock)
        self._first_fed = self._live_at = self._picture_at = self._strip_at = float("-inf")
        self._live_is_stale = self._picture_is_stale = self._closed = False
        self._sizes = (0, 0)  # of the latest live update and picture

    def feed(self, payload: dict[str, Any]) -> None:
        if payload["runs"] and not self._closed:
            if not self._runs:
                self._first_fed, self._earlier = self._clock(), self._runs_of_last_time()
                self._seen.dashboards.append(self)
            self._runs = payload["runs"]
            self._seen.note(self._runs)
            self._live_is_stale = self._picture_is_stale = True

    def tick(self) -> None:
        if not self._runs or self._closed:
            return
        now = self._clock()
        if not self._output.rich:
            if self._picture_is_stale and now >= max(self._picture_at, self._first_fed - 4) + self.TEXT_EVERY:
                from ezpz_nb.views.dashboard import as_line

                self._output.write(as_line(self._runs) + "\n")
                self._picture_at, self._picture_is_stale = now, False
            return
        if now < self._first_fed + 0.2:  # a short cell is drawn once, at its end
            return
        if now >= self._strip_at + 2:
            self._read_strip()
        # Early on the picture comes more often: some front ends show nothing else.
        picture_due = self._picture_at + min(self.PICTURE_EVERY, max(1, (now - self._first_fed) / 3))
        live_due = self._live_at + 0.9 * self.LIVE_EVERY
        if self._picture_is_stale and now >= picture_due:
            if self._has_room(self._sizes[1]):
                self._send_picture()
        elif self.feed_page and self._live_is_stale and now >= live_due and self._has_room(self._sizes[0]):
            self._send_live(self._live())

    def close(self) -> None:
        if self._runs and not self._closed:
            self._read_strip()
            self.show(self._runs)
        self._closed = True

    def show(self, runs: list[RunView]) -> None:
        """Draw the last state now."""
        if not self._runs:
            self._seen.dashboards.append(self)
        self._runs, self._closed = runs, True
        if not self._output.rich:
            from ezpz_nb.views.dashboard import as_text

            self._output.write(as_text(runs, self._strip, self.finds_nan) + "\n")
            return
        if self.feed_page:
            self._send_live(self._live())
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
            if self._closed and self._sizes[1]:
                self._show_picture(self._picture())

    def _runs_of_last_time(self) -> list[RunView]:
        """Running a cell again clears its chart, so the new one shows those runs too. The latest is first."""
        for other in reversed(self._seen.dashboards if self._origin.cell else ()):
            if other._origin.cell == self._origin.cell and other._first_fed > float("-inf"):
                runs, room = [], _EARLIER_BYTES
                for run in [*reversed(other._runs), *other._earlier][:_EARLIER_RUNS]:
                    room -= sum(len(curve["points"]) for curve in run["curves"])
                    if room >= 0 and run["path"]:
                        runs.append(run)
                return runs
        return []

    def _overlaid(self) -> list[RunView]:
        """The earlier runs, with the metrics that they share with this time's."""
        paths = {run["path"] for run in self._runs}
        keys = {curve["key"] for run in self._runs for curve in run["curves"]}
        runs = [run.copy() for run in self._earlier if run["path"] not in paths]
        for run in runs:
            run["curves"] = [curve for curve in run["curves"] if curve["key"] in keys]
        return [run for run in runs if run["curves"]]

    def _has_room(self, size: int) -> bool:
        closing = [min(each, 22_000) for each in self._sizes]  # so that the cell's end seldom has to wait
        return not self._traffic.delay(size, *closing) or self._traffic.is_quiet()

    def _read_strip(self) -> None:
        from ezpz_nb.views.dashboard import rank_strip

        strip, self._strip_at = rank_strip(self._status().ranks), self._clock()
        if [cell["state"] for cell in strip] != [cell["state"] for cell in self._strip]:
            self._live_is_stale = self._picture_is_stale = True
        self._strip = strip

    def _name(self) -> str:
        self._identity = self._identity or uuid.uuid4().hex
        return self._identity

    def _picture(self) -> dict[str, str]:
        from ezpz_nb.views import dashboard as view

        unheard = self.feed_page is not None and dashboard_widget.is_unheard(self.redraw)
        style = self.style or view.Style()
        return {
            "text/html": view.as_html(
                self._name(), self._runs, self._strip, style, self._overlaid(), unheard, self.finds_nan
            ),
            "text/plain": view.as_text(self._runs, self._strip, self.finds_nan),
        }

    def _live(self) -> str:
        from ezpz_nb.views import dashboard as view
        from ezpz_nb.views.text import describe_flag

        style = self.style or view.Style()
        runs = [
            {
                "id": dashboard_widget.run_id(run["path"]),
                "name": run["name"],
                "alias": view.alias(run),
                "progress": view.progress(run),
                "curves": [
                    {
                        **curve,
                        "flag": curve["flag"]
                        and {"x": curve["flag"]["x"], "text": describe_flag(curve["flag"])},
                    }
                    for curve in run["curves"]
                ],
            }
            for run in self._runs
        ]
        state = {"id": self._name(), "sent": time.time(), "runs": runs, "strip": self._strip}
        earlier, origin = self._overlaid(), self._origin
        state.update(
            notes=view.notes(self._runs, earlier, self.finds_nan),
            logScale=style.log_scale,
            smoothing=style.smoothing,
        )
        state.update(
            earlier=[dashboard_widget.run_id(run["path"]) for run in earlier], running=not self._closed
        )
        state.update(cell=origin.cell, number=origin.number, page=origin.page)
        return json.dumps(state, separators=(",", ":"))

    def _send_picture(self) -> None:
        with self._drawing:
            self._picture_is_stale, bundle = False, self._picture()
            size = self._wait_for_room(bundle)
            self._show_picture(bundle)
            self._sizes, self._picture_at = (self._sizes[0], size), self._clock()
        self._traffic.record(size)

    def _show_picture(self, bundle: dict[str, str]) -> None:
        if self.feed_page:
            dashboard_widget.keep_picture(self._name(), bundle)
        if self._sizes[1]:
            self._output.update(bundle, self._name())
        else:
            self._output.display(bundle, display_id=self._name())

    def _send_live(self, state: str) -> None:
        size = self._wait_for_room(state)
        if self.feed_page and not self.feed_page(self._name(), state, self._output.write):
            self.feed_page = None
        self._sizes = (size, self._sizes[1])
        self._live_at, self._live_is_stale = self._clock(), False
        self._traffic.record(size)

    def _wait_for_room(self, content: object) -> int:
        size = len(json.dumps(content))
        if delay := self._traffic.delay(size):
            self._sleep(delay)
        return size
