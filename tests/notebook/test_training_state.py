"""After a fault, all that belongs to a model is as in an unbroken run, or the error names it."""

import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import (
    assert_collectives_work,
    begin,
    by_rank,
    eventually,
    fails_on_ranks,
    on_ranks,
    states,
    stop,
)

pytestmark = [pytest.mark.faults, pytest.mark.accelerator]

SETUP = """
import copy, gc, time
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Adam, lr_scheduler, swa_utils

def make(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)

def loss_of(model, turn):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(8 * turn + rank)).to(device)
    return (model(x) - x).square().mean()

def train(model, optimizer, turns, fails=None, after=()):
    for turn in turns:
        loss_of(model, turn).backward()
        assert (turn, rank) != fails, 'on purpose'
        optimizer.step(); optimizer.zero_grad()
        for each in after: each()

def flat(module):
    return torch.cat([each.detach().flatten().float() for each in module.parameters()]).tolist()

class Count:
    def __init__(self): self.value = 0
    def add(self): self.value += 1
    def state_dict(self): return {'value': self.value}
    def load_state_dict(self, state): self.value = state['value']

def unbroken(turns):
    reference = DDP(make()); train(reference, Adam(reference.parameters(), 0.01), range(turns))
    return torch.tensor(flat(reference))
"""


def fresh(kernel):
    on_ranks(kernel, f"before = set(globals()) | {{'before'}}\n{SETUP}")
    on_ranks(kernel, "model = DDP(make()); opt = Adam(model.parameters(), 0.01)")
    yield kernel
    on_ranks(kernel, "for name in set(globals()) - before: globals().pop(name)\n__import__('gc').collect();")


lab = pytest.fixture(lambda nb: (yield from fresh(nb)), name="lab")
lab4 = pytest.fixture(lambda nb4: (yield from fresh(nb4)), name="lab4")


def same(kernel, expression):
    first, *others = by_rank(kernel, expression)
    return all(other == first for other in others)


def is_unbroken(kernel, turns):
    return max(by_rank(kernel, f"(torch.tensor(flat(model)) - unbroken({turns})).abs().max().item()")) < 1e-6


def needs(version):
    if torch_version() < version:
        pytest.skip("this torch lacks it on the CPU")


def test_models_on_a_subgroup_or_on_one_rank_are_not_mistaken_for_others(lab4):
    code = """pair = dist.new_group([1, 2])
nets = [DDP(make(1), process_group=pair)] if rank in (1, 2) else []
nets += [DDP(make(0)), DDP(make(2))]
spare = copy.deepcopy(nets[-1].module) if rank == 0 else None
optimizers = [Adam(net.parameters(), 0.01) for net in [*nets, *[spare] * (rank == 0)]]
*_, model, other = nets
untouched = flat(other)
train(model, optimizers[len(nets) - 2], range(3), fails=(1, 2))"""
    assert "replicas of `model` had come apart" in fails_on_ranks(lab4, code).error
    assert is_unbroken(lab4, 2) and all(by_rank(lab4, "flat(other) == untouched"))
    code = "if rank in (1, 2): train(nets[0], optimizers[0], range(3), fails=(1, 1))"
    assert "copied from rank 2 to rank 1" in fails_on_ranks(lab4, code).error
    held = by_rank(lab4, "flat(nets[0])")
    assert held[1] == held[2] != held[0] == held[3]


def test_followers_are_copied_from_the_rank_that_is_ahead_even_if_it_is_not_the_first(lab):
    code = """scheduler = lr_scheduler.OneCycleLR(opt, 0.1, total_steps=9)
average, count = swa_utils.AveragedModel(model.module), ezpz.keep_in_sync(Count())
def trip(): assert (rank, count.value) != (0, 2), 'on purpose'
train(model, opt, range(5), after=[trip, scheduler.step, lambda: average.update_parameters(model.module), count.add])"""
    error = fails_on_ranks(lab, code).error
    assert (
        "Copied from rank 1 to rank 0: `count`, `average` and `scheduler`." in error
        and "left alone" not in error
    )
    assert by_rank(lab, "(scheduler.last_epoch, int(average.n_averaged), count.value)") == [(3, 3, 3)] * 2
    assert same(lab, "(flat(average), opt.param_groups[0]['lr'], opt.param_groups[0]['betas'])")


