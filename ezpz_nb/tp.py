"""The tensor, pipeline, context and data-parallel groups: the dimensions of `get_device_mesh()`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ezpz_nb.dist import get_device_mesh, get_rank, mesh, setup_torch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "get_context_parallel_group",
    "get_context_parallel_rank",
    "get_context_parallel_ranks",
    "get_context_parallel_world_size",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_ranks",
    "get_data_parallel_world_size",
    "get_device_mesh",
    "get_pipeline_parallel_group",
    "get_pipeline_parallel_rank",
    "get_pipeline_parallel_ranks",
    "get_pipeline_parallel_world_size",
    "get_tensor_parallel_group",
    "get_tensor_parallel_rank",
    "get_tensor_parallel_ranks",
    "get_tensor_parallel_world_size",
    "initialize_tensor_parallel",
    "tensor_parallel_is_initialized",
]


def initialize_tensor_parallel(
    tensor_parallel_size: int = 1,
    pipeline_parallel_size: int = 1,
    context_parallel_size: int = 1,
    tensor_parallel_backend: str | None = None,
    pipeline_parallel_backend: str | None = None,
    context_parallel_backend: str | None = None,
    data_parallel_backend: str | None = None,
    timeout: float | str | None = None,
) -> None:
    """Collective: split the world into groups of these sizes. What is left over is data parallel."""
    setup_torch(
        timeout=timeout,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        context_parallel_size=context_parallel_size,
        tensor_parallel_backend=tensor_parallel_backend,
        pipeline_parallel_backend=pipeline_parallel_backend,
        context_parallel_backend=context_parallel_backend,
        data_parallel_backend=data_parallel_backend,
    )


def tensor_parallel_is_initialized() -> bool:
    """Whether the groups exist."""
    return mesh.exists()


def get_tensor_parallel_group() -> ProcessGroup:
    """This rank's tensor-parallel process group."""
    return mesh.group("tp")


def get_tensor_parallel_rank() -> int:
    """This rank's index in its tensor-parallel group."""
    return mesh.layout().coordinate("tp", get_rank())


def get_tensor_parallel_ranks() -> list[int]:
    """The world ranks in this rank's tensor-parallel group."""
    return mesh.layout().peers("tp", get_rank())


def get_tensor_parallel_world_size() -> int:
    """The size of each tensor-parallel group."""
    return mesh.layout().size("tp")


def get_pipeline_parallel_group() -> ProcessGroup:
    """This rank's pipeline-parallel process group."""
    return mesh.group("pp")


def get_pipeline_parallel_rank() -> int:
    """This rank's index in its pipeline-parallel group."""
    return mesh.layout().coordinate("pp", get_rank())


def get_pipeline_parallel_ranks() -> list[int]:
    """The world ranks in this rank's pipeline-parallel group."""
    return mesh.layout().peers("pp", get_rank())


def get_pipeline_parallel_world_size() -> int:
    """The size of each pipeline-parallel group."""
    return mesh.layout().size("pp")


def get_context_parallel_group() -> ProcessGroup:
    """This rank's context-parallel process group."""
    return mesh.group("cp")


def get_context_parallel_rank() -> int:
    """This rank's index in its context-parallel group."""
    return mesh.layout().coordinate("cp", get_rank())


def get_context_parallel_ranks() -> list[int]:
    """The world ranks in this rank's context-parallel group."""
    return mesh.layout().peers("cp", get_rank())


def get_context_parallel_world_size() -> int:
    """The size of each context-parallel group."""
    return mesh.layout().size("cp")


def get_data_parallel_group() -> ProcessGroup:
    """This rank's data-parallel process group."""
    return mesh.group("dp")


def get_data_parallel_rank() -> int:
    """This rank's index in its data-parallel group."""
    return mesh.layout().coordinate("dp", get_rank())


def get_data_parallel_ranks() -> list[int]:
    """The world ranks in this rank's data-parallel group."""
    return mesh.layout().peers("dp", get_rank())


def get_data_parallel_world_size() -> int:
    """The size of each data-parallel group."""
    return mesh.layout().size("dp")
