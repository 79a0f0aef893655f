"""What autosave costs the training, and how much of it is useful while ranks keep dying."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.bench import Notebook, Row, ezpz_notebook
from benchmarks.snapshots import MAKE, SAVE
from ezpz_nb.daemons.cluster_dir import ClusterDir
from tests.notebook.helpers import CLUSTER

TAKE = f"_ = {CLUSTER}.session.snapshots.take({CLUSTER}.session.ranks, 'autosave', in_background=True)"
# The longest wait between two iterations is what the training loses.
TICKING = """import os, time
longest, before = 0.0, time.perf_counter()
while not os.path.exists("done"):
    time.sleep(0.001); now = time.perf_counter(); longest = max(longest, now - before); before = now"""
LORA = """torch.manual_seed(rank)
base = [torch.rand(2048, 2048) for _ in range(48)]
adapters = [torch.rand(2, 8, 2048) for _ in range(3 * 48)]  # with Adam's two moments"""

TRAINING = """import hashlib, time
from torch import nn
def build():
    global model, optimizer, loader
    torch.manual_seed(0)
    data = torch.randn(3200, 512)
    net = nn.Sequential(nn.Linear(512, 1024), nn.Dropout(0.1), nn.GELU(), nn.Linear(1024, 512)).to(device)
    model = ezpz.wrap_model(net, use_fsdp={shard}, dtype="fp32")
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(data, 16, sampler=torch.utils.data.DistributedSampler(data))
def train(epochs, step_seconds):
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        for x in loader:
            began, x = time.perf_counter(), x.to(device)
            optimizer.zero_grad(); (model(x) - x).square().mean().backward(); optimizer.step()
            time.sleep(max(0, step_seconds - (time.perf_counter() - began)))  # as if a device were at work
def weights():
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in whole)).hexdigest()
"""
STEP_SECONDS = 0.1  # and an epoch has 100 steps
EPOCHS = 55
SECONDS_BETWEEN_KILLS = 60


def _stall(notebook: Notebook) -> float:
    notebook.timed("!rm -rf done outputs *.pt")
    notebook.timed(f"%%distributed --background\n{TICKING}")
    notebook.timed(f"__import__('time').sleep(0.5)\n{TAKE}\n!touch done\n%ezpz_cluster wait")
    return notebook.pulled("longest")


def autosave() -> Iterator[Row]:
    with ezpz_notebook() as notebook:
        notebook.timed("%ezpz_cluster restart --no-autosave")
        notebook.on_ranks(MAKE)
        ours, theirs = map(median, zip(*[(_stall(notebook), notebook.on_ranks(SAVE)) for _ in range(5)]))
        yield Row("An autosave's stall, 512 MB a rank", ours, "s", "torch.save and a flush", theirs, "≤ 0.25")
        notebook.on_ranks(f"del state\n{LORA}")
        rounds = []
        for _ in range(5):
            notebook.timed("!rm -rf outputs *.pt")
            first = notebook.timed(TAKE)
            notebook.on_ranks("for each in adapters: each += 1")
            rounds.append((first, notebook.timed(TAKE)))
        first, later = map(median, zip(*rounds))
        yield Row("A later save of LoRA on 800 MB a rank", later, "s", "the first", first, "≤ 0.1")


@contextlib.contextmanager
def _killing_ranks(notebook: Notebook) -> Iterator[list[int]]:
    """Yield the list of the processes that have been killed so far."""
    runs = Path(notebook.kernel.value("__import__('os').environ['EZPZ_NB_HOME']"), "runs")
    rng, done, killed = random.Random(0), threading.Event(), []

    def kill() -> None:
        while not done.wait(SECONDS_BETWEEN_KILLS):
            record = ClusterDir(max(runs.glob("*/cluster.json")).parent).read_record()
            killed.append(rng.choice(record["members"])[1])
            os.kill(killed[-1], signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    try:
        yield killed
    finally:
        done.set()


def restarts() -> Iterator[Row]:
    for name, shard in (("DDP", False), ("FSDP2", True)):
        with ezpz_notebook() as notebook:
            notebook.timed("%ezpz_cluster restart --no-autosave")
            notebook.on_ranks(f"{TRAINING.format(shard=shard)}build(); train({EPOCHS}, 0)")
            expected = notebook.pulled("weights()")
            unbroken = notebook.on_ranks(f"train(3, {STEP_SECONDS})") / 3
            notebook.timed("%ezpz_cluster restart --reset-flags -n 2 --max-restarts 20")
            notebook.on_ranks(f"{TRAINING.format(shard=shard)}build()")
            with _killing_ranks(notebook) as killed:
                broken = notebook.on_ranks(f"train({EPOCHS}, {STEP_SECONDS})") / EPOCHS
            assert notebook.pulled("weights()") == expected, "the weights are not an unbroken run's"
        measure = f"Useful steps of {name}, with {len(killed)} ranks killed"
        yield Row(measure, 100 / broken, "steps/s", "unbroken", 100 / unbroken, "≥ 0.90")
