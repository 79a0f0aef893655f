"""The process that runs the cells of the notebook's own kernel. Rank 0 starts it, and is its only contact."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Any, NamedTuple

from ezpz_nb.job.launch.environment import drop_foreign_task, without_stale
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.session.execution.following import Environment
from ezpz_nb.system.lifetime import die_with_parent

if TYPE_CHECKING:
    from ezpz_nb.protocol.metrics import RunFile

CONNECTION_VARIABLE = "EZPZ_NB_KERNEL_FD"
# torch, its libraries or Python read these when they start, which is before the script's first cell.
_READ_EARLY = re.compile(
    r"\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK|\w+_NUM_THREADS|EZPZ_NB_INTERFACE|PYTHONHASHSEED"
    r"|(CUDA|NCCL|GLOO|CCL|OMP|MKL|LD|PYTORCH)_\w+|TORCH_(?!HOME|EXTENSIONS_DIR)\w+"
)


class KernelEnded(EzpzError):
    """The kernel's process has ended early, or has failed."""


class KernelSettings(NamedTuple):
    """What the ranks take over from the kernel before each cell."""

    cwd: str
    path: list[str]
    environment: dict[str, str | None]
    autoreload: None = None


class Kernel:
    """The kernel's own side."""

    def __init__(self) -> None:
        die_with_parent()
        descriptor = int(os.environ.pop(CONNECTION_VARIABLE))
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        sys.path[:], self.address = self.receive()
        self._variables_at_start = dict(os.environ)
        self._environment = Environment(os.environ)
        self.runs: list[RunFile] = []  # those that the ranks have logged, oldest first
        self.have_ranks_run = False
        self.cell = 0

    def send(self, value: Any) -> None:
        self._connection.send(value)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):  # rank 0 has failed, and reports why
            raise SystemExit(1) from None

    def meet(self) -> None:
        self.cell += 1
        sys.stdout.flush()
        self._environment.update(os.environ)
        self.send(KernelSettings(os.getcwd(), list(sys.path), self._environment.changes))
        self.runs += self.receive()

    def changed_too_late(self) -> list[str]:
        """Return the variables that the notebook's ranks would have read as they started."""
        changed = {name for name, _ in os.environ.items() ^ self._variables_at_start.items()}
        return sorted(filter(_READ_EARLY.fullmatch, changed))


class KernelProcess:
    """Rank 0's side."""

    def __init__(self, command: list[str], address: str | None) -> None:
        """`address` is this host's, if there are ranks on other hosts."""
        self._connection, kernels_end = Pipe()
        # Libraries must not take the kernel for one of the ranks.
        environ = without_stale(os.environ, job_variables=os.environ)
        drop_foreign_task(environ, rank=None, world_size=None)
        environ[CONNECTION_VARIABLE] = str(kernels_end.fileno())
        with kernels_end:
            self._process = subprocess.Popen(
                [sys.executable, *command], env=environ, pass_fds=[kernels_end.fileno()]
            )
        self.send((sys.path, address))

    def send(self, value: Any) -> None:
        with contextlib.suppress(OSError):  # the next `receive` says what has happened
            self._connection.send(value)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise self._failure() from None

    def wait(self) -> None:
        if self._process.wait():
            raise self._failure()

    def _failure(self) -> KernelEnded:
        code = self._process.wait()
        how = f"died of signal {-code}" if code < 0 else f"exited with code {code}"
        return KernelEnded(f"The process that runs the blocks under in_kernel() {how}, so the script ends.")
