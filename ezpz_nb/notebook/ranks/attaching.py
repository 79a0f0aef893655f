"""Finds a cluster that outlived its kernel, and takes it over."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

from ezpz_nb.notebook.ranks import starting
from ezpz_nb.notebook.ranks.cluster_dir import RECORD_VERSION, ClusterFolder, all_folders, find_process
from ezpz_nb.notebook.ranks.settings import Settings
from ezpz_nb.notebook.ranks.state import Member, World
from ezpz_nb.protocol import events
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.system.files import CLIENT_CONNECTION, read_if_present

_GREETING_SECONDS = 10


def kept_clusters() -> dict[ClusterFolder, dict[str, Any]]:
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


def _choose(name: str | None) -> tuple[ClusterFolder, dict[str, Any]]:
    kept = kept_clusters()
    if not kept:
        raise UsageError(
            "No kept cluster is waiting on this host: start one with %ezpz_cluster start --keep MINUTES."
        )
    if name:
        chosen = [folder for folder in kept if folder.path.name == name]
    else:
        chosen = [folder for folder in kept if kept[folder]["cwd"] == os.getcwd()] or list(kept)
    if len(chosen) != 1:
        choices = "; ".join(f"{folder.path.name} (from {record['cwd']})" for folder, record in kept.items())
        raise UsageError(f"Say which cluster, with %ezpz_cluster attach NAME: {choices}.")
    return chosen[0], kept[chosen[0]]


def attach(name: str | None) -> tuple[World, Settings, dict[int, Any]]:
    """Return the world, its settings, and the greeting of each rank that answered."""
    folder, record = _choose(name)
    supervisor, info = find_process(record["supervisor"]), read_if_present(folder.path / CLIENT_CONNECTION)
    if record["version"] > RECORD_VERSION:
        raise UsageError(f"A newer ezpz_nb started {folder.path.name}: attach with that version.")
    if not supervisor or not info:
        raise StartError(f"{folder.path.name} has just ended: start a new cluster.")
    world = World(folder, supervisor, len(record["members"]), record["address"])
    world.members = {rank: Member(*fields) for rank, fields in enumerate(record["members"])}
    world.connect(info)
    world.watch()
    deadline = time.monotonic() + _GREETING_SECONDS
    try:
        time.sleep(0.3)  # for the log to tell who died meanwhile
        greetings = starting.greet(world, world.alive, lambda: time.monotonic() < deadline)
        if any(hello["version"] != events.VERSION for hello in greetings.values()):
            raise UsageError(f"Another version of ezpz_nb runs {folder.path.name}: attach with that version.")
    except BaseException:
        world.link.close()
        raise
    folder.claim()
    world.greet(greetings)
    return world, Settings.from_json(record["settings"]), greetings
