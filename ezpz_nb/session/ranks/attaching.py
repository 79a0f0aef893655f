"""Takes over a cluster that outlived its kernel."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable

from ezpz_nb.protocol import events
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.protocol.replies import Greeting
from ezpz_nb.session.ranks import supervising
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.cluster_dir import RECORD_VERSION, ClusterDir
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.launch import Launch
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.ranks.state import Member

_GREETING_SECONDS = 10
_QUIET_WAIT_SECONDS = 2.0


def attach(
    ranks: Ranks, folder: ClusterDir, head: Head, say: Callable[[str], None]
) -> tuple[Settings, dict[int, Greeting]]:
    """Have a kept cluster's caretaker leave, connect to its ranks, and become its owner."""
    try:
        _wait_for_turn(folder, head, say)
        return connect(ranks, folder, head, as_owner=True)
    finally:
        head.call(folder.drop_role, "attaching")


def _wait_for_turn(folder: ClusterDir, head: Head, say: Callable[[str], None]) -> None:
    began, jitter = time.monotonic(), random.SystemRandom()  # the user may have seeded the other
    try:
        for obstacle in (_rival, _caretaker):
            while waiting_for := head.call(obstacle, folder):
                if time.monotonic() - began > _QUIET_WAIT_SECONDS:
                    say(f"Waiting for {waiting_for}.")
                time.sleep(jitter.uniform(0.01, 0.04))
    finally:
        say("")


def _rival(folder: ClusterDir) -> str:
    """Say that we are coming, then look, so that of two kernels at least one sees the other and steps back.

    That needs no file lock, which a parallel file system may lack.
    """
    folder.take_role("attaching")
    if any(each.pid != os.getpid() for each in folder.holders("attaching")):
        folder.drop_role("attaching")
        return "another kernel, which is attaching too"
    if folder.holder("owner"):
        raise UsageError(f"Another kernel has just taken {folder.path.name}: go on in that kernel.")
    return ""


def _caretaker(folder: ClusterDir) -> str:
    caretaker = folder.holder("caretaker")
    return f"the caretaker (process {caretaker.pid}) to finish a snapshot or a repair" if caretaker else ""


def connect(
    ranks: Ranks, folder: ClusterDir, head: Head, as_owner: bool = False, seconds: float = _GREETING_SECONDS
) -> tuple[Settings, dict[int, Greeting]]:
    """Return a kept cluster's settings, and the greeting of each rank that answered."""
    ended = StartError(f"{folder.path.name} has just ended: start a new cluster.")
    if not (record := folder.read_record()):
        raise ended
    if record["version"] > RECORD_VERSION:
        raise UsageError(f"A newer ezpz_nb started {folder.path.name}: attach with that version.")
    settings, members = Settings.from_json(record["settings"]), [Member(*each) for each in record["members"]]
    if not head.call(supervising.runs, record["supervisor"]):
        raise ended
    launch = Launch(folder, head, record["address"], settings.launch, ranks.log)
    launch.supervisor = record["supervisor"]
    launch.watch(dict(enumerate(members)))  # its log tells who has died meanwhile
    try:
        ranks.owner.call(lambda: ranks.connect(launch, len(members), members))
        if not launch.connect():
            raise ended
        greetings = ranks.owner.run(ranks.greet(seconds))
        if any(hello["version"] != events.VERSION for hello in greetings.values()):
            raise UsageError(f"Another version of ezpz_nb runs {folder.path.name}: attach with that version.")
        if as_owner:
            head.call(folder.take_role, "owner")
            folder.note_lease_end(None)
    except BaseException:
        ranks.owner.call(ranks.disconnect)
        raise
    return settings, greetings
