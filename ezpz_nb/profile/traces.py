"""Trace files in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from ezpz_nb.compat.profiler import Event
from ezpz_nb.protocol.profile import Report


def free_path(folder: Path, stem: str, suffix: str) -> Path:
    """A path that no earlier profile has taken."""
    folder.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := folder / f"{name}{suffix}").exists()).absolute()


@contextlib.contextmanager
def noting_failure(report: Report, folder: Path) -> Iterator[None]:
    """A trace that cannot be written does not cost the profile."""
    try:
        yield
    except OSError as error:
        report["notes"].append(f"Cannot write a trace to {folder}: {error.strerror}.")


def write_trace(folder: Path, rank: int, events: Iterable[Event]) -> Path:
    path = free_path(folder, f"rank{rank}", ".trace.json.gz")
    quoted = cache(json.dumps)
    tracks: dict[tuple[bool, bool, int], int] = {}
    lines = [f'{{"ph":"M","name":"process_name","pid":{rank + 1},"args":{{"name":"rank {rank}"}}}}']
    for event in events:
        if event.name == "[memory]":
            continue
        # Slices of one track must nest, and a collective outlasts the call that started it.
        track = tracks.setdefault((event.on_device, event.is_async, event.thread), len(tracks) + 1)
        flops = f',"args":{{"flops":{event.flops}}}' if event.flops else ""
        lines.append(
            f'{{"ph":"X","name":{quoted(event.name)},"pid":{rank + 1},"tid":{track},'
            f'"ts":{event.start:.2f},"dur":{event.length:.2f}{flops}}}'
        )
    for (on_device, is_async, thread), track in tracks.items():
        name = f"{'stream' if on_device else 'async' if is_async else 'thread'} {thread}"
        lines.append(
            f'{{"ph":"M","name":"thread_name","pid":{rank + 1},"tid":{track},"args":{{"name":"{name}"}}}}'
        )
    with gzip.open(path, "wt", compresslevel=1, encoding="ascii") as file:
        file.write('{"displayTimeUnit":"ms","traceEvents":[\n' + ",\n".join(lines) + "\n]}\n")
    return path
