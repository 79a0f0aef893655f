"""Runs other programs for their output. Any of them may be missing, or may hang."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

TIMEOUT = 5.0


@dataclass(frozen=True)
class ProgramOutput:
    """Whether a program succeeded, and what it printed."""

    ok: bool
    out: str = ""
    err: str = ""


def which(program: str, environ: Mapping[str, str]) -> str | None:
    return shutil.which(program, path=environ.get("PATH", os.defpath))


def ask(
    argv: Sequence[str],
    environ: Mapping[str, str],
    timeout: float | None = None,
    question: str | None = None,
    cwd: str | None = None,
) -> ProgramOutput | None:
    """Return None if the program is missing or does not answer in time. `question` is its input."""
    try:
        process = subprocess.Popen(
            argv,
            env=environ,
            cwd=cwd,
            stdin=subprocess.DEVNULL if question is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError:
        return None
    with process:
        try:
            out, err = process.communicate(question, timeout=timeout or TIMEOUT)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:  # sites wrap these tools in scripts, so end the children too
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return ProgramOutput(process.returncode == 0, out, err)


def parse_duration(text: object) -> int | None:
    """Return the seconds in `[[days-]hours:]minutes:seconds`, or None for anything else."""
    days, _, time_of_day = str(text).strip().rpartition("-")
    days = days or "0"
    parts = time_of_day.split(":")
    if len(parts) > 3 or not all(part.isdecimal() for part in [days, *parts]):
        return None
    seconds = 0
    for part in parts:
        seconds = 60 * seconds + int(part)
    return 86400 * int(days) + seconds
