"""predict, generate, unsharded and loaders without `even`, against one plain process."""

import copy
import random

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import ezpz_nb as ezpz
from ezpz_nb.backends import ShardedLoader, unsharding
from tests.frameworks import kinds
from tests.library.ranks import refusal

WRAPPINGS = [name for name, kind in kinds.KINDS.items() if kind.__module__ == kinds.__name__]
WRAPPINGS = [
    name for name in WRAPPINGS if name not in ("Pipeline", "Accelerate", "Transformers", "Lightning")
]
needs_fsdp = pytest.mark.skipif("FSDP2" not in WRAPPINGS, reason="FSDP over gloo needs torch 2.9")


def samples(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(count))


def evaluate_between_steps(kind):
    run, plain = kinds.KINDS[kind](), kinds.Plain()
    for count, batch_size in ((1, 4), (9, 4), (5, 1)):
        predicted = ezpz.predict(run.model, samples(count), batch_size, progress=False)
        assert_close(predicted, plain.model(samples(count)))
        if kind == "TensorParallel":
            assert "tensor-parallel" in refusal(ezpz.unsharded(run.model).__enter__)
        else:
            with ezpz.unsharded(run.model), ezpz.unsharded(run.model):
                for _ in range(2 * ezpz.get_rank()):
                    assert_close(run.model(samples(3)), plain.model(samples(3)))
                    assert_close(
                        list(run.model.state_dict().values()), list(plain.model.state_dict().values())
                    )
                # Stage 2 is not sharded, and its optimizer overwrites any change with its own copy.
                for model in (run.model, plain.model) if kind != "DeepSpeedStage2" else ():
                    [each for each in model.modules() if isinstance(each, nn.Linear)][1].weight.data[1:] *= 2
            if count == 9:
                with pytest.raises(ZeroDivisionError), ezpz.unsharded(run.model):
                    1 / 0  # noqa: B018
        run.step()
        plain.step()
    assert_close(ezpz.predict(run.model, samples(4), progress=False), plain.model(samples(4)))


@pytest.mark.parametrize("kind", WRAPPINGS)
def test_every_wrapper_predicts_unshards_and_trains_on(two, kind):
    two.run(evaluate_between_steps, kind)


def predict_seeded_cases():
    draw = random.Random(0)
    for _ in range(12):
        words = ["x" * draw.randint(1, 4) for _ in range(draw.randint(1, 9))]

        def describe(batch):
            lengths = torch.tensor([len(word) for word in batch])
            ones = nn.utils.rnn.pad_sequence([torch.ones(length) for length in lengths], batch_first=True)
            return {
                "text": [word.upper() for word in batch],
                "more": (lengths.numpy(), ones.bfloat16(), None),
            }

        result = ezpz.predict(describe, words, draw.randint(1, 5), pad_value=0, progress=False)
        lengths, ones, nothing = result["more"]
        assert result["text"] == [word.upper() for word in words] and nothing is None
        assert isinstance(lengths, numpy.ndarray) and lengths.tolist() == list(map(len, words))
        assert ones.sum(1).tolist() == lengths.tolist()
    rows = ezpz.predict(lambda batch: batch, [1, 2, 3], 1, collate_fn=lambda sizes: torch.ones(1, *sizes))
    assert [row.tolist() for row in rows] == [[1], [1, 1], [1, 1, 1]]
    return refusal(ezpz.predict, lambda batch: batch, range(3 + ezpz.get_rank()))


def test_outputs_of_any_form_come_once_and_in_order(two):
    assert "length of the data set differs" in two.same(predict_seeded_cases)
    assert "predict: 100%" in two.output()


def test_modes_and_random_numbers_are_left_as_they_were():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4), nn.Dropout().eval())
    before, expected = torch.get_rng_state(), copy.deepcopy(model).eval()(samples(5))
    assert_close(ezpz.predict(lambda batch: model(batch), samples(5), 2), expected)
    assert_close(ezpz.predict(model, TensorDataset(samples(5), torch.arange(5))), expected)
    assert_close(ezpz.predict(model, {"input": samples(5), "label": range(5)}), expected)
    with pytest.raises(RuntimeError):
        ezpz.predict(model, torch.ones(3, 7))
    assert [each.training for each in model.modules()] == [True, True, True, False]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "arguments, options, words",
    [
        ((torch.mean, samples(3)), {}, "one entry for each sample"),
        ((lambda batch: batch.tolist() if len(batch) > 1 else batch, samples(3), 2), {}, "make them alike"),
        ((nn.GRU(4, 4), TensorDataset(samples(3), samples(3))), {}, "cannot tell which"),
        ((abs, DataLoader([1])), {}, "loader.dataset"),
        ((abs, iter([1])), {}, "length and indices"),
        ((abs, []), {}, "empty"),
        ((abs, [1], 0), {}, "at least 1"),
        ((abs, [1]), {"shuffle": True}, "in order"),
        (([1], abs), {}, "model or a function"),
    ],
)
def test_predict_refuses(arguments, options, words):
    assert words in refusal(ezpz.predict, *arguments, **options)


