"""What the chart and the panel show of snapshots and restarts."""

import re
import signal

import pytest

from tests.safety.training import LOOP, SET_UP, plan_signals
from tests.support.browser import browser, lab  # noqa: F401

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright").expect
pytestmark = pytest.mark.browser
AGE = re.compile(r"Latest snapshot: step \d+, \d+ s ago")


def test_one_live_chart_goes_on_through_a_restart_and_shows_the_latest_snapshot(lab, tmp_path):  # noqa: F811
    start = "%load_ext ezpz_nb\n%ezpz_cluster start -n 2 --max-restarts 1 --autosave 0.02"
    training = f"{LOOP}        ezpz.log(step=done, weight=next(model.parameters()).norm())"
    set_up = f"%%distributed\n{SET_UP}\npace = 0.15; build(False)"
    notebook = lab.open([start, set_up, f"%%distributed{training}", "%ezpz_cluster stop"], "restarts.ipynb")
    plan_signals(lab.root, 1, 40, signal.SIGKILL)
    try:
        notebook.run(0)
        notebook.run(1)
        notebook.command("ezpz-nb:show-panel")
        notebook.run(2, wait=False)
        output = notebook.output(2)
        expect(output).to_contain_text("This is restart 1 of 1", timeout=30_000)
        output.scroll_into_view_if_needed()  # a chart is drawn only while it can be seen
        expect(output.locator(".ezpz-live")).to_contain_text(re.compile(r"step [5-9]\d ·"), timeout=30_000)
        expect(output.locator(".ezpz-live-notes")).to_contain_text(AGE)
        expect(notebook.page.locator(".ezpz-snapshot")).to_contain_text(AGE)
        notebook.page.screenshot(path=tmp_path / "restart.png")
        (lab.root / "go").touch()
        expect(output).to_contain_text("step 100 ·", timeout=30_000)
        expect(output.locator("ezpz-dashboard")).to_have_count(1)
    finally:
        notebook.run(3)
