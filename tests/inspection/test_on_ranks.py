"""%ezpz_whos, %ezpz_inspect, pulling an expression and --find-nan, on real ranks."""

import re

import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import CLUSTER, assert_collectives_work, by_rank, fails_on_ranks, on_ranks, stop

needs_fsdp = pytest.mark.skipif(
    torch_version() < (2, 9), reason="torch's own FSDP is wrong or missing on CPUs"
)
MODEL = """
import copy
from torch import nn
torch.manual_seed(0)
plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
net = copy.deepcopy(plain)
{wrap}
opt = torch.optim.Adam(model.parameters(), 0.01)
def step(change=lambda y: y):
    opt.zero_grad()
    change(model(torch.rand(6, 4) + rank)).square().mean().backward()
    opt.step()
def own():
    tensors = [*model.parameters(), *(each for state in opt.state.values() for each in state.values())]
    return [getattr(each, 'to_local', each.detach)().tolist() for each in tensors]
"""
FSDP1 = "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\nmodel = FSDP(net, device_id=device, {})"
FSDP2 = "from torch.distributed import fsdp\nfor model in (net[0], net): fsdp.fully_shard(model, {})"
WRAP = {
    "ddp": "model = nn.parallel.DistributedDataParallel(net)",
    "fsdp2": FSDP2.format(""),
    "fsdp2-offloaded": FSDP2.format("offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)"),
    "fsdp1": FSDP1.format("auto_wrap_policy=lambda module, **_: module is not net[2]"),
    "fsdp1-orig": FSDP1.format("use_orig_params=True"),
}
TRAINED = ["ddp", pytest.param("fsdp2", marks=needs_fsdp)]


def build(kernel, kind):
    on_ranks(kernel, MODEL.format(wrap=WRAP[kind]))


def across(kernel, patterns=""):
    kernel.run(f"table = %ezpz_whos {patterns}")
    return kernel.value("dict(zip(table['name'], table.across_ranks))")


@needs_fsdp
def test_whos_tells_what_agrees_and_changes_nothing(lab):
    build(lab, "ddp")
    code = """import random, time
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
step(); lr = 0.1; seed = 7 + rank
rows = distribute_tensor(torch.ones(5, 4), init_device_mesh('cpu', (2,)), [Shard(0)])
if rank: notes = []
class Awkward:
    def __repr__(self): time.sleep(1000)
    shape = property(lambda self: random.random() / 0)
awkward = Awkward()
def _all(): return own(), random.getstate(), torch.get_rng_state().tolist(), dist.group.WORLD._get_sequence_number_for_group()
_before = _all()"""
    on_ranks(lab, code)
    found = across(lab)
    assert [found[name] for name in ("lr", "model", "opt", "awkward")] == ["same"] * 4
    assert [found[name] for name in ("seed", "rows", "notes")] == ["differs", "sharded", "only 1"]
    assert not {"rank", "torch", "nn", "Shard", "In", "_before"} & set(found)
    shown = lab.run("%ezpz_whos se* rows")
    assert re.search(
        r"seed +differs.*\n +\[0\] 7\n +\[1\] 8\nrows +sharded +DTensor +5×4 +cpu +48 B", shown.text
    )
    assert len(shown.data("text/html")) == 1
    lab.run(
        "%ezpz_inspect model\n%ezpz_inspect torch.rand(3) * random.random()\n%ezpz_pull torch.rand(1) as x"
    )
    assert "takes a collective" in lab.fail("%ezpz_inspect rows.full_tensor()").error
    assert by_rank(lab, "_all() == _before") == [True, True]

    lab.run("%ezpz_pull rows.sum(0) as sums\n%ezpz_pull {'r': rows.full_tensor()[0] + rank} as each --all")
    assert lab.value("(sums.tolist(), [one['r'].tolist() for one in each])") == ([5] * 4, [[1] * 4, [2] * 4])
    assert "On rank 1: `rows.sum() / (1 // (1 - rank))` raised ZeroDivisionError" in (
        lab.fail("%ezpz_pull rows.sum() / (1 // (1 - rank)) as x").error
    )
    assert (
        "ZeroDivisionError"
        in lab.fail("%ezpz_pull [rows.full_tensor() / (1 // (1 - rank)), rows.full_tensor()] as x").error
    )
    assert_collectives_work(lab)


