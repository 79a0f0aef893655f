"""What a release wrote opens whole. record.py has the code that wrote it."""

import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import ezpz_nb as ezpz
from ezpz_nb import cli, job
from tests.released.surface import PACKAGE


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
    assert (found.slots, found.cpus, job.job_end_time(found)) == ((2, 2), (16, 8), 4102444800)


def test_a_list_of_machines(release):
    assert job.machine_for("gpu01", {"EZPZ_NB_HOME": "state", "SLURM_CLUSTER_NAME": "ours"}) == job.Machine(
        name="Ours",
        hosts=("gpu*",),
        when={"SLURM_CLUSTER_NAME": "ours"},
        devices_per_node=2,
        cpu_bind={"2": "mask_cpu:0xff,0xff00"},
        interface="ib0",
        env={"NCCL_SOCKET_IFNAME": "ib0"},
    )


def test_pickled_objects(release):
    objects = pickle.loads((release / "objects.pickle").read_bytes())
    model = objects["model"]
    assert type(model.forward).__name__ == "_Forward"
    output = model(torch.tensor([[1.001, 1.0]]))  # which bfloat16 rounds to 1
    assert (output.dtype, output.item()) == (torch.float32, 6)
    assert objects["recomputed"](None, model.eval(), abs, -1) == 1
    assert [batch.tolist() for batch in objects["loader"]] == [[0, 1], [2, 3], [4, 5]]
    assert objects["history"].history["loss"][:2] == [6, 4] and objects["history"].tracker.sinks == []
    assert objects["summary"].parameters == 3
    assert repr(objects["profile"]).startswith("Profile of rank 0")
    assert objects["result"].ranks == (0,) and "41" in objects["result"].text
    assert (objects["status"].state, objects["status"].ranks[0].host) == ("idle", "gpu01")
    assert objects["placement"] == ezpz.dist.Placement(1, 2, 0, 1, 1, 2, "gpu02")
    assert objects["options"] == job.LaunchOptions(n=2, env={"A": "1"})
    plan = objects["plan"]
    assert (plan.world_size, str(plan.allocation), str(plan.library)) == (2, "Slurm job 4242", "MPICH 4.2")
    assert objects["doctor"].ok and "MPICH 4.2" in str(objects["doctor"])
    kinds = "EzpzError UsageError StartError CellError CellInterrupted RankDied"
    assert [type(error) for error in objects["errors"]] == [getattr(ezpz, name) for name in kinds.split()]
    assert [(str(error), error.ranks, error.ename) for error in objects["errors"][3:]] == [
        ("why", (1,), "KeyError")
    ] * 3


@pytest.mark.parametrize(
    "name", ["job.allocation:Allocation", "history.tracker:Tracker", "notebook.running:CellResult"]
)
def test_a_class_that_has_moved_is_found_by_a_process_that_has_imported_nothing(name):
    module, kind = name.split(":")
    code = f"import io, pickle; print(pickle.Unpickler(io.BytesIO()).find_class('ezpz_nb.{module}', '{kind}').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True) == f"{kind}\n"
