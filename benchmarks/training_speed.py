"""Training steps that log, against bare ranks that do not: their rate, and where their CPU time goes."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Row, ezpz_notebook, under_mpiexec

_TURNS = 9
_SECONDS = 3
_DDP = """
import time
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512),
                        torch.nn.ReLU(), torch.nn.Linear(512, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(256, 256), torch.randint(10, (256,))
"""
_FSDP2 = """
import time
from torch import nn
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
model = nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(4)])
for part in (*model, model):
    fully_shard(part)
optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(64, 256)
"""
LOOPS = {  # each model, with its loss
    "DDP": (_DDP, "torch.nn.functional.cross_entropy(model(x), y)"),
    "FSDP2": (_FSDP2, "model(x).square().mean()"),
}
_TRAIN = """
import resource
def counters():
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    return torch.tensor([time.perf_counter(), time.thread_time(), time.process_time(), faults], dtype=float)
def train(steps):
    began = counters()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = {loss}
        loss.backward()
        optimizer.step()
        {log}
    per_step = (counters() - began) / steps
    dist.all_reduce(per_step)
    return (per_step / world_size).tolist()
train(50);
"""


def _compare(name: str) -> Iterator[Row]:
    model, loss = LOOPS[name]
    logged = model + _TRAIN.format(loss=loss, log="ezpz.log(loss=loss, lr=0.01)")
    plain = model + _TRAIN.format(loss=loss, log="pass")
    ours, bare, kernel_seconds, steps = [], [], [], 0
    for _ in range(_TURNS):  # in turns, since the machine's speed drifts
        with ezpz_notebook() as notebook:
            notebook.on_ranks(logged)
            steps = steps or round(_SECONDS / notebook.pulled("train(100)")[0])
            before = sum(notebook.process.cpu_times()[:2])
            ours.append(notebook.pulled(f"train({steps})"))
            kernel_seconds.append((sum(notebook.process.cpu_times()[:2]) - before) / steps)
        printed = under_mpiexec(f"{plain}\nfigures = train({steps})\nif rank == 0: print(figures)")
        bare.append(ast.literal_eval(printed))

    def figures(runs: list[list[float]]) -> list[float]:
        rows = [(1 / wall, 1000 * main, 1000 * (total - main), faults) for wall, main, total, faults in runs]
        return [median(column) for column in zip(*rows)]

    measures = [
        ("steps a second, logging each", "/s", "≥ 0.97"),
        ("CPU time of a step on a rank's main thread", "ms", ""),
        ("on its other threads", "ms", ""),
        ("page faults in a step", "", ""),
    ]
    for (measure, unit, target), mine, theirs in zip(measures, figures(ours), figures(bare)):
        yield Row(f"{name}: {measure}", mine, unit, "bare `mpiexec`", theirs, target)
    yield Row(f"{name}: CPU time of a step in the kernel", 1000 * median(kernel_seconds), "ms")


def training() -> Iterator[Row]:
    for name in LOOPS:
        yield from _compare(name)
