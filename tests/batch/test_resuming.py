"""Real kernels and ranks, in jobs that vanish without warning."""

import ast
import re
from pathlib import Path

import pytest

import ezpz_nb
from ezpz_nb.batch.journal import resume_points
from ezpz_nb.snapshot import folders
from tests.batch import notebooks
from tests.batch.notebooks import Output

FLAGS = ("--time", 60, "--requeue", 2, "-n", 1)

EVERY_WAY_TO_THE_RANKS = [
    "%ezpz_cluster start --autosave 0.01\n%ezpz_auto on",
    ("scale = 1", "parameters"),
    """%%local
import dataclasses, os
@dataclasses.dataclass
class Tally:
    total: int
tally, luck = Tally(0), os.urandom(8).hex()
%ezpz_push tally luck
%distributed tally.total += 10 * scale
%ezpz_pull tally as early
%ezpz_cluster save early
print('local')""",
    (
        "import os, time\nstep, more, is_fed = 0, 3, False\nprint('once', os.getpid())\nraise KeyError('allowed')",
        "raises-exception",
    ),
    "ezpz.log(warm=1.0)",
    """%%distributed --background
while more:
    more -= is_fed and os.path.exists("go")
    step += 1
    tally.total += 1
    ezpz.log(loss=1 / step)
    time.sleep(0.05)
print("late words")""",
    "%%local\nis_fed = True\n%ezpz_push is_fed",
    "%ezpz_cluster wait",
    """%%local
%ezpz_pull (tally.total - step, step) as end
table = %ezpz_metrics
before = %ezpz_metrics --run -2
print(early == Tally(30), end[0], "warm" in before)""",
    "%%local\nprint((end[1], table['step'].tolist()))",
    "%ezpz_cluster stop",
]


def test_local_cells_run_again_without_changing_the_ranks_or_seeing_their_future(queue):
    source = notebooks.write(Path("a.ipynb"), EVERY_WAY_TO_THE_RANKS)
    submission = queue.submit(source, *FLAGS, "--set", "scale=3")
    first, second, third = submission.jobs()

    def has_saved_after_the_push():
        return any(point.calls[-1].pushed.keys() == {"is_fed"} for point in resume_points(submission))

    assert queue.run(first, until=has_saved_after_the_push) < 0, first.log.read_text()
    before, saved = Output(submission.output), folders.read(Path("early"))
    Path("go").touch()
    assert queue.run(second) == 0, second.log.read_text()
    after = Output(submission.output)
    assert after[8] == "True 30 True\n"
    taken, steps = ast.literal_eval(after[9])
    # The first job logs on between its snapshot and its death, and those rows stay.
    assert steps == [*range(max(len(steps), taken) - 3), *range(taken - 3, taken)]
    assert after[3] == before[3] and "once" in after[3] and "allowed" in after[3] and after.charts(4)
    assert "late words" in after[5] and len(after.charts(5)) == 1
    assert folders.read(Path("early")) == saved
    assert "It was cut off: it vanished" in after.heading and "go on with the `luck` that" in after.heading
    assert (
        queue.cancelled() == [third.job_id] and queue.run(third) == 0 and len(submission.job_records()) == 2
    )
    assert not folders.listed()
    assert [folders.read(each).reason for each in submission.snapshots.glob("[!.]*")] == ["stop"]


@pytest.mark.restarts
def test_cells_after_the_snapshot_run_again_and_a_dead_rank_is_replaced(queue):
    mark = "%%distributed\ncount += 1\nopen('ran', 'a').write('{}')\n"
    cells = [
        "%ezpz_cluster start --autosave 0.2",
        "%%distributed\nimport os, time\ncount = torch.zeros(())\ntime.sleep(3)",
        mark.format("a"),
        mark.format("b") + "if not os.path.exists('go'): os._exit(9)",
    ]
    submission = queue.submit(notebooks.write(Path("a.ipynb"), cells), *FLAGS)
    first, second, _ = submission.jobs()
    assert queue.run(first) == 1 and not queue.cancelled()
    held = resume_points(submission)[-1].calls[-1].cell  # 2, unless this machine stalled in the next
    Path("go").touch()
    assert queue.run(second) == 0, second.log.read_text()
    heading = Output(submission.output).heading
    assert "lost a rank in cell 4" in heading and f"goes on with cell {held + 1}" in heading
    assert Path("ran").read_text() == "ab" + "ab"[held - 2 :]
    assert ezpz_nb.read_snapshot(re.search(r"restore (\S+)", heading)[1])["count"] == 2


