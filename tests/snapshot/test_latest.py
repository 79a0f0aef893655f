"""Which snapshot the cluster's state names as its latest after a save. The save itself is a stand-in."""

import threading
import time
from unittest.mock import Mock

import pytest

from ezpz_nb.session.ranks.state import ClusterState
from ezpz_nb.session.snapshots import saving
from ezpz_nb.session.snapshots.cluster_snapshots import ClusterSnapshots
from ezpz_nb.snapshot import folders


@pytest.fixture
def ranks(tmp_path):
    ranks = Mock(state=ClusterState("running", size=1), exchanging=threading.RLock())
    ranks.transport.directory = tmp_path
    ranks.owner.call = lambda work: work()
    return ranks


@pytest.fixture
def snapshots(ranks, tmp_path, monkeypatch):
    class Saving:
        notes, work, stall_seconds = (), 0, 0.0

        def __init__(self, ranks, order, notice, clean_up):
            folder = clean_up.enter_context(folders.draft(None, order.parent))
            (folder / "rank-0.data").write_text("x")
            facts = (time.time(), 1, None, order.reason, order.cluster, "2", "3", folder.name)
            self.snapshot = folders.Snapshot(folder.parent, *facts, {"rank-0.data": 1})
            self.capture, self.finish = Mock(), self.snapshot.write

    monkeypatch.setattr(saving, "Saving", Saving)
    snapshots = ClusterSnapshots()
    snapshots.parent = tmp_path / "snapshots"
    snapshots.begin(ranks)
    return snapshots


def test_a_whole_save_is_the_latest_without_a_listing(ranks, snapshots, monkeypatch):
    monkeypatch.setattr(folders, "listed", Mock(side_effect=AssertionError))
    snapshot, _ = snapshots.take(ranks, "save")
    ranks.change.snapshot_found.assert_called_with(snapshot)


def test_a_save_that_is_removed_at_once_leaves_the_one_before_it(ranks, snapshots):
    first, _ = snapshots.take(ranks, "autosave")
    snapshots.on_captured = lambda _: folders.Snapshot.remove
    snapshots.take(ranks, "autosave")
    ranks.change.snapshot_found.assert_called_with(first)
