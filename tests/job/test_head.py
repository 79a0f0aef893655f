"""The head process and its lease, with sleeping programs in place of a launcher and a controller."""

import contextlib
import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest
import zmq

from ezpz_nb.daemons import programs
from ezpz_nb.daemons.children import Orders
from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.daemons.wire import LOOPBACK, Client, ContactLost
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers import scheduler_named
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.system.processes import end_process_tree
from tests.notebook.helpers import assert_all_end, eventually, is_alive

SLEEP = ["sleep", "600"]


def orders(keep_seconds=0, launcher=SLEEP):
    return Orders([(launcher, dict(os.environ))], SLEEP, SLEEP, keep_seconds)


def new_folder(path):
    path.mkdir()
    return ClusterDir(path)


class Job:
    """A head that was started as a job's script starts it, after a set-up command that goes on running."""

    def __init__(self, path, scheduler):
        request = JobRequest.from_flags(time="10")
        BatchJob(path, scheduler_named(scheduler), request, "a test", str(path), {}).create_folder()
        self.folder = ClusterDir(path)
        command = programs.command("daemons.head", path, "--job")
        self.process = psutil.Popen(["sh", "-c", 'sleep 601 & exec "$@"', "sh", *command])
        self.clients = []

    def connect(self):
        eventually(self.folder.read_head_address)
        found = self.folder.read_head_address()
        self.clients.append(Client(LOOPBACK, found["port"], found["key"], heartbeats=True))
        return self.clients[-1]

    def launched(self):
        return [child for child in self.process.children() if child.cmdline() == SLEEP]


@pytest.fixture
def job(request, tmp_path):
    job = Job(tmp_path / "job", getattr(request, "param", "slurm"))
    yield job
    for client in job.clients:
        client.close()
    end_process_tree(job.process.pid)
    job.process.wait()


@pytest.fixture
def local(tmp_path):
    """A head beside this process, and its folder."""
    folder = new_folder(tmp_path / "cluster")
    with contextlib.closing(Head()) as head:
        head.start(folder)
        yield head, folder
        head.end_launch()


def test_a_job_outlives_its_launches_and_a_refused_kernel_but_not_its_own(job, tmp_path):
    kernel = job.connect()
    kernel.call("take_lease", os.getpid())
    (set_up,) = job.process.children()
    kernel.call("start_launch", first := new_folder(tmp_path / "first"), orders())
    launched = job.launched()

    refused = job.connect()
    with pytest.raises(UsageError):
        refused.call("ask_to_attach", first)
    refused.close()

    kernel.call("end_launch")
    assert len(launched) == 2 and not any(map(is_alive, launched)) and is_alive(set_up)
    with pytest.raises(StartError):
        kernel.call(
            "start_launch", new_folder(tmp_path / "second"), orders(launcher=[str(tmp_path / "none")])
        )
    kernel.call("start_launch", new_folder(tmp_path / "third"), orders())
    everything = [job.process, set_up, *job.launched()]
    kernel.close()
    assert_all_end(everything)
    assert len(everything) == 4 and not job.folder.read_head_address()


@pytest.mark.parametrize("job", ["lsf"], indirect=True)
def test_lsfs_signal_at_the_time_limit_ends_the_job_in_order(job, tmp_path):
    job.connect().call("start_launch", new_folder(tmp_path / "launch"), orders())
    everything = job.process.children()
    job.process.send_signal(signal.SIGUSR2)
    assert job.process.wait(20) == 0 and not job.folder.read_head_address()
    assert_all_end(everything)


def test_kernels_take_turns_to_attach_to_a_kept_job(job, tmp_path):
    kernel = job.connect()
    kernel.call("take_lease", os.getpid())
    kernel.call("start_launch", folder := new_folder(tmp_path / "launch"), orders(keep_seconds=600))
    folder.write_record({})
    first, second = job.connect(), job.connect()
    assert not first.call("is_waiting", folder)
    kernel.close()
    eventually(lambda: first.call("is_waiting", folder))
    eventually(lambda: len(job.launched()) == 3)  # with the caretaker
    assert folder.lease_end() and not folder.is_wanted()

    assert not first.call("ask_to_attach", folder) and folder.is_wanted()
    assert second.call("ask_to_attach", folder)
    first.close()
    eventually(lambda: not second.call("ask_to_attach", folder))
    second.call("take_lease", os.getpid())
    assert not second.call("is_waiting", folder) and not folder.lease_end()


def test_a_plan_has_only_the_latest_kernels_variables(job, tmp_path):
    def variables(**changes):
        options = LaunchOptions(1, launcher="none")
        return job.connect().call("plan", options, tmp_path, LOOPBACK, str(tmp_path), changes).commands[0].env

    changed = variables(SET_LATER="yes", EZPZ_NB_HOME=None)
    assert changed["SET_LATER"] == "yes" and "EZPZ_NB_HOME" not in changed
    unchanged = variables()
    assert "SET_LATER" not in unchanged and "EZPZ_NB_HOME" in unchanged


def test_a_head_beside_the_kernel_is_on_loopback_and_needs_its_private_key(local):
    head, folder = local
    _, (pid, _) = head.call("start_launch", folder, orders())
    sockets = psutil.Process(pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == [LOOPBACK]
    assert stat.S_IMODE((folder.path / "head.json").stat().st_mode) == 0o600
    wrong_key = zmq.curve_keypair()[0].decode()
    client = Client(LOOPBACK, folder.read_head_address()["port"], wrong_key, heartbeats=False)
    with contextlib.closing(client), pytest.raises(ContactLost):
        client.call("ping", seconds=5)
    head.call("ping")


def test_a_killed_head_takes_its_children_with_it_and_is_missed(local):
    head, folder = local
    _, (pid, _) = head.call("start_launch", folder, orders())
    process = psutil.Process(pid)
    children = process.children()
    assert not head.check()
    process.kill()
    assert_all_end([process, *children])
    assert head.check()


def test_a_head_whose_kernel_went_before_its_first_request_ends(tmp_path):
    folder = new_folder(tmp_path / "cluster")
    with psutil.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as kernel:
        folder.take_role("kernel", kernel)
        kernel.kill()
    subprocess.run(programs.command("daemons.head", folder.path), check=True, timeout=30)
    assert not folder.read_head_address()
