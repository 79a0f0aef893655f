"""Cobalt: its variables say all that is known."""

from __future__ import annotations

from collections.abc import Mapping

from ezpz_nb.job.hosts.allocation import JobStatus
from ezpz_nb.job.schedulers.base import Scheduler


class Cobalt(Scheduler):
    name = "cobalt"
    submit_command = "qsub"
    job_id_variable = "COBALT_JOBID"
    nodefile_variable = "COBALT_NODEFILE"
    prefixes = ("COBALT_",)

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        end = environ.get("COBALT_ENDTIME", "")
        return JobStatus(end_time=float(end) if end.isdecimal() else None)
