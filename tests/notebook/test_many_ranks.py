"""Stand-in ranks behind the real controller, and what had to change for a thousand of them."""

import json
import resource
import subprocess
import sys
import threading

import pytest

from benchmarks.stand_ins.measures import notebook_for
from ezpz_nb import transfer
from ezpz_nb.protocol.reports import write_report
from ezpz_nb.session.ranks.launch_log import LaunchLog
from ezpz_nb.system.files import SETTINGS
from ezpz_nb.transfer import wire


@pytest.fixture(scope="module")
def ranks():
    with notebook_for(32) as stand_ins:
        # Too few for the controller's six sockets a rank, as the usual 1,024 are for 256 ranks.
        stand_ins.kernel.run("resource.setrlimit(resource.RLIMIT_NOFILE, (150, hard))")
        stand_ins.start()
        yield stand_ins


def test_the_kernel_sends_a_push_once(ranks):
    ranks.kernel.run("""
from unittest import mock
from ezpz_nb.transfer import wire
data = bytes(100_000)
with mock.patch.object(wire, '_chunk', wraps=wire._chunk) as served:
    %ezpz_push data""")
    sent = ranks.kernel.value("sum(len(wire._chunk(*call.args)) for call in served.call_args_list)")
    assert 100_000 < sent < 101_000
    ranks.kernel.run("%distributed assert data == bytes(100_000)")


@pytest.mark.parametrize(
    "measure", ["cell", "status", "whos", "inspect", "push", "pull", "error", "stop", "lose_ranks"]
)
def test_the_stand_ins_give_what_the_benchmark_looks_for(ranks, measure):
    """Each measure checks the notebook's output. The last one ends the ranks."""
    getattr(ranks, measure)()


def test_a_controller_that_cannot_have_enough_sockets_says_so(tmp_path):
    (tmp_path / SETTINGS).write_text(json.dumps({"world_size": 256}))
    ended = subprocess.run(
        [sys.executable, "-m", "ezpz_nb.daemons.controller", tmp_path, "127.0.0.1"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512)),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode and "needs 1,736 open files" in ended.stderr and "ulimit -Hn" in ended.stderr


def test_a_start_reads_each_line_of_the_log_once(tmp_path):
    log = LaunchLog(tmp_path / "log")
    with log.path.open("ab", buffering=0) as file:
        file.write(b"a warning\n")
        write_report(file.fileno(), "started", 1)
        file.write(b"ssh: connect")
        assert [report["pid"] for report in log.new_reports()] == [1]
        assert log.news == "a warning\nssh: connect"
        file.write(b" to host\n")
    assert (log.new_reports(), log.news) == ([], "ssh: connect to host\n")
    assert (log.new_reports(), log.news) == ([], "")


def test_more_ranks_send_fewer_heartbeats_and_a_death_is_noticed_as_soon():
    from ezpz_nb.daemons.controller import heartbeats

    assert heartbeats(2) == (1, 12) and heartbeats(1024)[0] > 3
    for size in range(1, 5000):
        seconds, misses = heartbeats(size)
        assert 11 <= seconds * (misses + 1) <= 15 and misses >= 2


@pytest.mark.parametrize("room, together", [(wire.BYTES_AT_ONCE, 3), (1, 1)])
def test_small_offers_are_fetched_together_and_large_ones_in_turn(monkeypatch, room, together):
    offers = [transfer.Server(transfer.pack({"x": index}, ["x"])) for index in range(3)]
    meeting = threading.Barrier(together)
    fill = wire.Receiver.fill
    begun = []

    def fill_together(*arguments):
        begun.append(meeting.wait(30))
        fill(*arguments)

    monkeypatch.setattr(wire, "BYTES_AT_ONCE", room)
    monkeypatch.setattr(wire.Receiver, "fill", fill_together)
    try:
        fetched = transfer.fetch([offer.listen(None) for offer in offers])
        assert next(fetched) == {"x": 0} and len(begun) <= together
        assert list(fetched) == [{"x": 1}, {"x": 2}]
    finally:
        for offer in offers:
            offer.close()
