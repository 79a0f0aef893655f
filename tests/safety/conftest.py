import pytest


@pytest.fixture(autouse=True)
def default_autosave(monkeypatch):
    monkeypatch.setenv("EZPZ_NB_AUTOSAVE", "")
