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
STEPS = "for _ in range(3): step()"


def inspection() -> Iterator[Row]:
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
