"""This rank's memory, as metrics."""

from __future__ import annotations

import resource
import sys
from typing import Any

from ezpz_nb.dist import accelerator
from ezpz_nb.dist.devices import own_device

_GIB = 2**30
_FUNCTIONS = {
    "alloc": "memory_allocated",
    "peak_alloc": "max_memory_allocated",
    "reserved": "memory_reserved",
    "peak_reserved": "max_memory_reserved",
}


def get_memory_metrics(device: Any = None, reset_peak: bool = False, prefix: str = "") -> dict[str, float]:
    """In GiB, ready for `log`. It never waits for the device.

    `mem_rss` and `mem_peak_rss` are the process's. An accelerator adds `mem_alloc`, `mem_peak_alloc`,
    `mem_reserved` and `mem_peak_reserved`; `reset_peak` starts those peaks afresh.
    """
    import psutil
    import torch

    resident = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # macOS gives bytes, and Linux KiB
        peak *= 1024
    found = {"rss": resident, "peak_rss": max(peak, resident)}
    device = own_device() if device is None else torch.device(device)
    if accelerator.is_accelerator(device.type):
        for name, function in _FUNCTIONS.items():
            found[name] = accelerator.memory_function(device, function)(device)
        if reset_peak:
            accelerator.memory_function(device, "reset_peak_memory_stats")(device)
    elif device.type == "mps":
        found.update(alloc=torch.mps.current_allocated_memory(), reserved=torch.mps.driver_allocated_memory())
    return {f"{prefix}mem_{name}": size / _GIB for name, size in found.items()}
