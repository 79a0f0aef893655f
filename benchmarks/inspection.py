"""What looking at distilgpt2 costs on two ranks, and searching its steps for a NaN. It needs transformers."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Row, ezpz_notebook

MODEL = """
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
if sharded:
    for part in (*model.transformer.h, model):
        fully_shard(part)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer, tokens = torch.optim.AdamW(model.parameters(), 1e-5), torch.randint(50257, (2, 128))

def step():
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
step(); step()
"""
MANY = """
globals().update({f"v{i}": (i, str(i), torch.ones(4), {"a": i}, [i, i])[i % 5] for i in range(10_000)})
layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2000)))
optimizer = torch.optim.Adam(layers.parameters())
layers(torch.ones(8)).sum().backward(); optimizer.step()
"""
STEPS = "for _ in range(3): step()"


def many_parts() -> Iterator[Row]:
    with ezpz_notebook() as notebook:
        notebook.on_ranks(MANY)
        notebook.timed("%ezpz_whos v0")  # the first call imports pandas
        for magic, what in (("%ezpz_whos v*", "10,000 variables"), ("%ezpz_inspect layers", "2,000 layers")):
            seconds = median(notebook.timed(magic) for _ in range(5))
            yield Row(f"`{magic.split()[0]}` of {what}: median of 5", seconds, "s", target="≤ 1 s")


def inspection() -> Iterator[Row]:
    yield from many_parts()
    for kind in ("DDP", "FSDP2"):
        with ezpz_notebook() as notebook:
            notebook.on_ranks(f"sharded = {kind == 'FSDP2'}{MODEL}")
            for magic in ("%ezpz_whos", "%ezpz_inspect model"):
                notebook.browser_bytes = 0
                first, *later = (notebook.timed(magic) for _ in range(6))
                yield Row(f"`{magic}`, {kind}: the first call", first, "s", target="≤ 1 s")
                yield Row(f"`{magic}`, {kind}: median of the next 5", median(later), "s", target="≤ 1 s")
                yield Row(
                    f"`{magic}`, {kind}: output", notebook.browser_bytes / 6000, "kB", target="< 300 kB"
                )
            searched, plain = [], []
            for _ in range(5):  # in turns, since the machine's speed drifts
                searched.append(notebook.timed(f"%%distributed --find-nan\n{STEPS}") / 3)
                plain.append(notebook.on_ranks(STEPS) / 3)
            yield Row(
                f"A step with `--find-nan`, {kind}", median(searched), "s", "without", median(plain), "≤ 2"
            )
