"""Ranks that keep their variables from one piece of code to the next. The magics are thin over this."""

from __future__ import annotations

import atexit
import contextlib
import os
import platform
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import ezpz_nb
from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers.request import JOB_FLAGS, JobRequest
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import Greeting
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session import arguments, kept
from ezpz_nb.session.execution import exchange, pulling, waiting
from ezpz_nb.session.execution.cell import Cell, CellResult
from ezpz_nb.session.execution.coordinator import Coordinator, choose_ranks
from ezpz_nb.session.faults import hangs
from ezpz_nb.session.inspection import asking
from ezpz_nb.session.launching import Start
from ezpz_nb.session.metrics.dashboard import CellDashboard, SeenRuns, describe_problem
from ezpz_nb.session.nodes import Nodes
from ezpz_nb.session.output.target import Notice, current_output
from ezpz_nb.session.output.unattended import Unattended
from ezpz_nb.session.ranks import attaching
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.owner import shared_owner
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.ranks.state import Silent
from ezpz_nb.session.snapshots.autosave import Autosaver, mention_unasked
from ezpz_nb.session.snapshots.lineage import Lineage, latest_of
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.system.shell import current_shell

if TYPE_CHECKING:
    import pandas as pd

    from ezpz_nb.session.inspection.result import Inspection
    from ezpz_nb.views.variables import Listing

_QUICK_ANSWER_SECONDS = 1.0
_WRITE_SECONDS = 5.0
_INTERRUPT_SECONDS = 30.0


