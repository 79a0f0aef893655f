"""The dashboard in real JupyterLab. One notebook goes through its life, and the tests follow in order."""

import io
import json
import math
import os
import signal

import nbformat
import pytest

from tests.metrics.helpers import eventually, picture_in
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
EPOCHS = """%%distributed
history = ezpz.History(name="a name that is much too long for one line of a panel")
for epoch in range(3):
    for step in range(10):
        history.update({"cost": float("nan") if (epoch, step) == (1, 4) else 9 - epoch - step / 10}, step)
    history.update({"val_cost": 5 - epoch, "accuracy": epoch}, step)
_ = history.update({"seconds": 12}, step)"""
SPANS = """%%distributed
history = ezpz.History(name="spans")
for step in range(21):
    history.update({f"{n} decades": 110 * 10 ** (-n * step / 20) for n in (0.85, 0.95, 1.2, 1.6, 2.1, 5)})"""
START = "%load_ext ezpz_nb\n%ezpz_cluster start -n 2"
# Over the slow link, this much state misses the time for which a reloaded page waits for all widgets.
OWN_WIDGETS = (
    "import ipywidgets, os\nlarge = ipywidgets.Image(value=os.urandom(1_500_000))\nipywidgets.IntSlider(7)"
)
NO_CHART = """%%distributed
import os, time
print("waiting")
while not os.path.exists("fail"):
    time.sleep(0.02)
print("going on")
assert rank == 0, 'bad ' + 'batch'"""
RENAME = "%ezpz_metrics --run -2 --name first"
CELLS = [START, TRAIN, SECOND, RENAME, EPOCHS, SPANS, OWN_WIDGETS, NO_CHART]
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


def saved_html(notebook, cell):
    return "".join(output.data["text/html"] for output in notebook.save().cells[cell].outputs)


def expect_one_picture(output):
    expect(output.locator("img").first).to_be_visible()
    assert coloured_pixels(output.locator("img").first) > 300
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


def test_a_drag_of_the_smoothing_outlasts_a_new_picture(notebook):
    slider, mouse = notebook.output(1).get_by_label("Smoothing"), notebook.page.mouse
    box = slider.evaluate("node => node.getBoundingClientRect().toJSON()")
    mouse.move(box["left"] + 10, box["top"] + box["height"] / 2)
    mouse.down()
    host = notebook.output(1).locator("ezpz-dashboard").element_handle()
    notebook.page.wait_for_function("node => !node.isConnected", arg=host)
    mouse.move(box["right"], box["top"] + box["height"] / 2, steps=3)
    mouse.up()
    mouse.move(box["left"], box["top"] + box["height"] / 2)
    assert slider.input_value() == "0.98"


def test_the_chart_goes_on_after_a_reload_in_mid_run(notebook):
    notebook.reload()  # never saved, so the cell comes back with no output
    wait_for_growth(notebook)
    html = saved_html(notebook, 1)
    assert "This picture is from" in html and "steps/s" not in html and "busy" not in html
    with notebook.page.expect_response("**/ezpz_nb/plotly.js") as library:
        notebook.reload()
    wait_for_growth(notebook)
    assert library.value.ok and library.value.request.sizes()["responseBodySize"] < 1000  # from the cache
    expect(notebook.output(1).locator("ezpz-dashboard")).to_have_count(1)
    expect(notebook.cell(1).locator(".jp-InputPrompt")).to_contain_text("*")


def test_the_saved_picture_is_the_final_one(lab, saved):  # noqa: F811
    first = min(lab.root.glob("outputs/runs/*/metrics.jsonl"), key=lambda path: "second" in str(path))
    rows = [json.loads(line) for line in first.read_text().splitlines()[1:]]
    (output,) = saved.cells[1].outputs
    assert f"step {max(row['step'] for row in rows if row['rank'] == 0):,} " in output.data["text/html"]
    assert "anywidget" not in output.data["text/html"] and "This picture" not in output.data["text/html"]
    assert saved.cells[1].execution_count == 2


