"""Saving, restoring and handing over, with real ranks."""

import ast
import os
import signal
import time
from pathlib import Path

import pytest
import torch

import ezpz_nb
from ezpz_nb.snapshot import folders
from tests.notebook.helpers import (
    CLUSTER,
    assert_all_end,
    by_rank,
    descendants,
    eventually,
    fails_on_ranks,
    on_ranks,
    stop,
)

pytestmark = pytest.mark.accelerator

TRAINING = """
import os, time
from torch import nn
torch.manual_seed(0)
class Net(nn.Sequential):
    def __init__(self): super().__init__(nn.Linear(8, 256), nn.Dropout(0.2), nn.Linear(256, 256))
model = nn.parallel.DistributedDataParallel(Net().to(device), process_group=dist.new_group())
opt = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.9**n)
torch.manual_seed(rank); mine = f'part-{rank}'
def train(steps, before_step=lambda: None):
    losses = []
    for _ in range(steps):
        opt.zero_grad(); loss = model(torch.randn(4, 8, device=device)).square().mean(); loss.backward()
        before_step(); opt.step(); schedule.step(); losses.append(loss.item())
        ezpz.log(loss=loss, step=schedule.last_epoch)
    return losses
def weights(): return sum(each.double().sum().item() for each in model.parameters())
train(3);
"""
KILL = "os.kill(os.getpid(), 9)"


@pytest.fixture
def lab(own_kernel, tmp_path):
    own_kernel.run(f"%cd -q {tmp_path}")
    if not own_kernel.run("%ezpz_cluster start -n 2", check=False).ok:
        own_kernel.run("%ezpz_cluster restart --reset-flags -n 2")
    own_kernel.run(f"{CLUSTER}.session.snapshots.paths.clear()")
    on_ranks(
        own_kernel,
        f"%reset_selective -f ^(?!rank$|local_rank$|world_size$|device$|torch$|dist$|ezpz$)\n{TRAINING}",
    )
    return own_kernel


def saved(folder):
    return sorted(
        map(folders.read, (file.parent for file in folder.glob("outputs/snapshots/*/snapshot.json"))),
        key=lambda s: s.time,
    )


@pytest.mark.faults
def test_new_processes_go_on_exactly_and_replicas_are_stored_once(lab, tmp_path):
    on_ranks(lab, "import socket; connection = socket.socket() if rank else None")
    said = lab.run("%ezpz_cluster save").text
    assert "step 3" in said and "`connection` on rank 1: cannot pickle 'socket' object" in said
    (snapshot,) = saved(tmp_path)
    one_replica = 4 * 3 * by_rank(lab, "sum(each.numel() for each in model.parameters())")[0]
    assert one_replica < snapshot.size < 1.6 * one_replica  # with its gradients
    assert torch.is_tensor(ezpz_nb.read_snapshot(snapshot.path)["model.2.weight"])
    expected = by_rank(lab, "train(4)")
    lab.run("%ezpz_cluster restart")
    on_ranks(lab, "dist.new_group([0]); dist.new_group([1]);")  # so the saved group's name is taken
    assert "Restored outputs/snapshots/" in lab.run("%ezpz_cluster restore").text
    assert by_rank(lab, "(train(4), mine)") == [(expected[0], "part-0"), (expected[1], "part-1")]
    heading, row = lab.run("%ezpz_cluster snapshots").text.splitlines()
    assert heading.split()[-4:] == ["size", "ranks", "last", "step"] and row.split()[-2:] == ["2", "3"]
    error = fails_on_ranks(lab, "train(2, lambda: 1 / rank)").error
    assert "replicas of `model` had come apart" in error and len(set(by_rank(lab, "weights()"))) == 1


def test_what_is_refused_changes_nothing(lab, tmp_path):
    assert "There is no snapshot" in lab.fail("%ezpz_cluster restore").error
    lab.run("%ezpz_cluster save 'my run'")
    before = by_rank(lab, "(train(1), weights())[1]")
    manifest = tmp_path / "my run" / folders.MANIFEST
    text = manifest.read_text()
    manifest.write_text(text.replace('"ranks": 2', '"ranks": 4'))
    assert "is of 4 rank(s), and the cluster has 2" in lab.fail("%ezpz_cluster restore 'my run'").error
    manifest.write_text(text.replace('"torch": "', '"torch": "1.').replace('"python": "', '"python": "2.'))
    data = next(tmp_path.glob("my run/*/rank-1.data"))
    whole = data.read_bytes()
    data.write_bytes(bytes(len(whole)))
    assert "rank-1.data is damaged" in lab.fail("%ezpz_cluster restore 'my run'").error
    lab.run(
        "import shutil, types; usage = shutil.disk_usage; shutil.disk_usage = lambda _: types.SimpleNamespace(free=9)"
    )
    error = lab.fail(
        "try: get_ipython().run_line_magic('ezpz_cluster', 'save')\nfinally: shutil.disk_usage = usage"
    ).error
    assert "make room" in error and not list(tmp_path.glob("outputs/snapshots/[!.]*"))
    assert "needs as many ranks" in lab.fail("%ezpz_cluster restart --keep-variables -n 1").error
    assert by_rank(lab, "weights()") == before
    data.write_bytes(whole)
    said = lab.run("%ezpz_cluster restore 'my run'").text
    assert (
        f"torch 1.{torch.__version__}, and the ranks have {torch.__version__}" in said
        and "Python 2.3" in said
    )


