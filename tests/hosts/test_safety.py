"""Slurm pre-empts a job, or a node is lost, and the training goes on all the same."""

import contextlib
import re
import sys
import time

import nbformat
import pytest

from ezpz_nb.snapshot import folders
from tests.hosts.lab import SALLOC, wait_for
from tests.hosts.notebook import kernel_on
from tests.notebook.helpers import begin, by_rank
from tests.safety.training import LOOP, SET_UP, outcome, plan_signals, prepare, saved

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(300)]
# With this, a save takes so long that it cannot simply outrun the end of a launcher.
SLOW_TO_SAVE = """class Slow:
    def __reduce__(self):
        if os.path.exists("slow"): time.sleep(5)
        return int, ()
slow = Slow()"""
DEFAULTS = {"EZPZ_NB_AUTOSAVE": ""}


@contextlib.contextmanager
def urgent_partition(lab):
    lab.run("login", "scontrol", "create", "PartitionName=urgent", "Nodes=ALL", "PriorityTier=9")
    try:
        yield
    finally:
        lab.run("login", "scontrol", "delete", "PartitionName=urgent")


def preempt(lab):
    with urgent_partition(lab):
        done = lab.run("login", "srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
        assert done.returncode == 0, done.stderr
        wait_for(lambda: not lab.run("login", "squeue", "-hp", "urgent").stdout, "the urgent job's end")


@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
def test_a_preempted_job_is_saved_and_the_next_goes_on(lab, tmp_path, launcher):
    start = f"%ezpz_cluster start --nodes 2 --time 10 -n 2 --device cpu --launcher {launcher}"
    with kernel_on(lab, "login", tmp_path, env=DEFAULTS) as kernel:
        kernel.run(start, timeout=150)
        expected = prepare(kernel, shard=True, pace=0.3, set_up=SLOW_TO_SAVE)
        cell = begin(kernel, LOOP)
        (tmp_path / "slow").touch()
        preempt(lab)
        (tmp_path / "slow").unlink()
        assert "about to end, so they were saved" in kernel.finish(cell).text and not cell.ok
        assert "%ezpz_resume" in cell.error and saved(tmp_path)[-1].reason == "last save"
        (tmp_path / "go").touch()
        assert "just before it ended" in kernel.run(start, timeout=150).text
        kernel.run("%ezpz_resume")
        assert outcome(kernel) == expected
        kernel.run("%ezpz_cluster stop")


def test_a_preempted_notebook_goes_on_in_its_next_job_from_the_last_save(lab, tmp_path):
    unbroken = "pace = 0; build(True)\n" + LOOP + "expected = weights(); pace = 0.3; build(True)"
    training = f"open('begun', 'w').close()\n{LOOP}\nassert weights() == expected; open('equal', 'w').close()"
    cells = [
        "%load_ext ezpz_nb",
        f"%%distributed\n{SET_UP}\n{SLOW_TO_SAVE}\n{unbroken}",
        f"%%distributed\n{training}",
    ]
    nbformat.write(
        nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), tmp_path / "a.ipynb"
    )
    flags = ["--nodes=2", "--time=10", "-n", "2", "--device=cpu", "--requeue=1"]
    done = lab.run(
        "login", sys.executable, "-m", "ezpz_nb", "submit", "a.ipynb", *flags, cwd=tmp_path, env=DEFAULTS
    )
    assert done.returncode == 0, done.stderr
    wait_for((tmp_path / "begun").exists, "the training", 90)
    (tmp_path / "begun").unlink()
    (tmp_path / "slow").touch()
    preempt(lab)
    (tmp_path / "slow").unlink()
    (snapshots,) = tmp_path.rglob("snapshots")
    assert folders.listed(parent=snapshots)[-1].reason == "last save"
    (tmp_path / "go").touch()
    wait_for((tmp_path / "equal").exists, "the next job", 90)
    assert not (tmp_path / "begun").exists()


def test_a_kept_jobs_ranks_are_restarted_while_it_has_no_kernel(lab, tmp_path):
    start = (
        "%ezpz_cluster start --nodes 2 --time 10 -n 2 --device cpu --keep 5 --max-restarts 1 --autosave 0.01"
    )
    with kernel_on(lab, "login", tmp_path, env=DEFAULTS) as kernel:
        kernel.run(f"{start}\n%env SET_LATER=ended", timeout=150)
        expected = prepare(kernel, shard=True)
        waiting = "while not os.path.exists('alone'): time.sleep(0.05)"
        plan_signals(tmp_path, 1, 30, 9)
        ending = "open(os.environ['SET_LATER'], 'w').close()"
        kernel.run(
            f"%%distributed --background\n{waiting}\n{LOOP}        if done == 30: open('go', 'w').close()\n{ending}"
        )
    gone = time.time()
    wait_for(lambda: any(each.time > gone + 1 for each in saved(tmp_path)), "the caretaker's snapshot")
    (tmp_path / "alone").touch()
    wait_for((tmp_path / "ended").exists, "the cell's end", 90)
    with kernel_on(lab, "login", tmp_path, env=DEFAULTS) as kernel:
        name = re.search(r"attach (cluster-\S+) takes", kernel.run("%ezpz_cluster status").text)[1]
        assert "This is restart 1 of 1" in kernel.run(f"%ezpz_cluster attach {name}\n%ezpz_cluster wait").text
        assert outcome(kernel) == expected
        kernel.run("%ezpz_cluster stop")


def test_a_spare_node_stands_in_for_one_that_is_lost(lab, tmp_path):
    with kernel_on(lab, "login", tmp_path, *SALLOC, "--no-kill", "--exclusive", env=DEFAULTS) as kernel:
        flags = "-n 2 --device cpu --spare-nodes 1 --max-restarts 1 --autosave 0.02"
        assert "Spare: n2." in kernel.run(f"%ezpz_cluster start {flags}", timeout=150).text
        expected = prepare(kernel, shard=True, pace=0.3)
        cell = begin(kernel, LOOP)
        wait_for(lambda: any(each.in_cell and each.step < 100 for each in saved(tmp_path)), "a snapshot")
        lab.set_cable("n1", plugged=False)
        for process in lab.processes("n1"):  # the hosts share one disk, which a lost node could not reach
            if "ezpz_nb.engine" in process.info["cmdline"]:
                process.suspend()
        (tmp_path / "go").touch()
        try:
            assert kernel.finish(cell, 150).ok and "so a spare stands in" in cell.text, cell.text
            assert outcome(kernel) == expected and by_rank(kernel, "os.uname()[1]") == ["n2", "n2"]
            kernel.run("%ezpz_cluster stop")
        finally:
            for process in lab.processes("n1"):
                if any("ezpz_nb" in word or "hydra" in word for word in process.info["cmdline"]):
                    process.kill()
