"""A kept cluster under JupyterLab's own Restart and Run All."""

import re

import pytest

from tests.support.browser import browser, lab  # noqa: F401

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright").expect
pytestmark = pytest.mark.browser

TRAINING = """%%distributed
import os, time
began = globals().get("began", 0) + 1
print("training", began)
while not os.path.exists("go"): time.sleep(0.05)
print("trained", began)"""


def test_restart_and_run_all_goes_on_with_the_same_ranks(lab):  # noqa: F811
    start = "%load_ext ezpz_nb\n%ezpz_cluster start -n 2 --keep 1"
    notebook = lab.open([start, TRAINING, "%ezpz_cluster wait", "%ezpz_cluster stop"], "kept.ipynb")

    def restart_and_run_all():
        notebook.command("notebook:restart-run-all", wait=False)
        notebook.page.get_by_role("button", name=re.compile("Confirm Kernel Restart|^Restart$")).click()

    try:
        notebook.run(0)
        notebook.run(1, wait=False)
        expect(notebook.output(1)).to_contain_text("[0-1] training 1")
        restart_and_run_all()
        expect(notebook.output(0)).to_contain_text("goes on in the background")
        expect(notebook.output(1)).to_contain_text("A background cell is running")
        (lab.root / "go").touch()
        expect(notebook.output(0)).to_contain_text("[0-1] trained 1")
        restart_and_run_all()
        expect(notebook.output(1)).to_contain_text("[0-1] trained 2")
        expect(notebook.output(3)).to_contain_text("Cluster stopped")
    finally:
        notebook.run(3)
