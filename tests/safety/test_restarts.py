"""--max-restarts: a cell goes on by itself after a death."""

import os
import signal
import time

import pytest

from tests.notebook.helpers import begin, eventually, fails_on_ranks, on_ranks
from tests.safety.training import LOOP, outcome, plan_signals, prepare, saved

pytestmark = [pytest.mark.restarts, pytest.mark.timeout(180)]
START = "%ezpz_cluster start -n 2 --autosave 0.005"
KILL = signal.SIGKILL


@pytest.mark.parametrize("flag", [pytest.param("", marks=pytest.mark.accelerator), "--background"])
def test_a_cell_goes_on_after_two_deaths_with_one_chart_and_each_step_once(new_kernel, tmp_path, flag):
    kernel = new_kernel()
    kernel.run(f"{START} --max-restarts 2")
    expected = prepare(kernel, shard=not flag, pace=0.05)
    plan_signals(tmp_path, 0, 40, KILL)
    plan_signals(tmp_path, 1, 90, KILL)
    cell = on_ranks(kernel, f"{LOOP}        ezpz.log(step=done, done=done)\nprint('the end')", flag)
    kernel.wait_for_text(cell, "the end")
    kernel.run("%ezpz_cluster wait")
    assert outcome(kernel) == expected
    assert (
        "Rank 1 on" in cell.text
        and "This is restart 2 of 2" in cell.text
        and "go back from step" in cell.text
    )
    assert "restart --keep-variables" not in cell.text
    assert sum("<ezpz-dashboard" in each for each in cell.data("text/html")) == 1
    assert kernel.value("list(get_ipython().run_line_magic('ezpz_metrics', '')['done'])") == [*range(1, 101)]


def test_it_stops_when_the_restarts_are_used_up_or_bring_no_progress(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run(f"{START} --max-restarts 1")
    expected = prepare(kernel, pace=0.05)
    plan_signals(tmp_path, 0, 40, KILL)
    plan_signals(tmp_path, 0, 90, KILL)
    assert "--max-restarts 1 is used up" in fails_on_ranks(kernel, LOOP).error
    kernel.run("%ezpz_resume")
    assert outcome(kernel) == expected

    kernel.run(
        "%ezpz_cluster restart --autosave 60 --max-restarts 5\n%distributed import os\n%ezpz_cluster save"
    )
    cell = fails_on_ranks(kernel, "for i in range(3): os.kill(os.getpid(), 9)")
    assert "died twice with no new snapshot" in cell.error and cell.text.count("This is restart") == 1


def test_with_no_kernel_the_caretaker_restarts_the_ranks_and_a_kernel_attaches_to_the_new_ones(
    new_kernel, tmp_path
):
    kernel = new_kernel()
    kernel.run(f"{START} --max-restarts 3 --keep 5\n%env SET_LATER=yes")
    expected = prepare(kernel, shard=True, pace=0.05)
    cell = f"while not os.path.exists('alone'): time.sleep(0.05)\n{LOOP}\nopen(os.environ['SET_LATER'], 'w').close()"
    plan_signals(tmp_path, 0, 50, KILL)
    plan_signals(tmp_path, 1, 90, KILL)
    begin(kernel, cell)
    os.kill(kernel.manager.provisioner.pid, KILL)
    gone = time.time()
    eventually(lambda: any(each.time > gone + 1 for each in saved(tmp_path)), 30)  # the caretaker is there
    (tmp_path / "alone").touch()
    eventually((tmp_path / "yes").exists, 90)
    kernel.manager.restart_kernel(now=True)
    kernel.client.wait_for_ready(60)
    try:
        said = kernel.run("%load_ext ezpz_nb\n%ezpz_cluster attach\n%ezpz_cluster wait").text
        assert "This is restart 1 of 3" in said and "This is restart 2 of 3" in said, said
        assert outcome(kernel) == expected
    finally:
        kernel.run("%ezpz_cluster stop")
