import pytest


@pytest.fixture(autouse=True)
def default_autosave(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # snapshots that lie elsewhere are noted by relative paths
    monkeypatch.setenv("EZPZ_NB_AUTOSAVE", "")
