"""Slurm's notation for hosts (`nid[001-004,007]`) and for counts (`2(x3),1`)."""

from __future__ import annotations

import ipaddress
import math
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby, product

from ezpz_nb.protocol.errors import UsageError

MAX_HOSTS = 100_000

# A name must not look like an option, or contain anything that the shell behind ssh would interpret.
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


def expand_hostlist(text: str) -> list[str]:
    """Return the hosts that `scontrol show hostnames` would print, repeats included."""
    hosts: list[str] = []
    for entry in split_entries(text):
        hosts += expand_entry(entry, limit=MAX_HOSTS - len(hosts))
    return hosts


def split_entries(text: str) -> list[str]:
    """Split at the commas and white space that lie outside brackets."""
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise UsageError(f"The brackets in {quote(text)} do not pair up: write ranges like node[01-04,07].")
    return re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", text)


def expand_entry(entry: str, limit: int = MAX_HOSTS) -> list[str]:
    """Expand one entry, such as `rack[1-2]n[01-04]`. Raise UsageError if it has more than `limit` hosts."""
    # Splitting at the brackets gives the prefix, and then each bracket's contents and the text after it.
    prefix, *rest = re.split(r"[\[\]]", entry)
    brackets = [_parse_ranges(body, entry) for body in rest[::2]]
    suffixes = rest[1::2]
    sizes = [sum(last - first + 1 for first, last, _ in ranges) for ranges in brackets]
    if math.prod(sizes) > limit:
        raise UsageError(f"With {quote(entry)} the list passes {MAX_HOSTS:,} hosts: check its ranges.")
    expanded = [_expand_ranges(ranges, suffix) for ranges, suffix in zip(brackets, suffixes)]
    # Slurm counts the last bracket fastest, then the first, then the second, and so on.
    middles = ["".join(reversed(choice)) for choice in product(*reversed(expanded[:-1]))]
    endings = expanded[-1] if expanded else [""]
    return [check_host(prefix + middle + ending) for middle in middles for ending in endings]


def _expand_ranges(ranges: list[tuple[int, int, int]], suffix: str) -> list[str]:
    texts = []
    for first, last, width in ranges:
        texts += [f"{number:0{width}}{suffix}" for number in range(first, last + 1)]
    return texts


def _parse_ranges(body: str, entry: str) -> list[tuple[int, int, int]]:
    """Return the first number, the last number and the zero-padded width of each range in `01-04,07`."""
    ranges = []
    for part in body.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UsageError(
                f"Cannot read the range {quote(part)} in {quote(entry)}: write it like node[01-04,07]."
            )
        ranges.append((int(match[1]), int(match[2] or match[1]), len(match[1])))
    return ranges


def check_host(name: str) -> str:
    if not _HOST_NAME.fullmatch(name):
        raise UsageError(
            f"{quote(name)} is not a host name: start with a letter or digit, and use only those and . - _"
        )
    return name


def expand_counts(text: str) -> tuple[int, ...]:
    """Return 2, 2, 2, 1 for `2(x3),1`."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:\(x([0-9]{1,9})\))?\s*", part)
        if not match or len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise UsageError(f"Cannot read the counts {quote(text)}: they should look like 2(x3),1.")
        counts += [int(match[1])] * int(match[2] or 1)
    return tuple(counts)


def format_counts(counts: Iterable[int]) -> str:
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def is_address(name: str) -> bool:
    if not name[:1].isdigit():
        return False
    try:
        ipaddress.IPv4Address(name)
    except ValueError:
        return False
    return True


def same_host(first: str, second: str) -> bool:
    """Whether two names mean one host: `n1` is `N1.site.org`, but `n1.east.org` is not `n1.west.org`."""
    shorter, longer = sorted((first.lower().rstrip("."), second.lower().rstrip(".")), key=len)
    return shorter == longer or (longer.startswith(shorter + ".") and not is_address(longer))


class HostIndex:
    """Finds the first host that a name means, as `same_host` would, however many hosts there are."""

    def __init__(self, hosts: Iterable[str] = ()) -> None:
        self._count = 0
        self._by_name: dict[str, int] = {}
        self._by_shortening: dict[str, int] = {}
        for host in hosts:
            self.add(host)

    def add(self, host: str) -> None:
        *shorter, whole = _shortenings(host)
        self._by_name.setdefault(whole, self._count)
        for name in shorter:
            self._by_shortening.setdefault(name, self._count)
        self._count += 1

    def find(self, name: str) -> int | None:
        """Return the host's position in the order in which they were added."""
        names = _shortenings(name)
        found = [self._by_shortening.get(names[-1]), *map(self._by_name.get, names)]
        return min((index for index in found if index is not None), default=None)


def _shortenings(name: str) -> list[str]:
    """Return `n1`, `n1.site` and `n1.site.org` for the last of these."""
    name = name.lower().rstrip(".")
    return [name] if is_address(name) else list(accumulate(name.split("."), "{}.{}".format))


def name_hosts(hosts: Sequence[str], most: int = 6) -> str:
    if len(hosts) <= most:
        return ", ".join(hosts)
    return f"{', '.join(hosts[: most - 1])} and {len(hosts) - most + 1:,} more"


def quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
