"""`restart --keep-variables`: moves the variables to new ranks by way of a snapshot."""

from __future__ import annotations

import time
from collections.abc import Callable

from ezpz_nb.protocol.errors import CellInterrupted, EzpzError, UsageError
from ezpz_nb.session.execution import exchange
from ezpz_nb.session.output.target import Notice, Output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.snapshots import saving
from ezpz_nb.session.snapshots.cluster_snapshots import ClusterSnapshots, restore_command, warn
from ezpz_nb.snapshot import folders
from ezpz_nb.snapshot.folders import Snapshot
from ezpz_nb.views.status import format_age


def hand_over(
    snapshots: ClusterSnapshots,
    ranks: Ranks,
    replace_ranks: Callable[[], Ranks],
    output: Output,
    has_new_parallel_sizes: bool,
) -> None:
    """Save, have `replace_ranks` start new ranks, and restore."""
    earlier = snapshots.latest()
    has_unsaved_work = snapshots.has_unsaved_work(ranks.state)
    saved = _save(snapshots, ranks, earlier, output)
    snapshot = saved if saved and not saved.lacks_shards else earlier
    assert snapshot
    name = snapshots.name
    restored_files = snapshots.restored_files
    notice = Notice(output)
    try:
        ranks = replace_ranks()
        outcome = snapshots.load(ranks, snapshot, notice, has_new_parallel_sizes)
    except (EzpzError, KeyboardInterrupt) as error:
        error_type = CellInterrupted if isinstance(error, KeyboardInterrupt) else type(error)
        cause = str(error) or "Stopped."
        raise error_type(f"{cause}\nThe variables are safe: {restore_command(snapshot)}") from None
    done = "The variables are back" if snapshot is saved else f"All ranks went back to {snapshot.describe()}"
    notice.show(f"{done}." if outcome.is_everything else f"{done}, except as follows.")
    warn(output, *outcome.notes)
    if snapshot is saved and outcome.not_restored:
        warn(output, f"What was not restored is still in {folders.shown(snapshot.path)}.")
    elif snapshot is saved:
        snapshot.remove()
        snapshots.saved_activity = None
        snapshots.saved_work = -1 if has_unsaved_work else 0
    # The new ranks hold the same variables, so the old ranks' snapshots count as theirs.
    snapshots.name = name
    snapshots.restored_files = restored_files
    snapshots.publish(ranks, snapshots.latest())


def _save(
    snapshots: ClusterSnapshots, ranks: Ranks, earlier: Snapshot | None, output: Output
) -> Snapshot | None:
    """If the ranks will have to go back to `earlier`, say so before they are ended."""
    notice = Notice(output)
    saved = None
    problem = ""
    try:
        saved, _ = snapshots.take(ranks, saving.RESTART, None, notice)
        if saved.lacks_shards:
            problem = saving.describe_lost_shards(map(int, saved.stand_ins))
    except KeyboardInterrupt:
        raise exchange.stopped("The ranks were not replaced.") from None
    except saving.ShardsGone as gone:
        problem = str(gone)
    notice.show("")
    if not problem:
        return saved
    if not earlier:
        rescue = "Pull what you need from the survivors, then run" if ranks.state.free else "Run"
        raise UsageError(
            f"{problem} With no snapshot to go back to, nothing was changed. {rescue} %ezpz_cluster restart."
        )
    step = f" from step {saved.step}" if saved and saved.step is not None else ""
    age = format_age(time.time() - earlier.time)
    warn(output, f"{problem} So all ranks go back{step} to {earlier.describe()}, taken {age} ago.")
    if saved:
        warn(output, f"What the other ranks hold now is saved in {folders.shown(saved.path)}.")
    return saved
