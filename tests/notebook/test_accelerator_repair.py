"""The NCCL path of repair against stand-ins, for machines with no GPU. tests/accelerator runs it on real ranks."""

import contextlib
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from ezpz_nb.compat import c10d
from ezpz_nb.engine.groups import device_queue, tracking
from ezpz_nb.engine.groups.gate import GroupAbandoned
from ezpz_nb.engine.monitor import Monitor
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.session.faults.unblock import Unblocker
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.state import ClusterState


class OldBackend:
    kind = "NCCL"

    def __init__(self, store=None, rank=0, size=2, options=None, device=None):
        self.store = store
        self.options = options or SimpleNamespace(
            _timeout=timedelta(days=7), group_name="3", split_from="old"
        )

    def name(self):
        return self.kind


class Backend(OldBackend):
    def abort(self):
        self.meeting.wait(5)


class Nccl2(Backend):
    kind = "nccl2"


class Xccl(Backend):
    kind = "xccl"


class Group:
    _device_types = [torch.device("cuda")]
    bound_device_id = None

    def __init__(self, backend):
        self.backend = backend
        self.types = []
        self.rank = lambda: 0
        self.size = lambda: 2
        self._set_group_name = self._set_group_desc = lambda _: None

    def _get_backend(self, device):
        return self.backend

    def _register_backend(self, device, kind, backend):
        self.backend = backend
        self.types.append(int(kind))


@pytest.mark.parametrize("kind", [Backend, Nccl2])
def test_no_abort_waits_for_another_to_end(kind, monkeypatch):
    monkeypatch.setattr(Backend, "meeting", threading.Barrier(3), raising=False)
    groups = [Group(kind()) for _ in range(3)]
    c10d.close(groups)
    assert not Backend.meeting.broken
    assert c10d.is_asynchronous(groups[0]) and not c10d.why_unclosable(groups[0])


def test_an_abort_that_fails_is_not_dropped():
    with pytest.raises(AttributeError, match="meeting"):
        c10d.close([Group(Backend())])


def test_a_backend_with_no_abort_or_an_empty_one_says_so():
    assert c10d.why_unclosable(Group(OldBackend())).endswith("cannot abort nccl collectives (2.6 can)")
    assert c10d.why_unclosable(Group(Xccl())).endswith("cannot abort xccl collectives")


@pytest.mark.parametrize("kind", [Backend, Nccl2])
def test_a_group_gets_new_backends_until_torch_has_no_room_for_more(kind, monkeypatch, capsys):
    group = Group(kind())
    monkeypatch.setitem(c10d.internals._world.pg_names, group, "3")
    store = torch.distributed.HashStore()
    for done in range(1, 250):
        c10d.renew(group, store, checked=False)
        tracking._warn_of_limits([group])
        warning = capsys.readouterr().err
        has_warned = f"still allows: {249 - done}." in warning and "restart" in warning
        assert has_warned == (done >= 224)
    assert len(set(group.types)) == 249 and type(group.backend) is kind
    assert vars(group.backend.options) == {"_timeout": timedelta(days=7), "group_name": "3"}
    with pytest.raises(EzpzError, match="no more repairs"):
        c10d.renew(group, store, checked=False)


@pytest.fixture
def card(monkeypatch):
    """A device whose queue stands still until `done` is set, under a rank with `counts` as its counts."""
    card = SimpleNamespace(done=threading.Event(), counts={"all": 0}, aborted=False)
    stream = SimpleNamespace(synchronize=card.done.wait)
    module = SimpleNamespace(current_stream=lambda _: stream, device=contextlib.nullcontext)
    groups = SimpleNamespace(
        counts=lambda: dict(card.counts), any_asynchronous=lambda: True, any_aborted=lambda: card.aborted
    )
    monkeypatch.setattr(device_queue.accelerator, "module_of", lambda _: module)
    card.queue = device_queue.DeviceQueue(torch.device("xpu"), groups)
    yield card
    card.done.set()


def test_only_a_step_that_follows_a_collective_waits_for_the_device(card):
    before_step = card.queue.settle
    before_step()
    assert not card.queue.is_unsettled()
    card.counts["all"] += 1
    assert card.queue.is_unsettled()
    threading.Timer(0.1, card.done.set).start()
    before_step()
    assert card.done.is_set() and not card.queue.is_unsettled()


def test_no_step_follows_an_aborted_collective(card):
    card.counts["all"] += 1
    card.aborted = True
    card.done.set()
    for _ in range(2):  # a second optimizer is refused too
        with pytest.raises(GroupAbandoned):
            card.queue.settle()
    card.queue.begin()
    card.queue.settle()


def unblock_from(counts, unsettled, running, stopping=False):
    """What the kernel tells ranks whose probes never change, and after how many seconds."""
    told, now = {}, 0.0
    probes = {
        rank: {
            "counts": own,
            "refusal": "",
            "call": "",
            "traffic": 0,
            "at_rest": 0.0,
            "updating": False,
            "asynchronous": True,
            "unsettled": rank in unsettled,
        }
        for rank, own in enumerate(counts)
    }
    ranks = SimpleNamespace(
        ask=lambda *_: SimpleNamespace(waiting=(), values=probes),
        tell=lambda ranks, request: told.update({request.operation: (set(ranks), *vars(request).values())}),
        state=ClusterState(size=len(counts)),
        log=EventLog(),
    )
    unblocker = Unblocker(ranks, cell=7)
    while not told and now < 10:
        now += 0.05
        unblocker.tick(now, running, stopping, died=False)
    return told, now


def test_a_chain_of_queued_collectives_is_interrupted_before_all_groups_are_aborted():
    counts = [{"a": 0}, {"a": 1, "b": 1}, {"b": 1}, {}]
    told, _ = unblock_from(counts, unsettled={1, 2}, running={1, 2, 3})
    assert list(told.items()) == [("interrupt", ({1, 2}, 7, False)), ("close_groups", ({0, 1, 2, 3}, None))]


def test_devices_that_are_in_step_get_time_to_finish():
    in_step = [{"a": 1}, {"a": 1}]
    assert unblock_from(in_step, unsettled={0, 1}, running={0})[0] == {}
    told, seconds = unblock_from(in_step, unsettled={0, 1}, running=set(), stopping=True)
    assert "close_groups" in told and seconds > 1
    assert unblock_from([{"a": 2}, {"a": 1}], unsettled={0}, running={0})[1] < 1


def test_only_the_main_thread_asks_the_allocator(monkeypatch):
    asked = []

    def memory_allocated(device):
        asked.append(device)
        return 5

    monkeypatch.setattr(torch.cuda, "memory_allocated", memory_allocated)
    monkeypatch.setattr(Monitor, "_watch", lambda _: None)
    monitor = Monitor(None, None, None, None, torch.device("cuda"), 2)
    assert monitor.memory()[1] == 0 and not asked
    monitor.read_device()
    monitor.read_device(at_most_every=60)
    assert monitor.memory()[1] == 5 and len(asked) == 1
