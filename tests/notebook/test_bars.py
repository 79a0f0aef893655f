"""Progress bars that differ between ranks, and those of a loop that was cut off."""

import re

import pytest

from ezpz_nb.protocol.events import WIDGET_VIEW, Text
from ezpz_nb.session.output.cell_view import CellView
from ezpz_nb.session.output.target import Output
from tests.notebook.helpers import fails_on_ranks, on_ranks, stop

ERASE = "\r   \r"


class Page(Output):
    rich = True

    def __init__(self):
        self.outputs = {}

    def write(self, text, stream="stdout"):
        self.outputs[object()] = text.rstrip("\n")

    def display(self, bundle, metadata=None, display_id=None):
        self.outputs[display_id] = bundle.get("text/plain", "")

    @property
    def lines(self):
        return [line.partition(":  ")[0] for text in self.outputs.values() for line in text.splitlines()]

    def update(self, bundle, display_id, metadata=None):
        assert display_id in self.outputs
        self.display(bundle, metadata, display_id)


def frame(description, total=10):
    return f"\r{description}:  10%|█   | 1/{total} [00:01<00:09,  1.00it/s]"


def whole(description, total=10):
    return frame(description, total) + "\n"


@pytest.fixture
def shown(tmp_path):
    """Give each rank's text in turn, with a pause after each. Return the lines, of bars only their beginnings."""

    def shown(writes, size=2, pause=0.0):
        page = Page()
        view = CellView(page, range(size), tmp_path / "log")
        for number, (rank, text) in enumerate(writes):
            view.add(rank, Text(1, "stderr", text), number * pause)
            if pause:
                view.flush(number * pause)
        view.close(len(writes) * pause)
        return page.lines

    return shown


@pytest.mark.parametrize("pause", [0, 3])
class TestWhetherOrNotARankIsLate:
    def test_another_description_or_total_is_another_bar(self, shown, pause):
        writes = [(0, whole("a")), (1, whole("b")), (0, whole("c", 5)), (1, whole("c", 6))]
        assert sorted(shown(writes, pause=pause)) == ["[0] a", "[0] c", "[1] b", "[1] c"]

    def test_a_step_and_a_loss_in_the_description_make_no_difference(self, shown, pause):
        writes = [(step % 2, frame(f"step {step} loss {1 / step:.3f}")) for step in range(1, 5)]
        assert shown(writes, pause=pause) == ["[0-1] step 4 loss 0.250"]
        writes = [(step % 2, frame(f"rank {step % 2} step {step}")) for step in range(1, 5)]
        assert shown(writes, pause=pause) == ["[0] rank 0 step 4", "[1] rank 1 step 3"]

    def test_bars_of_one_rank_alone_do_not_part_the_shared_ones(self, shown, pause):
        writes = [(1, frame("train 1")), (0, whole("download")), (0, whole("train 1")), (1, "\n")]
        writes += [(0, whole("test")), (1, whole("train 2")), (0, whole("train 2"))]
        expected = ["[0-1] train 1", "[0-1] train 2", "[0] download", "[0] test"]
        assert sorted(shown(writes, pause=pause)) == expected

    def test_nor_does_one_that_is_erased(self, shown, pause):
        writes = [(0, frame("download")), (1, frame("train")), (0, ERASE + frame("train"))]
        assert shown(writes, pause=pause) == ["[0-1] train"]


@pytest.mark.parametrize("bar", [lambda rank: whole(f"rank {rank}"), lambda rank: whole("rows", 10 + rank)])
def test_a_thousand_ranks_show_one_shared_bar_and_a_few_different_ones(shown, bar):
    lines = shown([(rank, whole("shared") + bar(rank)) for rank in range(1024)], size=1024)
    assert lines[0] == "[0-1023] shared" and lines[1].startswith("[0] r") and len(lines) < 20
    assert re.fullmatch(r"Not shown: the bars of ranks \d+-1023", lines[-1])


@pytest.mark.parametrize(
    "loop",
    [
        "from tqdm.auto import tqdm\nfor _ in tqdm(range(3), desc=f'shard {rank}', position=rank): pass",
        "from tqdm.notebook import tqdm\nbar = tqdm(range(3)); bar.set_description(f'shard {rank}'); list(bar);",
        "from rich.progress import track\nfor _ in track(range(3), description=f'shard {rank}'): pass",
    ],
    ids=["text", "widget", "rich"],
)
def test_each_ranks_own_bar_is_shown(nb, loop):
    if "rich" in loop:
        pytest.importorskip("rich")
    cell = on_ranks(nb, loop)
    assert re.fullmatch(r"\[0\] shard 0.* 100%.*\n\[1\] shard 1.* 100%.*\n", cell.text), cell.text
    assert len(cell.data(WIDGET_VIEW)) == ("notebook" in loop)


SET_UP = "import gc, time, rich.progress\nfrom tqdm import tqdm\nis_mended = False"
STEP = "assert is_mended or i < 3"
LATER = "gc.collect(); tqdm.write('later')\nfor _ in tqdm(range(2), desc='new'): pass"
ONLY_LATER = r"\[0-1\] later\n\[0-1\] new: 100%.*\n"


def test_a_stopped_loops_bar_stays_out_of_later_cells(nb):
    pytest.importorskip("rich")
    on_ranks(nb, SET_UP)
    loop = "%%distributed\nfor i in tqdm(range(10**6), desc='old'):\n    if is_mended: break\n    time.sleep(0.01)"
    cell = nb.send(loop)
    nb.wait_for_text(cell, "[0-1] old")
    stop(nb, cell)
    assert re.fullmatch(ONLY_LATER, on_ranks(nb, f"is_mended = True; {LATER}").text)
    # Running the cell again frees the stopped loop, and so closes its bar.
    assert re.fullmatch(r"\[0-1\] old: .* 0/1000000 .*\n", nb.run(loop).text)


@pytest.mark.parametrize(
    "loop",
    [
        f"for i in tqdm(range(6), desc='old'): {STEP}",
        f"bar = tqdm(total=6, desc='old')\nfor i in range(6): {STEP}; bar.update()\nbar.close()",
        f"with tqdm(range(6), desc='old', mininterval=0) as bar:\n    for i in bar: {STEP}",
        f"for i in rich.progress.track(range(6), description='old'): {STEP}",
        "with rich.progress.Progress() as bars:\n    task = bars.add_task('old', total=6)\n"
        f"    for i in range(6): {STEP}; bars.advance(task)",
    ],
    ids=["for", "update", "with", "track", "Progress"],
)
def test_a_failed_loops_bar_comes_back_only_when_the_loop_goes_on(nb, loop):
    pytest.importorskip("rich")
    on_ranks(nb, SET_UP)
    assert "[0-1] old" in fails_on_ranks(nb, loop).text
    assert re.fullmatch(ONLY_LATER, on_ranks(nb, f"is_mended = True; {LATER}").text)
    (bar,) = re.findall(r"\[.*old.*", nb.run("%ezpz_resume").text.partition("again.")[2])
    assert re.match(r"\[0-1\] old.* 100%", bar), bar
