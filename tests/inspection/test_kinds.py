"""Each way to spread a model over four ranks, against the same model in one process."""

import importlib.util
import re

import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import fails_on_ranks, on_ranks

pytestmark = [
    pytest.mark.restarts,
    pytest.mark.timeout(300),
    pytest.mark.skipif(torch_version() < (2, 9), reason="torch's own sharding is wrong or missing on CPUs"),
]
DEEPSPEED = [f"deepspeed{stage}" for stage in (1, 2, 3) if importlib.util.find_spec("deepspeed")]
KINDS = ["zero", "tp", "hybrid", "fsdp2+tp", "fsdp1", "fsdp1-hybrid", "pipeline", *DEEPSPEED]
WHOLE_WEIGHTS = ("zero", "deepspeed1", "deepspeed2")

# All ranks get the same batch, so that the mean of their gradients is that of one process.
COMMON = """
import torch
from torch import nn
class Root(nn.Module):
    floor = 2.0
    def forward(self, x):
        return (x.tanh() + self.floor).sqrt()
def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), Root(), nn.Linear(16, 5), *[nn.Linear(5, 5) for _ in range(3)])
x = torch.linspace(-1, 1, 20).view(4, 5)
"""
SPREAD = """
from torch.distributed import fsdp, pipelining
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import init_device_mesh, parallel
row, grid = init_device_mesh('cpu', (4,)), init_device_mesh('cpu', (2, 2), mesh_dim_names=('dp', 'tp'))

def spread(kind):
    global model, opt, root, schedule
    model = make(); root = model[1]
    if 'tp' in kind:
        plan = {'0': parallel.ColwiseParallel(), '2': parallel.RowwiseParallel()}
        parallel.parallelize_module(model, row if kind == 'tp' else grid['tp'], plan)
    if kind in ('hybrid', 'fsdp2+tp'):
        for part in (model[0], model[2], model):
            fsdp.fully_shard(part, mesh=grid if kind == 'hybrid' else grid['dp'])
    elif kind == 'fsdp1':
        model = fsdp.FullyShardedDataParallel(model, device_id=device)
    elif kind == 'fsdp1-hybrid':
        groups, strategy = (grid.get_group('tp'), grid.get_group('dp')), fsdp.ShardingStrategy.HYBRID_SHARD
        model = fsdp.FullyShardedDataParallel(model, groups, strategy, device_id=device, use_orig_params=True)
    elif kind == 'pipeline':
        model = model[:3] if rank == 0 else model[2 + rank : 3 + rank]
        stage = pipelining.PipelineStage(model, rank, 4, device)
        schedule = pipelining.ScheduleGPipe(stage, 1, loss_fn=lambda y, _: y.square().mean())
    elif kind == 'zero':
        model = nn.parallel.DistributedDataParallel(model)
    opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam) if kind == 'zero' else torch.optim.Adam(model.parameters(), foreach=False)
    if kind.startswith('deepspeed'):
        from ezpz_nb.dist.frameworks import start_deepspeed
        zero = {'stage': int(kind[-1]), 'reduce_bucket_size': 600}
        zero.update({'param_persistence_threshold': 0} if kind == 'deepspeed3' else {})
        config = {'train_micro_batch_size_per_gpu': 4, 'zero_optimization': zero, 'gradient_clipping': 0}
        model = start_deepspeed().initialize(model=model, optimizer=opt, config=config)[0]

def backward():
    if kind == 'pipeline':
        opt.zero_grad(); schedule.step(*[x] * (rank == 0), target=x if rank == 3 else None)
    elif kind.startswith('deepspeed'):
        model.backward(model(x).square().mean())
    else:
        opt.zero_grad(); model(x).square().mean().backward()

def update():
    (model if kind.startswith('deepspeed') else opt).step()
"""
ROWS = "{n: (*s, a, b) for n, s, a, b in view.table[['name', 'shape', 'norm', 'grad_norm']].values.tolist()}"
EXPECTED = "{n: (*p.shape, p.norm().item(), p.grad.norm().item()) for n, p in plain.named_parameters()}"


@pytest.fixture(scope="module")
def four(own_kernel):
    own_kernel.run("%ezpz_cluster start -n 4")
    on_ranks(own_kernel, COMMON + SPREAD)
    own_kernel.run(f"{COMMON}\nplain = make(); plain(x).square().mean().backward()")
    return own_kernel


def across(kernel):
    kernel.run("table = %ezpz_whos model opt")
    return kernel.value("dict(zip(table['name'], table.across_ranks))")


