"""How a chain of jobs learns why PBS or LSF ended one of them. The schedulers are stand-ins."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from ezpz_nb.batch import listing
from ezpz_nb.batch.chain import ThisJob
from ezpz_nb.batch.submission import Submission
from ezpz_nb.batch.submitting import Draft
from ezpz_nb.job import LaunchOptions
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.system.processes import end_process_tree
from tests.batch import notebooks
from tests.job.conftest import Site, outside_any_job  # noqa: F401
from tests.job.stand_in_scheduler import LSF, PBS, Server
from tests.notebook.helpers import eventually


@pytest.fixture
def install(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("PATH", site.environ["PATH"])
    monkeypatch.chdir(tmp_path)
    return lambda commands: Server.install(site, commands=commands)


def submit(*program):
    jobs = Draft(program, JobRequest(1, 3600), LaunchOptions(n=1, launcher="none"), requeue=1).submit()
    return Submission.open(Path(jobs[0].details["submission"])), *jobs


@pytest.mark.parametrize("by, goes_on", [("Scheduler@pbs-01", True), ("me@login", False)])
@pytest.mark.parametrize("source", ["the history", "the job itself"])
def test_the_next_job_goes_on_after_a_preemption_and_not_after_qdel(install, by, goes_on, source):
    server = install(PBS)
    submission, first, second = submit("-m", "train")
    server.start(first.job_id)
    this_job = ThisJob(submission, first)
    assert this_job.begin()
    server.qdel(first.job_id, by)
    if source == "the job itself":
        server.keep_no_history()
        server.change(first.job_id, state="R")  # until its processes have ended
        this_job.cut_off()
    server.change(first.job_id, state="F")
    assert ThisJob(submission, second).begin() == goes_on
    assert ("preempted" if goes_on else "cancelled") in submission.job_records()[0 if goes_on else -1].message


def test_the_log_tells_of_the_time_limit_where_pbs_keeps_no_history(install):
    server = install(PBS)
    server.keep_no_history()
    _, first, second = submit("-m", "train")
    (first.folder / "scheduler.log").write_text("=>> PBS: job killed: walltime 3641 exceeded limit 3600\n")
    for job in (first, second):
        server.change(job.job_id, state="F")
    assert str(listing.entries()[0].state()) == "cut off (it reached its time limit)"


@pytest.mark.parametrize(
    "started_ago, reported, used",
    [(700, "00:10:00", 700), (100, None, 100), (3000, "00:10:00", 720), (-3000, "00:10:00", 600)],
    ids=["the report lags", "no report yet", "it was suspended", "the clocks differ"],
)
def test_a_pbs_job_ends_by_its_start_time(install, started_ago, reported, used):
    server = install(PBS)
    _, job, _ = submit("-m", "train")
    now = time.time()
    report = {"walltime": reported} if reported else {}
    server.change(job.job_id, state="R", stime=time.ctime(now - started_ago), resources_used=report)
    assert job.status().end_time == pytest.approx(now + 3600 - used, abs=10)


SCRIPT = """
import pathlib, signal, sys, time
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))  # as after saving a checkpoint
pathlib.Path("training").touch()
time.sleep(100)
"""


def run_until_signalled(server, job, time_left):
    """Run the job, and send it SIGUSR2 once it trains."""
    server.change(job.job_id, state="R", time_left=time_left)
    process = psutil.Popen(["/bin/bash", job.folder / "job.sh"], stdin=subprocess.DEVNULL)
    try:
        eventually(lambda: os.path.exists("training") or process.poll() is not None, 60)
        process.send_signal(signal.SIGUSR2)
        process.wait(60)
    finally:
        if process.poll() is None:
            end_process_tree(process.pid)
    server.change(job.job_id, state="F")


@pytest.mark.parametrize("name", ["train.py", "train.ipynb"])
def test_lsfs_signal_at_the_time_limit_cuts_the_job_off(install, name):
    server = install(LSF)
    Path("train.py").write_text(SCRIPT)
    notebooks.write(Path("train.ipynb"), ["open('training', 'w').close(); import time; time.sleep(100)"])
    submission, first, second = submit(name)
    run_until_signalled(server, first, "0:01 L")
    (record,) = submission.job_records()
    assert "reached its time limit. The next job goes on" in record.message
    assert not second.withdrawn and ThisJob(submission, second).begin("a new snapshot")


def test_the_same_signal_long_before_the_limit_is_only_passed_on(install):
    server = install(LSF)
    Path("train.py").write_text(SCRIPT)
    submission, first, second = submit("train.py")
    run_until_signalled(server, first, "0:50 L")
    assert submission.job_records()[0].outcome == "finished" and second.withdrawn
