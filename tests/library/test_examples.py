"""The smoke test and the FSDP example, as functions and as commands."""

import contextlib
import io
import sys
from unittest import mock

import pandas
import pytest
import torch

import ezpz_nb as ezpz
from ezpz_nb import test_dist as smoke
from ezpz_nb.examples import datasets, fsdp, idx, models
from tests.library.ranks import refusal, run_command
from tests.library.test_datasets import DEBIAN, needs_fashion, write_set
from tests.support.devices import deepspeed_runs

pytestmark = pytest.mark.accelerator


def _run(example, **flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        result = {"smoke": smoke, "fsdp": fsdp}[example].run(**flags)
    return result.outdir, dict(result.metrics), output.getvalue()


def test_the_smoke_test_learns_logs_and_runs_twice(two, tmp_path):
    flags = {
        "train_iters": 45,
        "log_freq": 10,
        "warmup": 10,
        "layer_sizes": [64],
        "lr": 0.01,
        "outdir": tmp_path,
    }
    (outdir, metrics, output), (same_outdir, other, silence) = two.run(_run, "smoke", **flags)
    assert (outdir, outdir.parent, silence) == (same_outdir, tmp_path / "test_dist", "")
    assert metrics["accuracy"] > 0.85
    assert metrics["loss"] != other["loss"], "each rank has data of its own"
    for words in (
        "Data: synthetic",
        "no --dataset",
        "Set-up: import torch",
        "iter=45 ",
        "│",
        "Passed: 2 rank(s)",
    ):
        assert words in output
    table = pandas.read_csv(outdir / "metrics.csv")
    assert table["step"].tolist() == [20, 30, 40, 45]
    assert {"loss", "accuracy", "sps", "dt", "dtf", "dtb", "loss/std"} <= set(table)
    assert (outdir / "report.md").exists()

    again, repeated, _ = two.run(_run, "smoke", no_distributed_history=True, **flags)[0]
    assert again != outdir
    assert repeated["loss"] == metrics["loss"]


@pytest.mark.parametrize(
    "flags",
    [
        {"backend": "fsdp", "dtype": "bf16", "dataset": "digits"},
        pytest.param({"backend": "ds", "tp": 2}, marks=deepspeed_runs),
        {"pp": 2, "profile": True, "num_workers": 1},
    ],
    ids=str,
)
def test_the_smoke_tests_flags(two, tmp_path, flags):
    (outdir, first, output), (_, second, _) = two.run(_run, "smoke", train_iters=8, outdir=tmp_path, **flags)
    assert "Passed" in output
    assert (first["loss"] == second["loss"]) == ("tp" in flags or "pp" in flags), "data goes by dp rank"
    assert bool(list(outdir.rglob("*.json*gz")) + list(outdir.rglob("*.json"))) == ("profile" in flags)


def _broken_world(outdir):
    from ezpz_nb.backends.ddp import DDPBackend

    def never_exchange(backend):
        backend.model.require_backward_grad_sync = False

    with mock.patch.object(DDPBackend, "_prepare_batch", never_exchange):
        return refusal(_run, "smoke", train_iters=2, layer_sizes="8", outdir=outdir)


def test_the_smoke_test_can_fail(two, tmp_path):
    assert "the replicas ended with different weights" in two.same(_broken_world, tmp_path)


@pytest.mark.parametrize(
    ("example", "flags", "words"),
    [
        (smoke, {"batch_size": 0}, "--batch-size: it must be a whole number of at least 1"),
        (smoke, {"layer_sizes": "8,x"}, "not 'x'"),
        (smoke, {"train_iter": False}, "There is no option 'train_iter'"),
        (smoke, {"train_iters": 5, "warmup": 5}, "leaves none of the 5 steps"),
        (smoke, {"download": True}, "need a --dataset"),
        (fsdp, {"dataset": "CIFAR"}, "choose MNIST, FashionMNIST"),
        (fsdp, {"compile_mode": "default"}, "without --compile"),
    ],
)
def test_bad_flags(example, flags, words):
    assert words in refusal(example.run, **flags)


def test_flags_that_contradict_the_data(two):
    message = two.same(refusal, smoke.run, dataset="digits", input_size=10)
    assert message == "--input-size is 10, but digits needs 64: leave it out."


@needs_fashion
def test_the_fsdp_example_learns_fashion_mnist(two, tmp_path):
    arrays = [idx.read_idx(DEBIAN / f"{name}.gz", 3 if "images" in name else 1) for name in idx.FILES]
    # 513 test images leave one rank with a batch more than the other.
    write_set(tmp_path, [array[:count] for array, count in zip(arrays, (3000, 3000, 513, 513))], "{}", bytes)
    flags = {"dataset": "FashionMNIST", "data_prefix": tmp_path, "model": "debug", "epochs": 2, "lr": 0.005}
    outdir, metrics, output = two.run(_run, "fsdp", save_model=True, outdir=tmp_path, **flags)[0]
    assert metrics["test_acc"] > 0.65
    assert "after 2 epoch(s)" in output
    table = pandas.read_csv(outdir / "metrics.csv")
    assert table["epoch"].tolist() == [1, 2]
    assert {"dt", "dt_per_step", "train_loss", "test_loss", "tflops", "mem_rss"} <= set(table)

    model = models.cnn((1, 28, 28), 10, *fsdp.PRESETS["debug"]).eval()
    model.load_state_dict(torch.load(outdir / "model.pt"))
    test = datasets.read("FashionMNIST", tmp_path).test
    images, labels = next(iter(torch.utils.data.DataLoader(test, len(test))))
    loss = torch.nn.functional.cross_entropy(model(images), labels).item()
    assert metrics["test_loss"] == pytest.approx(loss, abs=1e-5)


def _with_a_known_peak(outdir):
    with mock.patch("ezpz_nb.profile.flops.get_peak_flops", return_value=1e12):
        return _run("fsdp", dataset="digits", fc_dim=8, epochs=1, test_batch_size=999, outdir=outdir)[1]


def test_mfu_is_logged_where_the_peak_is_known(two, tmp_path):
    metrics = two.run(_with_a_known_peak, tmp_path)[0]
    assert metrics["mfu"] == pytest.approx(100 * metrics["tflops"])


def test_the_smoke_test_as_a_command(tmp_path):
    argv = [sys.executable, "-m", "ezpz_nb", "test", "-n", "2", "--tp", "2", "--train-iters", "10"]
    status, output = run_command(argv, tmp_path)
    assert status == 0, output
    assert "dp 1 x pp 1 x cp 1 x tp 2" in output
    assert output.count("Passed: 2 rank(s)") == 1
    assert len(list(tmp_path.glob("outputs/test_dist/*/report.md"))) == 1


def test_a_command_says_once_what_is_missing(tmp_path):
    status, output = run_command(
        ["mpiexec", "-n", "2", sys.executable, "-m", "ezpz_nb.examples.fsdp"], tmp_path
    )
    assert status == 2
    assert output.count(f"expected {tmp_path}/data/MNIST/raw/train-images-idx3-ubyte") == 1
    assert "Traceback" not in output
    assert not list(tmp_path.iterdir())
    assert ezpz.examples.fsdp is fsdp
