"""Finds a cluster that outlived its kernel, and takes it over."""

from __future__ import annotations

import socket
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

_GREETING_SECONDS = 10


def kept_clusters() -> dict[ClusterDir, dict[str, Any]]:
    """Return the running clusters of this host that no kernel owns."""
    records = {folder: record for folder in all_folders() if (record := folder.read_record())}
    return {
        folder: record
        for folder, record in records.items()
        if record["host"] == socket.gethostname()
        and record["settings"]["keep"]
        and find_process(record["supervisor"])
        and not folder.owner()
    }


def _choose(name: str | None) -> tuple[ClusterDir, dict[str, Any]]:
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
    return chosen[0], kept[chosen[0]]


def attach(ranks: Ranks, name: str | None) -> tuple[Settings, dict[int, Greeting]]:
    """Connect `ranks` to a kept cluster. Return its settings, and the greeting of each rank that answered."""
    folder, record = _choose(name)
    if record["version"] > RECORD_VERSION:
        raise UsageError(f"A newer ezpz_nb started {folder.path.name}: attach with that version.")
    settings, members = Settings.from_json(record["settings"]), [Member(*each) for each in record["members"]]
    ended = StartError(f"{folder.path.name} has just ended: start a new cluster.")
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
        folder.claim()
    except BaseException:
        ranks.owner.call(ranks.disconnect)
        raise
    return settings, greetings
