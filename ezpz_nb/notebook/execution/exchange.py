"""The kernel's side of push and pull. The bytes move on the caller's thread, and requests on the owner's."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.notebook.output.target import Output, current_output
from ezpz_nb.notebook.ranks.client import UNTIL_STOPPED, Ranks
from ezpz_nb.notebook.ranks.state import Damage
from ezpz_nb.notebook.recovery.repair import repair_if_due
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import Ticket
from ezpz_nb.protocol.requests import Request, Value

STEP_SECONDS = 60.0


def stopped(outcome: str = "Nothing was changed.") -> CellInterrupted:
    return CellInterrupted(f"Stopped. {outcome}", (), "KeyboardInterrupt")


def _run(ranks: Ranks, work: Coroutine[Any, Any, Value]) -> Value:
    try:
        return ranks.owner.run(work)
    except EzpzError as error:
        raise UsageError(str(error)) from None


def _ask(ranks: Ranks, chosen: Iterable[int], request: Request[Value]) -> dict[int, Value]:
    return _run(ranks, ranks.call(chosen, request, UNTIL_STOPPED))  # the variables may be of any size


def _tell(ranks: Ranks, chosen: Iterable[int], request: Request[None]) -> None:
    ranks.owner.post(lambda: ranks.tell(chosen, request))


@contextlib.contextmanager
def alone(ranks: Ranks) -> Iterator[None]:
    """Keep cells, transfers and snapshots from coming between each other's requests."""
    if not ranks.exchanging.acquire(timeout=1.0):
        if threading.current_thread() is threading.main_thread():
            current_output().write("Waiting for a snapshot to be saved.\n", "stderr")
        ranks.exchanging.acquire()
    try:
        yield
    finally:
        ranks.exchanging.release()


def commit(ranks: Ranks, request: Request[None], if_stopped: str) -> None:
    """Have every rank put loaded variables in place. A second commit does no harm."""
    ranks.owner.post(ranks.change.variables_set)
    try:
        _ask(ranks, ranks.state.alive, request)
    except KeyboardInterrupt:
        _ask(ranks, ranks.state.alive, request)
        raise stopped(if_stopped) from None


@contextlib.contextmanager
def at_one_step(ranks: Ranks, chosen: Sequence[int], patience: float = STEP_SECONDS) -> Iterator[None]:
    """Hold those of `chosen` that are running a cell at one logged step."""
    with alone(ranks):
        busy = ranks.state.running.intersection(chosen)
        try:
            if busy:
                _hold(ranks, busy, patience)
            yield
        finally:
            _tell(ranks, busy, requests.Release())


def _hold(ranks: Ranks, busy: frozenset[int], patience: float) -> None:
    # No rank passes its next step until the furthest one's position is known.
    places = ranks.owner.run(ranks.call(busy, requests.Hold(), STEP_SECONDS))
    target = max(place["position"] for place in places.values()) + 1
    deadline = time.monotonic() + patience
    while busy := busy & ranks.state.running:
        places = ranks.owner.run(ranks.call(busy, requests.Hold(target), STEP_SECONDS))
        late = [rank for rank, place in places.items() if not place["held"] or place["position"] < target]
        if not late:
            if len({place["step"] for place in places.values()}) == 1:
                return
            raise UsageError(
                "The ranks log different steps, so there is no step at which all can be held: "
                "log the same steps on all, or run %ezpz_cluster wait first."
            )
        if time.monotonic() > deadline:
            raise UsageError(
                f"No step was logged within {patience:.0f} s on {name_ranks(late)}, and variables move "
                "only at ezpz.log calls: call it on every rank, or run %ezpz_cluster wait first."
            )
        time.sleep(0.01)


