"""After a fault, the same model and optimizer objects train on as one process would."""

import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import begin, by_rank, fails_on_ranks, on_ranks, stop

pytestmark = [pytest.mark.faults, pytest.mark.accelerator]

CAN_SHARD = torch_version() >= (2, 7)

SETUP = """
import copy
from torch import nn

fault = None
def trip(place):
    if place == fault and rank == 1:
        raise ValueError(f'fault in {place}')

class Trip(nn.Module):
    def forward(self, x):
        trip('forward')
        if x.requires_grad:
            x.register_hook(lambda grad: trip('backward'))
        return x.tanh()

def plain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Trip(), nn.Linear(8, 8), nn.Linear(8, 4)).to(device)

def build(kind):
    net = plain()
    if kind == 'ddp':
        return nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-4)
    if kind == 'tp':
        return parallelize_module(net, meshes[kind], {'0': ColwiseParallel(), '2': RowwiseParallel()})
    for part in (net[0], net[2], net):
        fully_shard(part, mesh=meshes[kind])
    return net

def step(model, optimizer, rows):
    optimizer.zero_grad()
    loss = model(data[rows]).square().mean()
    trip('before backward')
    loss.backward()
    trip('before step')
    optimizer.step()

def whole(model):
    return torch.cat([(p.full_tensor() if hasattr(p, 'full_tensor') else p).flatten() for p in model.parameters()])

data = torch.randn(8, 8, generator=torch.Generator().manual_seed(1)).to(device)
"""
SHARDING = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

line = init_device_mesh(device.type, (world_size,))
meshes = {'fsdp': line, 'tp': line, 'hybrid': init_device_mesh(device.type, (2, 2), mesh_dim_names=('copies', 'shards'))}
"""


@pytest.fixture
def lab(nb4):
    if by_rank(nb4, "'Trip' not in globals()")[0]:
        on_ranks(nb4, SETUP + SHARDING * CAN_SHARD)
    on_ranks(nb4, "fault = None")
    return nb4


def build(lab, kind, optimizer="torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"):
    if torch_version() < {"ddp": (2, 1), "tp": (2, 7)}.get(kind, (2, 9)):
        pytest.skip("this torch cannot shard a model so on the CPU")
    rows = "slice(None)" if kind == "tp" else "slice(rank, None, world_size)"
    on_ranks(lab, f"model = build({kind!r}); optimizer = {optimizer}; rows = {rows}")
    if kind == "tp":  # an accelerator's default would mix DTensors and plain tensors in one call
        on_ranks(lab, "optimizer.param_groups[0]['foreach'] = False")


def distance_from_one_process(lab, steps):
    code = f"""reference = plain(); alone = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
