"""ezpz's functions that describe devices and process groups."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ezpz_nb.dist import accelerator, devices, setup_torch
from ezpz_nb.examples import command
from ezpz_nb.protocol.errors import UsageError


def get_backend(group: Any = None) -> str:
    """The name of a process group's backend, such as `gloo`. Before set-up, the one that it will choose."""
    if isinstance(group, str):
        raise UsageError(
            f"dist.get_backend names a group's backend. To train, call ezpz_nb.get_backend({group!r})."
        )
    return devices.backend_in_use(group)


def get_torch_backend_on_xpu() -> str:
    """`xccl`, or `ccl` where torch lacks it. TORCH_BACKEND overrides."""
    return devices.backend_for("xpu")


def get_device_properties(device: int | None = None) -> dict[str, Any]:
    """`name` and `total_memory` of this rank's device, or of the one with that index.

    The memory is in bytes, and -1 without an accelerator.
    """
    own = devices.own_device()
    if not accelerator.is_accelerator(own.type):
        return {"name": own.type, "total_memory": -1}
    found = accelerator.module_of(own).get_device_properties(own if device is None else device)
    return {"name": found.name, "total_memory": found.total_memory}


def init_device_mesh_safe(
    device_type: str, mesh_shape: tuple[int, ...], *, mesh_dim_names: tuple[str, ...] | None = None
) -> Any:
    """Collective: torch's `init_device_mesh`. ezpz's workarounds are not needed here."""
    try:
        from torch.distributed.device_mesh import init_device_mesh
    except ImportError:
        raise UsageError("This torch has no DeviceMesh: upgrade it, or use ezpz_nb.tp's groups.") from None
    setup_torch()
    return init_device_mesh(device_type, mesh_shape, mesh_dim_names=mesh_dim_names)


def get_example_outdir(module_name: str, base_dir: str | os.PathLike[str] | None = None) -> Path:
    """Collective: make a new folder `base_dir/module_name/<timestamp>`, by default under `outputs`."""
    setup_torch()
    return command.new_outdir("outputs" if base_dir is None else base_dir, module_name)