def test_a_long_save_shows_progress_and_stop_leaves_the_earlier_one(lab, tmp_path):
    lab.run("%ezpz_cluster save kept")
    code = f"""class Slow:
    def __reduce__(self):
        while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.02)
        return int, ()
slow = Slow(); train(1);"""
    on_ranks(lab, code)
    cell = lab.send("%ezpz_cluster save kept")
    lab.wait_for_text(cell, "still on ranks 0-1")
    assert "Earlier snapshots are whole" in stop(lab, cell).error
    (tmp_path / "go").touch()
    assert (
        "step 3" in lab.run("%ezpz_cluster restore kept").text
        and len(list((tmp_path / "kept").iterdir())) == 2
    )


def test_a_background_cell_is_saved_and_restored_at_one_step(lab):
    on_ranks(lab, "for _ in range(10**6): train(1); time.sleep(0.01)", "--background")
    lab.run("%ezpz_cluster save")
    assert "The running cell" in lab.run("%ezpz_cluster restore").text
    lab.run("%ezpz_cluster interrupt")
    step = lab.value(f"{CLUSTER}.restore().step")
    assert by_rank(lab, "schedule.last_epoch") == [step] * 2 and len(set(by_rank(lab, "weights()"))) == 1


@pytest.mark.faults
def test_a_dead_rank_gets_the_replica_and_its_own_older_variables(lab):
    on_ranks(lab, "part = torch.full((99,), rank); holder = [part, opt]; inner = [part, opt.param_groups[0]]")
    lab.run("%ezpz_cluster save")
    on_ranks(lab, "mine += '!'; part += 2; newer = torch.full((99,), rank)")
    error = fails_on_ranks(lab, f"train(2); train(1, lambda: rank or {KILL}); dist.barrier()").error
    assert "restart --keep-variables" in error
    said = lab.run("%ezpz_cluster restart --keep-variables").text
    older, lost = (
        next(line for line in said.splitlines() if words in line) for words in ("As they were", "Lost")
    )
    assert "step 3" in older and "`part`" in older and "`model`" not in older and "`train`" not in older
    assert "`newer`" in lost and "`inner`" in lost
    found = by_rank(
        lab,
        "(schedule.last_epoch, mine, int(part[0]), 'newer' in globals(), holder[0] is part, holder[1] is opt)",
    )
    assert found == [(6, "part-0!", 0, False, True, True), (6, "part-1!", 3, True, True, True)]
    assert len(set(by_rank(lab, "(train(2), weights())[1]"))) == 1


def test_a_dead_ranks_backend_loader_and_history_go_on_with_its_peers(lab):
    code = """b = ezpz.get_backend('ddp', batch_size_per_device=2)
net, _ = b.wrap(nn.Linear(1, 1), lambda parameters: torch.optim.Adam(parameters))
loader, history = b.loader(torch.arange(8.0)[:, None]), ezpz.History()
def one_pass():
    seen = []
    for x in loader:
        b.backward(net(x.to(device)).sum()); b.step(); history.update({'x': 1}, step=b.steps)
        seen += x.flatten().tolist()
    return seen
one_pass();"""
    on_ranks(lab, code)
    lab.run("%ezpz_cluster save")
    fails_on_ranks(lab, "one_pass(); 1 / 0")
    fails_on_ranks(lab, f"one_pass(); rank or {KILL}; dist.barrier()")
    assert "Lost" not in lab.run("%ezpz_cluster restart --keep-variables").text
    first, second = by_rank(lab, "(one_pass(), b.rank, b.steps, loader._epoch, net.module.weight.item())")
    assert sorted(first[0] + second[0]) == [*range(8)] and (first[1], second[1]) == (0, 1)
    assert first[2:] == second[2:] and first[2] == 8


def test_replicas_inside_an_object_are_brought_up_to_date(lab):
    on_ranks(lab, "import types; box = types.SimpleNamespace(model=model, opt=opt); del model, opt, schedule")
    on_ranks(lab, "box.own = torch.full((99,), rank)")  # so the new rank takes its own, older box
    lab.run("%ezpz_cluster save")
    step = "box.model(torch.ones(8, device=device)).sum().backward(); box.opt.step()"
    fails_on_ranks(lab, f"for _ in range(3): {step}\nrank and {KILL}; dist.barrier()")
    assert (
        "from rank 0 to rank 1: `box.model` and `box.opt`"
        in lab.run("%ezpz_cluster restart --keep-variables").text
    )
    one, other = by_rank(
        lab, "[(each.sum().item(), int(box.opt.state[each]['step'])) for each in box.model.parameters()]"
    )
    assert one == other and one[0][1] == 6


