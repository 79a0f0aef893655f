"""A run's file: JSON Lines, a header and then one row for each call of `log` on each rank."""

from __future__ import annotations

import io
import itertools
import json
import math
import mmap
import os
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ezpz_nb.history.storage import job_runs
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import open_text
from ezpz_nb.views.text import file_stem

ParsedRow = tuple[int, int, float, dict[str, Any]]  # step, rank, time, metrics

FORMAT = "ezpz_nb.metrics"
VERSION = 1
FILE_NAME = "metrics.jsonl"
RUNS_FOLDER = Path("outputs", "runs")
_TAIL_BYTES = 1 << 20
_RENAME = '\n{"rename":'
_RESUMED = re.compile(rb'\{"resumed":"(\w+)"')
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}  # strict JSON has none of them


class Resumed(dict[str, Any]):
    """The metrics, which are none, of the row with which a rank goes on from a snapshot."""

    def __init__(self, cluster: str) -> None:
        self.cluster = cluster


class Legs:
    """Numbers the stretches of a run between restores, alike for all ranks, in whatever order they come."""

    def __init__(self) -> None:
        self.by_rank: dict[int, int] = {}
        self._latest, self._cluster = 0, ""

    def enter(self, rank: int, cluster: str) -> None:
        if cluster != self._cluster or self.by_rank.get(rank, 0) == self._latest:
            self._latest, self._cluster = self._latest + 1, cluster
        self.by_rank[rank] = self._latest


def format_resumed(step: int, rank: int, when: float, cluster: str) -> bytes:
    return f'{{"resumed":"{cluster}",{format_row(step, rank, when, (), ())[1:]}'.encode("ascii")


def resumed_in(text: bytes) -> str | None:
    """The cluster, if these lines begin with the row of `format_resumed`."""
    match = _RESUMED.match(text)
    return match[1].decode("ascii") if match else None


@lru_cache(maxsize=256)
def _template(keys: tuple[str, ...]) -> str:
    fields = ",".join(json.dumps(key).replace("%", "%%") + ":%s" for key in keys)
    return '{"step":%d,"rank":%d,"time":%.3f,"metrics":{' + fields + "}}\n"


def format_row(step: int, rank: int, when: float, keys: tuple[str, ...], values: tuple[Any, ...]) -> str:
    if not math.isfinite(sum(values)):
        values = tuple(_NOT_FINITE.get(str(value), value) for value in values)
    return _template(keys) % (step, rank, when, *values)


def make_header(name: str, world_size: int, config: Any) -> dict[str, Any]:
    job = job_runs.current()
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "started": time.time(),
        "world_size": world_size,
        "config": config,
        **({"job": job["id"], "parameters": job["parameters"]} if job else {}),
    }


def new_run_folder(parent: Path, name: str | None) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stem = time.strftime("%Y%m%d-%H%M%S") + (f"-{file_stem(name)}" if name else "")
    for number in itertools.count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def create(path: Path, header: dict[str, Any], overwrite: bool = False) -> Path:
    """Start a run at `path`, or beside it under a numbered name if another run is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        candidate = path if number == 1 else path.with_name(f"{path.stem}-{number}{path.suffix}")
        try:
            candidate.open("w" if overwrite else "x").close()
            break
        except FileExistsError:
            continue
    try:
        append(candidate, json.dumps(header, separators=(",", ":")).encode() + b"\n")
    except OSError:
        if not overwrite:  # without its header it is no run, and the next try would have to go round it
            candidate.unlink()
        raise
    job_runs.note(candidate)
    return candidate


def append(path: Path, text: bytes) -> None:
    """Add whole lines, or none. Closing each time is what shows them to other hosts on NFS."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            rest = memoryview(text)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


def rename(path: Path, name: str) -> None:
    # The leading newline keeps this record clear of a row that a killed run left unfinished.
    append(path, (_RENAME + json.dumps(name) + "}\n").encode(_codec(path)))


def close_torn_row(path: Path) -> None:
    """Make it safe to append to a run that was killed in mid-row."""
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        is_torn = file.read() != b"\n"
    if is_torn:
        rename(path, read_header(path)["name"])


def _codec(path: Path) -> str:
    """The encoding of the middle of the file. Asked past any BOM, it names the byte order and adds no BOM."""
    with open(path, "rb") as file:
        return json.detect_encoding(file.read(8)[4:])


