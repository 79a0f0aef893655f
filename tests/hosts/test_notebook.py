"""A real kernel that starts its ranks on two hosts."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hosts.lab import IN_A_STEP, SALLOC
from tests.hosts.notebook import assert_children_are_alone, count_ranks, kernel_on, train
from tests.notebook.forking import assert_forked_ranks_are_like_plain_ones
from tests.notebook.helpers import eventually

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(240)]

TWO_BY_TWO = [(host, local_rank, "10.44.0.11", True) for host in ("n1", "n2") for local_rank in (0, 1)]

# Prints the frames that cross a host's first cable until its input closes.
LISTENER = """
import select, socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
wire.bind(("eth0", 0))
print(flush=True)
frames = []
while wire in select.select([wire, sys.stdin], [], [])[0]:
    frames.append(wire.recv(2**17))
sys.stdout.buffer.write(b"".join(frames))
"""


def start(kernel, flags=""):
    return kernel.run(f"%ezpz_cluster start {flags}", timeout=150)


def allocate(lab, *flags):
    """Return the id of a job that outlives any kernel, and the variables that put a kernel in it."""
    granted = lab.run("login", "salloc", "--nodes=2", "--no-shell", *flags).stderr
    job = re.search(r"Granted job allocation ([0-9]+)", granted)[1]
    return job, {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "n[1-2]"}


def copies_on_cables(lab, kernel):
    """Push to all ranks, and return how often the variable went each way through each cable, if at all."""

    def counters():
        found = {}
        for host, pid in lab.pids.items():
            for name, *row in map(str.split, Path(f"/proc/{pid}/net/dev").read_text().splitlines()):
                if name in ("eth0:", "eth1:"):
                    found[f"{host} {name} in"], found[f"{host} {name} out"] = int(row[0]), int(row[8])
        return found

    make = "__import__('random').Random(0).randbytes(20_000_000)"
    before = counters()
    kernel.run(f"noise = {make}\n%ezpz_push noise")
    copies = {cable: round((count - before[cable]) / 20e6, 1) for cable, count in counters().items()}
    kernel.run(f"%distributed assert noise == {make}")
    return {cable: count for cable, count in copies.items() if count}


def test_a_push_crosses_each_cable_once_and_the_kernel_needs_only_the_heads_network(lab, tmp_path):
    with kernel_on(lab, "login", tmp_path) as kernel:
        start(kernel, "--hosts n1:2,n2:2 --interface eth1 --env EZPZ_NB_HEAD_ADDRESS=10.44.0.11")
        hops = ("login eth0: out", "n1 eth0: in", "n1 eth1: out", "n2 eth1: in")
        assert copies_on_cables(lab, kernel) == dict.fromkeys(hops, 1)
        kernel.run("%ezpz_cluster stop")
    lab.wait_until_idle()


@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
@pytest.mark.parametrize("step", [(), IN_A_STEP], ids=["salloc", "srun step"])
def test_two_nodes_with_two_gpus_each_train(lab, tmp_path, step, launcher):
    with kernel_on(lab, "login", tmp_path, *SALLOC, "--gres=gpu:2", "--time=90", *step) as kernel:
        start(kernel, "--launcher srun" if launcher == "srun" else "")
        assert train(kernel) == TWO_BY_TWO
        assert_children_are_alone(kernel)
        proxies = [words for words in lab.strays() if words[0].endswith("hydra_pmi_proxy")]
        assert len(proxies) == (0 if launcher == "srun" else 2)
        assert re.search(r"The job has 1:2\d:\d\d left", kernel.run("%ezpz_cluster status").text)
        kernel.run("%ezpz_cluster stop")
        lab.wait_until_idle(except_for=("ipykernel_launcher", "slurmstepd"))
    lab.wait_until_idle()


class TestAPbsNodefileOverSsh:
    """One cluster for all of these. The last test ends it."""

    @pytest.fixture(scope="class")
    @classmethod
    def kernel(cls, running_lab, tmp_path_factory):
        folder = tmp_path_factory.mktemp("pbs")
        (folder / "nodes").write_text("n1\nn1\nn2\nn2\n")
        env = {"PBS_JOBID": "5.pbs", "PBS_NODEFILE": str(folder / "nodes")}
        running_lab.set_own_address("n1", "127.0.1.1")
        with kernel_on(running_lab, "n1", folder, env=env) as kernel:
            start(kernel)
            yield kernel
        running_lab.reset()

    def test_trains(self, kernel):
        assert train(kernel) == TWO_BY_TWO

    def test_stop_frees_ranks_on_both_hosts(self, kernel):
        kernel.run("%distributed kept = rank")
        cell = kernel.send(
            "%%distributed\nimport time\nprint('in', rank)\ntime.sleep(600) if rank == 3 else dist.barrier()"
        )
        kernel.wait_for_text(cell, "in 3")
        kernel.interrupt()
        assert not kernel.finish(cell).ok
        assert count_ranks(kernel) == "4"
        kernel.run("%ezpz_pull kept --all")
        assert kernel.value("kept") == [0, 1, 2, 3]

    def test_an_error_on_the_other_host_frees_the_rest(self, kernel):
        cell = kernel.fail("%%distributed\n1 / (rank - 2)\ndist.barrier()")
        assert "ZeroDivisionError" in cell.error
        assert count_ranks(kernel) == "4"

    def test_variables_cross_hosts_and_nothing_of_the_controllers_is_readable(self, kernel, running_lab):
        command = [*running_lab.prefix("n2"), sys.executable, "-c", LISTENER]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
            listener.stdout.readline()
            kernel.run("data = ('CONFIDENTIAL', bytes(range(256)) * 40_000)\n%ezpz_push data")
            kernel.run("%distributed back = (rank, data); print('CONFIDENTIAL')")
            kernel.run("%ezpz_pull back --rank 3")
            kernel.run("%distributed ezpz.broadcast('sent by gloo'.upper())")
            frames, _ = listener.communicate()
        assert kernel.value("back == (3, data)")
        assert b"SENT BY GLOO" in frames
        assert b"CONFIDENTIAL" not in frames and bytes(range(256)) not in frames

    def test_a_push_begins_on_the_kernels_host(self, kernel, running_lab):
        assert copies_on_cables(running_lab, kernel) == {"n1 eth0: out": 1, "n2 eth0: in": 1}

    def test_a_killed_kernel_leaves_nothing_on_any_host(self, kernel, running_lab):
        kernel.run(
            "%distributed import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
        )
        kernel.send("import os; os.kill(os.getpid(), 9)")
        running_lab.wait_until_idle()


@pytest.mark.parametrize(
    "job, flags",
    [(SALLOC, "--ppn 1 --launcher srun"), ((), "--hosts n1:1,n2:1 --interface eth1")],
    ids=["srun", "ssh"],
)
def test_a_host_that_vanishes_mid_cell_is_reported(lab, tmp_path, job, flags):
    with kernel_on(lab, "login", tmp_path, *job) as kernel:
        start(kernel, flags)
        network = "10.45.0" if "eth1" in flags else "10.44.0"
        peers = "{c.raddr.ip[:7] for c in psutil.Process().net_connections('tcp4') if c.raddr}"
        kernel.run(f"%distributed import os, psutil; used = os.environ['MASTER_ADDR'], {peers}")
        kernel.run("%ezpz_pull used --rank 1")
        master, networks = kernel.value("used")
        assert master == f"{network}.11" and network in networks

        cell = kernel.send(
            "%%distributed\nimport time\nprint('looping')\nwhile True: dist.barrier(); time.sleep(0.1)"
        )
        kernel.wait_for_text(cell, "looping")
        lab.set_cable("n2", plugged=False)
        assert "rank 1 on n2" in kernel.finish(cell, timeout=60).error.lower()
        assert "alive" in kernel.run("%distributed --ranks 0 print('alive')").text
        kernel.run("%ezpz_cluster stop")
        lab.set_cable("n2", plugged=True)
    lab.wait_until_idle(timeout=60)


def test_failed_starts_are_named_long_before_the_time_out(lab, tmp_path):
    with kernel_on(lab, "login", tmp_path, *SALLOC) as kernel:
        error = kernel.fail("%ezpz_cluster start --ppn 1 --launcher srun --launcher-args=--mpi=none").error
        assert "Started 2 processes, but each is rank 0 of 1" in error and "--mpi=pmi2" in error
        assert "The host n9 is unknown" in kernel.fail("%ezpz_cluster start --hosts n1:1,n9:1").error
        lab.wait_until_idle(except_for=("ipykernel_launcher",))


@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
def test_a_cancelled_job_is_named_and_restart_refuses(lab, tmp_path, launcher):
    job, in_job = allocate(lab)
    with kernel_on(lab, "login", tmp_path, env=in_job) as kernel:
        start(kernel, f"--ppn 1 --launcher {launcher}")
        lab.run("login", "scancel", job)
        error = kernel.fail("%distributed import time; time.sleep(50)").error
        assert f"Slurm job {job} has finished" in error and "restart" not in error
        for cell in ("%distributed 1", "%ezpz_cluster restart", "%ezpz_cluster restart -n 2"):
            assert f"Slurm job {job} has finished" in kernel.fail(cell, timeout=20).error


def test_a_cluster_spans_a_heterogeneous_job(lab, tmp_path):
    job = ("salloc", "--quiet", "--nodelist=n1", "--gres=gpu:1", ":", "--nodelist=n2", "--gres=gpu:2")
    with kernel_on(lab, "login", tmp_path, *job, env={"TORCH_DEVICE": ""}) as kernel:
        assert "though there are GPUs: torch" in start(kernel).text
        assert [(host, local, agrees) for host, local, _, agrees in train(kernel)] == [
            ("n1", 0, True),
            ("n2", 0, True),
            ("n2", 1, True),
        ]
        kernel.run("%distributed gpus = os.environ['CUDA_VISIBLE_DEVICES']\n%ezpz_pull gpus --all")
        assert kernel.value("gpus") == ["0", "0,1", "0,1"]


def test_the_work_outlives_a_rank_and_the_job_and_moves_to_other_hosts(lab, tmp_path):
    where = "print(socket.gethostname(), shared.weight.sum().item())"
    job, in_job = allocate(lab, "--time=2")
    with kernel_on(lab, "login", tmp_path, env=in_job) as kernel:
        start(kernel, "--ppn 1 --launcher srun --keep 2")
        train(kernel)
        weights = kernel.run(f"%distributed --ranks 1 {where}").text.split()[-1]
        kernel.fail("%distributed rank and os.kill(os.getpid(), 9); dist.barrier()")
        started = kernel.run("%ezpz_cluster restart --keep-variables", timeout=150)
        assert "Rank 1 got code and replicated training state from rank 0" in started.text
        assert kernel.run(f"%distributed --ranks 1 {where}").text.split()[-2:] == ["n2", weights]
    eventually(lambda: list(tmp_path.glob("outputs/snapshots/*/snapshot.json")), 90)  # with no kernel
    with kernel_on(lab, "login", tmp_path, env=in_job) as kernel:
        assert "The job ends soon" in kernel.run("%ezpz_cluster attach").text
        kernel.run("%ezpz_cluster stop")
    lab.run("login", "scancel", job)
    lab.wait_until_idle()
    with kernel_on(lab, "login", tmp_path) as kernel:
        assert "ahead of its job's end" in start(kernel, "--hosts n2:1,n1:1").text
        kernel.run("%ezpz_cluster restore")
        assert kernel.run(f"%distributed --ranks 1 {where}").text.split()[-2:] == ["n1", weights]
        kernel.run("%distributed model(torch.ones(3)).sum().backward()")
        kernel.run("%ezpz_cluster stop")
    lab.wait_until_idle()


@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
def test_a_forked_rank_is_like_a_plain_one_in_a_job(lab, tmp_path, launcher):
    with kernel_on(lab, "login", tmp_path, *SALLOC, "--gres=gpu:2") as kernel:
        assert_forked_ranks_are_like_plain_ones(kernel, f"--launcher {launcher}")
        kernel.run("%ezpz_cluster stop")
        lab.wait_until_idle(except_for=("ipykernel_launcher", "slurmstepd"))
    lab.wait_until_idle()
