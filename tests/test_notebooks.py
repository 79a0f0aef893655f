"""The example notebooks run from top to bottom, the outputs tagged for checking match, and so do their scripts."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from tests.support.devices import ON_GPU

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
QUICKSTART = NOTEBOOKS[0]
DOWNLOADS_A_MODEL = "09_fine_tune_gpt2.ipynb"
# The others that export take longer. EZPZ_NB_TEST_EXPORTS=01,03,04,05,06,07 compares them all.
EXPORTED = os.environ.get("EZPZ_NB_TEST_EXPORTS", "01,04").split(",")

RECORD_WEIGHTS = """%%distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

def record_weights(optimizer, *_):
    import zlib

    weights = [each.detach() for group in optimizer.param_groups for each in group["params"]]
    own = [each.to_local() if hasattr(each, "to_local") else each for each in weights]
    with open(f"weights-{rank}.txt", "a") as file:
        print(*(zlib.crc32(each.float().cpu().numpy().tobytes()) for each in own), file=file)

recording = register_optimizer_step_post_hook(record_weights)
"""


def run(folder, *words):
    done = subprocess.run([sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def take_weights(folder):
    """Return each rank's checksums of its weights, after every update."""
    files = sorted(folder.glob("weights-*.txt"))
    weights = [file.read_text().splitlines() for file in files]
    for file in files:
        file.unlink()
    return weights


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
def test_notebook(notebook, tmp_path, request):
    if notebook.name == DOWNLOADS_A_MODEL:
        pytest.importorskip("transformers", reason="needs transformers, and downloads distilgpt2")
    is_exported = notebook.name[:2] in EXPORTED and "accelerator" not in request.config.option.markexpr
    book = nbformat.read(notebook, 4)
    if is_exported:
        start = next(index for index, cell in enumerate(book.cells) if cell.cell_type == "code")
        book.cells.insert(start + 1, nbformat.v4.new_code_cell(RECORD_WEIGHTS))
    nbformat.write(book, tmp_path / notebook.name)
    run(tmp_path, "pytest", "-q", "--nbval-lax", "--nbval-current-env", notebook.name)
    if is_exported:
        expected = take_weights(tmp_path)
        assert len(expected) == 2 and all(len(set(each)) > 10 for each in expected)
        run(tmp_path, "ezpz_nb", "export", notebook.name, "-o", "train.py")
        run(tmp_path, "ezpz_nb", "launch", "-n", "2", "train.py")
        assert take_weights(tmp_path) == expected
