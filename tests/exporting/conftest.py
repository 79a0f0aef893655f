from pathlib import Path

import pytest

from ezpz_nb.cli import main
from tests.batch.notebooks import write


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Export cells to train.py. Returns the exit code and what was reported."""
    monkeypatch.chdir(tmp_path)

    def export_cells(cells, *flags):
        write(Path("train.ipynb"), cells)
        return main(["export", "train.ipynb", *flags]), capsys.readouterr().err

    return export_cells
