"""Seeded orderings of finish, error, Stop, death and attach. Whatever the order, the same things must hold."""

import asyncio
from collections import Counter

import pytest

from ezpz_nb.protocol.errors import CellError, CellInterrupted, RankDied
from ezpz_nb.session.execution.cell import CellResult
from tests.coordinator.notebook import Notebook, simulate

ORDERINGS = 2000
CELL = """for turn in range(3):
    await sleep(pause)
    if turn == last_turn: await fault()
    await all_reduce()
    await sleep(pause)
    step()
print('done')"""


async def boom():
    raise ValueError("boom")


def plan_faults(world, kinds):
    """Give each rank its own pace, and a fault to as many ranks as there are `kinds`."""
    choose = world.random.choice
    for rank in world.ranks:
        rank.names.update(pause=choose([0, 0.001, 0.02, 0.1]), last_turn=None)
    for kind in kinds:
        rank = choose(world.ranks)
        faults = {
            "error": boom,
            "blocked": lambda rank=rank: rank.block(choose([0.3, 1.2, 3])),
            "holds the GIL": lambda rank=rank: rank.hold_gil(choose([0.3, 1.2, 3])),
        }
        rank.names.update(last_turn=choose(range(3)), fault=faults[kind])


async def one_ordering(notebook):
    world, chance = notebook.world, notebook.world.random
    in_code = [kind for kind in ("error", "error", "blocked", "holds the GIL") if chance.random() < 0.25]
    from_outside = [kind for kind in ("stop", "stop", "death", "attach") if chance.random() < 0.3]
    chance.shuffle(from_outside)
    plan_faults(world, in_code)
    cell = await notebook.submit(CELL)
    stopped = False

    for kind in from_outside:
        await asyncio.sleep(chance.choice([0.01, 0.3, 1]) * chance.random())
        if kind == "stop":
            if cell and not cell.outcome:
                stopped = True
            notebook.stop(cell)
        elif kind == "death":
            chance.choice(world.ranks).die()
        else:
            notebook.crash()
            await asyncio.sleep(chance.random())
            notebook = Notebook(world, notebook.directory)
            cell = await notebook.attach()
            stopped = False
        state = notebook.state
        assert state.running.isdisjoint([*state.stuck, *state.dead])
        assert state.stuck.keys().isdisjoint(state.dead)

    outcome = None
    if cell:  # after an attach there may be none to follow
        outcome = await notebook.outcome(cell, seconds=15)
        assert outcome, "the cell never ended"
    failures = {
        rank.rank: rank.finished.failure for rank in world.ranks if rank.alive and rank.finished.failure
    }
    if isinstance(outcome, CellResult):
        assert not any(failures.get(rank) or world.ranks[rank].busy for rank in outcome.ranks)
        assert "attach" in from_outside or outcome.text.count("done")
    elif isinstance(outcome, RankDied):
        assert outcome.ranks == tuple(world.deaths)
    elif isinstance(outcome, CellInterrupted):
        assert stopped
    elif outcome:
        assert type(outcome) is CellError, outcome
        errors = [rank for rank, failure in failures.items() if failure.kind == "error"]
        if errors:
            assert outcome.ename == "ValueError"
        else:
            assert "attach" in from_outside or world.deaths or not all(rank.alive for rank in world.ranks)
    if not from_outside and not in_code:
        assert isinstance(outcome, CellResult)

    await asyncio.sleep(7)  # every blocked call returns, and every death is known
    alive = [rank.rank for rank in world.ranks if rank.alive]
    if len(alive) < len(world.ranks):
        assert notebook.states == ["idle" if rank.alive else "dead" for rank in world.ranks]
        assert not alive or isinstance(await notebook.run("print(1)", ranks=alive), CellResult)
    else:
        assert notebook.states == ["idle"] * len(alive)
        assert isinstance(await notebook.run("await all_reduce()"), CellResult)
        assert len({rank.weights for rank in world.ranks}) == 1, "replicas differ, and nothing was said"
        assert notebook.state.status().state == "idle" and not notebook.state.pending_repair
    assert not world.mismatches
    log = notebook.ranks.log.text()
    assert "Traceback" not in log and "AssertionError" not in log
    return type(outcome).__name__


@pytest.mark.parametrize("size", [2, 4])
def test_every_ordering_ends_the_cell_truthfully_and_leaves_ranks_that_work(size, tmp_path):
    outcomes = Counter()
    for seed in range(ORDERINGS // 2):
        try:
            outcomes[simulate(one_ordering, tmp_path, size, seed)] += 1
        except Exception as error:
            raise AssertionError(f"with {size} ranks and seed {seed}") from error
    assert min(outcomes[kind.__name__] for kind in (CellResult, CellError, CellInterrupted, RankDied)) > 50
