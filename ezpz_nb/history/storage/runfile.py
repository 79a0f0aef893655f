"""A run's file: JSON Lines, a header and then one row for each call of `log` on each rank."""

from __future__ import annotations

import io
import json
import math
import mmap
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ezpz_nb.history.storage import job_runs
from ezpz_nb.history.storage.timeline import leading_metric
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.files import open_text
from ezpz_nb.views.text import file_stem, numbered_names

ParsedRow = tuple[int, int, float, dict[str, Any]]  # step, rank, time, metrics

FORMAT = "ezpz_nb.metrics"
VERSION = 1
FILE_NAME = "metrics.jsonl"
RUNS_FOLDER = Path("outputs", "runs")
_TAIL_BYTES = 1 << 20
_RENAME = '\n{"rename":'
_RESUMED = re.compile(rb'\{"resumed":"(\w+)"')
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}  # strict JSON has none of them


class ResumeMark(dict[str, Any]):
    """The empty metrics of the row that marks where a rank went on from a snapshot, in `cluster`."""

    def __init__(self, cluster: str) -> None:
        self.cluster = cluster


class Segments:
    """Numbers the segments of a run, which are its parts between one restore and the next.

    All ranks get the same number for a segment, in whatever order their rows come.
    """

    def __init__(self) -> None:
        self.by_rank: dict[int, int] = {}
        self._latest = 0
        self._latest_cluster = ""

    def of(self, rank: int) -> int:
        return self.by_rank.get(rank, 0)

    def enter(self, rank: int, cluster: str) -> None:
        """Note that `rank` has been restored. The first rank to report a restore begins the new segment."""
        restored_again = self.of(rank) == self._latest
        if cluster != self._latest_cluster or restored_again:
            self._latest += 1
            self._latest_cluster = cluster
        self.by_rank[rank] = self._latest


def format_resumed(step: int, rank: int, when: float, cluster: str) -> bytes:
    """A row without metrics, whose first field names the cluster."""
    fields = format_row(step, rank, when, (), ()).removeprefix("{")
    return f'{{"resumed":"{cluster}",{fields}'.encode("ascii")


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
    header = {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "started": time.time(),
        "world_size": world_size,
        "config": config,
    }
    if job := job_runs.current():
        header.update(job=job["id"], parameters=job["parameters"])
    return header


def new_run_folder(parent: Path, name: str | None) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stem = time.strftime("%Y%m%d-%H%M%S")
    if name:
        stem += f"-{file_stem(name)}"
    for candidate in numbered_names(stem):
        folder = parent / candidate
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def create(path: Path, header: dict[str, Any], overwrite: bool = False) -> Path:
    """Start a run at `path`, or beside it under a numbered name if another run is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for stem in numbered_names(path.stem):
        candidate = path.with_name(stem + path.suffix)
        try:
            candidate.open("w" if overwrite else "x").close()
            break
        except FileExistsError:
            continue
    try:
        append(candidate, json.dumps(header, separators=(",", ":")).encode() + b"\n")
    except OSError:
        if not overwrite:  # an empty file would make the next attempt take a numbered name
            candidate.unlink()
        raise
    job_runs.note(candidate)
    return candidate


def append(path: Path, text: bytes) -> None:
    """Add all of `text` or none of it. The file is closed each time, so that NFS shows it to other hosts."""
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
    # The leading newline separates this record from a row that a killed run left unfinished.
    append(path, (_RENAME + json.dumps(name) + "}\n").encode(_codec(path)))


def close_unfinished_row(path: Path) -> None:
    """Make it safe to append to a run that was killed in mid-row."""
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        ends_mid_row = file.read() != b"\n"
    if ends_mid_row:  # `parse_rows` accepts an unfinished row if a rename record follows it
        rename(path, read_header(path)["name"])


def read_body(path: Path) -> bytes:
    """All the lines after the header."""
    return path.read_bytes().partition(b"\n")[2]


def _codec(path: Path) -> str:
    """The file's encoding. It is detected after any BOM, so that encoding with it adds no second BOM."""
    with open(path, "rb") as file:
        return json.detect_encoding(file.read(8)[4:])


def locate(path: str | os.PathLike[str]) -> Path:
    """The file of the run at `path`, which may also be the run's folder."""
    found = Path(path).expanduser()
    if found.is_dir():
        found /= FILE_NAME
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
    except (ValueError, RecursionError):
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
        header = _parse_header(path, enumerate(file, 1))
        new_name = _latest_rename(file.fileno(), _codec(path))
    if new_name is not None:
        header["name"] = new_name
    header["name"] = str(header.get("name") or path.parent.name)
    return header


def _latest_rename(descriptor: int, codec: str) -> str | None:
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(_RENAME.encode(codec))
        if start < 0:
            return None
        end = content.find("\n".encode(codec), start + 1)
        if end < 0:
            end = len(content)
        line = content[start:end].decode(codec, "replace")
    match = re.fullmatch(r'\n\{"rename":("(?:[^"\\]|\\.)*")\}\s*', line)
    return json.loads(match[1]) if match else None


def read_last(path: Path) -> tuple[int | None, dict[str, Any]]:
    """The run's last step and each metric's last value, each from the lowest rank in the file's last 1 MB.

    The step is that of the metric that leads the chart, since validation may count steps of its own.
    """
    with _open(path) as file:
        size = os.fstat(file.fileno()).st_size
        start = max(0, size - _TAIL_BYTES) // 4 * 4  # at a character's start in UTF-16 and UTF-32 too
        tail = os.pread(file.fileno(), size - start, start).decode(_codec(path), "replace")
    lines = io.StringIO(tail.lstrip("\ufeff \t\r\n"))
    lines.readline()  # the header, or part of a row
    latest: dict[str, dict[int, tuple[int, Any]]] = {}  # the step and the value, by metric and rank
    counts: Counter[str] = Counter()
    for step, rank, _, metrics in parse_rows(enumerate(lines, 2), path):
        for key, value in metrics.items():
            latest.setdefault(key, {})[rank] = step, value
            counts[key] += rank == min(latest[key])
    last = {key: by_rank[min(by_rank)] for key, by_rank in latest.items()}
    last_step = last[leading_metric(counts)][0] if last else None
    return last_step, {key: value for key, (_, value) in last.items()}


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
    """A line that is not JSON is an error, unless a killed run left it unfinished.

    Such a line is the last and has no newline, or a rename record follows it.
    """
    bad_line = None
    bad_line_ends_file = False
    for number, line in lines:
        if not line.strip(" \t\r\n\0"):  # a crash can leave a block of zeros
            continue
        if line.startswith('{"rename"'):
            bad_line = None
            continue
        if bad_line is not None:
            bad_line_ends_file = False
            break
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            bad_line = number
            bad_line_ends_file = not line.endswith("\n")
            continue
        try:
            step = row["step"]
            rank = row["rank"]
            metrics = row["metrics"]
            if step != int(step) or rank != int(rank) or abs(step) > 2**53 or not 0 <= rank < 2**31:
                raise ValueError
            for key, value in metrics.items():
                if type(value) is not float and type(value) is not int:
                    metrics[key] = float(value)
            if not metrics and "resumed" in row:
                metrics = ResumeMark(str(row["resumed"]))
            parsed = int(step), int(rank), float(row["time"]), metrics
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise UsageError(
                f"Line {number} of {source} is not a row with a whole step, a rank, a time and "
                "numeric metrics. Mend or delete that line."
            ) from None
        yield parsed
    if bad_line is not None and not bad_line_ends_file:
        raise UsageError(f"Line {bad_line} of {source} is not JSON. Mend or delete that line.")
