"""The device that the tests' ranks use: the CPU, or CUDA with EZPZ_NB_TEST_GPU=1."""

import os
from pathlib import Path

import pytest

ON_GPU = os.environ.get("EZPZ_NB_TEST_GPU") == "1"
DEVICE, BACKEND = ("cuda", "nccl") if ON_GPU else ("cpu", "gloo")
MOST_RANKS = 4

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not ON_GPU, reason="needs CUDA, and EZPZ_NB_TEST_GPU=1")]


def variables():
    """What makes ranks use DEVICE. With too few GPUs they share one, and NCCL takes each for a host."""
    import torch

    import ezpz_nb

    if not ON_GPU and ezpz_nb.get_torch_device_type() == DEVICE:
        return {}  # so that the tests also see the choice that a user gets
    if not ON_GPU or torch.cuda.device_count() >= MOST_RANKS:
        return {"TORCH_DEVICE": DEVICE}
    return {
        "TORCH_DEVICE": DEVICE,
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "NGPU_PER_HOST": str(MOST_RANKS),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "PYTHONPATH": str(Path(__file__).with_name("one_gpu")),
    }