def push(ranks: Ranks, values: Mapping[str, Any], output: Output) -> None:
    """Set the variables on every rank that can take them, or on none."""
    state, arrived = ranks.state, False
    free = state.free
    sharers = max(Counter(state.members[rank].host for rank in free).values(), default=1)
    try:
        offer = transfer.Offer(transfer.pack(values, list(values)), ranks.transport.address)
        with contextlib.closing(offer), at_one_step(ranks, free):
            try:
                _ask(ranks, free, requests.Stage(offer.ticket, sharers))
                arrived = True
                ranks.owner.post(ranks.change.variables_set)
                notices = _ask(ranks, free, requests.Commit())
            except BaseException:  # a second commit does no harm, and the first may not have gone out
                _tell(ranks, free, requests.Commit() if arrived else requests.Discard())
                raise
        _mention(notices, output)
    except KeyboardInterrupt:
        raise (stopped("The variables had arrived already, and are set.") if arrived else stopped()) from None
    finally:
        for skipped, why in ((state.stuck, "stuck"), (state.dead, "dead")):
            if skipped and arrived:
                output.write(
                    f"Only {name_ranks(free)} got {_list(values)}, and not {name_ranks(skipped)} ({why}): "
                    "push again once %ezpz_cluster status shows all ranks idle.\n",
                    "stderr",
                )


def _mention(notices: Mapping[int, Any], output: Output) -> None:
    """Write each line once, with the ranks that gave it."""
    givers: dict[str, list[int]] = {}
    for rank, lines in sorted(notices.items()):
        for line in lines or ():
            givers.setdefault(line, []).append(rank)
    for line, who in givers.items():
        output.write(f"On {name_ranks(who)}: {line}\n", "stderr")


def _list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def pull(
    ranks: Ranks,
    names: list[str],
    chosen: Sequence[int],
    into: dict[str, Any] | None = None,
    as_lists: bool = False,
) -> list[dict[str, Any]]:
    """Return the variables of each of `chosen`, and set them in `into`, if need be as lists by rank."""
    namespace = vars(sys.modules["__main__"]) if into is None else into  # where pickle looks for classes
    arrival = transfer.Arrival(namespace, () if into is None or as_lists else names)
    # A rank that holds whole values can be read while the others run, even if they log nothing.
    with at_one_step(ranks, chosen):
        pulled = [_fetch(ranks, names, rank, arrival, gather=False) for rank in chosen]
    if None in pulled:
        with at_one_step(ranks, ranks.state.alive):
            _check_shards(ranks, names)
            pulled = [_fetch(ranks, names, rank, arrival, gather=True) for rank in chosen]
    found = [values for values in pulled if values is not None]
    assigned = {name: [values[name] for values in found] for name in names} if as_lists else found[0]
    for line in arrival.commit({} if into is None else assigned):
        current_output().write(f"{line}\n", "stderr")
    return found


def _fetch(
    ranks: Ranks, names: list[str], rank: int, arrival: transfer.Arrival, gather: bool
) -> dict[str, Any] | None:
    offer = requests.Offer(names, ranks.transport.address is None, gather)
    try:
        ticket = _run(ranks, _gather(ranks, rank, offer)) if gather else _ask(ranks, [rank], offer)[rank]
        return transfer.fetch(ticket, 1, None, arrival) if ticket else None
    finally:
        _tell(ranks, [rank], requests.Discard())


def _check_shards(ranks: Ranks, names: list[str]) -> None:
    listed, state = _list(names), ranks.state
    if len(state.free) < state.size or state.lost_collectives:
        raise UsageError(
            f"Gathering {listed} takes every rank, and not all can help: save each rank's shards from a cell."
        )
    shards = _ask(ranks, state.alive, requests.ListShards(names))
    if any(described != shards[0] for described in shards.values()):
        raise UsageError(f"The ranks differ in how {listed} is sharded: gather it in a cell, and pull that.")


async def _gather(ranks: Ranks, rank: int, offer: requests.Offer) -> Ticket | None:
    """One piece of the owner's work, so that Stop cannot leave only some ranks in the collective."""
    offered = ranks.ask([rank], offer)
    helpers = ranks.ask(set(ranks.state.alive) - {rank}, requests.HelpGather(offer.names))
    try:
        ticket = (await offered.all(UNTIL_STOPPED))[rank]
        await helpers.all(UNTIL_STOPPED)
    except EzpzError:
        await helpers.within(1.0)
        if helpers.waiting and not ranks.state.in_cell:  # they are in a collective that `rank` has left
            ranks.change.damaged(Damage(None, False, ()))
            await repair_if_due(ranks)
        raise
    return ticket
