"""Copies a notebook or a script, and puts its jobs in the queue."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ezpz_nb.batch import chain, checking, listing, notebook_file, parameters, script_runner
from ezpz_nb.batch.submission import NUMBER_KEY, Submission, number_of
from ezpz_nb.history.storage.job_runs import PARENT
from ezpz_nb.history.storage.runfile import new_run_folder
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.snapshot.folders import shown
from ezpz_nb.system.files import absolute

MOST_REQUEUES = 50  # all are in the queue at once


class Draft:
    """A submission that has been checked, and of which nothing has been written."""

    def __init__(
        self,
        program: Sequence[str],
        request: JobRequest,
        launch: LaunchOptions,
        output: str | None = None,
        settings: Sequence[str] = (),
        requeue: int = 0,
        max_restarts: int | None = None,
    ) -> None:
        """`program` is a notebook, or what `ezpz-nb launch` takes."""
        if not 0 <= requeue <= MOST_REQUEUES:
            raise UsageError(f"--requeue takes a number of jobs from 0 to {MOST_REQUEUES}, not {requeue}.")
        if launch.hosts is not None or launch.hostfile is not None:
            raise UsageError("The scheduler chooses a job's hosts: remove --hosts or --hostfile.")
        Settings(launch, autosave=None, max_restarts=max_restarts)  # this refuses a bad count
        nodes = launch.nodes_for_ranks(request.nodes)
        if launch.n and launch.ppn and launch.n > launch.ppn * nodes:
            raise UsageError(f"-n {launch.n} at --ppn {launch.ppn} needs more than --nodes {request.nodes}.")
        is_file = program[0] not in ("-m", "--")
        source = absolute(program[0]) if is_file else None
        self.notebook: Any = None
        self.notes: list[str] = []
        values: dict[str, str] = {}
        if source and is_notebook(program[0]):
            self.notebook = notebook_file.read_to_run(source)
            notebook_file.describe_kernel(self.notebook)
            values = parameters.inject(self.notebook, settings)
            if requeue:
                checking.require_resumable(self.notebook)
        elif settings:
            raise UsageError(
                "--set is for notebooks. Give a script its own arguments, as in train.py -- --lr 3e-4."
            )
        elif requeue and (why := script_runner.why_not_resumable(str(source or ""))):
            self.notes.append(
                f"Each job runs the script from its top, since {why}: it must load its own checkpoint."
            )
        if (max_restarts or launch.spare_nodes) and not self.notebook and (self.notes or not requeue):
            raise UsageError(
                "Ranks are restarted from snapshots, which a script has only if it can go on with --requeue: "
                "add that, or drop --max-restarts and --spare-nodes."
            )
        self.title = Path(program[0] if is_file else program[1]).name
        self._request = request
        self.submission = Submission(
            folder=absolute(PARENT) / "NEW",  # `submit` makes the real one
            kind="notebook" if self.notebook else "script",
            source=str(source or ""),
            program=list(program),
            output="" if output is None else self._checked_output(output, source),
            launch=launch,
            seconds=request.seconds,
            requeue=requeue,
            parameters=values,
            max_restarts=max_restarts,
        )

    def _checked_output(self, output: str, source: Path | None) -> str:
        path = Path(os.path.realpath(absolute(output)))
        if path.is_dir() or output.endswith(os.sep):
            raise UsageError(f"--output takes a file, and {output or '.'} is a folder: add a name.")
        if path.exists() and not path.is_file():
            raise UsageError(f"--output takes a regular file, and {output} is none.")
        if source and path.exists() and path.samefile(source):
            raise UsageError(f"--output would replace {output} itself: choose another name.")
        if self.notebook and not is_notebook(output):
            raise UsageError(f"The output of a notebook is a notebook: end --output {output} with .ipynb.")
        for entry in listing.entries():
            if entry.submission and entry.submission.output == str(path) and not entry.state().is_over:
                raise UsageError(f"{entry.jobs[0]} is writing {output}: choose another name, or cancel it.")
        return str(path)

    def prepare(self, after: BatchJob | None = None) -> BatchJob:
        submission = self.submission
        number = number_of(after) + 1 if after else 0
        return BatchJob.prepare(
            self._request,
            lambda folder: [sys.executable, "-m", "ezpz_nb.cli.batch_job", str(folder)],
            title=self.title,
            ranks_per_node=submission.launch.ppn,
            launch=submission.launch,
            jobs=submission.requeue + 1,
            after=after,
            details={"kind": submission.kind, "submission": str(submission.folder), NUMBER_KEY: number},
        )

    def submit(self) -> list[BatchJob]:
        """Submit all the jobs, or none. They go now, since a compute node may not be allowed to submit."""
        self.prepare()  # if the request is refused, no file has been written yet
        jobs: list[BatchJob] = []
        with contextlib.ExitStack() as undo:
            self._write_files(undo)
            undo.callback(chain.cancel_quietly, jobs)
            while len(jobs) <= self.submission.requeue:
                job = self.prepare(jobs[-1] if jobs else None)
                try:
                    job.submit()
                except UsageError as error:
                    if jobs:
                        raise UsageError(
                            f"{error}\nThat was job {len(jobs) + 1} of {self.submission.requeue + 1}, so "
                            f"the earlier ones were cancelled. --requeue {len(jobs) - 1} asks for no more."
                        ) from None
                    raise
                jobs.append(job)
            undo.pop_all()
        return jobs

    def _write_files(self, undo: contextlib.ExitStack) -> None:
        submission = self.submission
        stem = Path(self.title).stem if submission.source else self.title
        suffix = ".ipynb" if self.notebook else ".log"
        try:
            # Jobs name their submission by this path. The random part stops its reuse after a deletion.
            folder = new_run_folder(submission.folder.parent, f"{stem[:60]}-{os.urandom(2).hex()}")
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            output = Path(submission.output or folder / f"{stem}{suffix}")
            submission = replace(submission, folder=folder, output=str(output))
            self.submission = submission
            submission.state.mkdir(0o700)
            submission.write()
            submission.copy.parent.mkdir(exist_ok=True)
            output.parent.mkdir(parents=True, exist_ok=True)
            if output.exists():
                aside = shutil.move(str(output), folder / f"replaced-{output.name}")
                undo.callback(shutil.move, aside, output)
                self.notes.append(f"The earlier {shown(output)} is now {shown(Path(aside))}.")
            output.touch(exist_ok=False)
            undo.callback(output.unlink)
            if self.notebook:
                notebook_file.write(submission.copy, self.notebook)
                notebook_file.publish(submission, self.notebook, f"Waiting for {self._request}.", ())
            elif submission.source:
                shutil.copyfile(submission.source, submission.copy)
        except OSError as error:
            raise UsageError(
                f"Cannot write {error.filename} ({error.strerror}): submit from a folder that you can "
                "write, and that the job's nodes see."
            ) from None


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")
