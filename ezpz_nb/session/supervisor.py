"""The parent of a cluster's processes: `python -m ezpz_nb.session.supervisor FOLDER`.

It ends them all when it is told to, or when the kernel that owns them is gone, however that came about.
A kept cluster gets a caretaker until then.
The commands arrive on standard input, because their environments may hold secrets.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ezpz_nb.protocol.reports import write_report
from ezpz_nb.session.ranks import programs
from ezpz_nb.session.ranks.cluster_dir import ClusterDir, remove_old_logs
from ezpz_nb.system.lifetime import SignalWaiter, adopt_orphans, die_with_parent, reap_children
from ezpz_nb.system.processes import end_descendants, end_processes, is_running, process_tree

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 60.0


class _Lease:
    """Runs out `keep` seconds after the last owner has gone."""

    def __init__(self, folder: ClusterDir, keep: float) -> None:
        self._folder = folder
        self._keep = keep
        self._owner = folder.holder("owner")
        self._last_owned = time.monotonic()
        self.owned = True

    def holds(self) -> bool:
        if not (owned := is_running(self._owner)):
            self._owner = self._folder.holder("owner")  # a new kernel may have attached
        was_owned, self.owned = self.owned, owned or is_running(self._owner)
        if was_owned and not self.owned and self._keep:
            if not os.path.exists(self._folder.record):  # its start was cut off, so no kernel could attach
                return False
            self._folder.note_lease_end(time.time() + self._last_owned + self._keep - time.monotonic())
        if self.owned:
            self._last_owned = time.monotonic()
            return True
        return time.monotonic() - self._last_owned < self._keep


class _Caretaking:
    """Keeps one caretaker running for as long as no kernel wants the cluster."""

    def __init__(self, folder: ClusterDir) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        self._not_before = 0.0

    def provide(self) -> None:
        if not self._process and time.monotonic() >= self._not_before and not self._folder.is_wanted():
            argv = programs.command("session.caretaker", self._folder.path)
            try:
                self._process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, preexec_fn=die_with_parent)
            except OSError:  # too many processes, say, which must not cost the ranks
                self._not_before = time.monotonic() + _RETRY_SECONDS

    def note_exit(self, pid: int, code: int) -> None:
        if self._process and self._process.pid == pid:
            self._process.returncode, self._process = code, None
            self._not_before = time.monotonic() + _RETRY_SECONDS * bool(code)


def main(folder: ClusterDir) -> None:
    signals = SignalWaiter(signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    adopt_orphans()
    orders = json.load(sys.stdin)
    lease, caretaking = _Lease(folder, orders["keep"]), _Caretaking(folder)
    children: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
    try:
        for role, argv, env in orders["commands"]:
            child = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, preexec_fn=die_with_parent)
            children[child.pid] = (role, child)
        remove_old_logs()
        while not signals.told_to_stop and lease.holds():
            for pid, code in reap_children().items():
                caretaking.note_exit(pid, code)
                if pid in children:
                    role, child = children.pop(pid)
                    child.returncode = code
                    write_report(1, "exited", pid, role=role, code=code)
            if not lease.owned:
                caretaking.provide()
            signals.wait(_POLL_SECONDS)
    finally:
        # SIGTERM goes to the launcher first, so that it can end its ranks on other hosts.
        everyone = process_tree(os.getpid())[1:]
        end_processes([process for process in everyone if process.pid in children], everyone, grace=4.0)
        end_descendants(os.getpid(), grace=0)
        reap_children()
        folder.retire()


if __name__ == "__main__":
    main(ClusterDir(Path(sys.argv[1])))
