"""Trace files in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import gzip
import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from ezpz_nb.compat.profiler import ProfilerEvent
from ezpz_nb.profile.operators import MEMORY_EVENT
from ezpz_nb.protocol.profile import Report
from ezpz_nb.views.text import numbered_names


def free_path(folder: Path, stem: str, suffix: str) -> Path:
    """A path that no earlier profile has taken."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{name}{suffix}" for name in numbered_names(stem))
    return next(path for path in paths if not path.exists()).absolute()


@contextlib.contextmanager
def noting_failure(report: Report, folder: Path) -> Iterator[None]:
    """Turn a failure to write a trace into a note in the report, so that the profile survives."""
    try:
        yield
    except OSError as error:
        report["notes"].append(f"Cannot write a trace to {folder}: {error.strerror}.")


def write_trace(folder: Path, rank: int, events: Iterable[ProfilerEvent]) -> Path:
    path = free_path(folder, f"rank{rank}", ".trace.json.gz")
    quoted = cache(json.dumps)
    tracks: dict[tuple[bool, bool, int], int] = {}
    lines = [f'{{"ph":"M","name":"process_name","pid":{rank + 1},"args":{{"name":"rank {rank}"}}}}']
    for event in events:
        if event.name == MEMORY_EVENT:
            continue
        # Slices of one track must nest, and a collective outlasts the call that started it.
        track = tracks.setdefault((event.on_device, event.is_async, event.thread), len(tracks) + 1)
        flops = f',"args":{{"flops":{event.flops}}}' if event.flops else ""
        lines.append(
            f'{{"ph":"X","name":{quoted(event.name)},"pid":{rank + 1},"tid":{track},'
            f'"ts":{event.start:.2f},"dur":{event.length:.2f}{flops}}}'
        )
    for (on_device, is_async, thread), track in tracks.items():
        if on_device:
            name = f"stream {thread}"
        elif is_async:
            name = f"async {thread}"
        else:
            name = f"thread {thread}"
        lines.append(
            f'{{"ph":"M","name":"thread_name","pid":{rank + 1},"tid":{track},"args":{{"name":"{name}"}}}}'
        )
    with gzip.open(path, "wt", compresslevel=1, encoding="ascii") as file:
        file.write('{"displayTimeUnit":"ms","traceEvents":[\n' + ",\n".join(lines) + "\n]}\n")
    return path
