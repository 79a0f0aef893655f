"""Everything that a user can ask of a cluster."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

from ezpz_nb.dist import check_parallel_sizes, normalize_backend
from ezpz_nb.dist.seeds import read_seed
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError


def default_autosave() -> float | None:
    text = os.environ.get("EZPZ_NB_AUTOSAVE", "").strip()
    try:
        return float(text) if text else None
    except ValueError:
        raise UsageError(
            f"EZPZ_NB_AUTOSAVE is {text!r}: set it to a number of minutes, or unset it."
        ) from None


@dataclass(frozen=True)
class Settings:
    launch: LaunchOptions
    backend: str = "ddp"
    tp: int = 1
    pp: int = 1
    cp: int = 1
    seed: int | None = None
    keep: float = 0.0  # minutes for which the cluster outlives its kernel
    check_collectives: bool = False
    recovery: bool = True
    # The minutes between snapshots. None chooses them by what saving costs, and 0 turns them off.
    autosave: float | None = field(default_factory=default_autosave)
    final_save: bool = True
    job: JobRequest | None = None  # to submit, unless the kernel is in one
    fork: bool = True  # whether ranks may be forked from a server that has imported torch
    max_restarts: int | None = None  # for each cell. None means no restarts, except in a submitted job.
    idle_timeout: float = 0.0  # minutes

    def __post_init__(self) -> None:
        object.__setattr__(self, "backend", normalize_backend(self.backend))
        if self.seed is not None:
            object.__setattr__(self, "seed", read_seed(self.seed))
        times = {"--keep": self.keep, "--autosave": self.autosave or 0, "--idle-timeout": self.idle_timeout}
        for flag, minutes in times.items():
            if not isinstance(minutes, (int, float)) or not 0 <= minutes < math.inf:
                raise UsageError(f"{flag} takes a number of minutes, such as 30, not {minutes!r}.")
        if self.check_collectives and not self.recovery:
            raise UsageError(
                "--check-collectives changes torch's groups, and --no-recovery forbids that: drop one."
            )
        self._check_restarts()

    def _check_restarts(self) -> None:
        count = self.max_restarts
        if count is not None and (type(count) is not int or count < 0):
            raise UsageError(f"--max-restarts takes a whole number, such as 3, not {count!r}.")
        if count and (self.autosave == 0 or not self.recovery):
            other = "--no-autosave" if self.recovery else "--no-recovery"
            raise UsageError(
                f"--max-restarts goes on from autosaved loops, and {other} forbids that: drop one."
            )

    @property
    def saves_last(self) -> bool:
        """Whether the ranks save once more when they are about to end."""
        return self.autosave != 0

    def for_ranks(self, world_size: int) -> dict[str, Any]:
        """Return the arguments of `setup_torch`, having checked them against the world's size."""
        check_parallel_sizes(world_size, self.tp, self.pp, self.cp)
        return {
            "backend": self.backend,
            "seed": self.seed,
            "tensor_parallel_size": self.tp,
            "pipeline_parallel_size": self.pp,
            "context_parallel_size": self.cp,
        }

    def describe(self) -> str:
        """List the settings without the values of --env, which may be secrets."""
        fields = {
            **vars(self),
            **vars(self.launch),
            "launch": None,
            "env": [name for name, _ in self.launch.env],
        }
        return ", ".join(f"{name}={value}" for name, value in fields.items() if value not in (None, (), []))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Settings:
        job = JobRequest(**fields["job"]) if fields.get("job") else None
        return cls(**{**fields, "launch": LaunchOptions(**fields["launch"]), "job": job})