def test_whos_names_an_option_and_takes_a_part(lab):
    code = """import argparse
cfg = argparse.Namespace(**{f'option{i}': i for i in range(40)}, optim={'a, b': [0, 1 + rank]}, lr=0.1)
if rank: cfg.extra = 1
cfg1 = torch.ones(1000, requires_grad=True).exp().sum()"""
    on_ranks(lab, code)
    assert "[1] optim['a, b'][1]=2, extra=1\n" in lab.run("%ezpz_whos cfg").text
    assert across(lab, "cfg.lr,cfg.extra cfg.optim['a, b'][1] cfg[12]") == {
        "cfg.lr": "same",
        "cfg.extra": "only 1",
        "cfg.optim['a, b'][1]": "differs",
        "cfg1": "same",
    }
    assert "its autograd graph holds 8 kB" in lab.run("table").text


@pytest.mark.parametrize(
    "line, words",
    [
        ("%ezpz_whos absent", "No rank has a variable `absent`"),
        ("%ezpz_whos world_size.absent", "No rank has `world_size.absent`"),
        ("%ezpz_whos --all", "does not take '--all'"),
        ("%ezpz_inspect", "needs a variable or an expression"),
        ("%ezpz_inspect a b", "cannot read 'a b' as one Python expression"),
        ("%ezpz_inspect absent", "name 'absent' is not defined"),
        ("%ezpz_inspect world_size", "This int holds no tensor"),
        ("%ezpz_pull rank + 1", "write EXPRESSION as NAME"),
        ("%ezpz_pull rank + as x", "cannot read 'rank +'"),
        ("%ezpz_pull rank as x.y", "takes names of variables, not 'x.y'"),
        ("%ezpz_pull exit(1) as x", "`exit(1)` raised"),
    ],
)
def test_a_mistake_gets_its_cause(nb, line, words):
    assert words in nb.fail(line).error


def test_an_expression_gives_only_its_result_and_can_be_stopped(lab, tmp_path):
    build(lab, "ddp")
    lab.run("%ezpz_pull model.module[0].weight.sum(0) + rank as sums --rank 1\n%ezpz_pull plain")
    assert lab.value("bool((sums == plain[0].weight.sum(0) + 1).all())") and "sums" not in across(lab)
    assert lab.value(f"{CLUSTER}.pull_all('2 * rank')") == [0, 2]
    assert "do that in a cell" in lab.fail("%ezpz_pull model(torch.ones(4)) as y").error
    on_ranks(lab, f"def spin():\n    open('{tmp_path}/spinning', 'w').close()\n    while True: pass")
    cell = lab.send("%ezpz_pull spin() as x")
    lab.wait_until((tmp_path / "spinning").exists)
    assert "Stopped. Nothing was changed." in stop(lab, cell).error
    on_ranks(
        lab,
        "import threading, time\nwhile 'look' in [t.name for t in threading.enumerate()]: time.sleep(0.01)",
    )
    on_ranks(lab, "step()")


@needs_fsdp
@pytest.mark.parametrize("kind", [kind for kind in WRAP if kind != "ddp"])
def test_a_sharded_model_is_seen_and_pulled_whole(lab, kind):
    build(lab, kind)
    lab.run("%ezpz_pull plain")
    # After a forward pass alone, the outermost module still shows whole parameters.
    for code in ("", "x = torch.ones(2, 4); loss = model(x).sum()", "loss.backward()"):
        on_ranks(lab, code or "pass")
        lab.run("view = %ezpz_inspect model\n%ezpz_pull model")
        assert lab.value("set(view.table.across_ranks)") == {"sharded"}
        assert lab.value("(type(model).__name__, str(model.state_dict()))") == lab.value(
            "('Sequential', str(plain.state_dict()))"
        )
    lab.run("import torch; plain(torch.ones(2, 4)).sum().backward()\n%ezpz_pull net[0].weight as first")
    expected = lab.value(
        "{n: (*p.shape, p.norm().item(), p.grad.norm().item()) for n, p in plain.named_parameters()}"
    )
    found = lab.value(
        "{n: (*s, a, b) for n, s, a, b in view.table[['name', 'shape', 'norm', 'grad_norm']].values.tolist()}"
    )
    assert found == {name: pytest.approx(each) for name, each in expected.items()}
    assert lab.value("torch.equal(first, plain[0].weight)")
    on_ranks(lab, "opt.step(); step()")
    lab.run("state = %ezpz_inspect opt\nview = %ezpz_inspect model")
    assert lab.value("state.table.set_index('name')['shape']['2.weight.exp_avg']") == (3, 5)
    assert lab.value("view.memory[['parameters', 'gradients']].sum().tolist()") == [172, 172]
    assert 344 <= lab.value("int(view.memory.optimizer.sum())") <= 344 + 32  # and the counts of steps
    assert across(lab, "model opt") == {"model": "sharded", "opt": "sharded"}


