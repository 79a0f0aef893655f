"""Has the ranks load a snapshot, all of them or none. It runs on the caller's thread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import Restored
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.faults.repair import repair_if_due
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.state import PendingRepair
from ezpz_nb.session.snapshots import into, work
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot

_HELLO_SECONDS = 30.0


class Outcome(NamedTuple):
    notes: list[str]  # what the user should know
    not_restored: list[str]  # the variables that are in the snapshot, and did not come back
    is_everything: bool  # every rank has all that it had
    names: list[str]  # with `only`, the variables that came back


def check(snapshot: Snapshot, size: int) -> None:
    if snapshot.ranks != size:
        problem = (
            f"{folders.shown(snapshot.path)} is of {snapshot.ranks} rank(s), and the cluster has {size}. "
            f"To have every variable back as it was, start one with -n {snapshot.ranks}."
        )
        raise UsageError("\n".join([problem, *into.advice(snapshot)]))
    snapshot.check_files()


def restore(
    ranks: Ranks,
    snapshot: Snapshot,
    notice: Notice,
    keeps_parallel_sizes: bool = False,
    only: Sequence[str] = (),
) -> Outcome:
    state = ranks.state
    check(snapshot, state.size)
    work.require_working_ranks(ranks)
    everyone, earlier = range(state.size), _earlier(snapshot)
    with exchange.at_one_step(ranks, everyone), exchange.job(ranks, requests.EndSnapshot) as job:
        opening = requests.OpenSnapshot(job, str(snapshot.path), str(earlier.path) if earlier else None)
        missing = work.ask_each(ranks, dict.fromkeys(everyone, opening), notice, "Opening the snapshot")
        by_key = {group[0]: group for own in missing.values() for group in own}
        groups = [by_key[key] for key in sorted(by_key, key=folders.age_of_group)]
        loading = requests.LoadSnapshot(groups, list(only))
        loaded = work.ask_each(ranks, dict.fromkeys(everyone, loading), notice, "Restoring")
        unsaved = {rank: each["unsaved"] for rank, each in loaded.items()}
        failed = {rank: each["failed"] for rank, each in loaded.items()}
        failures = [
            *work.name_failures("Not saved:", unsaved, state.size - len(snapshot.stand_ins)),
            *work.name_failures("Not restored:", failed, state.size),
        ]
        _require_all_of(only, snapshot, loaded, failures)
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
    if stale := list(dict.fromkeys(name for each in loaded.values() for name in each["stale"])):
        notes.append(
            f"These still hold the model or optimizer that was replaced, so make them again: "
            f"{work.listed(stale)}."
        )
    if any(each["lost_tensors"] or each["failed"] for each in loaded.values()) and not snapshot.stand_ins:
        notes += into.advice(snapshot)
    if state.in_cell:
        notes.append(
            "The running cell finds the restored values by name. Its functions may hold the old ones."
        )
    elif snapshot.after_fault and state.recovers:
        pending = PendingRepair(frozenset(), True, everyone, frozenset(map(int, snapshot.stand_ins)))
        ranks.owner.call(lambda: ranks.change.repair_needed(pending))
        notes += ranks.owner.run(repair_if_due(ranks))
    not_restored = sorted({*others, *(name for each in failed.values() for name in each)})
    is_everything = not failures and not any(each["lost"] for each in loaded.values())
    names = list(dict.fromkeys(name for each in loaded.values() for name in each["names"]))
    return Outcome(notes, not_restored, is_everything, names)


def _require_all_of(
    only: Sequence[str], snapshot: Snapshot, loaded: Mapping[int, Restored], failures: list[str]
) -> None:
    found = {name for each in loaded.values() for name in each["names"]}
    failed = {name for each in loaded.values() for name in (*each["failed"], *each["unsaved"])}
    if missing := [name for name in only if name not in found and name not in failed]:
        raise UsageError(
            f"Nothing was restored: {snapshot.describe()} has no variable {work.listed(missing)}."
        )
    if only and (not failed.isdisjoint(only) or any(each["failed"] for each in loaded.values())):
        raise UsageError("\n".join(["Nothing was restored.", *failures, *into.advice(snapshot)]))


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
            raise UsageError("\n".join([problem, *failures, *into.advice(snapshot)]))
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


def _other_versions(ranks: Ranks, snapshot: Snapshot) -> Iterator[str]:
    reply = ranks.owner.run(ranks.call([0], requests.Hello(), _HELLO_SECONDS))[0]
    now = {"torch": reply["torch"], "Python": reply["python"]}
    for name, then in (("torch", snapshot.torch), ("Python", snapshot.python)):
        if then != now[name]:
            yield (
                f"The snapshot was saved with {name} {then}, and the ranks have {now[name]}. If an object "
                f"misbehaves, run the cells that build it, and then {into.command(snapshot)}"
            )


def _describe_stand_ins(
    snapshot: Snapshot, earlier: Snapshot | None, loaded: Mapping[int, Restored]
) -> Iterator[str]:
    headings = {
        "changed": "Set since they were last seen to be equal, and now as on rank {peer}",
        "outdated": "Its own, but from before the cell that was cut off had changed them",
        "sampled": "Too large to compare whole, and equal in a sample",
        "older": f"As they were in {earlier.describe() if earlier else 'its earlier snapshot'}",
        "lost": "Lost there, since a peer's may have differed",
    }
    alike: dict[tuple[int, tuple[str, ...]], list[int]] = {}
    for rank, peer in snapshot.stand_ins.items():
        own: Mapping[str, Any] = loaded[int(rank)]
        alike.setdefault((peer, tuple(work.listed(own[kind]) for kind in headings)), []).append(int(rank))
    for (peer, lists), ranks in alike.items():
        yield (
            f"{name_ranks(ranks).capitalize()} got code and replicated training state from rank {peer}, "
            "and the variables that were equal on both."
        )
        for heading, names in zip(headings.values(), lists):
            if names:
                yield f"  {heading.replace('{peer}', str(peer))}: {names}."
