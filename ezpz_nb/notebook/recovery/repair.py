"""Makes the ranks usable again after a cell has failed: groups, then models, then replicas."""

from __future__ import annotations

import secrets
import time
from collections.abc import Collection

from ezpz_nb.notebook.ranks.state import Damage, World
from ezpz_nb.notebook.recovery import recovery_plan
from ezpz_nb.notebook.recovery.unblock import QUIET_SECONDS, is_quiet, ledgers_of, with_neighbours
from ezpz_nb.protocol.collective_counts import NEW_GROUP, stranded_groups
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import name_ranks

_QUIET_TRIES = 30
SAVE_AND_RESTART = "Save what you need with %ezpz_pull or from a cell, then run %ezpz_cluster restart."
NOT_RECOVERED = (
    "Recovery is off, so nothing was repaired or compared. If the ranks stopped at different places, their "
    "collectives and models may be out of step: run %ezpz_cluster restart."
)


def recover(world: World, damage: Damage, ran: Collection[int]) -> list[str]:
    """Repair the world, whose ranks are all idle. Return what the user should know."""
    if world.lost_collectives:
        return [world.lost_collectives] if damage.everything_closed else []
    try:
        rebuilt = _repair_groups(world, damage)
        return _mend_models(world, rebuilt, damage.active, ran)
    except EzpzError as error:
        world.link.tell(
            world.alive, "close_groups", names=None
        )  # some may be waiting for the one that failed
        world.lost_collectives = (
            f"The repair failed. {str(error).rstrip('.')}. Collectives are lost, and replicas have not been "
            f"compared. Variables are intact. {SAVE_AND_RESTART}"
        )
        return [world.lost_collectives]


def give_up_devices(world: World, ranks: Collection[int]) -> str:
    """An error in a kernel spoils its process's context, and with it every communicator."""
    world.link.tell(set(world.alive) - set(ranks), "close_groups", names=None)
    world.lost_collectives = (
        f"After this error the device of {name_ranks(ranks)} cannot be used again: the tensors on it and "
        f"collectives are lost. Other variables are intact. {SAVE_AND_RESTART}"
    )
    return world.lost_collectives


def reopen(world: World) -> str:
    """Give the ranks a default group again, after a cell has destroyed it."""
    world.link.ask(world.alive, "reopen", generation=world.new_generation()).all(world.patience)
    return "The cell destroyed the default process group, so there is a new one. Wrap your models again."


def _repair_groups(world: World, damage: Damage) -> set[str] | None:
    link, ranks = world.link, world.alive
    snapshot = link.ask(ranks, "probe").all(world.patience)
    ledgers = ledgers_of(snapshot)
    # An asynchronous collective can be left waiting although its rank has finished the cell.
    still_open = stranded_groups(ledgers, ledgers) - damage.closed
    groups = None if damage.everything_closed else with_neighbours(damage.closed | still_open, snapshot)
    if groups == set():
        return groups
    for _ in range(_QUIET_TRIES if groups is not None and still_open - {NEW_GROUP} else 0):
        time.sleep(QUIET_SECONDS)
        before, snapshot = snapshot, link.ask(ranks, "probe").all(world.patience)
        if is_quiet(before, snapshot, groups):
            break
    names = None if groups is None else sorted(groups)
    link.ask(ranks, "close_groups", names=names).all(world.patience)
    link.ask(ranks, "open_gate", generation=world.new_generation()).all(world.patience)
    group_count = max(ledger[NEW_GROUP] for ledger in ledgers.values())
    link.ask(ranks, "rebuild", names=names, group_count=group_count).all(world.patience)
    return groups


def _mend_models(world: World, rebuilt: set[str] | None, active: bool, ran: Collection[int]) -> list[str]:
    link, ranks = world.link, world.alive
    # A typo in a cell that touched no model must not disturb a forward pass that awaits its backward.
    touched = active or rebuilt != set()
    surveys = link.ask(ranks, "survey", compare=touched).all()
    remedy = recovery_plan.decide(surveys, rebuilt, ran)
    sharded = touched or any(survey["mid_iteration"] for survey in surveys.values())
    if sharded or remedy.resets:
        failed = link.ask(ranks, "reset", keys=remedy.resets, sharded=sharded).all(world.patience)
        remedy.notes += [
            f"This torch cannot make {name} forget its half-done iteration. Its parameters are intact: "
            "copy its state_dict() into a newly wrapped model."
            for name in sorted({name for names in failed.values() for name in names})
        ]
    if touched:  # so that backends drop a half-done accumulation together
        link.ask(ranks, "note_fault").all(world.patience)
    for key, source, parts in remedy.copies:
        link.ask(ranks, "align", key=key, source=source, names=parts, secret=secrets.token_hex()).all()
    return remedy.notes
