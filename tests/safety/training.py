"""A tutorial's loop that logs nothing, with ways to make a rank get a signal at a chosen step."""

from ezpz_nb.snapshot import folders
from tests.notebook.helpers import by_rank, on_ranks

SET_UP = """
import os, signal, time
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

def build(shard):
    global model, opt, loader, done
    torch.manual_seed(0)
    data = torch.randn(80, 8)
    net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8)).to(device)
    model = ezpz.wrap_model(net, use_fsdp=shard, dtype="fp32")
    opt, done = torch.optim.AdamW(model.parameters(), 0.01), 0
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    torch.manual_seed(1 + rank)

def meet(step):
    '''A test makes the files `go` and `signal-RANK-STEP`. Until `go`, the loop is slow.'''
    if not os.path.exists("go"):
        time.sleep(pace)
    if os.path.exists(file := f"signal-{rank}-{step}"):
        numbers = open(file).read().split()
        open(file, "w").write(" ".join(numbers[1:]))
        if numbers:
            os.kill(os.getpid(), int(numbers[0]))

def weights():
    state = model.state_dict().values()
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in state]
"""
LOOP = """
for epoch in range(10):
    loader.sampler.set_epoch(epoch)
    for x in loader:
        x = x.to(device)
        opt.zero_grad()
        (model(x) - x).square().mean().backward()
        opt.step()
        done += 1
        meet(done)
"""


def prepare(kernel, shard=False, pace=0.1, set_up=""):
    """Build a model, and return the weights that an unbroken loop gives it."""
    on_ranks(kernel, f"{SET_UP}\n{set_up}\npace = 0; build({shard})\n{LOOP}")
    expected = by_rank(kernel, "weights(), done")
    on_ranks(kernel, f"pace = {pace}; build({shard})")
    return expected


def outcome(kernel):
    return by_rank(kernel, "weights(), done")


def plan_signals(folder, rank, step, *numbers):
    (folder / f"signal-{rank}-{step}").write_text(" ".join(str(int(number)) for number in numbers))


def saved(folder, reason=None):
    found = folders.listed(parent=folder / folders.DEFAULT_PARENT)
    return [each for each in found if reason in (None, each.reason)]
