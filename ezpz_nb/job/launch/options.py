"""What a user may ask of a launch, in the notebook and in the shell alike."""

from __future__ import annotations

import argparse
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ezpz_nb.job.hosts.hostfile import parse_hosts
from ezpz_nb.protocol.errors import UsageError

LAUNCHERS = ("mpiexec", "srun", "mpich", "openmpi", "intel", "pals", "none")
DEVICES = ("cpu", "cuda", "xpu", "mps")
MAX_RANKS = 10_000_000

_LAUNCHER_ALIASES = {"auto": None, "mpirun": "mpiexec", "hydra": "mpich", "slurm": "srun"}


@dataclass(frozen=True)
class LaunchOptions:
    """Lists, mappings, paths and one string of launcher flags are accepted, and stored as text and tuples."""

    n: int | None = None
    ppn: int | None = None
    hostfile: str | None = None
    hosts: str | None = None
    launcher: str | None = None
    launcher_args: tuple[str, ...] = ()
    interface: str | None = None
    device: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    wrapper: tuple[str, ...] = ()
    start_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.hosts is not None and self.hostfile is not None:
            raise UsageError("Give either --hosts or --hostfile, not both.")
        checked = {
            "n": _count("-n", self.n),
            "ppn": _count("--ppn", self.ppn),
            "hostfile": None if self.hostfile is None else os.path.expanduser(self.hostfile),
            "hosts": _hosts(self.hosts),
            "launcher": _launcher(self.launcher),
            "launcher_args": _words(self.launcher_args),
            "device": _device(self.device),
            "env": _variables(self.env),
            "wrapper": _words(self.wrapper, "--wrapper"),
            "start_timeout": _seconds(self.start_timeout),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> LaunchOptions:
        given: dict[str, Any] = {field.name: getattr(args, field.name, None) for field in fields(cls)}
        given["launcher_args"] = [word for text in given["launcher_args"] or () for word in _words(text)]
        return cls(**{name: value for name, value in given.items() if value is not None})


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where and how to start the ranks").add_argument
    add("-n", type=int, metavar="N", help="ranks in all (default: one on each device of each host)")
    add("--ppn", type=int, metavar="P", help="ranks on each host")
    add("--hostfile", metavar="FILE", help="a file of hosts, in place of the job's")
    add("--hosts", metavar="LIST", help="hosts in place of the job's, such as a,b or node[01-04] or a:4,b:2")
    add("--launcher", metavar="L", help=f"{', '.join(LAUNCHERS)}, or a path (default: what suits mpi4py)")
    add(
        "--launcher-args",
        action="append",
        metavar="FLAGS",
        help='more flags for the launcher, as --launcher-args="--no-vni"',
    )
    add("--interface", metavar="NAME", help="the network interface for the controller, the store and gloo")
    add("--device", metavar="D", help=f"{', '.join(DEVICES)} (default: the best one present)")
    add("--env", action="append", metavar="K=V", help="set a variable on every rank; may be repeated")
    add(
        "--wrapper", metavar="CMD", help='put before each rank\'s command, as "apptainer exec --nv image.sif"'
    )
    add(
        "--start-timeout",
        type=float,
        metavar="S",
        help="seconds for the ranks to start (default: by their number)",
    )
    add("--dry-run", action="store_true", help="print the plan and its command, and start nothing")


def attach_launcher_args(words: Sequence[str]) -> list[str]:
    """Join `--launcher-args` and `--scheduler-args` to their values, which argparse would take for flags."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] in (["--launcher-args"], ["--scheduler-args"]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _count(flag: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= MAX_RANKS:
        raise UsageError(f"{flag} takes a number of ranks from 1 to {MAX_RANKS:,}, not {value!r}.")
    return int(value)


def _seconds(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise UsageError(f"--start-timeout takes a number of seconds above 0, not {value!r}.")
    return float(value)


def _hosts(hosts: Any) -> str | None:
    if hosts is None:
        return None
    text = hosts if isinstance(hosts, str) else ",".join(hosts)
    parse_hosts(text)
    return text


def _launcher(launcher: Any) -> str | None:
    if launcher is None:
        return None
    text = os.fspath(launcher)
    if os.sep in text:
        return os.path.abspath(os.path.expanduser(text))
    name = _LAUNCHER_ALIASES.get(text.lower(), text.lower())
    if name is not None and name not in LAUNCHERS:
        raise UsageError(f"Unknown launcher {text!r}: choose from {', '.join(LAUNCHERS)}, or give a path.")
    return name


def _words(flags: Any, option: str = "--launcher-args") -> tuple[str, ...]:
    if not isinstance(flags, str):
        return tuple(str(flag) for flag in flags or ())
    try:
        return tuple(shlex.split(flags))
    except ValueError as error:
        raise UsageError(f"Cannot read {option} {flags!r} ({error}): check its quotes.") from None


def _device(device: Any) -> str | None:
    if device is None or str(device).lower() == "auto":
        return None
    if str(device).lower() not in DEVICES:
        raise UsageError(f"Unknown device {str(device)!r}: choose from {', '.join(DEVICES)}.")
    return str(device).lower()


def _variables(env: Any) -> tuple[tuple[str, str], ...]:
    items = env.items() if isinstance(env, Mapping) else [env] if isinstance(env, str) else env or ()
    variables = {}
    for item in items:
        pair = [str(part) for part in (item.split("=", 1) if isinstance(item, str) else item)]
        if len(pair) != 2 or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", pair[0]) or "\0" in pair[1]:
            raise UsageError(f"Cannot read --env {item!r}: write it as NAME=VALUE.")
        variables[pair[0]] = pair[1]
    return tuple(sorted(variables.items()))
