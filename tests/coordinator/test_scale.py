"""The kernel's work for a message must not grow with the number of ranks."""

import asyncio
from collections import Counter

import pytest

from ezpz_nb.protocol import events, requests
from ezpz_nb.session.execution import running
from ezpz_nb.session.inspection import asking
from tests.coordinator.notebook import simulate, simulated


def test_a_crowd_of_events_wakes_the_owner_once_and_keeps_its_order(tmp_path, monkeypatch):
    async def scenario(notebook):
        loop, calls = notebook.world.loop, []
        call = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *job: calls.append(call(*job)))
        for memory in range(999):
            notebook.world.deliver(memory % 3, [events.Vitals(memory, 0, False)])
        await asyncio.sleep(0)
        assert len(calls) == 1
        assert [member.vitals.memory for member in notebook.state.members.values()] == [996, 997, 998]

    simulate(scenario, tmp_path)


def describe_as(notebook, kinds):
    """Give each rank the details of its kind, and return the ranks that get asked for them."""
    asked = []
    for rank, kind in zip(notebook.world.ranks, kinds):

        def details(_, rank=rank, kind=kind):
            asked.append(rank.rank)
            return {"tensors": [kind], "modules": {}}

        brief = requests.Describe.handled_by(lambda _, rank=rank, kind=kind: ({"memory": rank.rank}, kind))
        progress = requests.SendProgress.handled_by(lambda _: {})
        rank.handlers.update([brief, progress, requests.SendDetails.handled_by(details)])
    return asked


@simulated
async def test_one_replica_sends_the_details_for_all(notebook):
    asked = describe_as(notebook, "aba")
    views = (await asking._look(notebook.ranks, requests.Describe("job", True, "x"))).values
    assert sorted(asked) == [0, 1]
    assert views == {
        rank: {"memory": rank, "tensors": [kind], "modules": {}} for rank, kind in enumerate("aba")
    }
    assert views[0]["tensors"] is views[2]["tensors"]


@pytest.mark.parametrize("fate", ["dies", "freezes"])
@simulated
async def test_the_next_replica_steps_in(notebook, fate):
    asked = describe_as(notebook, "aaa")
    first = notebook.world.ranks[0]

    def fail(_):
        first.events_lane.blocked_until = first.requests_lane.blocked_until = (
            notebook.world.loop.time() + 1000
        )
        if fate == "dies":
            first.die()

    first.handlers.update([requests.SendDetails.handled_by(fail)])
    replies = await asking._look(notebook.ranks, requests.Describe("job", True, "x"))
    assert (asked, sorted(replies.values)) == ([1], [1, 2])
    assert set(replies.errors if fate == "dies" else replies.waiting) == {0}


@simulated
async def test_ranks_whose_replies_are_queued_are_not_left_out(notebook):
    """The kernel takes 5 s for each reply, and the answers to its pings are queued behind those."""
    for rank in notebook.world.ranks:
        rank.handlers.update([requests.ListVariables.handled_by(lambda _: {})])
        rank.handlers.update([requests.SendProgress.handled_by(lambda _: {})])
    notebook.world.slow["send_progress"] = 100
    for rank in notebook.world.ranks:
        rank.events_lane.last = notebook.world.loop.time() + 5 * (rank.rank + 1)
    replies = await asking._look(notebook.ranks, requests.ListVariables("job", True, []))
    assert sorted(replies.values) == [0, 1, 2]


def test_ranks_that_fail_in_waves_do_not_flood_the_others(tmp_path, monkeypatch):
    # At a sixteenth of the rate, 64 ranks stand for 1,024.
    monkeypatch.setattr(running, "_ABANDON_REQUESTS_PER_SECOND", running._ABANDON_REQUESTS_PER_SECOND / 16)

    async def scenario(notebook):
        await notebook.run("await sleep(rank / 64); 1 / 0")
        return Counter(operation for _, operation in notebook.world.heard)["abandon"]

    assert 0 < simulate(scenario, tmp_path, size=64) < 4 * 64
