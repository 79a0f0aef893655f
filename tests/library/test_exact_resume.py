"""A run that resumes from a checkpoint gets the same random numbers and batches as an uninterrupted one."""

import contextlib
import io
import pickle
import random
import threading

import numpy
import pytest
import torch
from torch import nn

import ezpz_nb as ezpz
from ezpz_nb.backends import ShardedLoader
from ezpz_nb.dist import randomness, world
from tests.library import training
from tests.library.ranks import refusal
from tests.library.test_same_training import BACKENDS, each

pytestmark = pytest.mark.accelerator


class Samples:
    """Notes what is read. With `noisy`, reading draws random numbers."""

    def __init__(self, length, noisy=False):
        self.length, self.noisy, self.read = length, noisy, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return torch.arange(5.0).add(index).sin() + (torch.rand(5) if self.noisy else 0)


def run(name, options, loading, path, load=None, loader_first=True):
    """Three epochs of three batches. Without `load`, save after every batch and epoch of the second."""
    with ezpz.get_backend(name, batch_size_per_device=2, **options) as b:
        ezpz.seed_everything(b.rank + (100 if load else 0))
        model, _ = b.wrap(nn.Sequential(training.Net(), nn.Dropout(0.3)), training.OPTIMIZERS["adamw"])
        data = Samples(6 * b.world_size, noisy=not loading)
        loader = b.loader(data, **loading) if loader_first else None
        first, losses = b.load(path / load) if load else (0, [])
        loader = loader or b.loader(data, **loading)
        for epoch in range(first, 3):
            for x in loader:
                loss = model(x.to(b.device) * random.gauss(1, 0.1) + numpy.random.randn()).square().mean()
                b.backward(loss)
                b.step()
                losses.append(loss.item())
                if b.steps in (4, 6) and not load:
                    b.save(path / {4: "middle", 6: "last batch"}[b.steps], (epoch, losses))
            if epoch == 1 and not load:
                b.save(path / "end", (epoch + 1, losses))
        return losses, training.flat(b.state_dict())


@each({key: BACKENDS[key] for key in ("ddp", "fsdp", "zero3")})
def test_each_rank_goes_on_bit_for_bit(two, tmp_path, name, options):
    uninterrupted = two.run(run, name, options, {}, tmp_path)
    assert uninterrupted[0][0] != uninterrupted[1][0]
    assert two.run(run, name, options, {}, tmp_path, "middle") == uninterrupted


def _from_every_place(loading, path):
    uninterrupted = run("single", {}, loading, path / str(ezpz.get_rank()))
    return [
        run("single", {}, loading, path / str(ezpz.get_rank()), place, bool(ezpz.get_rank())) == uninterrupted
        for place in ("middle", "last batch", "end")
    ]


@pytest.mark.parametrize("loading", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}])
def test_anywhere_in_an_epoch_with_the_loader_made_before_or_after(two, tmp_path, loading):
    assert two.same(_from_every_place, loading, tmp_path) == [True] * 3


def _extras(path):
    with training.start("ddp") as b, contextlib.redirect_stderr(io.StringIO()) as stderr:
        b.save(path / "first", "first" if b.rank == 0 else None)
        for _ in b.loader(range(8), batch_size=2):
            b.save(path / "own", b.rank)
            break
        assert "on rank 1" in refusal(b.save, path / "own", threading.Lock() if b.rank else 7)
        return b.load(path / "first"), b.load(path / "own"), stderr.getvalue()


def test_each_ranks_extra_and_another_world_size(two, tmp_path, capsys):
    assert two.run(_extras, tmp_path) == [("first", 0, ""), ("first", 1, "")]
    b, before = training.start("single"), torch.get_rng_state()
    assert b.load(tmp_path / "own") == 0 and torch.get_rng_state().equal(before)
    (line,) = capsys.readouterr().err.splitlines()
    assert "2 rank(s)" in line and "random states are not restored" in line and "rank 0's extra" in line
    assert items(b.loader(range(8), batch_size=2)) == order(0, 8)


def items(batches):
    return [int(item) for batch in batches for item in batch]


def order(epoch, length=12):
    loader = ShardedLoader(range(length), 0, 1)
    loader.set_epoch(epoch)
    return items(loader)


