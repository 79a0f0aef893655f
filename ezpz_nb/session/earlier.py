"""Waits for an earlier cluster of this notebook that is taking its last save, or replacing its ranks."""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz_nb.daemons import unfinished
from ezpz_nb.daemons.cluster_dir import ClusterDir, head_may_be_running
from ezpz_nb.session import kept
from ezpz_nb.session.output.target import Notice, Output
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.shell import is_same_notebook, this_notebook

_POLL_SECONDS = 0.1
_NOTICING_SECONDS = 3.0  # a head looks for its kernel once a second


def wait_for_earlier_cluster(output: Output) -> None:
    """New ranks would compete with it for the devices, and would not find its snapshot."""
    notice = Notice(output)
    deadline = time.monotonic() + _NOTICING_SECONDS
    try:
        while True:
            is_unnoticed = time.monotonic() < deadline and any(map(_has_lost_its_kernel, kept.recorded()))
            notes = list(filter(_is_to_be_awaited, unfinished.all_notes()))
            if not notes and not is_unnoticed:
                break
            if notes:
                progress = ClusterDir(Path(notes[0]["folder"])).progress().get("text", "")
                text = (
                    f"Waiting for this notebook's earlier cluster, which is {notes[0]['doing']}. {progress}"
                )
                notice.show(text.strip())
            time.sleep(_POLL_SECONDS)
    finally:
        notice.show("")
    for text in unfinished.take_failures(_is_ours):
        output.write(f"The last save of an earlier cluster failed. {text}\n", "stderr")


def _has_lost_its_kernel(cluster: kept.KeptCluster) -> bool:
    is_beside_kernel = not cluster.is_in_job and cluster.record["host"] == socket.gethostname()
    if not is_beside_kernel or cluster.record["settings"]["keep"]:
        return False
    return _is_to_be_awaited(cluster.record) and not cluster.folder.holder("kernel")


def _is_to_be_awaited(record: Mapping[str, Any]) -> bool:
    return head_may_be_running(record) and _is_ours(record)


def _is_ours(record: Mapping[str, Any]) -> bool:
    ours, theirs = this_notebook(), record.get("notebook") or {}
    if is_same_notebook(ours, theirs):
        return True
    return not ours["path"] and not theirs.get("path") and record["cwd"] == working_dir()
