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
    assert steps == list(range(taken))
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
needy, data = Needy(), torch.utils.data.DataLoader(torch.ones(50, 1), shuffle=True)
needy.x = 1
def main():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(4):
        for x in data:
            model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
            time.sleep(0 if os.path.exists("go") else 0.2)
    print("updates:", int(optimizer.state[model.bias]["step"]))"""


def cut_off_in_main(queue):
    cells = ["%ezpz_cluster start --autosave 0.005", SET_UP, "%%distributed\nmain()"]
    submission = queue.submit(notebooks.write(Path("a.ipynb"), cells), *FLAGS)
    first = submission.jobs()[0]
    assert queue.run(first, until=lambda: any(point.cut for point in resume_points(submission))) < 0
    Path("go").touch()
    return submission


@pytest.mark.restarts
def test_the_next_job_goes_on_inside_a_function_that_never_logs(queue):
    submission = cut_off_in_main(queue)
    second = submission.jobs()[1]
    assert queue.run(second) == 0, second.log.read_text()
    assert "updates: 200" in Output(submission.output)[2]


@pytest.mark.restarts
def test_a_job_that_cannot_go_on_exactly_fails_and_keeps_the_snapshots(queue):
    submission = cut_off_in_main(queue)
    _, second, third = submission.jobs()
    good = resume_points(submission)
    Path("broken").touch()
    assert queue.run(second) == 1, second.log.read_text()
    heading = Output(submission.output).heading
    assert submission.job_records()[-1].outcome == "failed" and "without `needy`" in heading
    assert resume_points(submission) == good and Path(good[-1].snapshot).name in heading
    assert queue.cancelled() == [third.job_id]


@pytest.mark.restarts
def test_the_next_job_goes_on_inside_a_script(queue):
    body = SET_UP.replace("%%distributed", "import sys, torch; print('from the top', sys.argv[1:])")
    Path("train.py").write_text(f"{body}\nif __name__ == '__main__':\n    main()\n")
    submission = queue.submit("--time", 1, *FLAGS[2:], "train.py", "--lr", "1")
    first, second, third = submission.jobs()
    assert queue.run(first, until=lambda: folders.listed(parent=submission.snapshots)) < 0, (
        first.log.read_text()
    )
    assert "from the top ['--lr', '1']" in Path(submission.output).read_text()
    Path("go").touch()
    code, output = queue.run(second), Path(submission.output).read_text()
    assert code == 0 and "updates: 200" in output and output.count("from the top") == 1, output
    assert queue.cancelled() == [third.job_id] and not folders.listed(parent=submission.snapshots)


STREAM = "%%distributed\ndef stream():\n    yield 1\nfor x in enumerate(stream()):\n    loss.backward(); opt.step()"


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["%ezpz_cluster start", STREAM], "line 4 of cell 2"),
        (["%ezpz_cluster start --no-recovery"], "--no-recovery"),
    ],
)
def test_submit_refuses_a_notebook_that_could_not_go_on(queue, cells, cause):
    code, said = queue.ezpz("submit", notebooks.write(Path("a.ipynb"), cells), *FLAGS)
    assert code == 2 and cause in said and not list((queue.folder / "queue").iterdir())


def test_only_a_saves_own_files_are_removed(tmp_path):
    kept = ["whole/snapshot.json", "whole/files-a/rank-0.data", "noted/notes.txt", "notes.txt"]
    for name in [*kept, "cut/files-a/rank-0.data", "cut/files-a/snapshot.json", "noted/files-a/rank-0.data"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    folders.remove_unfinished(tmp_path)
    assert {each for each in tmp_path.rglob("*") if each.is_file()} == {tmp_path / name for name in kept}
    assert not (tmp_path / "cut").exists()
