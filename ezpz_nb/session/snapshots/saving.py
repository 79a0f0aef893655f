"""Has the ranks save their variables. It runs on the caller's thread."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import name_ranks, parse_ranks
from ezpz_nb.protocol.replies import SaveContents, Written
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.faults import points
from ezpz_nb.session.output.target import Notice
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.state import ClusterState
from ezpz_nb.session.snapshots import layout, work
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.views.text import format_bytes

RESTART = "restart"  # a save for which the ranks are then ended
_ANSWER_SECONDS = 5.0
_INDEX_BYTES = 500  # for each blob, at a generous guess


class ShardsGone(UsageError):
    """A rank that cannot answer held what no other has."""


class TooLarge(UsageError):
    """An autosave would take too much of the disk."""


@dataclass(frozen=True)
class SaveOptions:
    reason: str
    cluster: str
    notebook: folders.Notebook
    path: folders.Where | None = None
    earlier: Snapshot | None = None  # this cluster's latest with every rank in it
    patience: float = exchange.STEP_SECONDS  # for a logged step
    parent: Path = folders.DEFAULT_PARENT  # of a new folder, if there is no path
    in_background: bool = False  # the ranks go on while they write, if they have the memory for that


class Saving:
    """One save: `capture`, and then `finish`. Whatever is unfinished when `clean_up` closes is removed."""

    snapshot: Snapshot  # it has no sizes until the save has finished

    def __init__(
        self, ranks: Ranks, options: SaveOptions, notice: Notice | None, clean_up: ExitStack
    ) -> None:
        self.notes: list[str] = []  # the lines that name what is not in the snapshot
        self.work = 0  # of all ranks, as their `Vitals` count it
        self.stall_seconds = 0.0  # for which the ranks could do nothing else
        self._ranks = ranks
        self._options = options
        self._notice = notice
        self._job = clean_up.enter_context(exchange.job(ranks, requests.EndSnapshot))
        self._folder = clean_up.enter_context(folders.draft(options.path, options.parent))
        self._written: dict[int, Written] = {}

    def capture(self) -> None:
        """Hold the ranks until their variables are on the disk, or copied to host memory."""
        ranks, options = self._ranks, self._options
        state = ranks.state
        after_fault = bool(state.pending_repair or state.dead or state.stuck or state.lost_collectives)
        self._present = present = _answering(ranks)
        # After a failed repair a rank may be waiting in it, though it is in no cell.
        aside = present if state.lost_collectives or state.repairing else set(state.stuck)
        with exchange.at_one_step(ranks, sorted(present), options.patience):
            began = time.monotonic()
            absent = [rank for rank in range(state.size) if rank not in present]
            running = state.cell_run.run if state.cell_run and ranks.state.running else ""
            prepare = partial(
                requests.PrepareSave, self._job, after_fault=after_fault, absent=absent, running=running
            )
            asked = {rank: prepare(aside=rank in aside, may_copy=options.in_background) for rank in present}
            contents = work.ask_each(ranks, asked, self._notice, "Reading the variables")
            if options.reason == RESTART:  # that has stopped the cell itself
                _require_all_tensors(contents)
            else:
                _require_one_moment(ranks, contents, state)
            self._describe(contents, after_fault)
            if not self._place_blobs(contents, aside):
                self._write(aside)
            self.stall_seconds = time.monotonic() - began

    def finish(self) -> None:
        """Wait for a write that goes on in the background, and make the folder a snapshot."""
        if not self._written:
            self._write(aside=self._present)
        written = self._written.values()
        sizes = {name: size for each in written for name, size in each["sizes"].items()}
        self.snapshot = snapshot = replace(self.snapshot, sizes={**self._layout.linked, **sizes})
        if self._options.reason in folders.AUTOMATIC:
            self._layout.write_list(self._folder, {key for each in written for key in each["changed"]})
        try:
            snapshot.write()
        except OSError as error:
            raise UsageError(
                f"Cannot write to {snapshot.path}: {error.strerror}. Give another path."
            ) from None
        self._ranks.log.add("cluster", f"saved {snapshot.describe()}, for {self._options.reason}")

    def _describe(self, contents: Mapping[int, SaveContents], after_fault: bool) -> None:
        options, size = self._options, self._ranks.state.size
        stand_ins, gone = _stand_ins(contents, size), _lost_shards(contents, size)
        if gone and not (options.reason == RESTART and options.earlier):
            raise ShardsGone(describe_lost_shards(gone))
        earlier = options.earlier if stand_ins and not gone else None
        if earlier and earlier.path.resolve() == self._folder.parent.resolve():
            raise UsageError(
                f"{folders.shown(earlier.path)} has the only copy of the variables of "
                f"{name_ranks(map(int, stand_ins))}, which cannot answer: give another path."
            )
        steps = [each["step"] for each in contents.values() if each["step"] is not None]
        torch_version, python_version = contents[min(contents)]["versions"]
        self.snapshot = Snapshot(
            path=self._folder.parent,
            time=time.time(),
            ranks=size,
            step=max(steps, default=None),
            reason="survivors" if gone else options.reason,
            cluster=options.cluster,
            torch=torch_version,
            python=python_version,
            files=self._folder.name,
            sizes={},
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
        failures = {rank: each["failed"] for rank, each in contents.items()}
        self.notes = work.name_failures("Not saved:", failures, len(contents))
        self.work = sum(each["work"] for each in contents.values())

    def _place_blobs(self, contents: Mapping[int, SaveContents], aside: Collection[int]) -> bool:
        """Return whether the ranks have copied what they are going to write."""
        options = self._options
        is_automatic = options.reason in folders.AUTOMATIC
        held = {rank: each["blobs"] for rank, each in contents.items()}
        self._layout = layout.plan(
            held, self._folder, is_automatic, options.earlier if is_automatic else None
        )
        needed = sum(self._layout.loads.values()) + _INDEX_BYTES * sum(map(len, held.values()))
        _require_room(self._folder, needed, options.reason)
        copy = options.in_background and self._has_memory_for_copies(contents)
        places = self._layout.places
        asked = {
            rank: requests.PlaceBlobs(rank in aside, {key: places[key] for key in own}, copy)
            for rank, own in held.items()
        }
        work.ask_each(self._ranks, asked, self._notice, "Copying the variables")
        return copy

    def _has_memory_for_copies(self, contents: Mapping[int, SaveContents]) -> bool:
        """Half of each host's free memory is left to the training, whose next step may need it."""
        members = self._ranks.state.members
        needed = Counter[str]()
        for rank, load in self._layout.loads.items():
            needed[members[rank].host] += load
        return all(2 * needed[members[rank].host] <= each["free_memory"] for rank, each in contents.items())

    def _write(self, aside: Collection[int]) -> None:
        asked = {
            rank: requests.WriteSave(self._job, str(self._folder), rank in aside) for rank in self._present
        }
        total = sum(self._layout.loads.values())
        self._written = work.ask_each(self._ranks, asked, self._notice, "Saving", total)


def _answering(ranks: Ranks) -> set[int]:
    state = ranks.state
    silent = set(state.stuck) - set(
        ranks.owner.run(ranks.poll(state.stuck, requests.SendProgress(), _ANSWER_SECONDS))
    )
    if not (present := set(state.alive) - silent - state.failed_devices):
        raise ShardsGone("No rank can answer.")
    return present


def _require_one_moment(ranks: Ranks, contents: Mapping[int, SaveContents], before: ClusterState) -> None:
    held = {each["position"] for each in contents.values()} - {None}
    if (before.in_cell and ranks.state.faulted_in == before.last_cell) or len(held) > 1:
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


def _require_room(folder: Path, needed: int, reason: str) -> None:
    free = shutil.disk_usage(folder).free
    if reason == folders.AUTOSAVE and 2 * needed > free:
        raise TooLarge(
            f"It would take {format_bytes(needed)}, which is over half of the {format_bytes(free)} that are "
            f"free in {folder.parents[1]}."
        )
    if needed > free:
        raise UsageError(
            f"The snapshot needs {format_bytes(needed)}, and {folder.parent} has {format_bytes(free)} free: "
            "make room, or give another path. Nothing was written."
        )
