"""scripts/lab, with stand-ins for the installer, Python and Jupyter."""

import shutil
import subprocess
from pathlib import Path

import pytest

LAB = Path(__file__).parents[2] / "scripts" / "lab"


@pytest.mark.parametrize(
    "launcher, has_library, installs_mpich",
    [
        ("srun", False, True),
        ("mpiexec", False, True),
        (None, True, True),
        ("srun", True, False),
        ("mpiexec", True, False),
    ],
)
def test_mpich_is_installed_unless_there_is_a_library_and_a_launcher(
    site, tmp_path, launcher, has_library, installs_mpich
):
    clone = tmp_path / "clone"
    programs = {
        "scripts/install": 'echo "$1" >> installed',
        ".venv/bin/python": "true" if has_library else "false",
        ".venv/bin/jupyter": "touch opened",
    }
    for name, script in programs.items():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        site.program("new", script).rename(clone / name)
    for name in ("bash", "dirname", "id"):
        (site.folder / "bin" / name).symlink_to(shutil.which(name))
    if launcher:
        site.program(launcher, "")
    subprocess.run([shutil.copy(LAB, clone / "scripts")], env=site.environ, check=True)
    assert ("mpich" in (clone / "installed").read_text()) == installs_mpich and (clone / "opened").exists()
