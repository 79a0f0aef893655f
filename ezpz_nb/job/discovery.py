"""Finds the hosts to use: those that the user names, else the current job's, else this machine."""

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
        named_hosts = read_hostfile(options.hostfile)
        source = f"the hostfile {options.hostfile}"
    elif options and options.hosts is not None:
        named_hosts = parse_hosts(options.hosts)
        source = "--hosts"
    else:
        return _current_job(environ) or Allocation((socket.gethostname(),))
    try:
        job = _current_job(environ)
    except UsageError:  # the user named the hosts, so an unreadable job is no reason to fail
        job = None
    narrowed = job.narrowed_to(named_hosts, source) if job else None
    return narrowed or Allocation(named_hosts.names, source=source, slots=named_hosts.slots)


def _current_job(environ: Mapping[str, str]) -> Allocation | None:
    return jobenv.exported_job(environ) or find_job(environ) or jobenv.loaded_job(environ)