def test_an_earlier_run_can_be_overlaid_and_a_nan_is_flagged(notebook, saved):
    output = notebook.output(2)
    output.scroll_into_view_if_needed()
    expect(output.locator(".ezpz-live-flag")).to_have_text("NaN first at step 7, logged by rank 1")
    expect(output.locator(".ezpz-live-notes")).to_contain_text("%%distributed --find-nan")
    expect(output.locator(".ezpz-live-runs b")).to_have_text("<b>second</b>")
    notebook.run(3)
    output.scroll_into_view_if_needed()
    output.get_by_role("button", name="first").click()
    wait_for_plot(notebook, f"node => ({LINES})(node).length === 2", cell=2)


def test_a_new_name_is_saved(notebook, saved):
    assert "<b>first</b>" in saved_html(notebook, 1)


def test_a_zoom_holds_on_both_scales(notebook, saved):
    def ranges():
        return plot(notebook, 2).evaluate("node => [node.layout.xaxis.range, node.layout.yaxis.range]")

    notebook.output(2).scroll_into_view_if_needed()
    whole, box, mouse = ranges(), plot(notebook, 2).locator(".nsewdrag").bounding_box(), notebook.page.mouse
    mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 0.2 * box["height"])
    mouse.down()
    mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 0.7 * box["height"], steps=3)
    mouse.up()
    wait_for_plot(notebook, "node => !node.layout.yaxis.autorange", cell=2)
    x, y = ranges()
    assert x != whole[0] and y != whole[1]
    notebook.output(2).get_by_label("Log scale").check()
    wait_for_plot(notebook, "node => node.layout.yaxis.type === 'log'", cell=2)
    assert ranges() == [x, pytest.approx([math.log10(end) for end in y])]


def test_the_labels_of_a_log_scale_do_not_overlap(notebook, saved):
    notebook.run(5)
    wait_for_plot(notebook, "node => node.data", cell=5)
    notebook.output(5).get_by_label("Log scale").check()
    expect(panels := notebook.output(5).locator(".js-plotly-plot")).to_have_count(6)
    for panel in panels.all():
        notebook.page.wait_for_function(
            "node => node.layout?.yaxis.type === 'log'", arg=panel.element_handle()
        )
        tops = panel.locator(".ytick text").evaluate_all("all => all.map(n => n.getBoundingClientRect().top)")
        assert len(tops) >= 2 and min(low - high for low, high in zip(tops, tops[1:])) >= 10


def test_epochs_share_an_axis_and_the_hover_agrees_with_the_header(notebook, saved):
    notebook.run(4)
    output = notebook.output(4)
    wait_for_plot(notebook, "node => node.data", cell=4)
    expect(output.locator(".ezpz-live-figures")).to_have_text("seconds12")  # the last row has come
    validation = output.locator(".js-plotly-plot").nth(1)
    assert validation.evaluate(f"node => ({LINES})(node)[0].x") == [9, 19, 29]
    assert "step 9, drawn at 29" in output.locator(".ezpz-live-runs").inner_text()
    assert plot(notebook, 4).evaluate("node => node.layout.shapes.map(marker => marker.x0)") == [14]
    validation.locator(".point").last.hover(force=True)
    expect(validation.locator(".hovertext")).to_contain_text("3 at step 9, drawn at 29")


def test_a_cell_that_is_run_again_keeps_its_curve_and_each_nan_names_its_run(lab, notebook, saved):  # noqa: F811
    notebook.run(4)
    output, runs = notebook.output(4), [path.name for path in lab.root.glob("outputs/runs/*a_name*")]
    wait_for_plot(notebook, f"node => ({LINES})(node).length === 2", cell=4)
    notices = output.locator(".ezpz-live-flag")
    expect(notices).to_contain_text(["2 in all"] * 2)
    assert sorted(notices.all_inner_texts()) == sorted(
        f"{run}: NaN first at step 4, drawn at 14, logged by ranks 0-1 (2 in all)" for run in runs
    )
    assert notices.first.evaluate("node => node.scrollWidth <= node.clientWidth")
    html = saved_html(notebook, 4)
    assert picture_in(html).count("class='l'") == 2 and all(f"{run}, cost: NaN" in html for run in runs)