@pytest.mark.restarts
def test_the_next_job_removes_what_a_killed_save_wrote(queue):
    cells = [
        "%ezpz_cluster start --autosave 0.01",
        """%%distributed
import os, time
class Slow:
    def __reduce__(self):
        if os.path.exists('slow'): open('saving', 'w').close(); time.sleep(100)
        return Slow, ()
slow, step = Slow(), 0""",
        "%ezpz_cluster save",
        """%%distributed
while not os.path.exists('go'):
    step += 1
    ezpz.log(step=step, x=1.0)
    time.sleep(0.05)""",
    ]
    submission = queue.submit(notebooks.write(Path("a.ipynb"), cells), *FLAGS)
    first, second, _ = submission.jobs()

    def is_saving():
        if any(point.cut is not None for point in resume_points(submission)):
            Path("slow").touch()
        return Path("saving").exists()

    assert queue.run(first, until=is_saving) < 0, first.log.read_text()
    (killed,) = (each for each in submission.snapshots.iterdir() if not (each / folders.MANIFEST).exists())
    assert list(killed.iterdir())
    Path("slow").rename("go")
    assert queue.run(second) == 0, second.log.read_text()
    assert not killed.exists()
    assert sorted(folders.read(each).reason for each in submission.snapshots.iterdir()) == ["job end", "save"]


SET_UP = """%%distributed
import os, time
class Needy:
    def __setstate__(self, state): assert not os.path.exists("broken")
needy, step, data = Needy(), 0, [torch.ones(1)] * 10_000
needy.x = 1
def build():
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), 0.01)
def learn(model, optimizer, x):
    global step
    model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
    step += 1
    ezpz.log(step=step, x=1.0)
    time.sleep(0.05)
def goes_on(): return step < last or not os.path.exists("go")
model, optimizer = build()
last = 10**6"""
ASTRAY = {
    "partial restore": ("while goes_on(): learn(model, optimizer, data[0])", "without `needy`"),
    "model in a function": (
        "def main():\n    own = build()\n    while goes_on(): learn(*own, data[0])\nmain()",
        "it made the SGD anew",
    ),
    "model and no more steps": (
        "model = build()[0]\nwhile not os.path.exists('go'): learn(model, optimizer, data[0])",
        "it made `model` anew",
    ),
    "batches, with the error caught": (
        "try:\n    for x in list(data): learn(model, optimizer, x)\nexcept Exception: pass",
        "begins its pass again",
    ),
}


@pytest.mark.parametrize("way", ASTRAY)
@pytest.mark.restarts
def test_a_job_that_cannot_go_on_exactly_fails_and_keeps_the_snapshots(queue, way):
    code, cause = ASTRAY[way]
    cells = ["%ezpz_cluster start --autosave 0.005", SET_UP, (f"%%distributed\n{code}", "raises-exception")]
    submission = queue.submit(
        notebooks.write(Path("a.ipynb"), [*cells, "__import__('time').sleep(1)"]), *FLAGS
    )
    first, second, third = submission.jobs()
    assert queue.run(first, until=lambda: any(point.cut for point in resume_points(submission))) < 0
    good = resume_points(submission)
    Path("go").touch()
    if way == "partial restore":
        Path("broken").touch()
    assert queue.run(second) == 1, second.log.read_text()
    heading = Output(submission.output).heading
    assert submission.job_records()[-1].outcome == "failed" and cause in heading
    assert resume_points(submission) == good and Path(good[-1].snapshot).name in heading
    assert queue.cancelled() == [third.job_id]


def test_only_a_saves_own_files_are_removed(tmp_path):
    kept = ["whole/snapshot.json", "whole/files-a/rank-0.data", "noted/notes.txt", "notes.txt"]
    for name in [*kept, "cut/files-a/rank-0.data", "cut/files-a/snapshot.json", "noted/files-a/rank-0.data"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    folders.remove_unfinished(tmp_path)
    assert {each for each in tmp_path.rglob("*") if each.is_file()} == {tmp_path / name for name in kept}
    assert not (tmp_path / "cut").exists()
