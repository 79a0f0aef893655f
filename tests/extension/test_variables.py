"""The kernel's side of the panel's list of variables."""

import json
import queue
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ezpz_nb.notebook.frontend.panel_variables import PanelVariables, excerpt
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session.ranks.state import ClusterState, Silent
from ezpz_nb.views.variables import Listing, Variable
from tests.extension.test_kernel_side import act, ask
from tests.metrics.helpers import eventually
from tests.notebook.helpers import begin, on_ranks

RUNNING = ClusterState("running", size=2)


def variable(name, **changes):
    return replace(Variable(name, "int", None, "", None, "same", "1", {}, ""), **changes)


class World:
    """Ranks that answer when the test lets them."""

    def __init__(self):
        self.ranks, self.answers, self.threads = SimpleNamespace(state=RUNNING), queue.Queue(), []
        self.panel = PanelVariables(lambda: self.ranks, self.list_variables)

    def list_variables(self):
        answers = self.answers
        self.threads.append(threading.current_thread())
        answer = answers.get(timeout=60)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def take(self, answer):
        self.panel.take()
        self.answers.put(answer)
        eventually(lambda: not self.panel.describe({})["pending"])
        return self.panel.describe({})


@pytest.fixture
def world():
    return World()


def test_only_asking_takes_a_list_and_its_rows_are_sent_once(world):
    assert world.panel.describe({}) == {"pending": False, "error": None, "taken": None}
    world.panel.take()
    first = world.take(Listing([variable("a"), variable("b")], ["Rank 1 is dead."]))["list"]
    assert [row["name"] for row in first["rows"]] == ["a", "b"] and first["notes"] == ["Rank 1 is dead."]
    has = {"id": first["id"], "filter": ""}
    assert "list" not in world.panel.describe({"filter": "", "has": has})
    assert world.panel.describe({"filter": "B", "has": has})["list"]["rows"] == first["rows"][1:]
    assert world.panel.describe(None) is None  # a page of an earlier release
    assert len(world.threads) == 1


@pytest.mark.parametrize("change", [{"last_cell": 1}, {"changes": 1}, {"dead": {1: Silent()}}])
def test_a_list_goes_out_of_date(world, change):
    assert not world.take(Listing([], []))["taken"]["outdated"]
    world.ranks.state = replace(RUNNING, **change)
    assert world.panel.describe({})["taken"]["outdated"]
    assert not world.take(Listing([], []))["taken"]["outdated"]


def test_a_failure_keeps_the_earlier_list_and_is_shown_until_things_change(world):
    taken = world.take(Listing([], []))["taken"]
    failed = world.take(UsageError("No rank\nanswers."))
    assert (failed["error"], failed["taken"]) == ("No rank answers.", taken)
    assert world.take(KeyError("x"))["error"] == "KeyError: 'x'"
    world.ranks.state = replace(RUNNING, last_cell=1)
    assert world.panel.describe({})["error"] is None


def test_new_ranks_get_nothing_of_the_old_ones(world):
    world.take(Listing([variable("old")], []))
    world.panel.take()
    eventually(lambda: len(world.threads) == 2)
    world.ranks.state = ClusterState()
    assert world.panel.describe({}) is None
    with pytest.raises(UsageError, match="No cluster is running"):
        world.panel.take()
    world.ranks = SimpleNamespace(state=RUNNING)
    late, world.answers = world.answers, queue.Queue()
    assert world.panel.describe({}) == {"pending": False, "error": None, "taken": None}
    world.take(Listing([variable("new")], []))
    late.put(Listing([variable("late")], []))
    world.threads[1].join()
    assert [row["name"] for row in world.panel.describe({})["list"]["rows"]] == ["new"]


def test_what_is_sent_is_bounded_and_the_filter_reaches_the_rest():
    listing = Listing([variable(f"v{index}") for index in range(5000)], [])
    sent = excerpt(listing)
    assert (len(sent["rows"]), sent["matches"], sent["total"]) == (100, 5000, 5000)
    assert [row["name"] for row in excerpt(listing, "v4999 SAME")["rows"]] == ["v4999"]
    long = "é" * 10_000
    wordy = variable(long, type=long, note=long, values={f"{rank}{long}": long for rank in range(8)})
    sent = excerpt(Listing([wordy] * 200, [long] * 200))
    assert sent["rows"] and len(json.dumps(sent)) < 80_000 and "more notes" in sent["notes"][-1]


def listed(nb, wanted):
    assert ask(nb, list_variables=True)["refusal"] is None
    eventually(lambda: not ask(nb, variables={})["variables"]["pending"])
    return ask(nb, variables={"filter": wanted})["variables"]


def test_real_ranks_are_listed_between_cells_and_during_one(nb):
    on_ranks(nb, "shown_apart = 10 + rank\nshown_alike = torch.ones(2, 3)")
    found = listed(nb, "shown_")
    apart, alike = found["list"]["rows"]
    assert (apart["across_ranks"], apart["values"]) == ("differs", [["0", "10"], ["1", "11"]])
    assert (alike["across_ranks"], alike["facts"][1:]) == ("same", ["2×3", "cpu", "24 B"])
    assert not found["taken"]["outdated"] and not found["taken"]["in_cell"]

    cell = begin(nb, "import time\nwhile True: dist.barrier(); ezpz.log(x=1); time.sleep(0.01)")
    assert ask(nb, variables={})["variables"]["taken"]["outdated"]
    taken = listed(nb, "shown_")["taken"]
    assert taken["in_cell"] and not taken["outdated"]
    ask(nb, list_variables=True)
    act(nb, "interrupt")
    assert "Stopped" in nb.finish(cell).error
    eventually(lambda: not ask(nb, variables={})["variables"]["pending"])
    on_ranks(nb, "del shown_apart, shown_alike")
    assert ask(nb, variables={})["variables"]["taken"]["outdated"]
