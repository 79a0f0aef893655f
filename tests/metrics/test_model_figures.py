"""FLOPs, MFU, memory and the model summary."""

import copy

import pytest
import torch
from torch import nn

import ezpz_nb as ezpz
from ezpz_nb.profile import compute_tflops, get_peak_flops


def test_flops_equal_the_arithmetic():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 6 * 6, 10))
    convolution, linear = 2 * 4 * 8 * 6 * 6 * 3 * 9, 2 * 4 * 288 * 10
    assert ezpz.estimate_model_flops(model, (4, 3, 8, 8), backward=False) == convolution + linear
    assert (
        ezpz.estimate_model_flops(model, (4, 3, 8, 8)) == 2 * convolution + 3 * linear
    )  # none for the input


def test_tokens_attention_and_outputs_in_a_dict():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 16)

        def forward(self, tokens):
            x = self.table(tokens).unsqueeze(1)
            return {"out": nn.functional.scaled_dot_product_attention(x, x, x)}

    forward = 2 * 2 * (3 * 12 * 12 * 16)
    assert ezpz.estimate_model_flops(Attention(), (3, 12), backward=False) == forward
    assert ezpz.estimate_model_flops(Attention(), (3, 12)) == 3 * forward


@pytest.mark.parametrize("measure", [ezpz.estimate_model_flops, ezpz.model_summary])
def test_measuring_changes_nothing(measure):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    measure(model, (8, 4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert model.training and torch.equal(torch.get_rng_state(), random)
    with pytest.raises(ezpz.UsageError, match=r"does not run on one input of shape \(8, 5\)"):
        measure(model, (8, 5))
    with pytest.raises(ezpz.UsageError, match="input_shape"):
        measure(model, 8)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA L40S", 362),
        ("AMD Instinct MI300A", 980.6),
        ("AMD Instinct MI250X", 191.5),
        ("AMD Instinct MI300X", 1300),
        *(
            (name, None)
            for name in ("NVIDIA RTX A1000", "NVIDIA H200 NVL", "NVIDIA GB200", "NVIDIA L40", "Tesla T4")
        ),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("Intel(R) Data Center GPU Max 1550", None),
    ],
)
def test_peaks(name, tflops):
    expected = None if tflops is None else tflops * 1e12
    assert get_peak_flops(name) == expected


def test_intels_peak_follows_its_compute_units():
    peaks = [get_peak_flops("Intel(R) Data Center GPU Max 1550", units) / 1e12 for units in (448, 512)]
    assert peaks == pytest.approx([298.2, 340.8], abs=0.05)


def test_mfu_needs_a_known_peak(monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE", "cpu")
    assert compute_tflops(78e12, 0.5) == 156
    assert ezpz.compute_mfu(78e12, 0.5, peak_flops=312e12) == 50
    assert ezpz.compute_mfu(78e12, 0.5) is None
    for arguments in ((1e9, 0), (-1, 1), (1e9, float("nan")), (1e9, 1, 0)):
        with pytest.raises(ezpz.UsageError):
            ezpz.compute_mfu(*arguments)


def test_memory_metrics_see_an_allocation():
    before = ezpz.get_memory_metrics("cpu")
    block = torch.ones(2**26)
    after = ezpz.get_memory_metrics("cpu", prefix="train/")
    assert after["train/mem_rss"] - before["mem_rss"] == pytest.approx(block.nbytes / 2**30, abs=0.1)
    assert after["train/mem_peak_rss"] >= after["train/mem_rss"]


def test_the_summary_counts_shared_weights_once():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    summary = ezpz.model_summary(model, (2, 5))
    assert (summary.parameters, summary.trainable) == (900, 800)
    assert summary.splitlines()[2].split() == ["1", "Linear", "[2,", "5,", "100]", "900"]
    assert repr(summary).endswith("Sequential: 900 parameters (800 trainable), 3.6 kB")
