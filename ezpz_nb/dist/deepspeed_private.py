"""The private DeepSpeed API that set-up needs."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ezpz_nb.dist.logs import notice
from ezpz_nb.dist.placement import get_local_rank


def skip_needless_compile(deepspeed: Any) -> None:
    """Its shared-memory all-reduce for CPUs compiles for minutes, and Stop could not free a rank in it."""
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False


def announce_compiles() -> None:
    """Make DeepSpeed say so before it compiles one of its kernels."""
    # DeepSpeed imports its builders under two names.
    for name in ("deepspeed.ops.op_builder.builder", "op_builder.builder"):
        builder = getattr(sys.modules.get(name), "OpBuilder", None)
        if builder is not None and not hasattr(builder.jit_load, "__wrapped__"):
            builder.jit_load = _announced(builder.jit_load)


def _announced(jit_load: Any) -> Any:
    @functools.wraps(jit_load)
    def announce_and_load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if get_local_rank() == 0:
            notice(
                f"DeepSpeed is building its {builder.name} kernel, which takes minutes the first time. If it "
                "waits with no compiler running, delete the file `lock` that a killed build left under "
                "TORCH_EXTENSIONS_DIR (by default ~/.cache/torch_extensions)."
            )
        return jit_load(builder, *args, **kwargs)

    return announce_and_load


def drop_stale_groups() -> None:
    """DeepSpeed keeps its copy of the world group for good, even after the groups were destroyed."""
    import torch.distributed as dist

    groups: Any = sys.modules.get("deepspeed.utils.groups")
    if getattr(groups, "_WORLD_GROUP", None) is not None:
        try:
            dist.get_backend(groups._WORLD_GROUP)
        except (ValueError, RuntimeError):
            groups._WORLD_GROUP = None


def config_keys() -> set[str]:
    """The names that DeepSpeed's config reader knows."""
    from deepspeed.runtime import config, constants

    settings = {**vars(constants), **vars(config)}
    return {value for name, value in settings.items() if name.isupper() and isinstance(value, str)}