def test_nothing_that_was_looked_at_is_kept_alive(lab):
    on_ranks(
        lab,
        "import gc; gc.disable(); net = torch.nn.Linear(2, 2); seen = torch.multiprocessing.reductions.StorageWeakRef(net.weight.untyped_storage())",
    )
    try:
        lab.run("%ezpz_whos\n%ezpz_inspect net\n%ezpz_pull net.weight.T as w")
        lab.fail("%ezpz_inspect net.weight @ torch.ones(3)")
        on_ranks(lab, "assert not seen.expired(); del net; assert seen.expired()")
    finally:
        on_ranks(lab, "gc.enable()")


@needs_fsdp
def test_a_partial_sum_is_not_gathered_on_a_rank_without_room(lab):
    code = """from torch.distributed.tensor import DTensor, Partial, init_device_mesh
vast = DTensor.from_local(torch.ones(1).expand(10**13), init_device_mesh('cpu', (2,)), [Partial()])"""
    on_ranks(lab, code)
    assert "`vast` needs 40000.0 GB" in lab.fail("%ezpz_pull vast").error
    assert_collectives_work(lab)


def test_replicas_that_differ_stand_out(lab):
    build(lab, "ddp")
    on_ranks(lab, "step(); net[2].bias.data[0] += 1e-6 * rank")
    text = lab.run("%ezpz_inspect model").text
    assert "Replicas differ in 2.bias.\n" in text and text.count("replicas differ: 0 | 1") == 1
    assert "Sharded over 2 ranks, these would take about 352 B on each, in place of 704 B." in text
    assert across(lab, "model opt") == {"model": "differs", "opt": "same"}


def test_a_running_cell_is_seen_at_one_step_or_not_compared(lab):
    build(lab, "ddp")
    on_ranks(lab, "for i in range(10**9): step(); ezpz.log(i=i)", "--background")
    try:
        lab.run("view = %ezpz_inspect model")
        assert lab.value("set(view.table.across_ranks)") == {"same"}
        assert across(lab, "model opt i") == dict.fromkeys(["i", "model", "opt"], "same")
    finally:
        lab.run("%ezpz_cluster interrupt")
    on_ranks(lab, "import time; mine = rank\ntime.sleep(999)", "--background")
    try:
        assert across(lab, "model mine step") == {
            "mine": "not compared",
            "model": "not compared",
            "step": "same",
        }
        assert "could not be held at one step" in lab.run("table").text
    finally:
        lab.run("%ezpz_cluster interrupt")


FAULTS = {
    "forward": ("lambda y: (y.abs() + 1 - 9 * rank).log()", r"log gave NaN in the forward pass"),
    "backward": ("lambda y: (y.abs() * (1 - rank)).sqrt()", r"in the backward pass, for SqrtBackward0"),
    "after backward": ("", r"div gave inf"),
    "update": ("", r"in the update of Adam"),
}
LAST_STEP = {
    "after backward": "opt.zero_grad(); model(torch.rand(6, 4)).sum().backward(); torch.ones(1) / (1 - rank); opt.step()",
    "update": "rank and opt.state[net[2].bias]['exp_avg_sq'].neg_(); before = own(); step(lambda y: 0 * y)",
}


