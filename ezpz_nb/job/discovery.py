"""Finding the allocation: what the user names, else the job, else this machine."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ezpz_nb.job import jobenv
from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.hosts.hostfile import parse_hosts, read_hostfile
from ezpz_nb.job.schedulers import find_job
from ezpz_nb.protocol.errors import UsageError

if TYPE_CHECKING:
    from ezpz_nb.job.launch.options import LaunchOptions


def find_allocation(
    options: LaunchOptions | None = None, environ: Mapping[str, str] | None = None
) -> Allocation:
    environ = os.environ if environ is None else environ
    if options and options.hostfile is not None:
        chosen, source = read_hostfile(options.hostfile), f"the hostfile {options.hostfile}"
    elif options and options.hosts is not None:
        chosen, source = parse_hosts(options.hosts), "--hosts"
    else:
        return _current_job(environ) or Allocation((socket.gethostname(),))
    try:
        job = _current_job(environ)
    except UsageError:  # hosts that the user names win, even over a job that cannot be read
        job = None
    narrowed = job.narrowed_to(chosen, source) if job else None
    return narrowed or Allocation(chosen.names, source=source, slots=chosen.slots)


def _current_job(environ: Mapping[str, str]) -> Allocation | None:
    return jobenv.exported_job(environ) or find_job(environ) or jobenv.loaded_job(environ)
