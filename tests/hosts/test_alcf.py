"""A kernel on a host that is named like ALCF's asks the stand-in for PBS for two real hosts."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from ezpz_nb.system.processes import end_process_tree
from tests.hosts.lab import ADDRESSES
from tests.hosts.notebook import count_ranks, kernel_on
from tests.job.conftest import Site
from tests.job.stand_in_scheduler import Server

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(240)]


def run_jobs(lab, server, nodefile, is_over):
    """Do what PBS does on a job's first node: run its script, and end it when it is deleted."""
    running = {}
    while not is_over.wait(0.1):
        for number, job in server.jobs().items():
            if job["state"] == "Q":
                server.start(number)
                cpus = str(job["node"]["ncpus"])
                env = {"PBS_JOBID": f"{number}.pbs", "PBS_NODEFILE": nodefile, "PATH": os.defpath}
                running[number] = subprocess.Popen(
                    [*lab.prefix("n1"), "bash", "-c", job["script"]],
                    env={**env, "NCPUS": cpus, "OMP_NUM_THREADS": cpus},
                    stdin=subprocess.DEVNULL,
                )
            elif job["state"] != "R" and number in running:
                end(running.pop(number))
    for process in running.values():
        end(process)


def end(process):
    end_process_tree(process.pid)
    process.wait()


@contextmanager
def kernel_at(lab, folder, machine, login_host):
    """Yield a kernel that sees PBS's commands and not Slurm's, and the stand-in's server."""
    site = Site(folder)
    server = Server.install(site, machine)
    for name in ("env", "sh", "ssh"):
        (folder / "bin" / name).symlink_to(f"/usr/bin/{name}")
    for host in ADDRESSES:
        with open(lab.root / host / "hosts", "a") as hosts:
            hosts.write(f"{ADDRESSES['login']} {login_host}\n")
    is_over = threading.Event()
    runner = threading.Thread(target=run_jobs, args=(lab, server, site.file("nodes", "n1\nn2\n"), is_over))
    runner.start()
    path = f"PATH={site.environ['PATH']}:{Path(sys.executable).parent}"
    try:
        lab.run("login", "hostname", login_host)
        with kernel_on(lab, "login", folder, "env", path) as kernel:
            yield kernel, server
    finally:
        is_over.set()
        runner.join()
        lab.run("login", "hostname", "login")


def test_a_notebook_buys_time_in_auroras_queue_for_one_job(lab, tmp_path):
    with kernel_at(lab, tmp_path, "aurora", "aurora-uan-0009") as (kernel, server):
        start = "%ezpz_cluster start --nodes 2 --time 30m --ppn 1 --queue debug"
        assert "add --account PROJECT" in kernel.fail(start).error
        assert "2 ranks on 2 hosts" in kernel.run(f"{start} --account physics", timeout=150).text
        kernel.run("%distributed import os; threads = os.environ.get('OMP_NUM_THREADS')")
        assert (
            "PBS job 2.pbs"
            in kernel.run("%ezpz_cluster restart --keep-variables --time 1h", timeout=150).text
        )
        kernel.run("%ezpz_pull threads --all")
        assert kernel.value("threads") == [None, None] and count_ranks(kernel) == "2"
        assert [(job["queue"], job["state"]) for job in server.jobs().values()] == [
            ("debug", "F"),
            ("debug", "R"),
        ]
        assert "PBS job 2.pbs was given back" in kernel.run("%ezpz_cluster stop").text
