"""Ends processes that we started, with their descendants. They are found by id, and never by name."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable

import psutil


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants. No handle will signal a later process that reuses its pid."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def end_process_tree(pid: int, grace: float = 3.0, spared: Collection[psutil.Process] = ()) -> None:
    """Send SIGTERM, so that a launcher can end its remote ranks; then SIGKILL what is left of the tree."""
    tree = process_tree(pid)
    end_processes(tree[:1], tree[1:], grace, spared)


def end_descendants(pid: int, grace: float = 3.0) -> None:
    """End everything below a process, and leave the process itself."""
    end_processes(process_tree(pid)[1:], grace=grace)


def end_processes(
    roots: Iterable[psutil.Process],
    others: Iterable[psutil.Process] = (),
    grace: float = 3.0,
    spared: Collection[psutil.Process] = (),
) -> None:
    """Give `roots` time to end by SIGTERM, then kill them, their descendants and `others`.

    The `spared` processes are left running, but not their descendants. Exit statuses are left for the
    parents to collect.
    """
    roots = [root for root in roots if is_running(root)]
    known = {*others, *_with_descendants(roots)}
    for root in roots:
        with contextlib.suppress(psutil.Error):
            root.terminate()
    _wait(roots, grace)
    left = _with_descendants(known).difference(spared)
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _wait(left, 2.0)


def _with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in processes:
        if process not in found and is_running(process):
            found.update(process_tree(process.pid))
    return found


def is_running(process: psutil.Process | None) -> bool:
    if process is None:
        return False
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _wait(processes: Iterable[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
