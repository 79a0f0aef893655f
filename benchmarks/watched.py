"""Training speed while real JupyterLab, in Chromium, draws the live chart."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.bench import Row, under_mpiexec
from benchmarks.training_speed import LOOPS
from tests.support.browser import Lab, Notebook, open_browser

TURNS, SECONDS = 7, 6
WARM_UP_STEPS = 50
LOOP = """
began = time.perf_counter()
for step in range({steps}):
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    optimizer.step()
    {log}
if rank == 0: print("speed", {steps} / (time.perf_counter() - began))
"""
# Counts the times that the chart is drawn, so that a browser which drew nothing cannot pass for a cheap one.
WATCH = """() => {
    window.lengths = new Set();
    window.watch ??= setInterval(() => {
        const plot = [...document.querySelectorAll(".js-plotly-plot")].at(-1);
        const line = plot?.data?.findLast(trace => trace.meta === "line");
        if (line) lengths.add(line.x.at(-1));
    }, 250);
}"""


def _speed(text: str) -> float:
    return float(text.rpartition("speed")[2].split()[0])


def _run(notebook: Notebook, source: str) -> str:
    cell = "jupyterapp.shell.currentWidget.model.cells.get(1)"
    notebook.page.evaluate(f"source => {cell}.sharedModel.setSource(source)", f"%%distributed\n{source}")
    notebook.run(1)
    outputs = notebook.page.evaluate(f"{cell}.outputs.toJSON()")
    assert not any("traceback" in each for each in outputs), outputs
    return "".join("".join(each.get("text", "")) for each in outputs)


def _chromium() -> list[psutil.Process]:
    return [each for each in psutil.Process().children(recursive=True) if "chrom" in each.name()]


def _compare(notebook: Notebook, name: str) -> Iterator[Row]:
    model, loss = LOOPS[name]
    logged, plain = (LOOP.replace("{log}", log) for log in ("ezpz.log(loss=loss, lr=0.01)", "pass"))
    warm_model = model + plain.format(steps=WARM_UP_STEPS, loss=loss)
    _run(notebook, warm_model)
    steps = round(SECONDS * _speed(_run(notebook, logged.format(steps=100, loss=loss))))
    ours, bare, draws, load = [], [], [], []
    for _ in range(TURNS):  # in turns, since the machine's speed drifts
        notebook.page.evaluate(WATCH)
        browser, began = _chromium(), time.monotonic()
        before = sum(sum(each.cpu_times()[:2]) for each in browser)
        ours.append(_speed(_run(notebook, logged.format(steps=steps, loss=loss))))
        seconds = time.monotonic() - began
        load.append(100 * (sum(sum(each.cpu_times()[:2]) for each in browser) - before) / seconds)
        draws.append(notebook.page.evaluate("lengths.size") / seconds)
        bare.append(_speed(under_mpiexec(warm_model + plain.format(steps=steps, loss=loss))))
    yield Row(
        f"{name}, with the chart shown", median(ours), "steps/s", "bare `mpiexec`", median(bare), "≥ 0.97"
    )
    yield Row("The chart's new states", median(draws), "/s")
    yield Row("The browser's CPU", median(load), "% of a core")


def watched() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, open_browser() as browser:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with contextlib.closing(Lab(browser, Path(folder), {"EZPZ_NB_HOME": folder, "PATH": path})) as lab:
            notebook = lab.open(["%load_ext ezpz_nb\n%ezpz_cluster start -n 2", ""])
            notebook.run(0)
            for name in LOOPS:
                yield from _compare(notebook, name)
