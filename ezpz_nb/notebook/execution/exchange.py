"""The kernel's side of push and pull. The bytes move on the caller's thread, and requests on the owner's."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.notebook.execution.holding import ANY_CLOCK, Holding
from ezpz_nb.notebook.output.target import Output, current_output
from ezpz_nb.notebook.ranks.client import UNTIL_STOPPED, Ranks
from ezpz_nb.notebook.ranks.state import Damage
from ezpz_nb.notebook.recovery.repair import repair_if_due
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import LOGS, UPDATES, Ticket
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


def _tell(ranks: Ranks, chosen: Iterable[int], request: Request[Any]) -> None:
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
def at_one_step(
    ranks: Ranks, chosen: Sequence[int], patience: float = STEP_SECONDS, clocks: Sequence[str] = (LOGS,)
) -> Iterator[None]:
    """Hold those of `chosen` that are running a cell at one step. Any clock but LOGS holds them inside it."""
    with alone(ranks):
        busy = ranks.state.running.intersection(chosen)
        try:
            Holding(ranks, busy, clocks, patience).hold()
            yield
        finally:
            _tell(ranks, busy, requests.Release())


def push(ranks: Ranks, values: Mapping[str, Any], output: Output) -> None:
    """Set the variables on every rank that can take them, or on none."""
    state, arrived = ranks.state, False
    free = state.free
    sharers = max(Counter(state.members[rank].host for rank in free).values(), default=1)
    terms = transfer.Terms(functools.cache(lambda: _names_on_all(ranks, free)))
    try:
        parcels = transfer.pack(values, list(values), terms, vars(sys.modules["__main__"]))
        offer = transfer.Offer(parcels, ranks.transport.address)
        with contextlib.closing(offer), at_one_step(ranks, free, clocks=ANY_CLOCK):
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


def _names_on_all(ranks: Ranks, chosen: Iterable[int]) -> set[str]:
    return set.intersection(*map(set, _ask(ranks, chosen, requests.ListNames()).values()))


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
    present = [name for name in list(namespace) if isinstance(name, str)]
    wanted = requests.Wanted(names, present, assigns=into is not None and not as_lists)
    arrival = transfer.Arrival(namespace, names if wanted.assigns else ())
    # A rank that holds whole values can be read while the others run, even if they log nothing.
    with at_one_step(ranks, chosen, clocks=ANY_CLOCK):
        pulled = [_fetch(ranks, wanted, rank, arrival, gather=False) for rank in chosen]
    if None in pulled:
        # Not at a collective, where a sharded model may be half gathered.
        with at_one_step(ranks, ranks.state.alive, clocks=(LOGS, UPDATES)):
            _check_shards(ranks, wanted)
            pulled = [_fetch(ranks, wanted, rank, arrival, gather=True) for rank in chosen]
    found = [values for values in pulled if values is not None]
    assigned = {name: [values[name] for values in found] for name in names} if as_lists else found[0]
    for line in arrival.commit({} if into is None else assigned):
        current_output().write(f"{line}\n", "stderr")
    return found


def _fetch(
    ranks: Ranks, wanted: requests.Wanted, rank: int, arrival: transfer.Arrival, gather: bool
) -> dict[str, Any] | None:
    offer = requests.Offer(**vars(wanted), local=ranks.transport.address is None, gather=gather)
    try:
        ticket = _run(ranks, _gather(ranks, rank, offer)) if gather else _ask(ranks, [rank], offer)[rank]
        return transfer.fetch(ticket, 1, arrival) if ticket else None
    finally:
        _tell(ranks, [rank], requests.Discard())


def _check_shards(ranks: Ranks, wanted: requests.Wanted) -> None:
    listed, state = _list(wanted.names), ranks.state
    if len(state.free) < state.size or state.lost_collectives:
        raise UsageError(
            f"Gathering {listed} takes every rank, and not all can help: save each rank's shards from a cell."
        )
    shards = _ask(ranks, state.alive, requests.ListShards(**vars(wanted)))
    if any(described != shards[0] for described in shards.values()):
        raise UsageError(f"The ranks differ in how {listed} is sharded: gather it in a cell, and pull that.")


async def _gather(ranks: Ranks, rank: int, offer: requests.Offer) -> Ticket | None:
    """One piece of the owner's work, so that Stop cannot leave only some ranks in the collective."""
    offered = ranks.ask([rank], offer)
    helpers = ranks.ask(
        set(ranks.state.alive) - {rank}, requests.HelpGather(offer.names, offer.present, offer.assigns)
    )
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
