"""Snapshots against torch's own saving and loading, and the way back from a dead rank."""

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

DUMP = """with open('texts.pkl', 'wb') as file:
    pickle.dump(texts, file); file.flush(); os.fsync(file.fileno())
del file"""

TRAINING = """import os
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
optimizer = torch.optim.Adam(model.parameters())
def step():
    optimizer.zero_grad(); model(torch.ones(1024)).sum().backward(); optimizer.step()
step()"""

SHARDED = """import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
model = torch.nn.Sequential(*(torch.nn.Linear({width}, {width}) for _ in range({layers})))
fully_shard(model, mesh=init_device_mesh('cpu', (world_size,)))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones({width})).sum().backward(); optimizer.step(); optimizer.zero_grad()
def state(): return dict(zip(('model', 'optimizer'), get_state_dict(model, optimizer)))"""
LOAD_CHECKPOINT = """loaded = state(); dcp.load(loaded, checkpoint_id='checkpoint')
set_state_dict(model, optimizer, model_state_dict=loaded['model'], optim_state_dict=loaded['optimizer'])
del loaded"""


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


def many_strings() -> Iterator[Row]:
    with ezpz_notebook(1) as notebook:
        notebook.on_ranks("import os, pickle\ntexts = [f'sample number {i}' for i in range(5_000_000)]")
        ours, theirs = [], []
        for _ in range(3):
            notebook.timed("!rm -rf kept texts.pkl")
            ours.append(peak_during(notebook, "%ezpz_cluster save kept"))
            theirs.append(peak_during(notebook, f"%%distributed\n{DUMP}"))
    (seconds, peak), (their_seconds, their_peak) = (map(median, zip(*each)) for each in (ours, theirs))
    yield Row("Save a list of 5 million strings", seconds, "s", "pickle.dump", their_seconds, "≤ 2")
    yield Row("Extra peak memory", peak / 1e6, "MB", "pickle.dump", their_peak / 1e6, "≤ 2")


def into() -> Iterator[Row]:
    """FSDP2 with Adam, from three ranks to two."""
    for label, width, layers in (("800 MB in 16 layers", 2048, 16), ("1,000 small layers", 32, 1000)):
        set_up = SHARDED.format(width=width, layers=layers)
        with ezpz_notebook() as notebook:
            notebook.timed("%ezpz_cluster restart -n 3")
            notebook.on_ranks(f"{set_up}\ndcp.save(state(), checkpoint_id='checkpoint')")
            notebook.timed("%ezpz_cluster save kept\n%ezpz_cluster restart -n 2")
            notebook.on_ranks(set_up)
            rounds = [
                (notebook.timed("%ezpz_cluster restore kept --into"), notebook.on_ranks(LOAD_CHECKPOINT))
                for _ in range(3)
            ]
        ours, theirs = map(median, zip(*rounds))
        yield Row(f"`restore --into`, {label}", ours, "s", "torch.distributed.checkpoint", theirs, "≤ 1")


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
