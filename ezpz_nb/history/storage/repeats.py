"""Finds the rows of a run that will be logged again, because their cell goes on from before them."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ezpz_nb.history.storage import runfile

_ROW = re.compile(rb'\{"step":\d+,"rank":(\d+),"time":([\d.]+),')


class Repeated(NamedTuple):
    """Which of one rank's rows these are."""

    until: float  # by that rank's clock
    rows: int  # the last so many rows up to then
    includes_later: bool


def split(lines: list[bytes], by_rank: Mapping[int, Repeated]) -> tuple[list[bytes], list[bytes]]:
    """Return the lines that stay, and the rows that go."""
    left = {rank: each.rows for rank, each in by_rank.items()}
    kept: list[bytes] = []
    removed: list[bytes] = []
    for line in reversed(lines):
        row = _ROW.match(line)
        goes = False
        if row and (rank := int(row[1])) in by_rank:
            if float(row[2]) > float(f"{by_rank[rank].until:.3f}"):
                goes = by_rank[rank].includes_later
            elif left[rank] > 0:
                left[rank] -= 1
                goes = True
        (removed if goes else kept).append(line)
    return kept[::-1], removed[::-1]


def remove_from_file(path: Path, by_rank: Mapping[int, Repeated]) -> bool:
    """Move the rows to a run of their own beside the file. Return whether there were any."""
    header, *lines = path.read_bytes().splitlines(keepends=True)
    kept, removed = split(lines, by_rank)
    if not removed:
        return False
    aside = path.with_name(f"{path.stem}-replaced-{time.strftime('%Y%m%d-%H%M%S')}{path.suffix}")
    with open(aside, "ab") as file:
        file.writelines(removed if file.tell() else [header, *removed])
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(b"".join([header, *kept]))
    os.replace(draft, path)
    runfile.close_unfinished_row(path)
    return True
