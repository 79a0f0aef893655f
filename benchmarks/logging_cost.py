"""What a call of `ezpz.log` costs, in a short run and in a long one."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Row, ezpz_notebook

LOG = "ezpz.log(loss=0.5, accuracy=0.9, lr=0.001, dt=0.01, norm=float(step))"


def log() -> Iterator[Row]:
    calls, rounds = 20_000, 500
    reduce_four = "[dist.all_reduce(torch.ones(5)) for _ in range(4)]"
    with ezpz_notebook() as ours:
        ours.on_ranks(f"import timeit\nfor step in range(100): {LOG}")
        # The whole cell is timed, so gathering, writing the run and drawing are all paid for.
        pairs = [
            (
                ours.on_ranks(f"for step in range({calls}): {LOG}") / calls,
                ours.on_ranks(f"for step in range({rounds}): {reduce_four}") / rounds,
                ours.pulled(f"timeit.timeit(lambda: {LOG}, number={calls})") / calls,
            )
            for _ in range(5)
        ]
    whole, theirs, call = (1e6 * median(times) for times in zip(*pairs))
    yield Row("`ezpz.log` with five scalars", call, "µs", "four all_reduces", theirs, "≤ 0.02")
    yield Row("The same, until written and drawn", whole, "µs", "four all_reduces", theirs)


def long_run() -> Iterator[Row]:
    figures: dict[int, list[tuple[float, float]]] = {100_000: [], 1_000_000: []}
    for _ in range(3):
        for steps, found in figures.items():
            with ezpz_notebook() as ours:
                ours.on_ranks(f"for step in range(100): {LOG}")  # the first chart also loads plotly
                ours.browser_bytes = 0
                seconds = ours.on_ranks(f"for step in range({steps}): {LOG}")
                found.append((1e6 * seconds / steps, ours.browser_bytes / seconds / 1000))
    short, long = ([median(values) for values in zip(*found)] for found in figures.values())
    yield Row("1,000,000 logged steps: time a step", long[0], "µs", "100,000 steps", short[0], "≤ 1")
    yield Row("1,000,000 logged steps: to the browser", long[1], "kB/s", "100,000 steps", short[1], "≤ 1")