@pytest.mark.faults
@pytest.mark.parametrize("kind", TRAINED)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_rank_where_a_nan_began_is_named_and_no_rank_takes_the_update(lab, kind, fault):
    build(lab, kind)
    change, words = FAULTS[fault]
    last = LAST_STEP.get(fault, f"step({change})")
    error = fails_on_ranks(lab, f"step(); step(); before = own()\n{last}", "--find-nan").error
    assert error.startswith("Rank 1 raised NotFiniteError") and error.count("raised") == 1
    assert re.search(words, error) and "half" not in error
    assert by_rank(lab, "own() == before") == [True, True]
    on_ranks(lab, "opt.state.clear(); step(); assert (-torch.ones(1)).log().isnan()")


def test_an_optimizers_state_that_was_spoilt_before_is_named(lab):
    build(lab, "ddp")
    on_ranks(lab, "step(); opt.state[net[2].bias]['exp_avg'][0] = float('nan'); before = str(own())")
    error = fails_on_ranks(lab, "step()", "--find-nan").error
    assert "in the update of Adam" in error and "(opt.2.bias.exp_avg)" in error
    assert by_rank(lab, "str(own()) == before") == [True, True]


def test_the_debugger_opens_at_the_users_line(lab):
    code = "def loss_of(x):\n    inner = 41 + rank\n    return torch.nn.functional.normalize(x, eps=0, dim=0)\nloss_of(torch.ones(2) - rank)"
    error = fails_on_ranks(lab, code, "--find-nan").error
    assert "line 4, in loss_of: return torch.nn.functional.normalize" in error
    assert "site-packages" not in error
    lab.answers += ["p inner", "q"]
    assert "42" in lab.run("%ezpz_debug").text


def test_for_a_backward_nan_the_debugger_opens_at_the_forward_line(lab):
    code = """def loss_of(x):
    x = x - rank
    x = x.sqrt()
    return x.sum()
gaps = torch.full([2], float('nan'))  # ezpz: allow-nan
loss_of(torch.ones(2, requires_grad=True)).backward()"""
    assert "line 4, in loss_of: x = x.sqrt()" in fails_on_ranks(lab, code, "--find-nan").error
    for magic in ("%ezpz_debug", "%%distributed --ranks 1\n%debug"):
        lab.answers += ["p x.tolist(), rank", "q"]
        text = lab.run(magic).text
        assert re.search(r"--> 4 +x = x.sqrt", text) and "([0.0, 0.0], 1)" in text


def test_a_nan_in_the_data_is_not_blamed_on_the_ranks_that_it_would_reach(lab):
    on_ranks(lab, "data = torch.tensor([float('nan') if rank else 1.0])")
    for call in ["dist.all_reduce(data)", *["dist.broadcast(data, 1)"] * (torch_version() >= (2, 6))]:
        error = fails_on_ranks(lab, f"{call}; data + 1", "--find-nan").error
        assert error.startswith("Rank 1 raised") and error.count("raised") == 1 and "(data)" in error
    on_ranks(lab, "dist.broadcast(data, 0); data + 1", "--find-nan")


@pytest.mark.skipif(torch_version() < (2, 3), reason="torch has no scaler for CPUs")
def test_one_ranks_overflow_is_no_alarm_on_any_unless_it_is_stepped_with(lab):
    build(lab, "ddp")
    code = """scaler = torch.amp.GradScaler('cpu', init_scale=2.0**17)
def backward():
    opt.zero_grad(); y = model(torch.rand(6, 4)); scaler.scale((y.half() if rank else y).float().sum()).backward()
for _ in range(5):
    backward(); scaler.unscale_(opt); norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(opt); scaler.update(); ezpz.log(norm=norm)"""
    on_ranks(lab, code, "--find-nan")
    assert by_rank(lab, "(scaler.get_scale(), int(opt.state[net[0].bias]['step']))") == [(2**15, 3)] * 2
    error = fails_on_ranks(
        lab, "scaler.update(2.0**17); before = own(); backward(); opt.step()", "--find-nan"
    ).error
    assert "from gradients that had overflowed" in error and by_rank(lab, "own() == before") == [True, True]
