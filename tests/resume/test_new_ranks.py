"""%ezpz_resume in new processes: after a restart, a death, a stuck rank, and with another number of ranks."""

import time

import pytest

from tests.notebook.helpers import begin, by_rank, fails_on_ranks, on_ranks, stop
from tests.resume.training import EPOCHS, SET_UP, unbroken

pytestmark = [pytest.mark.restarts, pytest.mark.timeout(300)]
FAST = "%distributed torch.fault, torch.pace = [], 0"


@pytest.fixture
def nb(own_kernel, tmp_path):
    own_kernel.run(f"%cd {tmp_path}\n%ezpz_cluster restart --reset-flags -n 2")
    return own_kernel


@pytest.mark.parametrize(
    "build",
    [
        "build(shard=True)",
        "build(num_workers=0)",
        "build(num_workers=2)",
        "build(num_workers=2, persistent_workers=True)",
    ],
)
def test_a_snapshot_from_mid_epoch_goes_on_in_new_processes(nb, build):
    check = unbroken(nb, build)
    waiting = EPOCHS.replace('trip("start")', "time.sleep(0.5 * (epoch >= 1 and not os.path.exists('go')))")
    cell = on_ranks(
        nb,
        f"{build}\n{waiting}".replace("    total = ", "    print('epoch', epoch)\n    total = ", 1),
        "--background",
    )
    nb.wait_for_text(cell, "epoch 1")
    nb.run("%ezpz_cluster save\nopen('go', 'w').close()\n%ezpz_cluster wait")
    check("the save has disturbed the run")
    nb.run(f"%ezpz_cluster restart\n{FAST}")
    assert "Restored" in nb.run("%ezpz_resume").text
    check()


def test_an_error_is_mended_after_a_restart_that_keeps_the_variables(nb):
    check = unbroken(nb, "build()")
    for fault in (["before backward", 1, 7], ["before step", 1, 4]):
        on_ranks(nb, f"build(); torch.fault = {fault}")
        fails_on_ranks(nb, EPOCHS)
        nb.run(f"%ezpz_cluster restart --keep-variables\n{FAST}\n%ezpz_resume")
        check(fault)


def with_trip(action):
    return SET_UP.replace('raise ValueError("on purpose")', action).replace(
        "time.sleep(torch.pace)",
        "vars(torch).setdefault('fault', []); time.sleep(vars(torch).get('pace', 0))",
    )


def test_after_a_death_all_ranks_go_back_to_a_snapshot(nb):
    check = unbroken(nb, "build()")
    dying = f"{with_trip('os._exit(9)')}\nbuild(); torch.fault = ['start', 1, 15]"
    on_ranks(nb, dying)
    assert "%ezpz_resume" not in fails_on_ranks(nb, EPOCHS).error
    assert "no snapshot was taken during the cell" in nb.fail("%ezpz_resume").error

    nb.run("%ezpz_cluster restart --autosave 0.01")
    on_ranks(nb, f"{dying}; torch.pace = 0.02")
    assert "%ezpz_resume replaces the ranks, and goes on from outputs" in fails_on_ranks(nb, EPOCHS).error
    assert "go back from step" in nb.run("%ezpz_resume").text
    check()


def test_a_snapshot_from_just_before_the_cell_starts_it_again(nb):
    check = unbroken(nb, "build()")
    on_ranks(nb, f"{with_trip('os._exit(9)')}\nbuild(); torch.fault = ['start', 0, 5]")
    nb.run("%ezpz_cluster save")
    fails_on_ranks(nb, EPOCHS)
    assert "starts from its beginning" in nb.run("%ezpz_resume").text
    check()


def test_a_stuck_rank_is_replaced_and_no_step_is_lost(nb):
    check = unbroken(nb, "build()")
    stuck = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]); print('asleep'); time.sleep(999)"
    on_ranks(nb, f"{with_trip(stuck)}\nbuild(); torch.fault = ['start', 1, 9]")
    cell = nb.send(f"%%distributed\n{EPOCHS}")
    nb.wait_for_text(cell, "asleep")
    nb.interrupt()
    nb.wait_for_text(cell, "Not stopped yet")
    assert stop(nb, cell).error.strip().endswith("%ezpz_resume replaces the ranks, and goes on from there.")
    nb.run("%ezpz_resume")
    check()


MAIN = """
import json, sys, time, torch, helper
def main():
    torch.manual_seed(0)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)))
    log = open(f"{sys.argv[1]}{torch.distributed.get_rank()}", "w")
    seen = 0
    def count(batch):
        nonlocal seen
        seen += len(batch)
    helper.Trainer(net, count).fit(float(sys.argv[2]))
    print(seen, net.module[1].weight.tolist(), file=log)
    log.close()
main()
"""
HELPER = """
import time, torch
class Trainer:
    def __init__(self, net, count):
        self.net, self.count, self.optimizer = net, count, torch.optim.Adam(net.parameters(), 0.01)
        self.loader = torch.utils.data.DataLoader(torch.randn(40, 8), 4, shuffle=True)
    def epoch(self, pace):
        for x in self.loader:
            self.optimizer.zero_grad(); self.net(x).square().mean().backward(); self.optimizer.step()
            self.count(x); time.sleep(pace)
    def fit(self, pace):
        for _ in range(3):
            self.epoch(pace)
"""


