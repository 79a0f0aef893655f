"""All that ezpz_nb knows about particular kinds of models, optimizers and trainers.

Each module teaches it one kind, through the adapters in `base.py`. Recovery, snapshots, transfers and
inspection ask the functions below, and name no framework themselves. To add a kind, write one module and
import it here. A framework is never imported on its behalf: its classes are recognised by their names.
"""

from ezpz_nb.frameworks import (  # noqa: F401  # importing a module registers its adapters
    accelerate,
    activation_checkpoint,
    bitsandbytes,
    compiled,
    data_parallel,
    ddp,
    deepspeed,
    dtensor,
    fsdp1,
    fsdp2,
    lightning,
    pipeline,
    progress_bars,
    transformers,
    zero,
)
from ezpz_nb.frameworks.base import (
    Adapter,
    FlatParameter,
    ModelAdapter,
    OptimizerAdapter,
    RankSet,
    ReplicaAdapter,
    TensorAdapter,
    all_ranks,
    ranks_of,
)
from ezpz_nb.frameworks.bitsandbytes import is_in_managed_memory
from ezpz_nb.frameworks.lookup import (
    adapter_of,
    get_settings,
    is_sharded,
    is_whole,
    model_of,
    optimizer_of,
    reduce,
    reduce_for_transfer,
    register,
    set_settings,
    shard_of,
    shard_ranks,
    tensor_of,
    unwrap_local,
)
from ezpz_nb.frameworks.parameters import Parameters, named_modules

__all__ = [
    "Adapter",
    "FlatParameter",
    "ModelAdapter",
    "OptimizerAdapter",
    "Parameters",
    "RankSet",
    "ReplicaAdapter",
    "TensorAdapter",
    "adapter_of",
    "all_ranks",
    "get_settings",
    "is_in_managed_memory",
    "is_sharded",
    "is_whole",
    "model_of",
    "named_modules",
    "optimizer_of",
    "ranks_of",
    "reduce",
    "reduce_for_transfer",
    "register",
    "set_settings",
    "shard_of",
    "shard_ranks",
    "tensor_of",
    "unwrap_local",
]
