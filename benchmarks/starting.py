"""From nothing to the first training step: its time, and the memory of the processes that it leaves."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.bench import MB, Row, ezpz_notebook, px_notebook, under_mpiexec

_TURNS = 5
_FIRST_STEP = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(2, 8)).sum().backward()
optimizer.step()
"""
_REPORT = """
stepped = __import__("time").time()
dist.barrier()
memory = torch.tensor(__import__("psutil").Process().memory_full_info().pss)
dist.all_reduce(memory)
if rank == 0: print(stepped, memory.item())
"""
_LARGE_MODEL = """
import time
layers = [torch.nn.Linear(2500, 2500) for _ in range(8)]  # 200 MB
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.{optimizer}(model.parameters(), lr=1e-3)
def step_seconds():
    model(torch.ones(2500)).sum().backward()
    dist.barrier()
    began = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - began
step_seconds();
"""


def _bare(ranks: int) -> tuple[float, float]:
    """Return the seconds to the first step, and the megabytes of the ranks then."""
    began = time.time()
    stepped, memory = map(float, under_mpiexec(_FIRST_STEP + _REPORT, ranks).split()[-2:])
    return stepped - began, memory / MB


def _ours(ranks: int) -> tuple[float, float, float]:
    """Return the same for all processes but the kernel, and the seconds from `restart` to that step."""
    with ezpz_notebook(ranks) as notebook:
        seconds = notebook.start_seconds + notebook.on_ranks(_FIRST_STEP)
        memory = sum(process.memory_full_info().pss for process in notebook.helpers())
        again = notebook.timed("%ezpz_cluster restart") + notebook.on_ranks(_FIRST_STEP)
    return seconds, memory / MB, again


def _px_seconds() -> float:
    with px_notebook() as notebook:
        return notebook.start_seconds + notebook.on_ranks(_FIRST_STEP)


def startup() -> Iterator[Row]:
    bare = "bare `mpiexec`"
    turns = [(*_ours(2), *_bare(2), _px_seconds()) for _ in range(_TURNS)]
    seconds, memory, again, bare_seconds, bare_memory, px_seconds = map(median, zip(*turns))
    yield Row("2 ranks, `%load_ext` to the first step", seconds, "s", bare, bare_seconds, "≤ 1.1")
    yield Row("2 ranks, `%load_ext` to the first step", seconds, "s", "`%%px`", px_seconds, "≤ 0.5")
    yield Row("2 ranks, `restart` to that step", again, "s", bare, bare_seconds, "≤ 0.4")
    yield Row("2 ranks, memory (PSS)", memory, "MB", bare, bare_memory)

    turns = [(*_ours(8), *_bare(8)) for _ in range(_TURNS)]
    seconds, memory, again, bare_seconds, bare_memory = map(median, zip(*turns))
    yield Row("8 ranks, `%load_ext` to the first step", seconds, "s", bare, bare_seconds, "≤ 0.4")
    yield Row("8 ranks, `restart` to that step", again, "s", bare, bare_seconds)
    yield Row("8 ranks, memory (PSS)", memory, "MB", bare, bare_memory, "≤ 0.5")


def first_step() -> Iterator[Row]:
    for optimizer in ("SGD", "AdamW"):
        with ezpz_notebook() as notebook:
            notebook.on_ranks(_LARGE_MODEL.format(optimizer=optimizer))
            cells = [notebook.pulled("[step_seconds() for _ in range(4)]") for _ in range(7)]
        first = 1000 * median(steps[0] for steps in cells)
        later = 1000 * median(seconds for steps in cells for seconds in steps[1:])
        yield Row(f"A cell's first step of {optimizer}", first, "ms", "a later one", later, "≤ 2")
