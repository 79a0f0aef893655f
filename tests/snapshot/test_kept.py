"""A kept cluster between one kernel and the next."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from ezpz_nb.daemons.cluster_dir import ClusterDir, all_folders, find_process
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
    stop,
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

    def start(flags="", **options):
        kernel = new_kernel(**options)
        kernel.run(f"%ezpz_cluster start -n 2 --keep 1 {flags}")
        on_ranks(kernel, COUNTING)
        return kernel

    yield start
    for folder in set(all_folders()) - set(earlier):
        if (record := folder.read_record()) and (head := find_process(record["supervisor"])):
            end_process_tree(head.pid, 8)


def kill(kernel):
    """Return its cluster's folder, and the caretaker that takes its place."""
    folder = ClusterDir(Path(kernel.value(f"str({CLUSTER}.session.ranks.transport.directory)")))
    os.kill(folder.holder("kernel").pid, signal.SIGKILL)
    eventually(lambda: folder.holder("caretaker"))
    return folder, folder.holder("caretaker")


def steps_saved(folder):
    return {each.step for each in folders.listed(*folder.glob("outputs/snapshots/*"))} - {None}


def test_autosave_goes_on_with_no_kernel_and_attach_waits_for_it(keep, new_kernel, tmp_path):
    first, seen = keep("--autosave 0.005"), set()
    first.run("%ezpz_cluster save mine\n%ezpz_cluster restore mine")  # the caretaker must go on from this one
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
    assert "goes on in the background" in second.finish(cell).text and "Autosaved" in cell.text
    assert not is_alive(caretaker) and "mine" in second.run("%ezpz_cluster snapshots").text
    second.run("%ezpz_cluster interrupt")
    step = second.value(f"{CLUSTER}.restore().step")
    assert step > max(saved) and by_rank(second, "step") == [step] * 2


def test_of_the_kernels_that_attach_together_one_gets_the_ranks(keep, new_kernel, tmp_path):
    first = keep("--autosave 0.005")
    on_ranks(first, "count()", "--background")
    folder, _ = kill(first)
    (tmp_path / "slow").touch()
    eventually((tmp_path / "saving").exists)  # the caretaker is busy, so no attach can end yet

    stopped, winner, loser = kernels = [new_kernel() for _ in range(3)]
    attach = f"%ezpz_cluster attach {folder.path.name}"
    stopped.wait_for_text(given_up := stopped.send(attach), "Waiting for the caretaker")
    winner.wait_for_text(won := winner.send(attach), "Waiting for another kernel")
    stopped.interrupt()
    assert not stopped.finish(given_up).ok
    winner.wait_for_text(won, "Waiting for the caretaker")
    loser.wait_for_text(lost := loser.send(attach), "Waiting for another kernel")
    (tmp_path / "go").touch()
    assert "Attached to" in winner.finish(won).text
    assert f"Another kernel has just taken {folder.path.name}" in loser.finish(lost).error

    for kernel in kernels[::2]:
        assert "No cluster was running" in kernel.run("%ezpz_cluster stop").text
    winner.run("%ezpz_cluster interrupt")
    assert_collectives_work(winner)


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
    third = new_kernel()
    assert len(third.run("%ezpz_cluster attach").text.splitlines()) == 1  # it has all been told
    events = third.run("%ezpz_cluster logs").text.partition("\nEvents (")[2]
    story = ["starting, with", "a caretaker took over", "ZeroDivisionError", " recovery ", "attached to"]
    assert (places := [events.index(words) for words in story]) == sorted(places), events
    assert events.count("starting, with") == 1


def restart(kernel):
    """As the button does: an interrupt, a request to shut down, and a new process."""
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(60)
    kernel.run("%load_ext ezpz_nb")


def numbers(*cells):
    return [int(number) for cell in cells for number in re.findall(r"\[0\] tick (\d+)", cell.text)]


def test_a_notebook_keeps_its_ranks_and_their_output_over_restarts(keep, new_kernel, tmp_path):
    kernel = keep(env={"JPY_SESSION_NAME": "/notebooks/first.ipynb"})
    pids = by_rank(kernel, "os.getpid()")
    ticking = "while not os.path.exists('go'):\n    step += 1; rank or print('tick', step); time.sleep(0.2)"
    cells = [begin(kernel, f"{ticking}\nrank or print('tick', step + 1)")]
    kernel.wait_for_text(cells[0], "tick 2")
    restart(kernel)
    named = r"cluster-\S+ of this notebook \(2 ranks, running a cell, kept for another 0:0[01]:\d\d\)"
    assert re.search(named, kernel.run("%ezpz_cluster status").text)
    assert re.search(named, kernel.fail("%distributed 1").error)

    other = new_kernel(env={"JPY_SESSION_NAME": "/notebooks/second.ipynb"})
    refusal = other.fail("%ezpz_cluster attach").error
    assert "attach NAME" in refusal and "of /notebooks/first.ipynb" in refusal
    assert "No cluster was running" in other.run("%ezpz_cluster stop").text

    cells.append(kernel.run("%ezpz_cluster start -n 2 --keep 1"))
    assert "goes on in the background" in cells[-1].text
    waiting = kernel.send("print('here', flush=True)\n%ezpz_cluster wait")
    kernel.wait_for_text(waiting, "here")
    restart(kernel)
    (tmp_path / "go").touch()
    cells.append(kernel.run("%ezpz_cluster start -n 2 --keep 1\n%ezpz_cluster wait"))
    assert by_rank(kernel, "os.getpid()") == pids
    logs = re.findall(r"earlier lines are in (.*)\):", "".join(cell.text for cell in cells))
    seen = {
        *numbers(*cells),
        *(int(n) for log in logs for n in re.findall(r"tick (\d+)", Path(log).read_text())),
    }
    assert seen == set(range(1, by_rank(kernel, "step")[0] + 2))

    restart(kernel)
    processes = [psutil.Process(pid) for pid in pids]
    assert re.search("Stopped the kept cluster .*idle", kernel.run("%ezpz_cluster stop").text)
    assert not any(map(is_alive, processes))


def test_a_time_out_and_a_question_outlive_the_kernel(keep, new_kernel):
    first = keep()
    begin(first, "time.sleep(600)", "--timeout 3 --background")
    folder, _ = kill(first)
    eventually((folder.path / "unattended-error.json").exists)
    second = new_kernel()
    said = second.run("%ezpz_cluster attach").text
    assert (
        "Stopped by --timeout after 3 s" in said and "time.sleep(600)" in said and "cell was stopped" in said
    )

    second.send("%distributed answer = input('which?')")
    second.wait_until(lambda: second.prompts)
    restart(second)
    second.answers.append("this")
    second.run("%ezpz_cluster attach\n%ezpz_cluster wait")
    assert by_rank(second, "answer") == ["this"] * 2

    stop(second, begin(second, "time.sleep(601)"))
    restart(second)
    said = second.run("%ezpz_cluster attach").text
    assert "cell was stopped" in said and "time.sleep(601)" in said
