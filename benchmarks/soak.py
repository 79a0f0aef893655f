"""Random faults and Stops in DDP and FSDP2 training, through a real kernel: `python -m benchmarks.soak`.

After each one the cell must have ended, the variables must be the same objects, and the model must equal
one process's after as many steps, unless the cell said that its shards stopped at different steps.
"""

from __future__ import annotations

import argparse
import os
import random
import time
from collections import Counter
from statistics import median

from benchmarks.bench import ezpz_notebook
from tests.support import devices
from tests.support.kernel import Cell, Kernel

PLACES = ("before forward", "forward", "before backward", "backward", "before step", "after step")

SETUP = """%%distributed
import time
from torch import nn
from torch.distributed.fsdp import fully_shard
torch.set_default_dtype(torch.float64)
fault, raised_at, turn = None, 0, 0
data = torch.randn(16, 32, generator=torch.Generator().manual_seed(1)).to(device)

def trip(place):
    global raised_at
    if (place, rank, turn) == fault:
        raised_at = time.time()
        raise ValueError('on purpose')

class Trip(nn.Module):
    def forward(self, x):
        trip('forward')
        x.register_hook(lambda grad: trip('backward'))
        return x.tanh()

def build(kind):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 128), Trip(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 32))
    net.to(device)
    if kind == 'ddp':
        net = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.05)
    elif kind == 'fsdp':
        for part in (net[0], net[2], net):
            fully_shard(part)
    return net, torch.optim.Adam(net.parameters(), lr=1e-4, eps=1e-3)

def step(model, optimizer, x):
    optimizer.zero_grad()
    trip('before forward')
    loss = (model(x) - x).square().mean()
    trip('before backward')
    loss.backward()
    trip('before step')
    optimizer.step()
    trip('after step')

def steps_of(optimizer):
    return {int(state['step']) for state in optimizer.state.values()} or {0}

def flat(tensors):
    return torch.cat([(t.full_tensor() if hasattr(t, 'full_tensor') else t).flatten() for t in tensors])

def state_of(model, optimizer):
    return flat([*model.parameters(), *(optimizer.state[p]['exp_avg'] for p in model.parameters())])
"""

TRAIN = "for turn in range(10**9): step(model, optimizer, data[rank::world_size])"

CHECK = """%%distributed
fault = None
assert kept == (id(model), id(optimizer), rank), 'a variable was lost'
counts = [None] * world_size
dist.all_gather_object(counts, steps_of(optimizer))
apart = len(set.union(*counts)) > 1
step(model, optimizer, data[rank::world_size])
if not apart:
    while steps_of(alone) != steps_of(optimizer):
        step(reference, alone, data)
    distance = (state_of(model, optimizer) - state_of(reference, alone)).abs().max()
    assert distance < 1e-9, f'silently off by {distance}'
"""


def _fault(kernel: Kernel, rng: random.Random, ranks: int) -> tuple[Cell, float]:
    fault = (rng.choice(PLACES), rng.randrange(ranks), rng.randrange(3))
    cell = kernel.fail(f"%%distributed\nfault = {fault}\n{TRAIN}")
    ended = time.time()
    assert cell.error.startswith(f"Rank {fault[1]} raised ValueError"), cell.text
    kernel.run(f"%ezpz_pull raised_at --rank {fault[1]}")
    return cell, ended - kernel.value("raised_at")


def _stop(kernel: Kernel, rng: random.Random, ranks: int) -> tuple[Cell, float]:
    cell = kernel.send(f"%%distributed\nprint('begun')\n{TRAIN}")
    kernel.wait_for_text(cell, "begun")
    time.sleep(rng.uniform(0, 0.1))
    began = time.time()
    kernel.interrupt()
    kernel.finish(cell)
    assert cell.reply["ename"] == "CellInterrupted", cell.text
    return cell, time.time() - began


def _soak(kernel: Kernel, rng: random.Random, ranks: int, kind: str, trials: int) -> str:
    tally: Counter[str] = Counter()
    seconds, fresh = [], True
    for _ in range(trials):
        if fresh or rng.random() < 0.25:  # the first iterations of a model have faults of their own
            kernel.run(
                f"%%distributed\nmodel, optimizer = build({kind!r}); reference, alone = build('plain')\n"
                "kept = (id(model), id(optimizer), rank)"
            )
        cell, took = rng.choice((_fault, _stop))(kernel, rng, ranks)
        seconds.append(took)
        checked = kernel.run(f"{CHECK}print(apart)", check=False)
        assert checked.ok, f"{cell.text}\n{checked.text}"
        fresh = "True" in checked.text
        assert not fresh or "different steps" in cell.error, f"Ranks came apart in silence:\n{cell.text}"
        tally.update(copied="come apart" in cell.error, told=fresh)
        kernel.cells.clear()
    return (
        f"| {kind} | {ranks} | {trials} | {tally['copied']} | {tally['told']} "
        f"| {median(seconds):.2f} s | {max(seconds):.2f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="in all, over both models and all sizes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    arguments = parser.parse_args()
    rng, trials = random.Random(arguments.seed), arguments.trials // (2 * len(arguments.ranks))
    os.environ.update(devices.variables())
    print("| Model | Ranks | Faults | Replicas copied | Shards reported apart | Median | Slowest |")
    print("|---|---|---|---|---|---|---|")
    for ranks in arguments.ranks:
        with ezpz_notebook(ranks) as notebook:
            notebook.kernel.run(SETUP, timeout=120)
            for kind in ("ddp", "fsdp"):
                print(_soak(notebook.kernel, rng, ranks, kind, trials), flush=True)


if __name__ == "__main__":
    main()
