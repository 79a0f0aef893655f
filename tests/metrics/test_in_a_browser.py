"""The dashboard in real JupyterLab. One notebook goes through its life, and the tests follow in order."""

import io
import json

import nbformat
import pytest

from tests.metrics.helpers import picture_in
from tests.support.browser import browser, lab  # noqa: F401

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

HOSTILE = "<img src=x onerror=alert(1)> $x$"
TRAIN = f"""%%distributed
import os, time
step = 0
while not os.path.exists("enough"):
    ezpz.log({{"loss": (1 + rank) / (1 + step), {HOSTILE!r}: step}})
    step += 1
    time.sleep(0.02)"""
SECOND = """%%distributed
history = ezpz.History(name="<b>second</b>")
for step in range(50):
    history.update({"loss": float("nan") if (step, rank) == (7, 1) else 2 / (1 + step)})"""
CELLS = ["%load_ext ezpz_nb\n%ezpz_cluster start -n 2", TRAIN, SECOND, "%ezpz_metrics --run -2 --name first"]
LINES = "node => node.data.filter(trace => trace.meta === 'line')"


def plot(notebook, cell=1):
    return notebook.output(cell).locator(".js-plotly-plot").first


def last_step(notebook):
    return plot(notebook).evaluate(f"node => ({LINES})(node)[0].x.at(-1)")


def wait_for_plot(notebook, condition, cell=1):
    notebook.output(cell).scroll_into_view_if_needed()
    notebook.page.wait_for_function(condition, arg=plot(notebook, cell).element_handle())


def wait_for_growth(notebook):
    wait_for_plot(notebook, f"node => ({LINES})(node)[0].x.at(-1) > {last_step(notebook)}")


def coloured_pixels(locator):
    """How much of what is on the screen has the first run's blue."""
    from matplotlib.image import imread

    pixels = imread(io.BytesIO(locator.screenshot()))[..., :3] * 255
    return int((abs(pixels - (0x2F, 0x7E, 0xD8)).max(axis=-1) < 40).sum())


def expect_one_picture(output):
    expect(output.locator("img")).to_be_visible()
    assert coloured_pixels(output.locator("img")) > 300
    assert "widget" not in output.inner_text().lower()


@pytest.fixture(scope="module")
def notebook(lab):  # noqa: F811
    opened = lab.open(CELLS)
    opened.run(0)
    opened.run(1, wait=False)
    return opened


@pytest.fixture(scope="module")
def saved(lab, notebook):  # noqa: F811
    (lab.root / "enough").touch()
    notebook.run(2)
    return notebook.save()


def test_the_curve_grows_while_the_cell_is_busy(notebook):
    wait_for_growth(notebook)
    wait_for_growth(notebook)
    assert notebook.is_busy(1)
    output = notebook.output(1)
    expect(output.locator(".ezpz-live-rank").nth(1)).to_contain_text("rank 1 · busy")
    expect(output.locator(".ezpz-live-runs")).to_contain_text("steps/s")
    expect(output.locator(".ezpz-live-key")).to_have_text(["loss", HOSTILE])
    expect(output.locator("img:visible")).to_have_count(0)
    wait_for_plot(notebook, "node => node.data.some(trace => trace.fill)")
    assert coloured_pixels(output) > 300


def test_log_scale_and_smoothing_work_during_the_cell(notebook):
    notebook.output(1).get_by_label("Log scale").check()
    notebook.output(1).get_by_label("Smoothing").fill("0.8")
    wait_for_growth(notebook)
    wait_for_plot(notebook, "node => node.layout.yaxis.type === 'log' && node.data.at(-1).meta === 'smooth'")
    assert notebook.is_busy(1)


def test_an_earlier_run_can_be_overlaid_and_a_nan_is_flagged(notebook, saved):
    output = notebook.output(2)
    output.scroll_into_view_if_needed()
    expect(output.locator(".ezpz-live-flag")).to_have_text("NaN first at step 7 on rank 1")
    expect(output.locator(".ezpz-live-runs b")).to_have_text("<b>second</b>")
    notebook.run(3)
    output.scroll_into_view_if_needed()
    output.get_by_role("button", name="first").click()
    wait_for_plot(notebook, f"node => ({LINES})(node).length === 2", cell=2)


def test_the_text_follows_the_theme(notebook, saved):
    def brightness():
        colours = [
            notebook.output(2).locator(part).first.evaluate(f"node => getComputedStyle(node).{style}")
            for part, style in ((".ezpz-live-key", "color"), (".ytick text", "fill"))
        ]
        return [int(colour.partition("(")[2].partition(",")[0]) for colour in colours]

    assert max(brightness()) < 128
    notebook.set_theme(dark=True)
    assert min(brightness()) > 128


def test_the_saved_notebook_is_small_and_needs_no_widget(saved):
    (output,) = saved.cells[1].outputs
    assert set(output.data) == {"text/html", "text/plain"} and "widgets" not in saved.metadata
    assert len(json.dumps(output)) < 100_000 and ">loss<" in picture_in(output.data["text/html"])


def test_the_chart_is_back_after_a_reload(lab, notebook, saved):  # noqa: F811
    notebook.output(1).scroll_into_view_if_needed()
    final = int(saved.cells[1].outputs[0].data["text/plain"].split("step ")[1].split()[0].replace(",", ""))
    notebook.reload()
    wait_for_plot(notebook, f"node => ({LINES})(node)[0].x.at(-1) === {final}")
    expect(notebook.output(1).locator("img:visible")).to_have_count(0)
    assert lab.errors == []


def test_the_chart_is_there_when_reopened_with_no_kernel_and_when_not_trusted(lab, notebook, saved):  # noqa: F811
    notebook.close()
    lab.stop_kernels()
    foreign = nbformat.from_dict({**saved, "metadata": {**saved.metadata, "from": "a colleague"}})
    nbformat.write(foreign, lab.root / "foreign.ipynb")
    for name in (notebook.path.name, "foreign.ipynb"):
        reopened = lab.open(name=name, kernel=False)
        expect_one_picture(reopened.output(1))
        assert reopened.output(1).locator("ezpz-dashboard").count() == (name != "foreign.ipynb")
        reopened.close()
    assert lab.api("kernels") == []


def test_the_chart_is_in_an_html_export_that_is_offline_and_runs_no_script(browser, saved):  # noqa: F811
    from nbconvert import HTMLExporter

    context = browser.new_context(offline=True, java_script_enabled=False)
    page = context.new_page()
    page.set_content(HTMLExporter().from_notebook_node(saved)[0])
    expect_one_picture(page.locator(".jp-Cell").nth(1).locator(".jp-Cell-outputArea"))
    context.close()
