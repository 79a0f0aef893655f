"""Snapshots against torch.save and torch.load, and the way back from a dead rank."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Notebook, Row, ezpz_notebook
from benchmarks.transfers import peak_during

BYTES = 512 << 20
# Different on each rank, so that nothing is saved by storing it once.
MAKE = f"torch.manual_seed(rank); state = [torch.rand({BYTES // 4 // 128}) for _ in range(128)]"
SAVE = """import os
with open(f'{rank}.pt', 'wb') as file:
    torch.save(state, file); file.flush(); os.fsync(file.fileno())
del file"""

TRAINING = """import os
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
optimizer = torch.optim.Adam(model.parameters())
def step():
    optimizer.zero_grad(); model(torch.ones(1024)).sum().backward(); optimizer.step()
step()"""


def _ours(notebook: Notebook) -> tuple[float, float]:
    notebook.timed("!rm -rf kept *.pt")  # neither side pays for deleting the last round's files
    saving, save_peak = peak_during(notebook, "%ezpz_cluster save kept")
    notebook.on_ranks("del state")
    loading, load_peak = peak_during(notebook, "%ezpz_cluster restore kept")
    return saving + loading, max(save_peak, load_peak - BYTES) / BYTES


def _theirs(notebook: Notebook) -> float:
    saving = notebook.on_ranks(SAVE)
    notebook.on_ranks("del state")
    return saving + notebook.on_ranks("state = torch.load(f'{rank}.pt')")


def snapshot() -> Iterator[Row]:
    with ezpz_notebook() as notebook:
        notebook.on_ranks(MAKE)
        rounds = [(*_ours(notebook), _theirs(notebook)) for _ in range(5)]
    ours, peaks, theirs = zip(*rounds)
    yield Row("Save and restore 512 MB a rank", median(ours), "s", "torch", median(theirs), "≤ 1.5")
    yield Row("Extra peak memory", max(peaks), "× state", target="≤ 0.2 × state")


def dead_rank() -> Iterator[Row]:
    back, starts = [], []
    with ezpz_notebook() as notebook:
        notebook.on_ranks(TRAINING)
        for _ in range(3):
            notebook.kernel.fail("%%distributed\nif rank: os.kill(os.getpid(), 9)\nstep()")
            began = time.perf_counter()
            notebook.timed("%ezpz_cluster restart --keep-variables")
            notebook.on_ranks("step()")
            back.append(time.perf_counter() - began)
            notebook.timed("%ezpz_cluster stop")
            starts.append(notebook.timed("%ezpz_cluster start -n 2"))
            notebook.on_ranks(TRAINING)
    yield Row(
        "From a dead DDP rank to the next step", median(back), "s", "a start", median(starts), "≤ it + 3 s"
    )