def test_a_follower_that_is_behind_on_every_rank_is_named(lab):
    on_ranks(lab, "often, seldom = lr_scheduler.StepLR(opt, 1), lr_scheduler.StepLR(opt, 1)")
    code = """for turn in range(9):
    train(model, opt, [turn])
    assert turn < 4
    often.step()
    if turn % 3 == 2: seldom.step()"""
    error = fails_on_ranks(lab, code).error
    assert "`often` has not followed the last update of `opt`" in error and "`seldom`" not in error


@pytest.mark.parametrize("place, turns", [("unscaled", 2), ("stepped", 2), ("unscaled everywhere", 1)])
def test_a_scaler_ends_its_iteration(lab, place, turns):
    needs((2, 3))
    code = """scaler = torch.amp.GradScaler(device.type, 4.0, growth_interval=1)
def scaled(turns, fault=''):
    for turn in turns:
        scaler.scale(loss_of(model, turn)).backward(); scaler.unscale_(opt)
        assert not (turn == 1 and (fault == 'unscaled everywhere' or (fault, rank) == ('unscaled', 0)))
        scaler.step(opt)
        assert (turn, fault) != (1, 'stepped')
        scaler.update(); opt.zero_grad()"""
    on_ranks(lab, code)
    assert "has not followed" not in fails_on_ranks(lab, f"scaled(range(3), {place!r})").error
    on_ranks(lab, f"scaled(range({turns}, 4))")
    assert by_rank(lab, "scaler.get_scale()") == [64.0] * 2 and is_unbroken(lab, 4)


def test_failed_gradients_can_be_seen_and_enter_no_update(lab):
    fails_on_ranks(lab, "train(model, opt, range(2)); loss_of(model, 7).backward(); 1 / 0")
    assert all(by_rank(lab, "bool(model.module[0].weight.grad.any())"))
    assert "were dropped" in on_ranks(lab, "train(model, opt, range(2, 4))").text
    fails_on_ranks(lab, "loss_of(model, 7).backward(); 1 / 0")
    assert "leaves out the gradients" in on_ranks(lab, "opt.step()").text
    assert is_unbroken(lab, 4)


def test_training_another_model_says_nothing_of_failed_gradients(lab):
    fails_on_ranks(lab, "loss_of(model, 7).backward(); 1 / 0")
    code = "other = DDP(make(1)); train(other, Adam(other.parameters(), 0.01), range(2))"
    assert on_ranks(lab, code).stream("stderr") == ""
    on_ranks(lab, "train(model, opt, range(2))")
    assert is_unbroken(lab, 2)


def test_failed_gradients_that_another_backward_pass_dropped_are_named_at_their_update(lab):
    fails_on_ranks(lab, "loss_of(model, 7).backward(); 1 / 0")
    assert on_ranks(lab, "torch.ones(1, requires_grad=True).sum().backward()").text == ""
    assert on_ranks(lab, "train(model, opt, range(2))").text.count("were dropped") == 1
    assert is_unbroken(lab, 2)


def test_gradients_from_a_cell_that_ended_well_outlive_another_cells_fault(lab):
    on_ranks(lab, "loss_of(model, 0).backward()")
    fails_on_ranks(lab, "assert rank; dist.barrier()")
    assert not on_ranks(lab, "opt.step()").text and is_unbroken(lab, 1)


