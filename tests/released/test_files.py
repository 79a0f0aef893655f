"""What a release wrote opens whole. record.py has the code that wrote it."""

import json
import math
import os

import numpy as np
import pytest
import torch

import ezpz_nb as ezpz
from ezpz_nb import cli, job
from ezpz_nb.batch.submission import Submission
from ezpz_nb.job.batch import all_jobs
from ezpz_nb.job.machines import machine_for
from ezpz_nb.job.schedulers import job_end_time
from ezpz_nb.snapshot import folders
from tests.released import training
from tests.released.conftest import RELEASES

since_f72a25b = pytest.mark.parametrize(
    "release",
    [each for each in RELEASES if each.name != "3a2bd94"],
    indirect=True,
    ids=lambda each: each.name,
)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE", "cpu")


def test_a_run_of_two_ranks(release):
    history = ezpz.History.load("run")
    assert (history.name, history.config) == ("renamed", {"lr": 0.5, "note": "naïve"})
    frame = history.to_dataframe(per_rank=True)
    assert list(frame) == ["step", "rank", "loss", "train/tokens"]
    rows = [[0, 0, 6, 0], [0, 1, 9, 0], [1, 0, 4, 8], [1, 1, 5.5, 8]]
    np.testing.assert_array_equal(frame, [*rows, [2, 0, math.nan, math.nan], [2, 1, math.inf, math.nan]])


def test_a_checkpoint_resumes_with_its_weights_settings_and_momentum(release):
    backend = ezpz.get_backend("single")
    model, _ = backend.wrap(torch.nn.Linear(2, 1), lambda parameters: torch.optim.SGD(parameters, lr=9))
    assert (backend.load("checkpoint"), backend.steps) == ({"epoch": 7}, 2)
    assert (model.weight.tolist(), model.bias.tolist()) == ([[-0.875, 0.125]], [1.75])
    backend.backward(0 * model(torch.ones(2)).sum())
    backend.step()
    assert (model.weight.tolist(), model.bias.tolist()) == ([[-1.4375, -0.4375]], [1.375])


def test_a_saved_job(release, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_", "COBALT_", "LSB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("EZPZ_NB_HOME", str(release / "state"))
    monkeypatch.setenv("PATH", str(release))  # no scheduler is asked
    monkeypatch.setattr("ezpz_nb.job.hosts.network.resolve", lambda host: None)
    assert cli.main(["jobenv", "load", "4242"]) == 0
    assert "export SLURM_JOB_NODELIST='gpu[01-02]'" in capsys.readouterr().out
    found = job.find_allocation()
    assert (found.scheduler, found.job_id, found.hosts) == ("slurm", "4242", ("gpu01", "gpu02"))
    assert (found.slots, found.cpus, job_end_time(found)) == ((2, 2), (16, 8), 4102444800)


def test_a_list_of_machines(release):
    (stored,) = json.loads((release / "state/machines.json").read_text())["machines"]
    machine = machine_for("gpu01", {"EZPZ_NB_HOME": "state", "SLURM_CLUSTER_NAME": "ours"})
    assert {name: json.loads(json.dumps(getattr(machine, name))) for name in stored} == stored


@since_f72a25b
def test_a_submitted_job(release, monkeypatch, capsys):
    monkeypatch.setenv("EZPZ_NB_HOME", str(release / "state"))
    monkeypatch.setenv("PATH", str(release))  # no scheduler is asked
    assert cli.main(["jobs"]) == 0
    assert {"77", "sweep.ipynb", "finished"} <= set(capsys.readouterr().out.split())
    submission = Submission.open(release / all_jobs()[0].details["submission"])
    assert (submission.parameters, [each.outcome for each in submission.job_records()]) == (
        {"lr": "0.5"},
        ["finished"],
    )


@since_f72a25b
def test_a_snapshots_tensors_are_read_with_any_torch(release):
    tensors = ezpz.read_snapshot("snapshot")
    assert tensors["sharded.first.weight"].shape == tensors["replicated.first.weight"].shape == (3, 2)
    assert tensors["optimizers.1.state.0.momentum_buffer"].abs().sum() > 0


@since_f72a25b
def test_a_snapshot_trains_on_bit_for_bit(release):
    if folders.read(release / "snapshot").torch.partition("+")[0] != torch.__version__.partition("+")[0]:
        pytest.skip("its FSDP2 objects are those of another torch")
    with ezpz.Cluster(n=2) as cluster:
        cluster.restore("snapshot")
        cluster.run(training.AFTER_THE_SNAPSHOT)
        assert cluster.pull_all("state()") == json.loads((release / "snapshot-expected.json").read_text())
    rows = ezpz.History.load("snapshot-run").to_dataframe(per_rank=True)
    assert rows[["step", "rank"]].values.tolist() == [[step, rank] for step in range(5) for rank in range(2)]
