"""Reads and sets torch's switches for precision, determinism and the choice of kernels.

Each release has other switches. One that this release lacks is passed over.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

# torch also refuses to read an older switch for TF32 once a newer one contradicts it.
_UNAVAILABLE = (AttributeError, AssertionError, RuntimeError)


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _find(path: str) -> Any:
    return operator.attrgetter(path)(torch)


def _attribute(path: str) -> _Switch:
    owner, _, name = path.rpartition(".")
    return _Switch(functools.partial(_find, path), lambda value: setattr(_find(owner), name, value))


def _functions(getter: str, setter: str) -> _Switch:
    return _Switch(lambda: _find(getter)(), lambda value: _find(setter)(value))


def _attributes(*paths: str) -> dict[str, _Switch]:
    return {path: _attribute(f"backends.{path}") for path in paths}


def _reduction(name: str) -> _Switch:
    """Newer releases have a second switch beside it, and take both in one assignment."""
    plain = _attribute(f"backends.cuda.matmul.{name}")

    def read() -> list[bool]:
        return [plain.read(), getattr(torch.backends.cuda.matmul, f"{name}_split_k", True)]

    return _Switch(read, lambda values: plain.write(values[0] if values[1] else tuple(values)))


# In the order in which to set them. The older switches for TF32 also set the newer ones, and those inherit
# their values from the ones above them.
_SWITCHES = {
    "matmul_precision": _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
    **_attributes(
        "cudnn.allow_tf32",
        "fp32_precision",
        "cudnn.fp32_precision",
        "cudnn.conv.fp32_precision",
        "cudnn.rnn.fp32_precision",
        "cuda.matmul.fp32_precision",
        "mkldnn.conv.fp32_precision",
        "mkldnn.rnn.fp32_precision",
        "mkldnn.matmul.fp32_precision",
        "cuda.matmul.allow_fp16_accumulation",
        "cudnn.benchmark",
        "cudnn.deterministic",
        "cudnn.enabled",
        "mkldnn.deterministic",
        "mkldnn.enabled",
        "quantized.engine",
    ),
    "fp16_reduction": _reduction("allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": _reduction("allow_bf16_reduced_precision_reduction"),
    **{
        f"{kernel}_sdp": _functions(
            f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp"
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "math_sdp_reduction": _functions(
        "backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp",
    ),
    "mha_fastpath": _functions("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
    "fill_uninitialized_memory": _attribute("utils.deterministic.fill_uninitialized_memory"),
}


def read_all() -> dict[str, Any]:
    """Return plain values, by names that stored snapshots use."""
    values = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some releases call the older switches deprecated
        for name, switch in _SWITCHES.items():
            with contextlib.suppress(*_UNAVAILABLE):
                values[name] = switch.read()
    return values


def write_all(values: Mapping[str, Any]) -> None:
    """Only those that differ are set, so that a switch which inherits its value goes on doing so."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, switch in _SWITCHES.items():
            if name in values and not _has_value(switch, values[name]):
                with contextlib.suppress(*_UNAVAILABLE):
                    switch.write(values[name])


def _has_value(switch: _Switch, value: Any) -> bool:
    try:
        return switch.read() == value
    except _UNAVAILABLE:
        return False
