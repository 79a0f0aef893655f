"""A kept cluster between one kernel and the next."""

import os
import re
import signal
from pathlib import Path

import pytest

from ezpz_nb.notebook.ranks.cluster_dir import ClusterDir, all_folders, find_process
from ezpz_nb.snapshot import folders
from ezpz_nb.system.processes import end_process_tree
from tests.notebook.helpers import (
    CLUSTER,
    assert_collectives_work,
    begin,
    by_rank,
    eventually,
    is_alive,
    on_ranks,
)

pytestmark = pytest.mark.restarts

COUNTING = """
import os, time
step = 0
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
def count():
    global step
    while True:
        dist.barrier(); step += 1; ezpz.log(x=step, step=step); time.sleep(0.01)
class Slow:
    def __reduce__(self):
        if os.path.exists('slow'): open('saving', 'w').close(); wait_for('go')
        return Slow, ()
slow = Slow()
"""


@pytest.fixture
def keep(new_kernel):
    """Start a kept cluster, which is ended whatever becomes of the test."""
    earlier = all_folders()

    def start(flags=""):
        kernel = new_kernel()
        kernel.run(f"%ezpz_cluster start -n 2 --keep 1 {flags}")
        on_ranks(kernel, COUNTING)
        return kernel

    yield start
    for folder in set(all_folders()) - set(earlier):
        if (record := folder.read_record()) and (supervisor := find_process(record["supervisor"])):
            end_process_tree(supervisor.pid, 8)


def kill(kernel):
    """Return its cluster's folder, and the caretaker that takes its place."""
    folder = ClusterDir(Path(kernel.value(f"str({CLUSTER}._coordinator.ranks.transport.directory)")))
    os.kill(folder.holder("owner").pid, signal.SIGKILL)
    eventually(lambda: folder.holder("caretaker"))
    return folder, folder.holder("caretaker")


def steps_saved(folder):
    return {each.step for each in folders.listed(*folder.glob("outputs/snapshots/*"))} - {None}


def test_autosave_goes_on_with_no_kernel_and_attach_waits_for_it(keep, new_kernel, tmp_path):
    first, seen = keep("--autosave 0.005"), set()
    first.run("%ezpz_cluster save mine\n%ezpz_cluster restore mine")  # so the snapshots have another lineage
    on_ranks(first, "count()", "--background")
    eventually(lambda: len(steps_saved(tmp_path)) == 2)
    _, caretaker = kill(first)
    before = max(steps_saved(tmp_path))
    eventually(lambda: seen.update(each for each in steps_saved(tmp_path) if each > before) or len(seen) > 2)
    (tmp_path / "slow").touch()
    eventually((tmp_path / "saving").exists)
    assert len(saved := steps_saved(tmp_path)) == 2 and min(saved) > before

    second = new_kernel()
    cell = second.send("%ezpz_cluster attach")
    second.wait_for_text(cell, f"Waiting for the caretaker (process {caretaker.pid})")
    (tmp_path / "go").touch()
    assert "goes on in the background" in second.finish(cell).text and "Saved unasked" in cell.text
    assert not is_alive(caretaker) and "mine" in second.run("%ezpz_cluster snapshots").text
    second.run("%ezpz_cluster interrupt")
    step = second.value(f"{CLUSTER}.restore().step")
    assert step > max(saved) and by_rank(second, "step") == [step] * 2


def test_a_kernel_that_goes_in_mid_save_does_not_leave_the_ranks_held(keep, new_kernel, tmp_path):
    first = keep()
    on_ranks(first, "count()", "--background")
    pid = first.value("__import__('os').getpid()")
    (tmp_path / "slow").touch()
    first.send("%ezpz_cluster save")
    eventually((tmp_path / "saving").exists)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not first.manager.is_alive())
    (tmp_path / "go").touch()
    second = new_kernel()
    second.run("%ezpz_cluster attach")
    held_at = second.value(f"len({CLUSTER}.metrics())")
    eventually(lambda: second.value(f"len({CLUSTER}.metrics())") > held_at + 20)


def test_a_fault_with_no_kernel_is_repaired_and_told_to_the_next(keep, new_kernel, tmp_path):
    first = keep()
    talk = "while not os.path.exists('go'): print('waiting'); time.sleep(0.05)"
    begin(
        first,
        f"{talk}\nfor line in range(100 * rank): print('line', line)\ndist.barrier()\n"
        "1 / rank; dist.barrier()",
        "--background",
    )
    folder, _ = kill(first)
    log = folder.path / "unattended.log"
    eventually(log.exists)
    (tmp_path / "go").touch()
    eventually(lambda: "ZeroDivisionError" in log.read_text())

    second = new_kernel()
    said = second.run("%ezpz_cluster attach").text
    assert "line 99\n" in said and "ZeroDivisionError" in said and "Its last cell has failed" in said
    whole = Path(re.search(r"earlier lines are in (.*)\):", said)[1]).read_text()
    assert "line 0\n" in whole and "line 0\n" not in said
    assert "Rank 0 raised ZeroDivisionError" in second.fail("%ezpz_cluster wait").error
    assert_collectives_work(second)
    kill(second)
    assert len(new_kernel().run("%ezpz_cluster attach").text.splitlines()) == 1  # it has all been told
