"""What recovery costs with a deep model."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Row, ezpz_notebook

DEEP = """
net = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(1000)])
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters())

def step(fails=False):
    optimizer.zero_grad()
    model(torch.ones(8)).sum().backward()
    assert not fails
    optimizer.step()
step(); step()
"""


def deep_model() -> Iterator[Row]:
    seconds = []
    with ezpz_notebook() as notebook:
        notebook.on_ranks(DEEP)
        for _ in range(5):
            began = time.perf_counter()
            error = notebook.kernel.fail("%%distributed\nstep(fails=rank == 1)\ndist.barrier()").error
            seconds.append(time.perf_counter() - began)
            assert "come apart" in error
        yield Row("1,000 layers: a step, its error, and the copy", max(seconds), "s", target="≤ 2 s")
        idle = median(notebook.on_ranks("pass") for _ in range(20))
        yield Row("A trivial cell beside that model", 1000 * idle, "ms")
