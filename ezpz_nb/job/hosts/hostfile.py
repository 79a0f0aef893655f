"""Hostfiles and `--hosts` lists, in every launcher's dialect."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ezpz_nb.job.hosts.hostlist import MAX_HOSTS, expand_entry, quote, same_host, short_name, split_entries
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import read_text

_SETTING = re.compile(r"[\s,]+(slots|cpu|count|max[-_]slots)\s*=\s*([^\s,]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Hosts:
    """Distinct hosts in order. `slots` is empty unless the source counts or repeats a host."""

    names: tuple[str, ...]
    slots: tuple[int, ...] = ()


class _Tally:
    """Hosts in the order first seen, each under the spelling first seen."""

    def __init__(self) -> None:
        self.slots: dict[str, int] = {}
        self.spellings: dict[str, list[str]] = {}
        self.counted = False
        self.expanded = 0

    def add_line(self, line: str) -> None:
        for entry, count in _entries(line):
            names = expand_entry(entry, room=MAX_HOSTS - self.expanded)
            self.expanded += len(names) if "[" in entry else 0
            for name in names:
                self.add(name.lower().rstrip("."), count)

    def add(self, name: str, count: int | None) -> None:
        spellings = self.spellings.setdefault(short_name(name), [])
        known = next((other for other in spellings if same_host(name, other)), None)
        if known is None:
            if len(self.slots) == MAX_HOSTS:
                raise UsageError(f"The list passes {MAX_HOSTS:,} hosts: check that it is the right one.")
            spellings.append(name)
        self.counted |= known is not None or count is not None
        self.slots[known or name] = self.slots.get(known or name, 0) + (count or 1)

    def hosts(self) -> Hosts:
        return Hosts(tuple(self.slots), tuple(self.slots.values()) if self.counted else ())


def parse_hosts(text: str) -> Hosts:
    """Read a list such as `a,b`, `node[01-04]` or `a:4,b:2`."""
    tally = _Tally()
    tally.add_line(text)
    if not tally.slots:
        raise UsageError("The list of hosts is empty: name at least one, as in --hosts a,b.")
    return tally.hosts()


def read_hostfile(path: str | os.PathLike[str]) -> Hosts:
    path, tally = os.fspath(path), _Tally()
    for number, line in enumerate(read_text(path, "hostfile").split("\n"), start=1):
        line = line.partition("#")[0].replace("\ufeff", "").strip()
        try:
            _refuse_prose(line)
            tally.add_line(line)
        except UsageError as error:
            raise UsageError(f"Line {number} of the hostfile {path}: {error}") from None
    if not tally.slots:
        raise UsageError(f"The hostfile {path} names no host: write one on each line.")
    return tally.hosts()


def _refuse_prose(line: str) -> None:
    """Words that only spaces separate are more often a title or an unknown dialect than hosts."""
    if re.search(r"[^\s,]\s+[^\s,]", re.sub(r"\[[^\]]*\]", "", _plain_counts(line))):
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
        if name.isdigit() or colon and not (re.fullmatch(r"[0-9]{1,7}", count) and int(count) > 0):
            raise UsageError(f"Cannot read {quote(entry)}: write host, host:4 or host slots=4, from 1 up.")
        yield name, int(count) if colon else None
