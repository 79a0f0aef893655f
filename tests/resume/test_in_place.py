"""%ezpz_resume after an error or Stop, on the same ranks."""

import pytest

from tests.notebook.helpers import begin, by_rank, fails_on_ranks, on_ranks, stop
from tests.resume.training import EPOCHS, SET_UP, unbroken
from tests.support import devices

pytestmark = [pytest.mark.faults, pytest.mark.accelerator, pytest.mark.usefixtures("new_ranks")]
PLACES = ("fetch", "start", "forward", "before backward", "before step", "after step", "end", "evaluation")


def fail_and_resume(nb, build, fault, loop=EPOCHS, may_refuse=False):
    on_ranks(nb, f"{build}\ntorch.fault = {list(fault)}")
    error = fails_on_ranks(nb, loop).error
    if may_refuse and "%ezpz_resume" not in error:
        assert "cannot go on exactly" in nb.fail("%ezpz_resume").error
        return None
    assert error.strip().endswith("%ezpz_resume goes on from there."), error + nb.fail("%ezpz_resume").error
    on_ranks(nb, "model.eval(); _ = torch.rand(3), random.random()")  # as a user may, to look around
    return nb.run("%ezpz_resume").text


@pytest.mark.parametrize("shard", [False, True])
def test_after_an_error_at_any_place_the_weights_and_metrics_are_an_unbroken_runs(nb, shard):
    if shard and nb.value(
        "tuple(map(int, __import__('importlib.metadata').metadata.version('torch').split('.')[:2]))"
    ) < (2, 9):
        pytest.skip("needs FSDP2 over gloo")
    check = unbroken(nb, f"build({shard})")
    for number, place in enumerate(PLACES):
        fault = (place, number % 2, (25, 7, 0, 3, 4, 2, 3, 4)[number])
        # On a device, the peer may run past the `all_reduce` that follows, and then cannot go back to it.
        may_refuse = devices.DEVICE != "cpu" and place in ("before step", "after step", "evaluation")
        if (said := fail_and_resume(nb, f"build({shard})", fault, may_refuse=may_refuse)) is not None:
            check((fault, said))


def test_a_line_says_which_iteration_is_taken_again(nb):
    on_ranks(nb, SET_UP)
    said = fail_and_resume(nb, "build()", ("start", 1, 9))
    assert "Iteration 3 of `for " in said and " in enumerate(tqdm(" in said and "epoch = 1 and i = 2" in said
    assert "and so is the next, whose gradients were being accumulated" in said


def test_stop_lands_at_the_top_of_an_iteration_again_and_again(nb):
    # The loop cannot end before the third Stop, since it waits at the start of each epoch.
    waiting = "    while epoch == torch.waits_in:\n        print('waiting'); time.sleep(0.05)\n    total = "
    check = unbroken(nb, "build()")
    cell = begin(nb, f"build(); torch.waits_in = 0\n{EPOCHS.replace('    total = ', waiting, 1)}")
    for _ in range(3):
        nb.wait_for_text(cell, "waiting")
        error = stop(nb, cell).error
        assert "ranks 0-1: at In" in error and ": while " in error, error
        on_ranks(nb, "torch.waits_in += 1")
        cell = nb.send("%ezpz_resume")
    nb.finish(cell)
    assert cell.ok and "again" not in cell.text, cell.text
    check()


NEXT = """
def endless():
    while True:
        yield from loader
batches = {batches}
def get_batch():
    global batches
    try:
        return next(batches)
    except StopIteration:
        batches = iter(loader)
        return next(batches)
step, x = 0, get_batch()
while step < 6:
    for micro in range(3):
        loss = loss_of(x)
        x = get_batch()
        trip("before backward")
        loss.backward()
    opt.step(); opt.zero_grad()
    step += 1
    totals.append(loss.item())
"""


