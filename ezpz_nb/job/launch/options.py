"""The options of a launch, which `%ezpz_cluster start` and `ezpz-nb launch` share."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ezpz_nb.job.hosts.hostfile import parse_hosts
from ezpz_nb.job.hosts.resources import plugin_devices
from ezpz_nb.job.schedulers.request import split_words
from ezpz_nb.protocol.errors import UsageError

LAUNCHERS = ("mpiexec", "srun", "mpich", "openmpi", "intel", "pals", "none")
DEVICES = ("cpu", "cuda", "xpu", "mps")
MAX_RANKS = 10_000_000

_LAUNCHER_ALIASES = {"auto": None, "mpirun": "mpiexec", "hydra": "mpich", "slurm": "srun"}


@dataclass(frozen=True)
class LaunchOptions:
    """Checked launch options. Lists, mappings and paths are accepted, and converted to text and tuples."""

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
    spare_nodes: int | None = None

    def __post_init__(self) -> None:
        if self.hosts is not None and self.hostfile is not None:
            raise UsageError("Give either --hosts or --hostfile, not both.")
        checked = {
            "n": _read_count("-n", self.n),
            "ppn": _read_count("--ppn", self.ppn),
            "hostfile": None if self.hostfile is None else os.path.expanduser(self.hostfile),
            "hosts": _read_hosts(self.hosts),
            "launcher": _read_launcher(self.launcher),
            "launcher_args": _read_words(self.launcher_args),
            "device": _read_device(self.device),
            "env": _read_variables(self.env),
            "wrapper": _read_words(self.wrapper, "--wrapper"),
            "start_timeout": _read_seconds(self.start_timeout),
            "spare_nodes": _read_count("--spare-nodes", self.spare_nodes or None),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def nodes_for_ranks(self, nodes: int) -> int:
        """Return how many of a new job's nodes are no spares."""
        if nodes <= (self.spare_nodes or 0):
            raise UsageError(
                f"--nodes counts the spare ones too, so --spare-nodes {self.spare_nodes} needs more than "
                f"--nodes {nodes}."
            )
        return nodes - (self.spare_nodes or 0)

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> LaunchOptions:
        given: dict[str, Any] = {field.name: getattr(args, field.name, None) for field in fields(cls)}
        launcher_args: list[str] = []
        for text in given["launcher_args"] or ():  # the flag may be repeated
            launcher_args += _read_words(text)
        given["launcher_args"] = launcher_args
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
        if joined and joined[-1] in ("--launcher-args", "--scheduler-args"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _read_count(flag: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= MAX_RANKS:
        raise UsageError(f"{flag} takes a number of ranks from 1 to {MAX_RANKS:,}, not {value!r}.")
    return int(value)


def _read_seconds(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise UsageError(f"--start-timeout takes a number of seconds above 0, not {value!r}.")
    return float(value)


def _read_hosts(hosts: Any) -> str | None:
    if hosts is None:
        return None
    text = hosts if isinstance(hosts, str) else ",".join(hosts)
    parse_hosts(text)
    return text


def _read_launcher(launcher: Any) -> str | None:
    if launcher is None:
        return None
    text = os.fspath(launcher)
    if os.sep in text:
        return os.path.abspath(os.path.expanduser(text))
    name = _LAUNCHER_ALIASES.get(text.lower(), text.lower())
    if name is not None and name not in LAUNCHERS:
        raise UsageError(f"Unknown launcher {text!r}: choose from {', '.join(LAUNCHERS)}, or give a path.")
    return name


def _read_words(flags: Any, option: str = "--launcher-args") -> tuple[str, ...]:
    if isinstance(flags, str):
        return tuple(split_words(flags, option))
    return tuple(str(flag) for flag in flags or ())


def _read_device(device: Any) -> str | None:
    if device is None or str(device).lower() == "auto":
        return None
    name = str(device).lower()
    if name not in DEVICES and name not in (added := plugin_devices(os.environ)):
        raise UsageError(f"Unknown device {str(device)!r}: choose from {', '.join([*DEVICES, *added])}.")
    return name


def _read_variables(env: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(env, str):
        env = [env]
    items = env.items() if isinstance(env, Mapping) else env
    variables = {}
    for item in items or ():
        parts = item.split("=", 1) if isinstance(item, str) else item
        pair = [str(part) for part in parts]
        if len(pair) != 2 or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", pair[0]) or "\0" in pair[1]:
            raise UsageError(f"Cannot read --env {item!r}: write it as NAME=VALUE.")
        variables[pair[0]] = pair[1]
    return tuple(sorted(variables.items()))