@pytest.fixture
def resumed(tmp_path):
    """A new backend that has loaded a checkpoint from four samples into the second pass."""
    b = training.start("single", batch_size_per_device=4)
    loader = b.loader(range(12))
    items(loader)
    for _ in loader:
        b.save(tmp_path)
        break
    b = training.start("single", batch_size_per_device=4)
    b.load(tmp_path)
    return b


def test_skipped_samples_are_not_read(resumed):
    loader = resumed.loader(Samples(12), batch_size=3)
    list(loader)
    assert loader.dataset.read == order(1)[4:] and len(loader) == 4


@pytest.mark.parametrize(("epoch", "skipped"), [(1, 4), (2, 0), (0, 0)])
def test_set_epoch_preserves_the_position_only_in_its_own_pass(resumed, epoch, skipped):
    loader = resumed.loader(range(12))
    loader.set_epoch(epoch)
    assert (items(loader), items(loader)) == (order(epoch)[skipped:], order(epoch + 1))


def test_another_loader_is_whole_and_leaves_the_position_for_the_next_save(resumed, tmp_path, capsys):
    assert items(resumed.loader(range(12), shuffle=False)) == list(range(12))
    assert "half-done pass is of a loader of 12 samples (seed=0)" in capsys.readouterr().err
    resumed.save(tmp_path)
    resumed.load(tmp_path)
    assert items(resumed.loader(range(12))) == order(1)[4:]


def test_loaders_that_are_alike_and_a_pass_that_was_left(resumed, tmp_path):
    first, second = resumed.loader(range(8)), resumed.loader(range(8))
    next(iter(first))
    batches = iter(second)
    next(batches)
    resumed.save(tmp_path)
    resumed.load(tmp_path)
    assert (items(second), items(first)) == (order(0, 8)[4:], order(1, 8))


def test_a_load_moves_an_unused_iterator_but_no_running_loop(resumed, tmp_path):
    loader = resumed.loader(range(12))
    loader.set_epoch(5)
    batches = iter(loader)
    resumed.load(tmp_path)
    assert items(batches) == order(1)[4:]
    assert items(batch for _, batch in zip(range(9), loader) if not resumed.load(tmp_path)) == order(2)


def test_a_fault_drops_the_position(resumed):
    loader = resumed.loader(range(12))
    world.note_fault()
    after = items(loader)
    assert sorted(after) == list(range(12)) and after not in map(order, range(3))


def test_a_pickled_loader_finishes_its_pass_and_still_belongs_to_its_backend(resumed, tmp_path):
    loader = resumed.loader(range(12))
    batches = iter(loader)
    next(batches)
    state = {key: value for key, value in vars(loader).items() if key != "_iterator"}
    data = pickle.dumps((resumed._positions, state))

    def restore():
        resumed._positions, state = pickle.loads(data)
        copy = ShardedLoader.__new__(ShardedLoader)
        copy.__setstate__(state)
        return copy

    copy, before = restore(), torch.get_rng_state()
    assert (items(copy), torch.get_rng_state().equal(before)) == (order(1)[8:], True)
    assert items(copy) == order(2)
    resumed.load(tmp_path)
    assert items(copy) == order(1)[4:]
    copy = restore()
    world.note_fault()
    assert items(copy) == items(loader)


def test_a_save_in_mid_accumulation_is_named_on_loading(tmp_path, capsys):
    b = training.start("single", gradient_accumulation_steps=2)
    training.loop(b, range(3))
    b.save(tmp_path)
    b.load(tmp_path)
    assert "mid-accumulation" in capsys.readouterr().err


def test_a_save_after_a_break_is_named_on_loading(resumed, tmp_path, capsys):
    loader = resumed.loader(range(12))
    for leaves in (False, True):
        for _ in loader:
            training.loop(resumed, [0])
            if leaves:
                break
        resumed.save(tmp_path)
        resumed.load(tmp_path)
        assert ("save inside the loop" in capsys.readouterr().err) == leaves
    assert items(loader) == order(3)


def test_the_random_state_includes_the_spare_normal_number():
    def draw():
        device = ezpz.get_torch_device(as_torch_device=True)
        return (
            random.gauss(0, 1),
            numpy.random.randn(),
            torch.randn(1).item(),
            torch.randn(1, device=device).item(),
        )

    draw()
    state, expected = pickle.dumps(randomness.get_state()), draw()
    randomness.set_state(pickle.loads(state))
    assert draw() == expected