@pytest.mark.parametrize("kind", KINDS)
def test_shapes_and_norms_are_those_of_the_whole(four, kind):
    on_ranks(four, f"kind = {kind!r}; spread(kind); backward()")
    for name in ("model", "schedule") if kind == "pipeline" else ["model"]:
        four.run(f"view = %ezpz_inspect {name}")
        assert four.value(ROWS) == {
            name: pytest.approx(row, rel=1e-4) for name, row in four.value(EXPECTED).items()
        }
        assert four.value("''.join(view.table.note)") == ""
    if kind not in ("pipeline", "deepspeed3"):
        four.run("%ezpz_pull model")
        assert four.value("all(map(torch.equal, model.parameters(), plain.parameters()))")
        assert four.value("model(x).tolist()") == four.value("plain(x).tolist()")
    elif kind == "deepspeed3":
        four.run("%ezpz_pull dict(model.module.named_parameters()) as weights")
        assert four.value("all(torch.equal(weights[name], each) for name, each in plain.named_parameters())")

    on_ranks(four, "update()")
    assert across(four) == {"model": "same" if kind in WHOLE_WEIGHTS else "sharded", "opt": "sharded"}
    four.run("state = %ezpz_inspect opt\nview = %ezpz_inspect model")
    moments = four.value("float(state.table[state.table['name'].str.endswith('exp_avg')].norm.pow(2).sum())")
    assert moments == pytest.approx(
        sum((row[-1] / 10) ** 2 for row in four.value(EXPECTED).values()), rel=1e-3
    )
    assert four.value("view.memory.optimizer.tolist()") == four.value("state.memory.optimizer.tolist()")
    assert four.value("int(view.memory.optimizer.min())") > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_is_found_where_it_began(four, kind):
    on_ranks(four, f"kind = {kind!r}; spread(kind)\nfor _ in range(3): backward(); update()", "--find-nan")
    four.run("before = %ezpz_inspect model")
    source = 0 if kind == "pipeline" else 2
    error = fails_on_ranks(
        four, f"root.floor = -2 if rank == {source} else 2; backward(); update()", "--find-nan"
    ).error
    assert error.startswith(f"Rank {source} raised NotFiniteError") and error.count("raised") == 1
    assert "sqrt gave NaN in the forward pass" in error and re.search(r"module: model\.1 \(Root\)", error)
    four.run("after = %ezpz_inspect model")
    assert four.value("after.table.norm.tolist()") == four.value("before.table.norm.tolist()")
    on_ranks(four, "root.floor = 2; backward(); update()")


def test_copies_of_a_shard_are_compared(four):
    on_ranks(four, "kind = 'hybrid'; spread(kind); model[0].bias.detach().to_local().add_(rank == 3)")
    assert across(four)["model"] == "differs"
    assert "replicas differ: 1 | 3" in four.run("%ezpz_inspect model").text


def test_what_is_left_after_a_death_is_shown_and_pulled(four):
    kinds = "for kind in ('hybrid', 'fsdp1', 'fsdp2+tp'): spread(kind); globals()[kind[:5]] = model"
    on_ranks(four, kinds)
    dies = "import os; fsdp2[2].register_forward_pre_hook(lambda *_: os._exit(1) if rank == 1 else None, prepend=True)"
    sharding = "torch.distributed.tensor"
    on_ranks(
        four,
        f"counts = {sharding}.distribute_tensor(torch.arange(8), {sharding}.init_device_mesh('cpu', (4,)), [{sharding}.Shard(0)])",
    )
    fails_on_ranks(four, f"{dies}; fsdp2(x)")  # the others are in mid-step, with some parameters gathered
    assert four.run("%ezpz_pull hybri").text == ""  # rank 3 has the same shards
    assert four.value("all(map(torch.equal, hybri.parameters(), plain.parameters()))")
    assert re.search(r"(?s)hybri +sharded.*Rank 1 \(dead\) is left out", four.run("%ezpz_whos").text)

    text = four.run("%ezpz_pull fsdp2 --rank 2").text
    assert "`fsdp2` is not whole: rank 1 (dead)" in text and "fsdp2.0.weight[8:12, 0:5]" in text
    assert four.value("fsdp2[0].weight.isnan().all(1).nonzero().flatten().tolist()") == [8, 9, 10, 11]
    assert four.value("torch.equal(fsdp2[0].weight[12:], plain[0].weight[12:])")
    assert "fsdp1.0.weight.flatten()[68:80]" in four.run("%ezpz_pull fsdp1").text
    assert four.value("sum(int(each.isnan().sum()) for each in fsdp1.parameters())") == 68
    assert "missing: [8:12, 0:5]" in four.run("view = %ezpz_inspect fsdp2\nview").text
    assert four.value("bool(view.table.norm.isna()[0])")
    assert "not every rank can help" in four.fail("%ezpz_pull fsdp2[0].weight.sum() as total").error
    assert "int64 has no NaN" in four.fail("%ezpz_pull counts").error
