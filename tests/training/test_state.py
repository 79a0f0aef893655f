"""Digests tell states apart exactly, and a copy makes them equal."""

import collections
import copy
import queue
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.recovery.copying import Copier, NotCopied
from ezpz_nb.state import checksums
from ezpz_nb.state.checksums import digest_state as digest

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]


def tensor(seed, shape, dtype, transposed):
    values = (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 100).to(dtype)
    return values.transpose(0, -1) if transposed else values


tensors = st.builds(
    tensor,
    st.integers(0, 99),
    st.lists(st.integers(0, 9), max_size=3),
    st.sampled_from(DTYPES),
    st.booleans(),
)
states = st.recursive(
    tensors | st.integers() | st.text(max_size=3) | st.none() | st.frozensets(st.text(max_size=2)),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=4)
    ),
    max_leaves=10,
)
quick = settings(max_examples=60, derandomize=True, deadline=None)


def carry(state, own, secrets=(b"a", b"a")):
    """Copy as between two ranks, with a queue for a wire."""
    wire = queue.Queue()

    class End(Copier):
        def _empty(self, size):
            return torch.empty(size, dtype=torch.uint8)

        def _broadcast(self, value):
            return wire.put(value) if self.group == "sends" else value.copy_(wire.get_nowait())

    try:
        End(0, "sends", secrets[0]).send(lambda: state)
    except NotCopied:
        assert wire.qsize() == 1
    received = End(0, "receives", secrets[1]).receive(own, torch.device("cpu"))
    assert wire.empty()
    return received


def equal(one, other):
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(equal(one[key], other[key]) for key in one)
    return len(one) == len(other) and all(map(equal, one, other)) if isinstance(one, list) else one == other


@quick
@given(states, states, st.sampled_from([16, 256, 1 << 20]))
def test_a_copy_equals_its_source_whatever_was_there_before(state, own, batch_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "_BATCH_BYTES", batch_bytes)
        received = carry(state, own)
        assert equal(received, state) and digest(received) == digest(state)


@quick
@given(st.integers(2, 5000), st.data())
def test_one_changed_bit_or_two_swapped_values_change_the_digest(size, data):
    values = torch.arange(size, dtype=torch.float32)
    one, other = data.draw(st.lists(st.integers(0, size - 1), min_size=2, max_size=2, unique=True))
    flipped, swapped = values.clone(), values.clone()
    flipped.view(torch.uint8)[4 * one] ^= 1
    swapped[[one, other]] = values[[other, one]]
    assert len({digest(values), digest(flipped), digest(swapped)}) == 3
    as_on_a_device = {
        tuple(checksums._checksum(each.view(torch.uint8))) for each in (values, flipped, swapped)
    }
    assert len(as_on_a_device) == 3


def test_the_order_in_which_a_dict_was_filled_does_not_count():
    assert digest({0: torch.ones(2), 1: torch.zeros(2)}) == digest({1: torch.zeros(2), 0: torch.ones(2)})
    assert digest({"a": range(3)}) != digest({"a": range(4)})


def test_tensors_that_fit_are_overwritten_in_place():
    own = {"weight": torch.zeros(3), "other": torch.zeros(2)}
    received = carry({"weight": torch.ones(3), "other": torch.ones(5)}, own)
    assert received["weight"] is own["weight"] and own["weight"].sum() == 3 and own["other"].sum() == 0


def test_containers_keep_their_kind():
    state = {"milestones": collections.Counter([3, 3]), "net": torch.nn.BatchNorm1d(2).state_dict()}
    received = carry(state, copy.deepcopy(state))
    assert received["milestones"][3] == 2 and received["milestones"][4] == 0
    assert vars(received["net"]) == vars(state["net"]) != {}


def test_a_state_that_cannot_be_sent_fails_at_both_ends():
    with pytest.raises(NotCopied):
        carry({"lock": threading.Lock()}, None)


def test_an_altered_state_is_not_unpickled():
    with pytest.raises(EzpzError, match="wrong signature"):
        carry({"a": 1}, None, secrets=(b"a", b"b"))
