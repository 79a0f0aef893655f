"""A push that ranks pass on: its tree, and relays that are slow, gone or cut off."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy
import psutil
import pytest

from ezpz_nb import transfer
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.transfer import wire
from tests.notebook.helpers import by_rank, eventually, on_ranks, states, stop

DATA = numpy.random.default_rng(0).integers(256, size=11_000_000, dtype="uint8")


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_enters_each_host_once_and_is_shallow(seed):
    chance = random.Random(seed)
    hosts = {rank: f"n{chance.randrange(seed * 7 + 1)}" for rank in range(1024) if chance.random() < 0.9}
    kernel_host = chance.choice(["login", hosts[max(hosts)]])
    senders = transfer.senders(hosts, kernel_host)
    assert set(senders) == set(hosts) and Counter(senders.values())[None] == 1
    assert max(Counter(senders.values()).values()) <= 4
    entered = [host for rank, host in hosts.items() if hosts.get(senders[rank], kernel_host) != host]
    assert sorted(entered) == sorted(set(hosts.values()) - {kernel_host})
    reached = set(hosts)
    for _ in range(14):
        reached = {senders[rank] for rank in reached} - {None}
    assert not reached


class Chain:
    """A sender, a relay and a child. The sender gives its first chunks, and the rest once `gate` is set."""

    def __init__(self, address):
        packed = transfer.pack({"x": DATA}, ["x"])
        self.offer, self.gate, self.pool = transfer.Server(packed), threading.Event(), ThreadPoolExecutor(2)
        self.relay, self.child = (transfer.Receiver(transfer.sizes_of(packed)) for _ in range(2))
        self.served, chain = [], self

        class Gated(list):
            def __getitem__(self, index):
                chain.served.append(index)
                if len(chain.served) > 4:
                    chain.gate.wait(30)
                return super().__getitem__(index)

        self.offer._pieces = Gated(self.offer._pieces)
        elsewhere = {"host": "elsewhere"} if address else {}
        self.offer.dial({**self.relay.listen_for_sender(address), **elsewhere})
        self.source = {**self.relay.listen_for_children(address), **elsewhere}
        self.relayed = self.pool.submit(self.relay.fill, None, "The kernel", [1])

    def take(self):
        """Return once the child has chunks, although the relay does not have them all."""
        landing = self.child._pieces[-1]
        taken = self.pool.submit(self.child.fill, self.source, "Rank 0")
        eventually(lambda: bytes(landing[:64]) == DATA[:64].tobytes())
        return taken


@pytest.fixture(params=[None, "127.0.0.1"])
def chain(request):
    chain = Chain(request.param)
    yield chain
    chain.gate.set()
    chain.relay.cancel()
    chain.child.cancel()
    chain.pool.shutdown()
    chain.offer.close()
    assert not os.path.exists(chain.source["folder"])


def test_chunks_are_passed_on_as_they_come_and_sent_once(chain):
    taken = chain.take()
    chain.gate.set()
    taken.result(30)
    chain.relayed.result(30)
    for receiver in (chain.relay, chain.child):
        assert numpy.array_equal(receiver.unpack(transfer.Arrival({}))["x"], DATA)
    assert len(chain.served) == 2 + -(
        -len(DATA) // wire._CHUNK_BYTES
    )  # the pickle and the layouts come first


def test_a_relay_that_goes_is_named(chain):
    taken = chain.take()
    chain.relay.cancel()
    with pytest.raises(EzpzError, match="Rank 0 has gone"):
        taken.result(30)


def test_a_relay_keeps_its_bytes_untouched_for_a_taker_but_not_for_good(chain, monkeypatch):
    chain.gate.set()
    eventually(lambda: chain.relay._next() is None)
    assert not chain.relayed.done()
    monkeypatch.setattr(wire, "_SILENCE_SECONDS", 0)
    with pytest.raises(EzpzError, match=r"A receiver \(rank 1\) was silent"):
        chain.relayed.result(30)


def test_a_chunk_that_went_missing_is_not_replaced_by_the_next(chain):
    eventually(lambda: len(chain.served) > 4 and len(chain.relay._asked) == 4)
    chain.relay._asked.appendleft(wire._ASK.pack(2, 0))
    chain.gate.set()
    with pytest.raises(EzpzError, match="The kernel has gone"):
        chain.relayed.result(30)


# Rank 1 lies between ranks 0 and 3. It sends itself a signal as its third chunk comes.
MISHAP = """
import itertools, os
from ezpz_nb.transfer import Receiver
def receive(*arguments, real=Receiver._receive, count=itertools.count(1)):
    if next(count) == 3: os.kill(os.getpid(), {})
    real(*arguments)
if rank == 1: Receiver._receive = receive
item = 'old'
"""


@pytest.mark.faults
@pytest.mark.restarts
def test_a_push_survives_a_frozen_relay_and_a_dead_one(new_kernel):
    kernel = new_kernel()
    kernel.run("%ezpz_cluster start -n 4\nitem = bytes(range(256)) * 80_000")
    pid = by_rank(kernel, "__import__('os').getpid()")[1]
    on_ranks(kernel, MISHAP.format(int(signal.SIGSTOP)))
    cell = kernel.send("%ezpz_push item")
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        assert stop(kernel, cell).error == "CellInterrupted: Stopped. Nothing was changed.\n"
        on_ranks(kernel, "assert item == 'old'", "--ranks 0,2-3")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert by_rank(kernel, "item") == ["old"] * 4

    on_ranks(kernel, MISHAP.format(int(signal.SIGKILL)))
    error = kernel.fail("%ezpz_push item").error
    assert "rank 1" in error.lower() and "Nothing was changed" in error
    eventually(lambda: states(kernel) == ["idle", "dead", "idle", "idle"])
    on_ranks(kernel, "assert item == 'old'", "--ranks 0,2-3")
    assert "Only ranks 0,2-3 got `item`" in kernel.run("%ezpz_push item").text
    on_ranks(kernel, "assert item == bytes(range(256)) * 80_000", "--ranks 0,2-3")
