"""The library in the ranks of a real kernel."""

import pytest

from tests.library.ranks import ROOT
from tests.library.training import reference
from tests.support.devices import deepspeed_runs

pytestmark = pytest.mark.accelerator
IMPORT = f"import sys\nsys.path.append({str(ROOT)!r})\nfrom tests.library import training\nsys.path.pop()\n"


def test_a_scripts_set_up_and_clean_up_leave_the_cluster_working(nb):
    nb.run("%%distributed\nassert ezpz.setup_torch('DDP', port='1234', seed=1) == rank\nezpz.cleanup()")
    assert "2" in nb.run("%distributed ezpz.all_reduce(1)").text


def test_a_batch_script_runs_in_the_ranks_but_not_as_their_child(nb, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import ezpz_nb as ezpz\nezpz.setup_torch()\nprint('sum', ezpz.all_reduce(21))\nezpz.cleanup()"
    )
    child = nb.run(f"%%distributed\nimport os, sys\n!{{sys.executable}} {script}")
    assert "is the child of an MPI rank" in child.text
    assert "sum 42" in nb.run(f"%distributed %run {script}").text


@pytest.mark.parametrize(
    "backend",
    [
        "'ddp'",
        "'ddp', shard_optimizer=True",
        "'fsdp'",
        *(pytest.param(f"'ds', zero_stage={stage}", marks=deepspeed_runs) for stage in (1, 3)),
    ],
)
def test_ranks_that_fail_at_different_batches_accumulate_in_step_again(nb, backend):
    nb.run(
        f"%%distributed\n{IMPORT}"
        f"b = training.start({backend}, gradient_accumulation_steps=3)\n_ = training.loop(b, range(3))",
        timeout=100,
    )
    failure = nb.fail(
        "%%distributed\nfor index in range(50, 56):\n"
        "    assert rank == 0 or index < 51, 'mine'\n    b.backward(training.loss_of(b, index))\n    b.step()"
    )
    assert "mine" in failure.error
    nb.run("%%distributed\nweights = training.loop(b, range(3, 9))['weights']\nb.close()\ndel b")
    nb.run("%ezpz_pull weights --all")
    expected = reference(range(9), gradient_accumulation_steps=3)["weights"]
    assert nb.value("weights") == [pytest.approx(expected, abs=1e-5)] * 2


def test_the_smoke_test_in_a_cell(nb):
    cell = nb.run(
        "%%distributed\nfrom ezpz_nb import test_dist\n_ = test_dist.run(train_iters=12, layer_sizes=16)"
    )
    assert "Passed: 2 rank(s)" in cell.text
    assert nb.value("get_ipython().run_line_magic('ezpz_metrics', '')['step'].tolist()") == list(range(6, 13))
