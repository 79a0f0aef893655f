"""Ranks that keep their variables from one piece of code to the next. The magics are thin over this."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ezpz_nb import job
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.notebook.execution import exchange
from ezpz_nb.notebook.execution.dispatch import Dispatcher, choose_ranks
from ezpz_nb.notebook.execution.running import CellResult
from ezpz_nb.notebook.output.target import Notice, current_output, current_shell
from ezpz_nb.notebook.ranks import attaching, starting
from ezpz_nb.notebook.ranks.settings import Settings
from ezpz_nb.notebook.ranks.state import World
from ezpz_nb.notebook.recovery import hangs
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, StartError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.status import ClusterStatus, RankStatus

_QUICK_ANSWER_SECONDS = 1.0


class Cluster:
    """MPI ranks with torch.distributed ready.

        with Cluster(n=2) as cluster:
            cluster.run("x = rank + 1")
            cluster.pull("x", rank=1)

    The arguments are the flags of `%ezpz_cluster start`. `launch` takes `ppn`, `hostfile`, `hosts`,
    `launcher`, `launcher_args`, `interface`, `device`, `env`, `wrapper` and `start_timeout`.
    """

    def __init__(
        self,
        n: int | None = None,
        *,
        backend: str = "ddp",
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        seed: int | None = None,
        keep: float = 0.0,
        check_collectives: bool = False,
        recovery: bool = True,
        **launch: Any,
    ) -> None:
        self._settings = Settings(
            LaunchOptions(n, **launch), backend, tp, pp, cp, seed, keep, check_collectives, recovery
        )
        self._dispatcher = Dispatcher(self.status)
        self._world: World | None = None
        self._job_end: float | None = None
        self._starting = self._start_cancelled = False

    def __enter__(self) -> Cluster:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def world_size(self) -> int:
        return self._require_world().size

    def start(self) -> Cluster:
        """Start the ranks, unless they are running. It returns with all of them ready, or raises."""
        if self._world is None:
            self._start(self._settings)
        return self

    def stop(self) -> None:
        """End the ranks and every process that they started."""
        world, cell = self._world, self._dispatcher.active
        if world is None:
            return
        atexit.unregister(self._stop_at_exit)
        try:
            if cell:
                cell.reported = True
                cell.stop()
                cell.done.wait(2.0)
        finally:
            self._world = None
            self._dispatcher.forget_ranks()
            world.end([rank for rank in world.free if not (cell and rank in cell.running)])

    def restart(self) -> Cluster:
        """Replace the ranks with new ones, whatever state they are in. Their variables are lost."""
        starting.check_job(self._settings)
        self.stop()
        return self.start()

    @classmethod
    def attach(cls, name: str | None = None) -> Cluster:
        """Take over a cluster that was started with `keep` and has outlived its kernel."""
        cluster = cls()
        cluster._attach(name)
        return cluster

    def run(
        self,
        source: str,
        *,
        ranks: str | Iterable[int] | None = None,
        timeout: float | None = None,
        profile: str | None = None,
        background: bool = False,
    ) -> CellResult | None:
        """Run IPython code on the ranks. Raise CellError if it fails. `background` returns None at once."""
        world, earlier = self._require_world(), self._dispatcher.latest
        try:
            cell = self._dispatcher.submit(world, source, ranks, timeout, profile, background)
            if not background:
                return cell.wait()
            cell.sent.wait()  # so that a push that follows finds the ranks in the cell
            return None
        except KeyboardInterrupt:  # Stop came before the wait began
            if (begun := self._dispatcher.active) is None or begun is earlier:
                raise
            begun.stop()
            return begun.wait()

    def wait(self) -> CellResult | None:
        """Wait for the latest background cell, and raise its error even if it failed earlier."""
        cell = self._dispatcher.active or self._dispatcher.background
        if cell is None:
            self._require_world()
            return None
        try:
            return cell.wait()
        finally:
            if cell.done.is_set():
                self._dispatcher.background = None

    def interrupt(self) -> None:
        """End the background cell as Stop would. Raise only if that cost more than the rest of the cell."""
        world = self._require_world()
        if cell := self._dispatcher.active:
            cell.stop(unattended=True)
        try:
            self.wait()
        except CellInterrupted as stopped:
            if world.stuck:
                raise
            current_output().write(f"{stopped}\n")

    def push(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set variables on every rank."""
        world = self._require_world()
        choose_ranks(world, world.free or None)
        exchange.push(world, self._dispatcher.active, {**(variables or {}), **more})

    def pull(self, name: str, rank: int = 0) -> Any:
        """Return a rank's variable: on the CPU, unwrapped, and whole if it is sharded."""
        return self._pull([name], [rank])[0][name]

    def pull_all(self, name: str) -> list[Any]:
        """Return a variable from every rank, as a list by rank."""
        return [values[name] for values in self._pull([name], None)]

    def debug(self, rank: int | None = None) -> None:
        """Open the post-mortem debugger on a rank, by default the one that failed last."""
        if rank is None and self._dispatcher.failed_rank is None:
            raise UsageError("No cell has failed on the ranks, so there is nothing to debug.")
        rank = self._dispatcher.failed_rank if rank is None else rank
        self.run("get_ipython().post_mortem()", ranks=[rank or 0])

    def metrics(self, per_rank: bool = False, run: str | None = None) -> Any:
        """Return the latest run, or the named one, as a DataFrame."""
        return self._dispatcher.metrics.frame(per_rank=per_rank, run=run)

    def profile(self) -> Any:
        """Return the latest profile."""
        if self._dispatcher.profile is None:
            raise UsageError("There is no profile yet: run a cell with %%distributed --profile.")
        return self._dispatcher.profile

    def status(self, refresh: bool = False) -> ClusterStatus:
        """Return the state of every rank. Memory may be seconds old, unless `refresh` asks them."""
        world, cell = self._world, self._dispatcher.active
        if world is None:
            return ClusterStatus("starting" if self._starting else "stopped")
        if refresh:
            for rank, memory in world.link.ask(world.free, "memory").within(_QUICK_ANSWER_SECONDS).items():
                world.members[rank].memory, world.members[rank].device_memory = memory
        running = set(cell.running) if cell else set()
        ranks = tuple(
            RankStatus(
                rank,
                each.host,
                each.device,
                each.pid,
                world.state_of(rank, running),
                each.memory,
                each.device_memory,
            )
            for rank, each in sorted(world.members.items())
        )
        broken = world.dead or world.stuck or world.lost_collectives
        time_left = self._job_end - time.time() if self._job_end else None
        state = "busy" if cell else "broken" if broken else "idle"
        return ClusterStatus(state, ranks, time_left, bool(cell and cell.background))

    def stacks(self) -> str:
        """Return where each rank is now, with equal stacks shown once."""
        world = self._require_world()
        answers = world.link.ask(world.alive, "stack").within(2 * _QUICK_ANSWER_SECONDS)
        stacks = {rank: ["dead"] if rank in world.dead else answers.get(rank) for rank in range(world.size)}
        return hangs.fold_stacks(stacks)

    def logs(self) -> str:
        """Return what the launcher and the controller have written."""
        log = self._require_world().log
        return f"{log.path}:\n{log.text(last=200) or '(nothing to report)'}"

    def _require_world(self) -> World:
        if self._world is None:
            how = "%ezpz_cluster start" if current_shell() else "Cluster.start()"
            raise UsageError(f"No cluster is running: start one with {how}.")
        return self._world

    def _pull(self, names: list[str], ranks: Sequence[int] | None) -> list[dict[str, Any]]:
        world, cell = self._require_world(), self._dispatcher.active
        chosen = choose_ranks(world, ranks)
        if cell is None:
            self._dispatcher.repair_if_due(world)
        return exchange.pull(world, cell, names, chosen)

    def _start(self, settings: Settings) -> None:
        output, began = current_output(), time.monotonic()
        progress = Notice(output)

        def show_progress(plan: LaunchPlan, count: int) -> None:
            if self._start_cancelled:
                raise KeyboardInterrupt
            progress.show(f"Starting: {count} of {plan.world_size} ranks", at_most_every=0.25)

        self._starting, self._start_cancelled = True, False
        try:
            world, plan, printed = starting.start(settings, show_progress)
        except KeyboardInterrupt:
            raise StartError("The start was stopped, and its processes have been ended.") from None
        finally:
            self._starting = False
        self._adopt(world, settings)
        devices = "/".join(sorted({member.device.partition(":")[0] for member in world.members.values()}))
        seconds = time.monotonic() - began
        progress.show(f"Cluster ready: {plan.summary()} ({devices}, {world.backend}), in {seconds:.1f} s.")
        for note in filter(None, (*plan.notes, printed)):
            output.write(f"{note}\n")

    def _attach(self, name: str | None) -> None:
        world, settings, greetings = attaching.attach(name)
        self._adopt(world, settings)
        output = current_output()
        output.write(
            f"Attached to {world.folder.path.name}, with the variables of {name_ranks(world.alive)}.\n"
        )
        if self._dispatcher.take_over(world, greetings):
            output.write("Its last cell goes on in the background: %ezpz_cluster wait gives the outcome.\n")

    def _adopt(self, world: World, settings: Settings) -> None:
        self._world, self._settings, self._job_end = world, settings, None
        if not settings.keep:
            atexit.register(self._stop_at_exit, os.getpid())
        # On a thread, since the scheduler may take seconds.
        threading.Thread(target=self._find_job_end, args=(world,), daemon=True).start()

    def _find_job_end(self, world: World) -> None:
        with contextlib.suppress(EzpzError):
            world.allocation = world.allocation or job.find_allocation(self._settings.launch)
            self._job_end = job.job_end_time(world.allocation)

    def _stop_at_exit(self, owner: int) -> None:
        if os.getpid() == owner:
            self.stop()
