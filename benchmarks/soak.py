"""Random errors, Stops and killed ranks in the training of every kind of model, through a real kernel.

    python -m benchmarks.soak --trials 1000

After each one the cell must have ended with all ranks at one step. %ezpz_resume must then finish the cell
with the very state of a run that was never broken, or refuse and name the line. After a refusal, the soak
does what the error asks for and trains on, and all state must be within 1e-5 of that run's.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import time
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.bench import ezpz_notebook
from tests.support import devices
from tests.support.kernel import Cell, Kernel

PLACES = (
    "before forward",
    "forward",
    "before backward",
    "backward",
    "before step",
    "after step",
    "at the end",
)
_ALWAYS = ("scheduler", "accumulation", "two")
# What each kind of model can be trained with.
KINDS = {
    "ddp": (*_ALWAYS, "scaler", "average"),
    "compiled": (*_ALWAYS, "scaler", "average"),
    "zero": (*_ALWAYS, "scaler", "average"),
    "fsdp2": (*_ALWAYS, "scaler"),
    "hybrid": (*_ALWAYS, "scaler"),
    "tp": (*_ALWAYS, "average"),
    "fsdp1": _ALWAYS,
    "fsdp1-orig": _ALWAYS,
    "pipeline": _ALWAYS,
    **{f"deepspeed{stage}": _ALWAYS for stage in range(4)},
}
_TURNS = 10
_TRAIN = f"soak.train((main, second), tally, {_TURNS})"
_BEHIND = re.compile(r"`(main|second)\.(\w+)` has not followed")
_REFUSAL = re.compile(r"cannot go on exactly.* line \d+.*, and (.*)\.")
_UNMENDED = re.compile(
    r"half updated|different steps|left alone|cannot make|without agreement|repair failed|"
    "Not saved|Not restored|Lost there"
)


def _place(rng: random.Random, ranks: int) -> tuple[str, int, int]:
    return rng.choice(PLACES), rng.randrange(ranks), rng.choice((0, 0, 1, 2, 3, 5, 8))


def _kill(kernel: Kernel, rng: random.Random, ranks: int) -> Cell:
    kernel.run(f"%%distributed\nsoak.plan.fault, soak.plan.kills = {_place(rng, ranks)}, True")
    kernel.run("%ezpz_cluster save")
    cell = kernel.fail(f"%%distributed\n{_TRAIN}")
    assert cell.reply["ename"] == "RankDied", cell.text
    return cell


def _fault(kernel: Kernel, rng: random.Random, ranks: int) -> tuple[Cell, float]:
    fault = _place(rng, ranks)
    cell = kernel.fail(f"%%distributed\nsoak.plan.fault = {fault}\n{_TRAIN}")
    ended = time.time()
    assert cell.error.startswith(f"Rank {fault[1]} raised") and "on purpose" in cell.error, cell.text
    kernel.run(f"%%distributed --ranks {fault[1]}\nraised_at = soak.plan.raised_at")
    kernel.run(f"%ezpz_pull raised_at --rank {fault[1]}")
    kernel.run(f"%%distributed --ranks {fault[1]}\ndel raised_at")
    return cell, ended - kernel.value("raised_at")


def _stop(kernel: Kernel, rng: random.Random, ranks: int) -> tuple[Cell, float]:
    # The cell cannot end before Stop has come, since only `check_steps` ends its last loop.
    loops = f"for turn in range({_TURNS}):\n    print('begun'); soak.train((main, second), tally, 1)"
    cell = kernel.send(
        f"%%distributed\nsoak.plan.pause = 0.01\n{loops}\nwhile soak.plan.pause: time.sleep(0.01)"
    )
    kernel.wait_for_text(cell, "begun")
    time.sleep(rng.uniform(0, 0.1))
    began = time.time()
    kernel.interrupt()
    kernel.finish(cell)
    assert cell.reply["ename"] == "CellInterrupted", cell.text
    return cell, time.time() - began


def _go_on(kernel: Kernel, cell: Cell, updates: int, story: str) -> str:
    """Finish a cell that should end at so many updates, and return the refusal of %ezpz_resume, if any."""

    def check(code: str) -> None:
        checked = kernel.run(f"%%distributed --timeout 100\n{code}", check=False, timeout=120)
        assert checked.ok, f"{story}\n{checked.text}"

    if cell.reply["ename"] != "RankDied":
        check("soak.check_steps(main, tally)")
    resumed = kernel.run("%ezpz_resume", check=False, timeout=300)
    story += resumed.text
    if resumed.ok:
        check(f"assert main.updates() == tally.count == {updates}, (main.updates(), tally.count)")
        check("soak.compare((main, second), unbroken, 0.0)")
        return ""
    refusal = _REFUSAL.search(resumed.error)
    assert refusal and "%ezpz_resume" not in cell.error, story
    check(f"soak.train_on(main, second, tally, {_BEHIND.findall(cell.text)})")
    check("soak.compare((main, second), unbroken, 1e-5)")
    return refusal[1]


def _soak(kernel: Kernel, rng: random.Random, ranks: int, kind: str, trials: int, kills: int) -> str:
    refusals: Counter[str] = Counter()
    seconds = []
    refusal = ""
    for trial in range(trials + kills):
        if not trial or refusal or rng.random() < 0.3:  # a model's first iterations have faults of their own
            extras = sorted(extra for extra in KINDS[kind] if rng.random() < 0.6)
            build = f"soak.build({kind!r}, set({extras}))"
            fresh = "torch.compiler.reset(); main = second = unbroken = None; gc.collect()"
            kernel.run(f"%%distributed\n{fresh}\nunbroken = {build}", timeout=300)
            kernel.run(f"%%distributed\nmain, second = {build}; tally = soak.make_tally()")
            updates = 0
        if trial < trials:
            cell, took = rng.choice((_fault, _stop))(kernel, rng, ranks)
            seconds.append(took)
        else:
            cell = _kill(kernel, rng, ranks)
        story = f"{kind} with {extras}, trial {trial}:\n{cell.text}"
        assert not _UNMENDED.search(cell.text), story
        updates += _TURNS
        if refusal := _go_on(kernel, cell, updates, story):
            refusals[refusal] += 1
        kernel.cells.clear()
    reasons = "; ".join(f"{count}: {reason}" for reason, count in refusals.most_common())
    return (
        f"| {kind} | {ranks} | {trials} | {kills} | {trials + kills - sum(refusals.values())} "
        f"| {median(seconds):.2f} s | {max(seconds):.2f} s | {reasons} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--trials", type=int, default=200, help="errors and Stops in all, over all kinds and sizes"
    )
    parser.add_argument("--kills", type=int, default=1, help="after those, for each kind and size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=list(KINDS))
    arguments = parser.parse_args()
    os.environ.update(devices.variables())
    runs = [(n, kind) for n in arguments.ranks for kind in arguments.kinds if kind != "hybrid" or n % 4 == 0]
    trials = -(-arguments.trials // len(runs))
    print("| Model | Ranks | Errors and Stops | Kills | Bit-equal | Median | Slowest | Refused |")
    print("|---|---|---|---|---|---|---|---|")
    path = f"import gc, sys, time; sys.path.append({str(Path(__file__).parent)!r})"
    for ranks, kind in runs:
        with ezpz_notebook(ranks) as notebook:  # a new cluster, since torch allows a group only 249 repairs
            notebook.kernel.run(f"%%distributed\n{path}\nimport soak_ranks as soak", timeout=120)
            rng = random.Random(f"{arguments.seed} {ranks} {kind}")
            print(_soak(notebook.kernel, rng, ranks, kind, trials, arguments.kills), flush=True)


if __name__ == "__main__":
    main()
