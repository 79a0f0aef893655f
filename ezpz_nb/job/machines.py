"""Settings for known supercomputers, read from machines.json files that a site or a user can add to."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import read_versioned, state_home

VERSION = 2

_FIELD_TYPES = {
    "name": (str, "text"),
    "hosts": (list, "a list of patterns"),
    "when": (dict, "an object of variables and patterns"),
    "devices_per_node": (int, "a whole number"),
    "cpu_bind": (dict, "an object of ranks per node and bindings"),
    "interface": (str, "text"),
    "env": (dict, "an object of variables and text values"),
    "queue": (str, "text"),
    "account": (str, "text"),
    "gpus_per_node": (int, "a whole number"),
    "directives": (list, "a list of lines for the scheduler"),
    "setup": (list, "a list of shell commands"),
}


@dataclass(frozen=True)
class Machine:
    name: str
    hosts: tuple[str, ...] = ()  # patterns, of which the host name must match one
    when: Mapping[str, str] = field(default_factory=dict)  # a pattern for each variable; all must match
    devices_per_node: int | None = None
    cpu_bind: Mapping[str, str] = field(default_factory=dict)  # --cpu-bind of PALS or srun, by ranks per node
    interface: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # defaults for the ranks
    # For the jobs that are submitted from such a host:
    queue: str | None = None
    account: str | None = None
    gpus_per_node: int | None = None
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()

    def matches(self, hostname: str, environ: Mapping[str, str]) -> bool:
        by_host = not self.hosts or any(_matches(hostname, pattern) for pattern in self.hosts)
        return by_host and all(
            _matches(environ.get(name, ""), pattern) for name, pattern in self.when.items()
        )


def machine_for(hostname: str, environ: Mapping[str, str] | None = None) -> Machine | None:
    """Return the first match: the user's files come before the site's, and those before the built-in list."""
    environ = os.environ if environ is None else environ
    for path in _files(environ):
        for machine in _read(path):
            if machine.matches(hostname, environ):
                return machine
    return None


def _matches(text: str, pattern: str) -> bool:
    return bool(text) and fnmatchcase(text.lower(), pattern.lower())


def _files(environ: Mapping[str, str]) -> Iterator[Path]:
    yield from (Path(path) for path in environ.get("EZPZ_NB_MACHINES", "").split(os.pathsep) if path)
    for folder in (state_home(environ), Path(sys.prefix, "etc", "ezpz_nb"), Path(__file__).parent):
        if os.path.exists(folder / "machines.json"):
            yield folder / "machines.json"


def _read(path: Path) -> list[Machine]:
    entries = read_versioned(path, "machine list", VERSION).get("machines")
    if not isinstance(entries, list):
        raise UsageError(f'The machine list {path} should have a list called "machines".')
    return [_machine(entry, f"Machine {number} in {path}") for number, entry in enumerate(entries, start=1)]


def _machine(entry: Any, where: str) -> Machine:
    if not isinstance(entry, dict) or not entry.get("name") or not (entry.get("hosts") or entry.get("when")):
        raise UsageError(f'{where} needs a "name", and "hosts" or "when" to know it by.')
    given = {key: value for key, value in entry.items() if value is not None}
    for key, value in given.items():
        if key not in _FIELD_TYPES:
            raise UsageError(f"{where} has an unknown key {key!r}: choose from {', '.join(_FIELD_TYPES)}.")
        kind, description = _FIELD_TYPES[key]
        if not _is_valid(value, kind):
            raise UsageError(f"{where}: {key!r} should be {description}, not {json.dumps(value):.60}.")
    # Spaces may matter in variables and shell commands, so these two are not trimmed.
    env = given.pop("env", {})
    setup = tuple(given.pop("setup", ()))
    return Machine(**{key: _trimmed(value) for key, value in given.items()}, env=env, setup=setup)


def _is_valid(value: Any, kind: type) -> bool:
    if type(value) is not kind:
        return False
    if isinstance(value, int):
        return value >= 0
    if isinstance(value, dict):
        return all(isinstance(item, str) for item in value.values())
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return True


def _trimmed(value: Any) -> Any:
    """Strip stray spaces, with which a pattern would silently match nothing."""
    if isinstance(value, dict):
        return {key.strip(): item.strip() for key, item in value.items()}
    if isinstance(value, list):
        return tuple(item.strip() for item in value)
    return value.strip() if isinstance(value, str) else value