@pytest.mark.parametrize("batches", ["iter(loader)", "endless()"])
def test_batches_from_next_are_given_again(nb, batches):
    loop = NEXT.format(batches=batches)
    check = unbroken(nb, "build()", loop)
    for fault in [("before backward", 1, 7), ("forward", 0, 5)] + [("fetch", 1, 30)] * (
        batches != "endless()"
    ):
        check((fault, fail_and_resume(nb, "build()", fault, loop)))


def test_a_backends_loader_and_accumulation_go_on(nb):
    build = """build(); net = Net(nn.Linear(8, 8), nn.Dropout(0.1)).to(device)
b = ezpz.get_backend("ddp", batch_size_per_device=4, gradient_accumulation_steps=2)
model, opt = b.wrap(net, lambda parameters: torch.optim.Adam(parameters, 0.01)); loader = b.loader(Noisy())"""
    loop = """for epoch in range(3):
    for x in loader:
        b.backward(loss_of(x))
        trip("before step")
        b.step()
        trip("end")
    totals.append(b.steps)"""
    check = unbroken(nb, build, loop)
    for fault in [
        ("forward", 1, 5),
        ("before step", 1, 5),
        ("before step", 0, 8),
        ("end", 1, 5),
        ("fetch", 0, 30),
    ]:
        check((fault, fail_and_resume(nb, build, fault, loop)))


def test_a_loop_with_no_optimizer_goes_on_where_only_one_rank_has_failed(nb):
    on_ranks(nb, f"{SET_UP}\nbuild(); torch.fault = ['forward', 1, 3]; net = model.module.eval()")
    code = "found = []\nfor x in loader:\n    found.append(len(x))\n    net(x.to(device))\nended = True"
    fails_on_ranks(nb, f"ended = False\n{code}")
    assert by_rank(nb, "ended") == [True, False]
    assert "On rank 1: Iteration 4 " in nb.run("%ezpz_resume").text
    assert by_rank(nb, "found, ended") == [([4] * 6, True)] * 2


def test_mended_functions_and_values_are_used_even_where_they_were_running(nb):
    train = """def train():
    for i in range(4):
        opt.zero_grad(); loss_of(torch.ones(2, 8)).backward(); opt.step()
        seen.append({report})"""
    on_ranks(nb, f"{SET_UP}\nbuild(); seen = []; scale = 1\n" + train.format(report="scale / (2 - i)"))
    assert "ZeroDivisionError" in fails_on_ranks(nb, "train()\nseen.append('after')").error
    on_ranks(nb, "scale = 10\n" + train.format(report="scale * i"))
    fails_on_ranks(nb, "a_typo_on_the_way")
    nb.run("%ezpz_resume")
    assert (
        by_rank(nb, "seen, int(opt.state_dict()['state'][0]['step'])") == [([0.5, 1, 20, 30, "after"], 4)] * 2
    )
    assert "nothing to resume" in nb.fail("%ezpz_resume").error


SCRIPT = """
import sys, torch
def report(i): return {report}
def main():
    net = torch.nn.Linear(2, 1)
    with open(f"lines{{torch.distributed.get_rank()}}", "w") as file:
        for i in range(4):
            print(report(i), sys.argv[1], __name__, file=file)
if __name__ == "__main__":
    main()
"""


def test_an_edited_script_goes_on_and_its_locals_can_be_read_meanwhile(nb):
    nb.run(f"%%writefile mended.py\n{SCRIPT.format(report='1 // (2 - i)')}")
    fails_on_ranks(nb, "%run mended.py word\nprint('after the script')")
    nb.run("%ezpz_pull main.net as first\n%ezpz_pull main.i as reached --rank 1")
    assert nb.value("(tuple(first.weight.shape), reached)") == ((1, 2), 2)
    assert "weight" in nb.run("%ezpz_inspect main.net").text
    nb.run(f"%%writefile mended.py\n# A comment moves every line.\n{SCRIPT.format(report='i')}")
    said = nb.run("%ezpz_resume").text
    assert "The functions of mended.py are now" in said and "after the script" in said
    assert nb.value("open('lines1').read().split()") == [
        each for i in "0123" for each in (i, "word", "__main__")
    ]


