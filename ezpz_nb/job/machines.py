"""Settings for known supercomputers, read from machines.json files that a site or a user can add to."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ezpz_nb.job.schedulers.queues import Queue
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import read_versioned, state_home

VERSION = 3  # versions 2 and 3 only added keys, so an older file is read as it is

_BUILT_IN = Path(__file__).with_name("machines.json")
_FIELD_TYPES = {
    "name": (str, "text"),
    "hosts": (list, "a list of patterns"),
    "when": (dict, "an object of variables and patterns"),
    "devices_per_node": (int, "a whole number"),
    "cpu_bind": (dict, "an object of ranks per node and bindings"),
    "interface": (str, "text"),
    "env": (dict, "an object of variables and text values"),
    "scratch": (str, "text"),
    "queue": (str, "text"),
    "account": (str, "text"),
    "gpus_per_node": (int, "a whole number"),
    "directives": (list, "a list of lines for the scheduler"),
    "setup": (list, "a list of shell commands"),
    "cpus_per_gpu": (int, "a whole number"),
    "needs_account": (bool, "true or false"),
    "whole_nodes": (bool, "true or false"),
    "queue_flag": (str, "text"),
    "queues": (list, "a list of objects"),
}
_QUEUE_FIELD_TYPES = {
    "name": (str, "text"),
    "min_nodes": (int, "a whole number"),
    "max_nodes": (int, "a whole number"),
    "min_minutes": (int, "a whole number"),
    "max_minutes": (int, "a whole number"),
    "max_jobs": (int, "a whole number"),
    "gpu_counts": (list, "a list of whole numbers"),
    "only_by_name": (bool, "true or false"),
}
_ITEM_TYPES = {"queues": dict, "gpu_counts": int}  # other lists and objects hold text
_SITE_RULES = ("cpus_per_gpu", "needs_account", "whole_nodes", "queue_flag", "queues")


@dataclass(frozen=True)
class Machine:
    name: str
    hosts: tuple[str, ...] = ()  # patterns, of which the host name must match one
    when: Mapping[str, str] = field(default_factory=dict)  # a pattern for each variable; all must match
    devices_per_node: int | None = None
    cpu_bind: Mapping[str, str] = field(default_factory=dict)  # --cpu-bind of PALS or srun, by ranks per node
    interface: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # defaults for the ranks
    scratch: str | None = None  # the folder for automatic snapshots. It may name variables.
    # For the jobs that are submitted from such a host:
    queue: str | None = None
    account: str | None = None
    gpus_per_node: int | None = None
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    cpus_per_gpu: int | None = None
    needs_account: bool | None = None
    whole_nodes: bool | None = None  # the site gives out no parts of nodes
    queue_flag: str | None = None  # the scheduler's flag for --queue, if it is not the usual one
    queues: tuple[Queue, ...] | None = None  # the preferred one first

    def matches(self, hostname: str, environ: Mapping[str, str]) -> bool:
        by_host = not self.hosts or any(_matches(hostname, pattern) for pattern in self.hosts)
        return by_host and all(
            _matches(environ.get(name, ""), pattern) for name, pattern in self.when.items()
        )


def machine_for(hostname: str, environ: Mapping[str, str] | None = None) -> Machine | None:
    """Return the first match: the user's files come before the site's, and those before the built-in list."""
    environ = os.environ if environ is None else environ
    return _first_match(_files(environ), hostname, environ)


def site_for(hostname: str, environ: Mapping[str, str]) -> Machine:
    """Return the settings for the jobs that this host submits.

    The site's rules hold whoever describes it. So an entry that gives only an account, say, is completed from
    the built-in one.
    """
    own = machine_for(hostname, environ) or Machine("this site")
    login_host = environ.get("PBS_O_HOST") or hostname  # they differ inside a job
    built_in = _first_match([_BUILT_IN], login_host, environ)
    if built_in is None or built_in == own:
        return own
    rules = {key: getattr(built_in, key) for key in _SITE_RULES if getattr(own, key) is None}
    return replace(own, name=built_in.name, directives=(*built_in.directives, *own.directives), **rules)


def _first_match(paths: Iterable[Path], hostname: str, environ: Mapping[str, str]) -> Machine | None:
    for path in paths:
        for machine in _read(path):
            if machine.matches(hostname, environ):
                return machine
    return None


def _matches(text: str, pattern: str) -> bool:
    return bool(text) and fnmatchcase(text.lower(), pattern.lower())


def _files(environ: Mapping[str, str]) -> Iterator[Path]:
    yield from (Path(path) for path in environ.get("EZPZ_NB_MACHINES", "").split(os.pathsep) if path)
    for folder in (state_home(environ), Path(sys.prefix, "etc", "ezpz_nb"), _BUILT_IN.parent):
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
    given = _checked(entry, _FIELD_TYPES, where)
    # Spaces may matter in variables and shell commands, so these two are not trimmed.
    env = given.pop("env", {})
    setup = tuple(given.pop("setup", ()))
    if "queues" in given:
        numbered = enumerate(given["queues"], start=1)
        given["queues"] = [_queue(queue, f"{where}: queue {number}") for number, queue in numbered]
    machine = Machine(**{key: _trimmed(value) for key, value in given.items()}, env=env, setup=setup)
    if machine.queue_flag is not None and not re.fullmatch(r"--?[A-Za-z][\w-]*", machine.queue_flag):
        raise UsageError(f"{where}: 'queue_flag' should be a flag like --qos, not {machine.queue_flag!r}.")
    return machine


def _queue(entry: dict[str, Any], where: str) -> Queue:
    given = {key: _trimmed(value) for key, value in _checked(entry, _QUEUE_FIELD_TYPES, where).items()}
    if not given.get("name"):
        raise UsageError(f'{where} needs a "name".')
    return Queue(**given)


def _checked(entry: dict[str, Any], types: Mapping[str, tuple[type, str]], where: str) -> dict[str, Any]:
    """Return the entry without its nulls."""
    given = {key: value for key, value in entry.items() if value is not None}
    for key, value in given.items():
        if key not in types:
            raise UsageError(f"{where} has an unknown key {key!r}: choose from {', '.join(types)}.")
        kind, description = types[key]
        if not _is_valid(value, kind, _ITEM_TYPES.get(key, str)):
            raise UsageError(f"{where}: {key!r} should be {description}, not {json.dumps(value):.60}.")
    return given


def _is_valid(value: Any, kind: type, item_kind: type) -> bool:
    if type(value) is not kind:
        return False
    if isinstance(value, int):
        return value >= 0
    if isinstance(value, dict):
        return all(type(item) is item_kind for item in value.values())
    if isinstance(value, list):
        return all(type(item) is item_kind for item in value)
    return True


def _trimmed(value: Any) -> Any:
    """Strip stray spaces, with which a pattern would silently match nothing."""
    if isinstance(value, dict):
        return {key.strip(): item.strip() for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(_trimmed, value))
    return value.strip() if isinstance(value, str) else value
