"""Shows the output events of one cell: merged across the ranks, labelled by rank, and capped."""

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
from ezpz_nb.session.output.bars import BarGroup, Bars
from ezpz_nb.session.output.flood import Allowance, FloodLog
from ezpz_nb.session.output.lines import Bar, LineSplitter
from ezpz_nb.session.output.merging import OutputMerger
from ezpz_nb.session.output.target import Notice, Output, with_label
from ezpz_nb.session.output.widgets import Widgets, WidgetView

_MAX_DISPLAYS = 500
_PARTIAL_LINE_SECONDS = 0.3
_UPDATE_SECONDS = 0.2
_MAX_TAIL_LINES = 40
_WIDGET_BAR = "TqdmHBox"  # the class of tqdm.notebook's widget


@dataclass(frozen=True)
class _OutputLine:
    stream: str
    text: str


@dataclass(eq=False)
class _DisplayItem:
    """A display or a group of progress bars. It may change while it waits its turn, and once it is shown."""

    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    bars: BarGroup | None = None
    label: str | None = None  # set once it is shown

    def __str__(self) -> str:
        text = _with_label(self).get("text/plain", "")
        if self.bars and not text:  # an erased bar leaves no empty line
            return ""
        return f"{text}\n"


@dataclass(frozen=True)
class _Widget:
    model: str
    place: tuple[str, int]  # its class, and its number among the rank's widgets of that class


@dataclass(frozen=True)
class _BarPlace:
    """Marks the place at which a rank has begun a bar."""

    display: _DisplayItem
    widget: _Widget | None  # that shows rank 0's bar


class _Overflow:
    """Marks the place from which a rank's text is only in the log."""


