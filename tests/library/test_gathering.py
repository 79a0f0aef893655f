"""`all_gather`, and dicts in `all_reduce`."""

from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist

import ezpz_nb as ezpz
from tests.library.ranks import refusal

pytestmark = pytest.mark.accelerator


def _gathered():
    rank, device = ezpz.get_rank(), ezpz.get_torch_device(as_torch_device=True)
    own = torch.arange(10.0, device=device, requires_grad=True)[: 2 * rank] * 2
    tensors = ezpz.all_gather(own)
    assert all(each.device == device and not each.requires_grad for each in tensors)
    view = torch.zeros(10**5, dtype=torch.bfloat16)[:1]
    first, second = ezpz.all_gather({"view": view, "again": view} if rank else None)
    assert first is None and second["view"] is second["again"] and second["view"] is not view
    assert second["view"].untyped_storage().nbytes() == 2
    return [
        [each.tolist() for each in tensors],
        [function() for function in ezpz.all_gather(lambda: rank + 7)],
        [type(layer.weight).__name__ for layer in ezpz.all_gather(torch.nn.Linear(1, 1))],
        refusal(ezpz.all_gather, (n for n in ()) if rank else 1)[:37],
        ezpz.all_gather("text"),
    ]


def test_all_gather_takes_any_value(two):
    expected = [
        [[], [0, 2]],
        [7, 8],
        ["Parameter"] * 2,
        "Rank 1 cannot all_gather a generator:",
        ["text"] * 2,
    ]
    assert two.same(_gathered) == expected


def _dicts():
    rank, device = ezpz.get_rank(), ezpz.get_torch_device(as_torch_device=True)
    value = {
        "a": 1 + rank,
        "b": 10.0 * (1 + rank),
        "big": 2**60 + rank,
        3: {
            "tensor": torch.full((2, 1), 1.0 + rank, device=device),
            "array": numpy.array([rank]),
            "empty": {},
        },
        "mixed": torch.tensor(0.5) if rank else 0,
    }
    value = dict(reversed(value.items())) if rank else value
    result = ezpz.all_reduce(value)
    assert list(result) == list(value) and value[3]["tensor"].sum() == 2 + 2 * rank
    tensor, array = result[3].pop("tensor"), result[3].pop("array")
    assert (tensor.device, tensor.dtype, type(array)) == (device, torch.float32, numpy.ndarray)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as calls:
        means = ezpz.all_reduce({index: float(index * rank) for index in range(100)}, "mean")
    return (
        {**result, "mixed": float(result["mixed"])},
        tensor.tolist(),
        array.tolist(),
        means[99],
        calls.call_count,
    )


def test_dicts_are_reduced_by_key_in_few_collectives(two):
    sums = {"a": 3, "b": 30.0, "big": 2**61 + 1, 3: {"empty": {}}, "mixed": 0.5}
    assert two.same(_dicts) == (sums, [[3.0], [3.0]], [1], 49.5, 2)


def _missing(op):
    rank = ezpz.get_rank()
    given = {"int": -3, "float": 2.5, "tensor": torch.tensor([4.0, -4.0])}
    result = ezpz.all_reduce({"nobody": None, **(given if rank else dict.fromkeys(given))}, op)
    return {**result, "tensor": result["tensor"].tolist()}


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max", "prod"])
def test_none_takes_no_part(two, op):
    assert two.same(_missing, op) == {"nobody": None, "int": -3, "float": 2.5, "tensor": [4, -4]}


def _mistakes():
    rank = ezpz.get_rank()
    values = [
        {"val": {f"key{rank}": 1}},
        {"x": torch.zeros(1 + rank)},
        [0] * (1 + rank),
        {"x": "text" if rank else 1},
        {"x": "text"},
        None,
    ]
    return [refusal(ezpz.all_reduce, value) for value in values], ezpz.all_reduce({"after": 1})


def test_a_mistake_on_one_rank_is_raised_on_all(two):
    messages, after = two.same(_mistakes)
    expected = [
        "rank(s) 1 have no value['val']['key0']",
        "value['x'] has (1,) on rank 0, (2,) on rank 1",
        "value has (1,) on rank 0, (2,) on rank 1",
        "On rank 1, all_reduce takes a number",
        "not 'text' in value['x']",
        "goes in a dict",
    ]
    assert [part for part, message in zip(expected, messages) if part not in message] == []
    assert after == {"after": 2}


def _in_groups():
    ezpz.setup_torch(tensor_parallel_size=2)
    rank, group = ezpz.get_rank(), ezpz.tp.get_data_parallel_group()
    mean = ezpz.all_reduce({"x": None if rank == 1 else rank}, "mean", group)
    outside = refusal(ezpz.all_gather, 1, dist.GroupMember.NON_GROUP_MEMBER)
    return ezpz.all_gather(rank, group), mean["x"], "is not in this group" in outside


def test_in_a_group(four):
    assert four.run(_in_groups) == [([0, 2], 1, True), ([1, 3], 3, True)] * 2


def _before_set_up():
    rank = ezpz.get_rank()
    ezpz.cleanup()
    seen = ezpz.broadcast(f"from {rank}", root=1), dist.is_initialized()
    ezpz.setup_torch(timeout=90)
    return seen, ezpz.all_reduce(1)


def test_a_broadcast_needs_no_group_and_leaves_none(two):
    assert two.same(_before_set_up) == (("from 1", False), 2)


def test_a_single_process_gets_copies():
    tensor = torch.ones(2)
    (gathered,) = ezpz.all_gather(tensor)
    reduced = ezpz.all_reduce({"t": tensor, "in": {"n": 3, "none": None}}, "mean")
    tensor.zero_()
    assert gathered.tolist() == reduced["t"].tolist() == [1, 1] and reduced["in"] == {"n": 3, "none": None}
    assert ezpz.all_reduce({}) == {}
