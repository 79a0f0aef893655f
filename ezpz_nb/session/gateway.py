"""The program of a job that a cell has asked for: `python -m ezpz_nb.session.gateway FOLDER`.

It lets a kernel in, and ends the job when nobody wants it. Each kernel gets a deputy, a process that does on
this node what the kernel would, and lasts as long as their connection. The supervisor takes it for the owner.
"""

from __future__ import annotations

import json
import math
import os
import signal
import socket
import sys
import time
from dataclasses import asdict
from pathlib import Path

from ezpz_nb.job.batch import BatchJob
from ezpz_nb.job.hosts.network import reachable_address
from ezpz_nb.session.ranks.allocating import GATEWAY, IDLE_MINUTES
from ezpz_nb.session.ranks.cluster_dir import ClusterDir
from ezpz_nb.session.ranks.head import Server
from ezpz_nb.system.lifetime import SignalWaiter, adopt_orphans, reap_children
from ezpz_nb.system.processes import end_descendants, end_process_tree, is_running

_POLL_SECONDS = 0.5
_FIRST_CALL_SECONDS = 55.0
_SUPERVISOR_GRACE_SECONDS = 8.0


def _hold(job: BatchJob, folder: ClusterDir, server: Server) -> str:
    """Serve for as long as the job is wanted, and say why it no longer is."""
    signals = SignalWaiter(signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    keep = (folder.read_record() or {}).get("settings", {}).get("keep", 0)
    expected_until = time.monotonic() + max(_FIRST_CALL_SECONDS, 60 * keep)
    idle_until = math.inf
    deputy = supervisor = None
    while not signals.told_to_stop and not job.withdrawn:
        server.serve(_POLL_SECONDS)
        reap_children()
        now = time.monotonic()
        if is_running(supervisor) or (supervisor := folder.holder("supervisor")):
            expected_until, idle_until = now, math.inf
        elif is_running(deputy) or (deputy := folder.holder("deputy")):
            expected_until, idle_until = now, min(idle_until, now + 60 * IDLE_MINUTES)
            if now > idle_until:
                return f"it had no ranks for {IDLE_MINUTES} minutes"
        elif now > expected_until:
            return "its kernel is gone"
    if supervisor:
        end_process_tree(supervisor.pid, _SUPERVISOR_GRACE_SECONDS)
    return "it was told to"


def main(path: Path) -> None:
    adopt_orphans()
    job, folder, server = BatchJob.open(path), ClusterDir(path), Server("*")
    try:
        addresses = [reachable_address(peers=[job.host], environ={})[1], socket.gethostname()]
        folder.write(GATEWAY, {"door": asdict(server.door), "addresses": addresses, "began": time.time()})
        print(f"The job ends, because {_hold(job, folder, server)}.", flush=True)
    finally:
        end_descendants(os.getpid())
        (path / GATEWAY).unlink(missing_ok=True)
        folder.retire()


def deputise(path: Path, address: str) -> None:
    server, deadline = Server(address), time.monotonic() + _FIRST_CALL_SECONDS
    ClusterDir(path).take_role("deputy")
    print(json.dumps(asdict(server.door)), flush=True)
    os.dup2(2, 1)  # nobody reads any more
    while server.has_caller() or (not server.was_called and time.monotonic() < deadline):
        server.serve(_POLL_SECONDS)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        deputise(Path(sys.argv[1]), sys.argv[2])
    else:
        main(Path(sys.argv[1]))
