"""The kernel's side of push, and what pull shares with it.

The bytes move on the caller's thread, and requests on the owner's.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.protocol.ranks import group_ranks, name_ranks
from ezpz_nb.protocol.requests import Request, Value
from ezpz_nb.session.execution import tops
from ezpz_nb.session.execution.holding import ANY_PAUSE_POINT, BETWEEN_UPDATES, Holding
from ezpz_nb.session.output.target import Output, current_output
from ezpz_nb.session.ranks.client import UNTIL_STOPPED, Ranks
from ezpz_nb.transfer.packing import PackedVariable

STEP_SECONDS = 60.0


def stopped(outcome: str = "Nothing was changed.") -> CellInterrupted:
    return CellInterrupted(f"Stopped. {outcome}", (), "KeyboardInterrupt")


def run(ranks: Ranks, work: Coroutine[Any, Any, Value]) -> Value:
    try:
        return ranks.owner.run(work)
    except EzpzError as error:
        raise UsageError(str(error)) from None


def ask(ranks: Ranks, chosen: Iterable[int], request: Request[Value]) -> dict[int, Value]:
    return run(ranks, ranks.call(chosen, request, UNTIL_STOPPED))  # the variables may be of any size


def ask_each(ranks: Ranks, asked: Mapping[int, Request[Any]]) -> dict[int, Any]:
    async def work() -> dict[int, Any]:  # in one piece, so that Stop cannot come between two ranks
        return await ranks.ask_each(asked).all(UNTIL_STOPPED)

    return run(ranks, work())


def tell(ranks: Ranks, chosen: Iterable[int], request: Request[Any]) -> None:
    ranks.owner.post(lambda: ranks.tell(chosen, request))


@contextlib.contextmanager
def alone(ranks: Ranks) -> Iterator[None]:
    """Keep cells, transfers and snapshots from coming between each other's requests."""
    if not ranks.exchanging.acquire(timeout=1.0):
        if threading.current_thread() is threading.main_thread():
            current_output().write(
                "Waiting for a snapshot, or for the side panel to list the variables.\n", "stderr"
            )
        ranks.exchanging.acquire()
    try:
        yield
    finally:
        ranks.exchanging.release()


@contextlib.contextmanager
def job(ranks: Ranks, end: Callable[[str], Request[None]]) -> Iterator[str]:
    """Yield a name for work of several requests. At the end the ranks drop it, and stop any work on it."""
    name = uuid.uuid4().hex
    try:
        yield name
    finally:
        ranks.owner.post(lambda: ranks.tell(ranks.state.alive, end(name)))


def commit(ranks: Ranks, request: Request[None], if_stopped: str) -> None:
    """Have every rank put loaded variables in place. A second commit does no harm."""
    ranks.owner.post(ranks.change.variables_set)
    try:
        ask(ranks, ranks.state.alive, request)
    except KeyboardInterrupt:
        ask(ranks, ranks.state.alive, request)
        raise stopped(if_stopped) from None


@contextlib.contextmanager
def at_one_step(
    ranks: Ranks,
    chosen: Sequence[int],
    patience: float = STEP_SECONDS,
    points: Sequence[str] = BETWEEN_UPDATES,
) -> Iterator[None]:
    """Hold those of `chosen` that are running a cell, all at the same step.

    They wait at the top of an iteration. `points` says where else they may, if their loop is a library's.
    """
    with alone(ranks):
        busy = ranks.state.running.intersection(chosen)
        at_top = tops.for_snapshot(patience) if points is BETWEEN_UPDATES else tops.for_transfer(patience)
        try:
            if busy and not (ranks.state.recovers and ranks.owner.run(tops.hold(ranks, busy, at_top))):
                tell(ranks, busy, requests.Release())
                Holding(ranks, busy, points, patience).hold()
            yield
        finally:
            tell(ranks, busy, requests.Release())


def push(ranks: Ranks, values: Mapping[str, Any], output: Output) -> None:
    """Set the variables on every rank that can take them, or on none."""
    if not values:  # a rank that passes bytes on would wait to hear that they had come
        return
    state, arrived = ranks.state, False
    free = state.free
    destination = transfer.Destination(functools.cache(lambda: _names_on_all(ranks, free)))
    try:
        packed = transfer.pack(values, list(values), destination, vars(sys.modules["__main__"]))
        with at_one_step(ranks, free, points=ANY_PAUSE_POINT):
            try:
                _stage(ranks, free, packed)
                arrived = True
                ranks.owner.post(ranks.change.variables_set)
                notices = ask(ranks, free, requests.Commit())
            except BaseException:  # a second commit does no harm, and the first may not have gone out
                tell(ranks, free, requests.CancelPush())
                tell(ranks, free, requests.Commit() if arrived else requests.Discard())
                raise
        _mention(notices, output)
    except KeyboardInterrupt:
        if arrived:
            raise stopped("The variables had arrived already, and are set.") from None
        raise stopped() from None
    finally:
        for skipped, why in ((state.stuck, "stuck"), (state.dead, "dead")):
            if skipped and arrived:
                output.write(
                    f"Only {name_ranks(free)} got {listed(values)}, and not {name_ranks(skipped)} ({why}): "
                    "push again once %ezpz_cluster status shows all ranks idle.\n",
                    "stderr",
                )


def _stage(ranks: Ranks, free: Sequence[int], packed: Sequence[PackedVariable]) -> None:
    """Send the bytes once, to a rank from which they spread to the others."""
    hosts = {rank: ranks.state.members[rank].host for rank in free}
    senders = transfer.senders(hosts, socket.gethostname())
    children = group_ranks(senders, lambda sender: sender)
    (first,) = children[None]
    ranks_on_host, local = max(Counter(hosts.values()).values()), ranks.transport.address is None
    expect = functools.cache(
        functools.partial(requests.Expect, transfer.sizes_of(packed), ranks_on_host, local)
    )
    try:
        listening = ask_each(ranks, {rank: expect(rank == first, rank in children) for rank in free})
        stages = {}
        for rank, sender in senders.items():
            source = None if sender is None else listening[sender]["children"]
            stages[rank] = requests.Stage(sender, source, children.get(rank, []))
        with contextlib.closing(transfer.Server(packed)) as offer:
            offer.dial(listening[first]["kernel"])
            ask_each(ranks, stages)
    except UsageError:
        if not (lost := {rank: death for rank, death in ranks.state.dead.items() if rank in hosts}):
            raise
        raise UsageError(
            f"The push lost {name_ranks(lost)}: the process {lost[min(lost)].cause}. "
            "Nothing was changed. Push again to reach the other ranks."
        ) from None


def _names_on_all(ranks: Ranks, chosen: Iterable[int]) -> set[str]:
    return set.intersection(*map(set, ask(ranks, chosen, requests.ListNames()).values()))


def _mention(notices: Mapping[int, Any], output: Output) -> None:
    """Write each line once, with the ranks that gave it."""
    ranks_by_line: dict[str, list[int]] = {}
    for rank, lines in sorted(notices.items()):
        for line in lines or ():
            ranks_by_line.setdefault(line, []).append(rank)
    for line, who in ranks_by_line.items():
        output.write(f"On {name_ranks(who)}: {line}\n", "stderr")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
