"""The example notebooks run from top to bottom, and the outputs tagged for checking match."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.devices import ON_GPU

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
QUICKSTART = NOTEBOOKS[0]
DOWNLOADS_A_MODEL = "09_fine_tune_gpt2.ipynb"


@pytest.mark.examples
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "notebook",
    [
        pytest.param(path, marks=[pytest.mark.accelerator] if ON_GPU or path == QUICKSTART else [])
        for path in NOTEBOOKS
    ],
    ids=lambda path: path.stem,
)
def test_notebook(notebook, tmp_path):
    if notebook.name == DOWNLOADS_A_MODEL:
        pytest.importorskip("transformers", reason="needs transformers, and downloads distilgpt2")
    shutil.copy(notebook, tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "--nbval-lax", "--nbval-current-env", notebook.name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
