"""The job to request from a scheduler. `%ezpz_cluster start` and `ezpz-nb submit` share these options."""

from __future__ import annotations

import argparse
import math
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import parse_duration

_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"
_UNITS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
JOB_FLAGS = ("nodes", "time", "account", "queue", "gpus_per_node", "scheduler_args")


@dataclass(frozen=True)
class JobRequest:
    nodes: int
    seconds: int
    account: str | None = None
    queue: str | None = None
    gpus_per_node: int | None = None
    scheduler_args: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "scheduler_args", tuple(self.scheduler_args))
        for flag, count in (("--nodes", self.nodes), ("--gpus-per-node", self.gpus_per_node)):
            if count is not None and (type(count) is not int or count < 1):
                raise UsageError(f"{flag} takes a whole number from 1 up, not {count!r}.")
        for flag, name in (("--account", self.account), ("--queue", self.queue)):
            if name is not None and not (isinstance(name, str) and name.strip() and name.isprintable()):
                raise UsageError(f"{flag} takes a name on one line, not {name!r}.")

    @classmethod
    def from_flags(
        cls,
        nodes: int | None = None,
        time: str | float | None = None,
        account: str | None = None,
        queue: str | None = None,
        gpus_per_node: int | None = None,
        scheduler_args: Any = None,
    ) -> JobRequest | None:
        """Return None if no flag asks for a job."""
        if all(flag is None for flag in (nodes, time, account, queue, gpus_per_node, scheduler_args)):
            return None
        if time is None:
            raise UsageError("A job needs a time limit: add --time, as in --nodes 2 --time 1h.")
        if isinstance(scheduler_args, str):
            scheduler_args = [scheduler_args]
        words = []
        for text in scheduler_args or ():
            words += split_flags(text, "--scheduler-args")
        return cls(
            nodes=1 if nodes is None else nodes,
            seconds=parse_limit(time),
            account=account,
            queue=queue,
            gpus_per_node=gpus_per_node,
            scheduler_args=tuple(words),
        )

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> JobRequest | None:
        return cls.from_flags(**{name: getattr(args, name) for name in JOB_FLAGS})

    def as_flags(self) -> dict[str, Any]:
        """Return the arguments of `from_flags` that give this request."""
        flags = {name: getattr(self, name, None) for name in JOB_FLAGS}
        return {**flags, "time": f"{self.seconds}s", "scheduler_args": shlex.join(self.scheduler_args)}

    @property
    def walltime(self) -> str:
        return f"{self.seconds // 3600}:{self.seconds // 60 % 60:02}:{self.seconds % 60:02}"

    def has_same_resources(self, other: JobRequest) -> bool:
        """Whether the two requests are the same, apart from their time limits and accounts."""
        return replace(self, seconds=other.seconds, account=other.account) == other

    def __str__(self) -> str:
        nodes = "1 node" if self.nodes == 1 else f"{self.nodes} nodes"
        queue = f" in the queue {self.queue}" if self.queue else ""
        return f"{nodes} for {self.walltime}{queue}"


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job to ask the scheduler for").add_argument
    add("--nodes", type=int, metavar="N", help="how many nodes (default: 1)")
    add("--time", metavar="LIMIT", help="minutes, or 90m, 2h, 1:30:00")
    add("--account", metavar="A", help="the account or project to charge")
    add("--queue", metavar="Q", help="the queue or partition")
    add("--gpus-per-node", type=int, metavar="G", help="GPUs on each node (default: whole nodes)")
    add(
        "--scheduler-args",
        action="append",
        metavar="FLAGS",
        help='more flags for sbatch, qsub or bsub, as --scheduler-args="--qos=debug"',
    )


def parse_limit(limit: str | float) -> int:
    """Return a time limit in seconds."""
    text = str(limit).strip().lower()
    seconds: float | None = None
    if re.fullmatch(_NUMBER, text):
        seconds = 60 * float(text)
    elif re.fullmatch(rf"(?:{_NUMBER} ?(?:min|[dhms]) ?)+", text):
        parts = re.findall(rf"({_NUMBER}) ?(min|[dhms])", text)
        seconds = sum(float(count) * _UNITS[unit] for count, unit in parts)
    elif text.count(":") == 2:  # with one colon, Slurm and PBS read minutes first, and LSF hours
        seconds = parse_duration(text)
    if not seconds:
        raise UsageError(f"Cannot read --time {limit!r}: give minutes above 0, or write 90m, 2h or 1:30:00.")
    return math.ceil(round(seconds, 6)) or 1


def split_words(text: str, what: str) -> list[str]:
    """Split text as a shell would. `what` names the text in an error message."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"Cannot read {what} {text!r} ({error}): check its quotes.") from None


def split_flags(text: str, what: str) -> list[str]:
    """Split text into words that can go into a job script's directives."""
    words = split_words(text, what)
    if not all(word.isprintable() for word in words):
        raise UsageError(f"{what} {text!r} holds a line break or a control character: remove it.")
    return words
