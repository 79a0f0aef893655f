"""Autosave with no flags: when it comes, what it writes, and what it leaves on the disk."""

import json
import re
import signal

import pytest

from tests.notebook.helpers import CLUSTER, by_rank, eventually, on_ranks
from tests.safety.training import LOOP, outcome, plan_signals, prepare, saved

pytestmark = [pytest.mark.restarts, pytest.mark.accelerator, pytest.mark.timeout(180)]
START = "%ezpz_cluster start -n 2"


def autosave(kernel, in_background=True):
    take = f"{CLUSTER}.session.snapshots.take({CLUSTER}.session.ranks, 'autosave', in_background={in_background})"
    return kernel.run(f"_ = {take}")


def test_a_dead_shard_costs_only_the_steps_since_an_autosave_that_nobody_asked_for(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run(START)
    expected = prepare(kernel, shard=True, pace=0.5, set_up="log = open(f'log{rank}', 'w')")
    cell = kernel.send(f"%%distributed\n{LOOP}        ezpz.log(step=done, done=done)")
    kernel.wait_for_text(cell, "Latest snapshot: step")
    plan_signals(tmp_path, 1, 99, signal.SIGKILL)
    (tmp_path / "go").touch()
    assert "%ezpz_resume replaces the ranks" in kernel.finish(cell).error
    assert not cell.stream("stderr") and (tmp_path / "outputs/snapshots/.gitignore").read_text() == "*\n"
    kernel.run("%ezpz_resume")
    assert outcome(kernel) == expected
    assert re.search(r"Latest snapshot: step \d+, \d+ s ago", kernel.run("%ezpz_cluster status").text)


def test_what_has_not_changed_is_stored_once_and_each_snapshot_is_whole_alone(new_kernel, tmp_path):
    scratch = tmp_path / "scratch"
    machines = {"version": 3, "machines": [{"name": "here", "hosts": ["*"], "scratch": "$SCRATCH"}]}
    (tmp_path / "machines.json").write_text(json.dumps(machines))
    kernel = new_kernel(env={"EZPZ_NB_MACHINES": str(tmp_path / "machines.json"), "SCRATCH": str(scratch)})
    kernel.run(START)
    on_ranks(
        kernel,
        "frozen = torch.full([4 << 20], rank + 1.0, device=device); own = frozen[: 1 << 20] * 100",
    )
    kernel.run("%ezpz_cluster save named")
    for _ in range(4):
        on_ranks(kernel, "own.data += 1")  # torch counts no change through `.data`
        autosave(kernel)
    expected = by_rank(kernel, "frozen.sum().item(), own.sum().item()")
    named, earlier, latest = saved(tmp_path)
    assert named.path == tmp_path / "named" and scratch in latest.path.parents
    on_disk = {file.stat().st_ino: file.stat().st_size for file in scratch.rglob("*.data")}
    assert 48 << 20 < sum(on_disk.values()) < 49 << 20  # `frozen` once, and `own` twice, on two ranks
    earlier.remove()
    kernel.run(f"%ezpz_cluster restart\n%ezpz_cluster restore {latest.path}")
    assert by_rank(kernel, "frozen.sum().item(), own.sum().item()") == expected

    # These ranks' own autosave does not hide the snapshot that the user has restored.
    on_ranks(kernel, "own += 1")
    autosave(kernel)
    assert len(saved(tmp_path, "autosave")) == 2
    kernel.run("%ezpz_cluster restore")
    assert by_rank(kernel, "frozen.sum().item(), own.sum().item()") == expected


def test_cells_run_while_a_snapshot_is_written_and_do_not_change_it(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run(START)
    slow_disk = """import os, time, numpy
from ezpz_nb.snapshot import writing
def flush(path):
    open("writing", "w").close()
    while os.path.exists("slow"): time.sleep(0.02)
def hash_late(blob, on_chunk, hash_of=writing.blobs.hash_of):
    if __import__("threading").current_thread().name != "MainThread": flush(None)
    return hash_of(blob, on_chunk)
writing.blobs.hash_of = hash_late
tensor, array = torch.zeros(1000, device=device), numpy.zeros(1000)"""
    on_ranks(kernel, slow_disk)
    (tmp_path / "slow").touch()
    take = f"{CLUSTER}.session.snapshots.take({CLUSTER}.session.ranks, 'autosave', in_background=True)"
    kernel.run(f"import threading; saver = threading.Thread(target=lambda: {take}); saver.start()")
    eventually((tmp_path / "writing").exists)
    on_ranks(kernel, "tensor += 1; array += 1")
    kernel.run("%ezpz_cluster save meanwhile")
    assert [each.reason for each in saved(tmp_path)] == ["save"]
    (tmp_path / "slow").unlink()
    kernel.run("saver.join()")
    for snapshot, total in zip(saved(tmp_path), (0, 2000)):
        kernel.run(f"%ezpz_cluster restore {snapshot.path}")
        assert by_rank(kernel, "tensor.sum().item() + array.sum().item()") == [total] * 2

    # With no memory for a copy, the main thread writes, and so does not wait for this disk.
    on_ranks(
        kernel,
        "import ezpz_nb.engine.snapshots as module; module.available_memory = lambda: 0; tensor += rank + 1",
    )
    (tmp_path / "slow").touch()
    autosave(kernel)
    assert saved(tmp_path)[-1].reason == "autosave"


def test_a_save_that_would_take_half_of_the_disk_is_skipped_and_that_is_said_once(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run("import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=6 << 20)")
    kernel.run(f"{START} --autosave 0.005")
    cell = on_ranks(kernel, "x = torch.ones(1 << 20)\nfor _ in range(40): __import__('time').sleep(0.05)")
    kernel.run("%ezpz_cluster save")
    assert sum(each.text.count("Autosave is skipped") for each in kernel.cells.values()) == 1
    assert "over half of the" in kernel.run("%ezpz_cluster status").text
    assert [each.reason for each in saved(tmp_path) if each.size > 1 << 20] == ["save"] and cell.ok
