"""Whole parameters for the length of a block, and `generate` for wrapped models."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import nn

from ezpz_nb import frameworks
from ezpz_nb.backends import modules, precision
from ezpz_nb.backends.meeting import meet
from ezpz_nb.backends.repeating import as_one_call, without_gradients
from ezpz_nb.dist import accelerator, devices, placement
from ezpz_nb.frameworks.fsdp1 import is_flattened
from ezpz_nb.protocol.errors import UsageError

# `generate` gathers the whole model if that takes no more than this share of each rank's free memory.
_SHARE_OF_FREE_MEMORY = 1 / 3
_whole: set[int] = set()  # the ids of the modules that are inside such a block


@contextmanager
def unsharded(model: nn.Module) -> Iterator[Any]:
    """Collective: give every rank the whole parameters for the block, which runs without gradients.

    Inside it a forward pass needs no other rank. A change to the parameters is kept if all ranks make it.
    """
    modules.require_module(model)
    if modules.tensor_parallel_ranks(model) - {placement.current().rank}:
        raise UsageError(
            "A tensor-parallel layer computes with its own part of the weights, so it cannot be unsharded: "
            "use predict or generate on all ranks, or export_model for the whole weights."
        )
    wrappers = _sharding_wrappers(model)
    covered = {id(module) for wrapper in wrappers for module in wrapper.item.modules()} | _whole
    for module in model.modules():
        if id(module) not in covered and any(map(_is_shard, module.parameters(recurse=False))):
            modules.refuse_inner_module()
    if wrappers:
        meet("unsharded()")
    with without_gradients(), _gathered(wrappers, keeps_changes=True):
        yield model


def evaluating(model: nn.Module) -> AbstractContextManager[Any]:
    """Collective: a block for forward passes without a backward, after which training goes on unchanged."""
    wrapper = frameworks.model_of(model) or frameworks.ModelAdapter(model)
    while not wrapper.is_distributed:
        wrapper = frameworks.model_of(wrapper.module()) or frameworks.ModelAdapter(model)
    return wrapper.evaluating()


def _sharding_wrappers(module: nn.Module) -> list[frameworks.ModelAdapter]:
    """Return the outermost ones, unless their parameters are whole already."""
    if id(module) in _whole:
        return []
    if (wrapper := frameworks.model_of(module)) and wrapper.can_unshard():
        return [wrapper]
    return [each for child in module.children() for each in _sharding_wrappers(child)]


def _is_shard(parameter: torch.Tensor) -> bool:
    return is_flattened(parameter) or frameworks.shard_of(parameter).is_split


def is_unsharded(model: nn.Module) -> bool:
    """Whether any of its modules is inside an `unsharded` block."""
    return any(id(module) in _whole for module in model.modules())


@contextmanager
def _gathered(wrappers: list[frameworks.ModelAdapter], keeps_changes: bool) -> Iterator[None]:
    ids = {id(module) for wrapper in wrappers for module in wrapper.item.modules()} - _whole
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper.unsharded(keeps_changes))
        stack.callback(_whole.difference_update, ids)
        _whole.update(ids)
        yield


def add_generate_to_replica(wrapped: nn.Module, module: Any) -> None:
    """DDP does not pass on the methods of its module."""
    if callable(getattr(module, "generate", None)):
        vars(wrapped)["generate"] = functools.partial(generate_on_replica, module)


def add_generate_to_shards(model: Any) -> None:
    """This changes the class that `fully_shard` has made, and not the user's own."""
    if callable(getattr(model, "generate", None)):
        type(model).generate = generate_on_shards


def generate_on_replica(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return precision.call_as_forward(module, module.generate, args, kwargs)


def generate_on_shards(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Collective: the model's own `generate`, on a sharded model."""
    wrapper = frameworks.model_of(model)
    assert wrapper is not None
    if hasattr(wrapper.original_class(), "generate"):
        generate = functools.partial(wrapper.original_class().generate, model)  # type: ignore[attr-defined]
    else:
        generate = model.__getattr__("generate")  # a compiled model passes it on
    block: AbstractContextManager[Any]
    if id(model) in _whole:
        block = nullcontext()
    elif all(meet("generate() of a sharded model", _has_room_for(model))):
        block = _gathered([wrapper], keeps_changes=False)  # once, rather than for every token
    else:
        block = wrapper.evaluating()
    with as_one_call(model, (model.generate, args, kwargs)), without_gradients(), block:
        return precision.call_as_forward(model, generate, args, kwargs)


def _has_room_for(model: nn.Module) -> bool:
    device = devices.own_device()
    if accelerator.is_accelerator(device.type):
        total = accelerator.module_of(device).get_device_properties(device).total_memory
        free = total - accelerator.memory_function(device, "memory_allocated")(device)
    else:
        free = psutil.virtual_memory().available / placement.current().local_world_size
    size = sum(each.numel() * each.element_size() for each in model.parameters())
    return size <= free * _SHARE_OF_FREE_MEMORY
