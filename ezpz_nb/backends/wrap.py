"""Wrapping a model in DDP or FSDP."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ezpz_nb.backends import modules, precision, unsharding
from ezpz_nb.compat import gloo_fsdp
from ezpz_nb.dist import accelerator, devices, mesh, setup_torch
from ezpz_nb.dist.options import normalize_dtype
from ezpz_nb.protocol.errors import UsageError


def wrap_model(
    model: nn.Module,
    use_fsdp: bool | None = None,
    dtype: str | torch.dtype | None = None,
    device_mesh: Any = None,
    reshard_after_forward: bool | int = True,
) -> Any:
    """Collective: make the model data parallel, on this rank's device and with rank 0's weights.

    The default is FSDP on accelerators and for tensor-parallel models, and DDP otherwise. `dtype` is the
    type to compute in; the weights are not cast. A model that is already wrapped is returned as it is.
    Make the optimizer afterwards: FSDP replaces the parameters.
    """
    name = None if dtype is None else normalize_dtype(dtype)
    modules.check_model(model)
    if modules.wrapper_of(model):
        return model
    setup_torch()
    device = devices.own_device()
    compute_dtype = precision.low_dtype(name, device)
    if use_fsdp is None:
        use_fsdp = modules.has_dtensors(model) or (accelerator.is_accelerator(device.type) and has_fsdp())
    if use_fsdp:
        return shard(model, device_mesh, compute_dtype, reshard_after_forward)
    if device_mesh is not None and device_mesh.ndim != 1:
        raise UsageError('DDP takes a mesh of one dimension, such as get_device_mesh()["dp"].')
    group = mesh.group(mesh.REPLICAS) if device_mesh is None else device_mesh.get_group()
    return replicate(model, group, compute_dtype)


def replicate(model: nn.Module, group: Any, dtype: torch.dtype | None, **keywords: Any) -> Any:
    device = devices.own_device()
    if modules.has_dtensors(model) and dist.get_world_size(group) > 1:
        raise UsageError("DDP cannot replicate a tensor-parallel model: use FSDP, which can.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("The model has no parameter to train, so it needs no wrapping.")
    model.to(device)
    precision.autocast_forward(model, dtype, device)
    if device.type == "mps" or modules.has_dtensors(model):
        return model  # DDP supports neither, and in both cases there is only one replica
    modules.require_same_model(list(model.parameters()), group)  # DDP's own check fails on some ranks only
    if accelerator.is_accelerator(device.type):
        keywords.setdefault("device_ids", [device.index])
    wrapped = DistributedDataParallel(model, process_group=group, **keywords)
    unsharding.add_generate_to_replica(wrapped, model)
    return wrapped


def has_fsdp() -> bool:
    from torch.distributed import fsdp

    return hasattr(fsdp, "fully_shard")


def require_fsdp() -> None:
    if not has_fsdp():
        raise UsageError(
            f"FSDP needs fully_shard, from torch 2.6 or newer, and this is {torch.__version__}: "
            "upgrade torch, or use DDP."
        )
    if devices.get_torch_device_type() == "mps":
        raise UsageError("FSDP does not run on mps: use DDP, or set TORCH_DEVICE=cpu.")


def shard(
    model: nn.Module,
    device_mesh: Any,
    dtype: torch.dtype | None,
    reshard_after_forward: bool | int,
    cpu_offload: bool = False,
    classes: tuple[type, ...] | None = None,
) -> nn.Module:
    require_fsdp()
    from torch.distributed import fsdp

    blocks = modules.find_blocks(model, classes)
    device_mesh = _default_mesh(model) if device_mesh is None else device_mesh
    if device_mesh.ndim > 2:
        raise UsageError('FSDP takes a mesh of one or two dimensions, such as get_device_mesh()["dp"].')
    gloo_fsdp.check_backend(device_mesh)
    # fully_shard slices each rank's own weights, which differ because the ranks have different seeds.
    for axis in range(device_mesh.ndim):
        modules.broadcast_weights(model, device_mesh.get_group(axis))
    settings: dict[str, Any] = {"mesh": device_mesh, "reshard_after_forward": reshard_after_forward}
    if cpu_offload:
        settings["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device_mesh.device_type != "cpu")
    policy = fsdp.MixedPrecisionPolicy(dtype, torch.float32 if dtype else None)
    # Batch norm needs weights of the same type as its running statistics, which stay float32.
    norms = [each for each in model.modules() if dtype and isinstance(each, modules.BATCH_NORMS)]
    for norm in norms:
        if norm is not model and not modules.wrapper_of(norm):
            full = replace(policy, param_dtype=torch.float32, output_dtype=dtype)
            fsdp.fully_shard(norm, mp_policy=full, **settings)
    for block in reversed(blocks):  # the innermost first
        if not modules.wrapper_of(block):
            fsdp.fully_shard(block, mp_policy=policy, **settings)
    precision.cast_around_forward(model, dtype)
    fsdp.fully_shard(model, mp_policy=policy, **settings)
    unsharding.add_generate_to_shards(model)
    return model


def _default_mesh(model: nn.Module) -> Any:
    if mesh.layout().size("cp") == 1:
        return mesh.get_device_mesh()["dp"]
    # Tensor-parallel parameters compose only with a slice of their own mesh.
    return mesh.get_device_mesh()["dp", "cp"] if modules.has_dtensors(model) else mesh.replica_mesh()