def test_the_text_follows_the_theme_and_the_panels_still_fit(notebook, saved):
    def brightness():
        colours = [
            notebook.output(2).locator(part).first.evaluate(f"node => getComputedStyle(node).{style}")
            for part, style in ((".ezpz-live-key", "color"), (".ytick text", "fill"))
        ]
        return [int(colour.partition("(")[2].partition(",")[0]) for colour in colours]

    assert max(brightness()) < 128
    notebook.set_theme(dark=True)
    assert min(brightness()) > 128
    notebook.output(2).scroll_into_view_if_needed()
    panels = notebook.output(2).locator(".ezpz-live-panels").element_handle()
    notebook.page.wait_for_function("node => node.scrollWidth <= node.clientWidth", arg=panels)


def test_the_saved_notebook_is_small_and_needs_no_widget(saved):
    (output,) = saved.cells[1].outputs
    assert set(output.data) == {"text/html", "text/plain"} and "widgets" not in saved.metadata
    assert len(json.dumps(output)) < 100_000 and ">loss<" in picture_in(output.data["text/html"])


def test_the_chart_is_in_an_export_with_jupyterlabs_defaults(browser, notebook, saved, tmp_path):  # noqa: F811
    notebook.save()
    with notebook.page.context.expect_event("download") as download:
        notebook.command("notebook:export-to-format", {"format": "html"}, wait=False)
        expect(notebook.page.get_by_label("Sanitize HTML output")).to_be_checked()
        notebook.page.locator(".jp-Dialog .jp-mod-accept").click()
    with browser.new_context(offline=True, java_script_enabled=False) as context:
        page = context.new_page()
        page.set_content(download.value.path().read_text())
        output = page.locator(".jp-Cell").nth(1).locator(".jp-Cell-outputArea")
        expect_one_picture(output)
        assert "base64" not in output.inner_text()
        page.screenshot(path=tmp_path / "export.png")


def test_charts_widgets_output_and_an_error_are_there_after_a_reload(lab, notebook, saved):  # noqa: F811
    final = int(saved.cells[1].outputs[0].data["text/plain"].split("step ")[1].split()[0].replace(",", ""))
    notebook.run(6)
    notebook.save()
    notebook.run(7, wait=False)
    try:
        expect(notebook.output(7)).to_contain_text("waiting")
        notebook.reload()
        expect(notebook.output(7)).to_contain_text("waiting")
        expect(notebook.output(6).locator(".widget-readout")).to_have_text("7")
        wait_for_plot(notebook, f"node => ({LINES})(node)[0].x.at(-1) === {final}")
        expect(notebook.output(1).locator("img:visible")).to_have_count(0)
    finally:
        (lab.root / "fail").touch()
    expect(notebook.output(7)).to_contain_text("AssertionError: bad batch")
    expect(notebook.cell(7).locator(".jp-InputPrompt")).not_to_contain_text("*")
    *printed, error = notebook.save().cells[7].outputs
    assert "".join(each.text for each in printed).count("waiting") == 1 and error.output_type == "error"
    assert "going on" in printed[-1].text
    assert lab.errors == []


@pytest.fixture(scope="module")
def plain(lab):  # noqa: F811
    """A loop that logs nothing, on a page whose server has no plotly.js, so that the kernel has to send it."""
    loop = """%%distributed
import os, time
torch.manual_seed(rank)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(net.parameters(), 0.01)
while not os.path.exists("seen"):
    opt.zero_grad(); net.module(torch.randn(16, 8)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0); opt.step(); time.sleep(0.02)"""
    plain = lab.open([f"{START}\nimport os\nos.getpid()", loop], "plain.ipynb")
    plain.page.route("**/ezpz_nb/plotly.js", lambda route: route.fulfill(status=404))
    plain.run(0)
    plain.run(1, wait=False)
    yield plain
    (lab.root / "seen").touch()
    plain.close()


