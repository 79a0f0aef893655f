"""The kernel's side of push and pull."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.notebook.execution.running import RunningCell
from ezpz_nb.notebook.ranks.state import Damage, World
from ezpz_nb.notebook.recovery import repair
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.ranks import name_ranks

_STEP_SECONDS = 60.0


def _ask(world: World, ranks: Sequence[int], operation: str, /, **arguments: Any) -> dict[int, Any]:
    try:
        return world.link.ask(ranks, operation, **arguments).all()
    except EzpzError as error:
        raise UsageError(str(error)) from None


@contextlib.contextmanager
def at_one_step(world: World, cell: RunningCell | None, ranks: Sequence[int]) -> Iterator[None]:
    """Hold those of `ranks` that are running `cell` at one logged step."""
    if cell is None:
        yield
        return
    chosen = set(ranks) & set(cell.running)
    try:
        _hold(world, cell, chosen)
        yield
    finally:
        world.link.tell(chosen, "release")


def _hold(world: World, cell: RunningCell, ranks: set[int]) -> None:
    # No rank passes its next step until the furthest one's position is known.
    places = world.link.ask(ranks, "hold").all(_STEP_SECONDS)
    target = max((place["position"] for place in places.values()), default=0) + 1
    deadline = time.monotonic() + _STEP_SECONDS
    while ranks := ranks & set(cell.running):
        places = world.link.ask(ranks, "hold", position=target).all(_STEP_SECONDS)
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
                f"No step was logged within {_STEP_SECONDS:.0f} s on {name_ranks(late)}, and variables move "
                "only at ezpz.log calls: call it on every rank, or run %ezpz_cluster wait first."
            )
        time.sleep(0.01)


def push(world: World, cell: RunningCell | None, values: Mapping[str, Any]) -> None:
    """Set the variables on every rank, or on none."""
    ranks = world.free
    offer = transfer.Offer(transfer.pack(values, list(values)), world.address)
    sharers = max(Counter(world.members[rank].host for rank in ranks).values(), default=1)
    with contextlib.closing(offer), at_one_step(world, cell, ranks):
        try:
            _ask(world, ranks, "stage", ticket=offer.ticket, sharers=sharers)
        except BaseException:
            world.link.tell(ranks, "discard")
            raise
        _ask(world, ranks, "commit")


def pull(
    world: World, cell: RunningCell | None, names: list[str], ranks: Sequence[int]
) -> list[dict[str, Any]]:
    """Return the variables of each of `ranks`."""
    # A rank that holds whole values can be read while the others run, even if they log nothing.
    with at_one_step(world, cell, ranks):
        pulled = [_fetch(world, names, rank, gather=False) for rank in ranks]
    if None in pulled:
        with at_one_step(world, cell, world.alive):
            _check_shards(world, names)
            pulled = [_gather(world, cell, names, rank) for rank in ranks]
    return [values for values in pulled if values is not None]


def _fetch(world: World, names: list[str], rank: int, gather: bool) -> dict[str, Any] | None:
    try:
        ticket = _ask(world, [rank], "offer", names=names, local=world.address is None, gather=gather)[rank]
        return transfer.fetch(ticket) if ticket else None
    finally:
        world.link.tell([rank], "discard")


def _check_shards(world: World, names: list[str]) -> None:
    listed = ", ".join(f"`{name}`" for name in names)
    if len(world.free) < world.size or world.lost_collectives:
        raise UsageError(
            f"Gathering {listed} takes every rank, and not all can help: save each rank's shards from a cell."
        )
    shards = _ask(world, world.alive, "list_shards", names=names)
    if any(described != shards[0] for described in shards.values()):
        raise UsageError(f"The ranks differ in how {listed} is sharded: gather it in a cell, and pull that.")


def _gather(world: World, cell: RunningCell | None, names: list[str], rank: int) -> dict[str, Any] | None:
    helpers = world.link.ask([other for other in world.alive if other != rank], "help_gather", names=names)
    try:
        values = _fetch(world, names, rank, gather=True)
        helpers.all()
    except EzpzError:
        helpers.within(1.0)
        if helpers.waiting and cell is None:  # they are in a collective that `rank` has left
            repair.recover(world, Damage(set(), everything_closed=True), ())
        raise
    return values
