"""A cluster's status as a table."""

from __future__ import annotations

import time
from collections import Counter
from html import escape

from ezpz_nb.protocol.status import ClusterStatus, RankStatus
from ezpz_nb.views.styles import framed, table, table_row
from ezpz_nb.views.text import join_nonempty, text_table

_HEADINGS = ("rank", "host", "device", "pid", "state", "memory")
_MAX_ROWS = 64
_NOTABLY_IDLE_SECONDS = 600
_ORDINARY = ("idle", "busy")


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def format_time_left(left: float) -> str:
    minutes, seconds = divmod(max(0, int(left)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def format_age(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0, seconds):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


def describe_snapshot(status: ClusterStatus, by_age: bool = True) -> str:
    """A text that is not going to be updated gives the time of day, and not the age."""
    sentences = []
    if snapshot := status.snapshot:
        step = "" if snapshot.step is None else f"step {snapshot.step:,}, "
        age = f"{format_age(time.time() - snapshot.time)} ago"
        when = age if by_age else time.strftime("at %H:%M:%S", time.localtime(snapshot.time))
        sentences.append(f"Latest snapshot: {step}{when}.")
        if snapshot.problem:
            sentences.append(f"%ezpz_resume cannot go on from it. {snapshot.problem}")
    if status.autosave_problem:
        sentences.append(f"The latest autosave was not taken. {status.autosave_problem}")
    return " ".join(sentences)


def describe_idle_job(status: ClusterStatus) -> str:
    is_in_job = status.job or status.time_left is not None
    if not is_in_job or status.idle_seconds < _NOTABLY_IDLE_SECONDS:
        return ""
    return f"The job has been idle for {format_age(status.idle_seconds)}, and its nodes are still held."


def _cells(rank: RankStatus) -> tuple[str, ...]:
    on_device = f" + {_gigabytes(rank.device_memory)} on device" if rank.device_memory else ""
    memory = "" if rank.state == "dead" else _gigabytes(rank.memory) + on_device
    return str(rank.rank), rank.host, rank.device, str(rank.pid), rank.state, memory


def _rows(status: ClusterStatus) -> list[tuple[str, ...]]:
    # In a large world, the ranks in trouble are the ones to show.
    shown = sorted(status.ranks, key=lambda rank: rank.state in _ORDINARY)[:_MAX_ROWS]
    return [_cells(rank) for rank in sorted(shown, key=lambda rank: rank.rank)]


def _summary(status: ClusterStatus) -> str:
    if not status.ranks:
        return status.job or "No cluster is running. Start one with %ezpz_cluster start."
    states = Counter(rank.state for rank in status.ranks)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    parts = [f"Ranks: {counts}."]
    if len(status.ranks) > _MAX_ROWS:
        parts.append(f"The table shows {_MAX_ROWS}.")
    if status.background:
        parts.append("A background cell is running.")
    parts += filter(None, [status.going_back or describe_snapshot(status), describe_idle_job(status)])
    if status.job:
        parts.append(status.job)
    if status.time_left is not None:
        parts.append(f"The job has {format_time_left(status.time_left)} left.")
    return " ".join(parts)


def status_text(status: ClusterStatus) -> str:
    rows = [_HEADINGS, *_rows(status)] if status.ranks else []
    return join_nonempty("\n", [text_table(rows, left=len(_HEADINGS)), _summary(status)])


def status_html(status: ClusterStatus) -> str:
    rows = [table_row(map(escape, cells)) for cells in _rows(status)]
    summary = f"<div>{escape(_summary(status))}</div>"
    return framed("ezpz-status", table(_HEADINGS, rows) + summary if rows else summary)