def test_a_quick_look_that_fails_does_not_cost_the_training_cell(nb):
    check = unbroken(nb, "build()")
    on_ranks(nb, "build(); torch.fault = ['start', 0, 4]")
    number = fails_on_ranks(nb, EPOCHS).reply["execution_count"]
    assert f"%ezpz_resume {number}" in fails_on_ranks(nb, "for p in model.parameters(): p.nothing").error
    nb.run(f"%ezpz_resume {number}")
    check()


def test_a_timed_cell_and_a_time_out_go_on(nb):
    code = "%%time\nimport time\nseen = []\nfor i in range(12):\n    seen.append(i); time.sleep(0.05)"
    assert (
        fails_on_ranks(nb, code, "--timeout 0.2").error.strip().endswith("%ezpz_resume goes on from there.")
    )
    assert "Wall time" in nb.run("%ezpz_resume").text
    assert by_rank(nb, "seen") == [list(range(12))] * 2


REFUSED = {
    "a generator that the error has ended": (
        "def stream():\n    yield torch.ones(2, 8)\n    raise ValueError\nfor x in stream(): learn(x)",
        "generator",
    ),
    "a line that had updated": ("for i in range(3):\n    learn(torch.ones(2, 8)) / (1 - i)", "already run"),
    "a loop in a comprehension's call": (
        "def epoch(fails):\n    for i in range(2):\n        learn(torch.ones(2, 8))\n        assert not fails\n"
        "for _ in range(2):\n    [epoch(each) for each in (0, 1)]",
        "already run",
    ),
}


@pytest.mark.parametrize("way", REFUSED)
def test_what_cannot_go_on_exactly_is_refused_by_its_line(nb, way):
    code, cause = REFUSED[way]
    learn = "def learn(x):\n    opt.zero_grad(); loss_of(x).backward(); opt.step()\n    return 1"
    on_ranks(nb, f"{SET_UP}\nbuild()\n{learn}")
    assert "%ezpz_resume" not in fails_on_ranks(nb, code).error
    refusal = nb.fail("%ezpz_resume").error
    assert "cannot go on exactly" in refusal and " line " in refusal and cause in refusal


def test_an_update_by_hand_is_not_taken_twice(nb):
    code = """net = nn.Linear(1, 1, bias=False).to(device); net.weight.data.zero_()
for i in range(4):
    net.zero_grad(); net(torch.ones(1, device=device)).backward()
    net.weight.data -= net.weight.grad
    trip("end")"""
    on_ranks(nb, f"{SET_UP}\ntorch.fault = ['end', 0, 1]")
    fails_on_ranks(nb, code)
    nb.run("%ezpz_resume")
    assert by_rank(nb, "net.weight.item()") == [-4, -4]


@pytest.mark.parametrize("then", ["None", "signal.signal(signal.SIGINT, usual)"])
def test_a_cells_own_signal_handler_gets_stop_once(nb, then):
    code = f"""import signal, time
asked = []
usual = signal.signal(signal.SIGINT, lambda *_: (asked.append(1), {then})); dist.barrier(); print('ready')
while not asked: time.sleep(0.01)
time.sleep(0.1); print('ended by itself')"""
    cell = begin(nb, code)
    nb.wait_for_text(cell, "ready")
    nb.interrupt()
    assert "ended by itself" in nb.finish(cell).text and by_rank(nb, "asked") == [[1]] * 2


def test_a_scheduler_that_a_repair_has_copied_does_not_step_again(nb):
    loop = """for x in loader:
    loss_of(x).backward(); opt.step(); opt.zero_grad()
    for each in [schedule]:
        trip("after step")
        each.step()
totals.append(schedule.last_epoch)"""
    check = unbroken(nb, "build()", loop)
    assert "is taken again" in fail_and_resume(nb, "build()", ("after step", 1, 2), loop)
    check()
