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
            "deaf": lambda rank=rank: rank.hold_gil(choose([0.3, 1.2, 3])),
        }
        rank.names.update(last_turn=choose(range(3)), fault=faults[kind])


async def one_ordering(notebook):
    world, chance = notebook.world, notebook.world.random
    in_code = [kind for kind in ("error", "error", "blocked", "deaf") if chance.random() < 0.25]
    from_outside = [kind for kind in ("stop", "stop", "death", "attach") if chance.random() < 0.3]
    chance.shuffle(from_outside)
    plan_faults(world, in_code)
    cell, stopped = await notebook.submit(CELL), False

    for kind in from_outside:
        await asyncio.sleep(chance.choice([0.01, 0.3, 1]) * chance.random())
        if kind == "stop":
            stopped = stopped or bool(cell and not cell.outcome)
            notebook.stop(cell)
        elif kind == "death":
            chance.choice(world.ranks).die()
        else:
            notebook.crash()
            await asyncio.sleep(chance.random())
            notebook = Notebook(world, notebook.directory)
            cell, stopped = await notebook.attach(), False
        state = notebook.state
        assert not state.running & {*state.stuck, *state.dead} and not state.stuck.keys() & state.dead.keys()

    outcome = cell and await notebook.outcome(cell, seconds=15)
    assert outcome or not cell, "the cell never ended"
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
        assert (
            outcome.ename == "ValueError"
            if errors
            else "attach" in from_outside or world.deaths or not all(rank.alive for rank in world.ranks)
        )
    if "attach" not in from_outside and not from_outside + in_code:
        assert isinstance(outcome, CellResult)

    await asyncio.sleep(7)  # every blocked call returns, and every death is known
    alive = [rank.rank for rank in world.ranks if rank.alive]
    if len(alive) < len(world.ranks):
        assert notebook.states == ["idle" if rank.alive else "dead" for rank in world.ranks]
        assert not alive or isinstance(await notebook.run("print(1)", ranks=alive), CellResult)
    else:
        assert notebook.states == ["idle"] * len(alive)
        assert isinstance(await notebook.run("await all_reduce()"), CellResult)
        assert len({rank.weights for rank in world.ranks}) == 1, "replicas differ, with no word"
        assert notebook.state.status().state == "idle" and not notebook.state.damage
    assert not world.mismatches
    assert "Traceback" not in (log := notebook.ranks.log.text()) and "AssertionError" not in log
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
