"""`restore --into`: has all ranks load named state into their present objects, or none of them."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.replies import IntoPlan
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.snapshots import work
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot

_MOST_NAMES = 12  # in one line
_MOST_CELLS = 12


class Report(NamedTuple):
    headline: str
    details: list[str]
    warnings: list[str]


def load(ranks: Ranks, snapshot: Snapshot, only: Sequence[str], notice: Notice) -> Report:
    _require_names(snapshot)
    work.require_working_ranks(ranks)
    everyone = range(ranks.state.size)
    with exchange.at_one_step(ranks, everyone), exchange.job(ranks, requests.EndSnapshot) as job:
        planning = requests.PlanInto(job, str(snapshot.path), list(only))
        plans = work.ask_each(ranks, dict.fromkeys(everyone, planning), notice, "Opening the snapshot")
        loaded = list(dict.fromkeys(name for plan in plans.values() for name in plan["loaded"]))
        _require_fit(snapshot, plans, loaded, only)
        work.ask_each(ranks, dict.fromkeys(everyone, requests.ReadInto()), notice, "Restoring")
        exchange.commit(
            ranks, requests.CommitSnapshot(True), "The state had been read already, and is loaded."
        )
    ranks.log.add("cluster", f"loaded {snapshot.describe()} into the present variables")
    return _report(snapshot, plans, loaded)


def _require_names(snapshot: Snapshot) -> None:
    snapshot.check_files()
    if snapshot.differing is None:
        raise UsageError(
            f"{folders.shown(snapshot.path)} is of an earlier ezpz_nb, which stored only tensors by name. "
            f"Restore it on {snapshot.ranks} rank(s) and save again, or use ezpz_nb.read_snapshot."
        )


def _require_fit(
    snapshot: Snapshot, plans: Mapping[int, IntoPlan], loaded: list[str], only: Sequence[str]
) -> None:
    refused = {rank: plan["refused"] for rank, plan in plans.items()}
    if lines := work.name_failures("Nothing was loaded, because these do not fit:", refused, len(plans)):
        remedy = "Build them as they were, or name the variables to load with --only."
        raise UsageError("\n".join([*lines, remedy, *_cells_that_made(snapshot)]))
    variables = {name.removeprefix("vars(").partition(".")[0].removesuffix(")") for name in loaded}
    missing = [name for name in only if name not in variables]
    if missing or not loaded or all(plan["lacks_model"] for plan in plans.values()):
        what = work.listed(missing) if missing else "any model that the ranks have"
        problem = (
            f"Nothing was loaded: {snapshot.describe()} has no state for {what}. Build the model and its "
            "optimizer first, under the names that they had."
        )
        raise UsageError("\n".join([problem, *_left(plans), *_cells_that_made(snapshot)]))


def _report(snapshot: Snapshot, plans: Mapping[int, IntoPlan], loaded: list[str]) -> Report:
    size = len(plans)
    sizes = "" if size == snapshot.ranks else f", from {snapshot.ranks} rank(s) to {size}"
    details = []
    if stays := plans[0]["stays"]:
        values = [f"{name} = {value}" for name, value in stays.items()]
        details.append(f"These differ in the snapshot, and stay as the set-up made them: {_some(values)}.")
    details += _left(plans)
    details.append(
        "Random generators are not restored, so dropout and shuffling differ from an unbroken run's."
    )
    if snapshot.cut_off and snapshot.can_go_on_with(None):
        details.append(
            f"%ezpz_resume goes on with In[{snapshot.cut_off['number']}], if its loops are its own."
        )
    fresh = list(dict.fromkeys(name for plan in plans.values() for name in plan["fresh"]))
    warnings = [f"The snapshot has nothing for these, so they start afresh: {_some(fresh)}."] if fresh else []
    return Report(f"Loaded {snapshot.describe()}{sizes}: {work.listed(loaded)}.", details, warnings)


def _left(plans: Mapping[int, IntoPlan]) -> Iterator[str]:
    by_reason: dict[str, dict[str, None]] = {}
    for plan in plans.values():
        for name, reason in plan["left"].items():
            by_reason.setdefault(reason, {})[name] = None
    for reason, names in by_reason.items():
        yield f"Left in the snapshot, since {reason}: {_some(list(names))}."


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return work.listed(names[:_MOST_NAMES]) + more


def command(snapshot: Snapshot) -> str:
    return f"%ezpz_cluster restore {shlex.quote(folders.shown(snapshot.path))} --into"


def advice(snapshot: Snapshot) -> list[str]:
    """Return the lines that end the message of a restore which cannot bring the objects back."""
    if snapshot.differing is None:
        return ["ezpz_nb.read_snapshot reads its tensors."]
    how = f"To go on with training, build the model and its optimizer again, and then run {command(snapshot)}"
    return [*_cells_that_made(snapshot), how]


def _cells_that_made(snapshot: Snapshot) -> list[str]:
    by_cell: dict[str, list[str]] = {}
    saver = snapshot.stand_ins.get("0", 0)
    with contextlib.suppress(UsageError):
        index = folders.read_json(snapshot.folder / folders.index_file(saver))
        for name, cell in index["made_in"].items():
            by_cell.setdefault(cell, []).append(name)
        # If there are many cells, those that made the training state matter most.
        trained = {name.partition(".")[0] for name in (*index["weights"], *index["optimizers"])}
        chosen = sorted(by_cell, key=lambda cell: trained.isdisjoint(by_cell[cell]))[:_MOST_CELLS]
        by_cell = {cell: names for cell, names in by_cell.items() if cell in chosen}
    lines = [f"  {cell}: {_some(names)}" for cell, names in by_cell.items()]
    return ["These cells made the snapshot's variables:", *lines] if lines else []
