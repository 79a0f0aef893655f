"""Snapshots of what lives on an accelerator, restored by other processes and on other devices."""

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks
from tests.support.devices import DEVICE, needs_accelerator, needs_simulated

pytestmark = [pytest.mark.accelerator, needs_accelerator]
TRAINING = """
import os
from torch import nn
torch.manual_seed(0)
model = ezpz.wrap_model(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2)), use_fsdp={sharded})
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
def train(steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(3, 4, device=device)).square().mean()
        loss.backward(); optimizer.step(); losses.append(loss.item())
    return losses
train(3);
"""
# What bitsandbytes does for a paged optimizer, with a list in place of the driver's managed memory.
BITSANDBYTES = """
import types, torch
manager = types.SimpleNamespace(paged_tensors=[])
GlobalPageManager = types.SimpleNamespace(get_instance=lambda: manager)
managed = []
def get_paged(*shape, dtype, device):
    made = torch.zeros(shape, dtype=dtype)
    made.is_paged, made.page_deviceid = True, device.index
    managed.append(made.data_ptr())
    return made
"""


@pytest.fixture
def lab(own_kernel, tmp_path):
    own_kernel.run(f"%cd -q {tmp_path}")
    yield own_kernel
    own_kernel.run("%ezpz_cluster stop")


@pytest.mark.parametrize("sharded", [False, True])
def test_new_processes_train_on_bit_for_bit(lab, sharded):
    lab.run("%ezpz_cluster start -n 2")
    on_ranks(lab, TRAINING.format(sharded=sharded))
    lab.run("%ezpz_cluster save")
    expected = by_rank(lab, "train(3)")
    lab.run("%ezpz_cluster restart\n%ezpz_cluster restore")
    assert by_rank(lab, "train(3)") == expected
    if sharded:
        assert by_rank(lab, "model._get_fsdp_state()._comm_ctx.all_gather_stream.priority") == [-1, -1]


@pytest.mark.parametrize("backend", ["", pytest.param("--env SIM_UNKNOWN_BACKEND=1", marks=needs_simulated)])
def test_the_rank_that_replaces_a_dead_one_trains_on_its_own_device(lab, backend):
    started = lab.run(f"%ezpz_cluster start -n 2 {backend}").text
    assert ("cannot abort simccl collectives" in started) == bool(backend)
    on_ranks(lab, TRAINING.format(sharded=False) + "before = model.module[0].weight.tolist()")
    lab.run("%ezpz_pull before")
    fails_on_ranks(lab, "if rank == 1: os.kill(os.getpid(), 9)\ntrain(3)")
    lab.run("%ezpz_cluster restart --keep-variables", timeout=100)
    assert by_rank(lab, "model.module[0].weight.tolist()") == [lab.value("before")] * 2
    assert by_rank(lab, "{int(state['step']) for state in optimizer.state.values()}") == [{3}] * 2
    assert by_rank(lab, "model.device_ids == [device.index] == [model.output_device]") == [True] * 2
    on_ranks(lab, "train(2)")
    first, second = by_rank(lab, "model.module[0].weight.tolist()")
    assert first == second != lab.value("before")


@needs_simulated
def test_an_update_waits_for_its_collectives_also_where_they_cannot_be_aborted(lab):
    lab.run("%ezpz_cluster start -n 2 --env SIM_UNKNOWN_BACKEND=1")
    code = """import os
weight = torch.ones(2, device=device, requires_grad=True)
optimizer = torch.optim.Adam([weight], 0.1)
def step(): weight.grad = torch.ones_like(weight); dist.all_reduce(weight.grad); optimizer.step()
step()"""
    on_ranks(lab, code)
    fails_on_ranks(lab, "if rank == 1: os.kill(os.getpid(), 9)\nstep()")
    lab.run("%ezpz_cluster restart --keep-variables", timeout=100)
    text = on_ranks(
        lab, "print(int(optimizer.state[weight]['step']), round(weight[0].item(), 3))", "--ranks 0"
    ).text
    assert text.endswith("1 0.9\n")


@needs_simulated
@pytest.mark.parametrize("sharded", [False, True])
def test_a_snapshot_moves_to_another_device(lab, sharded):
    lab.run("%ezpz_cluster start -n 1 --env TORCH_DEVICE=sim:3")
    on_ranks(lab, TRAINING.format(sharded=sharded) + "draws = torch.Generator(device).manual_seed(1)")
    lab.run("%ezpz_cluster save")
    next_steps = "(train(2), torch.rand(2, generator=draws, device=device).tolist())"
    expected = by_rank(lab, next_steps)
    lab.run("%ezpz_cluster restart --reset-flags -n 1\n%ezpz_cluster restore")
    assert by_rank(lab, next_steps) == expected
    assert by_rank(lab, "torch.sim.touched()") == [[0]]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_snapshot_moves_to_the_cpu(lab, sharded):
    lab.run("%ezpz_cluster start -n 2")
    on_ranks(lab, TRAINING.format(sharded=sharded) + "model.eval(); x = torch.ones(1, 4, device=device)")
    expected = by_rank(lab, "model(x).tolist()")
    lab.run("%ezpz_cluster save\n%ezpz_cluster restart --device cpu\n%ezpz_cluster restore")
    assert by_rank(lab, "model(x).flatten().tolist()") == [
        pytest.approx(each[0], abs=1e-4) for each in expected
    ]
    on_ranks(lab, "model.train(); train(2)")
    assert by_rank(lab, "{each.device.type for each in model.parameters()}") == [{"cpu"}] * 2
    assert by_rank(lab, f"torch.{DEVICE}.is_initialized()") == [False] * 2
    if sharded:
        assert by_rank(lab, "model[0].weight.device_mesh.device_type") == ["cpu"] * 2


def test_streams_events_and_special_memory_keep_their_kind(lab, tmp_path):
    (tmp_path / "bitsandbytes").mkdir()
    (tmp_path / "bitsandbytes/functional.py").write_text(BITSANDBYTES)
    lab.run("%ezpz_cluster start -n 2")
    code = """from bitsandbytes import functional
module = getattr(torch, device.type)
urgent, usual, timer = module.Stream(priority=-1), module.current_stream(), module.Event(enable_timing=True)
pinned, plain = torch.arange(3.0).pin_memory(), torch.ones(2)
state = {'state1': functional.get_paged(2, 3, dtype=torch.uint8, device=device).fill_(7)}"""
    on_ranks(lab, code)
    lab.run("%ezpz_cluster save\n%ezpz_cluster restart\n%ezpz_cluster restore")
    code = """assert (urgent.priority, urgent.device, usual) == (-1, device, module.current_stream())
later = module.Event(enable_timing=True)
timer.record(); later.record(); module.synchronize()
assert timer.elapsed_time(later) >= 0
assert (pinned.is_pinned(), plain.is_pinned(), pinned.tolist()) == (True, False, [0, 1, 2])
paged = state['state1']
assert (paged.data_ptr(), paged.page_deviceid, paged.sum()) == (*functional.managed, device.index, 42)"""
    on_ranks(lab, code)
    lab.run("%ezpz_pull state")
    assert lab.value("(vars(state['state1']), state['state1'].sum().item())") == ({}, 42)
