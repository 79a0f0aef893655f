"""Shows the output events of one cell: folded, labelled by rank, and capped."""

from __future__ import annotations

import hashlib
import itertools
import json
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Union

from ezpz_nb.protocol.events import Clear, Display, Text, WidgetDisplay
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.session.output.flood import Allowance, FloodLog
from ezpz_nb.session.output.lines import Bar, LineSplitter
from ezpz_nb.session.output.merging import OutputMerger
from ezpz_nb.session.output.target import Notice, Output, with_label
from ezpz_nb.session.output.widgets import View, Widgets

_MAX_DISPLAYS = 500
_PARTIAL_LINE_SECONDS = 0.3
_UPDATE_SECONDS = 0.2
_MAX_TAIL_LINES = 40


@dataclass(frozen=True)
class _Line:
    stream: str
    text: str


@dataclass(eq=False)
class _Picture:
    """A display or a progress bar. It may change while it waits its turn, and after it is shown."""

    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    bar: int | None = None  # the rank's first, second, ...
    label: str | None = None  # set once it is shown

    def __str__(self) -> str:
        text = _with_label(self).get("text/plain", "")
        return f"{text}\n" if text or not self.bar else ""


@dataclass(frozen=True)
class _Widget:
    model: str
    place: tuple[str, int]  # the rank's first, second, ... of its class


class _Overflow:
    """Marks the place from which a rank's text is only in the log."""


_Item = Union[_Line, _Picture, _Widget, Clear, _Overflow]


