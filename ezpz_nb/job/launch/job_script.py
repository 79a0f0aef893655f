"""The shell script of a batch job, and the file that carries the environment to it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ezpz_nb.job.schedulers.base import BatchScheduler, JobSpec

# The files in a job's folder that its script uses:
LOG = "job.log"
ENVIRONMENT = "environment.sh"
WITHDRAWN_MARKER = "withdrawn"  # the script exits at once if it finds this

_SET_BY_BASH = ("_", "BASHOPTS", "EUID", "HOSTNAME", "OLDPWD", "PPID", "PWD", "SHELLOPTS", "SHLVL", "UID")


def build_script(
    scheduler: BatchScheduler,
    spec: JobSpec,
    folder: Path,
    setup: Sequence[str],
    cwd: str,
    command: Sequence[str],
) -> str:
    """Return a script that runs the site's `setup` commands, and then `command` in `cwd`."""
    lines = [
        "#!/bin/bash",
        *scheduler.directives(spec),
        "",
        f"[ -e {shlex.quote(str(folder / WITHDRAWN_MARKER))} ] && exit 0",
        f"exec >>{shlex.quote(str(folder / LOG))} 2>&1",
    ]
    if not scheduler.passes_environment:
        environment = shlex.quote(str(folder / ENVIRONMENT))
        lines += [f"source {environment}", f"/bin/rm -f {environment}"]
    lines += [*setup, f"cd {shlex.quote(cwd)} || exit 1", f"exec {shlex.join(command)}"]
    return "\n".join(lines) + "\n"


def as_exports(environ: Mapping[str, str]) -> str:
    """Return a script that gives bash this environment, with exported functions such as `module`."""
    lines = []
    for name, value in environ.items():
        if function := re.fullmatch(r"BASH_FUNC_([\w.:-]+)%%", name):
            lines.append(f"eval {shlex.quote(f'{function[1]} {value}')} && export -f {function[1]}\n")
        elif name.isascii() and name.isidentifier() and name not in _SET_BY_BASH:
            lines.append(f"export {name}={shlex.quote(value)}\n")
    return "".join(lines)
