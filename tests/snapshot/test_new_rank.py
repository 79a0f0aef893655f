"""The rank that replaces a dead one can train, with no snapshot."""

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks
from tests.snapshot import resizing
from tests.snapshot.test_into import IMPORT, begin_with

pytestmark = [pytest.mark.restarts, pytest.mark.timeout(400)]

KILL = "__import__('os').kill(__import__('os').getpid(), 9)"
TUTORIAL = """
import os, argparse, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from ezpz_nb import get_torch_device
torch.manual_seed(0)
args = argparse.Namespace(epochs=4, me=dist.get_rank(), device=str(get_torch_device()))
is_main, criterion = args.me == 0, nn.MSELoss()
data = TensorDataset(torch.arange(16.0)[:, None])
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=2, sampler=sampler)
net = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(args.device))
opt = torch.optim.SGD(net.parameters(), 1e-4)
epoch, losses = 0, []
def who():
    return args.me, is_main
def train(dies=None):
    global epoch
    while epoch < args.epochs:
        sampler.set_epoch(epoch); seen = []
        for (x,) in loader:
            loss = criterion(net(x.to(args.device)), x.to(args.device))
            opt.zero_grad(); loss.backward(); opt.step(); seen += x.flatten().tolist()
        epoch += 1; losses.append(loss.item())
        if epoch == 2 and args.me == dies:
            os.kill(os.getpid(), 9)
    return seen
"""


def said_of(text, words):
    return next((line for line in text.splitlines() if words in line), "")


@pytest.mark.accelerator
@pytest.mark.parametrize("dead, as_script", [(1, False), (0, True)])
def test_a_tutorials_loop_goes_on(own_kernel, tmp_path, dead, as_script):
    if as_script:
        (tmp_path / "job.py").write_text(f"{TUTORIAL}\ntrain({dead})")
    begin_with(own_kernel, 2, tmp_path, "" if as_script else TUTORIAL)
    fails_on_ranks(own_kernel, "%run job.py" if as_script else f"train({dead})")
    said = own_kernel.run("%ezpz_cluster restart --keep-variables").text
    assert "`epoch`" in said_of(said, "Set since") and "`criterion`" not in said, said
    assert by_rank(own_kernel, "(epoch, who())") == [(2, (0, True)), (2, (1, False))]
    first, second = by_rank(own_kernel, "train()")
    assert sorted(first + second) == [*range(16)]
    assert len(set(by_rank(own_kernel, "net.module.weight.item()"))) == 1


def test_what_differed_is_never_taken_from_a_peer(own_kernel, tmp_path):
    code = """
part = torch.full((99,), rank); same = torch.ones(3); grows = {'tensor': torch.zeros(99)}
huge, huge_part = torch.ones(5_000_000), torch.ones(5_000_000) * rank
torch.manual_seed(rank); apart = torch.nn.Linear(2, 2); apart_opt = torch.optim.SGD(apart.parameters(), 1)
total = torch.tensor([rank + 0.5]); writer = torch.nn.Linear(1, 1) if rank == 0 else None
only_there = 1; history = ezpz.History(); history.update({'x': 1});"""
    begin_with(own_kernel, 2, tmp_path, code)
    own_kernel.run("pushed = 7\n%ezpz_push pushed")
    on_ranks(own_kernel, "grows['tensor'] += rank")
    on_ranks(own_kernel, "only_there = 2", "--ranks 0")
    for _ in range(2):  # the second time, the variables have come from a restore
        fails_on_ranks(own_kernel, f"late = rank\nrank and {KILL}; dist.barrier()")
        said = own_kernel.run("%ezpz_cluster restart --keep-variables").text
        lost = ("part", "grows", "huge_part", "apart", "apart_opt", "late")
        assert all(f"`{name}`" in said_of(said, "Lost there") for name in lost), said
        assert by_rank(own_kernel, f"[name for name in {lost} if name in globals()]")[1] == []
        assert "`huge`" in said_of(said, "in a sample")
        assert by_rank(own_kernel, "(same.sum().item(), len(huge), pushed, only_there)") == [
            (3, 5_000_000, 7, 2),
            (3, 5_000_000, 7, 1),
        ]
        assert by_rank(own_kernel, "(total.item(), writer is None)") == [(0.5, False), (1.5, True)]
        on_ranks(own_kernel, "history.update({'x': 2});")
    assert by_rank(own_kernel, "len(history.to_dataframe())")[0] == 3


REPLICATED = [kind for kind in ("hybrid", "fsdp1_hybrid", "deepspeed0") if kind in resizing.KINDS]


@pytest.mark.skipif(not REPLICATED, reason="needs torch 2.9, or DeepSpeed")
def test_whole_replicas_of_sharded_models_stand_in(own_kernel, tmp_path):
    begin_with(own_kernel, 4, tmp_path, f"{IMPORT}runs = [Run(kind).train(1) for kind in {REPLICATED}]")
    for number, dead in enumerate([(1,), (0, 1)]):
        dying = f"for run in runs: run.train(1)\nruns[0].train(1, lambda: (dist.barrier(), rank in {dead} and {KILL}, dist.barrier()))"
        fails_on_ranks(own_kernel, dying)
        said = own_kernel.run("%ezpz_cluster restart --keep-variables").text
        assert "got code and replicated training state" in said and "go back" not in said, said
        steps = 3 + 2 * number
        on_ranks(own_kernel, "for run in runs: run.train(1)")
        expected = by_rank(own_kernel, f"Run('single').train({steps}).probe()")[0]
        for own in by_rank(own_kernel, "[(run.done, run.probe()) for run in runs]"):
            assert own == [(steps, pytest.approx(expected, abs=1e-5))] * len(REPLICATED)
    fails_on_ranks(own_kernel, f"rank in (1, 3) and {KILL}; dist.barrier()")
    if "hybrid" in REPLICATED:
        assert "no other rank has a copy" in own_kernel.fail("%ezpz_cluster restart --keep-variables").error
