import shutil
from pathlib import Path

import pytest

RELEASES = sorted(folder.parent for folder in Path(__file__).parent.glob("*/checkpoint"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of what record.py wrote for one release, as the working directory."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.chdir(folder)
    return folder
