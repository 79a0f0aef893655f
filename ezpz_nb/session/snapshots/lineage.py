"""The snapshots of one set of variables, through all the processes that have handed them on."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.output.target import Notice, Output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.snapshots import restoring, saving
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.system.files import read_if_present, write_private
from ezpz_nb.system.shell import this_notebook
from ezpz_nb.views.status import format_age
from ezpz_nb.views.text import format_bytes, plain, text_table


class Lineage:
    def __init__(self) -> None:
        self.name = ""
        self.paths: set[Path] = set()  # all that this kernel has saved or restored
        self.saved_at: tuple[int, int] | None = None  # the `activity` of the latest save between cells
        self.times: dict[str, float] = {}  # when these ranks began, and their latest save for each reason
        self.parent = folders.DEFAULT_PARENT  # of those that are given no path
        self.on_saved: Callable[[Snapshot], None] | None = None  # called before the ranks take other work
        self.notebook: folders.Notebook = this_notebook()  # whose they are
        self._restored: str | None = None  # the `files` of the snapshot that these variables came from
        self._file = Path()

    def begin(self, ranks: Ranks) -> None:
        """Take up these ranks. An earlier kernel of theirs has left what it knew in their folder."""
        folder = ranks.transport.directory
        self._file = folder / "lineage.json"
        if earlier := read_if_present(self._file):
            self.name, self.times, self.saved_at = earlier["name"], earlier["times"], None
            self._restored = earlier["restored"]
            self.paths.update(map(Path, earlier["paths"]))
            if not any(self.notebook.values()):  # as in a caretaker
                self.notebook = earlier["notebook"]
        else:
            self.name, self._restored, self.saved_at = folder.name, None, (0, 0)
            self.times = {"start": time.time()}
        self._note(ranks, self.latest() if earlier else None)

    def _note(self, ranks: Ranks, latest: Snapshot | None) -> None:
        """Put the latest snapshot into the cluster's state, and write down what a later kernel needs."""
        ranks.owner.call(partial(ranks.change.snapshot_found, latest))
        known = {
            "name": self.name,
            "times": self.times,
            "restored": self._restored,
            "notebook": self.notebook,
        }
        with contextlib.suppress(OSError):  # only a later kernel needs it
            write_private(self._file, {**known, "paths": list(map(str, self.paths))})

    def listed(self) -> list[Snapshot]:
        return folders.listed(*self.paths, parent=self.parent)

    def latest(self) -> Snapshot | None:
        """Return these ranks' latest snapshot with every rank in it, or else the one that they restored."""
        found = [each for each in self.listed() if not each.lacks_shards]
        restored = [each for each in found if each.files == self._restored]
        own = [each for each in found if each.cluster == self.name and not each.stand_ins]
        for snapshot in reversed([*restored, *own]):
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
                ranks,
                saving.Order(reason, self.name, self.notebook, path, earlier, patience, self.parent),
                notice,
            )
            self.paths.add(snapshot.path)
            self.saved_at = None if state.in_cell else state.activity
            self.times[reason] = time.time()
            if self.on_saved:
                self.on_saved(snapshot)
            self._note(ranks, self.latest())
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

    def restore(self, ranks: Ranks, snapshot: Snapshot, output: Output) -> restoring.Outcome:
        notice = Notice(output)
        outcome = self._load(ranks, snapshot, notice)
        notice.show(f"Restored {'a part of ' if outcome.not_restored else ''}{snapshot.describe()}.")
        _tell(output, outcome.notes)
        return outcome

    def _load(
        self, ranks: Ranks, snapshot: Snapshot, notice: Notice, keeps_parallel_sizes: bool = False
    ) -> restoring.Outcome:
        with exchange.alone(ranks):
            try:
                outcome = restoring.restore(ranks, snapshot, notice, keeps_parallel_sizes)
            except KeyboardInterrupt:
                raise exchange.stopped() from None
            self.paths.add(snapshot.path)
            self.saved_at = ranks.state.activity
            # Snapshots that these ranks took before are of other variables now.
            self.name, self._restored = f"{self.name.partition('+')[0]}+{os.urandom(4).hex()}", snapshot.files
            self._note(ranks, snapshot)
        return outcome

    def hand_over(
        self, ranks: Ranks, replace: Callable[[], Ranks], output: Output, has_new_parallel_sizes: bool
    ) -> None:
        """Save, have `replace` start new ranks, and restore."""
        earlier = self.latest()
        saved = self._save_for_restart(ranks, earlier, output)
        snapshot = saved if saved and not saved.lacks_shards else earlier
        assert snapshot
        name, restored, notice = self.name, self._restored, Notice(output)
        try:
            ranks = replace()
            outcome = self._load(ranks, snapshot, notice, has_new_parallel_sizes)
        except (EzpzError, KeyboardInterrupt) as error:
            kind = CellInterrupted if isinstance(error, KeyboardInterrupt) else type(error)
            path = shlex.quote(folders.shown(snapshot.path))
            raise kind(
                f"{str(error) or 'Stopped.'}\nThe variables are safe: %ezpz_cluster restore {path}"
            ) from None
        done = (
            "The variables are back" if snapshot is saved else f"All ranks went back to {snapshot.describe()}"
        )
        notice.show(f"{done}{'' if outcome.is_everything else ', except as follows'}.")
        _tell(output, outcome.notes)
        if snapshot is saved and outcome.not_restored:
            _tell(output, [f"What was not restored is still in {folders.shown(snapshot.path)}."])
        elif snapshot is saved:
            snapshot.remove()
            self.saved_at = None
        self.name, self._restored = name, restored
        self._note(ranks, self.latest())

    def _save_for_restart(self, ranks: Ranks, earlier: Snapshot | None, output: Output) -> Snapshot | None:
        """If the ranks will have to go back to an earlier snapshot, say so while they are still there."""
        notice, saved = Notice(output), None
        try:
            saved = self.take(ranks, saving.RESTART, None, notice)[0]
            why = saving.describe_lost_shards(map(int, saved.stand_ins)) if saved.lacks_shards else ""
        except KeyboardInterrupt:
            raise exchange.stopped("The ranks were not replaced.") from None
        except saving.ShardsGone as gone:
            why = str(gone)
        notice.show("")
        if why and not earlier:
            rescue = "Pull what you need from the survivors, then run" if ranks.state.free else "Run"
            raise UsageError(
                f"{why} With no snapshot to go back to, nothing was changed. {rescue} "
                "%ezpz_cluster restart. Next time, start with --autosave MINUTES."
            )
        if why and earlier:
            step = f" from step {saved.step}" if saved and saved.step is not None else ""
            age = format_age(time.time() - earlier.time)
            _tell(output, [f"{why} So all ranks go back{step} to {earlier.describe()}, taken {age} ago."])
        if why and saved:
            _tell(output, [f"What the other ranks hold now is saved in {folders.shown(saved.path)}."])
        return saved


