"""Small real architectures in every wrapper, through snapshots and new processes, in a real kernel.

    python -m benchmarks.sweep

Each case trains, is saved, and trains on for the losses of an unbroken run. New processes restore it and must
give the very same losses. They are saved and replaced in turn, and so is the comparison. Each model is also
pulled, and must run in the notebook. It needs the extras `frameworks` and `vision`.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import ezpz_notebook
from benchmarks.sweep_models import ARCHITECTURES
from tests.support.kernel import Kernel

WRAPPERS = (
    "none",
    "ddp",
    "fsdp2",
    "fsdp1",
    "compile",
    "accelerate",
    "lora+ddp",
    "lora+fsdp2",
    "lora+accelerate",
    "weight_norm+ddp",
    "weight_norm+fsdp2",
    "checkpoint+ddp",
)
_ELEMENTWISE = ("sgd", "adamw", "rmsprop", "nadam")  # the others do not work on shards
OPTIMIZERS = (*_ELEMENTWISE, "fused_adam", "adafactor", "lamb", "lookahead")
SCHEDULES = ("lambda", "sequential", "warmup")
_STEPS = 3  # odd, so that a save comes in the middle of an accumulation
_SECONDS = 1800
_PATH = f"import sys; sys.path.append({str(Path(__file__).parent)!r})"


class Case(NamedTuple):
    architecture: str
    wrappers: str
    optimizer: str
    schedule: str
    seed: int


class Outcome(NamedTuple):
    faults: dict[Case, str]
    untrainable: dict[Case, str]  # these fail with no snapshot, so they test nothing


def draw(seed: int, pairs: list[tuple[str, str]]) -> list[Case]:
    """Give each pair of an architecture and its wrappers an optimizer, a schedule and weights."""
    cases = []
    for architecture, wrappers in pairs:
        rng = random.Random(f"{seed} {architecture} {wrappers}")
        optimizer = rng.choice(_ELEMENTWISE if "fsdp" in wrappers else OPTIMIZERS)
        cases.append(Case(architecture, wrappers, optimizer, rng.choice(SCHEDULES), rng.randrange(10**6)))
    return cases


def _on_ranks(kernel: Kernel, expression: str) -> list[Any]:
    kernel.run(f"%%distributed\nanswer = {expression}", timeout=_SECONDS)
    kernel.run("%ezpz_pull answer --all")
    return kernel.value("answer")


def _fault_of_pull(kernel: Kernel, name: str, case: Case) -> str:
    code = f"""%ezpz_pull {name}.model as pulled
sweep_models.loss_of(pulled, sweep_models.batch_for({case.architecture!r})).backward()
assert any(each.grad is not None for each in pulled.parameters()), "no parameter has a gradient" """
    cell = kernel.run(code, check=False, timeout=_SECONDS)
    return "" if cell.ok and "Not sent" not in cell.text else f"after a pull: {cell.text[-300:]}"


def sweep(kernel: Kernel, cases: list[Case], restarts: int = 2) -> Outcome:
    """All cases are in one cluster, and in the same snapshots."""
    by_name = {f"case_{number}": case for number, case in enumerate(cases)}
    kernel.run(f"{_PATH}; import sweep_models")
    kernel.run(f"%%distributed\n{_PATH}; import sweep_ranks", timeout=_SECONDS)
    plain = {name: tuple(case) for name, case in by_name.items()}
    refused = _on_ranks(kernel, f"sweep_ranks.build(globals(), {plain}, {_STEPS})")[0]
    names = [name for name in by_name if name not in refused]
    train = f"sweep_ranks.train(globals(), {names}, {_STEPS})"
    faults: dict[str, str] = {}

    def note_mentions(text: str) -> None:
        for name, line in itertools.product(names, text.splitlines()):
            if f"`{name}`" in line or f"`{name}." in line:
                faults.setdefault(name, line.strip())

    note_mentions(kernel.run("%ezpz_cluster save sweep", timeout=_SECONDS).text)
    for restart, unbroken in enumerate([_on_ranks(kernel, train) for _ in range(restarts)], 1):
        if restart > 1:
            note_mentions(kernel.run("%ezpz_cluster save sweep", timeout=_SECONDS).text)
        note_mentions(kernel.run("%ezpz_cluster restart\n%ezpz_cluster restore sweep", timeout=_SECONDS).text)
        for expected, found in zip(unbroken, _on_ranks(kernel, train)):
            for name in names:
                if found[name] != expected[name] or type(found[name]) is str:
                    faults.setdefault(name, f"after restore {restart}: {found[name]}, not {expected[name]}")
    for name in names:
        if name not in faults and (fault := _fault_of_pull(kernel, name, by_name[name])):
            faults[name] = fault
    return Outcome(*({by_name[name]: why for name, why in each.items()} for each in (faults, refused)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--architectures", nargs="+", default=list(ARCHITECTURES), choices=list(ARCHITECTURES)
    )
    parser.add_argument("--wrappers", nargs="+", default=list(WRAPPERS), choices=list(WRAPPERS))
    parser.add_argument("--at-once", type=int, default=72, help="cases in one cluster")
    arguments = parser.parse_args()
    cases = draw(arguments.seed, list(itertools.product(arguments.architectures, arguments.wrappers)))
    faults = untrainable = 0
    for start in range(0, len(cases), arguments.at_once):
        with ezpz_notebook() as notebook:
            outcome = sweep(notebook.kernel, cases[start : start + arguments.at_once])
        for heading, found in (("FAULT", outcome.faults), ("Cannot be trained", outcome.untrainable)):
            for case, why in found.items():
                print(f"{heading}: {' '.join(map(str, case))}: {why}", flush=True)
        faults, untrainable = faults + len(outcome.faults), untrainable + len(outcome.untrainable)
    print(f"{len(cases)} cases: {len(cases) - faults - untrainable} exact, {faults} with a fault, ", end="")
    print(f"{untrainable} that cannot be trained even with no snapshot.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
