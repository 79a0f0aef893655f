"""Replay a large world's metrics through the real gathering and dashboard code.

Real: each rank's batching and sending, a TCPStore on loopback, rank 0's gathering, the run's file,
the snapshots, and the dashboard's drawing and rate limit. Simulated: the ranks, which take turns in
one process; the clock of the run; and the browser, which only counts what it is sent.
"""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Row
from ezpz_nb.history.pipeline import sender
from ezpz_nb.history.pipeline.batch import Axes, encode, make_batch
from ezpz_nb.history.pipeline.gatherer import Gatherer
from ezpz_nb.history.pipeline.live_run import RunOptions
from ezpz_nb.history.worker import batch_interval
from ezpz_nb.protocol.status import ClusterStatus, RankStatus
from ezpz_nb.session.metrics.dashboard import CellDashboard, SeenRuns

TICK = 0.1


class Browser:
    """Stands for the cell's output and the widget, and keeps the simulated clock."""

    rich = True

    def __init__(self) -> None:
        self.now = 0.0
        self.messages: list[tuple[float, int]] = []

    def receive(self, content: object, *_: object, **__: object) -> bool:
        self.messages.append((self.now, len(json.dumps(content))))
        return True

    display = update = write = receive

    def sleep(self, seconds: float) -> None:
        self.now += seconds

    def busiest_second(self) -> tuple[int, int]:
        windows = [
            [size for when, size in self.messages if start <= when < start + 1] for start, _ in self.messages
        ]
        return max(map(len, windows)), max(map(sum, windows))


def replay(ranks: int = 1024, seconds: float = 20, rate: float = 10, metrics: int = 5) -> dict[str, float]:
    """`rate` is steps a second on every rank. Loads are shares of one core, over the simulated time."""
    store = _loopback_store()
    gatherer, browser = Gatherer(), Browser()
    collector = sender.Collector(ranks, gatherer, store)
    shippers = {rank: sender.Shipper(rank, ranks, lambda: None, store) for rank in range(1, ranks)}
    status = ClusterStatus(
        "busy", tuple(RankStatus(r, "host", "cpu", r, "busy", 2**30) for r in range(ranks))
    )
    dashboard = CellDashboard(SeenRuns(), browser, lambda: status, lambda: browser.now, browser.sleep)
    dashboard.feed_page = lambda _, state, __: browser.receive(state)
    random, keys = np.random.default_rng(0), [f"metric{index}" for index in range(metrics)]
    axes = [Axes() for _ in range(ranks)]
    logged = [0] * ranks
    period, ticks = round(batch_interval(ranks) / TICK), round(seconds / TICK)
    spent = {"rank 0": 0.0, "kernel": 0.0}
    snapshots: list[str] = []

    def send(rank: int, until: int) -> None:
        steps = range(logged[rank], until)
        values = (
            np.exp(-np.array(steps) / 200)[:, None] + random.random((len(steps), metrics)) / 10
        ).tolist()
        rows = [(step, step / rate, dict(zip(keys, row))) for step, row in zip(steps, values)]
        logged[rank] = until
        for start in range(0, len(rows), 2000):
            batch = make_batch("run", None, rank, rows[start : start + 2000], axes[rank])
            if rank == 0:
                timed("rank 0", gatherer.take, [batch], ranks)
            else:
                shippers[rank].sender.outbox.put(encode(batch))
                shippers[rank].routine()

    def timed(who: str, action: Any, *arguments: Any) -> None:
        started = time.thread_time()
        action(*arguments)
        spent[who] += time.thread_time() - started

    def gather() -> None:
        collector.poll()
        gatherer.publish(lambda snapshot: snapshots.append(json.dumps(snapshot)))

    def draw() -> None:
        if snapshots:
            dashboard.feed(json.loads(snapshots.pop()))
        dashboard.tick()

    with tempfile.TemporaryDirectory() as folder:
        run = gatherer.open("run", None, ranks, RunOptions(path=Path(folder, "metrics.jsonl")))
        for tick in range(1, ticks + 1):
            browser.now = tick * TICK
            for rank in range(ranks) if tick == ticks else range(tick % period, ranks, period):
                send(rank, round(browser.now * rate))
            if tick % 5 == 0 or tick == ticks:
                timed("rank 0", gather)
            timed("kernel", draw)
        timed("kernel", dashboard.close)
        with open(run.path or "", "rb") as file:
            rows = sum(1 for _ in file) - 1
    updates, peak_bytes = browser.busiest_second()
    return {
        "rows_logged": sum(logged),
        "rows_written": rows,
        "rank0_load": spent["rank 0"] / seconds,
        "kernel_load": spent["kernel"] / seconds,
        "browser_peak_bytes_per_second": peak_bytes,
        "browser_peak_updates_per_second": updates,
        "saved_bytes": browser.messages[-1][1],
    }


def _loopback_store() -> Any:
    """A store that listens on loopback alone, as a one-host job's does."""
    import socket

    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach())


def gathering() -> Iterator[Row]:
    small, large = replay(32), replay(1024)
    assert large["rows_written"] == large["rows_logged"]
    for measure, name, unit, scale in (
        ("rank 0's CPU", "rank0_load", "% of a core", 100),
        ("the kernel's CPU", "kernel_load", "% of a core", 100),
        ("the busiest second to the browser", "browser_peak_bytes_per_second", "kB", 1e-3),
    ):
        yield Row(
            f"1,024 ranks logging: {measure}",
            scale * large[name],
            unit,
            "32 ranks",
            scale * small[name],
            "simulated",
        )