@pytest.mark.parametrize("has_snapshot", [True, False])
def test_lost_shards_take_all_ranks_back_or_are_refused(lab, has_snapshot):
    code = """from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
shards = distribute_tensor(torch.arange(5.0), init_device_mesh(device.type, (2,)), [Shard(0)])"""
    on_ranks(lab, code)
    if has_snapshot:
        path = lab.value(f"str({CLUSTER}.save().path)")
        assert ezpz_nb.read_snapshot(path, 1)["shards"].tolist() == [0, 1, 2, 3, 4]
    fails_on_ranks(lab, f"train(2); shards += 1; rank and {KILL}; dist.barrier()")
    cell = lab.run("%ezpz_cluster restart --keep-variables", check=has_snapshot)
    assert "The shards of rank 1 are gone" in cell.text
    if has_snapshot:
        assert "go back from step 5" in cell.text and "went back to" in cell.text and "step 3" in cell.text
        assert (
            by_rank(lab, "(schedule.last_epoch, shards.full_tensor().tolist())") == [(3, [0, 1, 2, 3, 4])] * 2
        )
    else:
        assert not cell.ok and "5" in on_ranks(lab, "print(schedule.last_epoch)", "--ranks 0").text


@pytest.mark.parametrize("flags", ["", "--no-recovery"])
def test_a_stuck_rank_hands_its_variables_over(lab, tmp_path, flags):
    if flags:
        lab.run(f"%ezpz_cluster restart --keep-variables -n 2 {flags}")
    before = by_rank(lab, "weights()")
    wait = "dist.barrier()" if flags else "__import__('mpi4py.MPI').MPI.COMM_WORLD.recv(source=1)"
    cell = lab.send(f"%%distributed\nprint('in')\nif rank == 0: {wait}")
    lab.wait_for_text(cell, "waiting in")
    lab.interrupt()
    if not flags:
        lab.wait_for_text(cell, "Not stopped yet")
        lab.interrupt()
    assert "Stuck" in lab.finish(cell).error and "--keep-variables" in cell.error
    assert (
        "The variables are back" in lab.run("%ezpz_cluster restart --keep-variables --reset-flags -n 2").text
    )
    assert by_rank(lab, "weights()") == before and len(set(by_rank(lab, "(train(2), weights())[1]"))) == 1
    assert saved(tmp_path) == []


def test_a_start_that_fails_leaves_the_variables_on_disk(lab):
    error = lab.fail("%ezpz_cluster restart --keep-variables -n 2 --wrapper false").error
    lab.run("%ezpz_cluster start -n 2")
    lab.run(error[error.rindex("%ezpz_cluster restore") :])
    assert by_rank(lab, "mine") == ["part-0", "part-1"]


def test_autosave_keeps_two_and_outlives_the_kernel(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run("%ezpz_cluster start -n 2 --autosave 0.005")
    on_ranks(kernel, TRAINING)
    eventually(
        lambda: kernel.value(f"{CLUSTER}.session.snapshots.saved_activity") == (1, 0)
    )  # after the cell, not in it
    latest = saved(tmp_path)[-1]
    time.sleep(1)
    assert saved(tmp_path)[-1] == latest and latest.step == 3  # nothing has run since
    on_ranks(kernel, "while True: train(1); time.sleep(0.01)", "--background")
    seen = set()
    eventually(
        lambda: (
            seen.update(ast.literal_eval(kernel.value(f"str([s.step for s in {CLUSTER}.snapshots()])")))
            or len(seen) > 4
        )
    )
    processes = descendants(kernel)
    os.kill(kernel.value("__import__('os').getpid()"), signal.SIGKILL)
    assert_all_end(processes)
    assert len(saved(tmp_path)) in (2, 3)  # the kill may fall before the oldest is removed
    later = new_kernel()
    assert "%ezpz_cluster restore outputs/snapshots/" in later.run("%ezpz_cluster start -n 2").text
    later.run("%ezpz_cluster restore")
    assert by_rank(later, "schedule.last_epoch") == [saved(tmp_path)[-1].step] * 2


@pytest.mark.parametrize("flag", ["", "--no-final-save"])
def test_the_ranks_save_once_ahead_of_the_jobs_end_and_train_on(lab, tmp_path, flag):
    if flag:
        lab.run(f"%ezpz_cluster restart --keep-variables -n 2 {flag}")
    cell = on_ranks(lab, "while True: train(1); time.sleep(0.01)", "--background")
    lab.run(
        f"ranks = {CLUSTER}.session.ranks; ranks.owner.call(lambda: ranks.change.job_end_found({time.time() + 1}))"
    )
    if not flag:
        lab.wait_for_text(cell, "The job ends soon")
    time.sleep(2.5)
    lab.run("%ezpz_cluster interrupt")
    snapshots = saved(Path(tmp_path))
    assert [each.reason for each in snapshots] == ["job end"] * (not flag)
    assert all(each.step < by_rank(lab, "schedule.last_epoch")[0] for each in snapshots)
