"""Run the GPU tests and benchmark in a limited time, the most important first, and write one report."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from ezpz_nb.system.processes import end_processes, process_tree

_SECONDS_TO_END = 15  # for a step that is interrupted to say what it has found
_SECONDS_WORTH_STARTING = 5
_MAX_LINES = 300  # of each step's output
_DESCRIBE_MACHINE = """
import platform, torch, ezpz_nb
print("ezpz_nb", ezpz_nb.__version__, "- Python", platform.python_version(), "- torch", torch.__version__)
device = ezpz_nb.get_torch_device_type()
assert device == {device!r}, f"torch has chosen the device {{device}}, and this report is about {device}."
module = getattr(torch, device)
print(module.device_count(), "x", module.get_device_properties(0).name)
if device == "cuda":
    print("CUDA", torch.version.cuda, "- HIP", torch.version.hip, "- NCCL", torch.cuda.nccl.version())
"""


class Step(NamedTuple):
    name: str
    seconds: float  # its limit, so that one that hangs leaves time for the others
    arguments: Sequence[str]  # of Python


class Result(NamedTuple):
    name: str
    outcome: str
    seconds: float = 0.0
    output: str = ""


def _tests(name: str, seconds: float, *paths: str) -> Step:
    return Step(name, seconds, ["-m", "pytest", "-q", "-rfE", "--tb=short", "-m", "accelerator", *paths])


STEPS = [
    _tests("one-gpu", 90, "tests/accelerator/test_cuda.py"),
    _tests("cells", 120, "tests/accelerator/test_cells.py"),
    _tests("recovery", 150, "tests/accelerator/test_recovery.py"),
    Step("benchmark", 120, ["-m", "benchmarks", "gpu"]),
    _tests("snapshots", 240, "tests/accelerator/test_snapshots.py"),
    _tests("memory", 60, "tests/accelerator/test_memory.py"),
    _tests("models", 300, "tests/notebook"),
    _tests("backends", 600, "tests/library"),
    _tests("saving", 300, "tests/snapshot"),
    _tests("resuming", 120, "tests/resume"),
    _tests("autosave", 180, "tests/safety"),
    _tests("chart", 90, "tests/training"),
    _tests("notebooks", 600, "tests/test_notebooks.py"),
]


def run_step(step: Step, seconds: float) -> Result:
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(
            [sys.executable, "-u", *step.arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            outcome = "passed" if process.wait(seconds) == 0 else "failed"
        except psutil.TimeoutExpired:
            outcome = "cut short"
        finally:
            _end(process)
        log.seek(0)
        return Result(step.name, outcome, time.monotonic() - began, log.read())


def _end(process: psutil.Popen) -> None:
    """Interrupt it, so that pytest prints the failures so far. Then free the GPU for the next step."""
    if not process.is_running():
        return
    family = process_tree(process.pid)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(_SECONDS_TO_END)
    end_processes([], others=family, grace=0)


def format_report(machine: str, results: Sequence[Result]) -> str:
    lines = [
        "# ezpz_nb on a GPU",
        "",
        *_indented(machine),
        "",
        "| Step | Outcome | Seconds |",
        "|---|---|---|",
    ]
    lines += [f"| {each.name} | {each.outcome} | {each.seconds:.0f} |" for each in results]
    if left := [each.name for each in results if each.outcome in ("cut short", "not run")]:
        lines += ["", f"To go on: `scripts/gpu-report {' '.join(left)}`"]
    for each in results:
        if each.output:
            lines += ["", f"## {each.name}: {each.outcome}", "", *_indented(each.output)]
    return "\n".join(lines) + "\n"


def _indented(text: str) -> list[str]:
    lines = text.strip().splitlines()
    if len(lines) > _MAX_LINES:  # the first failure and the summary matter most
        half = _MAX_LINES // 2
        lines = [*lines[:half], f"[{len(lines) - _MAX_LINES} lines are left out]", *lines[-half:]]
    return [f"    {line}".rstrip() for line in lines]


def run_steps(steps: Sequence[Step], deadline: float, machine: str, report: Path) -> list[Result]:
    """The report is written after each step, so it survives the end of the job."""
    results = [Result(step.name, "not run") for step in steps]
    report.write_text(format_report(machine, results))
    for index, step in enumerate(steps):
        left = deadline - time.monotonic() - _SECONDS_TO_END
        if left < _SECONDS_WORTH_STARTING:
            break
        results[index] = run_step(step, min(step.seconds, left))
        report.write_text(format_report(machine, results))
        print(f"{step.name}: {results[index].outcome}", flush=True)
    return results


def main() -> None:
    names = [step.name for step in STEPS]
    parser = argparse.ArgumentParser(prog="scripts/gpu-report", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all steps (default: 9.5)")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-report.md"), metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(names):
        parser.error(f"unknown step {min(unknown)!r}: choose from {', '.join(names)}")
    deadline = time.monotonic() + 60 * options.minutes
    device = os.environ.setdefault("EZPZ_NB_TEST_DEVICE", "cuda")
    machine = run_step(Step("machine", 120, ["-c", _DESCRIBE_MACHINE.format(device=device)]), 120)
    if machine.outcome != "passed":
        sys.exit(f"{machine.output}\nRun this on a node with a GPU, and with a torch that is built for it.")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    steps = [step for step in STEPS if step.name in (options.steps or names)]
    results = run_steps(steps, deadline, machine.output, options.output)
    print(f"The report is {options.output.resolve()}.")
    sys.exit(any(each.outcome != "passed" for each in results))


if __name__ == "__main__":
    main()