def test_a_loop_that_logs_nothing_has_a_live_chart_and_a_warning_that_is_saved(plain, tmp_path):
    output = plain.output(1)
    wait_for_growth(plain)
    expect(output.locator(".ezpz-live-key")).to_have_text(["loss", "lr", "grad_norm", "step_seconds"])
    expect(output.locator(".ezpz-live-warnings")).to_contain_text("drifted apart", timeout=20_000)
    expect(
        output.locator(".js-plotly-plot").nth(1).locator(".ytick").get_by_text("0.01", exact=True)
    ).to_be_visible()
    output.locator(".ezpz-live-warnings").scroll_into_view_if_needed()
    plain.page.screenshot(path=tmp_path / "warning.png")
    eventually(lambda: saved_html(plain, 1).count("The replicas have drifted apart") == 1)


def test_a_chart_whose_kernel_has_died_says_how_old_it_is(plain, tmp_path):
    chart = plain.output(1).locator(".ezpz-live")
    expect(chart).to_contain_text("busy")
    os.kill(int(plain.output(0).inner_text().split()[-1]), signal.SIGKILL)
    expect(chart).to_contain_text("The kernel has sent nothing since")
    assert "busy" not in chart.inner_text() and "steps/s" not in chart.inner_text()
    plain.page.screenshot(path=tmp_path / "stale.png")


def test_the_picture_says_why_when_the_server_lacks_anywidget(lab):  # noqa: F811
    lab.context.route("**/lab/extensions/anywidget/**", lambda route: route.abort())
    try:
        bare = lab.open(["%load_ext ezpz_nb\n%ezpz_metrics --plot"])
        bare.run(0)
    finally:
        lab.context.unroute("**/lab/extensions/anywidget/**")
    assert "pip install anywidget" in bare.output(0).inner_text()
    bare.save()
    bare.reload()
    wait_for_plot(bare, "node => node.data", cell=0)
    eventually(lambda: "anywidget" not in saved_html(bare, 0))
    bare.close()


def test_the_chart_is_there_when_reopened_with_no_kernel_and_when_not_trusted(lab, notebook, saved):  # noqa: F811
    notebook.close()
    lab.stop_kernels()
    foreign = nbformat.from_dict({**saved, "metadata": {**saved.metadata, "from": "a colleague"}})
    nbformat.write(foreign, lab.root / "foreign.ipynb")
    for name in (notebook.path.name, "foreign.ipynb"):
        reopened = lab.open(name=name, kernel=False)
        expect_one_picture(reopened.output(1))
        is_trusted = name != "foreign.ipynb"  # JupyterLab strips the element from a notebook that is not
        assert reopened.output(1).locator("ezpz-dashboard").count() == (1 if is_trusted else 0)
        reopened.page.set_viewport_size({"width": 480, "height": 900})
        for cell in (1, 2):
            scales = (
                reopened.output(cell)
                .locator("img")
                .evaluate_all(
                    """async nodes => {
                    await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
                    return nodes.map(node => node.width / node.naturalWidth);
                }"""
                )
            )
            assert min(scales) > 0.8  # letters of 9 pixels or more
        reopened.close()
    assert lab.api("kernels") == []


def test_the_chart_is_in_an_html_export_that_is_offline_and_runs_no_script(browser, saved):  # noqa: F811
    from nbconvert import HTMLExporter

    context = browser.new_context(offline=True, java_script_enabled=False)
    page = context.new_page()
    page.set_content(HTMLExporter().from_notebook_node(saved)[0])
    expect_one_picture(page.locator(".jp-Cell").nth(1).locator(".jp-Cell-outputArea"))
    context.close()
