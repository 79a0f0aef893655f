"""The device that the tests' ranks use. EZPZ_NB_TEST_DEVICE chooses `cpu`, `sim` or `cuda`."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import simulated

DEVICE = os.environ.get("EZPZ_NB_TEST_DEVICE", "cpu")
BACKEND = {"cpu": "gloo", "sim": "simccl", "cuda": "nccl"}[DEVICE]
ON_GPU = DEVICE == "cuda"
MOST_RANKS = 4

needs_accelerator = pytest.mark.skipif(DEVICE == "cpu", reason="needs `scripts/test -m accelerator`")
needs_simulated = pytest.mark.skipif(DEVICE != "sim", reason="needs the simulated device")
deepspeed_runs = pytest.mark.skipif(DEVICE == "sim", reason="DeepSpeed has a fixed list of devices")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs CUDA, and EZPZ_NB_TEST_DEVICE=cuda")


def _install_simulated_device():
    """Make `import torch` load the simulated device, in this process and in those that it starts."""
    folder = str(simulated.build())
    if folder not in sys.path:
        assert "torch" not in sys.modules, "torch was imported before the simulated device was installed"
        sys.path.append(folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))


if DEVICE == "sim":
    _install_simulated_device()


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
