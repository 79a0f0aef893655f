"""Chooses a rank's device, and the torch.distributed backend that goes with it."""

from __future__ import annotations

import importlib
import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ezpz_nb.dist import accelerator, placement
from ezpz_nb.dist.logs import notice
from ezpz_nb.dist.options import whole_number
from ezpz_nb.dist.placement import Placement
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    import torch


def get_placement() -> Placement:
    """This rank's Placement: measured by `setup_torch`, and taken from the launcher before that."""
    place = placement.current()
    return place if place.device else replace(place, device=choose_device(place))


def get_torch_device_type() -> str:
    """A vendor's own device type, `cuda` (ROCm too), `xpu`, `mps` or `cpu`, in that order of preference.

    TORCH_DEVICE overrides.
    """
    return get_placement().device.partition(":")[0]


def get_torch_device(*, as_torch_device: bool = False) -> str | torch.device:
    """The device type as text, which means this rank's device after `setup_torch`; or the device itself."""
    return own_device() if as_torch_device else get_torch_device_type()


def own_device() -> torch.device:
    import torch

    return torch.device(get_placement().device)


def uses_accelerator() -> bool:
    """Whether this rank's device is an accelerator."""
    return accelerator.is_accelerator(get_torch_device_type())


def get_torch_backend() -> str:
    """`nccl`, `xccl` (`ccl` where torch lacks it), a vendor's own, or `gloo`. TORCH_BACKEND overrides."""
    return backend_for(get_torch_device_type())


def backend_in_use(group: Any = None) -> str:
    """The backend of a process group. Before set-up, the one that `setup_torch` will choose."""
    import torch.distributed as dist

    return str(dist.get_backend(group)) if placement.has_group() else get_torch_backend()


def backend_for(device_type: str) -> str:
    import torch.distributed as dist

    chosen = os.environ.get("TORCH_BACKEND", "").strip().lower()
    if chosen:
        return chosen
    if device_type == "xpu":
        has_xccl = hasattr(dist, "is_xccl_available") and dist.is_xccl_available()
        return "xccl" if has_xccl else "ccl"
    if device_type == "cuda":
        return "nccl" if dist.is_nccl_available() else "gloo"
    return getattr(dist.Backend, "default_device_backend_map", {}).get(device_type, "gloo")


def require_backend(name: str) -> None:
    """Raise UsageError unless torch can make a group with the backend, such as `cpu:gloo,cuda:nccl`."""
    import torch.distributed as dist

    for part in name.split(","):
        library = part.rpartition(":")[2]
        if library == "ccl":
            with suppress(ImportError):
                importlib.import_module("oneccl_bindings_for_pytorch")  # registers itself with torch
        is_available = getattr(dist, f"is_{library}_available", None)  # only built-in backends have this
        available = is_available() if is_available else library in dist.Backend.backend_list
        if not available:
            remedy = "install oneccl_bind_pt" if library == "ccl" else "install a torch that has it"
            raise UsageError(f"This torch has no {library!r} backend: {remedy}, or choose gloo.")


def synchronize(device: Any = None) -> None:
    """Wait for the work queued on a device, by default this rank's."""
    import torch

    if device is None:
        target = own_device()
    elif isinstance(device, int):
        target = torch.device(get_torch_device_type(), device)
    else:
        target = torch.device(device)
    if accelerator.is_accelerator(target.type):
        accelerator.module_of(target).synchronize(target)
    elif target.type == "mps":
        torch.mps.synchronize()


def get_gpus_per_node() -> int:
    """The accelerators that this process can see. NGPU_PER_HOST overrides."""
    if os.environ.get("NGPU_PER_HOST"):
        return whole_number(os.environ["NGPU_PER_HOST"], "NGPU_PER_HOST", 0)
    for kind in (*accelerator.types(), "mps"):
        if count := _device_count(kind):
            return count
    return 0


def get_cpus_per_node() -> int:
    """The logical CPUs of this node."""
    return os.cpu_count() or 1


def choose_device(place: Placement) -> str:
    kind, index = _wanted_device()
    if kind == "cpu" or (kind == "mps" and place.world_size > 1):
        return "cpu"
    if kind == "mps":
        return kind
    if index is None:
        index = place.local_rank % _device_count(kind)
    return f"{kind}:{index}"


