from pathlib import Path

from jupyter_core.paths import jupyter_path

BUNDLE = Path(__file__).parents[2] / "extensions" / "bundle"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_installing_the_project_gave_jupyterlab_this_bundle():
    installed = [path for path in map(Path, jupyter_path("labextensions", "ezpz-nb")) if path.is_dir()]
    assert installed and contents(installed[0]) == contents(BUNDLE), "run pip install -e . again"
