"""With no flags, ranks that are about to end are saved, and %ezpz_resume goes on from there."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from tests.notebook.helpers import assert_all_end, begin, by_rank, descendants, on_ranks
from tests.safety.training import LOOP, outcome, prepare, saved

pytestmark = [pytest.mark.restarts, pytest.mark.timeout(180)]
START = "%ezpz_cluster start -n 2"
# Its pickle takes long only once there is no kernel, so that the next one has something to wait for.
SLOW_TO_SAVE = """class Slow:
    def __reduce__(self):
        while os.path.exists("slow"): time.sleep(0.05)
        return int, ()
slow = Slow()"""


def go_on(kernel, folder, expected):
    (folder / "go").touch()
    kernel.run("%ezpz_resume")
    assert outcome(kernel) == expected


@pytest.mark.accelerator
def test_a_restarted_kernel_waits_for_the_last_save_of_a_sharded_model(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run(START)
    expected = prepare(kernel, shard=True, set_up=SLOW_TO_SAVE)
    processes = descendants(kernel)
    begin(kernel, LOOP)
    time.sleep(0.5)
    (tmp_path / "slow").touch()
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(60)
    cell = kernel.send(f"%load_ext ezpz_nb\n{START}")
    kernel.wait_for_text(cell, "which is taking its last save. Reading the variables, still on ranks 0-1")
    (tmp_path / "slow").unlink()
    assert "just before it ended" in kernel.finish(cell).text and "Waiting" not in cell.text
    assert_all_end(processes)
    go_on(kernel, tmp_path, expected)


def test_a_killed_kernels_ranks_are_saved_where_they_are_unless_that_is_turned_off(new_kernel, tmp_path):
    for flag in ("--no-autosave", ""):
        kernel = new_kernel()
        kernel.run(f"{START} {flag}")
        expected = prepare(kernel)
        processes = descendants(kernel)
        begin(kernel, LOOP)
        os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
        assert_all_end(processes, 30)
        assert len(saved(tmp_path, "last save")) == (0 if flag else 1)
    assert saved(tmp_path)[-1].in_cell
    later = new_kernel()
    later.run(START)
    go_on(later, tmp_path, expected)


def test_stop_saves_nothing_and_neither_does_the_end_of_a_kernel_with_no_training(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run(START)
    prepare(kernel)
    kernel.run(f"%ezpz_cluster stop\n{START}\n%distributed x = 1")
    processes = descendants(kernel)
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    assert_all_end(processes, 20)
    assert not saved(tmp_path, "last save")


def test_a_kept_cluster_is_saved_when_its_time_runs_out(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run(f"{START} --keep 0.03")
    prepare(kernel)
    processes = descendants(kernel)
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    assert_all_end(processes, 30)
    assert saved(tmp_path)[-1].ranks == 2


@pytest.mark.parametrize("flag", ["", "--no-fork"])
def test_a_warning_saves_and_trains_on_and_sigterm_saves_and_ends_the_rank(new_kernel, tmp_path, flag):
    kernel = new_kernel()
    kernel.run(f"{START} {flag}")
    pool = (
        "import multiprocessing\nfor _ in range(5): multiprocessing.get_context('fork').Pool(2).terminate()"
    )
    expected = prepare(kernel, set_up=pool)  # those signals are not the rank's
    cell = begin(kernel, LOOP)
    processes = kernel.offspring(kernel.manager.provisioner.pid)
    keeper = next(each for each in processes if each.cmdline()[2:3] == ["ezpz_nb.daemons.keeper"])
    keeper.send_signal(signal.SIGUSR1)
    kernel.wait_for_text(cell, "The job ends soon")
    keeper.terminate()
    error = kernel.finish(cell).error
    assert "killed by SIGTERM" in error and "%ezpz_resume replaces the ranks" in error, cell.text
    assert "about to end, so they were saved" in cell.text
    go_on(kernel, tmp_path, expected)


def test_sigterm_to_every_process_with_loader_workers_leaves_a_place_to_go_on_from(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run(START)
    workers = "import functools; DataLoader = functools.partial(DataLoader, num_workers=1)"
    expected = prepare(kernel, set_up=workers)
    begin(kernel, LOOP)
    time.sleep(0.5)
    processes = kernel.offspring(kernel.manager.provisioner.pid)
    os.kill(kernel.manager.provisioner.pid, signal.SIGTERM)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert_all_end(processes, 40)
    assert saved(tmp_path)[-1].reason == "last save"
    later = new_kernel()
    later.run(START)
    go_on(later, tmp_path, expected)


def test_idle_ranks_are_saved_and_stopped_unless_that_would_lose_tensors(new_kernel, tmp_path):
    kernel = new_kernel()
    start = kernel.run(f"{START} --idle-timeout 0.03")
    on_ranks(
        kernel,
        "time = __import__('time'); time.sleep(3); x = torch.ones(2) * rank\nlost = (each for each in [x + 1])",
    )
    kernel.wait_for_text(start, "but go on, because they could not be saved")
    on_ranks(kernel, "del lost")
    kernel.wait_for_text(start, "so --idle-timeout has stopped them")
    assert "%ezpz_cluster restore" in kernel.fail("%distributed x").error
    kernel.run(f"{START}\n%ezpz_cluster restore")
    assert by_rank(kernel, "x.tolist()") == [[0, 0], [1, 1]]


def test_a_loaders_worker_that_dies_between_cells_does_not_end_its_rank(new_kernel):
    kernel = new_kernel()
    kernel.run(START)
    on_ranks(kernel, "batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))")
    workers = [psutil.Process(pid) for pid in by_rank(kernel, "batches._workers[0].pid")]
    for worker in workers:
        worker.kill()
    assert_all_end(workers)
    time.sleep(0.5)  # the rank is signalled only when their last threads have gone
    assert by_rank(kernel, "rank") == [0, 1]


def test_the_next_start_says_once_that_a_last_save_has_failed(new_kernel, tmp_path):
    (tmp_path / "outputs").write_text("A file is in the way.")
    kernel = new_kernel()
    kernel.run(START)
    prepare(kernel)
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    later = new_kernel()
    assert "The last save of an earlier cluster failed. Cannot write to" in later.run(START).text
    assert "failed" not in later.run(f"%ezpz_cluster stop\n{START}").text
