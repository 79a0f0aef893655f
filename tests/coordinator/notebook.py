"""A kernel's coordinator over simulated ranks, with a user's actions as coroutines."""

import asyncio
import functools
import inspect
import threading

from ezpz_nb.session.execution.cell import Cell
from ezpz_nb.session.execution.coordinator import Coordinator
from ezpz_nb.session.metrics.dashboard import CellDashboard, SeenRuns
from ezpz_nb.session.output.target import Output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.owner import Owner
from ezpz_nb.session.ranks.state import Member
from tests.coordinator.simulation import InProcessTransport, VirtualLoop, World


class Page(Output):
    text = ""

    def write(self, text, stream="stdout"):
        self.text += text


def new_cell(source="", **options):
    page = Page()
    return Cell(page, CellDashboard(SeenRuns(), page, None), (), source, **options)


class Notebook:
    def __init__(self, world, directory):
        self.world = world
        self.directory = directory
        self.ranks = Ranks(Owner(world.loop, threading.current_thread()), EventLog())
        self.coordinator = Coordinator(self.ranks)
        members = [Member("node", 100 + rank.rank, "cpu") for rank in world.ranks]
        self.ranks.connect(InProcessTransport(world, directory), len(members), members)

    @property
    def state(self):
        return self.ranks.state

    @property
    def states(self):
        return [rank.state for rank in self.state.status().ranks]

    async def attach(self):
        """Return the cell that the earlier kernel left, if it needs following."""
        cell = new_cell()
        replies = await self.ranks.say_hello(10)
        await asyncio.sleep(10 * self.world.delay())  # another thread claims the cluster meanwhile
        return cell if self.coordinator.take_over(cell, replies) else None

    async def submit(self, source, **options):
        cell = new_cell(source, **options)
        await self.coordinator.submit(cell)
        return cell

    async def outcome(self, cell, seconds=120):
        await self.ranks.until(lambda: cell.outcome, seconds)
        return cell.outcome

    async def run(self, source, **options):
        return await self.outcome(await self.submit(source, **options))

    def stop(self, cell):
        self.coordinator.interrupt(cell)

    def crash(self):
        """End the kernel without telling its ranks."""
        self.ranks.transport.close()


def simulate(scenario, directory, size=3, seed=0):
    """Run `scenario(notebook)` on new ranks, and fail if anything raised in the background."""
    loop = VirtualLoop()
    errors = []
    loop.set_exception_handler(lambda _, context: errors.append(context))

    async def main():
        notebook = Notebook(World(loop, size, seed), directory)
        notebook.ranks.change.ranks_answered(await notebook.ranks.say_hello(10))
        try:
            return await scenario(notebook)
        finally:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    try:
        result = loop.run_until_complete(main())
    finally:
        loop.close()
    assert not errors
    return result


def simulated(test):
    """Make a pytest test of a coroutine whose first argument is a Notebook with three ranks."""

    def run(tmp_path, **parameters):
        for seed in range(3):
            simulate(functools.partial(test, **parameters), tmp_path, seed=seed)

    notebook, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([notebook.replace(name="tmp_path"), *rest])
    return run
