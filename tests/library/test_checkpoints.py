"""Saving and resuming: exactly, at another size, and never half."""

import json
import threading
import time
from unittest import mock

import pytest
import torch

import ezpz_nb as ezpz
from ezpz_nb import EzpzError, UsageError
from tests.library import training
from tests.library.ranks import refusal
from tests.library.test_same_training import BACKENDS, each
from tests.library.training import OPTIMIZERS, flat, load_and_train, reference, train_and_save
from tests.metrics.helpers import eventually
from tests.support.devices import deepspeed_runs

pytestmark = pytest.mark.accelerator
PORTABLE = ("ddp", "ddp-sharded", "fsdp")


def assert_resumed(result):
    assert (result["extra"], result["steps"]) == ({"epoch": 3}, 3)
    assert result["weights"] == pytest.approx(reference(range(6), "adamw")["weights"], abs=1e-5)


@each(BACKENDS)
def test_resuming_equals_not_stopping(two, tmp_path, name, options):
    two.run(train_and_save, name, range(3), tmp_path / "a b", **options)
    assert_resumed(two.same(load_and_train, name, range(3, 6), tmp_path / "a b", **options))


@each({key: BACKENDS[key] for key in PORTABLE})
def test_resuming_at_another_size_and_on_another_backend(two, four, tmp_path, name, options):
    two.run(train_and_save, name, range(3), tmp_path / "two", **options)
    four.run(train_and_save, name, range(3), tmp_path / "four", **options)
    assert_resumed(load_and_train("single", range(3, 6), tmp_path / "four"))
    assert_resumed(two.same(load_and_train, name, range(3, 6), tmp_path / "four", **options))
    for other, settings in map(BACKENDS.get, PORTABLE):
        assert_resumed(four.same(load_and_train, other, range(3, 6), tmp_path / "two", **settings))


def _go_back(name, path, **options):
    with training.start(name, optimizer="adamw", **options) as backend:
        backend.save(path / "untrained")
        training.loop(backend, range(3))
        backend.save(path / "trained")
        results = []
        for folder, batches in (("trained", range(3, 6)), ("untrained", range(6))):
            training.loop(backend, [70])
            with torch.no_grad():
                training.loss_of(backend, 71)  # leaves FSDP's and ZeRO's parameters gathered
            backend.load(path / folder)
            results.append(training.loop(backend, batches)["weights"])
        return results


@each({**BACKENDS, "fsdp-kept-whole": ("fsdp", {"reshard_after_forward": False})})
def test_going_back_in_a_live_model(two, tmp_path, name, options):
    for weights in two.same(_go_back, name, tmp_path, **options):
        assert weights == pytest.approx(reference(range(6), "adamw")["weights"], abs=1e-5)


def _failing_saves(name, path):
    from torch.distributed.checkpoint import FileSystemWriter

    with training.start(name) as backend:
        backend.save(path, "old")
        before = flat(backend.state_dict())
        training.loop(backend, range(2))
        write = (
            FileSystemWriter.write_data if backend.rank == 0 else mock.Mock(side_effect=OSError("disk full"))
        )
        with mock.patch.object(FileSystemWriter, "write_data", write):
            messages = [refusal(backend.save, path, "new")]
        messages.append(refusal(backend.save, path, threading.Lock()))
        return backend.load(path), flat(backend.state_dict()) == before, messages


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_failed_save_keeps_the_old_checkpoint_and_tells_every_rank(two, tmp_path, name):
    extra, restored, messages = two.same(_failing_saves, name, tmp_path)
    assert (extra, restored) == ("old", True)
    assert "on rank 1: OSError: disk full" in messages[0]
    assert "cannot pickle" in messages[1]
    assert len(list(tmp_path.glob("data-*"))) == 1


def _load_while_another_process_saves(path):
    from ezpz_nb.backends import tensor_files

    loading_began = path / "loading began"
    read = tensor_files.read

    def read_slowly(*arguments):
        loading_began.touch()
        time.sleep(1)
        read(*arguments)

    with training.start("single") as backend:
        is_reader = ezpz.get_rank() == 0
        if is_reader:
            backend.save(path / "last", "old")
            with mock.patch.object(tensor_files, "read", read_slowly):
                return backend.load(path / "last")
        eventually(loading_began.exists)
        backend.save(path / "last", "new")
        return backend.load(path / "last")


def test_a_save_does_not_remove_what_another_process_is_loading(two, tmp_path):
    assert two.run(_load_while_another_process_saves, tmp_path) == ["old", "new"]


def _load_alone_and_then_save_together(path):
    with training.start("ddp") as backend, training.start("single") as alone:
        backend.save(path, "old")
        found = None
        if backend.rank == 1:
            time.sleep(0.5)  # rank 0 is in the next save by now
            found = alone.load(path)
        backend.save(path, "new")
        return found, backend.load(path)


