"""Pull and push of a 256 MB tensor, against ipyparallel's own. Peak memory is read from Linux's /proc."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.bench import Notebook, Row, ezpz_notebook, px_notebook

BYTES = 256 << 20
MAKE = f"big = torch.ones({BYTES // 4})"


def _kilobytes(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def peak_during(notebook: Notebook, code: str) -> tuple[float, int]:
    """Return the seconds that a cell takes, and the most bytes that any process adds meanwhile."""
    pids = [process.pid for process in (notebook.process, *notebook.helpers())]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # restarts the peak
    before = {pid: _kilobytes(pid, "VmRSS") for pid in pids}
    seconds = notebook.timed(code)
    return seconds, max(1024 * (_kilobytes(pid, "VmHWM") - before[pid]) for pid in pids)


def _measure(notebook: Notebook, code: str, pulling: bool) -> tuple[float, float]:
    """Return the median seconds, and the largest extra peak in any process as a multiple of the tensor."""
    seconds, peaks = [], []
    for _ in range(5):
        notebook.timed(f"import torch; {'big = None' if pulling else MAKE}")
        notebook.on_ranks(MAKE if pulling else "big = None")
        took, peak = peak_during(notebook, code)
        seconds.append(took)
        peaks.append(peak / BYTES)
        check = f"assert big.numel() == {BYTES // 4} and big.min() == 1"
        notebook.timed(check) if pulling else notebook.on_ranks(check)
    return median(seconds), max(peaks)


def transfer() -> Iterator[Row]:
    cases = (
        ("Pull", "%ezpz_pull big", "big = client[0].pull('big', block=True)"),
        ("Push", "%ezpz_push big", "client[:].push({'big': big}, block=True);"),
    )
    for name, mine, theirs in cases:
        with ezpz_notebook() as ours:
            seconds, peak = _measure(ours, mine, name == "Pull")
        with px_notebook() as px:
            their_seconds, their_peak = _measure(px, theirs, name == "Pull")
        yield Row(f"{name} of a 256 MB tensor", seconds, "s", "ipyparallel", their_seconds, "≤ 0.4")
        yield Row(f"{name}: extra peak memory", peak, "× tensor", "ipyparallel", their_peak, "≤ 1.5 × tensor")
