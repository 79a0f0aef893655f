"""The script that spends a GPU's time on the most important tests first."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import gpu_report
from benchmarks.gpu_report import Step
from tests.notebook.helpers import assert_all_end
from tests.support.devices import needs_simulated

ROOT = Path(__file__).parents[1]
HANGS = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid)
time.sleep(100)
"""


def script(*arguments, **variables):
    command = [sys.executable, "-m", "benchmarks.gpu_report", *arguments]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **variables}, capture_output=True, text=True)


def test_it_goes_on_past_a_failure_and_a_hang(tmp_path):
    report = tmp_path / "report.md"
    steps = [
        Step("fails", 30, ["-c", "print('line\\n' * 1000); 1 / 0"]),
        Step("hangs", 2, ["-c", HANGS]),
        Step("passes", 30, ["-c", f"print(open({str(report)!r}).read().count('| cut short'), 'so far')"]),
    ]
    results = gpu_report.run_steps(steps, time.monotonic() + 100, "A machine", report)
    assert [each.outcome for each in results] == ["failed", "cut short", "passed"]
    text = report.read_text()
    assert "ZeroDivisionError" in text and "1 so far" in text and "`scripts/gpu-report hangs`" in text
    assert len(text.splitlines()) < 400
    child = int(results[1].output.split()[0])
    with contextlib.suppress(psutil.NoSuchProcess):
        assert_all_end([psutil.Process(child)])


def test_steps_that_find_no_time_are_named(tmp_path):
    gpu_report.run_steps(gpu_report.STEPS, time.monotonic(), "A machine", tmp_path / "report.md")
    assert "`scripts/gpu-report one-gpu cells recovery benchmark" in (tmp_path / "report.md").read_text()


def test_every_file_with_accelerator_tests_is_in_a_step():
    covered = [ROOT / step.arguments[-1] for step in gpu_report.STEPS]
    marked = [file for file in ROOT.glob("tests/**/test_*.py") if "mark.accelerator" in file.read_text()]
    left_out = {file.name for file in marked if not any(map(file.is_relative_to, covered))}
    assert left_out == {"test_simulated_device.py", "test_gpu_report.py"}


def test_without_a_gpu_it_refuses_at_once(tmp_path):
    done = script("--output", tmp_path / "report.md", EZPZ_NB_TEST_DEVICE="cuda", TORCH_DEVICE="cpu")
    assert done.returncode == 1 and "on a node with a GPU" in done.stderr
    assert not (tmp_path / "report.md").exists()


@pytest.mark.accelerator
@needs_simulated
def test_it_describes_the_machine_and_runs_the_benchmark(tmp_path):
    done = script("benchmark", "--output", tmp_path / "report.md")
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "report.md").read_text()
    assert (
        "4 x Simulated accelerator" in text
        and "| benchmark | passed |" in text
        and "logging the loss" in text
    )
