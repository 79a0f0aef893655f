"""Every request gets a reply, every wait ends, and the event log says what happened."""

import asyncio
import re
import threading
from pathlib import Path

import pytest

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.session.ranks.event_log import EARLIER_CHARACTERS, MAX_ENTRIES, EventLog
from ezpz_nb.session.ranks.state import Transitions
from tests.coordinator.notebook import simulated
from tests.notebook.helpers import eventually


class FromTheFuture(requests.Request):
    pass


@pytest.mark.parametrize(
    ("handler", "complaint"),
    [
        (None, "On ranks 0-2: this rank does not know the request 'from_the_future'"),
        (lambda _: 1 / 0, "On ranks 0-2: ZeroDivisionError"),
        (lambda _: exit(3), "On ranks 0-2: SystemExit"),
        (lambda _: {1, 2}, "On ranks 0-2: TypeError"),  # a reply that JSON cannot carry
    ],
)
@simulated
async def test_an_unknown_or_failing_request_gets_an_error(notebook, handler, complaint):
    if handler:
        for rank in notebook.world.ranks:
            rank.handlers.update([FromTheFuture.handled_by(handler)])
    with pytest.raises(EzpzError, match=complaint):
        await notebook.ranks.call(range(3), FromTheFuture(), 60)


@simulated
async def test_the_error_of_a_request_that_nobody_awaits_is_shown_and_logged(notebook):
    cell = await notebook.submit("await sleep(1)")
    notebook.ranks.tell([1], FromTheFuture())
    assert "[1] ezpz_nb: from_the_future failed" in (await notebook.outcome(cell)).text
    assert "rank 1: from_the_future failed" in notebook.ranks.log.text()


@simulated
async def test_a_wait_ends_at_its_deadline_or_with_a_death_or_with_the_cluster(notebook):
    ranks = notebook.ranks
    await notebook.submit("await hold_gil(1000 * rank)")
    await asyncio.sleep(1)
    with pytest.raises(EzpzError, match="No answer within 5 s from ranks 1-2"):
        await ranks.call(range(3), requests.Probe(), 5)
    assert list(await ranks.poll(range(3), requests.Probe(), 5)) == [0]
    for rank, end, cause in (
        (1, notebook.world.ranks[1].die, "SIGKILL"),
        (2, ranks.disconnect, "was stopped"),
    ):
        notebook.world.loop.call_later(1, end)
        for _ in ("while it is awaited", "and afterwards"):
            with pytest.raises(EzpzError, match=f"On rank {rank}: the process .*{cause}"):
                await ranks.call([rank], requests.Probe(), float("inf"))


def test_only_the_owner_changes_the_state():
    transitions = Transitions(threading.Thread(), EventLog())
    with pytest.raises(AssertionError, match="only the owner"):
        transitions.start_began()
    assert transitions.state.phase == "stopped"


@simulated
async def test_a_state_once_read_stays_as_it_was(notebook):
    before = notebook.state
    status = before.status()
    await notebook.run("if rank: die()\nawait sleep(1)")
    assert notebook.states == ["idle", "dead", "dead"] and before.status() == status


@simulated
async def test_the_log_tells_a_fault_from_its_cause_to_its_repair(notebook):
    await notebook.run("if rank != 1: step()\n1 / (rank - 1)\nawait all_reduce()")
    log = notebook.ranks.log.text()
    story = [
        "cell      ranks 0-2: began In[1]",
        "fault     rank 1: raised ZeroDivisionError",
        "recovery  closing groups 0@0, because a peer has left the cell",
        "ranks 0,2: in all_reduce, having begun {'0@0': 1}",
        "rebuilding groups 0@0",
        "copying `optimizer` (optimizer) from rank 0",
        "repaired",
        "the cell ended with CellError",
    ]
    places = [log.index(line) for line in story]
    assert places == sorted(places)


def test_the_log_is_bounded_and_good_cells_push_out_neither_the_start_nor_a_fault():
    log = EventLog()
    log.add("cluster", "starting")
    for rank in range(1024):
        log.add("death", "was killed", [rank])
    log.add("fault", f"first{'.' * 10**6}last")
    for number in range(10_000):
        log.add("cell", f"began In[{number}]", [0])
    left_out, start, deaths, fault, *cells = log.text().splitlines()
    assert left_out == f"({10_000 - MAX_ENTRIES:,} older events are left out)"
    assert start.endswith("starting") and deaths.endswith("ranks 0-1023: was killed")
    assert "first" in fault and fault.endswith("last") and len(fault) < 5000
    assert len(cells) == MAX_ENTRIES and cells[-1].endswith("rank 0: began In[9999]")


def test_a_kept_log_passes_from_kernel_to_caretaker_and_back_with_each_event_once(tmp_path):
    kernel, caretaker = EventLog(), EventLog()
    kernel.copy_to(tmp_path)
    kernel.add("fault", "first \ud800")
    # It is written at once, since a kernel that is killed runs no exit handler.
    eventually(lambda: "first" in (tmp_path / "events.json").read_text())
    kernel.copy_to(None)
    caretaker.inherit(tmp_path)
    caretaker.add("recovery", "second")
    caretaker.copy_to(tmp_path)
    for log in (kernel, EventLog()):
        log.inherit(tmp_path)
        log.add("cluster", "third")
        assert sorted(line.split()[3] for line in log.text().splitlines()) == ["first", "second", "third"]


def inherited_log(folder):
    log = EventLog()
    log.inherit(folder)
    return log


def test_a_kept_log_stays_bounded_and_a_bad_folder_costs_only_the_copy(tmp_path):
    for number in range(4):
        log = inherited_log(tmp_path)
        for _ in range(MAX_ENTRIES):
            log.add("fault", f"{'.' * 1000} kernel {number}")
        log.copy_to(tmp_path)
    log = inherited_log(tmp_path)
    first, *_, last = log.text().splitlines()
    assert first == "(older events are left out)" and last.endswith("kernel 3")
    assert len(log.text()) < EARLIER_CHARACTERS + 100

    (tmp_path / "events.json").write_text("{")
    log = inherited_log(tmp_path)
    log.add("cluster", "attached")
    log.copy_to(tmp_path / "missing")
    assert log.text().split()[2:] == ["cluster", "attached"]


def test_the_agent_handles_every_request():
    declared = {
        name for name, kind in vars(requests).items() if isinstance(getattr(kind, "operation", 0), str)
    }
    agent = (Path(requests.__file__).parents[1] / "engine" / "agent.py").read_text()
    assert set(re.findall(r"requests\.(\w+)\.handled_by", agent)) == declared and len(declared) > 30
