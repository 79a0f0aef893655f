"""Finds a cluster that outlived its kernel, and takes it over."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from typing import Any

from ezpz_nb.notebook.ranks.client import Ranks
from ezpz_nb.notebook.ranks.cluster_dir import RECORD_VERSION, ClusterDir, all_folders, find_process
from ezpz_nb.notebook.ranks.launch import Launch
from ezpz_nb.notebook.ranks.settings import Settings
from ezpz_nb.notebook.ranks.state import Member
from ezpz_nb.protocol import events
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.protocol.replies import Greeting
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.processes import is_running

_GREETING_SECONDS = 10
_QUIET_WAIT_SECONDS = 2.0


def kept_clusters() -> dict[ClusterDir, dict[str, Any]]:
    """Return the running clusters of this host that no kernel owns."""
    records = {folder: record for folder in all_folders() if (record := folder.read_record())}
    return {
        folder: record
        for folder, record in records.items()
        if record["host"] == socket.gethostname()
        and record["settings"]["keep"]
        and find_process(record["supervisor"])
        and not folder.holder("owner")
    }


def _choose(name: str | None) -> ClusterDir:
    kept = kept_clusters()
    if not kept:
        raise UsageError(
            "No kept cluster is waiting on this host: start one with %ezpz_cluster start --keep MINUTES."
        )
    if name:
        chosen = [folder for folder in kept if folder.path.name == name]
    else:
        chosen = [folder for folder in kept if kept[folder]["cwd"] == working_dir()] or list(kept)
    if len(chosen) != 1:
        choices = "; ".join(f"{folder.path.name} (from {record['cwd']})" for folder, record in kept.items())
        raise UsageError(f"Say which cluster, with %ezpz_cluster attach NAME: {choices}.")
    return chosen[0]


def attach(
    ranks: Ranks, name: str | None, say: Callable[[str], None]
) -> tuple[Settings, dict[int, Greeting]]:
    """Have a kept cluster's caretaker leave, connect to its ranks, and become its owner."""
    folder = _choose(name)
    try:
        folder.take_role("attaching")
        caretaker, began = folder.holder("caretaker"), time.monotonic()
        while caretaker and is_running(caretaker):
            if time.monotonic() - began > _QUIET_WAIT_SECONDS:
                say(f"Waiting for the caretaker (process {caretaker.pid}) to finish a snapshot or a repair.")
            time.sleep(0.02)
        say("")
        return connect(ranks, folder, as_owner=True)
    finally:
        folder.drop_role("attaching")


def connect(ranks: Ranks, folder: ClusterDir, as_owner: bool = False) -> tuple[Settings, dict[int, Greeting]]:
    """Return a kept cluster's settings, and the greeting of each rank that answered."""
    ended = StartError(f"{folder.path.name} has just ended: start a new cluster.")
    if not (record := folder.read_record()):
        raise ended
    if record["version"] > RECORD_VERSION:
        raise UsageError(f"A newer ezpz_nb started {folder.path.name}: attach with that version.")
    settings, members = Settings.from_json(record["settings"]), [Member(*each) for each in record["members"]]
    if not (supervisor := find_process(record["supervisor"])):
        raise ended
    launch = Launch(folder, supervisor, record["address"], settings.launch, ranks.log)
    launch.watch(dict(enumerate(members)))  # its log tells who has died meanwhile
    try:
        ranks.owner.call(lambda: ranks.connect(launch, len(members), members))
        if not launch.connect():
            raise ended
        greetings = ranks.owner.run(ranks.greet(_GREETING_SECONDS))
        if any(hello["version"] != events.VERSION for hello in greetings.values()):
            raise UsageError(f"Another version of ezpz_nb runs {folder.path.name}: attach with that version.")
        if as_owner:
            folder.take_role("owner")
    except BaseException:
        ranks.owner.call(ranks.disconnect)
        raise
    return settings, greetings
