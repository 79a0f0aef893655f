"""Carries a namespace through a snapshot or a push, within this process."""

import contextlib

import pytest

from ezpz_nb import transfer
from ezpz_nb.snapshot import saving
from tests.snapshot.test_variables import restore, save


def pushed(namespace, names=None):
    """Return the receiver's namespace, and what the user is told."""
    names = names or [name for name in namespace if not name.startswith("__")]
    received = {"__name__": "__main__"}
    arrival = transfer.Arrival(received, names)
    with contextlib.closing(transfer.Server(transfer.pack(namespace, names))) as server:
        (values,) = transfer.fetch([server.listen(None)], arrival)
    return received, arrival.commit(values)


@pytest.fixture(params=["snapshot", "push"])
def moved_twice(request, tmp_path, monkeypatch):
    """What has arrived must be able to move on."""
    monkeypatch.setattr(saving, "all_ranks", lambda: frozenset({0}))

    def move(namespace):
        if request.param == "push":
            return pushed(namespace)[0]
        assert not save(namespace, tmp_path / "s").keys() & namespace.keys()  # attributes may be left out
        restored, failed = restore(tmp_path / "s")
        assert failed == {}
        return restored

    return lambda namespace: move(move(namespace))
