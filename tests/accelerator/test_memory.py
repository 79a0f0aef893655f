"""`--profile memory` and out-of-memory errors, on real ranks with any device."""

import re

import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks
from tests.support.devices import DEVICE, needs_simulated

pytestmark = pytest.mark.accelerator
needs_profile = pytest.mark.skipif(torch_version() < (2, 6), reason="--profile memory needs torch 2.6")
needs_fsdp = pytest.mark.skipif(torch_version() < (2, 9), reason="FSDP over gloo needs torch 2.9")
PROFILE = "get_ipython().run_line_magic('ezpz_profile', '')"
WEIGHTS = 4 * 2 * 100 * 200 * 4  # bytes
# Other tests leave tensors on the shared ranks.
CLEAR = """
for name, value in list(globals().items()):
    if isinstance(value, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)): del globals()[name]
import gc, weakref; value = None; gc.collect();
"""
TRAINING = """
def make(wrapper):
    torch.manual_seed(0)
    linear = lambda a, b: torch.nn.Linear(a, b, bias=False)
    blocks = [torch.nn.Sequential(linear(100, 200), torch.nn.GELU(), linear(200, 100)) for _ in range(4)]
    net = torch.nn.Sequential(*blocks, torch.nn.Dropout(0.1)).to(device)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard
        for each in (*blocks, net): fully_shard(each)
    elif wrapper == "ddp":
        net = torch.nn.parallel.DistributedDataParallel(net)
    return net, torch.optim.AdamW(net.parameters())
def step(rows):
    batch = torch.randn(rows, 100, device=device)
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
"""


def made_in_the_cell(nb, rank):
    """Bytes at the peak by kind, without what earlier cells have left."""
    lines = f"{PROFILE}.for_rank({rank}).lines.set_index('line')"
    return nb.value(f"{lines}.drop('(before this cell)', errors='ignore').sum().to_dict()")


@needs_profile
def test_the_peak_of_a_temporary_is_found_on_its_line_and_rank(nb):
    code = """small = torch.ones(1000, device=device)
def widen(x):
    return x.repeat(5_000 * (rank + 1)).sum()
widen(small);"""
    on_ranks(nb, CLEAR)
    cell = on_ranks(nb, code, "--profile memory")
    assert "Peak memory on rank 1" in cell.text and "line 4, in widen: return x.repeat(" in cell.text
    for rank, size in enumerate((20_000_000, 40_000_000)):
        lines = nb.value(f"{PROFILE}.for_rank({rank}).lines.set_index('line').at_peak.to_dict()")
        assert [each for line, each in lines.items() if "in widen" in line] == [pytest.approx(size, abs=1024)]
    assert nb.value(f"bool({PROFILE}.timeline.total.max() == {PROFILE}.peak == {PROFILE}.ranks.peak[1])")
    assert nb.value(f"int({PROFILE}.ranks.end[1] - {PROFILE}.ranks.start[1])") < 1_000_000
    assert "<img" in cell.data("text/html")[-1]
    assert "choose from ranks 0-1" in nb.fail(f"{PROFILE}.for_rank(2)").error


