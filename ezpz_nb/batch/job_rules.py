"""The wrapper of every submitted notebook's Cluster: the ranks take the whole job, and leave a snapshot."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from ezpz_nb.batch.notes import note
from ezpz_nb.batch.submission import Submission
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.session import operations, stopping
from ezpz_nb.session.cluster import Cluster, Proceed
from ezpz_nb.session.operations import Operation
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.snapshots.cluster_snapshots import NO_ACTIVITY, default_to_restore, restore_command
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import JOB_END, Snapshot

_SIZE_FLAGS = {"n": "-n", "ppn": "--ppn", "hosts": "--hosts", "hostfile": "--hostfile"}
_REQUEUE_AUTOSAVE_MINUTES = 15.0
_RESTARTS = 3
_DEFAULT_SETTINGS = Settings(LaunchOptions())


class JobRules:
    def __init__(self, cluster: Cluster, submission: Submission) -> None:
        self.final_snapshot: Snapshot | None = None  # of the latest ranks, as the notebook left them
        self._cluster = cluster
        self._session = cluster.session
        self._submission = submission
        self._asked: Settings | None = None  # what the notebook's own line gave, once it has started ranks
        self._session.snapshots.parent = submission.snapshots
        self._session.snapshots.notebook = {"path": submission.output, "kernel": None}

    def __call__(self, proceed: Proceed, operation: Operation[Any]) -> Any:
        if operation.needs_ranks:
            self._start_by_default()
        if isinstance(operation, operations.StartRanks):
            self._asked = operation.settings or self._asked or _DEFAULT_SETTINGS
            return proceed(operations.StartRanks(self._fit_to_job(self._asked)))
        if isinstance(operation, operations.RestartRanks):
            return self._restart(proceed, operation)
        if isinstance(operation, operations.ReadSettings):
            return self._asked or _DEFAULT_SETTINGS
        if isinstance(operation, operations.AttachRanks):
            raise UsageError(
                "A submitted notebook has ranks of its own: write %ezpz_cluster start, not attach."
            )
        if isinstance(operation, operations.RestoreSnapshot) and operation.path is None:
            return proceed(dataclasses.replace(operation, path=self._default_snapshot().path))
        if isinstance(operation, operations.ListSnapshots):  # the job's own, and those in the usual folder
            return folders.listed(*(snapshot.path for snapshot in proceed(operation)))
        if isinstance(operation, operations.TakeBackgroundFailure):  # it fails the job instead
            return None
        if isinstance(operation, operations.StopRanks):  # no user is there to save the variables first
            self._save_at_end("stop")
        if isinstance(operation, operations.RunCell):
            background = self._session.background
            if background and isinstance(background.outcome, Exception):
                proceed(operations.WaitForCell())  # raise its error, before a new cell can hide it
        return proceed(operation)

    def require_ranks(self) -> Ranks:
        self._start_by_default()
        return self._session.require_ranks()

    def finish(self) -> None:
        """Called after the notebook's last cell."""
        if self._session.background:
            self._cluster.wait()

    def leave_snapshot(self, has_failed: bool) -> None:
        self._save_at_end("failure" if has_failed else JOB_END)

    def _start_by_default(self) -> None:
        """A notebook has no start line if its user starts the ranks from the side panel."""
        if self._asked is None:
            self._cluster.start()

    def _restart(self, proceed: Proceed, operation: operations.RestartRanks) -> None:
        asked = operation.settings or self._asked or _DEFAULT_SETTINGS
        has_same_flags = operation.settings is None and self._asked is not None
        settings = None if has_same_flags else self._fit_to_job(asked)
        proceed(operations.RestartRanks(settings, operation.keep_variables))
        self._asked = asked

    def _default_snapshot(self) -> Snapshot:
        """What this job saved comes before what the notebook saved before it was submitted."""
        saved = [each for each in self._session.snapshots.listed() if each.reason in ("save", "stop")]
        if saved:
            return saved[-1]
        return default_to_restore({"path": self._submission.source, "kernel": None}, folders.listed())

    def _save_at_end(self, reason: str) -> None:
        session = self._session
        if not session.is_running or session.ranks.state.activity == NO_ACTIVITY:
            return
        self.final_snapshot = None
        if reason != "failure" and not session.settings.final_save:
            return
        try:
            stopping.end_cell(session)
            self.final_snapshot, notes = session.snapshots.take(session.repaired_ranks(), reason)
        except (EzpzError, OSError) as error:
            note(f"No snapshot could be taken at the end. {error}")
            if earlier := session.snapshots.listed():
                note_how_to_restore(earlier[-1])
        else:
            note_how_to_restore(self.final_snapshot, notes)

    def _fit_to_job(self, settings: Settings) -> Settings:
        """The flags of `submit` win over those of the notebook's line, whose size never applies."""
        own = settings.launch
        submitted = self._submission.launch
        launch: dict[str, Any] = {}
        for field in fields(LaunchOptions):
            fallback = None if field.name in _SIZE_FLAGS else getattr(own, field.name)
            launch[field.name] = getattr(submitted, field.name) or fallback
        launch["env"] = dict((*own.env, *submitted.env))
        options = LaunchOptions(**launch)
        self._note_overrides(settings)
        autosave = settings.autosave
        if self._submission.requeue and autosave == 0:  # the next job has nothing else to go on from
            job_minutes = self._submission.seconds / 60
            autosave = min(_REQUEUE_AUTOSAVE_MINUTES, job_minutes / 4)
        restarts = self._submission.max_restarts
        if restarts is None:
            restarts = settings.max_restarts
        if restarts is None and settings.autosave != 0 and settings.recovery:
            restarts = _RESTARTS
        return replace(
            settings,
            launch=options,
            job=None,
            keep=0.0,
            autosave=autosave,
            max_restarts=restarts,
            idle_timeout=0.0,
        )

    def _note_overrides(self, settings: Settings) -> None:
        own = settings.launch
        submitted = self._submission.launch
        dropped = [f"{flag} {getattr(own, name)}" for name, flag in _SIZE_FLAGS.items() if getattr(own, name)]
        if settings.job:
            dropped.append(f"--nodes {settings.job.nodes}")
        if settings.keep:
            dropped.append("--keep")
        if dropped:
            has_size = submitted.n or submitted.ppn
            size = "the ranks that `submit` asked for" if has_size else "all of the job's devices"
            note(f"The notebook runs on {size}, so its own {' '.join(dropped)} does not apply.")
        if own.device == "cpu" and not submitted.device:
            note("The notebook's own --device cpu applies: `submit --device` would replace it.")


def note_how_to_restore(snapshot: Snapshot, remarks: Sequence[str] = ()) -> None:
    step = "" if snapshot.step is None else f" at step {snapshot.step}"
    ranks = "1 rank" if snapshot.ranks == 1 else f"{snapshot.ranks} ranks"
    advice = f"To have the variables{step} back on {ranks}: {restore_command(snapshot)}"
    note(" ".join([advice, *map(str.strip, remarks)]))
