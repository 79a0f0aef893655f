"""Properties of the code that folds, splits and caps output, with no ranks."""

import errno
import os
import re

from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb.protocol.events import Display, Text
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.session.output.cell_view import CellView
from ezpz_nb.session.output.flood import MAX_CHARACTERS, MAX_LINES, Allowance
from ezpz_nb.session.output.lines import Bar, LineSplitter
from ezpz_nb.session.output.merging import HOLD_SECONDS, OutputMerger
from ezpz_nb.session.output.target import Output

# Each step: a rank, what it gives, and the time that then passes.
STEPS = st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"), st.sampled_from([0, 0.1, 1.5])))


class Page(Output):
    rich = True

    def __init__(self):
        self.text, self.displays = "", []

    def write(self, text, stream="stdout"):
        self.text += text

    def display(self, bundle, metadata=None, display_id=None):
        self.displays.append(bundle)

    def update(self, bundle, display_id, metadata=None):
        self.displays[-1] = bundle


@given(STEPS)
def test_every_rank_gets_back_its_own_items_in_order(steps):
    merger, now, taken = OutputMerger(range(4)), 0.0, []
    for rank, item, pause in steps:
        merger.add(rank, item, item, now)
        now += pause
        taken += merger.take(now)
    taken += merger.take(now + 2.1 * HOLD_SECONDS)
    assert merger.take(now, everything=True) == []
    for rank in range(4):
        assert [item for ranks, item in taken if rank in ranks] == [item for r, item, _ in steps if r == rank]


@given(st.lists(st.sampled_from("abc")), st.randoms(use_true_random=False))
def test_equal_sequences_fold_whole_however_they_interleave(items, random):
    turns = [rank for rank in range(3) for _ in items]
    random.shuffle(turns)
    merger, sources, taken = OutputMerger(range(3)), [iter(items) for _ in range(3)], []
    for rank in turns:
        item = next(sources[rank])
        merger.add(rank, item, item, 0)
        taken += merger.take(0)
    assert taken == [([0, 1, 2], item) for item in items]


def test_a_rank_that_prints_alone_is_soon_not_kept_waiting():
    merger = OutputMerger(range(2))
    for step in range(3):
        merger.add(0, step, step, 2 * step)
        assert merger.take(2 * step + 0.5) == []
        assert merger.take(2 * step + 1.1) == [([0], step)]
    merger.add(0, "next", "next", 10)
    assert merger.take(10.2) == [([0], "next")]


def split_at(text, cuts):
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    splitter = LineSplitter()
    parts = [part for start, end in zip(edges, edges[1:]) for part in splitter.feed(text[start:end])]
    return parts + splitter.release()


@given(st.lists(st.sampled_from(["a", "é", " ", "]", "\n", "\r\n"])), st.lists(st.integers(0)))
def test_lines_do_not_depend_on_how_the_text_was_cut(pieces, cuts):
    text = "".join(pieces)
    assert "".join(split_at(text, cuts)) == text.replace("\r\n", "\n")


@given(st.sets(st.integers(0, 11)))
def test_nested_bars_are_one_bar_wherever_their_writes_are_cut(cuts):
    def bar(count):
        return f"\r{count}/2 [00:01<00:01,  1.00it/s]"

    writes = [bar(0), "\n", bar(0), "\x1b[A", bar(1), "\n", "\r    ", "\x1b[A", bar(2), "\n", "done\n"]
    parts = split_at("".join(writes), [len("".join(writes[:cut])) for cut in cuts])
    assert [part for part in parts if not isinstance(part, Bar) or part.done] == [
        Bar(bar(2)[1:], done=True),
        "done\n",
    ]


def test_an_inner_bar_stays_below_its_own_outer_bar():
    def frame(name):
        return f"\r{name} 1/2 [00:01<00:01,  1.00it/s]"

    def inner(name):
        return f"\n{frame(name)}\x1b[A"

    splitter = LineSplitter()
    splitter.feed(frame("outer") + inner("first") + "a warning\n")
    assert splitter.feed(inner("second"))[-1].text.split()[::4] == ["outer", "second"]
    parts = splitter.feed(frame("outer") + "\n" + frame("next") + inner("third"))
    assert Bar(frame("outer")[1:], done=True) in parts and parts[-1].text.split()[::4] == ["next", "third"]


def test_a_line_printed_over_a_bar_is_not_lost():
    parts = LineSplitter().feed("\r1/2 [00:01<00:01,  1.00it/s, loss=3]WARNING: [hot]\n\r5%\r9%\n")
    assert [part for part in parts if isinstance(part, str)] == ["WARNING: [hot]\n", "9%\n"]