class CellView:
    def __init__(
        self,
        output: Output,
        ranks: Sequence[int],
        log_path: Path,
        labelled: bool = True,
        widgets: Widgets | None = None,
    ) -> None:
        self._output = output
        self._labelled = labelled
        self._merger: OutputMerger[_Item] = OutputMerger(ranks)
        self._log = FloodLog(log_path)
        self._flood_notice = Notice(output)
        self._splitters: dict[tuple[int, str], LineSplitter] = defaultdict(LineSplitter)
        self._partial_since: dict[tuple[int, str], float] = {}
        self._allowances: dict[int, Allowance] = defaultdict(Allowance)
        self._page = Allowance()
        self._pictures: dict[str, _Picture] = {}
        self._changed: dict[_Picture, None] = {}
        self._open_bars: dict[tuple[int, str], _Picture] = {}
        # With nothing below it. If it is erased, the rank's next bar takes its place.
        self._last_bars: dict[int, _Picture] = {}
        self._bars_begun: Counter[int] = Counter()
        self._bars_shown: set[int] = set()
        self._widgets = widgets or Widgets(lambda _: None)
        self._widgets_begun: Counter[tuple[int, str]] = Counter()
        self._widgets_shown: dict[tuple[str, int], tuple[View, str]] = {}
        self._views: list[View] = []
        self._displays: list[_Picture] = []
        self._next_update = 0.0
        self._open_line: tuple[str, str] | None = None
        self._batch: list[_Line] = []
        self._transcript: list[str | _Picture | View] = []

    @property
    def text(self) -> str:
        return "".join(map(str, self._transcript))

    def holds_from_before(self, moment: float) -> bool:
        return self._merger.oldest_arrival() < moment

    def add(self, rank: int, event: Text | Display | WidgetDisplay | Clear, now: float) -> None:
        if isinstance(event, Text):
            self._add_text(rank, event, now)
            return
        self._release_partials(rank, now)
        self._last_bars.pop(rank, None)
        if isinstance(event, Clear):
            self._allowances.pop(rank, None)
            self._merger.add(rank, "clear", event, now)
        elif isinstance(event, WidgetDisplay):
            self._widgets_begun[rank, event.kind] += 1
            widget = _Widget(event.model, (event.kind, self._widgets_begun[rank, event.kind]))
            self._merger.add(rank, ("widget", widget.place), widget, now)
        elif event.update and event.display_id:
            # A display from an earlier cell is on the page already.
            picture = self._pictures.setdefault(
                event.display_id, _Picture({}, {}, event.display_id, label="")
            )
            self._change(picture, event.data, event.metadata)
        else:
            picture = _Picture(event.data, event.metadata, event.display_id)
            if event.display_id:
                self._pictures[event.display_id] = picture
            # Beside a rich form, the plain text is often a repr with an address in it.
            content = {
                mime: value for mime, value in event.data.items() if mime != "text/plain"
            } or event.data
            self._merger.add(rank, hashlib.sha256(json.dumps(content).encode()).digest(), picture, now)

    def finish(self, rank: int, now: float) -> None:
        self._release_partials(rank, now)
        self._merger.finish(rank)

    def flush(self, now: float, everything: bool = False) -> None:
        for (rank, stream), since in list(self._partial_since.items()):
            if everything or now - since > _PARTIAL_LINE_SECONDS:
                self._release_partial(rank, stream, now)
        taken = self._merger.take(now, everything)
        last_clear = max(
            (index for index, (_, item) in enumerate(taken) if isinstance(item, Clear)), default=0
        )
        for ranks, item in taken[last_clear:]:
            self._show(ranks, item)
        if everything:
            self._end_line()
        self._send_lines()
        if everything or now >= self._next_update:
            self._next_update = now + _UPDATE_SECONDS
            self._send_updates(everything)

    def close(self, now: float) -> None:
        self.flush(now, everything=True)
        self._widgets.save_texts()
        for view in () if self._output.rich else self._views:  # a terminal gets the last state only
            self._output.display({"text/plain": view.text})
        if self._log.tails:
            self._tell_of_flood("It ends:")
            self._show_tails()
        self._log.close()

    def _add_text(self, rank: int, event: Text, now: float) -> None:
        self._release_partial(rank, "stderr" if event.stream == "stdout" else "stdout", now)
        splitter = self._splitters[rank, event.stream]
        parts = splitter.feed(event.text)
        self._add_parts(rank, event.stream, parts, now)
        if parts or not splitter.has_partial:
            self._partial_since.pop((rank, event.stream), None)
        if splitter.has_partial:
            self._partial_since.setdefault((rank, event.stream), now)

    def _add_parts(self, rank: int, stream: str, parts: list[str | Bar], now: float) -> None:
        for part in parts:
            if isinstance(part, Bar):
                self._add_bar(rank, stream, part, now)
            else:
                self._add_lines(rank, stream, part, now)

    def _add_lines(self, rank: int, stream: str, text: str, now: float) -> None:
        self._log.record(rank, text)
        self._last_bars.pop(rank, None)
        allowance = self._allowances[rank]
        was_spent = allowance.spent
        shown, hidden = ("", text) if self._page.spent else allowance.split(text)
        *lines, rest = shown.split("\n")
        for line in [*(line + "\n" for line in lines), *filter(None, [rest])]:
            self._merger.add(rank, (stream, line), _Line(stream, line), now)
        if hidden:
            self._log.spill()
            self._log.hide(rank, stream, hidden)
            if allowance.spent and not was_spent:
                self._merger.add(rank, "overflow", _Overflow(), now)

    def _add_bar(self, rank: int, stream: str, bar: Bar, now: float) -> None:
        picture = self._open_bars.get((rank, stream))
        if picture is None and (last := self._last_bars.get(rank)) and not last.data:
            picture = self._open_bars[rank, stream] = last
        if picture is None:
            self._bars_begun[rank] += 1
            picture = _Picture({}, display_id=uuid.uuid4().hex, bar=self._bars_begun[rank])
            self._open_bars[rank, stream] = self._last_bars[rank] = picture
            self._merger.add(rank, ("bar", picture.bar), picture, now)
        self._change(picture, {} if bar.done and not bar.text else {"text/plain": bar.text}, {})
        if bar.done:
            del self._open_bars[rank, stream]

    def _change(self, picture: _Picture, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        picture.data, picture.metadata = data, metadata
        if picture.label is not None:
            self._changed[picture] = None

    def _release_partials(self, rank: int, now: float) -> None:
        for stream in ("stdout", "stderr"):
            self._release_partial(rank, stream, now)

    def _release_partial(self, rank: int, stream: str, now: float) -> None:
        if self._partial_since.pop((rank, stream), None) is not None:
            self._add_parts(rank, stream, self._splitters[rank, stream].release(), now)

    def _label(self, ranks: list[int]) -> str:
        return f"[{format_ranks(ranks)}] " if self._labelled else ""

    def _show(self, ranks: list[int], item: _Item) -> None:
        if isinstance(item, _Line):
            shown, hidden = self._page.split(item.text)
            if shown:
                self._write(self._label(ranks), item.stream, shown)
            if hidden:
                self._overflow(ranks, item.stream, hidden)
        elif isinstance(item, _Picture):
            self._show_picture(ranks, item)
        elif isinstance(item, _Widget):
            self._show_widget(ranks, item)
        elif isinstance(item, Clear):
            while self._views:
                self._widgets.forget(self._views.pop())
            self._batch, self._transcript, self._open_line = [], [], None
            self._page, self._displays = Allowance(), []
            self._output.clear(item.wait)
        elif not self._flood_notice.text:
            self._tell_of_flood()

    def _overflow(self, ranks: list[int], stream: str, text: str) -> None:
        self._log.spill()
        for rank in ranks:
            if not self._allowances[rank].spent:  # or the log has a later end already
                self._log.hide(rank, stream, text)
        if not self._flood_notice.text:
            self._tell_of_flood()

    def _show_widget(self, ranks: list[int], widget: _Widget) -> None:
        view, model = self._widgets_shown.get(widget.place, (None, ""))
        if not self._widgets.is_open(widget.model) or (view and ranks[0]):  # a late rank's copy
            return
        self._end_line()
        self._send_lines()
        self._views = [each for each in self._views if each.text]
        # Rank 0's widget replaces an earlier rank's text, and an inner bar takes the place of the last one.
        if view not in self._views or (view and view.model != model):
            last = self._transcript[-1] if self._transcript else None
            view = last if isinstance(last, View) and not last.text else None
        if view is None:
            if len(self._views) >= _MAX_DISPLAYS:
                self._hide_display(ranks, f"<{widget.place[0]}>\n")
                return
            self._transcript.append(view := View(self._output))
        self._views += [] if view in self._views else [view]
        self._widgets_shown[widget.place] = (view, widget.model)
        self._widgets.show(view, widget.model, self._label(ranks))

    def _hide_display(self, ranks: list[int], text: str) -> None:
        for rank in ranks:
            self._log.record(rank, text)
        self._overflow(ranks, "stdout", text)

    def _show_picture(self, ranks: list[int], picture: _Picture) -> None:
        if picture.bar in self._bars_shown:  # a late rank's copy
            return
        if len(self._displays) >= _MAX_DISPLAYS:
            self._displays = [each for each in self._displays if each.data or not each.bar]
        if len(self._displays) >= _MAX_DISPLAYS:
            self._hide_display(ranks, f"{picture.data.get('text/plain', '<a display>')}\n")
            return
        self._displays.append(picture)
        picture.label = self._label(ranks)
        if picture.bar:
            self._bars_shown.add(picture.bar)
            if not self._output.rich:  # a terminal gets the bar's last state only
                self._changed[picture] = None
                return
        self._end_line()
        if self._output.rich and picture.label and picture.data.keys() - {"text/plain"}:
            self._write("", "stdout", picture.label.rstrip() + "\n")
            picture.label = ""
        self._send_lines()
        self._transcript.append(picture)
        self._output.display(_with_label(picture), picture.metadata, picture.display_id)

    def _send_updates(self, everything: bool) -> None:
        for picture in list(self._changed):
            if self._output.rich or everything or (picture.bar and picture not in self._open_bars.values()):
                del self._changed[picture]
                self._output.update(_with_label(picture), picture.display_id or "", picture.metadata)
        if self._flood_notice.text and self._output.rich and not everything:
            self._tell_of_flood(f"The latest line:\n{self._log.latest}")

    def _tell_of_flood(self, more: str = "") -> None:
        self._end_line()
        self._send_lines()
        log = self._log
        place = f"could not be kept ({log.problem})" if log.problem else f"are in {log.path}"
        self._flood_notice.show(
            f"Too much output to show. All {log.line_count:,} lines {place}\n{more}".rstrip()
        )

    def _show_tails(self) -> None:
        merger: OutputMerger[_Line] = OutputMerger(())
        for rank, tail in self._log.tails.items():
            for stream, line in tail:
                merger.add(rank, (stream, line), _Line(stream, line + "\n"), 0)
        for ranks, item in merger.take(0)[-_MAX_TAIL_LINES:]:
            self._write(self._label(ranks), item.stream, item.text)
        self._send_lines()

    def _write(self, label: str, stream: str, text: str) -> None:
        if self._open_line != (label, stream):
            self._end_line()
            text = label + text
        self._open_line = None if text.endswith("\n") else (label, stream)
        self._batch.append(_Line(stream, text))

    def _end_line(self) -> None:
        if self._open_line:
            self._batch.append(_Line(self._open_line[1], "\n"))
            self._open_line = None

    def _send_lines(self) -> None:
        batch, self._batch = self._batch, []
        for stream, lines in itertools.groupby(batch, lambda line: line.stream):
            text = "".join(line.text for line in lines)
            self._transcript.append(text)
            self._output.write(text, stream)


def _with_label(picture: _Picture) -> dict[str, Any]:
    text, label = picture.data.get("text/plain"), picture.label
    if not text or not label:
        return picture.data
    return {**picture.data, "text/plain": with_label(label, str(text))}
