"""From the job's allocation to the command that starts its ranks.

Nothing here imports torch or loads MPI, and every name loads on first use.
"""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False  # importing typing would slow the small helper processes
if TYPE_CHECKING:
    from typing import Any

_NAMES_BY_MODULE = {
    "job.hosts.allocation": "Allocation",
    "job.launch.diagnose": "diagnose_launch launcher_is_stuck",
    "job.discovery": "find_allocation",
    "job.doctor": "run_doctor",
    "job.launch.environment": "launcher_rank",
    "job.hosts.hostlist": "expand_hostlist",
    "job.machines": "Machine machine_for",
    "job.launch.options": "LaunchOptions add_launch_arguments attach_launcher_args",
    "job.launch.plan": "Command LaunchPlan plan_launch",
    "job.queries": """
        get_scheduler get_hostfile_with_fallback get_nodes_from_hostfile make_hostfile_from_slurm_env
        write_hostfile_from_list_of_hosts write_localhost_to_hostfile get_pbs_env get_pbs_launch_info
        get_pbs_launch_cmd get_pbs_jobid_from_qstat get_pbs_nodefile_from_qstat get_running_jobs_from_qstat
    """,
    "job.schedulers": "job_end_time",
    "system.state_dir": "new_run_dir state_home",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"ezpz_nb.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
