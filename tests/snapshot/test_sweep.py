"""A slice of `benchmarks/sweep.py`."""

import importlib.util

import pytest

from benchmarks import sweep

MISSING = [name for name in ("peft", "timm", "torchvision") if not importlib.util.find_spec(name)]
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(bool(MISSING), reason="needs the extras `frameworks` and `vision`"),
    pytest.mark.timeout(400),
]
PAIRS = [
    ("gpt2", "accelerate"),
    ("llama", "lora+fsdp2"),
    ("bert", "fsdp1"),
    ("t5", "checkpoint+ddp"),
    ("timm_vit", "lora+accelerate"),
    ("timm_nfnet", "weight_norm+fsdp2"),
    ("timm_resnet", "none"),
    ("shufflenet", "weight_norm+ddp"),
    ("vit", "compile"),
]


def test_real_architectures_go_on_exactly_in_new_processes(new_kernel):
    kernel = new_kernel()
    kernel.run("%ezpz_cluster start -n 2")
    assert sweep.sweep(kernel, sweep.draw(0, PAIRS), restarts=1) == ({}, {})
