"""Where automatic snapshots go, and which of them are removed."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Collection, Sequence
from pathlib import Path

from ezpz_nb.daemons.cluster_dir import ClusterDir, head_may_be_running
from ezpz_nb.job.machines import machine_for
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.system.state_dir import state_home

_LATEST_TO_RETAIN = 2
_GIVEN_NAME = re.compile(r"\d{4}-\d\d-\d\d-\d{6}-\w{8}")  # one that the user has renamed is theirs


def scratch_folder() -> Path | None:
    """Return the site's folder for the automatic snapshots of this working directory, if it names one."""
    machine = machine_for(socket.gethostname())
    if not machine or not machine.scratch:
        return None
    scratch = Path(os.path.expandvars(machine.scratch)).expanduser()
    if "$" in str(scratch) or not scratch.is_absolute():
        raise UsageError(
            f"The scratch folder of {machine.name} is {str(scratch)!r}, which is no absolute path: "
            "set its variables, or change it in machines.json."
        )
    return scratch / f"ezpz_nb-{os.getuid()}" / folders.short_name(Path.cwd())


def superseded(
    listed: Sequence[Snapshot], notebook: folders.Notebook, cluster: str, parents: Collection[Path]
) -> list[Snapshot]:
    """Return the notebook's automatic snapshots that are no longer needed. `listed` has the oldest first."""
    own = [
        each
        for each in listed
        if each.reason in folders.AUTOMATIC
        and (each.is_of(notebook) or each.notebook == notebook)
        and each.path.parent in parents
        and _GIVEN_NAME.fullmatch(each.path.name)
    ]
    whole = [each for each in own if not each.lost_tensors and not each.stand_ins]
    latest_run = next((each.cut_off["run"] for each in reversed(own) if each.cut_off), "")
    of_others = {each.launch: each for each in whole if each.launch != folders.launch_of(cluster)}
    needed = [
        *own[-_LATEST_TO_RETAIN:],
        *whole[-1:],
        *[each for each in whole if each.step is not None][-1:],  # a long set-up must not replace training
        *[each for each in whole if each.can_go_on_with(latest_run)][-1:],
        *(each for launch, each in of_others.items() if _is_running(launch)),
    ]
    in_use = {*folders.being_read.values(), *(Path(each.earlier) for each in listed if each.earlier)}
    return [each for each in own if each not in needed and each.path not in in_use]


def _is_running(launch: str) -> bool:
    record = ClusterDir(state_home() / "runs" / launch).read_record()
    return bool(record and head_may_be_running(record))
