"""FLOPs of a training step, and how much of a device's peak that uses."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ezpz_nb.compat.abilities import COUNT_ATTENTION
from ezpz_nb.compat.spellings import ATTENTION_OPERATORS
from ezpz_nb.dist import accelerator
from ezpz_nb.dist.devices import own_device
from ezpz_nb.profile.trial import harmless_run, unwrap
from ezpz_nb.protocol.errors import UsageError

# Dense bf16 TFLOP/s of one torch device, by the name that torch reports. The first match counts.
# A variant that is not listed has no peak: its figure differs from its family's.
_PEAKS = (
    (r"\bA100\b", 312.0),
    (r"\bH100\b.*\bNVL\b", 835.0),
    (r"\bH100\b.*\bPCIe\b", 756.0),
    (r"\bH100\b.*\b(HBM3|SXM\d?)\b", 989.0),
    (r"\bH200( SXM\d?)?$", 989.0),
    (r"\bGH200\b", 989.0),
    (r"\bB200\b", 2250.0),
    (r"\bL40S\b", 362.0),
    (r"\bMI300A\b", 980.6),
    (r"\bMI250X\b", 191.5),  # torch sees each of the module's two dies as a device
    (r"\bMI300X\b", 1300.0),
)


def estimate_model_flops(model: Any, input_shape: Sequence[int], backward: bool = True) -> int:
    """The FLOPs of one forward and backward pass over a batch of `input_shape`.

    It counts matrix products, convolutions and attention, and leaves the model as it was.
    """
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model = unwrap(model)
    # Detached weights, so that the real ones get no gradients and their hooks, such as DDP's, do not run.
    weights = {
        name: weight.detach().requires_grad_(weight.requires_grad)
        for name, weight in model.named_parameters()
    }
    counter = FlopCounterMode(display=False, custom_mapping=_attention_formulas())
    with harmless_run(model, input_shape) as example, torch.enable_grad(), counter:
        outputs = torch.func.functional_call(model, weights, (example,))
        losses = [output.sum() for output in _tensors(outputs) if output.requires_grad]
        if backward and losses:
            torch.autograd.backward(losses)
    return int(counter.get_total_flops())


def _attention_formulas() -> dict[Any, Any]:
    """torch does not count the CPU's fused attention, and counts the recomputation of the other kinds."""
    import torch

    def products(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    def backward(
        _: Any, query: Sequence[int], key: Sequence[int], value: Sequence[int], *__: Any, **___: Any
    ) -> int:
        return 2 * products(query, key, value)

    COUNT_ATTENTION.require()  # without it the count would silently be too low
    formulas = {}
    for operator in ATTENTION_OPERATORS:
        for name, formula in ((operator, products), (f"{operator}_backward", backward)):
            if hasattr(torch.ops.aten, name):
                formulas[getattr(torch.ops.aten, name)] = formula
    return formulas


def _tensors(value: Any) -> Iterator[Any]:
    if hasattr(value, "requires_grad"):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)


def get_peak_flops(device_name: str | None = None, compute_units: int | None = None) -> float | None:
    """The dense bf16 FLOP/s of this rank's device, or of the one named. None if it is not known.

    Intel's Max 1550 also needs its `compute_units`, which differ with how its tiles are exposed.
    """
    if device_name is None:
        device = own_device()
        if not accelerator.is_accelerator(device.type):
            return None
        properties = accelerator.module_of(device).get_device_properties(device)
        device_name = str(properties.name)
        compute_units = getattr(properties, "max_compute_units", None)
    if re.search(r"\bMIG\b", device_name):  # a slice of a card
        return None
    if re.search(r"\bMax 1550\b", device_name, re.IGNORECASE):
        if not compute_units:
            return None
        return 512 * compute_units * 1.3e9  # 512 FLOPs a cycle on each unit, at 1.3 GHz
    for pattern, tflops in _PEAKS:
        if re.search(pattern, device_name.strip(), re.IGNORECASE):
            return tflops * 1e12
    return None


def compute_tflops(model_flops: float, step_duration: float) -> float:
    """TFLOP/s, from one rank's FLOPs a step and the step's seconds."""
    if not (model_flops >= 0 and step_duration > 0):  # written so that NaN is refused too
        raise UsageError(
            f"Need FLOPs of at least 0 and seconds above 0, not {model_flops!r} and {step_duration!r}."
        )
    return model_flops / step_duration / 1e12


def compute_mfu(
    model_flops: float,
    step_duration: float,
    peak_flops: float | None = None,
    *,
    device_name: str | None = None,
) -> float | None:
    """Model FLOPs utilisation in percent: of `peak_flops`, else of the named device's peak or this rank's.

    None if the peak is not known.
    """
    achieved = compute_tflops(model_flops, step_duration) * 1e12
    if peak_flops is not None and not peak_flops > 0:
        raise UsageError(f"peak_flops must be above 0, in FLOP/s, not {peak_flops!r}.")
    peak = peak_flops or get_peak_flops(device_name)
    return None if peak is None else 100 * achieved / peak
