"""wrap_model, and the small calls and refusals of a backend."""

import contextlib
import copy
import io
import pickle
from collections import namedtuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ezpz_nb as ezpz
from ezpz_nb import UsageError
from ezpz_nb.backends import ShardedLoader, modules, precision
from tests.library import training
from tests.library.ranks import refusal
from tests.library.training import OPTIMIZERS, batch, build, flat, reference


def _wrapped(**options):
    ezpz.setup_torch(seed=0)
    model = ezpz.wrap_model(training.Net(), **options)  # each rank draws other weights
    assert ezpz.wrap_model(model, **options) is model
    assert ezpz.wrap_model(model, use_fsdp=not options.get("use_fsdp")) is model
    inner_types = set()
    next(m for m in model.modules() if isinstance(m, nn.Linear)).register_forward_hook(
        lambda *call: inner_types.add(call[-1].dtype)
    )
    optimizer, losses = OPTIMIZERS["sgd"](model.parameters()), []
    for index in range(3):
        x, y = batch(index, ezpz.get_rank(), 2)
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(ezpz.all_reduce(loss.item(), "mean"))
    outer_types = {loss.dtype, *(each.dtype for each in model.parameters())}
    return type(model).__name__, inner_types, outer_types, losses


@pytest.mark.parametrize(
    ("options", "wrapper", "inner"),
    [
        ({}, "DistributedDataParallel", torch.float32),
        ({"dtype": "bf16"}, "DistributedDataParallel", torch.bfloat16),
        ({"use_fsdp": True}, "FSDPNet", torch.float32),
        ({"use_fsdp": True, "dtype": "half", "reshard_after_forward": False}, "FSDPNet", torch.float16),
    ],
)
def test_wrap_model(two, options, wrapper, inner):
    name, inner_types, outer_types, losses = two.same(_wrapped, **options)
    assert (name, inner_types, outer_types) == (wrapper, {inner}, {torch.float32})
    assert losses == pytest.approx(reference(range(3))["losses"], abs=0.01 if "dtype" in options else 1e-5)


def _really_sharded():
    with training.start("fsdp") as fsdp, training.start("ddp", shard_optimizer=True) as zero:
        training.loop(fsdp, [0])
        training.loop(zero, [0])
        units = [type(module).__name__ for module in fsdp.model.modules() if modules.wrapper_of(module)]
        return (
            units,
            sum(each.to_local().numel() for each in fsdp.model.parameters()),
            len(zero.optimizer.optim.state),
        )


def test_sharding_really_splits(two):
    (units, first, first_states), (_, second, second_states) = two.run(_really_sharded)
    assert units == ["FSDPNet", "FSDPSequential", "FSDPSequential"]
    assert first + second == sum(each.numel() for each in build().parameters())
    assert first_states + second_states == 6
    assert min(second, first_states, second_states) > 0


def _exchanges():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    calls = []

    def counting_hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(state, bucket)

    with training.start("ddp", gradient_accumulation_steps=4) as backend:
        backend.model.register_comm_hook(None, counting_hook)
        training.loop(backend, range(8))
        return len(calls), backend.steps


def test_ddp_exchanges_once_an_update(two):
    assert two.same(_exchanges) == (2, 2)


def _means_and_prints():
    backend = ezpz.get_backend("ddp")
    loss = torch.tensor(float(backend.rank), requires_grad=True).bfloat16()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        means = backend.mean((loss, backend.rank * 3, torch.full((2,), backend.rank)))
    assert spy.call_count == 1
    assert all(mean.dtype == torch.float32 and not mean.requires_grad for mean in means)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        backend.print("first")
        backend.print("second", rank=1)
        backend.print("both", rank=[0, 1])
    backend.barrier()
    assert (backend.world_size, backend.device, backend.initialized) == (2, torch.device("cpu"), True)
    assert backend.mean({"a": backend.rank})["a"] == 0.5
    assert backend.mean([]) == []
    return [mean.tolist() for mean in means], output.getvalue().split()


def test_mean_and_print(two):
    means = [0.5, 1.5, [0.5, 0.5]]
    assert two.run(_means_and_prints) == [(means, ["first", "both"]), (means, ["second", "both"])]


def _refusals_on_ranks():
    sgd, fsdp = OPTIMIZERS["sgd"], training.start("fsdp")
    used = training.start("single", as_instance=True)
    training.loop(used, [0])
    return {
        "sync_batch_norm needs GPUs": refusal(ezpz.get_backend, "ddp", sync_batch_norm=True),
        "fsdp has already taken this model apart": refusal(ezpz.get_backend("ddp").wrap, fsdp.model, sgd),
        "has state for the old ones": refusal(ezpz.get_backend("fsdp").wrap, used.model, used.optimizer),
        "different shapes": refusal(ezpz.wrap_model, nn.Linear(2, 2 + ezpz.get_rank()), use_fsdp=True),
        "models of different shapes": refusal(ezpz.wrap_model, nn.Linear(2, 2 + ezpz.get_rank())),
        "has no such part": refusal(ezpz.get_backend("fsdp", blocks=nn.LSTM).wrap, build(), sgd),
        "one or two dimensions": refusal(ezpz.wrap_model, build(), True, None, ezpz.get_device_mesh()),
        "has no no_sync()": refusal(training.start("ds", zero_stage=2).no_sync().__enter__),
    }


def test_refusals_on_real_ranks(two):
    for words, message in two.same(_refusals_on_ranks).items():
        assert words in message


