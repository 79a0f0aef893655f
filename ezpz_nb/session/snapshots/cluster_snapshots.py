"""The snapshots of one cluster's variables, across restarts of its ranks and of its kernel."""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.output.target import Notice, Output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.state import ClusterState
from ezpz_nb.session.snapshots import into, restoring, retention, saving, schedule, work
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.system.files import read_if_present, write_private
from ezpz_nb.system.shell import this_notebook
from ezpz_nb.views.text import format_bytes

NO_ACTIVITY = (0, 0)  # the `activity` of ranks that have run no cell and been given no variable
LINEAGE = "lineage.json"  # in the cluster's folder, for a later kernel
OnSaved = Callable[[Snapshot], None]


@dataclass(frozen=True)
class Restarts:
    """The deaths that a cluster has gone on from."""

    run: str = ""  # of the latest cell that was restarted
    count: int = 0  # of its restarts
    resumed_from: str = ""  # the `files` of the snapshot from which it last went on
    died_at: float | None = None


class ClusterSnapshots:
    def __init__(self) -> None:
        self.name = ""  # the `cluster` of every snapshot of these variables
        self.restored_files: str | None = None  # the `files` of the snapshot that the variables came from
        self.paths: set[Path] = set()  # all that this kernel has saved or restored
        self.saved_activity: tuple[int, int] | None = None  # the ranks' `activity` at a save between cells
        self.times: dict[str, float] = {}  # when the ranks started, and their latest save for each reason
        self.parent = folders.DEFAULT_PARENT  # the folder of snapshots that are given no path
        self.notebook: folders.Notebook = this_notebook()  # the notebook that the snapshots belong to
        self.saved_work = 0  # the ranks' `work` at their latest snapshot, or -1 if that is gone
        self.cost: schedule.Cost | None = None  # of the latest automatic save
        self.restarts = Restarts()
        # This is called before the ranks take other work. What it returns is called once the files are whole.
        self.on_captured: Callable[[Snapshot], OnSaved] = lambda _: self._remove_superseded
        self.writing_lock = threading.Lock()  # held during a save in the background
        self._latest_change = object()  # stands for the latest capture, restore or launch

    def has_unsaved_work(self, state: ClusterState) -> bool:
        return state.work > self.saved_work

    def begin(self, ranks: Ranks) -> None:
        """Begin with new ranks, or go on from the record that an earlier kernel of these ranks has left."""
        folder = ranks.transport.directory
        record = read_if_present(folder / LINEAGE)
        self._latest_change = object()
        if record:
            self.name = record["name"]
            self.restored_files = record["restored"]
            self.times = record["times"]
            self.saved_activity = None
            self.saved_work = record["work"]
            self.cost = schedule.Cost(*record["cost"]) if record["cost"] else None
            self.restarts = Restarts(*record["restarts"])
            self.parent = Path(record["parent"])
            self.paths.update(map(Path, record["paths"]))
            if not any(self.notebook.values()):  # a caretaker has no notebook of its own
                self.notebook = record["notebook"]
        else:
            self.name = folder.name
            self.restored_files = None
            self.times = {"start": time.time()}
            self.saved_activity = NO_ACTIVITY
            self.saved_work = 0
        self.publish(ranks, self.latest() if record else None)
        if not record:
            _note_if_resumable(ranks, folders.latest_of(self.notebook, self.listed()))

    def publish(self, ranks: Ranks, latest: Snapshot | None) -> None:
        """Put the latest snapshot into the cluster's state, and write the record for a later kernel."""
        ranks.owner.call(partial(ranks.change.snapshot_found, latest))
        record = {
            "name": self.name,
            "times": self.times,
            "restored": self.restored_files,
            "notebook": self.notebook,
            "paths": [str(path) for path in self.paths],
            "parent": str(self.parent),
            "work": self.saved_work,
            "cost": astuple(self.cost) if self.cost else None,
            "restarts": astuple(self.restarts),
        }
        with contextlib.suppress(OSError):  # this kernel does not need it
            write_private(ranks.transport.directory / LINEAGE, record)

    def listed(self) -> list[Snapshot]:
        return folders.listed(*self.paths, parent=self.parent)

    def latest(self) -> Snapshot | None:
        """Return these ranks' latest snapshot with every rank in it, or else the one that they restored."""
        found = [each for each in self.listed() if not each.lacks_shards]
        restored = [each for each in found if each.files == self.restored_files]
        own = [each for each in found if each.cluster == self.name and not each.stand_ins]
        for snapshot in reversed([*restored, *own]):
            if _has_all_files(snapshot):
                return snapshot
        return None

    def take(
        self,
        ranks: Ranks,
        reason: str,
        path: folders.Where | None = None,
        notice: Notice | None = None,
        patience: float = exchange.STEP_SECONDS,
        in_background: bool = False,
    ) -> tuple[Snapshot, list[str]]:
        """Return a new snapshot, and the lines that name what is not in it.

        `in_background` lets the ranks go on, and take other work, while they write.
        """
        is_automatic = reason in folders.AUTOMATIC
        with contextlib.ExitStack() as clean_up:
            clean_up.enter_context(self.writing_lock if in_background else exchange.alone(ranks))
            parent = self._prepare_automatic_folder() if is_automatic else self.parent
            with exchange.alone(ranks):
                state = ranks.state
                may_lack_ranks = state.dead or state.stuck or state.failed_devices
                earlier = self.latest() if may_lack_ranks or is_automatic else None
                options = saving.SaveOptions(
                    reason, self.name, self.notebook, path, earlier, patience, parent, in_background
                )
                save = saving.Saving(ranks, options, notice, clean_up)
                save.capture()
                this_change = self._latest_change = object()
                on_saved = self.on_captured(save.snapshot)
            save.finish()
            snapshot = save.snapshot
            if snapshot.path.parent != self.parent.absolute():
                folders.note_named(snapshot.path, self.parent)
            with exchange.alone(ranks):
                self.paths.add(snapshot.path)
                is_latest = this_change is self._latest_change
                if is_latest:
                    self.saved_activity = None if state.in_cell else state.activity
                    self.saved_work = save.work
                    self.times[reason] = time.time()
                if is_automatic or self.cost is None:
                    duration = time.time() - snapshot.time + save.stall_seconds
                    self.cost = schedule.Cost(save.stall_seconds, duration)
                on_saved(snapshot)  # which may remove it
                is_whole = not snapshot.lacks_shards and not snapshot.stand_ins and _has_all_files(snapshot)
                if ranks.state.phase == "running":
                    self.publish(ranks, snapshot if is_latest and is_whole else self.latest())
        return snapshot, save.notes

    def _prepare_automatic_folder(self) -> Path:
        if self.parent != folders.DEFAULT_PARENT:  # a submitted job has a folder of its own
            return self.parent
        parent = retention.scratch_folder() or self.parent
        folders.remove_unfinished(parent, may_be_saving=True)
        with contextlib.suppress(OSError):  # variables may hold secrets, which nobody has asked to store
            parent.mkdir(parents=True, exist_ok=True)
            with open(parent / ".gitignore", "x") as file:
                file.write("*\n")
        return parent

    def _remove_superseded(self, saved: Snapshot) -> None:
        if saved.reason not in folders.AUTOMATIC:
            return
        parents = (self.parent.absolute(), saved.path.parent)
        for old in retention.superseded(self.listed(), self.notebook, self.name, parents):
            old.remove()
            folders.drop_note(old.path, self.parent)
            self.paths.discard(old.path)

    def default_to_restore(self, is_asked_for: bool, into: bool) -> Snapshot:
        """Return what a restore without a path takes.

        Unless autosave `is_asked_for`, these ranks' own autosaves hide neither a snapshot that the user has
        taken, nor an earlier cluster's while these ranks are only being set up.
        """
        listed = self.listed()
        launch = folders.launch_of(self.name)
        own = [each for each in listed if each.reason == folders.AUTOSAVE and each.launch == launch]
        other = folders.latest_of(self.notebook, [each for each in listed if each not in own])
        has_trained = any(each.step is not None for each in own)
        if other and not is_asked_for and (into or not has_trained or other.reason not in folders.AUTOMATIC):
            return other
        return default_to_restore(self.notebook, listed)

    def load(
        self, ranks: Ranks, snapshot: Snapshot, notice: Notice, has_new_parallel_sizes: bool = False
    ) -> restoring.Outcome:
        with exchange.alone(ranks):
            try:
                outcome = restoring.restore(ranks, snapshot, notice, has_new_parallel_sizes)
            except KeyboardInterrupt:
                raise exchange.stopped() from None
            self.paths.add(snapshot.path)
            self.saved_activity = ranks.state.activity
            self.restored_files = snapshot.files
            self.saved_work = ranks.state.work
            self._latest_change = object()
            # The snapshots that these ranks took before are of other variables, so the name changes.
            self.name = f"{folders.launch_of(self.name)}+{os.urandom(4).hex()}"
            self.publish(ranks, snapshot)
            _note_if_resumable(ranks, snapshot)
        return outcome

    def save(self, ranks: Ranks, path: folders.Where | None, output: Output) -> Snapshot:
        """Take a snapshot for the user, and report it."""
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
        warn(output, *notes)
        return snapshot

    def restore(self, ranks: Ranks, snapshot: Snapshot, output: Output) -> restoring.Outcome:
        """Load a snapshot for the user, and report it."""
        notice = Notice(output)
        outcome = self.load(ranks, snapshot, notice)
        extent = "a part of " if outcome.not_restored else ""
        notice.show(f"Restored {extent}{snapshot.describe()}.")
        warn(output, *outcome.notes)
        return outcome

    def restore_only(self, ranks: Ranks, snapshot: Snapshot, only: Sequence[str], output: Output) -> None:
        notice = Notice(output)
        with self._loading_a_part(ranks, snapshot):
            outcome = restoring.restore(ranks, snapshot, notice, only=only)
        tied = [name for name in outcome.names if name not in only]
        also = f" Tied to that, and so restored too: {work.listed(tied)}." if tied else ""
        notice.show(f"Restored {work.listed(only)} from {snapshot.describe()}.{also}")
        warn(output, *outcome.notes)

    def restore_into(self, ranks: Ranks, snapshot: Snapshot, only: Sequence[str], output: Output) -> None:
        notice = Notice(output)
        with self._loading_a_part(ranks, snapshot):
            report = into.load(ranks, snapshot, only, notice)
        _note_if_resumable(ranks, snapshot)
        notice.show(report.headline)
        output.write("".join(f"{line}\n" for line in report.details))
        warn(output, *report.warnings)

    @contextlib.contextmanager
    def _loading_a_part(self, ranks: Ranks, snapshot: Snapshot) -> Iterator[None]:
        """Afterwards, the variables are those of no snapshot."""
        with exchange.alone(ranks):
            try:
                yield
            except KeyboardInterrupt:
                raise exchange.stopped() from None
            self.paths.add(snapshot.path)
            self.saved_activity = None
            self._latest_change = object()
            self.publish(ranks, self.latest())


def _note_if_resumable(ranks: Ranks, snapshot: Snapshot | None) -> None:
    can_resume = snapshot is not None and snapshot.can_go_on_with(None)
    ranks.owner.call(partial(ranks.change.resumability_found, can_resume))


def default_to_restore(notebook: folders.Notebook, snapshots: list[Snapshot]) -> Snapshot:
    """Return what a restore without a path takes."""
    if own := folders.latest_of(notebook, snapshots):
        return own
    if not snapshots:
        raise UsageError(f"There is no snapshot in {folders.DEFAULT_PARENT.absolute()}: give a path.")
    other = snapshots[-1]
    raise UsageError(
        f"This notebook has no whole snapshot. The latest here is of {other.describe_owner(notebook)}: "
        f"{restore_command(other)} takes that."
    )


def restore_command(snapshot: Snapshot) -> str:
    return f"%ezpz_cluster restore {shlex.quote(folders.shown(snapshot.path))}"


def warn(output: Output, *lines: str) -> None:
    if lines:
        output.write("".join(f"{line}\n" for line in lines), "stderr")


def _has_all_files(snapshot: Snapshot) -> bool:
    try:
        snapshot.check_files()
    except UsageError:
        return False
    return True
