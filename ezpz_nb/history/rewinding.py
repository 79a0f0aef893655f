"""Takes runs of metrics back to the point from which a cell goes on, so that they have each step once."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ezpz_nb.history import run
from ezpz_nb.history.automatic import AutomaticRun, Current
from ezpz_nb.history.pipeline.service import service
from ezpz_nb.history.run import History
from ezpz_nb.history.steps import Steps
from ezpz_nb.history.storage.repeats import Repeated

StepStates = dict[str, dict[str, Any]]  # by the key of each run


def _histories() -> list[History]:
    return [each for each in list(run.living.values()) if "_stream" in vars(each)]


def step_states() -> StepStates:
    return {history._stream.key: history._steps.state() for history in _histories()}


@dataclass
class RunsPosition:
    """Where this rank's runs stood at a resume point. Snapshots store these fields by name.

    Keys here always name their cluster, since another one numbers its cells afresh.
    """

    prefix: str  # of the keys of the cell's runs
    count_by_site: dict[str, int]
    default: History | None
    steps: StepStates
    rows_since: dict[str, int]  # that were logged between the point and `cut_at`
    cut_at: float
    automatic: AutomaticRun | None = None
    axes: dict[str, Any] | None = None  # these are set only in a snapshot

    @classmethod
    def at(cls, states: StepStates | None) -> RunsPosition:
        """`states` are those of an earlier moment in this cell, or None for now."""
        now = step_states()
        then = now if states is None else {key: states.get(key) or Steps().state() for key in now}
        return cls(
            service.with_cluster(service.prefix),
            dict(service.count_by_site),
            run.current_default(),
            {service.with_cluster(key): state for key, state in then.items()},
            {service.with_cluster(key): now[key]["rows"] - then[key]["rows"] for key in now},
            time.time(),
            Current.run,
        )

    def __getstate__(self) -> dict[str, Any]:
        service.flush()
        axes = {service.with_cluster(each._stream.key): each._stream.axes for each in _histories()}
        return {**vars(self), "axes": {key: axes.get(key) for key in self.steps}}

    def repeated_rows(self) -> dict[str, Any]:
        """After a restore, all that was logged after the snapshot is logged again too."""
        is_restored = self.axes is not None
        return {
            key: Repeated(self.cut_at, count, is_restored)
            for key, count in self.rows_since.items()
            if count or is_restored
        }

    def rewind(self) -> None:
        """Take this rank's Histories back. The rank that writes a file calls `remove_rows` too."""
        service.flush()
        repeated = self.repeated_rows()
        for history in _histories():
            stream = history._stream
            key = service.with_cluster(stream.key)
            if key not in repeated:
                continue
            history._steps.set_state(self.steps[key])
            stream.axes = stream.axes if self.axes is None else self.axes[key]
            stream.is_rewound = True
            stream.remove_stored_rows(repeated[key])
        self.rows_since = dict.fromkeys(self.rows_since, 0)
        self.axes = None

    def go_on(self) -> None:
        """Have the running cell log to these runs."""
        service.count_by_site = Counter(self.count_by_site)
        run.set_default(self.default)
        if self.automatic is not None:
            Current.run = self.automatic
            if self.automatic.is_replaced:  # rank 0 may be a new process
                self.automatic.give_way()


def remove_rows(by_rank: Mapping[int, Mapping[str, Any]]) -> None:
    """Take rows out of the files that this rank writes. `by_rank` has each rank's `repeated_rows`."""
    by_run: dict[str, dict[int, Repeated]] = {}
    for rank, own in by_rank.items():
        for key, repeated in own.items():
            by_run.setdefault(service.without_cluster(key), {})[rank] = Repeated(*repeated)
    for key, ranks in by_run.items():
        service.gatherer.remove_rows(key, ranks)
