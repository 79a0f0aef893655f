"""Stands in for a kept cluster's kernel while it has none: `python -m ezpz_nb.session.caretaker FOLDER`.

It follows the running cell, repairs its faults and takes the snapshots that fall due.
"""

from __future__ import annotations

import math
import os
import sys
import time
from pathlib import Path

from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.protocol.errors import CellError, EzpzError
from ezpz_nb.session import kept
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.output.target import divert_output
from ezpz_nb.session.output.unattended import Unattended
from ezpz_nb.session.ranks import attaching
from ezpz_nb.session.ranks.client import UNTIL_STOPPED
from ezpz_nb.session.ranks.head import Head

_POLL_SECONDS = 0.2


class _Caretaker(Cluster):
    def serve(self, folder: ClusterDir) -> None:
        divert_output(output := Unattended(folder.path))
        ranks, cell = self._new_ranks(), self._new_cell()
        cell.dashboard.TEXT_EVERY = math.inf  # a night's lines of metrics would bury what the cell prints
        self._log.inherit(folder.path)
        self._log.add("cluster", "a caretaker took over, since the kernel is gone")
        self._follow(ranks, cell, *attaching.connect(ranks, folder, Head()))
        while not folder.is_wanted():
            self._tell_of_end(output)
            time.sleep(_POLL_SECONDS)
        with ranks.exchanging:  # a save ends first
            ranks.owner.run(self._leave(output))

    def _tell_of_end(self, output: Unattended) -> None:
        if (cell := self._background) and cell.outcome:
            self._background = None
            output.write(f"The cell {kept.fate_of(cell.outcome)}, at {time.strftime('%Y-%m-%d %H:%M:%S')}.\n")
            if isinstance(cell.outcome, CellError):
                output.keep_error(cell.outcome)

    async def _leave(self, output: Unattended) -> None:
        ranks = self._coordinator.ranks
        await ranks.until(lambda: not ranks.state.repairing, UNTIL_STOPPED)
        await self._coordinator.leave()
        self._tell_of_end(output)
        self._log.write()
        os._exit(0)  # from the owner's thread, so that nothing more is begun


def main(folder: ClusterDir) -> None:
    # A kernel says that it is coming and then looks for a caretaker, so one of the two sees the other.
    try:
        folder.take_role("caretaker")
        if not folder.is_wanted():
            _Caretaker().serve(folder)
    except EzpzError as error:
        sys.exit(f"Nothing looks after these ranks until a kernel attaches. {error}")


if __name__ == "__main__":
    main(ClusterDir(Path(sys.argv[1])))
