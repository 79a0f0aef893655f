"""What the benchmarks share: real kernels set up for each contender, and the rows of the report."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tests.support.kernel import Kernel

MB = 1e6
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))

JOIN_BY_HAND = """
import socket, torch, torch.distributed as dist
from mpi4py import MPI
rank, world_size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
port = MPI.COMM_WORLD.bcast(port)
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
"""
FIRST_COLLECTIVE = "dist.all_reduce(torch.ones(1))\n"


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    target: str = ""

    def markdown(self) -> str:
        against = f"{self.theirs:.4g} {self.unit} ({self.peer})" if self.theirs else ""
        ratio = f"{self.ours / self.theirs:.3g}" if self.theirs else ""
        return f"| {self.measure} | {self.ours:.4g} {self.unit} | {against} | {ratio} | {self.target} |"


HEADING = "| Measure | ezpz_nb | Against | Ratio | Target |\n|---|---|---|---|---|"


class Notebook:
    """A kernel, with the magic that runs a cell on its ranks."""

    def __init__(self, kernel: Kernel, magic: str) -> None:
        self.kernel = kernel
        self.magic = magic
        self.process = psutil.Process(kernel.value("__import__('os').getpid()"))
        self.start_seconds = 0.0
        self.browser_bytes = 0

    def timed(self, code: str) -> float:
        """Return the seconds from sending a cell until a front end would show it as done."""

        def count(message: dict) -> None:
            self.browser_bytes += len(self.kernel.client.session.pack(message["content"]))
            self.browser_bytes += sum(len(buffer) for buffer in message["buffers"])

        began = time.perf_counter()
        reply = self.kernel.client.execute_interactive(code, output_hook=count, timeout=900, allow_stdin=True)
        seconds = time.perf_counter() - began
        assert reply["content"]["status"] == "ok", reply["content"]
        return seconds

    def on_ranks(self, code: str) -> float:
        return self.timed(f"{self.magic}\n{code}")

    def pulled(self, expression: str) -> Any:
        """Evaluate an expression on the ranks, and return rank 0's value."""
        self.on_ranks(f"figure = {expression}")
        self.timed("%ezpz_pull figure")
        return self.kernel.value("figure")

    def helpers(self) -> list[psutil.Process]:
        return self.kernel.offspring(self.process.pid)


@contextlib.contextmanager
def notebook_with(magic: str, start: list[str], stop: str) -> Iterator[Notebook]:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        kernel = Kernel(folder, env={"EZPZ_NB_HOME": folder, "IPYTHONDIR": folder, "PATH": path})
        try:
            notebook = Notebook(kernel, magic)
            notebook.start_seconds = sum(map(notebook.timed, start))
            yield notebook
        finally:
            with contextlib.closing(kernel):
                kernel.interrupt()
                kernel.run(stop, check=False)


def ezpz_notebook(ranks: int = 2) -> contextlib.AbstractContextManager[Notebook]:
    first_collective = "%%distributed\ndist.all_reduce(torch.ones(1, device=device))"
    start = ["%load_ext ezpz_nb", f"%ezpz_cluster start -n {ranks}", first_collective]
    return notebook_with("%%distributed", start, "%ezpz_cluster stop")


def px_notebook() -> contextlib.AbstractContextManager[Notebook]:
    start = [
        "import ipyparallel\ncluster = ipyparallel.Cluster(engines='mpi', n=2)\n"
        "client = cluster.start_and_connect_sync(activate=True)",
        f"%%px\n{JOIN_BY_HAND}{FIRST_COLLECTIVE}",
    ]
    return notebook_with("%%px", start, "cluster.stop_cluster_sync()")


def under_mpiexec(code: str, ranks: int = 2) -> str:
    """Run code on bare ranks, and return what they print."""
    script = f"{JOIN_BY_HAND}{code}\nimport os; dist.barrier(); os._exit(0)"
    command = [MPIEXEC, "-n", str(ranks), sys.executable, "-u", "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=600).stdout


def bare_start_seconds(ranks: int = 2) -> float:
    began = time.time()
    report = f"{FIRST_COLLECTIVE}if rank == 0: print(__import__('time').time())"
    return float(under_mpiexec(report, ranks)) - began
