"""What a user waits for with 64, 256 and 1,024 stand-ins."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.bench import Notebook, Row, notebook_with
from benchmarks.stand_ins import replies

SIZES = (64, 256, 1024)
_REST_SECONDS, _OUTPUT_SECONDS = 20, 10
# Lets this machine take so many ranks, and sets the limit on open files that most systems give a login.
_PREPARE = """%load_ext ezpz_nb
import resource, ezpz_nb.job.launch.distribution
ezpz_nb.job.launch.distribution.BYTES_PER_RANK = 1
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))"""
_CHECKSUM = "__import__('zlib').crc32(data)"
_TROUBLE = re.compile("ezpz_nb:|repair failed|Stuck|left out")


class StandIns:
    """Each measure checks what the notebook shows, and returns its seconds."""

    def __init__(self, notebook: Notebook, size: int, launcher: Path) -> None:
        self.notebook, self.kernel, self.size, self._launcher = notebook, notebook.kernel, size, launcher

    def start(self) -> float:
        flags = f"-n {self.size} --device cpu --launcher {shlex.quote(str(self._launcher))}"
        return self._shows(
            f"%ezpz_cluster restart --reset-flags {flags}", f"Cluster ready: {self.size} ranks"
        )

    def cell(self) -> float:
        return self._shows("%distributed print('hello')", f"[0-{self.size - 1}] hello")

    def status(self) -> float:
        return self._shows("%ezpz_cluster status", f"Ranks: {self.size} idle.")

    def whos(self) -> float:
        return self._shows("%ezpz_whos", f"{self.size} versions")

    def inspect(self, model: str = "model") -> float:
        return self._shows(f"%ezpz_inspect {model}", f"{replies.TENSORS} tensors")

    def push(self) -> float:
        self.kernel.run("data = __import__('os').urandom(100_000)\n%distributed data = None")
        seconds = self._shows("%ezpz_push data", "")
        self.kernel.run(f"%distributed assert {_CHECKSUM} == {self.kernel.value(_CHECKSUM)}")
        return seconds

    def pull(self) -> float:
        seconds = self._shows("%ezpz_pull rank --all", "")
        assert self.kernel.value("rank") == list(range(self.size))
        return seconds

    def error(self) -> float:
        return self._shows("%distributed barrier() if rank != 1 else 1 / 0", "Rank 1 raised", ok=False)

    def stop(self) -> float:
        """One rank works, and the others wait for it."""
        return self._ended_by(self.kernel.interrupt, "Stopped. Variables are intact.")

    def hang(self) -> float:
        began, cell = time.perf_counter(), self.kernel.send("%distributed rank and barrier()")
        self.kernel.wait_for_text(cell, f"ranks 1-{self.size - 1}: waiting in barrier")
        seconds = time.perf_counter() - began
        self.kernel.interrupt()
        self.kernel.finish(cell)
        return seconds

    def output(self, text: str) -> tuple[float, float]:
        """Return the kernel's percent of a core, and the kB a second that reach the browser."""
        cell = self.kernel.send(f"%distributed chatter({text})")
        self.kernel.wait_for_text(cell, "step 1")
        began, before = time.perf_counter(), _cpu_seconds([self.notebook.process])
        self.kernel.wait_until(lambda: time.perf_counter() > began + _OUTPUT_SECONDS)
        used = _cpu_seconds([self.notebook.process]) - before
        sent = sum(len(json.dumps(message["content"])) for message in cell.messages)
        self.kernel.interrupt()
        assert "Stopped." in self.kernel.finish(cell).error
        return 100 * used / _OUTPUT_SECONDS, sent / 1000 / _OUTPUT_SECONDS

    def lose_ranks(self) -> float:
        return self._shows("%distributed die()", "No rank is left", ok=False)

    def lose_launcher(self) -> float:
        return self._ended_by(self._child("stand_ins.launcher").kill, "lost when the launcher was killed")

    def rest(self, seconds: float = _REST_SECONDS) -> float:
        """Return the percent of a core that the kernel, the head and the controller use."""
        processes = (self.notebook.process, self._child("head"), self._child("controller"))
        before = _cpu_seconds(processes)
        time.sleep(seconds)
        return 100 * (_cpu_seconds(processes) - before) / seconds

    def _child(self, module: str) -> psutil.Process:
        """The first of its name, which is the parent of any others."""
        return next(each for each in self.notebook.helpers() if each.cmdline()[2].endswith(module))

    def _shows(self, code: str, text: str, ok: bool = True) -> float:
        began = time.perf_counter()
        cell = self.kernel.run(code, check=False, timeout=100)
        seconds = time.perf_counter() - began
        assert cell.ok == ok and text in cell.text and not _TROUBLE.search(cell.text), cell.text
        return seconds

    def _ended_by(self, action: Callable[[], None], text: str) -> float:
        cell = self.kernel.send("%distributed print('begun'); barrier() if rank else sleep()")
        self.kernel.wait_for_text(cell, "begun")
        began = time.perf_counter()
        action()
        self.kernel.finish(cell)
        seconds = time.perf_counter() - began
        assert text in cell.error and not _TROUBLE.search(cell.text), cell.text
        return seconds


