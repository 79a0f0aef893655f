"""Plans the launch of a cluster's ranks. It runs in the kernel, or in the head of a submitted job."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ezpz_nb.daemons import programs
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.launch.plan import LaunchPlan, plan_launch


def plan_ranks(options: LaunchOptions, folder: Path, head_address: str | None = None) -> LaunchPlan:
    """Plan to start each rank's keeper from this host. A kernel elsewhere reaches it at `head_address`."""
    environ = programs.environment()
    if head_address:
        environ["EZPZ_NB_HEAD_ADDRESS"] = head_address
    python_path = dict(options.env).get("PYTHONPATH")
    if python_path is not None:  # the user's own path must not hide this package
        options = replace(options, env=(*options.env, *programs.variables(python_path).items()))
    keeper = programs.command("daemons.keeper", folder)
    return plan_launch(
        options, keeper, folder, keep_survivors=True, environ=environ, tries_hosts=folder.is_dir()
    )
