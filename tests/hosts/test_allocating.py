"""A kernel on the login host asks Slurm for its nodes. They cannot open connections to it."""

import re
import shutil

import pytest

from tests.hosts.lab import SYSTEM_PATH, wait_for
from tests.hosts.notebook import count_ranks, kernel_on, train

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(240)]

START = "%ezpz_cluster start --nodes 2 --time 10m --account physics --gpus-per-node 1"
SMALL = "%ezpz_cluster start --time 10 --gpus-per-node 1"
DIE = "import os; os.kill(os.getpid(), 9)"
WEIGHTS = "%distributed --ranks 1 print(shared.weight.tolist())"


@pytest.fixture
def lab(lab):
    lab.block_login(True)
    return lab


def queue(lab, columns="%i"):
    return lab.run("login", "squeue", "-ho", columns, "--states=PD,R,CF").stdout.splitlines()


def job_in(cell):
    return re.search(r"Slurm job ([0-9]+)", cell.text)[1]


def fill_the_nodes(lab):
    """With a job that is not ours."""
    granted = lab.run("login", "salloc", "--nodes=2", "--exclusive", "--time=30", "--no-shell").stderr
    return re.search(r"Granted job allocation ([0-9]+)", granted)[1]


def test_a_job_serves_from_start_to_stop(lab, tmp_path):
    with kernel_on(lab, "login", tmp_path) as kernel:
        script = kernel.run(f"{START} --dry-run").text
        assert "#SBATCH --nodes=2\n#SBATCH --time=0:10:00\n" in script and "--account=physics\n" in script
        assert "invalid partition specified: none" in kernel.fail(f"{START} --queue none").error
        assert queue(lab) == []

        # A start that fails in the job does not cost the job.
        failed = kernel.fail(f"{START} --tp 4")
        job = job_in(failed)
        assert "held without ranks" in failed.error and job in kernel.run("%ezpz_cluster status").text
        kernel.run("%mkdir inner\n%cd inner\n%env SET_LATER=yes")
        assert job_in(kernel.run(START, timeout=150)) == job
        assert queue(lab, "%i %a %D %l %C") == [f"{job} physics 2 10:00 4"]
        assert train(kernel) == [(host, 0, "10.44.0.11", True) for host in ("n1", "n2")]
        assert "yes inner" in kernel.run("%distributed print(os.environ['SET_LATER'], os.getcwd()[-5:])").text
        reaches = "%distributed socket.create_connection(('login', 22))"
        assert "PermissionError" in kernel.fail(reaches).error

        kernel.run("data = bytes(range(256)) * 40_000\n%ezpz_push data")
        kernel.run("%distributed back = (rank, data)\n%ezpz_pull back --all")
        assert kernel.value("back == [(0, data), (1, data)]")
        assert "ZeroDivisionError" in kernel.fail("%%distributed\n1 / rank\ndist.barrier()").error
        assert count_ranks(kernel) == "2"
        kernel.run("%distributed ezpz.log(loss=2.0)")
        assert kernel.value("list(get_ipython().run_line_magic('ezpz_metrics', '')['loss'])") == [2.0]
        assert f"reusing its 2 ranks, in Slurm job {job}" in kernel.run(START).text
        assert re.search(
            rf"Slurm job {job}. The job has 0:0\d:\d\d left", kernel.run("%ezpz_cluster status").text
        )

        weights = kernel.run(WEIGHTS).text
        assert "invalid partition" in kernel.fail("%ezpz_cluster restart --time 5 --queue none").error
        assert "SIGKILL" in kernel.fail("%distributed rank and os.kill(os.getpid(), 9); dist.barrier()").error
        assert job_in(kernel.run("%ezpz_cluster restart --keep-variables -n 2", timeout=150)) == job
        assert kernel.run(WEIGHTS).text == weights

        assert f"Slurm job {job} was given back" in kernel.run("%ezpz_cluster stop").text
        assert queue(lab) == []
        assert "ended (it was given back)" in kernel.run("import sys\n!{sys.executable} -m ezpz_nb jobs").text
        lab.wait_until_idle(except_for=("ipykernel_launcher",))


@pytest.mark.parametrize("gpus", ["--gpus-per-node 3", "--scheduler-args=--gres=gpu:3"])
def test_each_gpu_gets_its_share_of_a_node_with_few_cpus(lab, tmp_path, gpus):
    """A node has 8 CPUs and 3 GPUs, so the usual 4 CPUs for each GPU would be refused."""
    with kernel_on(lab, "login", tmp_path) as kernel:
        kernel.run(f"%ezpz_cluster start --time 10 -n 1 {gpus}", timeout=150)
        assert queue(lab, "%C") == ["6"]
        assert (
            kernel.run("%distributed import os; print(os.environ['SLURM_CPUS_ON_NODE'])").text.strip() == "6"
        )
        kernel.run("%ezpz_cluster stop")