class Cluster:
    """MPI ranks with torch.distributed ready.

        with Cluster(n=2) as cluster:
            cluster.run("x = rank + 1")
            cluster.pull("x", rank=1)

    The arguments are the flags of `%ezpz_cluster start`. `launch` takes `ppn`, `hostfile`, `hosts`,
    `launcher`, `launcher_args`, `interface`, `device`, `env`, `wrapper` and `start_timeout`; and for a
    job, `nodes`, `time`, `account`, `queue`, `gpus_per_node` and `scheduler_args`.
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
        autosave: float = 0.0,
        final_save: bool = True,
        **launch: Any,
    ) -> None:
        job = JobRequest.from_flags(**{name: launch.pop(name, None) for name in JOB_FLAGS})
        self._settings = Settings(
            LaunchOptions(n, **launch),
            backend,
            tp,
            pp,
            cp,
            seed,
            keep,
            check_collectives,
            recovery,
            autosave,
            final_save,
            job,
        )
        self._nodes = Nodes()
        self._log, self._runs = EventLog(), SeenRuns()  # both outlive the ranks
        self._coordinator = Coordinator(Ranks(shared_owner(), self._log))  # each launch gets a new one
        self._lineage = Lineage()
        self._background: Cell | None = None  # the latest, until somebody waits for it

    def __enter__(self) -> Cluster:
        try:
            return self.start()
        except BaseException:
            self.stop()  # a job is held through a failed start
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def world_size(self) -> int:
        return self._require_ranks().state.size

    def start(self) -> Cluster:
        """Start the ranks, unless they are running. It returns with all of them ready, or raises."""
        self._forget_ended_job()
        if self._coordinator.ranks.state.phase != "running":
            self._start(self._settings)
            mention_unasked(current_output())
        return self

    def stop(self) -> None:
        """End the ranks and every process that they started. A job that was submitted is given back."""
        try:
            self._stop_ranks()
        finally:
            if said := self._nodes.release():
                self._log.add("cluster", said)
                current_output().write(f"{said}\n")

    def restart(self, keep_variables: bool = False) -> Cluster:
        """Replace the ranks with new ones, whatever state they are in."""
        self._restart(self._settings, keep_variables)
        return self

    def save(self, path: str | os.PathLike[str] | None = None) -> Snapshot:
        """Write every rank's variables to a folder, by default a new one in `outputs/snapshots`."""
        return self._lineage.save(self._repaired_ranks(), path, current_output())

    def restore(self, path: str | os.PathLike[str] | None = None) -> Snapshot:
        """Set the ranks' variables from a snapshot, by default this notebook's latest."""
        ranks = self._repaired_ranks()
        snapshot = latest_of(self._lineage.notebook, self.snapshots()) if path is None else folders.find(path)
        self._lineage.restore(ranks, snapshot, current_output())
        return snapshot

    def snapshots(self) -> list[Snapshot]:
        """Return those in `outputs/snapshots`, and those saved or restored elsewhere; oldest first."""
        return self._lineage.listed()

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
        find_nan: bool = False,
    ) -> CellResult | None:
        """Run IPython code on the ranks. Raise CellError if it fails. `background` returns None at once."""
        self._require_ranks()
        coordinator = self._coordinator
        cell = self._new_cell(
            source=source,
            ranks=ranks,
            timeout=timeout,
            profile=profile,
            background=background,
            find_nan=find_nan,
        )
        cell.dashboard.finds_nan = find_nan
        try:
            return waiting.submit(coordinator, cell)
        finally:
            if coordinator.accepted(cell) and not cell.reported:  # also when a second Stop left it running
                self._background = cell

    def wait(self) -> CellResult | None:
        """Wait for the latest background cell, and raise its error even if it failed earlier."""
        cell = self._coordinator.active or self._background
        if cell is None:
            self._require_ranks()
            return None
        try:
            return waiting.attend(self._coordinator, cell)
        finally:
            self._background = None if cell.outcome else cell

    def interrupt(self) -> None:
        """End the background cell as Stop would. Raise only if that cost more than the rest of the cell."""
        ranks, coordinator = self._require_ranks(), self._coordinator
        ranks.owner.post(partial(coordinator.interrupt, coordinator.active, unattended=True))
        try:
            self.wait()
        except CellInterrupted as stopped:
            if ranks.state.stuck:
                raise
            current_output().write(f"{stopped}\n")

    def push(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set variables on every rank."""
        ranks = self._require_ranks()
        choose_ranks(ranks, ranks.state.free or None)
        exchange.push(ranks, {**(variables or {}), **more}, current_output())

    def pull(self, name: str, rank: int = 0) -> Any:
        """Return a rank's variable, or an expression's value: on the CPU, unwrapped, and whole if sharded."""
        return self._pull_one(name, [rank])[0]

    def pull_all(self, name: str) -> list[Any]:
        """Return a variable or an expression's value from every rank, as a list by rank."""
        return self._pull_one(name, None)

    def whos(self, *patterns: str) -> pd.DataFrame:
        """Return the ranks' variables, or those that match, with whether each is the same on all of them."""
        listing = self._list_variables(patterns)
        from ezpz_nb.session.inspection.frame import VariableTable

        return VariableTable.of(listing)

    def inspect(self, expression: str) -> Inspection:
        """Describe a model, an optimizer, a state dict or a tensor across the ranks."""
        from ezpz_nb.session.inspection import models, result

        source = arguments.checked_expression(expression, "%ezpz_inspect")
        answers = asking.ask_all(self._require_ranks(), partial(requests.Describe, expression=source))
        return result.Inspection(models.merge(source, answers))

    def debug(self, rank: int | None = None) -> None:
        """Open the post-mortem debugger on a rank, by default the one that failed last."""
        if rank is None and self._coordinator.failed_rank is None:
            raise UsageError("No cell has failed on the ranks, so there is nothing to debug.")
        rank = self._coordinator.failed_rank if rank is None else rank
        self.run("get_ipython().post_mortem()", ranks=[rank or 0])

    def metrics(self, per_rank: bool = False, run: str | None = None) -> Any:
        """Return the latest run, or the named one, as a DataFrame."""
        from ezpz_nb.session.metrics.runs import find_run, read_table

        return read_table(find_run(self._latest_runs(), run)).frame(per_rank)

    def profile(self) -> Any:
        """Return the latest profile."""
        if self._coordinator.profile is None:
            raise UsageError("There is no profile yet: run a cell with %%distributed --profile.")
        return self._coordinator.profile

    def status(self, refresh: bool = False) -> ClusterStatus:
        """Return the state of every rank. Memory may be seconds old, unless `refresh` asks them."""
        ranks = self._coordinator.ranks
        if refresh and ranks.state.phase == "running":
            ranks.owner.run(ranks.poll(ranks.state.free, requests.SendVitals(), _QUICK_ANSWER_SECONDS))
        return self._nodes.add_job(ranks.state.status())

    def stacks(self) -> str:
        """Return where each rank is now, with equal stacks shown once."""
        ranks = self._require_ranks()
        stacks = ranks.owner.run(ranks.poll(ranks.state.alive, requests.Stack(), 2 * _QUICK_ANSWER_SECONDS))
        state = ranks.state
        return hangs.fold_stacks(
            {rank: ["dead"] if rank in state.dead else stacks.get(rank) for rank in range(state.size)}
        )

    def logs(self) -> str:
        """Return the latest launcher's output, and the events of every start so far."""
        ranks, events = self._coordinator.ranks, self._log.text()
        if not events:
            self._require_ranks()
        system = f"ezpz_nb {ezpz_nb.__version__}, Python {platform.python_version()}, {platform.platform()}"
        launcher = f"{ranks.transport.report()}\n\n" if ranks.state.size else ""
        return f"{launcher}Events ({system}):\n{events}"

    def _forget_ended_job(self) -> None:
        """So that a start gets a new one."""
        self._require_touch()
        if self._nodes.has_ended():
            self._stop_ranks()

    def _require_touch(self) -> None:
        if self._is_cut_off():
            raise UsageError(
                "The kept ranks go on, but the connection to their job was lost: use Cluster.attach()."
            )

    def _is_cut_off(self) -> bool:
        """Whether kept ranks may be going on in a job that this kernel lost touch with."""
        is_kept = self._settings.keep and self._coordinator.ranks.state.phase == "running"
        return bool(is_kept) and self._nodes.goes_on_unreached()

    def _let_go(self) -> None:
        """Leave kept ranks to their caretaker."""
        ranks = self._coordinator.ranks
        atexit.unregister(self._at_exit)
        self._log.keep_in(None)
        ranks.owner.call(ranks.disconnect)
        self._nodes.leave()

    def _stop_ranks(self) -> None:
        coordinator, ranks = self._coordinator, self._coordinator.ranks
        if ranks.state.phase != "running":
            return
        atexit.unregister(self._at_exit)
        if cell := coordinator.active:
            cell.reported = True
        self._expect_end()
        try:
            self._latest_runs()
            ranks.owner.run(coordinator.shut_down())
        finally:
            ranks.owner.post(ranks.change.stopped)
            ranks.transport.end()
            ranks.owner.call(ranks.disconnect)
        for file in self._runs.lose_unwritten():
            current_output().write(describe_problem(file), "stderr")

    def _expect_end(self) -> None:
        """The ranks are about to be ended, so their cell must not say that its variables are kept."""
        if cell := self._coordinator.active:
            cell.loses_variables = True

    def _restart(self, settings: Settings, keep_variables: bool) -> None:
        def replace() -> Ranks:
            self._nodes.renew(settings, vacate=self._stop_ranks)
            self._start(settings)
            return self._coordinator.ranks

        self._require_touch()
        self._nodes.check(settings)
        if not keep_variables:
            replace()
            return
        ranks = self._require_ranks()
        size, old = self._nodes.count_ranks(settings), self._settings
        is_alike = (
            settings.launch == old.launch and old.job and settings.job and old.job.is_as_large(settings.job)
        )
        if size != ranks.state.size and not (size is None and is_alike):
            gives = f"give {size}" if size else "may give more or fewer"
            raise UsageError(
                f"--keep-variables needs as many ranks as before, and these flags {gives}: "
                f"add -n {ranks.state.size}. Nothing was changed."
            )
        self._end_running_cell()
        has_new_sizes = (settings.tp, settings.pp, settings.cp) != (old.tp, old.pp, old.cp)
        self._lineage.hand_over(ranks, replace, current_output(), has_new_sizes)

    def _end_running_cell(self) -> None:
        """A rank that is stuck is not waited for, since it can still be saved."""
        coordinator, ranks = self._coordinator, self._coordinator.ranks
        if cell := coordinator.active:
            cell.reported = True
            ranks.owner.post(partial(coordinator.interrupt, cell, unattended=True))
            ranks.owner.run(ranks.until(lambda: not ranks.state.in_cell, _INTERRUPT_SECONDS))

    def _repaired_ranks(self) -> Ranks:
        ranks = self._require_ranks()
        if not ranks.state.in_cell:
            ranks.owner.run(self._coordinator.repair(current_output()))
        return ranks

    def _require_ranks(self) -> Ranks:
        ranks = self._coordinator.ranks
        if ranks.state.phase != "running":
            how = "%ezpz_cluster start" if current_shell() else "Cluster.start()"
            if own := kept.all_ours():
                raise UsageError(own[-1].invitation(own))
            raise UsageError(f"No cluster is running: start one with {how}.\n{kept.mention()}".strip())
        return ranks

    def _latest_runs(self) -> SeenRuns:
        """Have rank 0 write the rows that a full disk has held back, and learn what came of it."""
        ranks = self._coordinator.ranks

        async def catch_up() -> None:
            request = requests.CollectMetrics([], _WRITE_SECONDS)
            self._runs.update((await ranks.poll([0], request, _WRITE_SECONDS + 1)).get(0, []))
            if 0 in ranks.state.dead and not isinstance(ranks.state.dead[0], Silent):
                self._runs.lose_unwritten()

        if self._runs.incomplete and ranks.state.phase == "running":
            ranks.owner.run(catch_up())
        return self._runs

    def _new_cell(self, **details: Any) -> Cell:
        output, shell = current_output(), current_shell()
        dashboard = CellDashboard(self._runs, output, self.status)
        return Cell(
            output, dashboard, shell.user_ns if shell else (), is_kept=bool(self._settings.keep), **details
        )

    def _new_ranks(self) -> Ranks:
        self._coordinator = Coordinator(Ranks(shared_owner(), self._log), self._coordinator.profile)
        return self._coordinator.ranks

    def _list_variables(self, patterns: Sequence[str] = ()) -> Listing:
        from ezpz_nb.session.inspection.variables import compare

        request = partial(requests.ListVariables, patterns=list(patterns))
        return compare(asking.ask_all(self._require_ranks(), request), patterns)

    def _pull_one(self, text: str, wanted: Sequence[int] | None) -> list[Any]:
        expression = None if text.isidentifier() else text
        return [values[text] for values in self._pull([text], wanted, None, expression)]

    def _pull(
        self,
        names: list[str],
        wanted: Sequence[int] | None,
        into: dict[str, Any] | None = None,
        expression: str | None = None,
    ) -> list[dict[str, Any]]:
        ranks = self._require_ranks()
        chosen = choose_ranks(ranks, wanted)
        try:
            return pulling.pull(self._repaired_ranks(), names, chosen, into, wanted is None, expression)
        except KeyboardInterrupt:
            raise exchange.stopped() from None

    def _start(self, settings: Settings) -> None:
        ranks = self._new_ranks()

        def adopt() -> None:
            if settings.keep:
                ClusterDir(ranks.transport.directory).note_notebook(kept.this_notebook())
            self._adopt(ranks, settings)

        Start(ranks, self._nodes, settings, current_output()).run(adopt)

    def _attach(self, name: str | None, to_end_it: bool = False) -> None:
        chosen = kept.choose(name)
        folder, head = chosen.folder, self._nodes.take_over(chosen, to_end_it)
        if head is None:  # it has no ranks yet, or they are out of reach and about to be ended
            if not to_end_it:
                self._start(chosen.settings)
            return
        ranks, cell, output = self._new_ranks(), self._new_cell(), current_output()
        try:
            settings, greetings = attaching.attach(ranks, folder, head, Notice(output).show)
        except BaseException:
            self._nodes.leave()
            raise
        folder.note_notebook(kept.this_notebook())
        name, unattended = folder.path.name, Unattended(folder.path)
        self._log.inherit(folder.path)
        self._log.add("cluster", f"attached to {name}, which has {settings.describe()}")
        if not to_end_it:
            output.write(f"Attached to {name}, with the variables of {name_ranks(ranks.state.alive)}.\n")
        if missed := unattended.take_text():
            output.write(missed)
        error = unattended.take_error()
        if self._follow(ranks, cell, settings, greetings):
            if not any(each["busy"] for each in greetings.values()):  # only the telling of its end is left
                ranks.owner.run(ranks.until(lambda: cell.outcome, _WRITE_SECONDS))
        elif error:
            cell.outcome, self._background = error, cell
        if self._background is cell and not to_end_it:
            cell.reported = cell.outcome is not None
            output.write(
                f"Its last cell {kept.fate_of(cell.outcome)}: %ezpz_cluster wait gives the outcome.\n"
            )

    def _follow(
        self, ranks: Ranks, cell: Cell, settings: Settings, greetings: Mapping[int, Greeting]
    ) -> bool:
        """Go on from where an earlier kernel left off, and say whether its last cell is unfinished."""
        if unfinished := ranks.owner.call(lambda: self._coordinator.take_over(cell, greetings)):
            self._background = cell
        self._adopt(ranks, settings)
        return unfinished

    def _adopt(self, ranks: Ranks, settings: Settings) -> None:
        self._settings = settings
        self._log.keep_in(ranks.transport.directory if settings.keep else None)
        self._lineage.begin(ranks)
        Autosaver(self._coordinator, self._lineage, settings, current_output())
        atexit.register(self._at_exit, os.getpid())

        def find_job_end() -> None:
            with contextlib.suppress(EzpzError):
                ranks.owner.post(partial(ranks.change.job_end_found, ranks.transport.job_end()))

        threading.Thread(target=find_job_end, daemon=True).start()  # the scheduler may take seconds

    def _at_exit(self, owner: int) -> None:
        latest = self._coordinator.latest
        if os.getpid() != owner:
            return
        self._log.write()
        if not self._settings.keep:
            self.stop()
        elif latest and time.time() - (latest.cell.stopped_at or 0) < _INTERRUPT_SECONDS:
            # On a slow host, the interrupt before a restart can pass for Stop.
            Unattended(self._coordinator.ranks.transport.directory).keep_stop(latest.cell.outcome)
