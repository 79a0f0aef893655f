"""The NCCL path of repair against stand-ins, for machines with no GPU. tests/gpu runs the real one."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from ezpz_nb.engine import c10d
from ezpz_nb.protocol.errors import EzpzError


class OldBackend:
    Options = SimpleNamespace

    def __init__(self, store=None, rank=0, size=2, options=None):
        self.store = store
        self.options = options or SimpleNamespace(_timeout=timedelta(days=7), group_name="3")

    def name(self):
        return "NCCL"


class Backend(OldBackend):
    calls = []

    def abort(self):
        self.calls.append(self)

    def _group_start(self):
        self.calls.append("start")

    def _group_end(self):
        self.calls.append("end")


class Group:
    _device_types = [torch.device("cuda")]

    def __init__(self, backend):
        self.backend, self.types = backend, []
        self.rank, self.size = lambda: 0, lambda: 2

    def _get_backend(self, device):
        return self.backend

    def _register_backend(self, device, kind, backend):
        self.backend = backend
        self.types.append(int(kind))


def test_communicators_are_aborted_together_newest_first():
    world, pair = Group(Backend()), Group(Backend())
    c10d.close([world, pair])
    assert Backend.calls == ["start", pair.backend, world.backend, "end"]
    assert c10d.is_asynchronous(world)


def test_a_torch_that_cannot_abort_says_so():
    with pytest.raises(EzpzError, match="cannot abort a NCCL group"):
        c10d.close([Group(OldBackend())])


def test_a_group_gets_new_backends_until_torch_has_no_room_for_more(monkeypatch):
    group = Group(Backend())
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Backend, raising=False)
    monkeypatch.setitem(c10d.internals._world.pg_names, group, "3")
    store = torch.distributed.HashStore()
    for _ in range(249):
        c10d.renew(group, store, checked=False)
    assert len(set(group.types)) == 249
    assert (group.backend.options._timeout, group.backend.options.group_name) == (timedelta(days=7), "3")
    with pytest.raises(EzpzError, match="249 repairs"):
        c10d.renew(group, store, checked=False)
