"""Sends cells to the ranks, one at a time, and remembers what came of them."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from ezpz_nb.notebook.execution.running import RunningCell
from ezpz_nb.notebook.metrics.dashboard import Metrics
from ezpz_nb.notebook.output.target import cell_number, current_output, current_shell
from ezpz_nb.notebook.ranks import starting
from ezpz_nb.notebook.ranks.state import World
from ezpz_nb.notebook.recovery import error_report, repair
from ezpz_nb.protocol.errors import CellError, RankDied, UsageError
from ezpz_nb.protocol.ranks import check_rank, format_ranks, name_ranks, parse_ranks
from ezpz_nb.protocol.status import ClusterStatus

PROFILERS = ("torch", "python")


def choose_ranks(world: World, ranks: str | Iterable[int] | None) -> tuple[int, ...]:
    """Return the ranks meant, if all of them can take work."""
    if isinstance(ranks, str):
        chosen = parse_ranks(ranks, world.size)
    else:
        chosen = tuple(sorted(set(range(world.size) if ranks is None else ranks)))
        for rank in chosen:
            check_rank(rank, world.size)
    if not chosen:
        raise UsageError("No ranks were chosen: name at least one.")
    if dead := [rank for rank in chosen if rank in world.dead]:
        lines = [*error_report.describe_deaths(world, dead), error_report.advise_after_death(world)]
        raise RankDied("\n".join(lines), tuple(dead))
    if stuck := [rank for rank in chosen if rank in world.stuck]:
        raise UsageError(
            f"Still stuck in an earlier cell: {name_ranks(stuck)}. %ezpz_cluster stacks shows where, and "
            "%ezpz_cluster restart replaces all ranks."
        )
    return chosen


class Dispatcher:
    def __init__(self, status: Callable[[], ClusterStatus]) -> None:
        self.metrics = Metrics()
        self.profile: Any = None
        self.failed_rank: int | None = None
        self.background: RunningCell | None = None  # the latest, until somebody waits for it
        self._status = status
        self.latest: RunningCell | None = None

    @property
    def active(self) -> RunningCell | None:
        cell = self.latest
        return cell if cell and not cell.done.is_set() else None

    def forget_ranks(self) -> None:
        self.latest = self.failed_rank = None

    def submit(
        self,
        world: World,
        source: str,
        ranks: str | Iterable[int] | None,
        timeout: float | None,
        profile: str | None,
        background: bool,
    ) -> RunningCell:
        if timeout is not None and not 0 < timeout < math.inf:
            raise UsageError(f"--timeout takes a number of seconds above 0, not {timeout:g}.")
        if profile not in (None, *PROFILERS):
            raise UsageError(f"Unknown profiler {profile!r}: choose torch or python.")
        if self.active:
            raise UsageError("A background cell is running: end it with %ezpz_cluster wait or interrupt.")
        chosen = choose_ranks(world, ranks)
        self.repair_if_due(world)
        world.last_cell += 1
        request = {"cell": world.last_cell, "ranks": format_ranks(chosen)}
        details = {
            "source": source,
            "number": cell_number() or world.last_cell,
            "cwd": os.getcwd(),
            "path": starting.import_path(),
            "profile": profile,
            "traces": f"outputs/profiles/{time.strftime('%Y-%m-%d-%H%M%S')}-{world.last_cell}",
        }

        def send() -> None:
            if 0 not in chosen:  # it gathers the metrics all the same
                world.link.tell([0], "begin_metrics", **request)
            world.link.tell(chosen, "run", **request, **details)

        return self._start(world, chosen, send, timeout, background)

    def take_over(self, world: World, greetings: dict[int, Any]) -> bool:
        """Follow, in the background, a cell that an earlier kernel left unfinished. Say if there is one."""
        cell = world.last_cell
        silent = set(world.alive) - set(greetings)
        world.stuck.update(dict.fromkeys(silent, cell))
        ran = [rank for rank, hello in greetings.items() if hello["busy"] or hello["ran_cell"] == cell]
        if not any(greetings[rank]["busy"] or greetings[rank]["unheard"] for rank in ran):
            return False
        self._start(world, tuple(ran), lambda: world.link.tell(ran, "repeat_end", cell=cell), None, True)
        return True

    def repair_if_due(self, world: World) -> None:
        """Finish the recovery that had to wait for a stuck rank."""
        if world.damage and not world.stuck and not world.dead:
            damage, world.damage = world.damage, None
            for note in repair.recover(world, damage, world.alive):
                current_output().write(f"{note}\n", "stderr")

    def _start(
        self,
        world: World,
        ranks: tuple[int, ...],
        send: Callable[[], None],
        timeout: float | None,
        background: bool,
    ) -> RunningCell:
        output, shell = current_output(), current_shell()
        dashboard = self.metrics.open(output, self._status)
        cell = RunningCell(
            world, world.last_cell, ranks, output, dashboard, shell.user_ns if shell else (), timeout
        )
        cell.background = background
        cell.start(send, self._remember)
        self.latest = cell
        if background:
            self.background = cell
        return cell

    def _remember(self, cell: RunningCell) -> None:
        self.profile = cell.profile or self.profile
        if isinstance(cell.error, CellError) and cell.error.ename and cell.error.ranks:
            self.failed_rank = cell.error.ranks[0]
        if cell.background:  # also when a second Stop put it there
            self.background = cell
