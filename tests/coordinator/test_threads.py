"""A Cluster and its owner's real thread over ranks in this process, with Stop as a real signal."""

import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from ezpz_nb.protocol.errors import CellError, CellInterrupted, UsageError
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.operations import RestartRanks
from ezpz_nb.session.ranks import starting
from tests.coordinator.simulation import InProcessTransport, World
from tests.notebook.helpers import eventually


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    def start(ranks, settings, show_progress, head, notebook, fork_server):
        cluster.world = World(ranks.owner.loop, 2, longest_delay=0.001)
        ranks.owner.call(lambda: ranks.connect(InProcessTransport(cluster.world, tmp_path), 2))
        replies = ranks.owner.run(ranks.say_hello(10))
        ranks.owner.call(lambda: ranks.change.ranks_answered(replies))
        return SimpleNamespace(summary=lambda: "2 ranks", notes=()), replies

    monkeypatch.setattr(starting, "start", start)
    cluster = Cluster()
    with cluster:
        yield cluster


def press_stop_when(*conditions):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

    def press():
        for condition in conditions:
            eventually(condition)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_stop_at_any_line_of_a_submission_leaves_the_cluster_usable(cluster):
    def stop_at(line):
        def trace(frame, event, _):
            nonlocal line
            if event == "line" and "/ezpz_nb/" in frame.f_code.co_filename:
                line -= 1
            if line < 0:
                raise KeyboardInterrupt
            return trace

        return trace

    interrupted, tracer = 0, sys.gettrace()
    for line in range(1000):
        try:
            sys.settrace(stop_at(line))
            cluster.run("await all_reduce()")
            if sys.gettrace():  # a trace function that raises is removed
                break
        except (KeyboardInterrupt, CellInterrupted):
            interrupted += 1
        finally:
            sys.settrace(tracer)
        assert cluster.run("await all_reduce(); print(1)").text == "[0-1] 1\n", line
    assert interrupted > 20 and not cluster.world.mismatches


def test_two_stops_give_the_prompt_back_from_a_slow_repair_which_goes_on(cluster, monkeypatch):
    monkeypatch.setattr("ezpz_nb.session.execution.waiting.SECOND_STOP_SECONDS", 0.01)
    cluster.world.slow["survey"] = 1.5
    press_stop_when(lambda: (0, "survey") in cluster.world.heard, cluster.session.stop_pressed_at)
    with pytest.raises(CellInterrupted, match="still recovering"):
        cluster.run("if rank == 0: step()\n1 / 0")
    with pytest.raises(CellError, match="copied from rank 0 to rank 1"):
        cluster.wait()
    assert cluster.wait() is None and cluster.status().state == "idle"


def test_cells_and_a_panel_that_restarts_the_cluster_never_meet_halfway(cluster, monkeypatch):
    monkeypatch.setattr(starting, "check_job", lambda _: None)
    chance, seen = random.Random(0), set()

    def restart():
        for _ in range(15):
            time.sleep(0.02 * chance.random())
            seen.add(cluster.status().state)
            cluster.execute(RestartRanks(take_back=True))

    panel = threading.Thread(target=restart)
    panel.start()
    while panel.is_alive():
        try:
            assert cluster.run("print(1)").text == "[0-1] 1\n"
        except (CellError, UsageError) as error:
            assert "stopped" in str(error).lower() or "%ezpz_cluster restart" in str(error)
    assert seen <= {"idle", "busy"} and cluster.run("await all_reduce()").ranks == (0, 1)
    assert cluster.logs().count("cluster   stopped") == 15 and "Traceback" not in cluster.logs()
