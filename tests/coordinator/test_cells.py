"""What the coordinator decides and says. tests/notebook has each behaviour once more, on real ranks."""

import asyncio

import pytest

from ezpz_nb.protocol.errors import CellInterrupted, RankDied, UsageError
from ezpz_nb.session.execution.cell import CellResult
from tests.coordinator.notebook import Notebook, new_cell, simulated


async def assert_in_step(notebook):
    assert isinstance(await notebook.run("await all_reduce()"), CellResult)
    assert len({rank.weights for rank in notebook.world.ranks}) == 1 and not notebook.world.mismatches


async def leave_rank_1_stuck(notebook):
    """Rank 0 is a step ahead, and rank 1 gets free 20 s later."""
    cell = await notebook.submit("if rank == 0: step()\nif rank == 1: await block(20)")
    await asyncio.sleep(1)
    notebook.stop(cell)
    await asyncio.sleep(2)
    assert "Stop again" in cell.output.text
    notebook.stop(cell)
    error = await notebook.outcome(cell)
    assert isinstance(error, CellInterrupted) and "cannot be freed: rank 1" in str(error)
    assert notebook.states == ["idle", "stuck", "idle"]


@simulated
async def test_a_repair_that_was_put_off_survives_a_stop_during_it(notebook):
    await leave_rank_1_stuck(notebook)
    with pytest.raises(UsageError, match="Still stuck"):
        await notebook.submit("pass")
    await asyncio.sleep(20)
    notebook.world.slow["rebuild_groups"] = 5
    cell = new_cell("print('ran')")
    submitted = asyncio.ensure_future(notebook.coordinator.submit(cell))
    await asyncio.sleep(2)
    assert notebook.state.repairing and notebook.state.pending_repair
    notebook.stop(cell)
    await submitted
    assert isinstance(cell.outcome, CellInterrupted) and "before the cell began" in str(cell.outcome)
    assert "copied from rank 0 to ranks 1-2" in cell.output.text and "ran" not in cell.output.text.split()
    await assert_in_step(notebook)


@simulated
async def test_a_cell_waits_for_the_repair_that_a_pull_began(notebook):
    await leave_rank_1_stuck(notebook)
    await asyncio.sleep(20)
    notebook.world.slow["survey"] = 5
    pull = asyncio.ensure_future(notebook.coordinator.repair(new_cell().output))
    await asyncio.sleep(1)
    await assert_in_step(notebook)
    assert pull.done() and notebook.world.heard.count((0, "rebuild_groups")) == 1


@simulated
async def test_a_repair_that_was_put_off_survives_its_kernel(notebook):
    await leave_rank_1_stuck(notebook)
    assert isinstance(await notebook.run("pass", ranks=[0]), CellResult)
    notebook.crash()
    later = Notebook(notebook.world, notebook.directory)
    assert await later.attach() is None and later.states == ["idle", "stuck", "idle"]
    await asyncio.sleep(20)
    await assert_in_step(later)


@simulated
async def test_a_fault_that_was_repaired_is_not_told_again_after_attach(notebook):
    await notebook.run("1 / rank; await all_reduce()")
    await asyncio.sleep(1)
    notebook.crash()
    later = Notebook(notebook.world, notebook.directory)
    assert await later.attach() is None and not later.state.pending_repair


@simulated
async def test_a_rank_that_is_silent_at_attach_is_stuck_until_it_ends_its_cell(notebook):
    await notebook.submit("await hold_gil(30)")
    await asyncio.sleep(1)
    notebook.crash()
    later = Notebook(notebook.world, notebook.directory)
    assert await later.attach() is None and later.states == ["stuck"] * 3
    await asyncio.sleep(30)
    await assert_in_step(later)


