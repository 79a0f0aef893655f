"""The kernel's side of pull. It joins shards itself, so the ranks need no room and no group for that."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import ShardView
from ezpz_nb.protocol.ranks import name_ranks, parse_ranks
from ezpz_nb.protocol.replies import LOGS, UPDATES
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.execution.holding import ANY_PAUSE_POINT
from ezpz_nb.session.faults.repair import repair_if_due
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.state import PendingRepair
from ezpz_nb.state.shards import assemble
from ezpz_nb.views import regions

_NAMED_GAPS = 6
_GROWTH = 8


def pull(
    ranks: Ranks,
    names: list[str],
    chosen: Sequence[int],
    into: dict[str, Any] | None = None,
    as_lists: bool = False,
    expression: str | None = None,
) -> list[dict[str, Any]]:
    """Return the variables of each of `chosen`, and set them in `into`, if need be as lists by rank.

    With an `expression`, its result takes the place of the one variable.
    """
    namespace = vars(sys.modules["__main__"]) if into is None else into  # where pickle looks for classes
    present = [name for name in list(namespace) if isinstance(name, str)]
    wanted = requests.Wanted(names, present, into is not None and not as_lists, expression is not None)
    arrival = transfer.Arrival(namespace, names if wanted.assigns else ())
    with exchange.alone(ranks), exchange.job(ranks, requests.EndLook) as job:
        work = _Pull(ranks, wanted, arrival, job, expression)
        # A rank that holds whole values can be read while the others run, even if they log nothing.
        with exchange.at_one_step(ranks, chosen, points=ANY_PAUSE_POINT):
            found = work.whole(chosen)
        if found is None:
            # Not at a collective, where a sharded model may be half gathered.
            with exchange.at_one_step(ranks, ranks.state.free, points=(LOGS, UPDATES)):
                found = work.sharded(chosen)
    assigned = {name: [values[name] for values in found] for name in names} if as_lists else found[0]
    for line in (*dict.fromkeys(work.notes), *arrival.commit({} if into is None else assigned)):
        current_output().write(f"{line}\n", "stderr")
    return found


class _Pull:
    def __init__(
        self,
        ranks: Ranks,
        wanted: requests.Wanted,
        arrival: transfer.Arrival,
        job: str,
        expression: str | None,
    ) -> None:
        self.notes: list[str] = []
        self._ranks, self._wanted, self._arrival = ranks, wanted, arrival
        self._job, self._expression = job, expression
        self._what = exchange.listed([expression] if expression else wanted.names)
        self._local = ranks.transport.address is None
        self._largest = 1  # the bytes of the largest offer so far

    def whole(self, chosen: Sequence[int]) -> list[dict[str, Any]] | None:
        """Return None if other ranks have parts of the values."""
        if not self._evaluate(chosen, may_communicate=False):
            return None
        found: list[dict[str, Any]] = []
        while len(found) < len(chosen):
            # An offer may copy the values, so more ranks are asked at once only as long as offers are small.
            count = min(_GROWTH * len(found), transfer.BYTES_AT_ONCE // self._largest) or 1
            if not (values := self._fetch(chosen[len(found) :][:count], "refuse")):
                return None
            found += values
        return found

    def sharded(self, chosen: Sequence[int]) -> list[dict[str, Any]]:
        ranks, free = self._ranks, self._ranks.state.free
        # First without collectives, so that a rank on which it fails at once leaves no other waiting.
        if not self._evaluate(free, may_communicate=False):
            with self._with_all_ranks(BaseException):
                self._evaluate(free, may_communicate=True)
        shards = exchange.ask(ranks, free, requests.ListShards(**vars(self._wanted)))
        outlines = [
            [(one["variable"], one["shape"], one["placement"]) for one in each] for each in shards.values()
        ]
        if any(outline != outlines[0] for outline in outlines):
            raise UsageError(
                f"The ranks differ in how {self._what} is sharded: gather it in a cell, and pull that."
            )
        if any(one["start"] is None and self._is_member(rank, one) for rank in free for one in shards[rank]):
            with self._with_all_ranks(Exception):  # partial sums, which only torch knows how to finish
                return [values for rank in chosen for values in self._fetch([rank], "gather")]
        found = []
        for rank in chosen:
            self._arrival.wholes = self._assemble(rank, shards)
            found += self._fetch([rank], "leave out")
        return found

    def _is_member(self, rank: int, shard: ShardView) -> bool:
        return rank in _parse_ranks(shard["ranks"], self._ranks.state.size)

    def _evaluate(self, chosen: Sequence[int], may_communicate: bool) -> bool:
        if self._expression is None:
            return True
        request = requests.Evaluate(self._job, True, self._expression, self._wanted.names[0], may_communicate)
        return all(exchange.ask(self._ranks, chosen, request).values())

    @contextlib.contextmanager
    def _with_all_ranks(self, fault: type[BaseException]) -> Iterator[None]:
        """For collectives, which a `fault` may leave half done."""
        ranks, state = self._ranks, self._ranks.state
        if len(state.free) < state.size or state.lost_collectives:
            raise UsageError(
                f"{self._what} takes a collective, and not every rank can help: pull the tensors that it is "
                "computed from. Nothing was changed."
            )
        try:
            yield
        except fault:
            exchange.tell(ranks, state.alive, requests.EndLook(self._job))
            if not ranks.state.in_cell:
                ranks.owner.run(_repair(ranks))
            raise

    def _fetch(self, chosen: Sequence[int], shards: Any) -> list[dict[str, Any]]:
        """Return nothing if a rank refuses, because its variables are sharded."""
        ranks, offer = self._ranks, requests.Offer(**vars(self._wanted), local=self._local, shards=shards)
        helpers = ranks.state.alive if shards == "gather" else ()
        helping = dict.fromkeys(helpers, requests.HelpGather(**vars(self._wanted)))
        try:
            replies = exchange.ask_each(ranks, {**helping, **dict.fromkeys(chosen, offer)})
            downloads = [replies[rank] for rank in chosen]
            if not all(downloads):
                return []
            self._largest = max(self._largest, *map(transfer.size_of, downloads))
            return list(transfer.fetch(downloads, self._arrival))
        finally:
            exchange.tell(ranks, chosen, requests.Discard())

    def _assemble(self, rank: int, shards: Mapping[int, list[ShardView]]) -> list[Any]:
        """Return the whole of each of this rank's sharded tensors."""
        import torch

        ranks, own = self._ranks, shards[rank]
        sizes = [math.prod(each["shape"]) * getattr(torch, each["dtype"]).itemsize for each in own]
        transfer.check_room(own[0]["variable"] if own else "", sum(sizes))
        wholes, gaps = [], []
        entries: dict[int, list[int]] = {}  # by the rank that is to send them
        for entry, shard in enumerate(own):
            senders: dict[regions.Block, int] = {}  # one for each block; this rank, if it has the block
            for holder in (rank, *shards):
                block = regions.block(shards[holder][entry])
                if self._is_member(holder, shard) and regions.volume(block):
                    senders.setdefault(block, holder)
            for sender in senders.values():
                entries.setdefault(sender, []).append(entry)
            whole = assemble(shard["shape"], shard["dtype"], shard["flat"], senders)
            wholes.append(whole)
            if whole.missing:
                gaps.append((shard, whole.missing))
                if not whole.fill_with_nan():
                    parts = regions.spell(shard["name"], shard["flat"], whole.missing)
                    raise UsageError(
                        f"No rank that answers has {parts}, and {shard['dtype']} has no NaN to mark that. "
                        "Nothing was changed. To get the rest, pull its to_local() from each rank."
                    )
        asked = {
            sender: requests.OfferShards(**vars(self._wanted), local=self._local, entries=each)
            for sender, each in entries.items()
        }
        try:
            downloads = exchange.ask_each(ranks, asked)
            with contextlib.closing(transfer.fetch(list(downloads.values()))) as fetched:
                for sender in downloads:
                    for entry, piece in zip(entries[sender], next(fetched)["shards"]):
                        wholes[entry].put(regions.block(shards[sender][entry]), piece)
        finally:
            exchange.tell(ranks, entries, requests.Discard())
        if gaps:
            self.notes.append(self._describe_gaps(gaps, set(shards)))
        return [whole.tensor for whole in wholes]

    def _describe_gaps(self, gaps: list[tuple[ShardView, list[regions.Block]]], present: set[int]) -> str:
        state = self._ranks.state
        absent = {rank for shard, _ in gaps for rank in _parse_ranks(shard["ranks"], state.size)} - present
        if not absent:
            raise UsageError(
                f"The ranks' shards of {gaps[0][0]['name']} do not add up to it. Nothing was changed."
            )
        fate = " or ".join(
            word for word, some in (("dead", state.dead), ("stuck", state.stuck)) if absent & set(some)
        )
        lines = [f"  {regions.spell(shard['name'], shard['flat'], blocks)}" for shard, blocks in gaps]
        if len(lines) > _NAMED_GAPS:
            lines[_NAMED_GAPS:] = [f"  and parts of {len(lines) - _NAMED_GAPS} more tensors"]
        first = f"{self._what} is not whole: {name_ranks(absent)} ({fate}) had these parts, which are now NaN"
        return "\n".join([f"{first}:", *lines])


@functools.lru_cache(maxsize=64)
def _parse_ranks(text: str, size: int) -> frozenset[int]:
    return frozenset(parse_ranks(text, size))


async def _repair(ranks: Ranks) -> None:
    ranks.change.repair_needed(PendingRepair(None, False, ()))
    await repair_if_due(ranks)
