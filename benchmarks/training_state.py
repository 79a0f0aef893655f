"""What right training state costs: the vote before a sharded update, and the recovery of a deep model."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Row, ezpz_notebook, under_mpiexec

SHARDED = """
import time
from torch import nn
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
model = nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(4)])
for part in (*model, model):
    fully_shard(part)
optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(64, 256)

def speed(steps):
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return steps / (time.perf_counter() - began)
speed(20);
"""
MEASURE = "result = speed(150)\nif rank == 0: print(result)"

DEEP = """
net = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(1000)])
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters())

def step(fails=False):
    optimizer.zero_grad()
    model(torch.ones(8)).sum().backward()
    assert not fails
    optimizer.step()
step(); step()
"""


def agreement() -> Iterator[Row]:
    ours, theirs = [], []
    for _ in range(9):  # in turns, since the machine's speed drifts
        with ezpz_notebook() as notebook:
            notebook.on_ranks(SHARDED)
            ours.append(float(notebook.kernel.run(f"%%distributed\n{MEASURE}").text.split()[-1]))
        theirs.append(float(under_mpiexec(SHARDED + MEASURE)))
    yield Row("FSDP2 steps a second, median of 9", median(ours), "/s", "`mpiexec`", median(theirs), "≥ 0.95")


def deep_model() -> Iterator[Row]:
    seconds = []
    with ezpz_notebook() as notebook:
        notebook.on_ranks(DEEP)
        for _ in range(5):
            began = time.perf_counter()
            error = notebook.kernel.fail("%%distributed\nstep(fails=rank == 1)\ndist.barrier()").error
            seconds.append(time.perf_counter() - began)
            assert "come apart" in error
        yield Row("1,000 layers: a step, its error, and the copy", max(seconds), "s", target="≤ 2 s")
        idle = median(notebook.on_ranks("pass") for _ in range(20))
        yield Row("A trivial cell beside that model", 1000 * idle, "ms")