_Item = Union[_OutputLine, _DisplayItem, _Widget, _BarPlace, Clear, _Overflow]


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
        self._allowances: dict[int, Allowance] = defaultdict(lambda: Allowance(output.has_limit))
        self._cell_allowance = Allowance(output.has_limit)
        self._by_display_id: dict[str, _DisplayItem] = {}
        self._changed: dict[_DisplayItem, None] = {}  # an ordered set of those with an update to send
        self._bars = Bars()
        self._bar_displays: dict[BarGroup, _DisplayItem] = {}
        self._open_bars: dict[tuple[int, str], BarGroup] = {}  # by rank and stream
        self._placed_bars: set[_DisplayItem] = set()  # those whose turn has come
        self._widgets = widgets or Widgets(lambda _: None)
        self._widgets_begun: Counter[tuple[int, str]] = Counter()
        self._widgets_shown: dict[tuple[str, int], tuple[WidgetView, str]] = {}
        self._views: list[WidgetView] = []
        self._displays: list[_DisplayItem] = []
        self._next_update = 0.0
        self._open_line: tuple[str, str] | None = None  # the label and stream of a line with no newline yet
        self._batch: list[_OutputLine] = []
        self._transcript: list[str | _DisplayItem | WidgetView] = []

    @property
    def text(self) -> str:
        return "".join(map(str, self._transcript))

    def holds_from_before(self, moment: float) -> bool:
        """Whether output that arrived before `moment` has yet to be shown."""
        return self._merger.oldest_arrival() < moment

    def add(self, rank: int, event: Text | Display | WidgetDisplay | Clear, now: float) -> None:
        if isinstance(event, Text):
            self._add_text(rank, event, now)
            return
        self._release_partials(rank, now)
        if isinstance(event, WidgetDisplay) and event.kind == _WIDGET_BAR:
            self._add_widget_bar(rank, event.model, now)
            return
        self._bars.note_other_output(rank)
        if isinstance(event, Clear):
            self._allowances.pop(rank, None)
            self._merger.add(rank, "clear", event, now)
        elif isinstance(event, WidgetDisplay):
            self._widgets_begun[rank, event.kind] += 1
            widget = _Widget(event.model, (event.kind, self._widgets_begun[rank, event.kind]))
            self._merger.add(rank, ("widget", widget.place), widget, now)
        elif event.update and event.display_id:
            if event.display_id not in self._by_display_id:
                # It is from an earlier cell, so it is on the page already, and the label marks it as shown.
                self._by_display_id[event.display_id] = _DisplayItem({}, {}, event.display_id, label="")
            self._change_display(self._by_display_id[event.display_id], event.data, event.metadata)
        else:
            display = _DisplayItem(event.data, event.metadata, event.display_id)
            if event.display_id:
                self._by_display_id[event.display_id] = display
            self._merger.add(rank, _merge_key(event.data), display, now)

    def finish(self, rank: int, now: float) -> None:
        self._release_partials(rank, now)
        self._merger.finish(rank)

    def flush(self, now: float, everything: bool = False) -> None:
        for (rank, stream), since in list(self._partial_since.items()):
            if everything or now - since > _PARTIAL_LINE_SECONDS:
                self._release_partial(rank, stream, now)
        taken = self._merger.take(now, everything)
        clears = [index for index, (_, item) in enumerate(taken) if isinstance(item, Clear)]
        if clears:  # what comes before the last one would be cleared at once
            taken = taken[clears[-1] :]
        for ranks, item in taken:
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
        if not self._output.rich:  # a terminal gets only the last state of each widget
            for view in self._views:
                self._output.display({"text/plain": view.text})
        self._log.end_lines()
        if self._log.tails:
            self._show_flood_notice("It ends:")
            self._show_tails()
        self._log.close()

    def _add_text(self, rank: int, event: Text, now: float) -> None:
        other_stream = "stderr" if event.stream == "stdout" else "stdout"
        self._release_partial(rank, other_stream, now)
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
        self._log.record(rank, stream, text)
        self._bars.note_other_output(rank)
        allowance = self._allowances[rank]
        was_spent = allowance.spent
        if self._cell_allowance.spent:
            shown = ""
            hidden = text
        else:
            shown, hidden = allowance.split(text)
        *whole_lines, rest = shown.split("\n")
        lines = [line + "\n" for line in whole_lines]
        if rest:
            lines.append(rest)
        for line in lines:
            self._merger.add(rank, (stream, line), _OutputLine(stream, line), now)
        if hidden:
            self._log.spill()
            self._log.hide(rank, stream, hidden)
            if allowance.spent and not was_spent:
                self._merger.add(rank, "overflow", _Overflow(), now)

    def _add_bar(self, rank: int, stream: str, bar: Bar, now: float) -> None:
        group = self._open_bars.pop((rank, stream), None)
        if group and self._bars.belongs_elsewhere(rank, bar.text, group):
            self._draw_bar(rank, group, Bar("", done=True))
            group = None
        group = group or self._begin_bar(rank, bar.text, now)
        self._draw_bar(rank, group, bar)
        if not bar.done:
            self._open_bars[rank, stream] = group

    def _add_widget_bar(self, rank: int, model: str, now: float) -> None:
        text = self._widgets.text_of(model)
        if text is None:  # it has been closed already
            return
        is_live = rank == 0 and self._output.rich
        group = self._begin_bar(rank, text, now, model if is_live else "")

        def draw(text: str | None) -> None:
            self._draw_bar(rank, group, Bar(text or "", done=text is None))
            if self._output.rich:  # the widget may change after this cell
                self._widgets.before_saving(self._send_updates)

        draw(text)
        self._widgets.watch(model, draw)

    def _begin_bar(self, rank: int, text: str, now: float, model: str = "") -> BarGroup:
        group = self._bars.begin(rank, text, model)
        if group not in self._bar_displays:
            self._bar_displays[group] = _DisplayItem({}, display_id=uuid.uuid4().hex, bars=group)
        widget = _Widget(model, (model, 1)) if model else None
        place = _BarPlace(self._bar_displays[group], widget)
        self._merger.add(rank, (group, group.turns[rank]), place, now)
        return group

    def _draw_bar(self, rank: int, group: BarGroup, bar: Bar) -> None:
        group.draw(rank, bar)
        if (display := self._bar_displays[group]) in self._placed_bars:
            self._changed[display] = None

    def _change_display(self, display: _DisplayItem, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        display.data = data
        display.metadata = metadata
        if display.label is not None:
            self._changed[display] = None

    def _release_partials(self, rank: int, now: float) -> None:
        for stream in ("stdout", "stderr"):
            self._release_partial(rank, stream, now)

    def _release_partial(self, rank: int, stream: str, now: float) -> None:
        if self._partial_since.pop((rank, stream), None) is not None:
            self._add_parts(rank, stream, self._splitters[rank, stream].release(), now)

    def _label(self, ranks: list[int]) -> str:
        return f"[{format_ranks(ranks)}] " if self._labelled else ""

    def _show(self, ranks: list[int], item: _Item) -> None:
        if isinstance(item, _OutputLine):
            shown, hidden = self._cell_allowance.split(item.text)
            if shown:
                self._write(self._label(ranks), item.stream, shown)
            if hidden:
                self._overflow(ranks, item.stream, hidden)
        elif isinstance(item, _DisplayItem):
            self._show_display(ranks, item)
        elif isinstance(item, _Widget):
            self._show_widget(ranks, item)
        elif isinstance(item, _BarPlace):
            self._show_bars(ranks, item)
        elif isinstance(item, Clear):
            self._clear(item.wait)
        elif not self._flood_notice.text:  # the first `_Overflow`
            self._show_flood_notice()

    def _clear(self, wait: bool) -> None:
        while self._views:
            self._widgets.forget(self._views.pop())
        self._changed = {each: None for each in self._changed if not (each.bars and each.bars.is_done)}
        self._batch = []
        self._transcript = []
        self._displays = []
        self._open_line = None
        self._cell_allowance = Allowance(self._output.has_limit)
        self._output.clear(wait)

    def _overflow(self, ranks: list[int], stream: str, text: str) -> None:
        self._log.spill()
        for rank in ranks:
            if not self._allowances[rank].spent:  # otherwise the log has later lines of this rank already
                self._log.hide(rank, stream, text)
        if not self._flood_notice.text:
            self._show_flood_notice()

    def _show_widget(self, ranks: list[int], widget: _Widget) -> None:
        view, model = self._widgets_shown.get(widget.place, (None, ""))
        is_late_copy = view is not None and ranks[0] != 0  # other ranks' widget is in this place already
        if is_late_copy or self._widgets.text_of(widget.model) is None:
            return
        self._end_and_send_lines()
        self._views = [each for each in self._views if each.text]  # without those of closed widgets
        # Rank 0's widget takes over the view in which another rank's is shown as text.
        can_take_over = view is not None and view in self._views and view.model == model
        if not can_take_over:
            view = self._closed_view_at_end()
        if view is None:
            if len(self._views) >= _MAX_DISPLAYS:
                kind, _ = widget.place
                self._hide_display(ranks, f"<{kind}>\n")
                return
            view = WidgetView(self._output)
            self._transcript.append(view)
        if view not in self._views:
            self._views.append(view)
        self._widgets_shown[widget.place] = (view, widget.model)
        self._widgets.show(view, widget.model, self._label(ranks))

    def _closed_view_at_end(self) -> WidgetView | None:
        """A closed widget's view with only bars below it. Each inner progress bar reuses the last one's."""
        last = next((each for each in reversed(self._transcript) if each not in self._placed_bars), None)
        if isinstance(last, WidgetView) and not last.text:
            return last
        return None

    def _hide_display(self, ranks: list[int], text: str) -> None:
        for rank in ranks:
            self._log.record(rank, "stdout", text)
        self._overflow(ranks, "stdout", text)

    def _show_bars(self, ranks: list[int], place: _BarPlace) -> None:
        display = place.display
        is_new = display not in self._placed_bars
        self._placed_bars.add(display)
        if not self._output.rich:
            self._changed[display] = None
        elif place.widget:
            self._show_widget(ranks, place.widget)
            self._send_update(display)
        elif is_new:
            self._lay_out_bars(display)
            self._show_display(ranks, display)

    def _lay_out_bars(self, display: _DisplayItem) -> None:
        assert display.bars
        text, widget_labels = display.bars.layout(self._label)
        display.data = {"text/plain": text} if text else {}
        for model, label in widget_labels.items():
            self._widgets.set_label(model, label)

    def _show_display(self, ranks: list[int], display: _DisplayItem) -> None:
        if len(self._displays) >= _MAX_DISPLAYS:  # erased bars do not count
            self._displays = [each for each in self._displays if each.data or not each.bars]
        if len(self._displays) >= _MAX_DISPLAYS:
            self._hide_display(ranks, f"{display.data.get('text/plain', '<a display>')}\n")
            return
        self._displays.append(display)
        display.label = "" if display.bars else self._label(ranks)  # bars have their labels in their text
        self._end_line()
        has_rich_form = any(mime != "text/plain" for mime in display.data)
        if self._output.rich and display.label and has_rich_form:  # the label gets a line of its own
            self._write("", "stdout", display.label.rstrip() + "\n")
            display.label = ""
        self._send_lines()
        self._transcript.append(display)
        self._output.display(_with_label(display), display.metadata, display.display_id)

    def _send_updates(self, everything: bool = True) -> None:
        for display in list(self._changed):
            # A terminal gets only the last state of a display.
            if self._output.rich or everything or (display.bars and display.bars.is_done):
                del self._changed[display]
                self._send_update(display)
        if self._flood_notice.text and self._output.rich and not everything:
            self._show_flood_notice(f"The latest line:\n{self._log.latest}")

    def _send_update(self, display: _DisplayItem) -> None:
        if display.bars:
            earlier = display.data
            self._lay_out_bars(display)
            if display.data == earlier:
                return
            if display.label is None and self._output.rich:  # a widget has stood for it, or there was no room
                if len(self._displays) < _MAX_DISPLAYS:
                    self._show_display([], display)
                return
        self._output.update(_with_label(display), display.display_id or "", display.metadata)

    def _show_flood_notice(self, more: str = "") -> None:
        self._end_and_send_lines()
        log = self._log
        place = f"could not be saved ({log.problem})" if log.problem else f"are in {log.path}"
        self._flood_notice.show(
            f"Too much output to show. All {log.line_count:,} lines {place}\n{more}".rstrip()
        )

    def _show_tails(self) -> None:
        merger: OutputMerger[_OutputLine] = OutputMerger(())
        for rank, tail in self._log.tails.items():
            for stream, line in tail:
                merger.add(rank, (stream, line), _OutputLine(stream, line + "\n"), 0)
        for ranks, item in merger.take(0)[-_MAX_TAIL_LINES:]:
            self._write(self._label(ranks), item.stream, item.text)
        self._send_lines()

    def _write(self, label: str, stream: str, text: str) -> None:
        if self._open_line != (label, stream):
            self._end_line()
            text = label + text
        self._open_line = None if text.endswith("\n") else (label, stream)
        self._batch.append(_OutputLine(stream, text))

    def _end_line(self) -> None:
        if self._open_line:
            self._batch.append(_OutputLine(self._open_line[1], "\n"))
            self._open_line = None

    def _end_and_send_lines(self) -> None:
        self._end_line()
        self._send_lines()

    def _send_lines(self) -> None:
        batch = self._batch
        self._batch = []
        for stream, lines in itertools.groupby(batch, lambda line: line.stream):
            text = "".join(line.text for line in lines)
            self._transcript.append(text)
            self._output.write(text, stream)


def _merge_key(data: dict[str, Any]) -> bytes:
    """Displays with the same key are shown once for all their ranks."""
    # Beside a rich form, the plain text is often a repr with an address in it, which differs by rank.
    rich_forms = {mime: value for mime, value in data.items() if mime != "text/plain"}
    return hashlib.sha256(json.dumps(rich_forms or data).encode()).digest()


def _with_label(display: _DisplayItem) -> dict[str, Any]:
    text = display.data.get("text/plain")
    label = display.label
    if not text or not label:
        return display.data
    return {**display.data, "text/plain": with_label(label, str(text))}
