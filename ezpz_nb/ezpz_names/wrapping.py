"""ezpz's spellings of `wrap_model`."""

from __future__ import annotations

from typing import Any

import torch

from ezpz_nb.backends import wrap_model
from ezpz_nb.dist import devices, placement
from ezpz_nb.dist.options import normalize_dtype
from ezpz_nb.protocol.errors import UsageError

TORCH_DTYPES_MAP: dict[str, torch.dtype] = {
    name: getattr(torch, normalize_dtype(name))
    for name in ("bf16", "bfloat16", "fp16", "float16", "half", "fp32", "float32")
}
FSDP_SHARDING_STRATEGIES: dict[str, Any] = {
    "full-shard": True,
    "shard-grad-op": False,
    "no-shard": None,
    "hybrid-shard": "hybrid",
}


def wrap_model_for_ddp(model: torch.nn.Module) -> Any:
    """Collective: `wrap_model(model, use_fsdp=False)`."""
    return wrap_model(model, use_fsdp=False)


def wrap_model_for_fsdp2(
    model: torch.nn.Module,
    dtype: str | torch.dtype = "bfloat16",
    device_mesh: Any = None,
    *,
    reshard_after_forward: bool | int = True,
) -> Any:
    """Collective: `wrap_model(model, use_fsdp=True, ...)`, which computes in bf16 unless told otherwise."""
    return wrap_model(model, True, dtype, device_mesh, reshard_after_forward)


def wrap_model_for_fsdp(
    model: torch.nn.Module, dtype: str | torch.dtype = "bfloat16", device_id: int | torch.device | None = None
) -> Any:
    """Collective: the same as `wrap_model_for_fsdp2`. `device_id` must be this rank's device."""
    if device_id is not None:
        own = devices.own_device()
        wanted = torch.device(own.type, device_id) if isinstance(device_id, int) else torch.device(device_id)
        has_other_index = own.index is not None and wanted.index not in (None, own.index)
        if wanted.type != own.type or has_other_index:
            raise UsageError(
                f"device_id is {wanted}, and this rank runs on {own}: leave it out, or set TORCH_DEVICE."
            )
    return wrap_model_for_fsdp2(model, dtype)


def resolve_fsdp_strategy(strategy: str) -> bool | int | None:
    """The `reshard_after_forward` that a strategy stands for. None means DDP."""
    if strategy not in FSDP_SHARDING_STRATEGIES:
        raise UsageError(f"Unknown FSDP strategy {strategy!r}: choose {', '.join(FSDP_SHARDING_STRATEGIES)}.")
    meaning = FSDP_SHARDING_STRATEGIES[strategy]
    return placement.current().local_world_size if meaning == "hybrid" else meaning