def test_a_job_in_the_queue_is_explained_and_never_left_there(lab, tmp_path):
    other = fill_the_nodes(lab)
    with kernel_on(lab, "login", tmp_path) as kernel:
        cell = kernel.send(START)
        kernel.wait_for_text(cell, "is pending (Resources). Estimated start: 20")
        job = job_in(cell)
        assert sorted(queue(lab)) == sorted([other, job])
        kernel.interrupt()
        assert f"Slurm job {job} was cancelled" in kernel.finish(cell).error
        assert queue(lab) == [other]

        cell = kernel.send("%ezpz_cluster start --nodes 9 --time 1h")
        kernel.wait_for_text(cell, "It may never start")
        lab.run("login", "scancel", job_in(cell))
        assert "was cancelled before the ranks could start" in kernel.finish(cell).error

        kernel.wait_for_text(kernel.send(START), "is pending")
        kernel.manager.signal_kernel(9)
        wait_for(lambda: queue(lab) == [other], "the job's cancellation")
    lab.wait_until_idle()


def test_a_submission_that_times_out_leaves_no_job(lab, tmp_path):
    sbatch = shutil.which("sbatch", path=SYSTEM_PATH)
    (slow := tmp_path / "sbatch").write_text(
        f"#!/bin/sh\ncat > script\nsetsid sh -c 'sleep 2; {sbatch} --begin=now+600 script > accepted' 2>&- >&- &\nsleep 60\n"
    )
    slow.chmod(0o755)
    with kernel_on(lab, "login", tmp_path, env={"PATH": f"{tmp_path}:{SYSTEM_PATH}"}) as kernel:
        kernel.run("import ezpz_nb.job.batch; ezpz_nb.job.batch.SUBMIT_SECONDS = 0.5")
        assert "sbatch gave no answer" in kernel.fail(SMALL).error
        wait_for(
            lambda: (
                "Submitted" in (tmp_path / "accepted").read_text()
                if (tmp_path / "accepted").exists()
                else None
            ),
            "the late job",
        )
        wait_for(lambda: queue(lab) == [], "the late job's cancellation")


def test_a_kept_job_is_found_in_the_queue_and_with_its_ranks_and_another_ends_with_its_kernel(lab, tmp_path):
    other, notebook = fill_the_nodes(lab), {"JPY_SESSION_NAME": "train.ipynb"}
    with kernel_on(lab, "login", tmp_path, env=notebook) as kernel:
        kernel.wait_for_text(cell := kernel.send(f"{SMALL} --keep 5"), "is pending")
        cancelled = job_in(cell)
    lab.run("login", "scancel", cancelled)
    with kernel_on(lab, "login", tmp_path, env=notebook) as kernel:
        kernel.wait_for_text(cell := kernel.send(f"{SMALL} --keep 5"), "is pending")
        assert (job := job_in(cell)) != cancelled
    with kernel_on(lab, "login", tmp_path, env=notebook) as kernel:
        assert f"no ranks yet, Slurm job {job} is still pending" in kernel.run("%ezpz_cluster status").text
        kernel.wait_for_text(cell := kernel.send("%ezpz_cluster attach"), f"Slurm job {job} is pending")
        lab.run("login", "scancel", other)
        assert kernel.finish(cell, timeout=150).ok, cell.text
        kernel.run("%%distributed --background\nimport time\nx = 7\ntime.sleep(3)\nprint('unseen')")
        kernel.send(DIE)
        wait_for(lambda: any("caretaker" in " ".join(words) for words in lab.strays()), "a caretaker")
    # Another login host would do as well: nothing of the cluster is left on this one.
    assert not [each for each in lab.processes("login") if "ezpz_nb" in " ".join(each.cmdline())]
    with kernel_on(lab, "login", tmp_path, env=notebook) as kernel:
        said = kernel.run(f"{SMALL} --keep 5").text + kernel.run("%ezpz_cluster wait").text
        assert "Attached to" in said and kernel.run("%distributed print(x)").text == "7\n"
        assert queue(lab) == [job]
        assert (
            job_in(kernel.run("%ezpz_cluster restart --reset-flags -n 1", timeout=150)) == job
        )  # no longer kept
        kernel.send(DIE)
        wait_for(lambda: queue(lab) == [], "the job's end")
    lab.wait_until_idle()


def test_after_the_time_limit_the_next_start_goes_on_from_the_snapshot(lab, tmp_path):
    with kernel_on(lab, "login", tmp_path) as kernel:
        start = "%ezpz_cluster start --nodes 2 --time 1 --ppn 1"
        job = job_in(kernel.run(start, timeout=150))
        train(kernel)
        weights = kernel.run(WEIGHTS).text
        cell = kernel.send("%%distributed\nimport time\nwhile True: ezpz.log(loss=1.0); time.sleep(0.5)")
        kernel.wait_for_text(cell, "The job ends soon, so the variables were saved", timeout=90)
        error = kernel.finish(cell, timeout=120).error
        assert f"Slurm job {job} has finished (it reached its time limit)" in error
        assert "%ezpz_cluster start gets a new job" in error
        assert "left" not in kernel.run("%ezpz_cluster status").text

        started = kernel.run(start, timeout=150)
        assert job_in(started) != job and "ahead of its job's end" in started.text
        kernel.run("%ezpz_cluster restore")
        assert kernel.run(WEIGHTS).text == weights
        kernel.run("%ezpz_cluster stop")
    lab.wait_until_idle()