def claim_device(place: Placement) -> Placement:
    """Choose this rank's device and make it torch's current one."""
    import torch

    from ezpz_nb.job.hosts.resources import VISIBILITY_VARIABLES

    kind, index = _wanted_device()
    device = choose_device(place)
    if kind == "mps" and device == "cpu" and place.rank == 0:
        notice(f"mps has no collectives, so the {place.world_size} ranks use the CPU.")
    if kind == "cpu" and place.local_rank == 0 and (reason := why_no_gpu()):
        notice(f"The ranks use the CPU, though there are GPUs: {reason}.")
    if accelerator.is_accelerator(kind):
        usable = _device_count(kind) if index is None else 1
        # A launcher may give every rank a device of its own, which each then sees as device 0.
        is_masked = any(name in os.environ for name in (*VISIBILITY_VARIABLES, "SLURM_STEP_GPUS"))
        has_own_device = is_masked and _device_count(kind) == 1
        backend = torch.distributed.get_backend() if placement.has_group() else backend_for(kind)
        if place.local_world_size > usable and not has_own_device and backend != "gloo":
            raise UsageError(
                f"{place.host} has {place.local_world_size} ranks for {usable} {kind} device(s), and "
                f"{backend} cannot share one: start at most {usable} a node, or set "
                "TORCH_BACKEND=gloo or TORCH_DEVICE=cpu."
            )
        getattr(torch, kind).set_device(torch.device(device))
    return replace(place, device=device)


def why_no_gpu() -> str:
    """Say why torch uses none of the job's GPUs. Return "" if it does, or has no reason to."""
    import torch

    from ezpz_nb.job.hosts import resources
    from ezpz_nb.job.schedulers import SCHEDULERS

    if os.environ.get("TORCH_DEVICE") or _wanted_device()[0] != "cpu":
        return ""
    gpu_variables = ["EZPZ_NB_JOB_GPUS"]
    for scheduler in SCHEDULERS:
        gpu_variables += scheduler.gpu_variables
    job_has_gpus = any(os.environ.get(name) for name in gpu_variables)
    if not job_has_gpus and not resources.has_gpu():
        return ""
    built_for = resources.torch_accelerator()
    if built_for is None:
        return f"torch {torch.__version__} was built for CPUs only; install the build for your GPUs"
    if resources.count_visible(os.environ) == 0:
        names = [name for name in resources.VISIBILITY_VARIABLES if name in os.environ]
        return "they are hidden by " + ", ".join(f"{name}={os.environ[name]!r}" for name in names)
    try:
        getattr(torch, "xpu" if built_for == "xpu" else "cuda").init()
    except (RuntimeError, AssertionError, AttributeError) as error:
        return f"torch {torch.__version__} says: {' '.join(str(error).split()).rstrip('.')}"
    return f"torch {torch.__version__} finds no {built_for} device"


def _wanted_device() -> tuple[str, int | None]:
    text = os.environ.get("TORCH_DEVICE", "").strip().lower()
    kinds = (*accelerator.types(), "mps")
    if not text:
        return next(filter(_device_count, kinds), "cpu"), None
    match = re.fullmatch(r"(\w+)(?::([0-9]{1,4}))?", text)
    if not match or match[1] not in (*kinds, "cpu"):
        raise UsageError(f"TORCH_DEVICE={text!r} is not a device: choose {', '.join(kinds)} or cpu.")
    kind = match[1]
    index = int(match[2]) if match[2] else None
    if kind != "cpu" and _device_count(kind) <= (index or 0):
        raise UsageError(
            f"The device {text} was asked for, but torch sees {_device_count(kind)} {kind} device(s) on "
            f"{placement.get_hostname()}: choose another, such as TORCH_DEVICE=cpu."
        )
    return kind, index


def _device_count(kind: str) -> int:
    import torch

    if kind == "mps":
        return int(torch.backends.mps.is_available())
    module = getattr(torch, kind, None)
    return module.device_count() if module is not None and module.is_available() else 0
