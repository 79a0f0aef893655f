"""Simulated: the events of many ranks, through the kernel's real decoding, folding and hang analysis."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.bench import Row
from ezpz_nb.notebook.output.cell_view import CellView
from ezpz_nb.notebook.output.target import Output
from ezpz_nb.notebook.recovery import hangs
from ezpz_nb.protocol import events

SECONDS = 30


class _Meter(Output):
    rich = True
    size = 0

    def write(self, text: str, stream: str = "stdout") -> None:
        self.size += len(text)

    def display(self, bundle: Any, metadata: Any = None, display_id: Any = None) -> None:
        self.size += len(str(bundle))


def _replay(ranks: int, own_lines: bool) -> tuple[float, float]:
    """Each rank prints a line and redraws a bar twice a second. Return CPU microseconds an event, and kB."""
    meter, used, count = _Meter(), 0.0, 0
    with tempfile.TemporaryDirectory() as folder:
        view = CellView(meter, range(ranks), Path(folder) / "log")
        for tick in range(20 * SECONDS):
            batches = [
                events.encode(
                    rank,
                    [
                        events.Text(1, "stdout", f"step {tick // 10} {rank if own_lines else ''}\n"),
                        events.Text(1, "stderr", f"\r{tick}/600 [00:01<00:09, 9.{rank}it/s]"),
                    ],
                )
                for rank in range(tick % 10, ranks, 10)
            ]
            began = time.process_time()
            for rank, batch in map(events.decode, batches):
                for event in batch:
                    assert isinstance(event, events.Text)
                    view.add(rank, event, tick / 20)
            view.flush(tick / 20)
            used, count = used + time.process_time() - began, count + 2 * len(batches)
        view.close(SECONDS)
    return 1e6 * used / count, meter.size / 1000


def _explain(ranks: int) -> float:
    snapshot = {
        rank: {
            "counts": {"world": 5 + bool(rank), f"tp{rank // 8}": 9},
            "call": "barrier" * bool(rank),
            "where": "line 2",
            "unsettled": False,
        }
        for rank in range(ranks)
    }
    began = time.process_time()
    assert hangs.explain(snapshot, ranks, range(ranks), set(range(ranks)))
    return 1000 * (time.process_time() - began)


def replay() -> Iterator[Row]:
    for name, own_lines in (("equal lines", False), ("a line of its own from each", True)):
        small, large = _replay(32, own_lines), _replay(1024, own_lines)
        yield Row(
            f"1,024 ranks, {name}: kernel CPU an event", large[0], "µs", "32 ranks", small[0], "simulated"
        )
        yield Row(f"1,024 ranks, {name}: to the browser", large[1], "kB", "32 ranks", small[1], "simulated")
    yield Row("1,024 ranks: explaining a hang", _explain(1024), "ms", target="simulated")