def test_an_earlier_difference_is_named_and_never_spread(lab):
    on_ranks(lab, "train(model, opt, range(2))")
    on_ranks(lab, "train(model.module, opt, [5])", "--ranks 0")
    kept = by_rank(lab, "flat(model)")
    error = fails_on_ranks(lab, "train(model, opt, range(3), fails=(0, 1))").error
    assert "left alone: `model`" in error and "were copied" not in error
    assert by_rank(lab, "flat(model)")[1] == kept[1]


def test_replicas_that_the_cell_trained_apart_are_left_apart(lab):
    code = """for turn in range(3):
    loss_of(model.module, turn).backward(); dist.barrier()
    assert (turn, rank) != (2, 1)
    opt.step()"""
    assert "nothing was copied" in fails_on_ranks(lab, code).error and not same(lab, "flat(model)")


def test_another_module_is_named_only_if_the_cell_changed_it(lab):
    on_ranks(lab, "own, shadow = make(rank), make()")
    code = "def follow():\n    for each in shadow.parameters(): each.data.mul_(0.9)\n"
    error = fails_on_ranks(lab, f"{code}train(model, opt, range(3), fails=(1, 1), after=[follow])").error
    assert "(0 | 1), and left alone: `shadow`." in error and "`own`" not in error
    assert not same(lab, "flat(shadow)")


def test_buffers_become_the_first_ranks(lab):
    on_ranks(
        lab,
        "model = DDP(nn.Sequential(nn.BatchNorm1d(8), make()).to(device)); opt = Adam(model.parameters())",
    )
    assert "Buffers of `model`" in fails_on_ranks(lab, "train(model, opt, range(3), fails=(1, 1))").error
    assert same(lab, "[each.tolist() for each in model.buffers()]")


def test_what_cannot_be_kept_in_sync_is_refused_or_named(lab):
    assert (
        "state_dict() and load_state_dict(), not a dict" in fails_on_ranks(lab, "ezpz.keep_in_sync({})").error
    )
    code = """class Stubborn(Count):
    def load_state_dict(self, state): raise OSError
count = ezpz.keep_in_sync(Stubborn())
train(model, opt, range(3), fails=(1, 1), after=[count.add])"""
    error = fails_on_ranks(lab, code).error
    assert "left alone: `count`" in error and "Copied" not in error and is_unbroken(lab, 2)


def test_a_fault_inside_a_closure_is_no_half_update_unless_weights_have_moved(lab):
    code = "def closure():\n    assert rank; loss_of(model, 0).backward()\n"
    assert "half updated" not in fails_on_ranks(lab, f"{code}opt.step(closure)").error
    code = """class Looks(torch.optim.SGD):
    def step(self, closure):
        with torch.no_grad(): self.param_groups[0]['params'][0].add_(1)
        closure()
Looks(model.parameters(), 0.1).step(lambda: 1 / 0)"""
    assert "`model` is half updated" in fails_on_ranks(lab, code).error


SLOW = """
class Slow(torch.optim.SGD):
    def step(self):
        for index, each in enumerate(self.param_groups[0]['params']):
            self.state[each]['step'] = self.state[each].get('step', 0) + 1
            if index == 0:
                dist.barrier(); print('updating')
                while not __import__('os').path.exists(go): time.sleep(0.02)
                dist.barrier()
opt = Slow(model.parameters(), 0.1)
"""


@pytest.mark.parametrize("stops", [1, 2])
def test_stop_waits_for_an_update_and_a_second_stop_cuts_it(lab, tmp_path, stops):
    on_ranks(lab, f"go = {str(tmp_path / 'go')!r}{SLOW}")
    cell = begin(lab, "train(model, opt, range(10**6))")
    lab.wait_for_text(cell, "updating")
    lab.interrupt()
    lab.wait_for_text(cell, "Stop is waiting for the update")
    if stops == 1:
        (tmp_path / "go").touch()
        assert "Stop waited for the update" in lab.finish(cell).error and "half updated" not in cell.error
    else:
        assert "`model` is half updated" in stop(lab, cell).error
    steps = by_rank(lab, "[opt.state[each].get('step', 0) for each in model.parameters()]")
    assert steps[0] == steps[1] and (len(set(steps[0])) == 1) == (stops == 1)
    assert_collectives_work(lab)


