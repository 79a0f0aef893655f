"""What a trivial cell costs in time, and what many of them cost in memory."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks.bench import MB, Row, ezpz_notebook, px_notebook


def cell() -> Iterator[Row]:
    runs = []
    for _ in range(5):
        with ezpz_notebook() as ours, px_notebook() as px:
            rounds = [(ours.on_ranks("pass"), px.on_ranks("pass"), ours.timed("pass")) for _ in range(300)]
        runs.append([1000 * median(times) for times in zip(*rounds)])
    mine, theirs, local = sorted(runs, key=lambda run: run[0] / run[2])[2]
    yield Row("A trivial cell", mine, "ms", "`%%px`", theirs, "≤ 1.0")
    yield Row("A trivial cell", mine, "ms", "a local cell", local, "≤ 1.5")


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