@given(st.lists(st.tuples(st.sampled_from(["x\n", "\n", "y" * 999]), st.integers(0, 1500)), max_size=6))
def test_an_allowance_loses_nothing_and_keeps_its_limits(chunks):
    allowance, texts = Allowance(), [piece * count for piece, count in chunks]
    pairs = [allowance.split(text) for text in texts]
    shown, hidden = "".join(pair[0] for pair in pairs), "".join(pair[1] for pair in pairs)
    assert shown + hidden == "".join(texts)
    assert len(shown) <= MAX_CHARACTERS and shown.count("\n") <= MAX_LINES


@given(STEPS)
def test_labels_say_who_printed_each_line(tmp_path_factory, steps):
    page, now = Page(), 0.0
    view = CellView(page, range(4), tmp_path_factory.getbasetemp() / "unused")
    for rank, item, pause in steps:
        view.add(rank, Text(1, "stdout", f"{item}\n"), now)
        now += pause
        view.flush(now)
    view.close(now)
    lines = [(parse_ranks(label, 4), item) for label, item in re.findall(r"(\S+) (.)\n", page.text)]
    for rank in range(4):
        assert [item for ranks, item in lines if rank in ranks] == [item for r, item, _ in steps if r == rank]


def test_a_thousand_ranks_show_no_more_than_the_cap(tmp_path):
    page = Page()
    view = CellView(page, range(1024), tmp_path / "log")
    for rank in range(1024):
        view.add(rank, Text(1, "stdout", "same\n" + "".join(f"{rank}:{i}\n" for i in range(5))), 0)
    view.close(0)
    assert page.text.startswith("[0-1023] same\n[0] 0:0\n") and page.text.count("\n") < MAX_LINES + 50
    assert len((tmp_path / "log").read_text().splitlines()) == 6 * 1024


@given(st.lists(st.integers(0, 6) | st.integers(-30, -1), max_size=6))
def test_a_pause_within_a_line_does_not_split_it_in_the_log_or_at_the_end(tmp_path_factory, pauses):
    lines = [f"line {i}" for i in range(MAX_LINES + 50)]
    text = "\n".join(lines)
    cuts = sorted({0, len(text), *(pause % len(text) for pause in pauses)})
    page, log = Page(), tmp_path_factory.mktemp("flood") / "log"
    view = CellView(page, [0], log)
    for second, (start, end) in enumerate(zip(cuts, cuts[1:])):
        view.add(0, Text(1, "stdout", text[start:end]), second)
        view.flush(second + 0.9)
    view.close(len(cuts))
    labelled = [f"[0] {line}" for line in lines]
    assert log.read_text().splitlines() == labelled
    assert f"All {len(lines):,} lines" in page.displays[-1]["text/plain"]
    assert page.text.splitlines()[-10:] == labelled[-10:]


def test_a_flood_of_displays_is_capped_and_a_log_that_cannot_be_written_is_admitted(tmp_path):
    page = Page()
    view = CellView(page, [0], tmp_path / "missing" / "log")
    for count in range(2000):
        view.add(0, Display(1, {"text/plain": str(count)}, {}), 0)
    view.close(0)
    assert len(page.displays) == 501
    assert os.strerror(errno.ENOENT) in page.displays[-1]["text/plain"]
    assert page.text.endswith("[0] 1999\n")


def erase(height):
    return "\r\x1b[2K" + "\x1b[1A\x1b[2K" * (height - 1)


def lines_and_last_look(writes):
    splitter = LineSplitter()
    parts = [part for text in writes for part in splitter.feed(text)] + splitter.release()
    looks = [part for part in parts if isinstance(part, Bar)]
    return "".join(part for part in parts if isinstance(part, str)), looks[-1] if looks else None


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.booleans())), st.booleans())
def test_a_redrawn_block_leaves_only_what_was_printed_above_it(frames, transient):
    writes, printed, block = ["\x1b[?25lfirst"], "", ["first"]
    for number, (prints, height, same_write) in enumerate([*frames, (0, 2, False)]):
        lines, before, block = f"line {number}\n" * prints, len(block), [f"frame {number}"] * height
        writes.append((writes.pop() if same_write else "") + erase(before) + lines + "\n".join(block))
        printed += lines
    writes.append("\n\x1b[?25h" + ("\r" + "\x1b[1A\x1b[2K" * 2 if transient else "") + "after\n")
    last = Bar("" if transient else "\n".join(block), done=True)
    assert lines_and_last_look(writes) == (printed + "after\n", last)


def test_text_that_only_resembles_a_redrawn_block_is_kept():
    many = "line\n" * 300
    assert lines_and_last_look(["\x1b[?25l", many, "\x1b[?25h"]) == (many, Bar("", done=True))
    assert lines_and_last_look([erase(1) + "1", erase(1) + "2\n", "later\n"])[0] == "2\nlater\n"
    assert "logged" in lines_and_last_look(["\x1b[?25la\nb", "logged\n", erase(2) + "a\nb"])[0]
