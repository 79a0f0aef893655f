"""The lines under the chart that say when a run is unwell, and their absence when it is well."""

import random
import re

import pytest

from ezpz_nb.session.faults.health import HealthCheck
from tests.notebook.helpers import CLUSTER, begin, eventually, on_ranks, stop
from tests.support import devices

SET_UP = """
import contextlib, time
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(rank)
net = DDP(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)).to(device))
opt = torch.optim.AdamW(net.parameters(), 1e-4)
def learn(model, steps=9, dtype=torch.float32):
    for _ in range(steps):
        opt.zero_grad(); model(torch.randn(8, 4, dtype=dtype).to(device)).square().mean().backward(); opt.step()
"""
DRIFT = r"The replicas have drifted apart: [01]\.(?:weight|bias) differs between ranks 0 and 1 at step 2\."


def warnings_for(windows_by_rank):
    found = []
    check = HealthCheck(2, lambda kind, text: found.append(text))
    for number, windows in enumerate(zip(*windows_by_rank)):
        for rank, window in enumerate(windows):
            usual = {"updates": 10, "data_share": 0.1, "waiting_share": 0.3, "groups": ["0"], "memory": 10**9}
            check.add(rank, {**usual, "device_memory": 0, **window}, [])
            check.tick(3 * number + rank / 10)
    check.tick(1e9, is_last=True)
    return found


@pytest.mark.parametrize("seed", range(20))
def test_a_sound_run_with_noise_and_pauses_gets_no_warning(seed):
    chance = random.Random(seed)

    def windows(rank):
        memory = 10**9
        for number in range(300):
            # Memory settles at first, and then jumps now and then, as at a save.
            memory += 2**29 >> 2 * number | chance.choice([0, 0, 0, 4096, 2**28 * (number % 50 == 9)])
            window = {
                "memory": memory,
                "waiting_share": chance.uniform(0.5, 0.9),
                "data_share": chance.uniform(0, 0.45),
            }
            if number % 20 < 2:  # rank 0 evaluates for a while, and a new epoch starts its workers
                window.update(waiting_share=0.95 if rank else 0, data_share=0.9)
            yield window

    assert warnings_for([windows(rank) for rank in range(chance.choice([1, 2, 8]))]) == []


def test_each_trouble_is_said_once_with_all_its_ranks():
    def windows(rank):
        waits = {"data_share": 0.8 if rank < 3 else 0, "waiting_share": 0.1 if rank == 2 else 0.9}
        return [{**waits, "device_memory": number * 5 * 10**7 * (rank % 2)} for number in range(30)]

    data, slow, memory = warnings_for([windows(rank) for rank in range(4)])
    assert "the DataLoader takes 80% of the time on ranks 0-2." in data
    assert "waits for rank 2: the others spend 80%" in slow
    assert "Memory on the device grows by 5 MB with each step, on ranks 1,3." in memory


def test_ranks_that_share_no_group_are_not_compared():
    apart = [[{"groups": [str(rank)], "waiting_share": rank}] * 9 for rank in range(2)]
    assert warnings_for(apart) == []


@pytest.mark.accelerator
@pytest.mark.parametrize("mistake", ["learn(net.module)", "net.double(); learn(net, dtype=torch.float64)"])
def test_replicas_that_drift_apart_are_named(nb, mistake):
    assert len(re.findall(DRIFT, on_ranks(nb, SET_UP + mistake).text)) == 1
    on_ranks(nb, "del net, opt")


@pytest.mark.parametrize(
    "code",
    [
        "learn(net, 70)",
        # `join` turns on every warning for good, which other tests on these ranks would see.
        """import warnings
for _ in range(4):
    with warnings.catch_warnings(), net.join(): learn(net, 16 + 16 * rank)""",
        "with net.no_sync(): learn(net)",
        """from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
net.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(1)[0], 0), post_localSGD_hook); learn(net)""",
    ],
    ids=["ordinary", "uneven inputs", "local steps", "post-local SGD"],
)
def test_replicas_that_are_equal_or_meant_to_differ_get_no_warning(nb, code):
    text = on_ranks(nb, SET_UP + code).text
    assert "autolog" in text and "drifted" not in text


@pytest.mark.accelerator
@pytest.mark.restarts
def test_a_rank_with_slow_data_and_a_leak_is_named_while_the_cell_runs(nb):
    code = """
class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.2 * rank); yield 0
kept = []
for _ in torch.utils.data.DataLoader(Slow()):
    learn(net, 1)
    if len(kept) < 200: kept.append(torch.ones(10**6, device=device))"""
    measuring = "__import__('ezpz_nb.engine.training.measuring').engine.training.measuring"
    on_ranks(nb, f"{SET_UP}{measuring}.WINDOW_SECONDS = 1.0")
    try:
        cell = begin(nb, code)
        for text in ("of the time on rank 1.", "mostly waits for rank 1:", "MB with each step"):
            nb.wait_for_text(cell, text, timeout=45)
    finally:
        stop(nb, cell)
        on_ranks(nb, f"del kept; {measuring}.WINDOW_SECONDS = 3.0")
    assert cell.text.count("mostly waits for data") == 1


@pytest.mark.restarts
def test_a_wait_in_a_dtensors_collective_is_reported(nb):
    on_ranks(nb, "weight = ezpz.wrap_model(torch.nn.Linear(4, 4), use_fsdp=True).weight")
    cell = begin(nb, "if rank == 0: weight.full_tensor()")
    nb.wait_for_text(cell, "rank 0: waiting in full_tensor at")
    assert "Variables are intact" in stop(nb, cell).error


@pytest.mark.accelerator
@devices.needs_simulated
def test_the_status_has_the_utilization_that_torch_reports(nb):
    figures = f"[each.utilization for each in {CLUSTER}.status().ranks]"
    assert nb.value(figures) == [None, None]
    on_ranks(nb, "torch.sim.utilization = lambda device: 40 + device.index")
    eventually(lambda: nb.value(figures) == [40, 41])
    on_ranks(nb, "del torch.sim.utilization")
