"""Checks of set-up arguments. They need no torch, so the kernel can refuse bad flags before it starts."""

from __future__ import annotations

import math
import operator
import os
from typing import Any

from ezpz_nb.protocol.errors import UsageError

_ALIASES = {"ds": "deepspeed", "hvd": "horovod"}
DEFAULT_TIMEOUT = 1800.0
_LONGEST_TIMEOUT = 365 * 24 * 3600.0
_DTYPES = {"float32": ("fp32", "float", "single"), "bfloat16": ("bf16",), "float16": ("fp16", "half")}
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def normalize_backend(name: str | None) -> str:
    """Return `ddp`, `deepspeed` or `horovod` for any of their spellings. None means `ddp`."""
    text = "ddp" if name is None else str(name).strip().lower()
    text = _ALIASES.get(text, text)
    if text in ("ddp", "deepspeed", "horovod"):
        return text
    hint = ""
    if text in ("gloo", "nccl", "xccl", "ccl", "mpi"):
        hint = f" torch's own backend follows the device; TORCH_BACKEND={text} overrides it."
    elif text == "fsdp":
        hint = " For FSDP, pass DDP here and call wrap_model(model, use_fsdp=True) or get_backend('fsdp')."
    raise UsageError(f"Unknown backend {name!r}: choose DDP, deepspeed (ds) or horovod (hvd).{hint}")


def normalize_trainer(name: str) -> str:
    """Return the name under which `get_backend` knows a backend."""
    text = str(name).strip().lower()
    text = _ALIASES.get(text, text)
    if text not in ("single", "ddp", "fsdp", "deepspeed", "horovod"):
        raise UsageError(f"Unknown backend {name!r}: choose single, ddp, fsdp, deepspeed or horovod.")
    return text


def normalize_framework(name: str) -> str:
    """Return `pytorch` or `tensorflow`."""
    text = str(name).strip().lower()
    if text in ("pytorch", "torch", "pt", "p"):
        return "pytorch"
    if text in ("tensorflow", "tf", "t"):
        return "tensorflow"
    raise UsageError(f"Unknown framework {name!r}: choose pytorch or tensorflow.")


def normalize_dtype(dtype: Any) -> str:
    """Return `float32`, `bfloat16` or `float16`, for any of their names or a torch.dtype."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    for name, aliases in _DTYPES.items():
        if text == name or text in aliases:
            return name
    raise UsageError(f"Unknown dtype {dtype!r}: choose fp32, bf16 or fp16.")


def check_parallel_sizes(world_size: int, tp: int = 1, pp: int = 1, cp: int = 1) -> int:
    """Return the data-parallel size that is left, or raise UsageError with the numbers."""
    tp = whole_number(tp, "The tensor-parallel size")
    pp = whole_number(pp, "The pipeline-parallel size")
    cp = whole_number(cp, "The context-parallel size")
    model_parallel_size = tp * pp * cp
    if world_size % model_parallel_size:
        raise UsageError(
            f"tp {tp} x pp {pp} x cp {cp} = {model_parallel_size} does not divide the world size "
            f"{world_size}: choose sizes whose product divides {world_size}, or start a multiple of "
            f"{model_parallel_size} ranks."
        )
    return world_size // model_parallel_size


def whole_number(value: Any, what: str, least: int = 1, most: int | None = None) -> int:
    """Read an integer, or its digits as text."""
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = None
    if number is not None and not isinstance(value, bool):
        is_in_range = number >= least and (most is None or number <= most)
        if is_in_range:
            return number
    span = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UsageError(f"{what} must be a whole number {span}, not {value!r}.")


def positive_number(value: Any, what: str) -> float:
    """Read a finite number above zero, or its digits as text."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"{what} must be a number above 0, not {value!r}.")
    return number


def read_port(value: int | str | None, what: str = "port") -> int | None:
    """Return the port, or None for any free one."""
    if value in (None, ""):
        return None
    port = whole_number(value, what, 0, 65535)
    return None if port == 0 else port


def read_timeout(value: Any) -> float:
    """Return seconds, from a number, text or a timedelta, else from TORCH_DDP_TIMEOUT."""
    what = "timeout (in seconds)"
    if value is None:
        what = "TORCH_DDP_TIMEOUT"
        value = os.environ.get("TORCH_DDP_TIMEOUT") or DEFAULT_TIMEOUT
    elif hasattr(value, "total_seconds"):
        value = value.total_seconds()
    return min(positive_number(value, what), _LONGEST_TIMEOUT)


def env_flag(name: str) -> bool:
    text = os.environ.get(name, "")
    try:
        return _BOOLEANS[text.strip().lower()]
    except KeyError:
        raise UsageError(f"{name} must be 1 or 0 (or true or false), not {text!r}.") from None
