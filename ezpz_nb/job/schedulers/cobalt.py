"""Cobalt. Everything is read from its environment variables, and jobs cannot be submitted to it."""

from __future__ import annotations

from collections.abc import Mapping

from ezpz_nb.job.hosts.allocation import JobStatus
from ezpz_nb.job.schedulers.base import BatchScheduler


class Cobalt(BatchScheduler):
    name = "cobalt"
    interactive_command = "qsub"
    job_id_variable = "COBALT_JOBID"
    nodefile_variable = "COBALT_NODEFILE"
    variable_prefixes = ("COBALT_",)

    def status(self, job_id: str | None, environ: Mapping[str, str]) -> JobStatus:
        end = environ.get("COBALT_ENDTIME", "")
        return JobStatus(end_time=float(end) if end.isdecimal() else None)
