"""Batches on their way through the store."""

import select

import torch.distributed as dist

from ezpz_nb.history.pipeline import store_channel
from ezpz_nb.history.pipeline.gatherer import Gatherer
from ezpz_nb.history.pipeline.sender import Collector, Shipper


def test_the_store_holds_a_bounded_amount_while_rank_0_is_away_and_nothing_is_lost():
    store, world_size = dist.HashStore(), 64
    sender, receiver = store_channel.BatchSender(5, world_size), store_channel.BatchReceiver(world_size)
    messages = [bytes([number]) * 300_000 for number in range(40)]
    for message in messages:
        sender.outbox.put(message)
        sender.post(store, answering=0)
    assert sender.is_held_up() and sender.sent == 4
    received = []
    for _ in messages:
        received += receiver.poll(store)
        sender.post(store, answering=0)
    assert received == messages and sender.all_taken(store)
    assert store.num_keys() <= world_size + 2


def test_a_store_that_has_gone_is_given_up_without_a_word(monkeypatch, capfd):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    address = ("127.0.0.1", server.port)
    monkeypatch.setattr(store_channel, "find_store", lambda: address)
    shipper = Shipper(1, 2, pack=lambda: None)
    shipper.sender.outbox.put(b"first")
    shipper.routine()
    del server
    assert select.select([shipper._connection._sentinel], [], [], 10)[0]
    capfd.readouterr()
    shipper.sender.outbox.put(b"second")
    shipper.routine()
    assert (shipper.leave(), shipper.sender.sent, capfd.readouterr().err) == (False, 1, "")


def test_a_message_that_is_not_a_batch_is_skipped(capsys):
    store, sender = dist.HashStore(), store_channel.BatchSender(1, 2)
    sender.outbox.put(b"not a batch")
    sender.post(store, answering=0)
    assert Collector(2, Gatherer(), store).wait_for({1: 1}, deadline=0) == []
    assert "not readable" in capsys.readouterr().err


def test_a_rank_whose_batches_never_come_is_named_and_not_waited_for():
    assert Collector(3, Gatherer(), dist.HashStore()).wait_for({0: 1, 2: 4}, deadline=0) == [2]
