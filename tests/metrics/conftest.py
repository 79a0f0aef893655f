import pytest

from ezpz_nb.history import run


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Runs and traces go under the working directory."""
    monkeypatch.chdir(tmp_path)
    run.set_default(None)
