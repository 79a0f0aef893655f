"""Makes the ranks usable again after a cell has failed: groups, then models, then replicas."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Collection

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.collective_counts import NEW_GROUP, blocked_groups
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.requests import Request, Value
from ezpz_nb.recovery import plan, report
from ezpz_nb.session.faults.probing import counts_of
from ezpz_nb.session.faults.unblock import QUIET_SECONDS, Groups, is_quiet, name_groups, with_neighbours
from ezpz_nb.session.ranks.client import UNTIL_STOPPED, Ranks
from ezpz_nb.session.ranks.state import PendingRepair

_QUIET_TRIES = 30
_STEP_SECONDS = 60.0
_WHOLE_MODEL_SECONDS = 3600.0  # for a step that reads or copies every parameter
SAVE_AND_RESTART = "%ezpz_cluster restart --keep-variables moves the variables to new ranks."
NOT_RECOVERED = (
    "Recovery is off, so nothing was repaired or compared. If the ranks stopped at different places, their "
    "collectives and models may be out of step: run %ezpz_cluster restart --keep-variables."
)


async def repair_if_due(ranks: Ranks) -> list[str]:
    """Carry out the pending repair, unless a rank is stuck or dead. Return what the user should know."""
    await ranks.until(lambda: not ranks.state.repairing, UNTIL_STOPPED)
    state, pending = ranks.state, ranks.state.pending_repair
    if not pending or state.stuck or state.dead:
        return []
    ranks.change.repair_began()
    try:
        if state.lost_collectives:
            return [state.lost_collectives] if pending.closed is None else []
        notes = await _resync_models(ranks, await _rebuild_groups(ranks, pending.closed), pending)
        ranks.log.add("recovery", "\n".join(["repaired", *notes]))
        ranks.tell(state.alive, requests.Acknowledge())
        return notes
    except Exception as error:
        cause = str(error) if isinstance(error, EzpzError) else repr(error)
        why = (
            f"The repair failed. {cause.rstrip('.')}. Collectives are lost, and replicas have not been "
            "compared. Variables are intact."
        )
        return [_give_up(ranks, ranks.state.alive, why)]
    finally:
        ranks.change.repair_ended()
        ranks.wake()


def give_up_devices(ranks: Ranks, failed_devices: Collection[int]) -> str:
    """After a fatal error on a GPU, its process can use neither the GPU nor any communicator."""
    why = (
        f"After this error the device of {name_ranks(failed_devices)} cannot be used again: the tensors on "
        "it and collectives are lost. Other variables are intact."
    )
    ranks.change.devices_failed(failed_devices)
    return _give_up(ranks, set(ranks.state.alive) - set(failed_devices), why)


async def reopen(ranks: Ranks) -> str:
    """Give the ranks a default group again, after a cell has destroyed it."""
    await _step(ranks, "making a new default group", requests.Reopen(_new_generation()))
    return "The cell destroyed the default process group, so there is a new one. Wrap your models again."


def _give_up(ranks: Ranks, may_be_waiting: Collection[int], why: str) -> str:
    ranks.tell(may_be_waiting, requests.CloseGroups(None))
    ranks.log.add("recovery", why)
    advice = f"{why} {SAVE_AND_RESTART}"
    ranks.change.collectives_lost(advice)
    return advice


def _new_generation() -> int:
    """Return a number for fresh store keys, which no kernel has used with these ranks before."""
    return time.time_ns() // 1000


async def _step(
    ranks: Ranks, what: str, request: Request[Value], seconds: float = _STEP_SECONDS
) -> dict[int, Value]:
    ranks.log.add("recovery", what)
    return await ranks.call(range(ranks.state.size), request, seconds + ranks.state.size / 4)


async def _rebuild_groups(ranks: Ranks, closed: Groups) -> Groups:
    probes = await _step(ranks, "comparing the counts of collectives", requests.Probe())
    counts = counts_of(probes)
    # An asynchronous collective can be left waiting although its rank has finished the cell.
    still_open = blocked_groups(counts, counts).difference(closed or ())
    groups = None if closed is None else with_neighbours(closed | still_open, probes)
    if groups == set():
        return groups
    if groups is not None and still_open - {NEW_GROUP}:
        for _ in range(_QUIET_TRIES):
            await asyncio.sleep(QUIET_SECONDS)
            before = probes
            probes = await _step(ranks, "waiting for transfers to end", requests.Probe())
            if is_quiet(before, probes, groups):
                break
    names = None if groups is None else sorted(groups)
    await _step(ranks, f"closing {name_groups(groups)}", requests.CloseGroups(names))
    await _step(ranks, "opening the gate", requests.OpenGate(_new_generation()))
    group_count = max(each[NEW_GROUP] for each in counts.values())
    await _step(ranks, f"rebuilding {name_groups(groups)}", requests.RebuildGroups(names, group_count))
    return groups


async def _resync_models(ranks: Ranks, rebuilt: Groups, pending: PendingRepair) -> list[str]:
    async def survey(what: str, keys: list[str]) -> plan.Surveys:
        return await _step(ranks, what, requests.Survey(keys), _WHOLE_MODEL_SECONDS)

    surveys, notes = await survey("listing training state", []), []
    latest = max(each["cell"] for each in surveys.values())
    ran = {rank for rank in pending.ran if surveys[rank]["cell"] == latest}
    # A typo in a cell that touched no model must not disturb a forward pass that awaits its backward.
    has_trained = pending.active or rebuilt != set() or plan.any_gradients(surveys)
    if reset := plan.resets(surveys, rebuilt, has_trained):
        models = [*reset.keys, "any other models"] if reset.all_others else reset.keys
        replies = await _step(ranks, f"resetting {', '.join(models)}", reset)
        notes = sorted({note for reply in replies.values() for note in reply})
    if has_trained:
        fault = requests.NoteFault(plan.agreed_loaders(surveys))
        await _step(ranks, "dropping half-done accumulations", fault)
    keys = plan.to_compare(surveys, has_trained)
    if keys or reset:
        surveys = await survey("comparing replicas", keys)
    copies = plan.copies(surveys, ran, pending.new_ranks)
    for copy in copies:
        part, secret = copy.part, secrets.token_hex()
        request = requests.Resync(part.key, part.group, copy.source, copy.targets, secret)
        what = f"copying {part.first['name']} ({part.key}) from rank {copy.source}"
        await _step(ranks, what, request, _WHOLE_MODEL_SECONDS)
    if copies:
        surveys = await survey("checking the copies", keys)
    return notes + report.describe(copies, surveys, ran)
