"""Stands in for a cluster's kernel while it has none: `python -m ezpz_nb.session.caretaker FOLDER`.

It follows the running cell, repairs its faults, replaces dead ranks under --max-restarts, and takes the
snapshots that fall due. Without --keep, that is only the last save.
"""

from __future__ import annotations

import math
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.protocol.errors import CellError, EzpzError
from ezpz_nb.session import kept, restarting, taking_over
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.execution.cell import Cell
from ezpz_nb.session.output.target import divert_output
from ezpz_nb.session.output.unattended import Unattended
from ezpz_nb.session.ranks import attaching
from ezpz_nb.session.ranks.client import UNTIL_STOPPED
from ezpz_nb.session.ranks.head import CaretakersHead, JobHead
from ezpz_nb.session.session import Session
from ezpz_nb.session.snapshots.cluster_snapshots import LINEAGE
from ezpz_nb.snapshot.folders import DEFAULT_PARENT
from ezpz_nb.system.files import read_if_present, read_settings

_POLL_SECONDS = 0.2


def _serve(session: Session, folder: ClusterDir) -> None:
    """Look after the ranks until a kernel wants them, and then end this process."""
    output = Unattended(folder.path)
    divert_output(output)
    ranks = session.new_ranks()
    cell = session.new_cell()
    cell.dashboard.TEXT_EVERY = math.inf  # a night's lines of metrics would bury what the cell prints
    session.log.inherit(folder.path)
    session.log.add("cluster", "a caretaker took over, since the kernel is gone")
    settings, replies = attaching.connect(ranks, folder, head := CaretakersHead())
    session.is_caretaker = True
    session.nodes.own_head = head
    sys.path[:] = read_settings(folder.path)["path"]  # new ranks get this process's
    if (read_if_present(folder.path / LINEAGE) or {}).get("parent") != str(DEFAULT_PARENT):
        # A submitted job's journal needs its snapshots, so none is removed.
        session.snapshots.on_captured = lambda _: lambda _: None
    taking_over.follow_last_cell(session, cell, settings, replies)
    while not folder.is_wanted():
        running = session.background
        if running and running.outcome and running.awaits_restart:
            folder = _restart(session, running, folder, output)
        _report_cell_end(session, output)
        time.sleep(_POLL_SECONDS)
    with session.snapshots.writing_lock, session.ranks.exchanging:  # wait for a save that is in progress
        session.ranks.owner.run(_leave(session, output))


def _restart(session: Session, cell: Cell, folder: ClusterDir, output: Unattended) -> ClusterDir:
    """Return the folder of the ranks that are running afterwards."""
    record = folder.read_record()
    if record and record["job"] and not session.nodes.held:
        head = session.nodes.take_over(kept.KeptCluster(folder, record))
        assert isinstance(head, JobHead)
        head.known_environ = {}  # this process has the kernel's variables, which the head would drop
    restarting.go_on_after_death(session, cell, background=True)
    if not session.is_running:
        _fail("The ranks could not be replaced.")
    output.move_to(session.ranks.transport.directory)
    return ClusterDir(session.ranks.transport.directory)


def _report_cell_end(session: Session, output: Unattended) -> None:
    cell = session.background
    if cell and cell.outcome and not cell.awaits_restart:
        session.background = None
        output.write(f"The cell {kept.fate_of(cell.outcome)}, at {time.strftime('%Y-%m-%d %H:%M:%S')}.\n")
        if isinstance(cell.outcome, CellError):
            output.store_error(cell.outcome)


async def _leave(session: Session, output: Unattended) -> None:
    ranks = session.ranks
    await ranks.until(lambda: not ranks.state.repairing, UNTIL_STOPPED)
    await session.coordinator.leave()
    _report_cell_end(session, output)
    session.log.write()
    os._exit(0)  # from the owner's thread, so that nothing more is begun


def _fail(text: str) -> NoReturn:
    print(text, file=sys.stderr, flush=True)
    os._exit(1)  # an exit handler would stop the ranks


def main(folder: ClusterDir) -> None:
    # A kernel records that it is attaching, and then looks for a caretaker. This does the same the other
    # way round, so at least one of the two sees the other.
    try:
        folder.take_role("caretaker")
        if not folder.is_wanted():
            _serve(Cluster().session, folder)
    except EzpzError as error:
        _fail(f"Nothing looks after these ranks until a kernel attaches. {error}")


if __name__ == "__main__":
    main(ClusterDir(Path(sys.argv[1])))
