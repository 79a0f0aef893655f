"""Has the ranks save their variables. It runs on the caller's thread."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks, parse_ranks
from ezpz_nb.protocol.replies import SaveContents
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.faults import points
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.snapshots import work
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.views.text import format_bytes

RESTART = "restart"  # a save for which the ranks are then ended
_ANSWER_SECONDS = 5.0
_INDEX_BYTES = 500  # for each blob, at a generous guess


class ShardsGone(UsageError):
    """A rank that cannot answer held what no other has."""


@dataclass(frozen=True)
class SaveOptions:
    reason: str
    cluster: str
    notebook: folders.Notebook
    path: folders.Where | None = None
    earlier: Snapshot | None = None  # this cluster's latest with every rank in it
    patience: float = exchange.STEP_SECONDS  # for a logged step
    parent: Path = folders.DEFAULT_PARENT  # of a new folder, if there is no path


def save(ranks: Ranks, options: SaveOptions, notice: Notice | None) -> tuple[Snapshot, list[str]]:
    """Return the snapshot, and the lines that name what is not in it."""
    with (
        exchange.alone(ranks),
        exchange.job(ranks, requests.EndSnapshot) as job,
        folders.draft(options.path, options.parent) as folder,
    ):
        state = ranks.state
        after_fault = bool(state.pending_repair or state.dead or state.stuck or state.lost_collectives)
        present = _answering(ranks)
        # After a failed repair a rank may be waiting in it, though it is in no cell.
        aside = present if state.lost_collectives or state.repairing else set(state.stuck)
        with exchange.at_one_step(ranks, sorted(present), options.patience):
            absent = [rank for rank in range(state.size) if rank not in present]
            running = state.cell_run.run if state.cell_run and ranks.state.running else ""
            asked = {
                rank: requests.PrepareSave(job, rank in aside, after_fault, absent, running)
                for rank in present
            }
            contents = work.ask_each(ranks, asked, notice, "Reading the variables")
            if options.reason == RESTART:  # that has stopped the cell itself
                _require_all_tensors(contents)
            else:
                _require_one_moment(ranks, contents, state.last_cell)
            stand_ins, gone = _stand_ins(contents, state.size), _lost_shards(contents, state.size)
            if gone and not (options.reason == RESTART and options.earlier):
                raise ShardsGone(describe_lost_shards(gone))
            earlier = options.earlier if stand_ins and not gone else None
            if earlier and earlier.path.resolve() == folder.parent.resolve():
                raise UsageError(
                    f"{folders.shown(earlier.path)} has the only copy of the variables of "
                    f"{name_ranks(map(int, stand_ins))}, which cannot answer: give another path."
                )
            places, total = _share_out(contents)
            _require_room(
                folder, total + _INDEX_BYTES * sum(len(each["blobs"]) for each in contents.values())
            )
            writes = {rank: requests.WriteSave(str(folder), rank in aside, places[rank]) for rank in present}
            written = work.ask_each(ranks, writes, notice, "Saving", total)
        steps = [each["step"] for each in contents.values() if each["step"] is not None]
        torch_version, python_version = contents[min(contents)]["versions"]
        snapshot = Snapshot(
            path=folder.parent,
            time=time.time(),
            ranks=state.size,
            step=max(steps, default=None),
            reason="survivors" if gone else options.reason,
            cluster=options.cluster,
            torch=torch_version,
            python=python_version,
            files=folder.name,
            sizes={name: size for sizes in written.values() for name, size in sizes.items()},
            after_fault=after_fault,
            stand_ins=stand_ins,
            earlier=str(earlier.path) if earlier else None,
            in_cell=any(each["position"] is not None for each in contents.values()),
            notebook=options.notebook,
            earlier_files=earlier.files if earlier else None,
            lost_tensors=sorted({name for each in contents.values() for name in each["lost_tensors"]}),
            lacks_shards=bool(gone),
            differing=_differing(contents),
            cut_off=_cut_off_cell(contents),
        )
        try:
            snapshot.write()
        except OSError as error:
            raise UsageError(
                f"Cannot write to {snapshot.path}: {error.strerror}. Give another path."
            ) from None
    if options.path is not None:
        folders.note_named(snapshot.path, options.parent)
    ranks.log.add("cluster", f"saved {snapshot.describe()}, for {options.reason}")
    return snapshot, work.name_failures(
        "Not saved:", {r: each["failed"] for r, each in contents.items()}, len(contents)
    )


def _answering(ranks: Ranks) -> set[int]:
    state = ranks.state
    silent = set(state.stuck) - set(
        ranks.owner.run(ranks.poll(state.stuck, requests.SendProgress(), _ANSWER_SECONDS))
    )
    if not (present := set(state.alive) - silent - state.failed_devices):
        raise ShardsGone("No rank can answer.")
    return present


def _require_one_moment(ranks: Ranks, contents: Mapping[int, SaveContents], cell: int) -> None:
    held = {each["position"] for each in contents.values()} - {None}
    if ranks.state.in_cell and ranks.state.faulted_in == cell or len(held) > 1:
        raise UsageError("The cell was stopped or failed during the save: save again.")


def _require_all_tensors(contents: Mapping[int, SaveContents]) -> None:
    lost = {
        rank: {name: each["failed"][name] for name in each["lost_tensors"]} for rank, each in contents.items()
    }
    heading = "The ranks were not replaced, because these variables hold tensors and cannot be saved:"
    if lines := work.name_failures(heading, lost, len(contents)):
        remedy = (
            "Put what you need of them into other variables, as in `weights = model.state_dict()`, delete "
            "them, and try again. To go on without them, run %ezpz_cluster save, restart and restore."
        )
        raise UsageError("\n".join([*lines, remedy]))


def describe_lost_shards(gone: Iterable[int]) -> str:
    return f"The shards of {name_ranks(gone)} are gone, and no other rank has a copy."


def _has(ranks: str, rank: int, size: int) -> bool:
    return bool(ranks) and rank in parse_ranks(ranks, size)


def _lost_shards(contents: Mapping[int, SaveContents], size: int) -> list[int]:
    """Return the absent ranks that held shards of which no other rank has a replica."""
    holders = {each["shards"] for each in contents.values()}
    replaceable = {rank for each in contents.values() for rank in each["replica_of"]}
    absent = (rank for rank in range(size) if rank not in contents and rank not in replaceable)
    return [rank for rank in absent if any(_has(each, rank, size) for each in holders)]


def _stand_ins(contents: Mapping[int, SaveContents], size: int) -> dict[str, int]:
    """For each absent rank, choose the one that can give it the most."""

    def choose(rank: int) -> int:
        replicas = [peer for peer in sorted(contents) if rank in contents[peer]["replica_of"]]
        return max(
            replicas or contents,
            key=lambda peer: sum(_has(each, rank, size) for each in contents[peer]["equal_on"].values()),
        )

    return {str(rank): choose(rank) for rank in range(size) if rank not in contents}


def _cut_off_cell(contents: Mapping[int, SaveContents]) -> dict[str, Any] | None:
    cells = [cell for each in contents.values() if (cell := each["cut_off"])]
    if not cells:
        return None
    latest = max(cells, key=lambda cell: (cell["run"], bool(cell["problem"])))
    problem = latest["problem"]
    if not points.agree({rank: offer for rank, each in contents.items() if (offer := each["offer"])}):
        problem = problem or "The ranks had no point in common when it was taken."
    return {"run": latest["run"], "number": latest["number"], "problem": problem}


def _differing(contents: Mapping[int, SaveContents]) -> list[str]:
    """A model may exist on some ranks only. A value that only some have changed differs."""
    digests: dict[str, list[str]] = {}
    for each in contents.values():
        for name, digest in each["digests"].items():
            digests.setdefault(name, []).append(digest)
    return [
        name
        for name, found in digests.items()
        if len(set(found)) > 1 or (len(found) < len(contents) and name.startswith("value "))
    ]


def _share_out(contents: Mapping[int, SaveContents]) -> tuple[dict[int, dict[str, list[int]]], int]:
    """Give each blob to the least busy of its holders. Return each rank's places, and the bytes in all."""
    holders: dict[str, list[int]] = {}
    for rank, each in contents.items():
        for key in each["blobs"]:
            holders.setdefault(key, []).append(rank)
    loads, places = dict.fromkeys(contents, 0), {}
    for key in sorted(holders, key=lambda key: len(holders[key])):
        writer = min(holders[key], key=loads.__getitem__)
        places[key] = [writer, loads[writer], len(holders[key])]
        loads[writer] += contents[writer]["blobs"][key]
    by_rank = {rank: {key: places[key] for key in each["blobs"]} for rank, each in contents.items()}
    return by_rank, sum(loads.values())


def _require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"The snapshot needs {format_bytes(needed)}, and {folder.parent} has {format_bytes(free)} free: "
            "make room, or give another path. Nothing was written."
        )
