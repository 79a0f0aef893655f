"""What logging, and the wait before an optimizer's step, cost a loop on one GPU."""

from __future__ import annotations

import os
from collections.abc import Iterator
from statistics import median
from unittest import mock

from benchmarks.bench import Row, ezpz_notebook
from tests.support import devices

# A single rank has no collectives to wait for, so the loop makes the wait that several ranks make.
MODEL = """
import time
module = getattr(torch, device.type)
layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, device=device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
def train(batch, steps, way):
    x = torch.randn(batch, width // 2, width, device=device)
    module.synchronize()
    began = time.perf_counter()
    for step in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = (model(x) - x).square().mean()
        loss.backward()
        if way == "wait": module.current_stream().synchronize()
        optimizer.step()
        if way == "log": ezpz.log(loss=loss)
        if way == "item": loss.item()
    module.synchronize()
    return 1000 * (time.perf_counter() - began) / steps
"""
WAYS = {"log": "logging the loss", "wait": "waiting before each step", "item": "`loss.item()` each step"}


def gpu() -> Iterator[Row]:
    if devices.DEVICE == "sim":  # its times mean nothing, so this only shows that the benchmark runs
        device, width, sizes = "sim", 64, [(1, 2)]
    else:
        device, width, sizes = "cuda", 1024, [(16, 80), (128, 12)]
    with mock.patch.dict(os.environ, TORCH_DEVICE=device), ezpz_notebook(1) as notebook:
        notebook.on_ranks(f"width = {width}{MODEL}")
        for batch, steps in sizes:
            each_way = f"{{way: train({batch}, {steps}, way) for way in {['plain', *WAYS]}}}"
            notebook.on_ranks(f"train({batch}, 5, 'log'); rounds = [{each_way} for _ in range(3)]")
            notebook.timed("%ezpz_pull rounds")
            rounds = notebook.kernel.value("rounds")
            plain = median(times["plain"] for times in rounds)
            for way, label in WAYS.items():
                ours = median(times[way] for times in rounds)
                yield Row(f"A step of batch {batch}, {label}", ours, "ms", "a plain loop", plain)
