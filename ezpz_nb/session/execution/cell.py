"""A cell as it passes between the thread that asks for it and the owner's thread, which runs it."""

from __future__ import annotations

import math
import os
import queue
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.events import Prompt
from ezpz_nb.protocol.profile import PROFILERS
from ezpz_nb.session.execution.following import autoreload_settings
from ezpz_nb.session.metrics.dashboard import CellDashboard
from ezpz_nb.session.output.target import Output, cell_number
from ezpz_nb.session.ranks.starting import import_path
from ezpz_nb.system.files import working_dir


@dataclass(frozen=True)
class CellResult:
    """A cell that succeeded. `text` is its output as the notebook shows it."""

    ranks: tuple[int, ...]
    text: str
    seconds: float
    profile: Any = None


@dataclass(eq=False)
class Cell:
    output: Output
    dashboard: CellDashboard
    local_names: Container[str]  # the notebook's variables, for the hint after a NameError
    source: str = ""
    ranks: str | Iterable[int] | None = None
    timeout: float | None = None
    profile: str | None = None
    background: bool = False
    find_nan: bool = False
    run: str = field(default_factory=lambda: f"{time.time_ns():020}")  # names this run of the cell
    goes_on: bool = False  # from where that run was cut off
    runs_prefix: str = ""  # of that run's metrics
    snapshot_before: str | None = None  # the `files` of a snapshot that has the variables as they are now
    is_kept: bool = False  # the cluster was started with --keep, so the cell can outlive this kernel
    may_restart: bool = False  # the cluster has --max-restarts, and it is not yet known that none follows
    number: int | None = field(default_factory=cell_number)
    cwd: str = field(default_factory=working_dir)
    path: list[str] = field(default_factory=import_path)
    environment: dict[str, str] = field(default_factory=os.environ.copy)
    autoreload: dict[str, Any] | None = field(default_factory=autoreload_settings)

    # The owner puts requests for input here, and None once it has set the outcome.
    prompts: queue.SimpleQueue[Prompt | None] = field(default_factory=queue.SimpleQueue)
    outcome: CellResult | Exception | None = None
    has_lost_ranks: bool = False  # ranks or their devices have died in it, and nobody has pressed Stop

    # These are for the threads that wait.
    reported: bool = False  # whether the user has been given the outcome
    stopped_at: float | None = None
    loses_variables: bool = False  # it is stopped because its ranks are about to be ended
    is_watched: bool = False  # a thread waits to restart it
    successor: Cell | None = None  # which goes on with it after a restart

    @property
    def awaits_restart(self) -> bool:
        return self.may_restart and self.has_lost_ranks

    def details(self) -> dict[str, Any]:
        """Return how it is run, as JSON."""
        names = ("timeout", "profile", "find_nan", "number", "cwd", "path", "environment", "autoreload")
        return {name: getattr(self, name) for name in names}

    def __post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout takes a number of seconds above 0, not {self.timeout:g}.")
        if self.profile not in (None, *PROFILERS):
            raise UsageError(f"Unknown profiler {self.profile!r}: choose torch, python or memory.")
