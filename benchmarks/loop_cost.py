"""What tracking loops for %ezpz_resume costs, against the same code under --no-recovery."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Row, ezpz_notebook

SET_UP = """
import time
from torch import nn
def tight(count):
    total = 0
    for i in range(count):
        total += i
def short(items):
    for item in items:
        pass
def trainer(width):
    net = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 1))
    data = torch.utils.data.TensorDataset(torch.randn(64 * 200, width))
    return net, torch.optim.AdamW(net.parameters()), torch.utils.data.DataLoader(data, 64, shuffle=True)
tiny, small = trainer(16), trainer(1024)
"""
TRAINING = """net, optimizer, loader = {}
for (x,) in loader:
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()"""
# The code, its iterations, and the unit in which one is reported.
LOOPS = {
    "A tight loop in a function": ("tight(2_000_000)", 2_000_000, "ns"),
    "A tight loop in a cell": ("total = 0\nfor i in range(2_000_000):\n    total += i", 2_000_000, "ns"),
    "A call that loops over two items": ("for i in range(500_000):\n    short((1, 2))", 500_000, "ns"),
    "A training step of a tiny model": (TRAINING.format("tiny"), 200, "µs"),
    "A training step with a million parameters": (TRAINING.format("small"), 200, "µs"),
}


def loops() -> Iterator[Row]:
    with ezpz_notebook(1) as tracked, ezpz_notebook(1) as plain:
        plain.kernel.run("%ezpz_cluster restart --no-recovery")
        for notebook in (tracked, plain):
            notebook.on_ranks(SET_UP)
        for name, (code, count, unit) in LOOPS.items():
            timed = f"began = time.perf_counter()\n{code}\nseconds = time.perf_counter() - began"
            figures: tuple[list[float], list[float]] = [], []
            for _ in range(7):
                for notebook, found in zip((tracked, plain), figures):
                    notebook.on_ranks(timed)
                    found.append(notebook.pulled("seconds") / count * (1e9 if unit == "ns" else 1e6))
            yield Row(name, median(figures[0]), unit, "--no-recovery", median(figures[1]))


def automatic_chart() -> Iterator[Row]:
    """The two settings take turns in one cluster. The cost does not depend on the model's size."""
    clipped = TRAINING.format("tiny").replace(
        "    optimizer.step()", "    nn.utils.clip_grad_norm_(net.parameters(), 1.0)\n    optimizer.step()"
    )
    with ezpz_notebook(1) as notebook:
        notebook.on_ranks(f"import os\n{SET_UP}")
        figures: dict[str, list[float]] = {"1": [], "0": []}
        for _ in range(21):
            for setting, found in figures.items():
                notebook.on_ranks(
                    f"os.environ['EZPZ_NB_AUTOLOG'] = {setting!r}\nbegan = time.process_time()\n{clipped}\n"
                    "seconds = time.process_time() - began"
                )
                found.append(notebook.pulled("seconds") / 200 * 1e6)
        name = "CPU time of a tiny model's step, with its chart"
        yield Row(name, median(figures["1"]), "µs", "EZPZ_NB_AUTOLOG=0", median(figures["0"]))
