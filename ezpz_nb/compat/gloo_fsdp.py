"""Refuses `fully_shard` over gloo on the releases of torch where it fails or gives wrong gradients."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.protocol.errors import UsageError


def check_backend(mesh: Any) -> None:
    torch = sys.modules["torch"]
    is_gloo = mesh.device_type == "cpu" or torch.distributed.get_backend(mesh.get_group(0)) == "gloo"
    if is_gloo and mesh.size() > 1 and torch_version() < (2, 9):
        raise UsageError(
            f"Over gloo, the FSDP of torch {torch.__version__} fails or gives wrong gradients: "
            "use torch 2.9 or newer, or DDP."
        )


@functools.cache
def refuse_gloo_where_it_is_wrong() -> None:
    """Check the user's own calls of `fully_shard`, through a class: they may have imported it already."""
    if not (2, 6) <= torch_version() < (2, 9):
        return
    import wrapt

    def guard(module: Any) -> None:
        describe_mesh = module.FSDPMeshInfo.__post_init__

        def checked(self: Any) -> None:
            check_backend(self.mesh)
            describe_mesh(self)

        module.FSDPMeshInfo.__post_init__ = checked

    wrapt.register_post_import_hook(guard, "torch.distributed.fsdp._fully_shard._fsdp_common")