def test_a_save_does_not_lock_out_a_rank_that_it_waits_for(two, tmp_path):
    assert two.run(_load_alone_and_then_save_together, tmp_path) == [(None, "new"), ("old", "new")]


def _foreign(path):
    with training.start("deepspeed", zero_stage=2) as backend:
        backend.save(path)
    with training.start("deepspeed", zero_stage=3) as other_stage, training.start("ddp") as ddp:
        return refusal(other_stage.load, path), refusal(ddp.load, path)


@deepspeed_runs
def test_deepspeed_checkpoints_say_what_they_need(two, tmp_path):
    other_stage, ddp = two.same(_foreign, tmp_path)
    assert "ZeRO stage 2 on 2 rank(s), and this is stage 3 on 2" in other_stage
    assert "load it with deepspeed" in ddp


@pytest.fixture
def saved(tmp_path):
    backend = training.start("single")
    training.loop(backend, range(2))
    backend.save(tmp_path, "first")
    training.loop(backend, range(2))
    return backend


def test_a_killed_save_leaves_the_old_one_and_the_next_tidies_up(saved, tmp_path):
    (tmp_path / "data-0123456789ab").mkdir()
    (tmp_path / "data-0123456789ab" / "extra.pt").write_text("half")
    (tmp_path / "data-mine").mkdir()
    assert saved.load(tmp_path) == "first"
    saved.save(tmp_path, "second")
    assert saved.load(tmp_path) == "second"
    data = json.loads((tmp_path / "checkpoint.json").read_text())["data"]
    assert {file.name for file in tmp_path.iterdir()} == {"checkpoint.json", data, "data-mine"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"ezpz_nb_checkpoint": 3}', "has version 3, and this ezpz_nb reads up to 2"),
        ('{"ezpz_nb_checkpoint": 1, "data": ".."}', "is damaged"),
        ('{"somebody": "else"}', "is not an ezpz_nb checkpoint"),
        ("[", "is damaged"),
    ],
)
def test_a_foreign_manifest_is_neither_read_nor_overwritten(saved, tmp_path, text, words):
    (tmp_path / "checkpoint.json").write_text(text)
    before = sorted(tmp_path.rglob("*"))
    for call in (saved.load, saved.save):
        with pytest.raises(UsageError, match=words):
            call(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("damage", "words"), [("cut", "incomplete"), ("zero", "Could not load"), ("gone", "missing")]
)
def test_a_damaged_checkpoint_leaves_the_model_alone(saved, tmp_path, damage, words):
    before = flat(saved.state_dict())
    file = next(tmp_path.rglob("*.distcp"))
    data = file.read_bytes()
    file.unlink()
    if damage != "gone":
        file.write_bytes(data[: len(data) // 2].ljust(len(data) * (damage == "zero"), b"\0"))
    with pytest.raises(EzpzError, match=words):
        saved.load(tmp_path)
    assert flat(saved.state_dict()) == before


def test_mistaken_paths_models_and_optimizers(saved, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is a file" in refusal(saved.save, tmp_path / "notes.txt")
    assert "There is no checkpoint in" in refusal(saved.load, tmp_path / "nowhere")
    assert "must name a folder" in refusal(saved.save, "")
    assert "state of SGD, not AdamW" in refusal(training.start("single", "adamw").load, tmp_path)
    wider = training.build()
    wider.head = torch.nn.Linear(7, 4)
    other = ezpz.get_backend("single")
    other.wrap(wider, OPTIMIZERS["sgd"])
    assert "head.weight is (3, 7) there and (4, 7) here" in refusal(other.load, tmp_path)


def _odd_model(name, path, **options):
    def start(seed):
        torch.manual_seed(seed)
        layers = [
            torch.nn.Linear(5, 5),
            torch.nn.BatchNorm1d(5),
            torch.nn.Linear(5, 5),
            torch.nn.Linear(5, 3),
        ]
        layers[2].weight = layers[0].weight
        layers[3].bias.requires_grad = False
        backend = ezpz.get_backend(name, **options)
        backend.wrap(torch.nn.Sequential(*map(torch.nn.Sequential, layers)), OPTIMIZERS["adamw"])
        return backend

    first, second = start(0), start(1)
    training.loop(first, range(2))
    first.save(path)
    second.load(path)
    return training.loop(first, range(2, 4)), training.loop(second, range(2, 4))


@each({key: BACKENDS[key] for key in (*PORTABLE, "zero3")})
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tied_and_frozen_weights_and_batch_norm(two, tmp_path, name, options, precision):
    went_on, resumed = two.run(_odd_model, name, tmp_path, precision=precision, **options)[0]
    assert resumed == went_on