def _cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


@contextlib.contextmanager
def notebook_for(size: int) -> Iterator[StandIns]:
    with tempfile.TemporaryDirectory() as folder:
        launcher = Path(folder, "launcher")
        python = shlex.join([sys.executable, "-m", "benchmarks.stand_ins.launcher"])
        launcher.write_text(
            f'#!/bin/sh\ncd {shlex.quote(str(Path(__file__).parents[2]))}\nexec {python} "$@"\n'
        )
        launcher.chmod(0o700)
        with notebook_with("%%distributed", [_PREPARE], "%ezpz_cluster stop") as notebook:
            yield StandIns(notebook, size, launcher)


def _rows(ranks: StandIns) -> Iterator[tuple[str, float, str, str]]:
    def middle(measure: Callable[[], float], times: int = 5) -> float:
        return median(measure() for _ in range(times))

    yield "all registered", ranks.start(), "s", "≤ 30 s"
    yield "a trivial cell", middle(ranks.cell), "s", "≤ 1 s"
    yield "`status`", middle(ranks.status), "s", "≤ 1 s"
    yield "`%ezpz_whos`, which first imports pandas", ranks.whos(), "s", "≤ 1 s"
    yield "`%ezpz_whos` again", middle(ranks.whos), "s", "≤ 1 s"
    yield "`%ezpz_inspect` of replicas", middle(ranks.inspect, 3), "s", ""
    yield "`%ezpz_inspect` of shards", ranks.inspect("sharded"), "s", ""
    yield "a push of 100 kB", middle(ranks.push, 3), "s", ""
    yield "a pull of a number from each", middle(ranks.pull, 3), "s", ""
    yield "an error on one rank", middle(ranks.error, 3), "s", "≤ 5 s"
    yield "Stop", middle(ranks.stop, 3), "s", "≤ 5 s"
    yield "a hang, until it is explained", ranks.hang(), "s", ""
    for lines, text in (("equal lines", "'loss'"), ("lines of their own", "rank")):
        share, rate = ranks.output(text)
        yield f"printing {lines}: the kernel", share, "% of a core", ""
        yield f"printing {lines}: to the browser", rate, "kB/s", ""
    yield "at rest", ranks.rest(), "% of a core", "≤ 5%"
    yield "every rank is killed", ranks.lose_ranks(), "s", "≤ 3 s"
    ranks.start()
    yield "the launcher is killed", ranks.lose_launcher(), "s", "≤ 3 s"


def stand_ins() -> Iterator[Row]:
    for size in SIZES:
        with notebook_for(size) as ranks:
            for name, value, unit, target in _rows(ranks):
                yield Row(f"{size:,} stand-ins: {name}", value, unit, target=target)
