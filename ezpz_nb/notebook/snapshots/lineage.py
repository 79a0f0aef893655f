"""The snapshots of one set of variables, through all the processes that have handed them on."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from ezpz_nb.notebook.execution import exchange
from ezpz_nb.notebook.output.target import Notice, Output
from ezpz_nb.notebook.ranks.client import Ranks
from ezpz_nb.notebook.snapshots import restoring, saving
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.system.files import read_if_present, write_private
from ezpz_nb.views.text import format_bytes, plain, text_table


class Lineage:
    def __init__(self) -> None:
        self.name = ""
        self.paths: set[Path] = set()  # all that this kernel has saved or restored
        self.saved_at: tuple[int, int] | None = None  # the `activity` of the latest save between cells
        self.times: dict[str, float] = {}  # when these ranks began, and their latest save for each reason
        self.parent = folders.DEFAULT_PARENT  # of those that are given no path
        self.on_saved: Callable[[Snapshot], None] | None = None  # called before the ranks take other work
        self._restored: Path | None = None
        self._file = Path()

    def begin(self, folder: Path) -> None:
        """Take up the ranks whose folder this is. An earlier kernel of theirs has left what it knew there."""
        self._file = folder / "lineage.json"
        if earlier := read_if_present(self._file):
            self.name, self.times, self.saved_at = earlier["name"], earlier["times"], None
            self._restored = earlier["restored"] and Path(earlier["restored"])
            self.paths.update(map(Path, earlier["paths"]))
        else:
            self.name, self._restored, self.saved_at = folder.name, None, (0, 0)
            self.times = {"start": time.time()}
            self._write()

    def _write(self) -> None:
        restored, paths = self._restored and str(self._restored), list(map(str, self.paths))
        with contextlib.suppress(OSError):  # only a later kernel needs it
            write_private(
                self._file, {"name": self.name, "times": self.times, "restored": restored, "paths": paths}
            )

    def latest(self) -> Snapshot | None:
        """Return the latest snapshot of these variables that has every rank in it."""
        whole = [each for each in folders.listed(*self.paths) if not each.stand_ins]
        own = [each for each in whole if each.cluster == self.name] or [
            each for each in whole if each.path == self._restored
        ]
        for snapshot in reversed(own):
            with contextlib.suppress(UsageError):
                snapshot.check_files()
                return snapshot
        return None

    def take(
        self,
        ranks: Ranks,
        reason: str,
        path: folders.Where | None,
        notice: Notice | None,
        patience: float = exchange.STEP_SECONDS,
    ) -> tuple[Snapshot, list[str]]:
        with exchange.alone(ranks):
            state = ranks.state
            earlier = self.latest() if state.dead or state.stuck or state.spoilt else None
            snapshot, notes = saving.save(
                ranks, saving.Order(reason, self.name, path, earlier, patience, self.parent), notice
            )
            self.paths.add(snapshot.path)
            self.saved_at = None if state.in_cell else state.activity
            self.times[reason] = time.time()
            self._write()
            if self.on_saved:
                self.on_saved(snapshot)
        return snapshot, notes

    def save(self, ranks: Ranks, path: folders.Where | None, output: Output) -> Snapshot:
        notice = Notice(output)
        try:
            snapshot, notes = self.take(ranks, "save", path, notice)
        except KeyboardInterrupt:
            raise exchange.stopped("Earlier snapshots are whole.") from None
        except saving.ShardsGone as gone:
            raise UsageError(f"{gone} So there is no whole state to save.") from None
        notice.show(f"Saved {snapshot.describe()}: {format_bytes(snapshot.size)}.")
        if snapshot.stand_ins:
            notes.append(f"Ranks that could not answer are not in it: {', '.join(snapshot.stand_ins)}.")
        _tell(output, notes)
        return snapshot

    def restore(self, ranks: Ranks, snapshot: Snapshot, output: Output, text: str = "") -> bool:
        """Return whether every variable in it came back."""
        notice = Notice(output)
        try:
            notes, whole = restoring.restore(ranks, snapshot, notice)
        except KeyboardInterrupt:
            raise exchange.stopped() from None
        self.paths.add(snapshot.path)
        self.saved_at = ranks.state.activity
        notice.show(text or f"Restored {snapshot.describe()}.")
        _tell(output, notes)
        # Snapshots that these ranks took before are of other variables now.
        self.name, self._restored = f"{self.name.partition('+')[0]}+{snapshot.files}", snapshot.path
        self._write()
        return whole

    def hand_over(self, ranks: Ranks, replace: Callable[[], Ranks], output: Output) -> None:
        """Save, have `replace` start new ranks, and restore."""
        earlier, notice = self.latest(), Notice(output)
        try:
            snapshot, text = self.take(ranks, "restart", None, notice)[0], "The variables are back."
        except KeyboardInterrupt:
            raise exchange.stopped("The ranks were not replaced.") from None
        except saving.ShardsGone as gone:
            if earlier is None:
                rescue = "Pull what you need from the survivors, then run" if ranks.state.free else "Run"
                raise UsageError(
                    f"{gone} With no snapshot to go back to, nothing was changed. {rescue} "
                    "%ezpz_cluster restart. Next time, start with --autosave MINUTES."
                ) from None
            snapshot, text = earlier, f"{gone} So all ranks went back to {earlier.describe()}."
        notice.show("")
        name, restored = self.name, self._restored
        try:
            whole = self.restore(replace(), snapshot, output, text)
        except (EzpzError, KeyboardInterrupt) as error:
            kind = CellInterrupted if isinstance(error, KeyboardInterrupt) else type(error)
            path = shlex.quote(folders.shown(snapshot.path))
            raise kind(
                f"{str(error) or 'Stopped.'}\nThe variables are safe: %ezpz_cluster restore {path}"
            ) from None
        self.name, self._restored = name, restored
        self._write()
        if snapshot is not earlier and whole:
            snapshot.remove()
            self.saved_at = None
        elif snapshot is not earlier:
            _tell(output, [f"They are still in {folders.shown(snapshot.path)}."])


def list_snapshots(snapshots: list[Snapshot]) -> str:
    rows = [
        [
            plain(folders.shown(each.path)),
            each.reason,
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.time)),
            format_bytes(each.size),
            str(each.ranks),
            "" if each.step is None else str(each.step),
        ]
        for each in snapshots
    ]
    heading = ["path", "taken for", "time", "size", "ranks", "last step"]
    return (
        text_table([heading, *rows], left=3)
        if rows
        else "There are no snapshots: %ezpz_cluster save takes one."
    )


def _tell(output: Output, notes: list[str]) -> None:
    if notes:
        output.write("".join(f"{note}\n" for note in notes), "stderr")
