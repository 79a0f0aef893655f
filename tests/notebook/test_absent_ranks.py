"""Stop in a push or pull, and ranks that are stuck, frozen or dead."""

import os
import signal
import threading

import pytest

from ezpz_nb import transfer
from ezpz_nb.protocol.errors import EzpzError
from tests.notebook.helpers import (
    assert_collectives_work,
    begin,
    by_rank,
    descendants,
    eventually,
    fails_on_ranks,
    on_ranks,
    states,
    stop,
)

pytestmark = pytest.mark.faults

# Packing one waits for the file `go`, and so does unpacking one, which gives 0.
SLOW = """
import os, time
def linger(folder={!r}):
    open(folder + '/began', 'w').close()
    while not os.path.exists(folder + '/go'): time.sleep(0.01)
    return 0
class SlowToPack:
    def __reduce__(self): return int, (linger(),)
class SlowToUnpack:
    def __reduce__(self): return linger, ()
"""
# Makes the controller give up on a silent rank within seconds.
IMPATIENT = """
import sys
from ezpz_nb.daemons import programs
def module(name, *arguments, real=programs.command):
    code = 'import sys, pathlib, ezpz_nb.daemons.controller as c; c.MISSED_HEARTBEATS = 2; c.FIRST_HEARTBEAT_SECONDS = 6; c.main(pathlib.Path(sys.argv[1]), sys.argv[2])'
    return [sys.executable, '-c', code, *map(str, arguments)] if 'controller' in name else real(name, *arguments)
programs.command = module
"""


@pytest.mark.parametrize("magic", ["push", "pull"])
@pytest.mark.parametrize("kind", ["SlowToPack", "SlowToUnpack"])
def test_stop_in_a_transfer_changes_nothing(nb, tmp_path, magic, kind):
    sender, receiver = f"{SLOW.format(str(tmp_path))}\nitem = {kind}()", "item = 'old'"
    nb.run(sender if magic == "push" else receiver)
    on_ranks(nb, receiver if magic == "push" else sender)
    cell = nb.send(f"%ezpz_{magic} item")
    try:
        eventually((tmp_path / "began").exists)
        assert stop(nb, cell).error == "CellInterrupted: Stopped. Nothing was changed.\n"
    finally:
        (tmp_path / "go").touch()
    assert (by_rank(nb, "item")[1] if magic == "push" else nb.value("item")) == "old"
    assert_collectives_work(nb)


def test_a_stopped_push_leaves_no_traceback_for_a_later_cell(nb, tmp_path):
    nb.run(f"{SLOW.format(str(tmp_path))}\nitem = 1")
    # Stops the ranks from fetching until the notebook has given up.
    slow_fill = "Receiver.fill = lambda *arguments: linger() or fill(*arguments)"
    on_ranks(
        nb,
        f"{SLOW.format(str(tmp_path))}\nfrom ezpz_nb.transfer import Receiver; fill = Receiver.fill; {slow_fill}",
    )
    try:
        cell = nb.send("%ezpz_push item")
        eventually((tmp_path / "began").exists)
        stop(nb, cell)
    finally:
        after = nb.send(f"open({str(tmp_path / 'go')!r}, 'w').close()\n%distributed Receiver.fill = fill")
    assert nb.finish(after).text + nb.run("import gc, time; time.sleep(0.3); gc.collect();").text == ""


@pytest.mark.parametrize("address", [None, "127.0.0.1"])
@pytest.mark.parametrize("begun", [False, True])
def test_a_receiver_does_not_wait_for_a_sender_that_has_gone(address, begun):
    offer = transfer.Server(transfer.pack({"x": 1}, ["x"]))
    ticket = offer.listen(address)
    ticket["sizes"][0][2].append(1)  # a second piece, at which the sender falls silent

    class Stalling(list):
        def __getitem__(self, index):
            if index:
                threading.Thread(target=offer.close).start()
                raise transfer.wire.zmq.ContextTerminated
            return super().__getitem__(index)

    offer._pieces = Stalling(offer._pieces)
    if not begun:
        offer.close()
    with pytest.raises(EzpzError, match="The sender has gone"):
        next(transfer.fetch([ticket]))


def test_a_push_names_the_rank_that_it_skips(nb):
    on_ranks(nb, "from mpi4py import MPI; rate = 1")
    cell = begin(nb, "if rank == 1: print('in'); MPI.COMM_WORLD.recv(source=0)")
    nb.wait_for_text(cell, "[1] in")
    nb.interrupt()
    nb.wait_for_text(cell, "Stop again")
    stop(nb, cell)
    try:
        assert "Only rank 0 got `rate`, and not rank 1 (stuck)" in nb.run("rate = 2\n%ezpz_push rate").text
    finally:
        on_ranks(nb, "MPI.COMM_WORLD.send(None, dest=1)", "--ranks 0")
    eventually(lambda: states(nb) == ["idle", "idle"])
    assert by_rank(nb, "rate") == [2, 1]


@pytest.mark.restarts
def test_a_frozen_rank_comes_back_and_a_death_tells_only_of_its_own_cell(new_kernel):
    kernel = new_kernel()
    kernel.run(f"{IMPATIENT}\n%ezpz_cluster start -n 2")
    pid = by_rank(kernel, "__import__('os').getpid()")[1]
    # Outside a collective, since closing gloo's connections in mid-transfer can leave the rank stuck.
    cell = begin(
        kernel, "import os, time; kept = rank\nif rank: print('out'); time.sleep(600)\ndist.barrier()"
    )
    kernel.wait_for_text(cell, "out")
    os.kill(pid, signal.SIGSTOP)
    try:
        assert "no longer answers" in kernel.finish(cell).error
        assert states(kernel) == ["idle", "dead"]
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: states(kernel) == ["idle", "idle"])
    assert "Rank 1 fell silent and came back" in on_ranks(kernel, "pass").stream("stderr")
    assert_collectives_work(kernel)
    assert by_rank(kernel, "kept") == [0, 1]

    on_ranks(kernel, "print('earlier'); os.system('echo earlier >&2');")
    error = fails_on_ranks(kernel, "print('drawn over\\rlast words'); os._exit(3)", "--ranks 1").error
    assert "  last words" in error and "earlier" not in error and "  drawn over" not in error
    next(process for process in descendants(kernel) if "mpiexec" in process.name()).kill()
    eventually(lambda: states(kernel) == ["dead", "dead"])
    assert "last words" not in fails_on_ranks(kernel, "pass", "--ranks 0").error


def test_late_rows_of_an_earlier_cell_do_not_make_its_run_the_latest(nb):
    on_ranks(nb, "from ezpz_nb.history import run; ezpz.log(old=1); earlier = run._default['run']")
    on_ranks(nb, "ezpz.log(new=1); run.service.flush(); dist.barrier(); rank and earlier.update({'old': 2})")
    assert nb.value("'new' in get_ipython().run_line_magic('ezpz_metrics', '')")
