"""Distributed PyTorch that feels like an ordinary notebook.

Every public name loads on first use, so importing the package costs neither torch nor MPI.
"""

from __future__ import annotations

from importlib import import_module

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing typing would slow the small helper processes
if TYPE_CHECKING:
    from typing import Any

_NAMES_BY_MODULE = {
    "dist": """
        setup_torch setup_torch_distributed setup_tensorflow check cleanup
        get_rank get_local_rank get_node_index get_num_nodes get_world_size get_world_size_total
        get_world_size_in_use get_gpus_per_node get_cpus_per_node get_hostname query_environment
        get_torch_device get_torch_device_type get_torch_backend synchronize get_machine get_dist_info
        print_dist_setup barrier broadcast all_reduce rank_zero_first seed_everything get_logger
        timeitlogit get_timestamp log_dict_as_bulleted_list get_device_mesh get_placement
    """,
    "job": """
        get_scheduler get_hostfile_with_fallback get_nodes_from_hostfile make_hostfile_from_slurm_env
        write_hostfile_from_list_of_hosts write_localhost_to_hostfile get_pbs_env get_pbs_launch_info
        get_pbs_launch_cmd get_pbs_jobid_from_qstat get_pbs_nodefile_from_qstat get_running_jobs_from_qstat
    """,
    "backends": "wrap_model get_backend",
    "history": "log History setup_wandb",
    "profile": """
        get_profiling_context add_profiling_args profiling_context_from_args estimate_model_flops
        compute_mfu get_memory_metrics model_summary
    """,
    "notebook.cluster": "Cluster",
    "protocol.errors": "EzpzError UsageError StartError CellError CellInterrupted RankDied",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_SUBMODULES = ("dist", "distributed", "tp", "history", "profile", "backends", "job", "examples", "test_dist")

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. `%load_ext ezpz_nb` calls this."""
    import_module(f"{__name__}.notebook.magics").register(shell)
