"""Start-up, a trivial cell, memory, idle CPU and growth, against `%%px` and the floor."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.bench import (
    FIRST_COLLECTIVE,
    Notebook,
    Row,
    bare_start_seconds,
    ezpz_notebook,
    px_notebook,
    under_mpiexec,
)

MB = 1e6

_BARE_REST = f"""{FIRST_COLLECTIVE}
import psutil, time
time.sleep(3)
before = time.process_time()
time.sleep(20)
percent = 5 * (time.process_time() - before)
sums = torch.tensor([psutil.Process().memory_full_info().pss, percent], dtype=torch.float64)
dist.all_reduce(sums)
if rank == 0: print(*sums.tolist())"""


def startup() -> Iterator[Row]:
    ours, px, bare = [], [], []
    for _ in range(5):
        for times, contender in ((ours, ezpz_notebook), (px, px_notebook)):
            with contender() as notebook:
                times.append(notebook.start_seconds)
        bare.append(bare_start_seconds())
    measure = "`%load_ext` to the first all_reduce"
    yield Row(measure, median(ours), "s", "`%%px`", median(px), "≤ 0.5")
    yield Row(measure, median(ours), "s", "bare `mpiexec`", median(bare), "≤ 1.3")


def cell() -> Iterator[Row]:
    runs = []
    for _ in range(5):
        with ezpz_notebook() as ours, px_notebook() as px:
            rounds = [(ours.on_ranks("pass"), px.on_ranks("pass"), ours.timed("pass")) for _ in range(300)]
        runs.append([1000 * median(times) for times in zip(*rounds)])
    mine, theirs, local = sorted(runs, key=lambda run: run[0] / run[2])[2]
    yield Row("A trivial cell", mine, "ms", "`%%px`", theirs, "≤ 1.0")
    yield Row("A trivial cell", mine, "ms", "a local cell", local, "≤ 1.5")


def _at_rest(notebook: Notebook) -> tuple[float, float]:
    """Return the megabytes outside the kernel, and the percentage of a core that all processes use."""
    processes, seconds = [notebook.process, *notebook.helpers()], 20
    time.sleep(3)
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(seconds)
    used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    return sum(process.memory_full_info().pss for process in processes[1:]) / MB, 100 * used / seconds


def rest() -> Iterator[Row]:
    with ezpz_notebook() as ours:
        memory, cpu = _at_rest(ours)
    with px_notebook() as px:
        their_memory, their_cpu = _at_rest(px)
    bare_memory, bare_cpu = map(float, under_mpiexec(_BARE_REST).split()[-2:])
    yield Row("Memory outside the kernel (PSS)", memory, "MB", "`%%px`", their_memory, "≤ 0.75")
    yield Row("Memory outside the kernel (PSS)", memory, "MB", "bare ranks", bare_memory / MB)
    yield Row("Idle CPU, kernel included", cpu, "% of a core", "`%%px`", their_cpu, "≤ 1% of a core")
    yield Row("Idle CPU, kernel included", cpu, "% of a core", "bare ranks", bare_cpu)


def growth() -> Iterator[Row]:
    with ezpz_notebook() as ours:
        processes = [ours.process, *ours.helpers()]
        before = [process.memory_info().rss for process in processes]
        for count in range(10_000):
            ours.on_ranks(f"x = {count}")
        kernel, *others = [(process.memory_info().rss - old) / MB for process, old in zip(processes, before)]
    with ezpz_notebook() as local:
        old = local.process.memory_info().rss
        for count in range(10_000):
            local.timed(f"x = {count}")
        floor = (local.process.memory_info().rss - old) / MB
    yield Row("Growth over 10,000 cells: the kernel", kernel, "MB", "local cells", floor, "< 20 MB")
    yield Row("Growth over 10,000 cells: any other process", max(others), "MB", target="< 20 MB")
