"""Starts, checks and ends a cluster's supervisor. All of it runs on the head."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.session.ranks import programs
from ezpz_nb.session.ranks.cluster_dir import ClusterDir, find_process, identify
from ezpz_nb.system.files import reserve
from ezpz_nb.system.processes import end_process_tree, is_running
from ezpz_nb.system.state_dir import writing_in

LOG_BYTES = 1 << 18
_GRACE_SECONDS = 8.0  # longer than the supervisor itself allows the launcher


def start(
    folder: ClusterDir, plan: LaunchPlan, keep: float, job: Path | None, gateway: str | None
) -> list[float]:
    """The caller becomes the owner. A kernel outside the `job` reaches this host at `gateway`."""
    plan.write_files()
    folder.take_role("owner")
    with writing_in(folder.path):
        (folder.path / "ipython").mkdir()
        log = folder.log.open("ab")
    with log:
        reserve(log.fileno(), LOG_BYTES)  # a launcher that cannot report one rank's death ends them all
        process, pipe = programs.start_detached(programs.command("session.supervisor", folder.path), log)
    with pipe:  # without its orders, it ends at once
        for each in (folder, *([ClusterDir(job)] if job else [])):
            each.take_role("supervisor", process)
        commands = [("launcher", command.argv, dict(command.env)) for command in plan.commands]
        controller = programs.command(
            "session.controller", folder.path, plan.address, *filter(None, [gateway])
        )
        commands.append(("controller", tuple(controller), programs.environment()))
        pipe.write(json.dumps({"keep": 60 * keep, "commands": commands}).encode())
    return identify(process)


def runs(identity: Sequence[float] | None, log: Path | None = None) -> bool:
    """NFS shows another host what was written to `log` only once that has been flushed."""
    if log:
        with contextlib.suppress(OSError), log.open("ab") as file:
            os.fsync(file.fileno())
    return is_running(_process(*identity or ()))


def end(folder: ClusterDir, identity: Sequence[float] | None) -> None:
    """A start that was stopped may not have heard of its supervisor."""
    process = _process(*identity) if identity else folder.holder("supervisor")
    if process and is_running(process):
        end_process_tree(process.pid, _GRACE_SECONDS)


@functools.lru_cache(maxsize=64)
def _process(*identity: float) -> psutil.Process | None:
    return find_process(list(identity))
