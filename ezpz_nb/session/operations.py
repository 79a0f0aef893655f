"""All that can be asked of a cluster, as data. `Cluster.execute` passes each through its wrappers.

To add one, write its class here and a method of Cluster that executes it. Then say in `batch/journal.py`
whether the journal records it: until then, a notebook that was submitted with --requeue refuses it.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Optional, TypeVar

import ezpz_nb
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import CellError, CellInterrupted
from ezpz_nb.session import arguments, life_cycle, restarting, resuming, stopping
from ezpz_nb.session.execution import exchange, pulling, waiting
from ezpz_nb.session.execution.cell import Cell, CellResult
from ezpz_nb.session.execution.coordinator import choose_ranks
from ezpz_nb.session.faults import hangs
from ezpz_nb.session.inspection import asking
from ezpz_nb.session.metrics.dashboard import SeenRuns
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.session import Session
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot

if TYPE_CHECKING:
    from ezpz_nb.views.variables import Listing

Result = TypeVar("Result")
_STACK_SECONDS = 2.0


class Operation(Generic[Result]):
    needs_ranks = True  # whether it fails unless ranks are running

    def apply(self, session: Session) -> Result:
        raise NotImplementedError


@dataclass(frozen=True)
class StartRanks(Operation[None]):
    """Without `settings`, any running ranks serve. With them, running ranks must match and be healthy."""

    needs_ranks = False
    settings: Settings | None = None
    take_back: bool = False  # first attach to this notebook's kept cluster, if it has one

    def apply(self, session: Session) -> None:
        with session.life_cycle_lock:
            if self.settings:
                life_cycle.start_with(session, self.settings, self.take_back)
            else:
                life_cycle.start(session)


@dataclass(frozen=True)
class StopRanks(Operation[None]):
    needs_ranks = False
    report: bool = False  # as the magic does: say what was stopped, be it this notebook's kept cluster

    def apply(self, session: Session) -> None:
        with session.life_cycle_lock:
            if self.report:
                life_cycle.stop_and_report(session)
            else:
                stopping.stop(session)


@dataclass(frozen=True)
class RestartRanks(Operation[None]):
    settings: Settings | None = None  # None for the present ones
    keep_variables: bool = False
    take_back: bool = False  # as for StartRanks

    @property
    def needs_ranks(self) -> bool:  # type: ignore[override]
        return self.keep_variables

    def apply(self, session: Session) -> None:
        with session.life_cycle_lock:
            life_cycle.restart(session, self.settings, self.keep_variables, self.take_back)


@dataclass(frozen=True)
class AttachRanks(Operation[None]):
    needs_ranks = False
    name: str | None = None

    def apply(self, session: Session) -> None:
        with session.life_cycle_lock:
            life_cycle.attach(session, self.name)


@dataclass(frozen=True)
class ReadSettings(Operation[Settings]):
    """Return the settings that `%ezpz_cluster restart` would begin from."""

    needs_ranks = False

    def apply(self, session: Session) -> Settings:
        with session.life_cycle_lock:
            return life_cycle.settings_for_restart(session)


@dataclass(frozen=True)
class DescribeStart(Operation[str]):
    """Return what `--dry-run` shows."""

    needs_ranks = False
    settings: Settings

    def apply(self, session: Session) -> str:
        return session.nodes.describe(session.nodes.complete(self.settings))


@dataclass(frozen=True)
class RunCell(Operation[Optional[CellResult]]):
    source: str
    ranks: str | Iterable[int] | None = None
    timeout: float | None = None
    profile: str | None = None
    background: bool = False
    find_nan: bool = False

    def apply(self, session: Session) -> CellResult | None:
        session.require_ranks()
        return _run(session, session.new_cell(**vars(self)))


@dataclass(frozen=True)
class ResumeCell(Operation[Optional[CellResult]]):
    number: int | None = None  # of the cell to go on with, or None for the latest that was cut off
    timeout: float | None = None
    profile: str | None = None
    background: bool = False
    find_nan: bool = False

    def apply(self, session: Session) -> CellResult | None:
        flags = {name: value for name, value in vars(self).items() if name != "number"}
        session.new_cell(**flags)  # this refuses a bad flag before anything has changed
        ready = resuming.prepare(session, self.number)
        cell = session.new_cell(**flags)
        ready.apply_to(cell)
        return _run(session, cell)


def _run(session: Session, cell: Cell) -> CellResult | None:
    coordinator = session.coordinator
    cell.dashboard.finds_nan = cell.find_nan
    state = session.ranks.state
    if state.snapshot and not cell.goes_on and session.snapshots.saved_activity == state.activity:
        cell.snapshot_before = state.snapshot.files
    try:
        return waiting.submit(coordinator, cell)
    except CellError:
        if not (successor := restarting.go_on_after_death(session, cell, background=False)):
            raise
    finally:
        if coordinator.accepted(cell) and not cell.reported:  # also when a second Stop left it running
            session.background = cell
    return _attend(session, successor)


def _attend(session: Session, cell: Cell) -> CellResult:
    """Wait for a cell, through all its restarts."""
    while True:
        try:
            return waiting.attend(session.coordinator, cell)
        except CellError:
            if not (successor := restarting.go_on_after_death(session, cell, background=False)):
                raise
            cell = successor
        finally:
            session.background = None if cell.outcome else cell


@dataclass(frozen=True)
class WaitForCell(Operation[Optional[CellResult]]):
    def apply(self, session: Session) -> CellResult | None:
        cell = session.coordinator.active or session.background
        if cell is None:
            session.require_ranks()
            return None
        return _attend(session, cell)


@dataclass(frozen=True)
class InterruptCell(Operation[None]):
    def apply(self, session: Session) -> None:
        ranks = session.require_ranks()
        coordinator = session.coordinator
        ranks.owner.post(partial(coordinator.interrupt, coordinator.active, unattended=True))
        try:
            WaitForCell().apply(session)
        except CellInterrupted as stopped:
            if ranks.state.stuck:
                raise
            current_output().write(f"{stopped}\n")


@dataclass(frozen=True)
class TakeBackgroundFailure(Operation[Optional[Exception]]):
    """Return, once, the error of a background cell that nobody has waited for."""

    needs_ranks = False

    def apply(self, session: Session) -> Exception | None:
        cell = session.background
        if cell and isinstance(cell.outcome, Exception) and not cell.reported and not cell.awaits_restart:
            cell.reported = True
            return cell.outcome
        return None


@dataclass(frozen=True)
class PushVariables(Operation[None]):
    values: Mapping[str, Any]

    def apply(self, session: Session) -> None:
        ranks = session.require_ranks()
        choose_ranks(ranks, ranks.state.free or None)  # if no rank is free, this raises with the reason
        exchange.push(ranks, self.values, current_output())


@dataclass(frozen=True)
class PullVariables(Operation[list[dict[str, Any]]]):
    names: list[str]
    ranks: list[int] | None  # None for all: each variable in `into` then becomes a list by rank
    expression: str | None = None  # gives the value of the one name
    into: dict[str, Any] | None = None  # the namespace in which to set the names

    def apply(self, session: Session) -> list[dict[str, Any]]:
        chosen = choose_ranks(session.require_ranks(), self.ranks)
        from_all = self.ranks is None
        try:
            return pulling.pull(
                session.repaired_ranks(), self.names, chosen, self.into, from_all, self.expression
            )
        except KeyboardInterrupt:
            raise exchange.stopped() from None


@dataclass(frozen=True)
class CompareVariables(Operation[Any]):
    patterns: Sequence[str] = ()

    def apply(self, session: Session) -> Any:
        listing = list_variables(session, self.patterns)
        from ezpz_nb.session.inspection.frame import VariableTable  # pandas is slow to import

        return VariableTable.of(listing)


def list_variables(session: Session, patterns: Sequence[str] = ()) -> Listing:
    from ezpz_nb.session.inspection.variables import compare

    request = partial(requests.ListVariables, patterns=list(patterns))
    return compare(asking.ask_all(session.require_ranks(), request), patterns)


@dataclass(frozen=True)
class InspectValue(Operation[Any]):
    expression: str

    def apply(self, session: Session) -> Any:
        from ezpz_nb.session.inspection import models, result

        source = arguments.checked_expression(self.expression, "%ezpz_inspect")
        answers = asking.ask_all(session.require_ranks(), partial(requests.Describe, expression=source))
        return result.Inspection(models.merge(source, answers))


@dataclass(frozen=True)
class SaveSnapshot(Operation[Snapshot]):
    path: folders.Where | None = None

    def apply(self, session: Session) -> Snapshot:
        return session.snapshots.save(session.repaired_ranks(), self.path, current_output())


@dataclass(frozen=True)
class RestoreSnapshot(Operation[Snapshot]):
    path: folders.Where | None = None
    only: tuple[str, ...] = ()
    into: bool = False

    def apply(self, session: Session) -> Snapshot:
        ranks = session.repaired_ranks()
        if self.path is None:
            snapshot = session.snapshots.default_to_restore(bool(session.settings.autosave), self.into)
        else:
            snapshot = folders.find(self.path)
        if self.into:
            session.snapshots.restore_into(ranks, snapshot, self.only, current_output())
        elif self.only:
            session.snapshots.restore_only(ranks, snapshot, self.only, current_output())
        else:
            session.snapshots.restore(ranks, snapshot, current_output())
        return snapshot


@dataclass(frozen=True)
class ListSnapshots(Operation[list[Snapshot]]):
    needs_ranks = False

    def apply(self, session: Session) -> list[Snapshot]:
        return session.snapshots.listed()


@dataclass(frozen=True)
class ReadMetrics(Operation[Any]):
    """Return what `read` makes of this cluster's runs, once their files are up to date."""

    needs_ranks = False
    read: Callable[[SeenRuns], Any]

    def apply(self, session: Session) -> Any:
        session.flush_metrics()
        return self.read(session.runs)


@dataclass(frozen=True)
class ReadStacks(Operation[str]):
    def apply(self, session: Session) -> str:
        ranks = session.require_ranks()
        answers = ranks.owner.run(ranks.poll(ranks.state.alive, requests.Stack(), _STACK_SECONDS))
        state = ranks.state
        stacks = {rank: ["dead"] if rank in state.dead else answers.get(rank) for rank in range(state.size)}
        return hangs.fold_stacks(stacks)


@dataclass(frozen=True)
class ReadLogs(Operation[str]):
    def apply(self, session: Session) -> str:
        ranks = session.ranks
        events = session.log.text()
        if not events:
            session.require_ranks()  # nothing was ever started, and this says how to start
        system = f"ezpz_nb {ezpz_nb.__version__}, Python {platform.python_version()}, {platform.platform()}"
        launcher = f"{ranks.transport.report()}\n\n" if ranks.state.size else ""
        return f"{launcher}Events ({system}):\n{events}"