SHARDED = """
from torch.distributed.fsdp import fully_shard
model = fully_shard(make()); opt = Adam(model.parameters(), 0.01)
"""


def test_code_that_steps_only_some_shards_runs_as_in_a_script(lab):
    needs((2, 9))
    on_ranks(lab, SHARDED)
    cell = on_ranks(lab, "loss_of(model, 0).backward()\nif rank == 0: opt.step()\ndist.barrier()")
    assert "without agreement" in cell.text and by_rank(lab, "len(opt.state)") == [4, 0]


def test_a_compiled_optimizer_step_is_counted(lab):
    needs((2, 3))
    on_ranks(lab, "opt.step = torch.compile(opt.step, backend='eager'); train(model, opt, [0])")
    assert "come apart" in fails_on_ranks(lab, "train(model, opt, range(1, 4), fails=(2, 0))").error
    assert is_unbroken(lab, 3)


@pytest.mark.parametrize("turn", [0, 1, 2])
def test_a_static_graph_trains_on_or_says_what_to_rebuild(lab, turn):
    on_ranks(lab, "model = DDP(make(), static_graph=True); opt = Adam(model.parameters(), 0.01)")
    code = f"train(model, opt, range({turn})); loss = loss_of(model, {turn}); assert rank; loss.backward()"
    error = fails_on_ranks(lab, code).error
    if turn == 0 or torch_version() < (2, 2):
        assert "cannot make `model` forget" in error
        assert "newly wrapped model" in fails_on_ranks(lab, "train(model, opt, [0])").error
        on_ranks(lab, "model = DDP(model.module, static_graph=True)")
    on_ranks(lab, f"train(model, opt, range({turn}, 4))")
    assert is_unbroken(lab, 4)


def test_a_trained_optimizer_of_the_users_own_class_can_be_pulled(lab):
    code = "class Mine(torch.optim.SGD):\n    def step(self): super().step(); return 7\n"
    on_ranks(lab, f"{code}mine = Mine([torch.ones(1)], 0.1); mine.step()")
    lab.run("%ezpz_pull mine")
    assert lab.value("mine.step()") == 7


def test_a_backend_shows_failed_gradients_and_counts_a_step_that_was_taken(lab):
    code = """b = ezpz.get_backend('ddp'); model, opt = b.wrap(make(), lambda parameters: Adam(parameters, 0.01))
def go(turns):
    for turn in turns: b.backward(loss_of(model, turn)); b.step()
go([0]); hook = opt.register_step_post_hook(lambda *_: 1 / 0); go([1])"""
    error = fails_on_ranks(lab, code).error
    assert "ZeroDivisionError" in error, error
    assert by_rank(lab, "(b.steps, model.module[0].weight.grad is not None)") == [(2, True)] * 2
    on_ranks(lab, "hook.remove(); go([2]); b.close()")
    assert is_unbroken(lab, 3)


@pytest.mark.parametrize("meanwhile", ["print(len(opt.state))", "train(model.module, opt, [7])"])
def test_a_cell_between_a_fault_and_its_repair_spoils_nothing(lab, tmp_path, meanwhile):
    code = f"""import os, signal
loss_of(model, 0).backward()
if rank == 0: opt.step(); opt.zero_grad()
signal.signal(signal.SIGINT, signal.SIG_IGN); dist.barrier(); print('deaf')
while rank and not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.02)"""
    cell = begin(lab, code)
    lab.wait_for_text(cell, "deaf")
    lab.interrupt()
    lab.wait_for_text(cell, "Not stopped yet")
    assert "Stuck" in stop(lab, cell).error
    on_ranks(lab, meanwhile, "--ranks 0")
    (tmp_path / "go").touch()
    eventually(lambda: states(lab) == ["idle"] * 2)
    said = on_ranks(lab, "pass").text
    assert is_unbroken(lab, 1) if "print" in meanwhile else "nothing was copied" in said


