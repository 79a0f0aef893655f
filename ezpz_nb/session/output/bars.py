"""Lays out the ranks' progress bars: one that several ranks draw appears once, and different ones all appear.

A `BarGroup` is one display. It holds the bars that the ranks draw for the same part of the program, and shows
one for each description and total among them.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ezpz_nb.session.output.redrawing import Bar
from ezpz_nb.session.output.target import with_label
from ezpz_nb.views.text import name_ranks_briefly

_MAX_DIFFERENT = 8  # the most bars that a group shows, and the most groups that a rank's new bar passes by
_MAX_HEADING = 300
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A description ends at a percentage, at the bar itself, or at the count of a tqdm bar that has neither.
_END_OF_DESCRIPTION = re.compile(r"[\d.]+%|[|━╸╺█]|[\d./]+[^\W\d]* \[\d")
_WORD_OR_NUMBER = re.compile(r"[^\W\d]+|\d+(?:[.:]\d+)*(?:e[-+]\d+)?")
_TOTAL = re.compile(r"\d[^\W\d]?/(\d[\d.]*\w?)")


@dataclass(frozen=True)
class _Heading:
    """What tells one line of a bar from another: the words and numbers of its description, and its total."""

    parts: tuple[str, ...]
    total: str

    @classmethod
    def of(cls, text: str) -> _Heading:
        """That of the first line."""
        line = _STYLE.sub("", text.partition("\n")[0])[:_MAX_HEADING]
        end = _END_OF_DESCRIPTION.search(line)
        description = line[: end.start()] if end else line
        total = _TOTAL.search(line, len(description))
        return cls(tuple(_WORD_OR_NUMBER.findall(description)), total[1] if total else "")

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if not part[0].isdigit())


@dataclass
class _RanksBar:
    frame: Bar
    widget: str  # the model of the live widget that shows it, if one does
    # One for each line. That of an erased line stays, since the ranks erase an inner bar at different times.
    headings: list[_Heading] = field(default_factory=list)


class BarGroup:
    def __init__(self, number: int) -> None:
        self.number = number
        self.turns: Counter[int] = Counter()  # how many bars each rank has begun here, one after another
        self._most_turns = 0
        self._bars: dict[int, _RanksBar] = {}  # each rank's latest
        self._words_by_total: dict[str, set[tuple[str, ...]]] = defaultdict(set)  # of all its bars so far
        # The places, by line and part, of numbers that have changed within a bar, such as a step or a loss.
        self._counters: set[tuple[int, int]] = set()

    @property
    def is_done(self) -> bool:
        return all(bar.frame.done for bar in self._bars.values())

    def has_room_for(self, rank: int) -> bool:
        return rank not in self._bars or self._bars[rank].frame == Bar("", done=True)

    def awaits(self, rank: int) -> bool:
        """Whether other ranks have begun a bar here that this one has not."""
        return self.turns[rank] < self._most_turns and self.has_room_for(rank)

    def has_held(self, heading: _Heading) -> bool:
        """Whether it has had such a bar, numbers aside. A bar may get its description after it is made."""
        known = self._words_by_total.get(heading.total)
        if not known:
            return False
        return not heading.words or heading.words in known or () in known

    def begin(self, rank: int, widget: str) -> None:
        self._bars[rank] = _RanksBar(Bar(""), widget)
        self.turns[rank] += 1
        self._most_turns = max(self._most_turns, self.turns[rank])

    def draw(self, rank: int, frame: Bar) -> None:
        bar = self._bars[rank]
        headings = [_Heading.of(line) for line in frame.text.split("\n")] if frame.text else []
        for line, (old, new) in enumerate(zip(bar.headings, headings)):
            if old != new and old.words == new.words:
                pairs = enumerate(zip(old.parts, new.parts))
                self._counters.update((line, place) for place, (was, now) in pairs if was != now)
        bar.frame = frame
        bar.headings[: len(headings)] = headings
        first = bar.headings[0] if bar.headings else _Heading.of("")
        self._words_by_total[first.total].add(first.words)

    def layout(self, label: Callable[[list[int]], str]) -> tuple[str, dict[str, str]]:
        """Return the text of the bars that no live widget shows, and the label of each such widget."""
        lines: list[str] = []
        widget_labels = {}
        left_out = []
        for ranks in self._ranks_by_bar():
            bars = [self._bars[rank] for rank in ranks]
            if bars[0].widget:
                widget_labels[bars[0].widget] = label(ranks)
            elif len(lines) < _MAX_DIFFERENT:
                first_running = min(bars, key=lambda bar: bar.frame.done)
                lines.append(with_label(label(ranks), first_running.frame.text))
            else:
                left_out += ranks
        if left_out:
            lines.append(f"Not shown: the bars of {name_ranks_briefly(sorted(left_out))}")
        return "\n".join(lines), widget_labels

    def _ranks_by_bar(self) -> list[list[int]]:
        is_done = self.is_done
        found: dict[Hashable, list[int]] = defaultdict(list)
        for rank, bar in sorted(self._bars.items()):
            if bar.frame.text:
                height = bar.frame.text.count("\n") + 1 if is_done else len(bar.headings)
                identity = tuple(self._without_counters(line, bar.headings[line]) for line in range(height))
                found[identity].append(rank)
        return list(found.values())

    def _without_counters(self, line: int, heading: _Heading) -> tuple[str, ...]:
        parts = [
            part
            for place, part in enumerate(heading.parts)
            if not (part[0].isdigit() and (line, place) in self._counters)
        ]
        return (*parts, heading.total)


class Bars:
    """Chooses the group of each bar of one cell."""

    def __init__(self) -> None:
        self._groups: list[BarGroup] = []
        self._latest: dict[int, BarGroup] = {}  # of each rank
        self._at_end: set[int] = set()  # the ranks that have given no other output since their latest bar

    def note_other_output(self, rank: int) -> None:
        self._at_end.discard(rank)

    def begin(self, rank: int, text: str, widget: str = "") -> BarGroup:
        group = self._shared_group(rank, _Heading.of(text)) or self._own_group(rank)
        group.begin(rank, widget)
        self._latest[rank] = group
        self._at_end.add(rank)
        return group

    def belongs_elsewhere(self, rank: int, text: str, group: BarGroup) -> bool:
        """Whether `text` is a new bar that other ranks draw in another group.

        A stream does not tell where a bar that tqdm erases ends, and the next one begins.
        """
        heading = _Heading.of(text)
        return bool(text) and not group.has_held(heading) and self._shared_group(rank, heading) is not None

    def _shared_group(self, rank: int, heading: _Heading) -> BarGroup | None:
        """The group in which other ranks have begun this bar already."""
        latest = self._latest[rank].number if rank in self._latest else 0
        ahead = [group for group in self._groups[latest:] if group.awaits(rank)]
        # A rank may come to a bar after one of its own, while the others wait for it.
        before = self._groups[max(0, latest - _MAX_DIFFERENT) : latest]
        waiting = [group for group in before if group.awaits(rank) and not group.is_done]
        same = next((group for group in [*waiting, *ahead] if group.has_held(heading)), None)
        if same is None and len(ahead) >= _MAX_DIFFERENT:
            return ahead[-1]
        return same

    def _own_group(self, rank: int) -> BarGroup:
        """A new group, unless the rank has erased its latest bar and given no output since."""
        if rank in self._at_end and self._latest[rank].has_room_for(rank):
            return self._latest[rank]
        self._groups.append(BarGroup(len(self._groups)))
        return self._groups[-1]