def _wrapping_again():
    model = build()
    first = ezpz.get_backend("ddp", precision="bf16")
    wrapped, optimizer = first.wrap(model, OPTIMIZERS["sgd"])
    assert first.wrap(wrapped, optimizer) == (wrapped, optimizer)
    second = ezpz.get_backend("ddp")
    assert second.wrap(wrapped, OPTIMIZERS["sgd"])[0].module is model
    return training.loop(second, range(3))["weights"], refusal(first.step)


def test_a_cell_that_wraps_can_run_again(two):
    weights, message = two.same(_wrapping_again)
    assert weights == pytest.approx(reference(range(3))["weights"], abs=1e-5)
    assert "needs a model" in message


def _overflow(name):
    with training.start(name, precision="fp16") as backend:
        before = flat(backend.state_dict())
        backend.backward(training.loss_of(backend, 0) * (1e9 if backend.rank else 1))
        backend.step()
        return flat(backend.state_dict()) == before


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_an_fp16_overflow_on_one_rank_skips_the_update_on_all(two, name):
    assert two.same(_overflow, name)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("tpu", {}, "choose single, ddp, fsdp, deepspeed or horovod"),
        ("ddp", {"zero_stage": 2}, "it belongs to deepspeed"),
        ("single", {"find_unused_parameters": True}, "it belongs to ddp"),
        ("fsdp", {"clip_nrom": 1}, "did you mean clip_norm"),
        ("ddp", {"process_group": None}, "no option 'process_group'"),
        ("single", {"precision": "int4"}, "Unknown dtype 'int4'"),
        ("single", {"gradient_accumulation_steps": 0}, "at least 1"),
        ("single", {"clip_norm": float("nan")}, "above 0"),
        ("single", {"clip_norm": 1, "clip_value": 1}, "not both"),
        ("ddp", {"shard_optimizer": "false"}, "True or False"),
        ("ds", {"clip_value": 1}, "DeepSpeed cannot clip by value"),
        ("ds", {"zero_stage": 4}, "from 0 to 3"),
        ("hvd", {"op": "sum", "gradient_predivide_factor": 2}, "splits an average"),
        ("hvd", {"op": "Adasum", "clip_norm": 1}, "no shared gradient to clip"),
    ],
)
def test_no_option_is_ignored(name, options, words):
    assert words in refusal(ezpz.get_backend, name, **options)


def test_a_tensor_parallel_model_is_refused_by_its_cause_on_the_oldest_torch(monkeypatch):
    monkeypatch.setattr("ezpz_nb.backends.modules.torch_version", lambda: (2, 1))
    monkeypatch.setattr("ezpz_nb.backends.modules.is_dtensor", lambda parameter: True)
    assert "A tensor-parallel model cannot be wrapped on torch" in refusal(ezpz.wrap_model, build())


def test_calls_out_of_order():
    backend, model = ezpz.get_backend("single"), build()
    assert "call wrap(model, optimizer)" in refusal(backend.step)
    assert "not this model's" in refusal(backend.wrap, model, OPTIMIZERS["sgd"](build().parameters()))
    assert "needs an optimizer" in refusal(backend.wrap, model, None)
    assert "not a torch optimizer" in refusal(backend.wrap, model, list)
    assert "no values yet" in refusal(backend.wrap, nn.LazyLinear(2), OPTIMIZERS["sgd"])
    assert "Unknown dtype" in refusal(ezpz.wrap_model, model, dtype="fp8")
    backend.wrap(model, OPTIMIZERS["sgd"])
    assert "needs a backward(loss)" in refusal(backend.step)
    assert "takes the loss" in refusal(backend.backward, 0.5)
    assert "There is no rank 1" in refusal(backend.print, "x", 1)
    with backend.no_sync():
        assert "inside no_sync()" in refusal(backend.step)
    backend.close()
    assert not backend.initialized
    assert "closed" in refusal(backend.barrier)


def test_a_mixed_precision_model_can_be_copied_and_pickled():
    backend, x = training.start("single", precision="bf16"), batch(0)[0]
    copies = [copy.deepcopy(backend.model), pickle.loads(pickle.dumps(backend.model))]
    before = backend.model(x)
    training.loop(backend, range(2))
    assert all(torch.equal(model(x), before) for model in copies)
    model = backend.model
    backend.close()
    assert "forward" not in vars(model)


def test_casting_reaches_nested_outputs():
    pair = namedtuple("pair", "a b")
    half, index = torch.ones(1).half(), torch.ones(1).long()
    result = precision.cast({"x": [pair(half, index)], "y": "text"}, (torch.half,), torch.float32)
    assert (result["x"][0].a.dtype, result["x"][0].b.dtype, result["y"]) == (
        torch.float32,
        torch.long,
        "text",
    )


@given(st.integers(4, 40), st.integers(1, 4), st.booleans())
def test_shares_never_overlap(length, size, even):
    loaders = [ShardedLoader(range(length), rank, size, even=even, batch_size=3) for rank in range(size)]
    for _ in range(2):
        shares = [[int(item) for part in loader for item in part] for loader in loaders]
        seen = sum(shares, [])
        assert len(seen) == len(set(seen)) == (length - length % size if even else length)
        assert not even or len(set(map(len, shares))) == 1


def test_each_pass_has_a_new_order_on_which_ranks_agree_after_a_fault():
    first, second = (ShardedLoader(range(40), rank, 2, batch_size=20) for rank in range(2))
    passes = [next(iter(first)).tolist() for _ in range(2)]
    assert set(passes[0]) != set(passes[1])
    ezpz.dist.world.note_fault()
    assert sorted([*next(iter(first)).tolist(), *next(iter(second)).tolist()]) == list(range(40))
    first.set_epoch(1)
    assert next(iter(first)).tolist() == passes[1]
    with pytest.raises(UsageError, match="too few"):
        ShardedLoader(range(1), 0, 2)