class Counter(nn.Module):
    """Its `generate` passes by `forward`, as PEFT's does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def advance(self, x):
        return self.blocks[1](self.blocks[0](self.first(x)))

    def forward(self, x):
        return self.advance(x)

    def generate(self, x, steps):
        for _ in range(steps):
            x = self.advance(x)
        return x


def generate_and_train(use_fsdp, has_room):
    device, plain = ezpz.get_torch_device(), Counter()
    model = ezpz.wrap_model(Counter(), use_fsdp=use_fsdp)
    optimizers = [kinds.sgd(each.parameters()) for each in (model, plain)]
    steps = 3 * ezpz.get_rank() if has_room else 2
    with pytest.MonkeyPatch.context() as patch:
        if not has_room:
            patch.setattr(unsharding, "_SHARE_OF_FREE_MEMORY", 0)
        for _ in range(3):
            with torch.inference_mode():
                assert_close(
                    model.generate(samples(2).to(device), steps).cpu(), plain.generate(samples(2), steps)
                )
            for each, optimizer, place in zip((model, plain), optimizers, (device, "cpu")):
                optimizer.zero_grad()
                each(samples(3).to(place)).sum().backward()
                optimizer.step()
    predicted = ezpz.predict(lambda batch: model.generate(batch, 2), samples(3), 1, progress=False)
    assert_close(predicted, plain.generate(samples(3), 2))


@pytest.mark.accelerator
@pytest.mark.parametrize(
    "use_fsdp, has_room",
    [(False, True), *(pytest.param(True, room, marks=needs_fsdp) for room in (True, False))],
)
def test_generate_before_and_between_steps(two, use_fsdp, has_room):
    two.run(generate_and_train, use_fsdp, has_room)


def leave_weights_in_float32():
    model = ezpz.wrap_model(Counter(), use_fsdp=True, dtype="bf16")
    with ezpz.unsharded(model):
        model.first.bias.fill_(2)
    assert model.first.bias.full_tensor().tolist() == [2] * 4
    assert torch.equal(model.first.weight.full_tensor(), Counter().first.weight)
    assert model.generate(samples(2), 2).dtype == torch.float32


@needs_fsdp
def test_unsharded_does_not_round_the_weights(two):
    two.run(leave_weights_in_float32)


def evaluate_with_a_loader():
    b = ezpz.get_backend("fsdp")
    model, _ = b.wrap(Counter(), kinds.sgd)
    for count, batch_size in ((9, 4), (3, 2), (3, 1), (5, None)):
        seen = 0
        for x in b.loader(samples(count), batch_size=batch_size, even=False):
            with torch.no_grad():
                seen += model(x).numel() // 4
                model.generate(x, 2)
        assert ezpz.all_reduce(seen) == count
        b.backward(model(samples(2)).sum())
        b.step()
    return refusal(iter, b.loader(samples(1), batch_size=2, even=False))


@needs_fsdp
def test_a_sharded_model_takes_a_loader_that_is_not_even(two):
    assert "ezpz.predict" in two.same(evaluate_with_a_loader)


@settings(max_examples=40)
@given(st.integers(4, 30), st.integers(1, 4), st.integers(2, 5), st.integers(0, 3))
def test_ranks_have_as_many_batches_also_after_a_resume(length, size, batch_size, stop):
    seen, counts = [], set()
    for rank in range(size):
        loader = ShardedLoader(range(length), rank, size, even=False, batch_size=batch_size)
        batches = iter(loader)
        taken = [next(batches) for _ in range(min(stop, len(loader)))]
        taken += copy.deepcopy(loader)
        assert len(taken) == len(loader) and all(0 < len(batch) <= batch_size for batch in taken)
        counts.add(len(taken))
        seen += torch.cat(taken).tolist()
    assert len(counts) == 1 and sorted(seen) == list(range(length))