def test_stop_does_not_leave_a_with_block_half_entered(lab):
    code = """class Slow:
    def __enter__(self):
        global entered; entered = True
        print('entering')
        while not get_ipython().interrupts.pending: pass
        time.sleep(0.05)
    def __exit__(self, *_):
        global entered; entered = False
model.require_backward_grad_sync = rank == 0
with Slow(): time.sleep(60)"""
    cell = begin(lab, code)
    lab.wait_for_text(cell, "entering")
    stop(lab, cell)
    assert by_rank(lab, "(entered, model.require_backward_grad_sync)") == [(False, True)] * 2


def test_a_forward_pass_that_only_one_rank_made_is_forgotten_by_an_accumulation(lab):
    needs((2, 2))
    fails_on_ranks(lab, "train(model, opt, range(3)); assert rank; loss_of(model, 7); 1 / 0")
    code = "with model.no_sync(): (0 * loss_of(model, 0)).backward()\ntrain(model, opt, range(3, 6))"
    on_ranks(lab, code, "--timeout 30")
    assert is_unbroken(lab, 6)


def test_a_backward_pass_from_before_a_fault_is_averaged_or_refused(lab):
    fails_on_ranks(lab, "train(model, opt, range(3)); loss = loss_of(model, 3); 1 / 0")
    assert not on_ranks(lab, "loss.backward(); opt.step(); opt.zero_grad()").text and is_unbroken(lab, 4)
    fails_on_ranks(lab, "loss = loss_of(model, 4); assert rank; dist.barrier()")
    assert "were not averaged" in fails_on_ranks(lab, "opt.zero_grad(); loss.backward(); opt.step()").error
    on_ranks(lab, "train(model, opt, range(4, 6))")
    assert is_unbroken(lab, 6)


def test_a_module_that_is_wrapped_again_after_a_fault_trains_while_its_old_wrapper_lives(lab):
    fails_on_ranks(lab, "train(model, opt, range(3)); loss = loss_of(model, 3); assert rank; dist.barrier()")
    on_ranks(lab, "old, model = model, torch.nn.parallel.DistributedDataParallel(model.module)")
    on_ranks(lab, "train(model, opt, range(3, 6)); del old")
    assert is_unbroken(lab, 6)


def test_a_fault_moves_a_loader_only_if_it_has_left_the_ranks_apart(lab, tmp_path):
    code = f"""own = ezpz.get_backend("ddp", batch_size_per_device=2)
net, _ = own.wrap(torch.nn.Linear(1, 1), lambda parameters: torch.optim.SGD(parameters, 0.001))
loader = own.loader(torch.arange(16.0)[:, None]); batches = iter(loader); next(batches)
own.save({str(tmp_path / "saved")!r})
def rest(batches): return [int(x) for batch in batches for x in batch]"""
    on_ranks(lab, code)
    expected = by_rank(lab, "rest(batches), rest(loader)")
    on_ranks(lab, f"own.load({str(tmp_path / 'saved')!r})")
    fails_on_ranks(lab, "own.mean(1.0); prnt('typo')")
    assert by_rank(lab, "rest(loader)") == [each[0] for each in expected]
    fails_on_ranks(lab, "assert rank; dist.barrier()")
    assert by_rank(lab, "rest(loader)") == [each[1] for each in expected]
    fails_on_ranks(lab, "assert rank; rest(loader); dist.barrier()")
    assert sorted(sum(by_rank(lab, "rest(loader)"), [])) == list(range(16))
    on_ranks(lab, "del own, net, _, loader, batches")
