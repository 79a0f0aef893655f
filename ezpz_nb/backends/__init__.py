"""One training loop over a single process, DDP, FSDP, DeepSpeed and Horovod."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ezpz_nb.backends.base import Backend
from ezpz_nb.backends.data import ShardedLoader
from ezpz_nb.backends.options import read_options
from ezpz_nb.backends.wrap import wrap_model
from ezpz_nb.dist.options import normalize_trainer

__all__ = ["Backend", "ShardedLoader", "get_backend", "wrap_model"]

_CLASSES = {
    "single": "SingleBackend",
    "ddp": "DDPBackend",
    "fsdp": "FSDPBackend",
    "deepspeed": "DeepSpeedBackend",
    "horovod": "HorovodBackend",
}


def get_backend(name: str = "ddp", **options: Any) -> Backend:
    """Return the backend `single`, `ddp`, `fsdp`, `deepspeed` or `horovod`. Call it on every rank.

    All take `gradient_accumulation_steps`, `clip_norm`, `clip_value`, `precision`, `batch_size_per_device`
    and `sync_batch_norm`. An option that the backend or the device cannot honour raises UsageError.
    """
    name = normalize_trainer(name)
    checked = read_options(name, options)
    return getattr(import_module(f"{__name__}.{name}"), _CLASSES[name])(checked)