@pytest.mark.parametrize(
    ("seconds", "cause"), [(0, "On rank 1: ZeroDivisionError"), (100, "No answer within 61 s")]
)
@simulated
async def test_a_repair_that_fails_or_hangs_says_what_is_lost(notebook, seconds, cause):
    notebook.world.slow["rebuild_groups"] = seconds
    notebook.world.ranks[1].handlers["rebuild_groups"] = lambda _: None if seconds else 1 / 0
    error = str(await notebook.run("1 / rank; await all_reduce()"))
    assert f"The repair failed. {cause}" in error and "Variables are intact" in error
    assert notebook.state.status().state == "broken" and cause in notebook.ranks.log.text()


@simulated
async def test_output_that_raises_costs_one_cell_and_not_the_cluster(notebook):
    cell = await notebook.submit("print(1); await sleep(2); await all_reduce()")
    cell.output.write = lambda *_: 1 / 0
    assert isinstance(await notebook.outcome(cell), ZeroDivisionError)
    assert notebook.states == ["stuck"] * 3 and "Traceback" in notebook.ranks.log.text()
    await asyncio.sleep(3)
    await assert_in_step(notebook)


@simulated
async def test_an_error_that_blocks_nobody_closes_no_group(notebook):
    error = await notebook.run("await all_reduce(); 1 / rank; await sleep(3)")
    assert (error.ranks, error.ename) == ((0,), "ZeroDivisionError")
    assert not {"close_groups", "rebuild_groups"} & {operation for _, operation in notebook.world.heard}


@simulated
async def test_a_slow_rank_is_explained_and_left_alone(notebook):
    cell = await notebook.submit("if rank == 1: await sleep(20)\nawait all_reduce()")
    await asyncio.sleep(10)
    assert "ranks 0,2: waiting in all_reduce" in cell.output.text and "rank 1: running" in cell.output.text
    assert notebook.states == ["waiting", "busy", "waiting"]
    assert isinstance(await notebook.outcome(cell), CellResult) and "went on" in cell.output.text


@simulated
async def test_with_a_backend_that_cannot_abort_the_prompt_comes_back(notebook):
    notebook.world.refusal = "no abort here"
    error = str(await notebook.run("if rank == 2: 1 / 0\nawait all_reduce()"))
    assert "cannot be freed: ranks 0-1" in error and "no abort here" in error
    assert notebook.states == ["stuck", "stuck", "idle"]
    assert (0, "close_groups") not in notebook.world.heard


@simulated
async def test_a_time_out_gives_up_on_a_silent_rank_with_no_second_stop(notebook):
    error = await notebook.run("if rank == 2: await hold_gil(600)", timeout=5)
    assert isinstance(error, CellInterrupted) and notebook.states == ["idle", "idle", "stuck"]
    assert "Stopped by --timeout after 5 s" in str(error) and "rank 2: no answer; compiled code" in str(error)


@simulated
async def test_one_cell_runs_at_a_time_and_none_after_the_cluster_has_stopped(notebook):
    cell = await notebook.submit("await sleep(600)", background=True)
    with pytest.raises(UsageError, match="background cell is running"):
        await notebook.submit("pass")
    await notebook.coordinator.shut_down()
    assert isinstance(cell.outcome, CellInterrupted) and "Stopped" in cell.output.text
    assert not any(rank.alive for rank in notebook.world.ranks)
    with pytest.raises(UsageError, match="was stopped"):
        await notebook.submit("pass")


@simulated
async def test_all_ranks_get_the_answer_to_one_question(notebook):
    cell = await notebook.submit("await sleep(rank); print(await input('name? '))")
    await asyncio.sleep(0.5)
    notebook.coordinator.answer(cell, cell.prompts.get_nowait().key, "Ada")
    assert "Ada" in (await notebook.outcome(cell)).text
    assert cell.prompts.get_nowait() is None
    assert all(rank.answers == {"1:name? ": "Ada"} for rank in notebook.world.ranks)


@simulated
async def test_the_end_of_the_job_is_named_in_place_of_each_death(notebook):
    notebook.ranks.transport.job_ending = lambda deaths: "Slurm job 7 was cancelled"
    error = await notebook.run("die()")
    assert isinstance(error, RankDied)
    assert str(error).startswith("Slurm job 7 was cancelled, and its ranks with it.")
