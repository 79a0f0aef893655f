"""What an autograd graph keeps alive."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ezpz_nb.compat import saved_tensors
from ezpz_nb.compat.saved_tensors import graph_storages

SHOWS_PACKED = saved_tensors.shows_packed()


def held(tensor, seen=None):
    return sum(storage.nbytes() for storage in graph_storages(tensor, seen).values())


@pytest.mark.parametrize("frozen", [False, True])
def test_each_storage_counts_once_and_parameters_do_not(frozen):
    first, second = nn.Linear(100, 100), nn.Linear(100, 100).requires_grad_(not frozen)
    hidden = first(torch.ones(10, 100)).relu()
    loss = (second(hidden) + hidden * hidden[:1]).sum()
    assert held(loss) == 2 * 4000  # the input, and `hidden`
    loss.backward()
    assert held(loss) == 0


def test_nodes_that_were_seen_are_passed_over_and_their_number_is_bounded(monkeypatch):
    total, seen = nn.Parameter(torch.ones(10)), set()
    for _ in range(50):
        total = total.exp()
    assert held(total, seen) == 50 * 40 and held(total.sum(), seen) == 0
    monkeypatch.setattr(saved_tensors, "MOST_NODES", 20)
    assert held(total) == 20 * 40


def test_a_function_of_the_users_holds_what_it_saves_and_its_attributes():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.ones(100))
            ctx.masks = [torch.ones(1000)]
            return 2 * x

    assert held(Twice.apply(nn.Parameter(torch.ones(3)))) == 4400


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_holds_its_input_and_is_not_recomputed(reentrant):
    calls = []

    def block(x):
        calls.append(1)
        return x.sin().exp().tanh()

    weight = nn.Parameter(torch.ones(1000))
    loss = checkpoint(block, weight + 1, use_reentrant=reentrant, preserve_rng_state=False).sum()
    assert held(loss) == (4000 if reentrant or SHOWS_PACKED else 0) and len(calls) == 1
    loss.backward()
    assert weight.grad is not None and len(calls) == 2


def test_no_unpack_hook_runs():
    unpacked = []

    def unpack(packed):
        unpacked.append(1)
        return packed["half"].float()

    with torch.autograd.graph.saved_tensors_hooks(lambda x: {"half": x.detach().half()}, unpack):
        loss = nn.Parameter(torch.ones(1000)).exp().sum()
    assert held(loss) == (2000 if SHOWS_PACKED else 0) and not unpacked
    loss.backward()
    assert unpacked == [1]


def test_a_sparse_tensor_counts_by_its_parts():
    loss = torch.sparse.mm(torch.eye(100).to_sparse(), nn.Parameter(torch.ones(100, 1))).sum()
    assert held(loss) == 100 * (4 + 2 * 8)
