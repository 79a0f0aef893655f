"""The names that are there for scripts written for ezpz."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import ezpz_nb as ezpz
from ezpz_nb.backends.wrap import has_fsdp
from ezpz_nb.cli.flags import add_profiling_args, build_test_parser
from ezpz_nb.cli.help_format import DefaultsFormatter
from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.configs import PathLike, load_ds_config
from ezpz_nb.data import vision
from ezpz_nb.examples import get_example_outdir
from ezpz_nb.flops import compute_mfu, try_estimate
from ezpz_nb.models import summarize_model
from ezpz_nb.models.minimal import SequentialLinearNet
from ezpz_nb.utils import grab_tensor, summarize_dict
from tests.library.ranks import refusal
from tests.library.test_datasets import IMAGES, write_set
from tests.support.devices import BACKEND


def test_dist_has_the_names_of_ezpzs_dist():
    names = """wrap_model setup_wandb setup_mlflow verify_wandb get_hostfile_with_fallback get_pbs_env
        get_nodes_from_hostfile wrap_model_for_ddp get_device_properties TORCH_DTYPES_MAP all_gather"""
    for name in names.split():
        assert getattr(ezpz.distributed, name) is getattr(ezpz.dist, name) is getattr(ezpz, name)
    assert ezpz.dist.TORCH_DTYPES_MAP["half"] is torch.float16
    assert "ezpz_nb.get_backend('fsdp')" in refusal(ezpz.dist.get_backend, "fsdp")
    starred = {}
    exec("from ezpz_nb import *; from ezpz_nb.distributed import *", starred)
    assert starred["get_backend"] is ezpz.get_backend and "wrap_model_for_ddp" in starred


def test_the_light_modules_do_not_load_torch():
    modules = ", ".join(
        f"ezpz_nb.{name}" for name in ("distributed", "utils", "flops", "configs", "cli.flags")
    )
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) == b"False\n"


def test_questions_about_devices(monkeypatch):
    monkeypatch.delenv("TORCH_BACKEND", raising=False)
    for has_xccl, name in ((True, "xccl"), (False, "ccl")):
        monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda has=has_xccl: has, raising=False)
        assert ezpz.dist.get_torch_backend_on_xpu() == name
    with mock.patch("ezpz_nb.dist.devices.own_device", return_value=torch.device("cpu")):
        assert ezpz.get_device_properties() == {"name": "cpu", "total_memory": -1}
        assert "runs on cpu" in refusal(ezpz.wrap_model_for_fsdp, None, device_id=torch.device("cuda:1"))
    assert "choose full-shard" in refusal(ezpz.resolve_fsdp_strategy, "full")


def test_arguments_that_name_a_hostfile(tmp_path, capsys, monkeypatch):
    hostfile = tmp_path / "hosts"
    hostfile.write_text("a\na\nb\nc\n")
    assert (ezpz.get_num_nodes(hostfile), ezpz.get_num_nodes()) == (3, 1)
    assert ezpz.print_dist_setup("torch", hostfile).endswith(
        f"[framework=pytorch][hostfile={hostfile}][hosts=3]"
    )
    monkeypatch.setenv("PBS_QUEUE", "debug")
    assert ezpz.get_pbs_env()["PBS_QUEUE"] == "debug" and "PBS_QUEUE" not in capsys.readouterr().out
    ezpz.get_pbs_env(verbose=True)
    assert "PBS_QUEUE=debug" in capsys.readouterr().out


@pytest.mark.parametrize(("sizes", "layers"), [(None, 1), ([], 1), ([5], 3), ([5, 6], 5)])
def test_the_network_ends_in_a_linear_layer_of_the_output_size(sizes, layers):
    model = SequentialLinearNet(3, 2, sizes)
    assert model(torch.ones(4, 3)).shape == (4, 2)
    assert [type(layer).__name__ for layer in model.layers] == (["Linear", "ReLU"] * 3)[:layers]


def test_measuring_a_model(capsys):
    model = SequentialLinearNet(3, 2, [5])
    assert try_estimate(model, (4, 3), backward=False) == 2 * 4 * (15 + 10)
    assert summarize_model(model).parameters == 32 and capsys.readouterr().out == ""
    assert try_estimate(model, (4, 7)) == 0 and "does not run on one input" in capsys.readouterr().out
    summarize_model(model, verbose=True, depth=2, input_size=(4, 3))
    assert "[4, 5]" in capsys.readouterr().out
    assert compute_mfu(156e12, 1, device_name="NVIDIA A100") == 50


def test_values_as_text_and_as_arrays():
    values = {"iter": 3, "val": {"loss": torch.tensor(0.125)}, "lr": (0.5, None), "skipped": 1}
    assert summarize_dict(values, 3, ["skipped"]) == "iter=3 val.loss=0.125 lr[0]=0.500 lr[1]=None"
    tensor = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    numpy.testing.assert_array_equal(grab_tensor([tensor, tensor * 2]), [[1, 1], [2, 2]])
    assert (grab_tensor(None), grab_tensor(1.5)) == (None, 1.5) and "not a str" in refusal(grab_tensor, "1")


def test_deepspeed_configs(tmp_path):
    pytest.importorskip("yaml")
    for name, text in {"a.json": '{"lr": 1}', "a.yaml": "lr: 1", "list.yml": "- 1", "bad.yaml": "{"}.items():
        (tmp_path / name).write_text(text)
    assert load_ds_config(tmp_path / "a.json") == load_ds_config(tmp_path / "a.yaml") == {"lr": 1}
    for name, cause in {"list.yml": "one YAML mapping", "bad.yaml": "not valid", "no.yaml": "Cannot"}.items():
        assert cause in refusal(load_ds_config, tmp_path / name)
    assert "no default" in refusal(load_ds_config) and str in PathLike.__args__


def test_flags():
    args = build_test_parser().parse_args(["--train_iters", "7", "-p", "--model", "xl"])
    assert (args.train_iters, args.layer_sizes, args.pytorch_profiler) == (7, [512, 256, 128], True)
    parser = add_profiling_args(argparse.ArgumentParser(formatter_class=DefaultsFormatter))
    parser.add_argument("--size", default=17, help="a size")
    assert "(default: 17)" in parser.format_help() and not parser.parse_args([]).pytorch_profiler


def _script(folder):
    """What ezpz's examples do, in their order."""
    rank = ezpz.get_rank()
    outdir = get_example_outdir("mine", folder)
    # Only rank 0 asks for the download.
    with mock.patch.dict(os.environ, EZPZ_NB_DATA_MIRROR=(folder / "mirror").as_uri()):
        data = vision.get_mnist(3, 1, outdir=folder, num_workers=0, download=rank == 0)
    model = ezpz.distributed.wrap_model_for_ddp(SequentialLinearNet(20, 3, [8]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    flops, device = try_estimate(model, (3, 20)), ezpz.get_torch_device()
    history = ezpz.History(outdir=outdir, distributed_history=True)
    for epoch in range(2):
        data["train"]["sampler"].set_epoch(epoch)
        for images, labels in data["train"]["loader"]:
            loss = torch.nn.functional.cross_entropy(model(images.flatten(1).to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            metrics = {"x": rank + 0.126, "mfu": compute_mfu(flops, 1, device_name="unknown")}
            line = history.update(metrics, precision=2, summarize=rank == 0)
    some = history.update({"only_one": 4.0 if rank else None})
    weights = ezpz.all_gather(model.state_dict())
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])
    shares = ezpz.all_gather(list(data["train"]["sampler"]))
    assert sorted(shares[0] + shares[1]) == list(range(6)) and len(set(ezpz.all_gather(outdir))) == 1
    assert ezpz.dist.get_backend() == BACKEND
    if rank == 0:
        assert history.finalize(plot=False)["only_one/mean"].dropna().tolist() == [4]
    return line, some, data["test"]["data"][0][0][0, 0, 1].item()


def test_a_script_in_ezpzs_manner(two, tmp_path):
    write_set(tmp_path / "mirror")
    pixel = pytest.approx((IMAGES[0, 0, 1] / 255 - 0.1307) / 0.3081)
    assert two.run(_script, tmp_path) == [("x=0.63(±0.50)", "", pixel), ("", "only_one=4", pixel)]
    assert len(list(tmp_path.glob("mine/*/report.md"))) == 1
    assert len(list(tmp_path.glob("data/mnist/MNIST/raw/*.gz"))) == 4


def _shares(folder):
    missing = refusal(vision.get_mnist, outdir=folder / "empty", download=False)
    whole = vision.get_mnist(outdir=folder, num_replicas=1, download=False)
    third = vision.get_mnist(outdir=folder, num_replicas=3, rank=2, download=False)
    fake = vision.get_fake_data(4, 8, num_workers=0, shuffle=False, dtype="bf16")
    images, labels = next(iter(fake["test"]["loader"]))
    assert (images.shape, images.dtype) == ((8, 3, 4, 4), torch.bfloat16)
    assert labels[:2].tolist() == [ezpz.get_rank(), ezpz.get_rank() + 2]
    return [
        "pass download=True" in missing,
        len(whole["train"]["sampler"]),
        list(third["test"]["sampler"]),
        "cannot be downloaded" in refusal(vision.get_imagenet1k, outdir=folder, download=True),
    ]


def test_how_data_is_shared_out(two, tmp_path):
    write_set(tmp_path)
    assert two.same(_shares, tmp_path) == [True, 6, [2], True]


def _same_batches():
    ezpz.setup_torch(tensor_parallel_size=2)
    torch.manual_seed(ezpz.get_rank())
    return next(iter(vision.get_fake_data(1, 8, num_workers=0)["train"]["loader"]))[1].tolist()


def test_the_ranks_of_one_replica_get_the_same_batches(two):
    assert two.same(_same_batches) != list(range(8))


def _folders(folder):
    found = []
    for get in (vision.get_imagenet, vision.get_imagenet1k, vision.get_openimages):
        data = get(2, 1, folder, num_workers=0, shuffle=False)
        images, _ = next(iter(data["train"]["loader"]))
        found.append((tuple(images.shape), data["train"]["sampler"].shuffle, len(data["test"]["loader"])))
    return found


@pytest.mark.vision
def test_folders_of_images(two, tmp_path):
    pytest.importorskip("torchvision")
    from PIL import Image

    for name in ("train/a/1", "train/a/2", "train/b/1", "train/b/2", "val/a/1", "val/b/1"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png")
    assert two.same(_folders, tmp_path) == [((2, 3, 224, 224), True, 1)] * 3
    assert "despite shuffle=False" in two.output()


def _sharded():
    device = ezpz.get_torch_device()
    mesh = ezpz.init_device_mesh_safe(device, (2,), mesh_dim_names=("all",))
    strategies = [ezpz.resolve_fsdp_strategy(name) for name in ("hybrid-shard", "shard-grad-op", "no-shard")]
    models = [
        ezpz.wrap_model_for_fsdp(SequentialLinearNet(4, 2, None)),
        ezpz.wrap_model_for_fsdp2(
            SequentialLinearNet(4, 2, None), "fp32", mesh, reshard_after_forward=strategies[0]
        ),
    ]
    seen = []
    for model in models:
        model.layers.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        model(torch.ones(1, 4, device=device)).sum().backward()
    weight = models[1].layers[0].weight
    for call in (ezpz.all_gather, ezpz.all_reduce, grab_tensor):
        assert "full_tensor()" in refusal(call, weight)
    return strategies, seen, weight.device_mesh.mesh_dim_names, weight.grad.to_local().tolist()


@pytest.mark.skipif(not has_fsdp() or torch_version() < (2, 9), reason="needs FSDP over gloo")
def test_sharding(two):
    assert two.same(_sharded) == ([2, False, None], [torch.bfloat16, torch.float32], ("all",), [[1] * 4])