def test_a_script_with_a_module_and_an_open_file_goes_on_after_stop_in_a_new_kernel(new_kernel, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "job.py").write_text(MAIN)
    (tmp_path / "code" / "helper.py").write_text(HELPER)
    options = {"env": {"JPY_SESSION_NAME": str(tmp_path / "a.ipynb")}}
    first = new_kernel(**options)
    first.run("%ezpz_cluster start -n 2\n%distributed %run code/job.py unbroken 0")
    cell = begin(first, "%run code/job.py broken 0.05")
    time.sleep(0.7)
    stop(first, cell)
    first.run("%ezpz_cluster save\n%ezpz_cluster stop")
    new_kernel(**options).run("%ezpz_cluster start -n 2\n%ezpz_resume")
    assert (tmp_path / "broken1").read_text() == (tmp_path / "unbroken1").read_text() != ""


def test_a_generator_is_named_and_the_weights_are_kept(nb):
    on_ranks(nb, f"{SET_UP}\nbuild()\ndef stream():\n    while True: yield torch.randn(4, 8)")
    on_ranks(nb, "for x in stream():\n    loss_of(x).backward(); opt.step(); opt.zero_grad()", "--background")
    nb.run("%ezpz_cluster save\n%ezpz_cluster restart")
    refusal = nb.fail("%ezpz_resume").error
    assert "`for x in stream()`" in refusal and "generator" in refusal and "%ezpz_cluster restore" in refusal


RESIZED = """
import time
from torch.utils.data import DataLoader, DistributedSampler
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
opt = torch.optim.SGD(model.parameters(), 0.01)
data = torch.arange(60.0).view(60, 1) / 60
{loader}
"""
LOADERS = {
    "DistributedSampler": "loader = DataLoader(data, 6 // world_size, sampler=DistributedSampler(data))",
    "b.loader": "loader = ezpz.get_backend('ddp').loader(data, batch_size=6 // world_size)",
}


@pytest.mark.parametrize("kind", LOADERS)
def test_on_another_number_of_ranks_each_sample_is_taken_once(nb, kind, tmp_path):
    set_up = RESIZED.format(loader=LOADERS[kind])
    loop = """epochs = 2
for epoch in range(epochs):
    getattr(loader.sampler, "set_epoch", id)(epoch)
    for i, x in enumerate(loader):
        opt.zero_grad(); model(x).sum().backward(); opt.step()
        with open(f"samples{rank}", "a") as file: print(*(f"{epoch}:{round(60 * each.item())}" for each in x), file=file)
        ezpz.log(loss=1.0); time.sleep(0.1)"""
    on_ranks(nb, set_up)
    cell = begin(nb, loop)
    for size in (3, 1):
        time.sleep(0.35)
        stop(nb, cell)
        nb.run(f"%ezpz_cluster save\n%ezpz_cluster restart -n {size}")
        on_ranks(nb, set_up)
        assert "%ezpz_resume goes on" in nb.run("%ezpz_cluster restore --into").text
        cell = nb.send("%ezpz_resume")
        nb.wait_until(lambda: "loss" in cell.text or cell.reply)  # noqa: B023
    nb.finish(cell)
    assert cell.ok, cell.text
    taken = [word for file in tmp_path.glob("samples*") for word in file.read_text().split()]
    assert sorted(taken) == sorted(f"{epoch}:{index}" for epoch in range(2) for index in range(60))
    assert nb.value("get_ipython().run_line_magic('ezpz_metrics', '')['step'].tolist()") == list(range(20))
    assert by_rank(nb, "epoch, i") == [(1, 9)]


def test_on_four_ranks_ddp_sums_in_an_unbroken_runs_order_after_errors_in_its_first_steps(nb):
    nb.run("%ezpz_cluster restart -n 4")
    loop = """for x in loader:
    opt.zero_grad(); loss = loss_of(x); trip("before backward"); loss.backward(); trip("before step"); opt.step()"""
    build = "build(); model = nn.parallel.DistributedDataParallel(model.module, bucket_cap_mb=0.0003)"
    check = unbroken(nb, build, loop)
    for faults in ([("forward", 0)], [("before step", 0)], [("before backward", 1), ("before backward", 0)]):
        on_ranks(nb, build)
        for number, (place, passes) in enumerate(faults):
            on_ranks(nb, f"torch.fault = [{place!r}, 2, {passes}]")
            nb.fail("%ezpz_resume" if number else f"%%distributed\n{loop}")
        nb.run("%ezpz_resume")
        check(faults)
