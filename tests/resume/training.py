"""An ordinary training set-up for the ranks, with places at which it can be made to fail."""

import itertools

from tests.notebook.helpers import by_rank, on_ranks

SET_UP = """
import contextlib, itertools, os, random, time
import numpy as np
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

def trip(place):
    '''It keeps its count in `torch`, which is neither saved nor undone.'''
    time.sleep(torch.pace)
    if torch.fault[:2] == [place, rank] and count_down() == -1:
        raise ValueError("on purpose")

def count_down():
    torch.fault[2] -= 1
    return torch.fault[2]

class Noisy(torch.utils.data.Dataset):
    def __init__(self): self.rng = np.random.default_rng(0)
    def __len__(self): return 48
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() is None: trip("fetch")
        return torch.full([8], index / 48) + torch.rand(8) + random.random() + np.random.rand() + self.rng.random()

class Net(nn.Sequential):
    def forward(self, x):
        for layer in self: x = layer(x)
        trip("forward")
        return x

def build(shard=False, **options):
    global model, opt, schedule, loader, totals
    torch.manual_seed(0)
    net = Net(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 8)).to(device)
    model = ezpz.wrap_model(net, use_fsdp=shard, dtype="fp32")
    opt = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 20)
    torch.manual_seed(1 + rank); random.seed(rank); np.random.seed(rank)
    data = Noisy()
    loader = DataLoader(data, 4, **({"shuffle": True} if "num_workers" in options else {"sampler": DistributedSampler(data)}), **options)
    totals = []

def loss_of(x):
    x = x.to(device)
    return (model(x) - x).square().mean()

def outcome():
    state = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()]
    return [each.tolist() for each in state], totals, torch.rand(1).item()

torch.fault, torch.pace = [], 0
"""

EPOCHS = """
step = 0
for epoch in range(3):
    getattr(loader.sampler, "set_epoch", id)(epoch)
    total = torch.zeros((), device=device)
    for i, x in enumerate(tqdm(loader, disable=rank > 0)):
        is_last = i % 2 == 1
        trip("start")
        with contextlib.nullcontext() if is_last or not hasattr(model, "no_sync") else model.no_sync():
            loss = loss_of(x)
            total += loss.detach()
            trip("before backward")
            loss.backward()
        ezpz.log(loss=loss)
        if not is_last:
            continue
        trip("before step")
        opt.step()
        trip("after step")
        schedule.step()
        opt.zero_grad()
        step += 1
        dist.all_reduce(total)
        trip("end")
    with torch.no_grad():
        model.eval()
        for x in torch.ones(3, 2, 8):
            trip("evaluation")
            total += loss_of(x)
            dist.all_reduce(total)
        model.train()
    totals.append((step, total.item()))
"""
LOGGED = (
    "get_ipython().run_line_magic('ezpz_metrics', '--per-rank')[['step', 'rank', 'loss']].values.tolist()"
)


def unbroken(nb, build, loop=EPOCHS):
    """Run the loop, and return a function that checks that a later run has ended just like it."""
    on_ranks(nb, f"{SET_UP}\n{build}\n{loop}")
    rows = nb.value(LOGGED) if "ezpz.log" in loop else None
    expected = by_rank(nb, "outcome()")

    def check(story=""):
        found = nb.value(LOGGED) if rows else None
        assert found == rows, (
            story,
            [pair for pair in itertools.zip_longest(found, rows) if pair[0] != pair[1]],
        )
        assert by_rank(nb, "outcome()") == expected, story

    return check
