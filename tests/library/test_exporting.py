"""export_model: the weights of every wrapper, and the folder that they go to."""

import os
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import ezpz_nb as ezpz
from ezpz_nb.backends import meeting
from tests.frameworks import kinds
from tests.library.ranks import refusal
from tests.library.test_evaluating import WRAPPINGS, needs_fsdp


def read(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def export_between_steps(kind, folder):
    run, plain = kinds.KINDS[kind](), kinds.Plain()
    for size, files in ((10**6, 1), (100, 4), (10**6, 1)):
        ezpz.export_model(run.model, folder, max_shard_size=size)
        assert_close(read(folder), dict(plain.model.state_dict()))
        assert len(os.listdir(folder)) == files
        ezpz.barrier()
        run.step()
        plain.step()


@pytest.mark.parametrize("kind", WRAPPINGS)
def test_every_wrapper_exports_the_plain_models_weights(two, kind, tmp_path):
    two.run(export_between_steps, kind, tmp_path / "new" / "model")


def pass_inner_modules(folder):
    messages = []
    for model in (kinds.FSDP1().model, kinds.FSDP1WithOriginalParameters().model):
        messages.append(refusal(ezpz.export_model, model.module, folder))
        messages.append(refusal(ezpz.unsharded(model.module).__enter__))
        with ezpz.unsharded(model):
            assert "after the unsharded block" in refusal(ezpz.export_model, model, folder)
    return messages


@needs_fsdp
def test_slices_are_never_taken_for_whole_weights(two, tmp_path):
    assert all("inside a sharded model" in message for message in two.same(pass_inner_modules, tmp_path))


def awkward():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[2].weight = model[0].weight
    return model


def export_awkward(folder):
    device = ezpz.get_torch_device()
    mixed = ezpz.wrap_model(awkward(), use_fsdp=True, dtype="bf16", reshard_after_forward=False).eval()
    mixed(torch.ones(2, 3, device=device))  # leaves it with gathered weights in bfloat16
    ezpz.export_model(mixed, folder / "mixed.safetensors")
    assert_close(load_file(folder / "mixed.safetensors"), dict(awkward().state_dict()), rtol=0, atol=0)
    ezpz.export_model(ezpz.wrap_model(awkward().bfloat16(), use_fsdp=True), folder / "half")
    assert_close(read(folder / "half"), dict(awkward().bfloat16().state_dict()), rtol=0, atol=0)
    return [refusal(ezpz.export_model, mixed, path) for path in (f"rank{ezpz.get_rank()}", __file__)]


@needs_fsdp
@pytest.mark.accelerator
def test_tied_weights_buffers_and_precision_are_kept(two, tmp_path):
    paths, file = two.same(export_awkward, tmp_path)
    assert "different paths" in paths and "is a file" in file


def export_alone(folder):
    model = ezpz.wrap_model(kinds.network(), use_fsdp=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meeting, "_HEAD_START_SECONDS", 0.1)
        for rank in range(2):
            if ezpz.get_rank() == rank:
                ezpz.export_model(model, folder / str(rank))
            ezpz.barrier()
            assert_close(read(folder / str(rank)), dict(kinds.network().state_dict()))


def test_one_rank_may_export_a_replica_alone(two, tmp_path):
    two.run(export_alone, tmp_path)


def come_late(folder):
    model = kinds.FSDP2().model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meeting, "NOTICE_SECONDS", 0)
        time.sleep(0.5 * ezpz.get_rank())
        ezpz.export_model(model, folder)


@needs_fsdp
def test_a_rank_that_waits_to_export_a_sharded_model_says_so(two, tmp_path):
    two.run(come_late, tmp_path)
    assert "is waiting. All ranks must call export_model()" in two.output()


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("failing", range(5))
def test_stop_at_any_rename_leaves_the_old_export_and_the_users_files(tmp_path, monkeypatch, failing):
    (tmp_path / "notes.txt").write_text("mine")
    ezpz.export_model(awkward(), tmp_path)
    before, renames, replace = contents(tmp_path), [], Path.replace

    def interrupted(source, target):
        renames.append(replace(source, target))
        if len(renames) > failing:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        ezpz.export_model(kinds.network(), tmp_path, max_shard_size=100)
    assert contents(tmp_path) == before
    ezpz.export_model(kinds.network(), tmp_path, max_shard_size=100)
    assert_close(read(tmp_path), dict(kinds.network().state_dict()))
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "model, words",
    [
        (nn.LazyLinear(2), "no values"),
        (nn.Linear(2, 2, device="meta"), "no values"),
        (nn.ReLU(), "no weights"),
        ({}, "Module"),
    ],
)
def test_a_refused_export_leaves_nothing(tmp_path, model, words):
    assert words in refusal(ezpz.export_model, model, tmp_path / "model")
    assert not contents(tmp_path)
