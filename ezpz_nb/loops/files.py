"""Opens again the files that a cut-off program was writing, since a snapshot cannot hold them."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ezpz_nb.loops.points import Point
from ezpz_nb.loops.sources import Function

_WRITERS = (io.TextIOWrapper, io.BufferedWriter)


@dataclass
class OpenFile:
    """Snapshots store these fields by name."""

    function: Function  # of which it is a local, or None for a variable of the cells or of a script
    name: str
    path: str
    options: dict[str, Any]


def list_open(point: Point, variables: Mapping[str, Any]) -> Iterator[OpenFile]:
    """This also writes out what they have buffered, since the process may not live to do so."""
    scopes = [(None, variables), *((frame.place.function, frame.values()) for frame in point.frames)]
    for function, values in scopes:
        for name, file in values.items():
            if type(file) not in _WRITERS or file.closed or not file.writable() or file.readable():
                continue
            if type(path := getattr(file, "name", None)) is str and os.path.isfile(path):
                file.flush()
                is_text = type(file) is io.TextIOWrapper
                options = {"mode": "a", "encoding": file.encoding} if is_text else {"mode": "ab"}
                yield OpenFile(function, name, os.path.abspath(path), options)


def reopen(point: Point, variables: dict[str, Any]) -> None:
    """Open the files to append to them. What was written after the snapshot stays."""
    for each in point.open_files:
        frames = [frame for frame in point.frames if each.function and frame.place.function == each.function]
        scope = frames[0].variables if frames else variables
        if each.name not in scope:
            scope[each.name] = open(each.path, **each.options)  # noqa: SIM115
