"""What `ezpz.log` and the live dashboard cost a training loop."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Row, ezpz_notebook, under_mpiexec

LOG = "ezpz.log(loss=0.5, accuracy=0.9, lr=0.001, dt=0.01, norm=float(step))"

MODEL = """
import time
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512),
                        torch.nn.ReLU(), torch.nn.Linear(512, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(256, 256), torch.randint(10, (256,))
def train(steps, log):
    began = time.perf_counter()
    for step in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        log(loss)
    return steps / (time.perf_counter() - began)
train(50, lambda loss: None)
"""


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


def training() -> Iterator[Row]:
    mine, bare = [], []
    for _ in range(7):
        with ezpz_notebook() as ours:
            ours.on_ranks(MODEL)
            mine.append(ours.pulled("train(1000, lambda loss: ezpz.log(loss=loss, lr=0.01))"))
        bare.append(
            float(
                under_mpiexec(
                    f"{MODEL}\nfigure = train(1000, lambda loss: None)\nif rank == 0: print(figure)"
                )
            )
        )
    yield Row(
        "DDP with the dashboard live", median(mine), "steps/s", "bare `mpiexec`", median(bare), "≥ 0.95"
    )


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
