"""Takes over a cluster that outlived its kernel."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from ezpz_nb.daemons.cluster_dir import RECORD_VERSION, ClusterDir
from ezpz_nb.daemons.wire import ContactLost
from ezpz_nb.protocol import events
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.launch import Launch
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.ranks.state import Member

_HELLO_SECONDS = 10
_POLL_SECONDS = 0.025
_QUIET_WAIT_SECONDS = 2.0


def attach(
    ranks: Ranks, folder: ClusterDir, head: Head, say: Callable[[str], None]
) -> tuple[Settings, dict[int, HelloReply]]:
    """Have a kept cluster's caretaker leave, connect to its ranks, and take its lease."""
    try:
        head.find(folder, _read_record(folder))
        _wait_for_turn(folder, head, say)
        return connect(ranks, folder, head, take_lease=True)
    except BaseException as error:
        head.close()  # which passes the turn to the next kernel
        if isinstance(error, ContactLost) and not head.job:
            raise _ended(folder) from None
        raise


def connect(
    ranks: Ranks, folder: ClusterDir, head: Head, take_lease: bool = False, seconds: float = _HELLO_SECONDS
) -> tuple[Settings, dict[int, HelloReply]]:
    """Return a kept cluster's settings, and the reply to `Hello` of each rank that answered."""
    record = _read_record(folder)
    settings = Settings.from_json(record["settings"])
    members = [Member(*each) for each in record["members"]]
    head.find(folder, record)
    launch = Launch(folder, head, record["address"], settings.launch, ranks.log)
    launch.watch(dict(enumerate(members)))  # its log says which ranks have died meanwhile
    try:
        ranks.owner.call(lambda: ranks.connect(launch, len(members), members))
        if not launch.connect():
            raise _ended(folder)
        hellos = ranks.owner.run(ranks.say_hello(seconds))
        if any(hello["version"] != events.VERSION for hello in hellos.values()):
            raise _other_version(folder)
        if take_lease:
            head.call("take_lease", os.getpid())
    except BaseException:
        ranks.owner.call(ranks.disconnect)
        raise
    return settings, hellos


def _read_record(folder: ClusterDir) -> dict[str, Any]:
    record = folder.read_record()
    if not record:
        raise _ended(folder)
    if record["version"] != RECORD_VERSION:
        raise _other_version(folder)
    return record


def _wait_for_turn(folder: ClusterDir, head: Head, say: Callable[[str], None]) -> None:
    began = time.monotonic()
    try:
        while waiting_for := head.call("ask_to_attach", folder):
            if time.monotonic() - began > _QUIET_WAIT_SECONDS:
                say(f"Waiting for {waiting_for}.")
            time.sleep(_POLL_SECONDS)
    finally:
        say("")


def _ended(folder: ClusterDir) -> StartError:
    return StartError(f"{folder.path.name} has just ended: start a new cluster.")


def _other_version(folder: ClusterDir) -> UsageError:
    return UsageError(f"Another version of ezpz_nb runs {folder.path.name}: attach with that version.")
