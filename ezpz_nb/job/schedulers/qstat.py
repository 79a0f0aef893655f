"""Reads the records of jobs from PBS's `qstat`."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from email.utils import parsedate
from typing import Any

from ezpz_nb.job.hosts.allocation import CANCELLED, NODE_FAILED, OUT_OF_MEMORY, PREEMPTED, TIME_LIMIT
from ezpz_nb.job.hosts.hostfile import parse_hosts
from ezpz_nb.system.programs import ask, parse_duration

_LONGEST_LAG_SECONDS = 120  # of resources_used.walltime, which a job's first node reports now and then
_CAUSES_BY_EXIT_STATUS = {
    "-14": NODE_FAILED,
    "-20": NODE_FAILED,
    "-26": OUT_OF_MEMORY,
    "-27": OUT_OF_MEMORY,
    "-29": TIME_LIMIT,
}


@dataclass(frozen=True)
class QstatJob:
    """One record of `qstat -f`."""

    id: str
    state: str
    owner: str
    hosts: tuple[str, ...]
    seconds_left: float | None
    select: str = ""  # the chunks that the job asked for
    comment: str | None = None
    estimated_start: str | None = None
    cause: str | None = None  # why it ended, or is being ended


def qstat(ids: Sequence[str], environ: Mapping[str, str], finished: bool = False) -> list[QstatJob] | None:
    """Return these jobs, or all jobs if `ids` is empty. Return None if qstat gives no usable answer.

    With `finished`, the server's history is searched too. A server need not keep one.
    """
    # Some versions have no JSON, and others break it on a quote or backslash in the job's environment.
    for flags, parse in ((["-F", "json"], _parse_json), ([], _parse_text)):
        answer = ask(["qstat", "-xf" if finished else "-f", *flags, *ids], environ)
        if answer is None:
            return None
        records = parse(answer.out)
        if records:
            return [_job(job_id, record) for job_id, record in records.items()]
        is_gone = re.search("Unknown Job Id|Job has finished", answer.err, re.IGNORECASE)
        if is_gone or (answer.ok and records is not None):
            return []
    return None


def _parse_json(text: str) -> dict[str, dict[str, Any]] | None:
    try:
        jobs = json.loads(text, strict=False).get("Jobs", {})
        return {job_id: _flatten(record) for job_id, record in jobs.items()}
    except (ValueError, AttributeError):
        return None


def _flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(record)
    for group in ("Resource_List", "resources_used", "estimated"):
        flat.update({f"{group}.{name}": value for name, value in record.get(group, {}).items()})
    return flat


def _parse_text(text: str) -> dict[str, dict[str, Any]] | None:
    unwrapped = re.sub(r"\r?\n\t", "", text)  # qstat continues a long value on a line that starts with a tab
    _, *blocks = re.split(r"^Job Id:\s*", unwrapped, flags=re.MULTILINE)
    records = {
        block.split()[0]: dict(re.findall(r"^ +(\S+) = (.*?)\r?$", block, re.MULTILINE))
        for block in blocks
        if block.strip()
    }
    return records if records or not text.strip() else None


def _job(job_id: str, record: Mapping[str, Any]) -> QstatJob:
    chunks = [re.split("[/:]", chunk)[0] for chunk in str(record.get("exec_host", "")).split("+") if chunk]
    limit = parse_duration(record.get("Resource_List.walltime"))
    return QstatJob(
        id=job_id,
        state=str(record.get("job_state", "")),
        owner=str(record.get("Job_Owner", "")).partition("@")[0],
        hosts=parse_hosts(",".join(dict.fromkeys(chunks))).names if chunks else (),
        seconds_left=None if limit is None else max(0, limit - _seconds_used(record)),
        select=str(record.get("Resource_List.select", "")),
        comment=record.get("comment"),
        estimated_start=record.get("estimated.start_time"),
        cause=_cause(record),
    )


def _seconds_used(record: Mapping[str, Any]) -> float:
    """Count from the job's start, within the bounds that the reported time sets.

    The reported time lags. The start is exact, but says nothing of the time that a job spent suspended.
    """
    reported = parse_duration(record.get("resources_used.walltime")) or 0
    start = parsedate(str(record.get("stime", "")))  # in local time, as `Fri Nov 11 07:52:12 2022`
    if start is None:
        return reported
    return min(max(time.time() - time.mktime(start), reported), reported + _LONGEST_LAG_SECONDS)


def _cause(record: Mapping[str, Any]) -> str | None:
    """PBS pre-empts a job by deleting it. Only the name in the comment tells that from a user's qdel."""
    if deleted := re.search(r" and terminated by ([^@\s]+)", str(record.get("comment", ""))):
        return PREEMPTED if deleted[1] == "Scheduler" else CANCELLED
    return _CAUSES_BY_EXIT_STATUS.get(str(record.get("Exit_status")))
