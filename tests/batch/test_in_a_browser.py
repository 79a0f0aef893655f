"""A job's output notebook in real JupyterLab."""

import os
from pathlib import Path

import nbformat
import pytest

from tests.batch import notebooks
from tests.support.browser import browser, lab  # noqa: F401

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser


def test_an_output_opens_up_to_date_and_unchanged(lab, request, monkeypatch):  # noqa: F811
    home = os.environ["EZPZ_NB_HOME"]  # the server's
    queue = request.getfixturevalue("queue")
    monkeypatch.setenv("EZPZ_NB_HOME", home)
    source = nbformat.read(notebooks.write(Path("a.ipynb"), ["1"]), 4)
    source.metadata.kernelspec = {"name": "python3", "display_name": "Another machine's Python"}
    nbformat.write(source, "a.ipynb")
    (job,) = queue.submit("a.ipynb", "--time", 5, "--output", lab.root / "out.ipynb").jobs()
    queue.set_state(job, "CANCELLED")
    assert job.status().finished  # this is stored, for the server, which has no Slurm

    notebook = lab.open(name="out.ipynb")
    expect(notebook.cell(0)).to_contain_text("Slurm job 101 was cancelled.")
    model = "jupyterapp.shell.currentWidget.context.model"
    notebook.page.evaluate(
        "() => jupyterapp.shell.currentWidget.sessionContext.changeKernel({name: 'python3'})"
    )
    notebook.page.wait_for_function(f"{model}.getMetadata('kernelspec').display_name.startsWith('Python 3')")
    assert not notebook.page.evaluate(f"{model}.dirty")
    notebook.page.evaluate(f"{model}.cells.get(1).sharedModel.setSource('2')")
    notebook.page.evaluate(f"{model}.setMetadata('language_info', {{name: 'other'}})")
    assert notebook.page.evaluate(f"{model}.dirty")
