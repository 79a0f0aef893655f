"""What a submitted job runs: `python -m ezpz_nb.cli.batch_job JOB_FOLDER`."""

from __future__ import annotations

import ast
import json
import os
import sys
from pathlib import Path
from typing import Any

from ezpz_nb.batch.chain import Turn
from ezpz_nb.batch.submission import Submission
from ezpz_nb.cli.launch import launch
from ezpz_nb.cli.script import COPY
from ezpz_nb.history.settings import to_plain
from ezpz_nb.history.storage import job_runs
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.protocol.errors import EzpzError

_KILLED = 128  # exit codes above it stand for signals


def _value(source: str) -> Any:
    try:
        return to_plain(ast.literal_eval(source))
    except ValueError:
        return source


def _run_script(turn: Turn) -> None:
    submission = turn.submission
    with open(submission.output, "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    if not turn.begin():
        return
    if submission.source:
        os.environ[COPY] = str(submission.copy)
    lost: list[object] = []
    code = launch(submission.launch, submission.program, False, turn.cut_off, lambda: lost.append(True))
    if turn.leg.outcome != "running":  # even if it saved a checkpoint and ended well
        return
    if code == 0:
        turn.end("finished", f"{turn.job} finished.")
    elif (lost or code > _KILLED) and not turn.is_last():
        turn.end("rank died", f"{turn.job} lost a rank, with exit code {code}.", code)
    else:
        turn.end("failed", f"{turn.job} failed, with exit code {code}.", code)


def main(folder: Path) -> int:
    job = BatchJob.open(folder)
    submission = Submission.open(Path(job.details["submission"]))
    turn = Turn(submission, job)
    os.environ[job_runs.VARIABLE] = json.dumps(
        {
            "folder": str(submission.folder),
            "id": (submission.jobs()[0] if turn.leg.number else job).job_id,
            "parameters": {name: _value(source) for name, source in submission.parameters.items()},
        }
    )
    try:
        if submission.kind == "notebook":
            from ezpz_nb.batch import runner

            runner.run(turn)
        else:
            _run_script(turn)
    except (EzpzError, OSError) as error:
        turn.end("failed", f"{job} failed. {error}", 2)
    return turn.close()


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except EzpzError as refusal:
        sys.exit(f"ezpz-nb: {refusal}")
