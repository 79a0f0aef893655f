"""Looking into a model, and readying it for any backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from ezpz_nb import frameworks
from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist import accelerator
from ezpz_nb.dist.collectives import wire_device
from ezpz_nb.dist.devices import own_device
from ezpz_nb.frameworks.dtensor import ranks_along
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.recovery.copying import Copier
from ezpz_nb.recovery.parts import Weights
from ezpz_nb.state.tensors import local

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LARGE_LAYER = 2**20


def has_dtensors(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def tensor_parallel_ranks(model: nn.Module) -> frozenset[int]:
    """The ranks that compute a forward pass together with this one, and so need the same batch."""
    wrappers = filter(None, map(frameworks.model_of, model.modules()))
    outer = {id(each): count for wrapper in wrappers for each, count in wrapper.data_parallel_dimensions()}
    behind = frameworks.Parameters([model]).behind
    sharded = filter(is_dtensor, map(behind, model.parameters()))
    by_mesh = {(id(each.device_mesh), outer.get(id(each), 0)): each for each in sharded}
    return frozenset().union(*(ranks_along(each, count) for (_, count), each in by_mesh.items()))


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")


def refuse_inner_module() -> NoReturn:
    raise UsageError(
        "This module is inside a sharded model: pass the model that FSDP or DeepSpeed has wrapped."
    )


def check_model(model: Any) -> None:
    require_module(model)
    if torch_version() < (2, 2) and has_dtensors(model):  # its meshes have no get_group
        raise UsageError(
            f"A tensor-parallel model cannot be wrapped on torch {torch.__version__}: "
            "use torch 2.7 or newer, or train it without a wrapper."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise UsageError(
                f"The parameter {name} has no values yet: run a lazy model once, or load a meta model's "
                "weights, before wrapping it."
            )


def wrapper_of(model: nn.Module) -> str | None:
    """The backend that has taken the model over, if any."""
    wrapper = frameworks.model_of(frameworks.unwrap_local(model))
    return wrapper.backend_name if wrapper else None


def find_blocks(
    model: nn.Module, classes: tuple[type, ...] | None, least: int = _LARGE_LAYER
) -> list[nn.Module]:
    """The parts to shard or recompute one by one.

    They are the instances of `classes`. By default they are the members of a ModuleList or Sequential that
    have layers of their own, or at least `least` parameters.
    """
    if classes is not None:
        blocks = [module for module in model.modules() if isinstance(module, classes) and module is not model]
        if classes and not blocks:
            names = ", ".join(each.__name__ for each in classes)
            raise UsageError(f"blocks names {names}, but the model has no such part.")
        return blocks
    # A parameter that is tied to another part must stay with the root, which sees both uses.
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [block for block in _members(model, least) if all(uses[id(p)] == 1 for p in block.parameters())]


def _members(module: nn.Module, least: int) -> Iterator[nn.Module]:
    for child in module.children():
        size = sum(parameter.numel() for parameter in child.parameters())
        has_forward = type(child).forward is not nn.Module.forward
        listed = isinstance(module, (nn.ModuleList, nn.Sequential))
        if listed and has_forward and size and (size >= least or any(True for _ in child.children())):
            yield child
        else:
            yield from _members(child, least)


def broadcast_weights(model: nn.Module, group: Any) -> None:
    """Collective: give every rank of the group the first one's parameters and buffers."""
    if dist.get_world_size(group) == 1:
        return
    tensors = [local(tensor) for tensor in chain(model.parameters(), model.buffers())]
    require_same_model(tensors, group)
    Weights(tensors).copy(Copier(dist.get_global_rank(group, 0), group), own_device())


def require_same_model(tensors: list[torch.Tensor], group: Any) -> None:
    """Collective. Tensors of unequal sizes would make gloo abort the process."""
    digest = hash(tuple((*tensor.shape, tensor.element_size()) for tensor in tensors)) >> 2
    bounds = torch.tensor([digest, -digest], device=wire_device(group))
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    if bounds[0] != -bounds[1]:
        raise UsageError("The ranks built models of different shapes: build the same model on every rank.")


def require_gpu_for_batch_norm(device: torch.device) -> None:
    if not accelerator.is_accelerator(device.type):
        raise UsageError(
            f"sync_batch_norm needs GPUs, and the ranks run on {device.type}: drop it, or use GroupNorm."
        )
