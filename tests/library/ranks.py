"""Real ranks that many tests share. `ranks.run(function, ...)` calls it on each rank, and lists the results.

Functions are sent by name, so the ranks may run another Python. Each rank runs this file as a module.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def environment(python=sys.executable, **extra):
    """The environment of a user who has activated the one that `python` belongs to."""
    python_path = [str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    return {
        **os.environ,
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(python_path),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        **extra,
    }


def end(process):
    """End a process that a test started, and its descendants."""
    try:
        family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
    except psutil.NoSuchProcess:
        family = []
    for member in family:
        try:
            member.kill()
        except psutil.NoSuchProcess:
            continue
    process.wait()


def run_command(argv, cwd, python=sys.executable, timeout=100, **env):
    """Return the exit status and the output."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            list(map(str, argv)),
            cwd=cwd,
            env=environment(python, **env),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            if process.poll() is None:
                end(process)
        log.seek(0)
        return status, log.read()


class Ranks:
    def __init__(self, size, python=sys.executable):
        self.size, self.python = size, str(python)
        self.process = None

    def run(self, function, *args, timeout=100, **kwargs):
        try:
            if self.process is None:
                self._start()
            for connection in self.connections:
                connection.send_bytes(pickle.dumps((function, args, kwargs), protocol=4))
            return self._collect(time.monotonic() + timeout)
        except BaseException:  # the ranks may be out of step now
            self.close(gently=False)
            raise

    def same(self, function, *args, **kwargs):
        """The result on which all ranks agree."""
        first, *others = self.run(function, *args, **kwargs)
        assert all(other == first for other in others), [first, *others]
        return first

    def output(self):
        return (self.folder / "log").read_text(errors="replace")

    def close(self, gently=True):
        if self.process is None:
            return
        for connection in self.connections:
            connection.close()
        try:
            self.process.wait(30 if gently else 0)
        except subprocess.TimeoutExpired:
            end(self.process)
        status = self.process.returncode
        output = self.output()
        self.process = None
        shutil.rmtree(self.folder)
        assert status == 0 or not gently, f"The ranks did not exit cleanly:\n{output[-3000:]}"

    def _start(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ranks", dir="/tmp"))  # a socket's path must be short
        self.connections = []
        address = str(self.folder / "socket")
        with Listener(address, backlog=self.size) as listener, open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                ["mpiexec", "-n", str(self.size), self.python, "-u", "-m", "tests.library.ranks", address],
                cwd=self.folder,
                env=environment(self.python),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            by_rank = {}
            while len(by_rank) < self.size:
                assert self.process.poll() is None, self.output()
                if wait([listener._listener._socket], 0.2):
                    connection = listener.accept()
                    by_rank[connection.recv()] = connection
        self.connections = [by_rank[rank] for rank in range(self.size)]

    def _collect(self, deadline):
        results = {}
        while len(results) < self.size:
            waiting = [connection for connection in self.connections if connection not in results]
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"The ranks hang:\n{self.output()[-3000:]}"
            for connection in ready:
                try:
                    ok, results[connection] = connection.recv()
                except EOFError:
                    ok, results[connection] = False, self.output()[-3000:]
                assert ok, f"On rank {self.connections.index(connection)}:\n{results[connection]}"
        return [results[connection] for connection in self.connections]


def refusal(function, *args, **kwargs):
    """The message of the EzpzError that the call raises."""
    from ezpz_nb import EzpzError

    try:
        function(*args, **kwargs)
    except EzpzError as error:
        return str(error)
    raise AssertionError("Nothing was refused.")


def _serve(address):
    import ezpz_nb

    connection = Client(address)
    connection.send(ezpz_nb.setup_torch(timeout=90))
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(request)
            ezpz_nb.setup_torch(tensor_parallel_size=1)
            connection.send((True, function(*args, **kwargs)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    _serve(sys.argv[1])
