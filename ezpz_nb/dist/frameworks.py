"""Imports DeepSpeed and Horovod, and initialises them on the ranks that are already set up."""

from __future__ import annotations

import importlib
import importlib.util
import os
import warnings
from typing import Any

from ezpz_nb.dist import deepspeed_private, devices, placement
from ezpz_nb.protocol.errors import StartError, UsageError

_REMEDIES = {
    "deepspeed": "DeepSpeed is not installed: run pip install deepspeed.",
    "horovod": "Horovod is not installed: take it from your site's modules, or from conda-forge "
    "(python=3.9 horovod pytorch=2.1).",
    "tensorflow": "TensorFlow is not installed: install the version that your Horovod was built for.",
}


def require(package: str) -> None:
    """Raise UsageError if an optional framework is absent, without paying for its import."""
    if package in _REMEDIES and importlib.util.find_spec(package) is None:
        raise UsageError(_REMEDIES[package])


def _load(module: str) -> Any:
    require(module.partition(".")[0])
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{module} is installed but does not load ({error}): reinstall it.") from error


def start_deepspeed() -> Any:
    """Import DeepSpeed for this rank's device, and let it adopt the default group."""
    import torch.distributed as dist

    kind = devices.get_torch_device_type()
    os.environ.setdefault("DS_ACCELERATOR", kind)
    deepspeed = _load("deepspeed")
    # DeepSpeed uses collectives that torch has renamed, and torch would warn at every step.
    renamed = r"`torch\.distributed\.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated"
    warnings.filterwarnings("ignore", renamed, FutureWarning)
    deepspeed_private.skip_needless_compile(deepspeed)
    deepspeed_private.announce_compiles()
    deepspeed_private.drop_stale_groups()
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    return deepspeed


def start_horovod(framework: str) -> Any:
    """Initialise `horovod.torch` or `horovod.tensorflow`, and check that it sees the same world."""
    hvd = _load(f"horovod.{framework}")
    if not hasattr(hvd, "init"):
        raise UsageError(
            f"This Horovod was built without {framework} support: reinstall it after {framework}."
        )
    hvd.init()
    place = placement.current()
    if (hvd.rank(), hvd.size()) != (place.rank, place.world_size):
        raise StartError(
            f"This is rank {place.rank} of {place.world_size}, but for Horovod it is rank {hvd.rank()} of "
            f"{hvd.size()}: start it with horovodrun, or the mpiexec of the MPI that Horovod was built with."
        )
    return hvd
