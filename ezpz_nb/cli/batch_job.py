"""What a submitted job runs: `python -m ezpz_nb.cli.batch_job JOB_FOLDER`."""

from __future__ import annotations

import ast
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from ezpz_nb.batch import script_runner
from ezpz_nb.batch.chain import ThisJob
from ezpz_nb.batch.submission import Submission
from ezpz_nb.cli.launch import launch
from ezpz_nb.cli.script import COPY
from ezpz_nb.history.settings import to_plain
from ezpz_nb.history.storage import job_runs
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.views.text import plain

_KILLED = 128  # exit codes above it stand for signals
_LONGEST_DEFAULT = 500  # characters; the parameters reach the ranks in an environment variable


def _value(source: str) -> Any:
    try:
        return to_plain(ast.literal_eval(source))
    except (ValueError, SyntaxError, TypeError):
        return source


def _parameters(submission: Submission) -> dict[str, Any]:
    """Return the values that the job's runs are labelled with: those of --set, and the other defaults."""
    sources = {}
    if submission.kind == "notebook":
        from ezpz_nb.batch import notebook_file, parameters  # nbformat takes seconds to import

        defaults = parameters.defaults_in(notebook_file.read(submission.copy))
        sources = {name: plain(source, _LONGEST_DEFAULT) for name, source in defaults.items()}
    return {name: _value(source) for name, source in {**sources, **submission.parameters}.items()}


def _run_script(this_job: ThisJob) -> None:
    submission = this_job.submission
    with open(submission.output, "ab") as output:
        for descriptor in (1, 2):  # stdout and stderr
            os.dup2(output.fileno(), descriptor)
    if submission.requeue and not script_runner.why_not_resumable(submission.source and str(submission.copy)):
        script_runner.run(this_job)
        return
    if not this_job.begin():
        return
    if submission.source:
        os.environ[COPY] = str(submission.copy)
    lost_a_rank = threading.Event()
    code = launch(
        submission.launch,
        submission.program,
        dry_run=False,
        on_signal=this_job.cut_off,
        on_lost_rank=lost_a_rank.set,
        is_time_limit=this_job.note_time_limit,
    )
    if this_job.record.outcome != "running":  # it was cut off, even if the script then ended well
        return
    if code == 0:
        this_job.end("finished", f"{this_job.job} finished.")
    elif (lost_a_rank.is_set() or code > _KILLED) and not this_job.is_last():
        this_job.end("rank died", f"{this_job.job} lost a rank, with exit code {code}.", code)
    else:
        this_job.end("failed", f"{this_job.job} failed, with exit code {code}.", code)


def main(folder: Path) -> int:
    job = BatchJob.open(folder)
    submission = Submission.open(Path(job.details["submission"]))
    this_job = ThisJob(submission, job)
    first_job = submission.jobs()[0] if this_job.record.number else job
    try:
        os.environ[job_runs.VARIABLE] = json.dumps(
            {"folder": str(submission.folder), "id": first_job.job_id, "parameters": _parameters(submission)}
        )
        if submission.kind == "notebook":
            from ezpz_nb.batch import runner

            runner.run(this_job)
        else:
            _run_script(this_job)
    except (EzpzError, OSError) as error:
        this_job.end("failed", f"{job} failed. {error}", 2)
    return this_job.close()


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except EzpzError as refusal:
        sys.exit(f"ezpz-nb: {refusal}")
