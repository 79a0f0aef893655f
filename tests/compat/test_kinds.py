"""Telling objects apart by classes that may not be loaded."""

import sys
import types

import pytest
import torch

from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.inspection.holdings import Holdings


@pytest.mark.parametrize(
    ("module", "expected"),
    [("torch.distributed.tensor", True), ("torch.distributed._tensor.api", True), ("mine", False)],
)
def test_a_dtensor_is_known_wherever_torch_keeps_it(module, expected):
    kind = type("DTensor", (torch.Tensor,), {"__module__": module, "to_local": None})
    assert is_dtensor(torch.ones(1).as_subclass(type("Child", (kind,), {}))) == expected


def test_no_proxy_is_asked_for_its_class_once_deepspeed_is_loaded(monkeypatch):
    class Proxy:
        __class__ = property(lambda self: 1 / 0)

    loaded = types.SimpleNamespace(DeepSpeedEngine=type("DeepSpeedEngine", (), {}))
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", loaded)
    assert Holdings({"proxy": Proxy()}).optimizers_of([]) == []