def locate(path: str | os.PathLike[str]) -> Path:
    """The file of the run at `path`, which may also be the run's folder."""
    found = Path(path).expanduser()
    found = found / FILE_NAME if found.is_dir() else found
    if not found.is_file():
        raise UsageError(f"There is no run at {found}: give the path of a {FILE_NAME} or of its folder.")
    return found.absolute()


def _open(path: Path) -> io.TextIOWrapper:
    try:
        return open_text(path)
    except OSError as error:
        raise UsageError(f"Cannot read the run {path}: {error.strerror}.") from None


def _parse_header(path: Path, lines: Iterator[tuple[int, str]]) -> dict[str, Any]:
    try:
        header = json.loads(next((line for _, line in lines if line.strip()), ""))
    except ValueError:
        header = None
    if (
        not isinstance(header, dict)
        or header.get("format") != FORMAT
        or type(header.get("version")) not in (int, float)
    ):
        raise UsageError(
            f"{path} is not a run of ezpz_nb: its first line is not the header that History writes."
        )
    if header["version"] > VERSION:
        raise UsageError(
            f"{path} has format version {header['version']}, and this ezpz_nb reads up to {VERSION}. "
            "Upgrade ezpz_nb to open it."
        )
    return header


def read_header(path: Path) -> dict[str, Any]:
    """The header, under the run's latest name."""
    with _open(path) as file:
        header, codec = _parse_header(path, enumerate(file, 1)), _codec(path)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if (start := content.rfind(_RENAME.encode(codec))) >= 0:
                end = content.find("\n".encode(codec), start + 1)
                line = content[start : end if end >= 0 else None].decode(codec, "replace")
                if match := re.fullmatch(r'\n\{"rename":("(?:[^"\\]|\\.)*")\}\s*', line):
                    header["name"] = json.loads(match[1])
    header["name"] = str(header.get("name") or path.parent.name)
    return header


def read_last(path: Path) -> tuple[int | None, dict[str, Any]]:
    """The last step, and each metric's last value, of the lowest rank that has them in the file's end."""
    with _open(path) as file:
        size = os.fstat(file.fileno()).st_size
        start = max(0, size - _TAIL_BYTES) // 4 * 4
        tail = os.pread(file.fileno(), size - start, start).decode(_codec(path), "replace")
    lines = io.StringIO(tail.lstrip("\ufeff \t\r\n"))
    lines.readline()  # the header, or part of a row
    steps: dict[int, int] = {}
    values: dict[str, dict[int, Any]] = {}
    for step, rank, _, metrics in parse_rows(enumerate(lines, 2), path):
        steps[rank] = step
        for key, value in metrics.items():
            values.setdefault(key, {})[rank] = value
    return steps[min(steps)] if steps else None, {key: each[min(each)] for key, each in values.items()}


def read_rows(path: Path) -> Iterator[ParsedRow]:
    """A last row that was cut short is left out."""
    with _open(path) as file:
        lines = enumerate(file, 1)
        _parse_header(path, lines)
        try:
            yield from parse_rows(lines, path)
        except UnicodeError:
            raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_rows(lines: Iterator[tuple[int, str]], source: object) -> Iterator[ParsedRow]:
    torn, is_cut = None, False
    for number, line in lines:
        if not line.strip(" \t\r\n\0"):  # a crash can leave a block of zeros
            continue
        if line.startswith('{"rename"'):
            torn = None
            continue
        if torn is not None:
            is_cut = False
            break
        try:
            row = json.loads(line)
        except ValueError:
            torn, is_cut = number, not line.endswith("\n")
            continue
        try:
            step, rank, metrics = row["step"], row["rank"], row["metrics"]
            if step != int(step) or rank != int(rank) or abs(step) > 2**53 or not 0 <= rank < 2**31:
                raise ValueError
            for key, value in metrics.items():
                if type(value) is not float and type(value) is not int:
                    metrics[key] = float(value)
            if not metrics and "resumed" in row:
                metrics = Resumed(str(row["resumed"]))
            parsed = int(step), int(rank), float(row["time"]), metrics
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise UsageError(
                f"Line {number} of {source} is not a row with a whole step, a rank, a time and "
                "numeric metrics. Mend or delete that line."
            ) from None
        yield parsed
    if torn is not None and not is_cut:
        raise UsageError(f"Line {torn} of {source} is not JSON. Mend or delete that line.")
