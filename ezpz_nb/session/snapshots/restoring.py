"""Has the ranks load a snapshot, all of them or none. It runs on the caller's thread."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import Restored
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.faults.repair import repair_if_due
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.state import PendingRepair
from ezpz_nb.session.snapshots import work
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot

_HELLO_SECONDS = 30.0


class Outcome(NamedTuple):
    notes: list[str]  # what the user should know
    not_restored: list[str]  # the variables that are in the snapshot, and did not come back
    is_everything: bool  # every rank has all that it had


def check(snapshot: Snapshot, size: int) -> None:
    if snapshot.ranks != size:
        raise UsageError(
            f"{folders.shown(snapshot.path)} is of {snapshot.ranks} rank(s), and the cluster has {size}: "
            f"start one with -n {snapshot.ranks}, or read its tensors with ezpz_nb.read_snapshot."
        )
    snapshot.check_files()


def restore(ranks: Ranks, snapshot: Snapshot, notice: Notice, keeps_parallel_sizes: bool = False) -> Outcome:
    state = ranks.state
    check(snapshot, state.size)
    if state.dead or state.stuck or state.lost_collectives:
        raise UsageError("A restore takes working ranks: run %ezpz_cluster restart first.")
    everyone, earlier = range(state.size), _earlier(snapshot)
    with exchange.at_one_step(ranks, everyone), exchange.job(ranks, requests.EndSnapshot) as job:
        opening = requests.OpenSnapshot(job, str(snapshot.path), str(earlier.path) if earlier else None)
        missing = work.ask_each(ranks, dict.fromkeys(everyone, opening), notice, "Opening the snapshot")
        groups = sorted({group[0]: group for own in missing.values() for group in own}.values(), key=_age)
        loaded = work.ask_each(
            ranks, dict.fromkeys(everyone, requests.LoadSnapshot(groups)), notice, "Restoring"
        )
        unsaved = {rank: each["unsaved"] for rank, each in loaded.items()}
        failed = {rank: each["failed"] for rank, each in loaded.items()}
        failures = [
            *work.name_failures("Not saved:", unsaved, state.size - len(snapshot.stand_ins)),
            *work.name_failures("Not restored:", failed, state.size),
        ]
        left_out = _leave_out_on_all_ranks(ranks, snapshot, loaded, failures)
        commit = requests.CommitSnapshot(keeps_parallel_sizes)
        exchange.commit(ranks, commit, "The variables had been loaded already, and are set.")
    ranks.log.add("cluster", f"restored {snapshot.describe()}")
    # Those that no rank had back in any case have been named already.
    alike = set.intersection(
        *({*each["unsaved"], *each["failed"], *each["lost"]} for each in loaded.values())
    )
    if others := sorted(left_out - alike):
        failures.append(f"So that the ranks stay alike, none of them has got {work.listed(others)}.")
    notes = [*_other_versions(ranks, snapshot), *failures, *_describe_stand_ins(snapshot, earlier, loaded)]
    if state.in_cell:
        notes.append(
            "The running cell finds the restored values by name. Its functions may hold the old ones."
        )
    elif snapshot.after_fault and state.recovers:
        pending = PendingRepair(frozenset(), True, everyone, frozenset(map(int, snapshot.stand_ins)))
        ranks.owner.call(lambda: ranks.change.repair_needed(pending))
        notes += ranks.owner.run(repair_if_due(ranks))
    not_restored = sorted({*others, *(name for each in failed.values() for name in each)})
    return Outcome(notes, not_restored, not failures and not any(each["lost"] for each in loaded.values()))


def _leave_out_on_all_ranks(
    ranks: Ranks, snapshot: Snapshot, loaded: Mapping[int, Restored], failures: list[str]
) -> set[str]:
    """What one rank cannot have back, none gets. Raise if the ranks would keep a newer model in its place."""
    own = (each for rank, each in loaded.items() if str(rank) not in snapshot.stand_ins)
    names, agreed = {name for each in own for name in (*each["failed"], *each["lost_tensors"])}, set[str]()
    while names != agreed:
        agreed, request = names, requests.LeaveOut(sorted(names))
        answers = work.ask_each(ranks, dict.fromkeys(loaded, request), None, "Restoring").values()
        names = {name for each in answers for name in each["names"]}
        in_use = sorted({name for each in answers for name in each["in_use"]})
        if names == agreed and in_use and any(each["has_tensors"] for each in answers):
            problem = (
                f"Nothing was restored: {work.listed(in_use)} would stay as now, while the other variables "
                "went back. Mend the cause, or run %ezpz_cluster restart first to restore the rest."
            )
            raise UsageError("\n".join([problem, *failures]))
    return names


def _earlier(snapshot: Snapshot) -> Snapshot | None:
    try:
        earlier = folders.read(Path(snapshot.earlier)) if snapshot.earlier else None
        if earlier:
            earlier.check_files()
    except UsageError:  # its variables are then named as lost
        return None
    if earlier and snapshot.earlier_files is None:  # version 1
        return earlier if earlier.cluster == snapshot.cluster else None
    return earlier if earlier and earlier.files == snapshot.earlier_files else None


def _age(group: list) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", group[0])]


def _other_versions(ranks: Ranks, snapshot: Snapshot) -> Iterator[str]:
    reply = ranks.owner.run(ranks.call([0], requests.Hello(), _HELLO_SECONDS))[0]
    now = {"torch": reply["torch"], "Python": reply["python"]}
    for name, then in (("torch", snapshot.torch), ("Python", snapshot.python)):
        if then != now[name]:
            yield (
                f"The snapshot was saved with {name} {then}, and the ranks have {now[name]}. If an object "
                "misbehaves, build it again and load its tensors from ezpz_nb.read_snapshot."
            )


def _describe_stand_ins(
    snapshot: Snapshot, earlier: Snapshot | None, loaded: Mapping[int, Restored]
) -> Iterator[str]:
    alike: dict[tuple[int, str, str], list[int]] = {}
    for rank, peer in snapshot.stand_ins.items():
        own = loaded[int(rank)]
        alike.setdefault((peer, work.listed(own["older"]), work.listed(own["lost"])), []).append(int(rank))
    for (peer, older, lost), ranks in alike.items():
        yield f"{name_ranks(ranks).capitalize()} got code and replicated training state from rank {peer}."
        if older and earlier:
            yield f"  As they were in {earlier.describe()}: {older}."
        if lost:
            yield f"  Lost there, since a peer's may have differed: {lost}."
