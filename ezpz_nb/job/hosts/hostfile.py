"""Reads hostfiles and `--hosts` lists, in the format of any launcher."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ezpz_nb.job.hosts.hostlist import MAX_HOSTS, HostIndex, expand_entry, quote, split_entries
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import read_text

_SETTING = re.compile(r"[\s,]+(slots|cpu|count|max[-_]slots)\s*=\s*([^\s,]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Hosts:
    """Distinct hosts in order. `slots` is empty unless the source counts or repeats a host."""

    names: tuple[str, ...]
    slots: tuple[int, ...] = ()


class _HostCounter:
    """Adds up the slots of each host. A host that is spelled in several ways gets its first spelling."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.slots: list[int] = []
        self.index = HostIndex()
        self.has_counts = False
        self.hosts_from_ranges = 0

    def add_line(self, line: str) -> None:
        for entry, count in _entries(line):
            names = expand_entry(entry, limit=MAX_HOSTS - self.hosts_from_ranges)
            if "[" in entry:
                self.hosts_from_ranges += len(names)
            for name in names:
                self.add(name.lower().rstrip("."), count)

    def add(self, name: str, count: int | None) -> None:
        position = self.index.find(name)
        if position is not None or count is not None:
            self.has_counts = True
        if position is None:
            position = len(self.names)
            if position == MAX_HOSTS:
                raise UsageError(f"The list passes {MAX_HOSTS:,} hosts: check that it is the right one.")
            self.index.add(name)
            self.names.append(name)
            self.slots.append(0)
        self.slots[position] += count or 1

    def hosts(self) -> Hosts:
        return Hosts(tuple(self.names), tuple(self.slots) if self.has_counts else ())


def parse_hosts(text: str) -> Hosts:
    """Read a list such as `a,b`, `node[01-04]` or `a:4,b:2`."""
    counter = _HostCounter()
    counter.add_line(text)
    if not counter.slots:
        raise UsageError("The list of hosts is empty: name at least one, as in --hosts a,b.")
    return counter.hosts()


def read_hostfile(path: str | os.PathLike[str]) -> Hosts:
    path = os.fspath(path)
    counter = _HostCounter()
    for number, line in enumerate(read_text(path, "hostfile").split("\n"), start=1):
        line = line.partition("#")[0].replace("\ufeff", "").strip()
        try:
            _refuse_prose(line)
            counter.add_line(line)
        except UsageError as error:
            raise UsageError(f"Line {number} of the hostfile {path}: {error}") from None
    if not counter.slots:
        raise UsageError(f"The hostfile {path} names no host: write one on each line.")
    return counter.hosts()


def _refuse_prose(line: str) -> None:
    """Refuse words that only spaces separate. They are more often a title or an unknown format than hosts."""
    without_ranges = re.sub(r"\[[^\]]*\]", "", _plain_counts(line))
    if re.search(r"[^\s,]\s+[^\s,]", without_ranges):
        raise UsageError(
            f"Cannot read {quote(line)}: write one host a line, as host, host:4 or host slots=4."
        )


def _plain_counts(line: str) -> str:
    """Rewrite `host slots=4 max_slots=8` and `host 4` as `host:4`."""
    line = _SETTING.sub(lambda match: "" if match[1].lower().startswith("max") else f":{match[2]}", line)
    return re.sub(r"\s*:\s*|\s+(?=[0-9]+$)", ":", line)


def _entries(line: str) -> Iterator[tuple[str, int | None]]:
    for entry in split_entries(_plain_counts(line)):
        name, colon, count = entry.partition(":")
        has_bad_count = colon and not (re.fullmatch(r"[0-9]{1,7}", count) and int(count) > 0)
        if name.isdigit() or has_bad_count:
            raise UsageError(f"Cannot read {quote(entry)}: write host, host:4 or host slots=4, from 1 up.")
        yield name, int(count) if colon else None
