"""Ranks whose variables last from one piece of code to the next. The magics are thin over this."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers.request import JOB_FLAGS, JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session import operations, restarting
from ezpz_nb.session.execution.cell import CellResult
from ezpz_nb.session.metrics.dashboard import SeenRuns
from ezpz_nb.session.operations import Operation, Result
from ezpz_nb.session.ranks.settings import Settings, default_autosave
from ezpz_nb.session.session import Session
from ezpz_nb.snapshot.folders import Snapshot

if TYPE_CHECKING:
    import pandas as pd

    from ezpz_nb.session.inspection.result import Inspection

Proceed = Callable[[Operation[Any]], Any]
Wrapper = Callable[[Proceed, Operation[Any]], Any]


class Cluster:
    """MPI ranks with torch.distributed ready.

        with Cluster(n=2) as cluster:
            cluster.run("x = rank + 1")
            cluster.pull("x", rank=1)

    The arguments are the flags of `%ezpz_cluster start`. `launch` takes `ppn`, `hostfile`, `hosts`,
    `launcher`, `launcher_args`, `interface`, `device`, `env`, `wrapper`, `start_timeout` and
    `spare_nodes`; and for a job, `nodes`, `time`, `account`, `queue`, `gpus_per_node` and `scheduler_args`.
    `autosave=False` is `--no-autosave`.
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
        autosave: float | None = None,
        final_save: bool = True,
        fork: bool = True,
        max_restarts: int | None = None,
        idle_timeout: float = 0.0,
        **launch: Any,
    ) -> None:
        job = JobRequest.from_flags(**{name: launch.pop(name, None) for name in JOB_FLAGS})
        options = LaunchOptions(n, **launch)
        self.session = Session(
            Settings(
                options,
                backend,
                tp,
                pp,
                cp,
                seed,
                keep,
                check_collectives,
                recovery,
                default_autosave() if autosave is None or autosave is True else autosave,
                final_save and autosave is not False,
                job,
                fork,
                max_restarts,
                idle_timeout,
            )
        )
        # Each is called as wrapper(proceed, operation), where `proceed` calls the next in the list.
        self.wrappers: list[Wrapper] = []

    def execute(self, operation: Operation[Result]) -> Result:
        """Pass an operation through the wrappers, and then apply it."""
        proceed: Proceed = self._apply
        for wrapper in reversed(self.wrappers):
            proceed = partial(wrapper, proceed)
        return proceed(operation)

    def _apply(self, operation: Operation[Result]) -> Result:
        try:
            with self.session.in_use() if operation.needs_ranks else contextlib.nullcontext():
                return operation.apply(self.session)
        finally:
            restarting.watch_background_cell(self.session)

    def __enter__(self) -> Cluster:
        try:
            return self.start()
        except BaseException:
            self.stop()  # a failed start does not give its job back
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Cluster:
        """Start the ranks, unless they are running. It returns with all of them ready, or raises."""
        self.execute(operations.StartRanks())
        return self

    def stop(self) -> None:
        """End the ranks and every process that they started. A job that was submitted is given back."""
        self.execute(operations.StopRanks())

    def restart(self, keep_variables: bool = False) -> Cluster:
        """Replace the ranks with new ones, whatever state they are in."""
        self.execute(operations.RestartRanks(keep_variables=keep_variables))
        return self

    @classmethod
    def attach(cls, name: str | None = None) -> Cluster:
        """Take over a cluster that was started with `keep` and has outlived its kernel."""
        cluster = cls()
        cluster.execute(operations.AttachRanks(name))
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
        return self.execute(operations.RunCell(source, ranks, timeout, profile, background, find_nan))

    def resume(
        self,
        number: int | None = None,
        *,
        timeout: float | None = None,
        profile: str | None = None,
        background: bool = False,
        find_nan: bool = False,
    ) -> CellResult | None:
        """Go on with the cell that was cut off, from where it was. `number` chooses an earlier cell.

        This replaces dead or stuck ranks, and on new ranks first restores this notebook's latest snapshot.
        """
        return self.execute(operations.ResumeCell(number, timeout, profile, background, find_nan))

    def wait(self) -> CellResult | None:
        """Wait for the latest background cell, and raise its error even if it failed earlier."""
        return self.execute(operations.WaitForCell())

    def interrupt(self) -> None:
        """End the background cell as Stop would. Raise only if that cost more than the rest of the cell."""
        self.execute(operations.InterruptCell())

    def debug(self, rank: int | None = None) -> None:
        """Open the post-mortem debugger on a rank, by default the one that failed last."""
        if rank is None:
            rank = self.session.coordinator.failed_rank
        if rank is None:
            raise UsageError("No cell has failed on the ranks, so there is nothing to debug.")
        self.run("get_ipython().post_mortem()", ranks=[rank])

    def push(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set variables on every rank."""
        self.execute(operations.PushVariables({**(variables or {}), **more}))

    def pull(self, name: str, rank: int = 0) -> Any:
        """Return a rank's variable, or an expression's value: on the CPU, unwrapped, and whole if sharded."""
        return self._pull(name, [rank])[0]

    def pull_all(self, name: str) -> list[Any]:
        """Return a variable or an expression's value from every rank, as a list by rank."""
        return self._pull(name, None)

    def _pull(self, text: str, ranks: list[int] | None) -> list[Any]:
        expression = None if text.isidentifier() else text
        by_rank = self.execute(operations.PullVariables([text], ranks, expression))
        return [values[text] for values in by_rank]

    def whos(self, *patterns: str) -> pd.DataFrame:
        """Return the ranks' variables, or those that match, with whether each is the same on all of them."""
        return self.execute(operations.CompareVariables(patterns))

    def inspect(self, expression: str) -> Inspection:
        """Describe a model, an optimizer, a state dict or a tensor across the ranks."""
        return self.execute(operations.InspectValue(expression))

    def save(self, path: str | os.PathLike[str] | None = None) -> Snapshot:
        """Write every rank's variables to a folder, by default a new one in `outputs/snapshots`."""
        return self.execute(operations.SaveSnapshot(path))

    def restore(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        only: str | Iterable[str] | None = None,
        into: bool = False,
    ) -> Snapshot:
        """Set the ranks' variables from a snapshot, by default this notebook's latest.

        `only` names the variables to take, with what is tied to them. With `into`, the training state is
        loaded into the objects that the ranks have now, on any number of ranks.
        """
        names = [only] if isinstance(only, str) else list(only or ())
        if only is not None and not (names and all(str(name).isidentifier() for name in names)):
            raise UsageError(
                f"--only takes the names of variables, such as `model opt`, and not {names}. "
                "A path goes before it."
            )
        return self.execute(operations.RestoreSnapshot(path, tuple(dict.fromkeys(names)), into))

    def snapshots(self) -> list[Snapshot]:
        """Return those in `outputs/snapshots`, and those saved or restored elsewhere; oldest first."""
        return self.execute(operations.ListSnapshots())

    def metrics(self, per_rank: bool = False, run: str | None = None) -> Any:
        """Return the latest run, or the named one, as a DataFrame."""
        from ezpz_nb.session.metrics.runs import find_run, read_table

        def read(runs: SeenRuns) -> Any:
            return read_table(find_run(runs, run)).frame(per_rank)

        return self.execute(operations.ReadMetrics(read))

    def stacks(self) -> str:
        """Return where each rank is now, with equal stacks shown once."""
        return self.execute(operations.ReadStacks())

    def logs(self) -> str:
        """Return the latest launcher's output, and the events of every start so far."""
        return self.execute(operations.ReadLogs())

    # The rest only read what the kernel knows, so they are no operations.

    @property
    def world_size(self) -> int:
        return self.session.require_ranks().state.size

    def profile(self) -> Any:
        """Return the latest profile."""
        if self.session.coordinator.profile is None:
            raise UsageError("There is no profile yet: run a cell with %%distributed --profile.")
        return self.session.coordinator.profile

    def status(self, refresh: bool = False) -> ClusterStatus:
        """Return the state of every rank. Memory may be seconds old, unless `refresh` asks them."""
        return self.session.status(refresh)
