"""Compares forked ranks with plain ones. The tests on one host and on several both use it."""

import re

from tests.notebook.helpers import CLUSTER, by_rank, descendants, is_alive, on_ranks

PORTRAIT = """
import gc, locale, multiprocessing, os, random, re, resource, signal, socket, sys, threading, warnings
import numpy, psutil
import torch._dynamo  # a plain rank has it from its first optimizer on
from mpi4py import MPI

GLIBCS_OWN = 0b11 << 31  # the signals 32 and 33, which no program can use
opened = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
portrait = {
    "host": socket.gethostname(),
    "environment": dict(os.environ),
    "directory": os.getcwd(),
    "CPU mask": sorted(os.sched_getaffinity(0)),
    "limits": {name: resource.getrlimit(n) for name, n in vars(resource).items() if name.startswith("RLIMIT_")},
    "threads": (torch.get_num_threads(), torch.get_num_interop_threads(), threading.active_count()),
    "signals": [int(status[name], 16) & ~GLIBCS_OWN for name in ("SigBlk", "SigIgn", "SigCgt")],
    "handlers": {int(n): getattr(signal.getsignal(n), "__qualname__", None) for n in signal.Signals},
    "umask": status["Umask"],
    "priority": os.nice(0),
    "cgroup": open("/proc/self/cgroup").read(),
    "input": os.readlink("/proc/self/fd/0"),
    "open descriptors": sorted(re.sub(r".*deleted.*|mpich_.*|cluster-.*|[0-9]+", "", each) for each in opened if not each.startswith("/proc/")),
    "Unix sockets": len(psutil.Process().net_connections("unix")),
    "import path": [re.sub(r"/tmp\\w{8}$", "", each) for each in sys.path],  # older torch adds a temporary folder
    "Python": (sys.argv, sys.stdout.encoding, locale.setlocale(locale.LC_ALL), gc.isenabled()),
    "warnings": sorted(map(repr, warnings.filters)),
    "MPI": (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(rank + 1)),
}
everyone_has_it = dist.barrier(async_op=True)
while not everyone_has_it.is_completed():
    MPI.COMM_WORLD.iprobe()  # over libfabric, what this rank has sent moves only during its calls of MPI
draws = [torch.rand(1, dtype=torch.float64).item(), numpy.random.rand(), random.random()]
draws += [torch.initial_seed(), bytes(multiprocessing.current_process().authkey).hex()]
"""
# Their values name a launch's port, job step, process or temporary folder.
OF_ONE_LAUNCH = re.compile(
    r"MASTER_PORT|EZPZ_NB_RENDEZVOUS|EZPZ_NB_MPI_PID|OMPI_ARGV|PMI_JOBID|SLURM_(STEP_?ID|TASK_PID|\w+_PORT)"
)


def how_ranks_started(kernel):
    """Return what the event log says of the latest launch, with a line for each way."""
    latest = kernel.value(f"str({CLUSTER}.logs())").rpartition("launching")[2]
    return re.findall(r"ranks? [0-9, and-]+: ((?:not )?forked.*)", latest)


def server_of(kernel):
    forked = [each for each in descendants(kernel) if is_alive(each) and "--fork-server" in each.cmdline()]
    (server,) = [each for each in forked if each.parent() not in forked]
    return server


def _portraits(kernel):
    on_ranks(kernel, PORTRAIT)
    portraits = by_rank(kernel, "portrait")
    for portrait in portraits:
        for name, value in portrait.pop("environment").items():
            portrait[f"${name}"] = bool(value) if OF_ONE_LAUNCH.fullmatch(name) else value
    return portraits


def assert_forked_ranks_are_like_plain_ones(kernel, flags):
    kernel.run(f"%ezpz_cluster restart --reset-flags {flags} --no-fork", timeout=150)
    assert how_ranks_started(kernel) == ["not forked, since --no-fork was given"]
    plain = _portraits(kernel)
    draws = []
    for command in (f"restart --reset-flags {flags}", "restart"):  # the second may use the server again
        kernel.run(f"%ezpz_cluster {command}", timeout=150)
        ways = how_ranks_started(kernel)
        assert ways and all(way.startswith("forked") for way in ways), ways
        for ours, theirs in zip(_portraits(kernel), plain):
            differences = {
                name: (ours.get(name), theirs.get(name))
                for name in {*ours, *theirs}
                if ours.get(name) != theirs.get(name)
            }
            assert not differences, differences
        draws += by_rank(kernel, "draws")
    for of_one_generator in zip(*draws):
        assert len(set(of_one_generator)) == 2 * len(plain)
