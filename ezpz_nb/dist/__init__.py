"""Placement, devices, process groups and the parallel mesh.

Importing this package loads neither torch nor MPI: each function imports what it needs.
"""

from ezpz_nb.dist import world
from ezpz_nb.dist.collectives import all_reduce, barrier, broadcast, rank_zero_first
from ezpz_nb.dist.devices import (
    get_cpus_per_node,
    get_gpus_per_node,
    get_placement,
    get_torch_backend,
    get_torch_device,
    get_torch_device_type,
    synchronize,
)
from ezpz_nb.dist.info import (
    get_dist_info,
    get_machine,
    get_world_size,
    get_world_size_in_use,
    get_world_size_total,
    print_dist_setup,
    query_environment,
)
from ezpz_nb.dist.logs import get_logger, get_timestamp, log_dict_as_bulleted_list, timeitlogit
from ezpz_nb.dist.mesh import get_device_mesh
from ezpz_nb.dist.options import check_parallel_sizes, normalize_backend
from ezpz_nb.dist.placement import (
    Placement,
    get_hostname,
    get_local_rank,
    get_node_index,
    get_num_nodes,
    get_rank,
)
from ezpz_nb.dist.seeds import seed_everything
from ezpz_nb.dist.setup import check, cleanup, setup_tensorflow, setup_torch, setup_torch_distributed

__all__ = [
    "Placement",
    "all_reduce",
    "barrier",
    "broadcast",
    "check",
    "check_parallel_sizes",
    "cleanup",
    "get_cpus_per_node",
    "get_device_mesh",
    "get_dist_info",
    "get_gpus_per_node",
    "get_hostname",
    "get_local_rank",
    "get_logger",
    "get_machine",
    "get_node_index",
    "get_num_nodes",
    "get_placement",
    "get_rank",
    "get_timestamp",
    "get_torch_backend",
    "get_torch_device",
    "get_torch_device_type",
    "get_world_size",
    "get_world_size_in_use",
    "get_world_size_total",
    "log_dict_as_bulleted_list",
    "normalize_backend",
    "print_dist_setup",
    "query_environment",
    "rank_zero_first",
    "seed_everything",
    "setup_tensorflow",
    "setup_torch",
    "setup_torch_distributed",
    "synchronize",
    "timeitlogit",
    "world",
]
