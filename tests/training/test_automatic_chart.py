"""The chart of a training loop that logs nothing."""

import math

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks
from tests.resume.training import EPOCHS, SET_UP
from tests.support import devices

pytestmark = [pytest.mark.accelerator, pytest.mark.usefixtures("new_ranks")]

MODEL = """
from torch import nn
torch.manual_seed(rank)
net = ezpz.wrap_model(nn.Linear(4, 1).to(device), use_fsdp=False, dtype="fp32")
opt = torch.optim.SGD(net.parameters(), 0.1)
x = torch.randn(8, 4).to(device)
def learn():
    opt.zero_grad(); loss = net(x).square().mean(); loss.backward(); opt.step()
    return loss.item()
"""


def table(nb, flags=""):
    """The columns of rank 0's values, with None where there is none."""
    nb.run(f"table = %ezpz_metrics {flags}")
    columns = nb.value("table.astype(object).where(table.notna(), None).to_dict('list')")
    return {
        name: each for name, each in columns.items() if not name.endswith(("/mean", "/std", "/min", "/max"))
    }


def run_names(nb):
    nb.run("runs = %ezpz_metrics --list")
    return nb.value("list(runs['name'])")


@pytest.mark.faults
def test_the_loss_is_summed_and_unscaled_and_a_dropped_pass_does_not_count(nb):
    code = """
scaler = torch.amp.GradScaler(device.type) if hasattr(torch.amp, "GradScaler") else torch.cuda.amp.GradScaler(enabled=False)
schedule = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
expected = {"loss": [], "lr": [], "grad_norm": []}
for step in range(6):
    scaler.scale(net(x).sum()).backward()
    (net if step % 2 else opt).zero_grad()
    losses = []
    for shift in range(3):
        losses.append(net(x + shift).square().mean() / 3)
        scaler.scale(losses[-1]).backward()
    scaler.unscale_(opt)
    expected["grad_norm"].append(nn.utils.clip_grad_norm_(net.parameters(), 1.0).item())
    expected["loss"].append(sum(losses).item()); expected["lr"].append(schedule.get_last_lr()[0])
    scaler.step(opt); scaler.update(); schedule.step()"""
    assert "autolog · step 5" in on_ranks(nb, MODEL + code).text
    found = table(nb)
    assert list(found) == ["step", "loss", "lr", "grad_norm", "step_seconds"]
    assert found["step"] == list(range(6)) and all(each > 0 for each in found["step_seconds"][1:])
    for name, values in by_rank(nb, "expected")[0].items():
        assert found[name] == pytest.approx(values, rel=1e-5), name


def test_the_functions_that_it_watches_can_still_be_pickled(nb):
    code = """import pickle
for name in set(dir(torch.nn.utils)) & {"clip_grad_norm_", "clip_grads_with_norm_"}:
    assert pickle.loads(pickle.dumps(function := getattr(torch.nn.utils, name))) is function"""
    assert on_ranks(nb, code).ok


def test_several_optimizers_go_by_their_names(nb):
    code = """
from torch import nn
maker, judge, x = nn.Linear(4, 4).to(device), nn.Linear(4, 1).to(device), torch.ones(2, 4).to(device)
def main(shares_loss):
    opt_d, others = torch.optim.Adam(judge.parameters(), 0.02), [torch.optim.Adam(maker.parameters(), 0.01)]
    for _ in range(4):
        real = judge(x).mean(); real.backward()
        fake = judge(maker(x)).square().mean(); fake.backward(); opt_d.step()
        if not shares_loss:
            maker.zero_grad(); made = judge(maker(x)).abs().mean(); made.backward()
        others[0].step(); judge.zero_grad()
    return (real + fake).item(), None if shares_loss else made.item()
last = main(False)"""
    on_ranks(nb, code)
    found = table(nb)
    assert found["opt_d/lr"] == [0.02] * 4 and found["others[0]/lr"] == [0.01] * 4
    assert (found["opt_d/loss"][-1], found["others[0]/loss"][-1]) == pytest.approx(by_rank(nb, "last")[0])
    on_ranks(nb, "last = main(True)")
    assert set(table(nb)) == {"step", "loss", "opt_d/lr", "others[0]/lr", "step_seconds"}


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("learn();", []),
        ("for i in range(5): ezpz.log(mine=learn())", ["own"]),
        ("for i in range(9):\n    learn(); __import__('time').sleep(0.1)\n    if (rank, i) == (1, 7): ezpz.log(mine=1)", ["own"]),
        ("for i in range(104):\n    learn()\n    if i > 101: ezpz.log(mine=1)", ["autolog", "own"]),
        ("ezpz.log(before=1)\nfor i in range(5): learn()\nezpz.log(after=1)", ["autolog", "own"]),
        ("mine = ezpz.History(name='autolog')\nfor i in range(5): mine.update({'mine': learn()})", ["autolog"]),
        ("import os; os.environ['EZPZ_NB_AUTOLOG'] = '0'\nfor i in range(5): learn()\ndel os.environ['EZPZ_NB_AUTOLOG']", []),
    ],
)  # fmt: skip
def test_logging_in_the_loop_takes_its_place(nb, code, names):
    on_ranks(nb, f"{MODEL}ezpz.log(earlier=1)")
    earlier = len(run_names(nb))
    on_ranks(nb, code)
    made = [name if name == "autolog" else "own" for name in run_names(nb)[earlier:]]
    assert made == names
    assert "mine" not in code or "mine" in table(nb)


@pytest.mark.parametrize("place", ["before backward", "before step", "end"])
def test_a_resumed_cell_has_each_step_once(nb, place):
    loop = EPOCHS.replace("ezpz.log(loss=loss)", "").replace("dist.all_reduce(total)", "")
    on_ranks(nb, f"{SET_UP}\nbuild()\n{loop}")
    expected = table(nb, "--per-rank")
    on_ranks(nb, f"build(); torch.fault = [{place!r}, 1, {0 if place == 'end' else 3}]")
    fails_on_ranks(nb, loop)
    nb.run("%ezpz_resume")
    found = table(nb, "--per-rank")
    assert all(found[name] == expected[name] for name in ("step", "rank"))
    differing = [loss for loss, wanted in zip(found["loss"], expected["loss"]) if loss != wanted]
    assert differing in ([], [None])  # a rank that was given a peer's update has no loss for it


@pytest.mark.parametrize("backend", ["fsdp", pytest.param("deepspeed", marks=devices.deepspeed_runs)])
def test_a_backend_gives_one_row_for_each_accumulation(nb, backend):
    code = f"""
from torch import nn
b = ezpz.get_backend({backend!r}, gradient_accumulation_steps=2, clip_norm=1.0, batch_size_per_device=2)
net, opt = b.wrap(nn.Linear(4, 1), lambda parameters: torch.optim.SGD(parameters, 0.1))
losses = []
for i in range(6):
    loss = net(torch.full((2, 4), i / 6).to(device)).square().mean(); b.backward(loss); b.step()
    losses.append(loss.item())"""
    on_ranks(nb, code)
    losses, found = by_rank(nb, "losses")[0], table(nb)
    assert found["loss"] == pytest.approx([sum(losses[i : i + 2]) / 2 for i in (0, 2, 4)])
    assert found["lr"] == [0.1] * 3
    assert backend == "deepspeed" or all(map(math.isfinite, found["grad_norm"]))
    on_ranks(nb, "del b, net, opt, loss")