def latest_of(notebook: folders.Notebook, snapshots: list[Snapshot]) -> Snapshot:
    """Return what a restore without a path takes."""
    if own := folders.latest_of(notebook, snapshots):
        return own
    if not snapshots:
        raise UsageError(f"There is no snapshot in {folders.DEFAULT_PARENT.absolute()}: give a path.")
    other = snapshots[-1]
    raise UsageError(
        f"This notebook has no whole snapshot. The latest here is of {other.describe_owner(notebook)}: "
        f"%ezpz_cluster restore {shlex.quote(folders.shown(other.path))} takes that."
    )


def list_snapshots(snapshots: list[Snapshot]) -> str:
    notebook = this_notebook()
    rows = [
        [
            plain(folders.shown(each.path)),
            plain(each.describe_owner(notebook)),
            each.reason,
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.time)),
            format_bytes(each.size),
            str(each.ranks),
            "" if each.step is None else str(each.step),
        ]
        for each in snapshots
    ]
    heading = ["path", "saved by", "taken for", "time", "size", "ranks", "last step"]
    return (
        text_table([heading, *rows], left=4)
        if rows
        else "There are no snapshots: %ezpz_cluster save takes one."
    )


def _tell(output: Output, notes: list[str]) -> None:
    if notes:
        output.write("".join(f"{note}\n" for note in notes), "stderr")
