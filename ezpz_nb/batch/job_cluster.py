"""The cluster of a submitted notebook. It takes the whole job, and keeps its snapshots to itself."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from ezpz_nb.batch.submission import Submission
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.execution.cell import CellResult
from ezpz_nb.session.notebook_cluster import NotebookCluster
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.snapshots.autosave import JOB_END
from ezpz_nb.session.snapshots.lineage import latest_of
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot

NOTE = "ezpz_nb_note"  # in the metadata of an output that also goes to the top of the notebook
RESTORED = "restored"  # its value for the one after which cells do real work
_SIZE = {"n": "-n", "ppn": "--ppn", "hosts": "--hosts", "hostfile": "--hostfile"}


def note(text: str, kind: str = "note") -> None:
    current_output().display({"text/plain": text}, {NOTE: kind})


class JobCluster(NotebookCluster):
    def __init__(self, submission: Submission) -> None:
        super().__init__()
        self.cell = 0  # the number in the running one's prompt
        self._submission = submission
        self._lineage.parent = submission.snapshots
        self._lineage.notebook = {"path": submission.output, "kernel": None}
        self._asked: Settings | None = None  # by the notebook, once it has started ranks
        self._final: Snapshot | None = None  # of the latest ranks, as the notebook left them

    def flags(self) -> Settings:
        return self._asked or Settings(LaunchOptions())

    def start_with(self, settings: Settings) -> None:
        self._asked = settings
        super().start_with(self._fitted(settings))

    def restart_with(self, settings: Settings | None, keep_variables: bool = False) -> None:
        asked = settings or self.flags()
        is_new = settings is not None or self._asked is None
        super().restart_with(self._fitted(asked) if is_new else None, keep_variables)
        self._asked = asked

    def stop_and_say(self) -> None:
        """Nobody is there to save the variables first, and most notebooks end with this."""
        self._save_at_end("stop")
        super().stop_and_say()

    def attach_here(self, name: str | None) -> None:
        raise UsageError("A submitted notebook has ranks of its own: write %ezpz_cluster start, not attach.")

    def restore(self, path: folders.Where | None = None) -> Snapshot:
        """With no path, what this job saved comes before what the notebook saved before it was submitted."""
        if path is None:
            saved = [each for each in self._lineage.listed() if each.reason in ("save", "stop")]
            source = {"path": self._submission.source, "kernel": None}
            path = (saved[-1] if saved else latest_of(source, folders.listed())).path
        return super().restore(path)

    def snapshots(self) -> list[Snapshot]:
        return folders.listed(*(each.path for each in self._lineage.listed()))

    def unreported_failure(self) -> None:
        """A background cell's error fails the job, and is not just mentioned."""

    def run(self, source: str, **options: Any) -> CellResult | None:
        if self._background and isinstance(self._background.outcome, Exception):
            Cluster.wait(self)  # a new background cell would take its place
        return super().run(source, **options)

    def finish(self) -> None:
        """After the last cell."""
        if self._background:
            self.wait()

    def leave_snapshot(self, has_failed: bool) -> None:
        self._save_at_end("failure" if has_failed else JOB_END)

    def _save_at_end(self, reason: str) -> None:
        ranks = self._coordinator.ranks
        if ranks.state.phase != "running" or ranks.state.activity == (0, 0):
            return
        self._final = None
        if reason != "failure" and not self._settings.final_save:
            return
        try:
            self._end_running_cell()
            snapshot, notes = self._lineage.take(self._repaired_ranks(), reason, None, None)
            self._final = snapshot
        except (EzpzError, OSError) as error:
            note(f"No snapshot could be taken at the end. {error}")
            if not (earlier := self._lineage.listed()):
                return
            snapshot, notes = earlier[-1], []
        self._point_to(snapshot, notes)

    def _point_to(self, snapshot: Snapshot, notes: Sequence[str] = ()) -> None:
        step = "" if snapshot.step is None else f" at step {snapshot.step}"
        command = f"%ezpz_cluster restore {shlex.quote(folders.shown(snapshot.path))}"
        ranks = f"{snapshot.ranks} rank{'s' * (snapshot.ranks > 1)}"
        note(" ".join([f"To have the variables{step} back on {ranks}: {command}", *map(str.strip, notes)]))

    def _take_back(self) -> bool:
        return False

    def _require_ranks(self) -> Ranks:
        if self._asked is None:  # as when the side panel starts them
            self.start_with(Settings(LaunchOptions()))
        return super()._require_ranks()

    def _fitted(self, settings: Settings) -> Settings:
        """The flags of `submit` win over those of the notebook's line."""
        own, given = settings.launch, self._submission.launch
        chosen: dict[str, Any] = {
            each.name: getattr(given, each.name) or (None if each.name in _SIZE else getattr(own, each.name))
            for each in fields(own)
        }
        launch = LaunchOptions(**{**chosen, "env": dict((*own.env, *given.env))})
        dropped = [f"{flag} {getattr(own, name)}" for name, flag in _SIZE.items() if getattr(own, name)]
        dropped += [f"--nodes {settings.job.nodes}"] if settings.job else []
        dropped += ["--keep"] * bool(settings.keep)
        if dropped:
            size = "the ranks that `submit` asked for" if given.n or given.ppn else "all of the job's devices"
            note(f"The notebook runs on {size}, so its own {' '.join(dropped)} does not apply.")
        if own.device == "cpu" and not given.device:
            note("The notebook's own --device cpu applies: `submit --device` would replace it.")
        return replace(settings, launch=launch, job=None, keep=0.0)
