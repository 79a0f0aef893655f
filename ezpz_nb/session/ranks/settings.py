"""Everything that a user can ask of a cluster."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ezpz_nb.dist import check_parallel_sizes, normalize_backend
from ezpz_nb.dist.seeds import read_seed
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError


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
    autosave: float = 0.0  # minutes between snapshots
    final_save: bool = True
    job: JobRequest | None = None  # to submit, unless the kernel is in one
    fork: bool = True  # whether ranks may be forked from a server that has imported torch

    def __post_init__(self) -> None:
        object.__setattr__(self, "backend", normalize_backend(self.backend))
        if self.seed is not None:
            object.__setattr__(self, "seed", read_seed(self.seed))
        for flag, minutes in (("--keep", self.keep), ("--autosave", self.autosave)):
            if not isinstance(minutes, (int, float)) or not 0 <= minutes < math.inf:
                raise UsageError(f"{flag} takes a number of minutes, such as 30, not {minutes!r}.")
        if self.check_collectives and not self.recovery:
            raise UsageError(
                "--check-collectives changes torch's groups, and --no-recovery forbids that: drop one."
            )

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
