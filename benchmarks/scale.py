"""Real worlds of 2, 8 and 32 ranks, and how soon each kind of fault is answered."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Notebook, Row, bare_start_seconds, ezpz_notebook

ERROR = "%%distributed\nif rank == 1: raise ValueError\ndist.barrier()"
BUSY_CELL = """import time
print('the same line')
for step in range(150):
    ezpz.log(loss=1 / (step + 1) + rank)
    time.sleep(0.02)"""


def _until_failure(notebook: Notebook, code: str) -> float:
    began = time.perf_counter()
    notebook.kernel.fail(code)
    return time.perf_counter() - began


def _until_stopped(notebook: Notebook, code: str) -> float:
    cell = notebook.kernel.send(f"%%distributed\nprint('begun')\n{code}")
    notebook.kernel.wait_for_text(cell, "begun")
    began = time.perf_counter()
    notebook.kernel.interrupt()
    notebook.kernel.finish(cell)
    return time.perf_counter() - began


def _start_seconds(ranks: int) -> float:
    with ezpz_notebook(ranks) as ours:
        return ours.start_seconds


def _figures(ranks: int) -> dict[tuple[str, str], float]:
    starts = [_start_seconds(ranks) for _ in range(2)]
    with ezpz_notebook(ranks) as ours:
        latency = 1000 * median(ours.on_ranks("pass") for _ in range(100))
        recovery = median(_until_failure(ours, ERROR) for _ in range(5))
        ours.on_ranks(BUSY_CELL)  # the first chart also sends plotly
        ours.browser_bytes = 0
        seconds = ours.on_ranks(BUSY_CELL)
        return {
            ("start-up", "s"): median([*starts, ours.start_seconds]),
            ("a trivial cell", "ms"): latency,
            ("recovery from an error", "s"): recovery,
            ("to the browser", "kB/s"): ours.browser_bytes / seconds / 1000,
        }


def scale() -> Iterator[Row]:
    base = _figures(2)
    for ranks in (8, 32):
        figures = _figures(ranks)
        floor = bare_start_seconds(ranks)
        yield Row(f"{ranks} ranks: start-up", figures["start-up", "s"], "s", "bare `mpiexec`", floor)
        for (name, unit), value in figures.items():
            target = "flat" if unit == "kB/s" else f"≤ {ranks // 2}"
            yield Row(f"{ranks} ranks: {name}", value, unit, "2 ranks", base[name, unit], target)


def faults() -> Iterator[Row]:
    with ezpz_notebook() as ours:
        yield Row(
            "One rank raises: until the cell ends",
            max(_until_failure(ours, ERROR) for _ in range(5)),
            "s",
            target="≤ 0.15 s",
        )
        for name, code in (
            ("in Python", "while True: pass"),
            ("asleep", "import time; time.sleep(600)"),
            ("deadlocked", "dist.recv(torch.ones(1), 1 - rank)"),
            ("printing a flood", "while True: print(rank)"),
        ):
            yield Row(f"Stop, {name}", max(_until_stopped(ours, code) for _ in range(5)), "s", target="≤ 2 s")
        began, cell = time.perf_counter(), ours.kernel.send("%%distributed\nif rank: dist.barrier()")
        ours.kernel.wait_for_text(cell, "waiting in barrier")
        yield Row("A hang: until it is explained", time.perf_counter() - began, "s", target="≤ 10 s")
        ours.kernel.interrupt()
        ours.kernel.finish(cell)
        kill = "%%distributed\nimport os\nif rank: os.kill(os.getpid(), 9)\ndist.barrier()"
        yield Row("A rank is killed: until the cell ends", _until_failure(ours, kill), "s", target="≤ 3 s")