@needs_profile
@pytest.mark.parametrize("wrapper", ["plain", "ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_training_is_split_by_kind_and_module_and_gives_the_same_losses(nb, wrapper):
    train = f"model, optimizer = make({wrapper!r})\nlosses = [step(500 * (1 + i)) for i in range(3)]"
    on_ranks(nb, f"{TRAINING}\n{train}\nexpected = losses\n{CLEAR}")
    on_ranks(nb, train, "--profile memory")
    sizes = made_in_the_cell(nb, 0)
    modules = nb.value(f"{PROFILE}.for_rank(0).modules.set_index('module').to_dict('index')")
    assert by_rank(nb, "losses == expected") == [True, True]

    # The peak is early in the last backward pass. FSDP has then gathered one or two of the four blocks.
    own = WEIGHTS // 2 if wrapper == "fsdp" else WEIGHTS
    assert own <= sizes["parameters"] <= WEIGHTS
    assert sizes["optimizer_state"] == pytest.approx(2 * own, abs=1024)
    assert (sizes["gradients"] >= WEIGHTS) == (wrapper == "ddp")  # its buckets
    assert sizes["activations"] >= 4 * 1500 * (200 + 200 + 100) * 4
    assert modules["model.0.0"]["parameters"] == own // 8
    assert modules["model.0.0"]["activations"] == modules["model.0.1"]["activations"] == 1500 * 200 * 4
    if DEVICE == "sim":  # its allocator rounds nothing up, and no operator has a workspace
        row = nb.value(f"{PROFILE}.ranks.iloc[0].drop('device').to_dict()")
        assert row["peak"] == pytest.approx(row["allocator_peak"], rel=0.01)
    on_ranks(nb, CLEAR)


@needs_profile
def test_a_profile_keeps_nothing_alive_and_leaves_no_hook(nb):
    on_ranks(nb, f"{TRAINING}\n{CLEAR}\nresize = torch.UntypedStorage.resize_; gc.disable()")
    try:
        on_ranks(nb, "model, optimizer = make('plain'); step(2)", "--profile memory")
        on_ranks(nb, "weight = weakref.ref(model[0][0].weight.untyped_storage()); optimizer.state.clear()")
        on_ranks(nb, "optimizer.param_groups.clear(); del model")
        assert by_rank(nb, "(weight() is None, torch.UntypedStorage.resize_ is resize)") == [(True, True)] * 2
    finally:
        on_ranks(nb, f"gc.enable()\n{CLEAR}")


@needs_profile
def test_a_failed_cell_gives_its_profile_and_can_go_on_under_another(nb):
    code = """kept = []
for i in range(4):
    kept.append(torch.ones(1_000_000, device=device))
    torch.empty(size if i == 2 else 1, device=device)"""
    on_ranks(nb, f"{CLEAR}size = 2**58")
    cell = fails_on_ranks(nb, code, "--profile memory")
    assert made_in_the_cell(nb, 1)["other"] == pytest.approx(12e6, rel=0.01)
    assert "Peak memory" in cell.text and "kept" in cell.error.split("largest variables")[1]
    assert "tracker.py" not in cell.error and "eval_frame" not in cell.error
    nb.run("%distributed --profile memory size = 1")
    nb.run("%ezpz_resume --profile memory")
    assert made_in_the_cell(nb, 1)["other"] >= 4e6
    assert by_rank(nb, "len(kept)") == [4, 4]
    on_ranks(nb, "del kept")


def test_an_out_of_memory_error_gives_the_split_and_the_largest_variables(nb):
    code = """model, optimizer = make("ddp"); step(2)
losses = [model.module(torch.ones(1000, 100, device=device)).sum() for _ in range(3)]
def evaluate():
    global probe
    cache = {"keys": torch.ones(5_000_000, device=device)}
    probe = weakref.ref(cache["keys"])
    torch.empty(2**58, device=device)
gc.disable(); evaluate()"""
    on_ranks(nb, TRAINING + CLEAR)
    try:
        error = fails_on_ranks(nb, code).error
        on_ranks(nb, "first = weakref.ref(losses[0]); del losses")
        assert by_rank(nb, "[probe(), first()]") == [[None, None]] * 2
    finally:
        on_ranks(nb, f"gc.enable()\n{CLEAR}")
    assert error.count(" holds ") == 1
    split, *rows = error[error.index("Rank 0 holds") :].splitlines()
    assert all(
        kind in split for kind in ("parameters", "gradients", "optimizer state", "activations", "other")
    )
    table = " ".join(" ".join(rows).split())
    assert re.search(r"2[45]\S* MB losses list of 3 activations .*20 MB cache in evaluate\(\)", table), table
    assert "holds" not in fails_on_ranks(nb, "raise ValueError('another cause')").error


@needs_simulated
def test_a_full_device_is_explained_without_allocating_or_waiting(nb):
    code = """model, optimizer = make("fsdp"); step(2)
torch.sim.set_memory_limit(torch.accelerator.memory_allocated() + 10_000_000)
try:
    step(2500)
finally:
    torch.sim.set_memory_limit(0)
    count = lambda: torch.accelerator.memory_stats()["allocated_bytes.all.allocated"]
    before = count()"""
    on_ranks(nb, TRAINING + CLEAR)
    try:
        error = fails_on_ranks(nb, code).error
        on_ranks(nb, "after = count()")
    finally:
        on_ranks(nb, f"torch.sim.set_memory_limit(4 << 30)\n{CLEAR}")
    assert by_rank(nb, "after - before") == [0, 0]
    assert "on sim:0: parameters" in error and "input in " in error and "batch in step()" in error