for _ in range({steps}): step(reference, alone, slice(None))"""
    on_ranks(lab, code)
    return max(by_rank(lab, "(whole(model) - whole(reference)).abs().max().item()"))


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "hybrid", "tp"])
def test_training_goes_on_after_a_fault_in_each_phase(lab, kind):
    build(lab, kind)
    # Tensor parallelism has no collective in backward here, so its peers would finish that step.
    places = ["forward"] if kind == "tp" else ["backward", "forward", "before backward"]
    for place in places * (2 if kind == "tp" else 1):
        cell = fails_on_ranks(lab, f"fault = {place!r}\nstep(model, optimizer, rows)")
        assert cell.error.startswith("Rank 1 raised ValueError") and f"fault in {place}" in cell.error
        assert "different steps" not in cell.error and "come apart" not in cell.error
        on_ranks(lab, "fault = None\nstep(model, optimizer, rows)")
    assert distance_from_one_process(lab, 2 if kind == "tp" else 3) < 1e-6


@pytest.mark.parametrize("kind", ["fsdp", "hybrid"])
def test_fsdp_is_reset_on_a_torch_that_has_no_call_for_it(lab, kind):
    if not (2, 9) <= torch_version() <= (2, 13):
        pytest.skip("the reset by hand is for earlier releases")
    on_ranks(
        lab, "from torch.distributed.fsdp import FSDPModule; call = vars(FSDPModule).get('reset_iter_state')"
    )
    on_ranks(lab, "if call: del FSDPModule.reset_iter_state")
    try:
        test_training_goes_on_after_a_fault_in_each_phase(lab, kind)
    finally:
        on_ranks(lab, "if call: FSDPModule.reset_iter_state = call")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_update_from_a_forgotten_forward_pass_is_right_or_refused(lab, kind):
    build(lab, kind)
    on_ranks(lab, "for _ in range(2): step(model, optimizer, rows)")
    fails_on_ranks(
        lab, "optimizer.zero_grad(); loss = model(data[rows]).square().mean(); assert rank; dist.barrier()"
    )
    is_taken = lab.run("%%distributed\nloss.backward(); optimizer.step()", check=False).ok
    on_ranks(lab, "step(model, optimizer, rows)")
    assert distance_from_one_process(lab, 3 + is_taken) < 1e-6


@pytest.mark.parametrize("absent", [0, 1, 2, 3])
def test_a_fault_while_ddp_regroups_its_gradients(lab, absent):
    # The second forward broadcasts a new layout of buckets, which reaches some ranks and not others.
    build(lab, "ddp")
    fails_on_ranks(
        lab, f"for turn in range(2): assert (turn, rank) != (1, {absent}); step(model, optimizer, rows)"
    )
    on_ranks(lab, "for _ in range(3): step(model, optimizer, rows)")
    assert distance_from_one_process(lab, 4) < 1e-6


def test_replicas_are_brought_back_in_step_and_the_user_is_told(lab):
    build(lab, "ddp", "torch.optim.Adam(model.parameters(), lr=0.1)")
    on_ranks(lab, "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch)")
    loop = "for _ in range(3): step(model, optimizer, rows); scheduler.step()"
    error = fails_on_ranks(lab, f"fault = 'before step'\n{loop}").error
    assert "replicas of `model` had come apart" in error and "from rank 0 to rank 1." in error
    on_ranks(lab, f"fault = None\n{loop}")
    state = "(whole(model).tolist(), scheduler.last_epoch, [s['exp_avg'].tolist() for s in optimizer.state.values()])"
    replicas = by_rank(lab, state)
    assert replicas[0][1] == 4 and all(replica == replicas[0] for replica in replicas)


def test_a_half_done_step_is_never_the_source(lab):
    code = """class Torn(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]['params']:
            p.data -= 0.1 * p.grad
            assert rank != 0"""
    on_ranks(lab, code)
    build(lab, "ddp", "Torn(model.parameters(), lr=0.1)")
    assert "from rank 1 to rank 0." in fails_on_ranks(lab, "step(model, optimizer, rows)").error
    assert distance_from_one_process(lab, 1) < 1e-6


@pytest.mark.parametrize("kind", ["fsdp", "hybrid", "tp"])
def test_no_shard_takes_a_step_that_one_rank_misses(lab, kind):
    build(lab, kind)
    error = fails_on_ranks(
        lab, "fault = 'before step'\nfor _ in range(2): step(model, optimizer, rows)"
    ).error
    assert "different steps" not in error and by_rank(lab, "len(optimizer.state)") == [0] * 4
    on_ranks(lab, "fault = None\nstep(model, optimizer, rows)")
    assert distance_from_one_process(lab, 1) < 1e-6


def test_a_typo_between_forward_and_backward_disturbs_nothing(lab):
    build(lab, "ddp")
    on_ranks(lab, "loss = model(data[rows]).square().mean()")
    fails_on_ranks(lab, "loss.bakward()")
    on_ranks(lab, "loss.backward(); optimizer.step()")
    assert distance_from_one_process(lab, 1) < 1e-6


def test_stop_in_a_training_loop_leaves_equal_replicas(lab):
    build(lab, "ddp", "torch.optim.Adam(model.parameters())")
    for _ in range(3):
        stop(lab, begin(lab, "while True: step(model, optimizer, rows)"))
        replicas = by_rank(
            lab, "(whole(model).tolist(), [s['step'].item() for s in optimizer.state.values()])"
        )
        assert all(replica == replicas[0] for replica in replicas)


def test_an_fsdp_that_is_wrong_on_gloo_is_refused(lab):
    if not (2, 6) <= torch_version() < (2, 9) or by_rank(lab, "dist.get_backend()")[0] != "gloo":
        pytest.skip("this FSDP is sound, or missing")
    assert "use torch 2.9" in fails_on_ranks(lab, "ezpz.wrap_model(plain(), use_fsdp=True)").error
    code = "from torch.distributed.fsdp import fully_shard; model = plain(); fully_shard(model)"
    assert "use torch 2.9" in fails_on_ranks(lab, code).error
    assert by_rank(lab, "type(model[0].weight).__name__") == ["Parameter"] * 4
