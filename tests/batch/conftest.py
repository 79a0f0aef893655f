"""A stand-in for Slurm's commands. Its jobs run only when a test runs their scripts."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from ezpz_nb.batch.submission import Submission
from ezpz_nb.cli import main
from ezpz_nb.daemons.cluster_dir import find_process
from ezpz_nb.job.batch import all_jobs
from ezpz_nb.session import kept
from tests.job.conftest import SCHEDULER_PREFIXES, Site

# A job is a file with its name, which holds its id and its state.
SBATCH = """
name=$(sed -n 's/^#SBATCH --job-name=//p')
id=$((101 + $(ls QUEUE | wc -l)))
[ -e QUEUE/../full-at-$id ] && { echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }
echo "$id|PENDING|5:00|N/A|Priority" > QUEUE/$name
echo $id
"""
SQUEUE = 'case "$2" in --name=*) cat QUEUE/${2#--name=} 2>/dev/null; true;; *) exit 1;; esac'
SCANCEL = 'echo $1 >> QUEUE/../cancelled; sed -i "s/^$1|[A-Z]*/$1|CANCELLED/" QUEUE/*'


class Queue:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def ezpz(self, *words):
        """Return the exit code, and all that was printed."""
        self._capsys.readouterr()
        try:
            code = main(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
        return code, "".join(self._capsys.readouterr())

    def submit(self, *words):
        code, said = self.ezpz("submit", *words)
        assert code == 0, said
        return Submission.open(Path(all_jobs()[-1].details["submission"]))

    def set_state(self, job, state):
        """With None, the scheduler has forgotten the job."""
        row = f"{job.job_id}|{state}|5:00|N/A|None\n" if state else ""
        (self.folder / "queue" / job.name).write_text(row)

    def cancelled(self):
        file = self.folder / "cancelled"
        return file.read_text().split() if file.exists() else []

    def run(self, job, until=lambda: False, timeout=100):
        """Return the exit code. Once `until` holds, the job's processes all vanish, as with their node."""
        self.set_state(job, "RUNNING")
        process, deadline = (
            psutil.Popen(["bash", job.folder / "job.sh"], stdin=subprocess.DEVNULL),
            time.time() + timeout,
        )
        try:
            while process.poll() is None and not until():
                assert time.time() < deadline, job.log.read_text()
                time.sleep(0.05)
        finally:
            own = [process, *process.children(recursive=True)] if process.poll() is None else []
            for head in filter(None, (find_process(each.record["supervisor"]) for each in kept.recorded())):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if own and head.cwd() == os.getcwd():
                        own += [head, *head.children(recursive=True)]  # or it would take a last save
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for each in own:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.send_signal(number)
            self.set_state(job, None)
        return process.wait()


@pytest.fixture
def queue(tmp_path, monkeypatch, capsys):
    site = Site(tmp_path)
    for folder in ("queue", "work"):
        (tmp_path / folder).mkdir()
    for name, script in (("sbatch", SBATCH), ("squeue", SQUEUE), ("scancel", SCANCEL)):
        site.program(name, script.replace("QUEUE", str(tmp_path / "queue")))
    for name in [name for name in os.environ if name.startswith(SCHEDULER_PREFIXES[:4])]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{site.environ['PATH']}:{os.environ['PATH']}")
    monkeypatch.setenv("EZPZ_NB_HOME", site.environ["EZPZ_NB_HOME"])
    monkeypatch.chdir(tmp_path / "work")
    return Queue(tmp_path, capsys)
