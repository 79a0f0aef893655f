"""The installed extension in real JupyterLab. The tests share one page, because loading it takes seconds."""

import json
import re
import sys

import nbformat
import psutil
import pytest

from tests.support.browser import Lab, browser  # noqa: F401

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright").expect
pytestmark = pytest.mark.browser

ENDLESS = "import time\nprint('training', flush=True)\nwhile True: time.sleep(0.05)"
MARKUP_HOST = "<img src=x onerror=alert(1)>&amp;"
# So many ranks cannot run here, so this replaces the status that the real panel reads.
LARGE_WORLD = f"""%load_ext ezpz_nb
from ezpz_nb.protocol.status import ClusterStatus, RankStatus
ranks = tuple(
    RankStatus(r, {MARKUP_HOST!r} if r == 700 else f"node{{r // 4:03}}", f"cuda:{{r % 4}}", 4190000 + r,
               "dead" if r == 700 else "waiting", 2 * 10**9, 30 * 10**9)
    for r in range(1024)
)
cluster = get_ipython().magics_manager.registry["EzpzMagics"].cluster
cluster.status = lambda: ClusterStatus("busy", ranks, 3725.5)"""
EARLIER_RELEASE = """from ezpz_nb.notebook.frontend.panel import _Panel
answer = _Panel.answer
_Panel.answer = lambda *asked: {key: value for key, value in answer(*asked).items() if key != "variables"}"""
VARIABLES = f"""%%distributed
globals().update({{f"many_{{index:03}}": index for index in range(150)}})
globals()["long_" * 20] = torch.ones(2, 3)
apart = {MARKUP_HOST!r} if rank else 7"""
RESUMABLE = """%%distributed
import os, time
for i in range(3):
    print("began", i, flush=True)
    while i == 1 and not os.path.exists("resumed"): time.sleep(0.05)
print("ended at", i)"""
# It prints each word that the test leaves in the file `say`, and fails at the word "fail".
KEPT_TRAINING = """%%distributed
import pathlib, time
began = globals().get("began", 0) + 1
print("training", began)
said = ""
while said != "end":
    ezpz.log(loss=1.0); time.sleep(0.1)
    if (word := pathlib.Path("say").read_text()) not in ("", said):
        print("heard", said := word, flush=True)
    assert said != "fail", 'told to fail'"""


class Workbench:
    """A page with the panel open."""

    def __init__(self, lab):
        self.lab = lab
        self.notebook = lab.open([""], "first.ipynb")
        self.page = self.notebook.page
        self.page.get_by_title("Ranks (ezpz_nb)").click()
        self.panel = self.page.locator(".ezpz-panel")
        self.headline = self.panel.get_by_role("status")
        self.rows = self.panel.locator("tr[data-rank]")
        self.states = self.rows.locator(".ezpz-state")

    def open(self, name, cells, kernel="python3"):
        content = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        metadata = {"kernelspec": {"name": kernel, "display_name": kernel}}
        nbformat.write(nbformat.v4.new_notebook(cells=content, metadata=metadata), self.lab.root / name)
        self.switch_to(name)

    def switch_to(self, name):
        self.notebook.command("docmanager:open", {"path": name, "factory": "Notebook"})
        expect(self.panel.locator("header")).to_contain_text(name)
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.ready")

    def run(self, source, wait=True):
        """Put code in the first cell, run it, and return its output area."""
        self.notebook.command("notebook:clear-all-cell-outputs")
        self.page.evaluate(
            "source => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(source)",
            source,
        )
        self.notebook.run(0, wait)
        return self.find(".jp-Cell-outputArea").first

    def find(self, selector):
        """Look in the active notebook only."""
        return self.page.locator(f"#{self.page.evaluate('jupyterapp.shell.currentWidget.id')} {selector}")

    def sources(self):
        return self.page.evaluate(
            "[...jupyterapp.shell.currentWidget.model.cells].map(cell => cell.sharedModel.getSource())"
        )

    def kernel(self, expression):
        return self.page.evaluate(
            f"jupyterapp.shell.currentWidget.sessionContext.session.kernel.{expression}"
        )

    def button(self, name):
        return self.panel.get_by_role("button", name=name, exact=True)

    def double_click(self, name, replaced_by=None):
        """The second click comes once the first has had its effect, as it does from a hand."""
        button = self.button(name)
        expect(button).to_be_enabled()
        button.hover()
        before = self.page.locator("body").inner_html()
        self.page.mouse.down()
        self.page.mouse.up()
        self.page.wait_for_function("before => document.body.innerHTML != before", arg=before)
        if replaced_by:
            expect(self.button(replaced_by)).to_be_enabled()
        self.page.mouse.down(click_count=2)
        self.page.mouse.up(click_count=2)

    def answer_dialog(self, name):
        dialog = self.page.locator(".jp-Dialog")
        fate = "will be lost" if name == "Shut Down" else "can be copied to the new ranks, or discarded"
        expect(dialog).to_contain_text(f"variables on 2 ranks {fate}")
        dialog.get_by_role("button", name=name).click()

    def pids(self):
        expect(self.rows).to_have_count(2)
        return [int(text.split()[1]) for text in self.rows.locator(".ezpz-pid").all_inner_texts()]


@pytest.fixture(scope="module")
def shared_page(browser, tmp_path_factory, private_state):  # noqa: F811
    folder = tmp_path_factory.mktemp("lab")
    other = folder / "data" / "kernels" / "other"
    other.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (other / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "other", "language": "R"}))
    lab = Lab(browser, folder)
    try:
        yield Workbench(lab)
    finally:
        lab.close()


@pytest.fixture
def bench(shared_page):
    shared_page.switch_to("first.ipynb")
    yield shared_page
    # JupyterLab itself leaves this one uncaught, when a restart overtakes its question over the slow link.
    errors = [
        text for text in shared_page.lab.errors if "Canceled future for kernel_info_request" not in text
    ]
    shared_page.lab.errors.clear()
    assert errors == []


@pytest.fixture
def ranks(bench):
    bench.run("%load_ext ezpz_nb\n%ezpz_cluster start -n 2")
    expect(bench.states).to_have_text(["idle", "idle"])
    return bench


def test_start_loads_the_magics_and_takes_the_notebooks_flags(bench):
    bench.open("fresh.ipynb", ["", "%ezpz_cluster start -n 9 --dry-run\n%ezpz_cluster start -n 1  # one"])
    expect(bench.panel).to_contain_text("Start also runs %load_ext ezpz_nb")
    flags = bench.panel.get_by_label("Flags for start")
    expect(flags).to_have_value("-n 1")
    flags.press("Home")
    flags.press_sequentially("--sede 1 ")
    expect(flags).to_have_value("--sede 1 -n 1")
    flags.press("Enter")
    expect(bench.panel.get_by_role("alert")).to_contain_text("did you mean --seed?")
    bench.button("Dismiss").click()
    expect(bench.panel.get_by_role("alert")).to_have_count(0)

    flags.fill("-n 1 --seed 7")
    bench.double_click("Start", replaced_by="Shut Down")
    expect(bench.states).to_have_text(["idle"])
    expect(bench.page.locator(".jp-Dialog")).to_have_count(0)
    expect(bench.panel.get_by_role("note")).to_contain_text("Cluster ready: 1 rank")
    expect(bench.panel.locator(".ezpz-host")).to_have_count(1)
    expect(bench.rows).to_contain_text([" MB"])
    expect(bench.find(".jp-OutputArea-child")).to_have_count(0)

    warning = bench.panel.get_by_role("region", name="Other flags")
    expect(warning.locator("code")).to_have_text("%ezpz_cluster start -n 1")
    bench.button("Change the Line to Match").click()
    assert (
        bench.sources()[1] == "%ezpz_cluster start -n 9 --dry-run\n%ezpz_cluster start -n 1 --seed 7  # one"
    )
    expect(warning).to_have_count(0)
    expect(bench.run(bench.sources()[1].splitlines()[1])).to_contain_text("reusing its 1 rank")

    bench.kernel("restart()")
    expect(bench.panel).to_contain_text("Start also runs %load_ext ezpz_nb")
    expect(bench.rows).to_have_count(0)
    bench.run("%load_ext ezpz_nb")
    expect(bench.panel).not_to_contain_text("Start also runs")
    expect(bench.button("Start")).to_be_enabled()

    bench.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(bench.panel).to_contain_text("This notebook has no kernel")


def test_a_busy_cell_is_shown_live_and_can_be_interrupted_after_a_reload(ranks):
    ranks.run("%%distributed\nkept = 41 + rank")
    ranks.run(f"%%distributed --ranks 1\n{ENDLESS}", wait=False)
    expect(ranks.states).to_have_text(["idle", "busy"])
    assert ranks.kernel("status") == "busy"  # the panel's questions must not make it look idle

    ranks.notebook.save()
    ranks.notebook.reload()
    ranks.notebook.command("ezpz-nb:show-panel")
    expect(ranks.states).to_have_text(["idle", "busy"])
    ranks.button("Interrupt").click()
    expect(ranks.headline).to_have_text("Idle")
    expect(ranks.button("Interrupt")).to_be_disabled()
    expect(ranks.run("%distributed --ranks 1 print('kept', kept)")).to_contain_text("kept 42")


def test_resume_goes_on_with_an_interrupted_cell_in_a_new_one(ranks):
    expect(ranks.run(RESUMABLE, wait=False)).to_contain_text("[0-1] began 1")
    ranks.button("Interrupt").click()
    ranks.double_click("Resume")
    expect(ranks.find(".cm-content").nth(2)).to_be_focused()
    ranks.page.keyboard.type("print('next')")
    ranks.page.keyboard.press("Shift+Enter")
    (ranks.lab.root / "resumed").touch()
    outputs = ranks.find(".jp-Cell-outputArea")
    expect(outputs.nth(2)).to_have_text("next")
    expect(outputs.nth(1)).to_contain_text("ended at 2")
    assert ranks.sources() == [RESUMABLE, "%ezpz_resume", "print('next')", ""]
    expect(ranks.button("Resume")).to_have_count(0)
    ranks.page.evaluate("jupyterapp.shell.currentWidget.model.sharedModel.deleteCellRange(1, 4)")


def test_shift_enter_after_the_cell_button_runs_the_cell_on_the_ranks(ranks):
    ranks.run("print('size', world_size)")
    cell = ranks.find(".jp-Cell").first
    cell.locator(".cm-content").click()
    cell.get_by_title("Add %%distributed").first.click()
    expect(cell.locator(".cm-content")).to_be_focused()
    ranks.page.keyboard.press("Shift+Enter")
    expect(cell).to_contain_text("[0-1] size 2")
    ranks.notebook.command("notebook:delete-cell")


def test_stop_at_a_debugger_prompt_leaves_no_input_box(ranks):
    box = ranks.find(".jp-Stdin-input")
    for stop in (
        lambda: ranks.notebook.command("notebook:interrupt-kernel"),
        ranks.button("Interrupt").click,
    ):
        output = ranks.run("%%distributed\nbreakpoint()\npass", wait=False)
        expect(box).to_have_count(1)
        stop()
        expect(output).to_contain_text("Stopped")
        expect(box).to_have_count(0)
    expect(ranks.run("%distributed print('next')")).to_contain_text("[0-1] next")


def test_widgets_are_live_both_ways_also_after_a_reload(ranks):
    output = ranks.run("""%%distributed
import ipywidgets as W
from tqdm.notebook import trange
slider, out = W.IntSlider(3), W.Output()
slider.observe(out.capture()(lambda change: print('<b>moved to', change.new)), 'value')
display(slider, out)
for _ in trange(3, ncols='100%'): pass""")
    expect(output.locator(".progress-bar-success")).to_have_count(1)
    output.get_by_role("slider").press("ArrowRight")
    expect(output).to_contain_text("<b>moved to 4")
    assert "3/3" in ranks.notebook.save().cells[0].outputs[-1].data["text/plain"]
    ranks.notebook.reload()
    ranks.notebook.command("ezpz-nb:show-panel")
    output = ranks.find(".jp-Cell-outputArea").first
    expect(output).to_contain_text("<b>moved to 4")
    output.get_by_role("slider").press("ArrowRight")
    expect(output).to_contain_text("<b>moved to 5")


def test_a_foreground_loop_sees_each_move_of_a_slider_and_each_click(ranks):
    code = """%%distributed
import time, ipywidgets as W
slider, button, clicks = W.IntSlider(3), W.Button(description='Finish'), []
button.on_click(clicks.append)
display(slider, button)
for value in (4, 5):
    while rank == 0 and slider.value != value: time.sleep(0.01)
    if rank == 0: print('saw', value)
while rank == 0 and not clicks: time.sleep(0.01)
slider.value = 9"""
    output = ranks.run(code, wait=False)
    expect(output.get_by_role("slider")).to_have_count(1)
    ranks.kernel("statusChanged.connect((_, status) => (window.statuses ??= []).push(status))")
    for value in (4, 5):
        output.get_by_role("slider").press("ArrowRight")
        expect(output).to_contain_text(f"saw {value}")
    assert ranks.kernel("status") == "busy" and ranks.page.evaluate("window.statuses") is None
    output.get_by_role("button", name="Finish").click()
    expect(output.locator(".widget-readout")).to_have_text("9")
    expect(ranks.run("%%distributed --ranks 0\nslider.value, len(clicks)")).to_contain_text("(9, 1)")
    assert ranks.kernel("status") == "idle"


def test_the_variables_and_the_models_tree_keep_their_columns_when_untrusted(ranks):
    ranks.run("%%distributed\nnet = torch.nn.Sequential(torch.nn.Linear(3, 700), torch.nn.Linear(700, 1))")
    output = ranks.run("listed = %ezpz_whos net\ntree = %ezpz_inspect net\ndisplay(listed, tree)")
    expect(output.locator("style")).to_have_count(1)
    ranks.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(0).trusted = false")
    expect(output.locator("style")).to_have_count(0)

    def left_edges(selector, *texts):
        return {output.locator(selector, has_text=text).first.bounding_box()["x"] for text in texts}

    assert len(left_edges(".ezpz-whos td", "type", "Sequential")) == 1
    assert len(left_edges(".ezpz-tree span", "shape", "700×3", "1×700")) == 1


def test_the_panel_follows_the_active_notebook(ranks):
    ranks.open("other.ipynb", ["1"], kernel="other")
    expect(ranks.panel).to_contain_text("Ranks need a Python kernel")
    expect(ranks.panel.get_by_role("button")).to_have_count(0)
    assert not ranks.page.evaluate("jupyterapp.commands.isVisible('ezpz-nb:toggle-distributed')")
    ranks.switch_to("first.ipynb")
    expect(ranks.panel).to_contain_text("2 ranks on 1 host")


def test_variables_are_listed_when_asked_and_go_out_of_date(ranks):
    section = ranks.panel.get_by_role("region", name="Variables")
    rows, finder = section.get_by_role("listitem"), section.get_by_label("Filter variables")
    ranks.run(VARIABLES)
    expect(rows).to_have_count(0)
    ranks.button("Show").click()
    expect(rows).to_have_count(100)
    expect(section).to_contain_text(re.compile(r"Taken at \d+:\d\d:\d\d.*The first 100 of 1\d\d"))
    expect(section).not_to_contain_text("Out of date")

    finder.fill("apart differs")
    expect(rows.locator(".ezpz-value")).to_have_text(["[0] 7", f"[1] {MARKUP_HOST!r}"])
    expect(section.locator("img")).to_have_count(0)
    finder.fill("long_")
    expect(rows).to_contain_text(["2×3 · cpu · 24 B"])
    assert ranks.panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")

    ranks.run("%%distributed\n%reset_selective -f many_|long_")
    expect(section).to_contain_text("Out of date")
    expect(rows).to_have_count(1)
    ranks.button("Refresh").click()
    expect(section).to_contain_text("No variable matches")
    expect(section).not_to_contain_text("Out of date")
    finder.fill("")


def test_a_kernel_that_cannot_list_variables_gets_the_rest_of_the_panel(ranks):
    section = ranks.panel.get_by_role("region", name="Variables")
    expect(section).to_have_count(1)
    ranks.run(EARLIER_RELEASE)
    try:
        expect(section).to_have_count(0)
        expect(ranks.states).to_have_text(["idle", "idle"])
        expect(ranks.button("Restart")).to_be_enabled()
    finally:
        ranks.run("_Panel.answer = answer")


def test_restart_asks_first_and_works_during_a_busy_cell(ranks):
    before = ranks.pids()
    slider = "display(__import__('ipywidgets').IntSlider(3))"
    output = ranks.run(f"%%distributed\n{slider}\n{ENDLESS}", wait=False)
    expect(ranks.states).to_have_text(["busy", "busy"])
    expect(output.get_by_role("slider")).to_have_count(1)
    ranks.panel.get_by_role("button", name=re.compile("^(Show|Refresh)$")).click()
    ranks.double_click("Restart")
    ranks.answer_dialog("Cancel")
    assert ranks.pids() == before
    expect(ranks.headline).to_have_text("Busy")

    ranks.button("Restart").click()
    ranks.answer_dialog("Discard Variables")
    expect(output).to_contain_text("their variables go with them")
    expect(output).not_to_contain_text("Variables are intact")
    expect(output).to_contain_text("IntSlider(value=3)")  # no control is left that would do nothing
    expect(ranks.headline).to_have_text("Idle")
    assert not set(ranks.pids()) & set(before)
    expect(ranks.panel.get_by_role("region", name="Variables")).to_have_text("VariablesShow")
    expect(ranks.run("%distributed print('time' in dir(), world_size)")).to_contain_text("False 2")


def test_a_variable_survives_restart_with_keeping(ranks):
    before = ranks.pids()
    ranks.run("%%distributed\nsurvivor = 41 + rank")
    ranks.button("Restart").click()
    expect(ranks.page.get_by_role("button", name="Keep Variables")).to_be_focused()
    ranks.page.keyboard.press("Enter")
    expect(ranks.panel.get_by_text(f"pid {before[0]}", exact=True)).to_have_count(0)
    expect(ranks.headline).to_have_text("Idle")
    assert not set(ranks.pids()) & set(before)
    expect(ranks.run("%distributed --ranks 1 print('kept', survivor)")).to_contain_text("kept 42")


def test_a_dead_rank_is_shown_and_stop_ends_a_background_cell(ranks):
    ranks.button("Restart").click()
    ranks.answer_dialog("Discard Variables")
    expect(ranks.panel.get_by_role("note")).to_contain_text("Cluster ready")
    expect(ranks.run("%ezpz_cluster save kept")).to_contain_text("Saved kept")
    survivor, victim = (psutil.Process(pid) for pid in ranks.pids())
    output = ranks.run(f"%%distributed --background --ranks 0\n{ENDLESS}")
    expect(output).to_contain_text("training")
    expect(ranks.headline).to_have_text("Busy in background")
    victim.kill()
    expect(ranks.states).to_have_text(["busy", "dead"])
    expect(ranks.panel).not_to_contain_text("Cluster ready")
    ranks.button("Restart").click()
    expect(ranks.page.get_by_role("dialog")).to_contain_text(
        re.compile("If rank 1 held shards.* back to the snapshot kept .* ago")
    )
    ranks.answer_dialog("Cancel")

    ranks.page.evaluate("jupyterapp.shell.collapseLeft()")
    ranks.notebook.command("ezpz-nb:stop", wait=False)
    ranks.answer_dialog("Shut Down")
    expect(ranks.headline).to_have_text("No ranks")
    assert not survivor.is_running()


def test_a_failed_start_is_short_and_ranks_from_the_panel_get_a_cell_and_can_be_kept(bench, tmp_path):
    bench.open("kept.ipynb", [""])
    flags, alert = bench.panel.get_by_label("Flags for start"), bench.panel.get_by_role("alert")
    (wrapper := tmp_path / "fails").write_text("#!/bin/sh\nseq 30; echo '<b>no licence' ; exit 3")
    wrapper.chmod(0o700)
    flags.fill(f"-n 1 --wrapper {wrapper}")
    flags.press("Enter")
    expect(alert).to_contain_text("The ranks did not start")
    expect(alert).to_contain_text("<b>no licence")
    assert "Command:" not in alert.inner_text() and len(alert.inner_text()) < 500
    bench.button("Show Details").click()
    expect(bench.page.locator(".jp-Dialog pre")).to_contain_text("<b>no licence")
    bench.page.locator(".jp-Dialog").get_by_role("button", name="Close", exact=True).click()

    flags.fill("-n 1 --keep 1")
    flags.press("Enter")
    expect(bench.headline).to_have_text("Idle")
    bench.double_click("Insert Set-up Cell")
    assert bench.sources() == ["%load_ext ezpz_nb\n%ezpz_cluster start -n 1 --keep 1", ""]
    bench.page.keyboard.press("Shift+Enter")
    expect(bench.find(".jp-Cell-outputArea").first).to_contain_text("reusing its 1 rank")
    expect(bench.button("Insert Set-up Cell")).to_have_count(0)
    pid = bench.rows.locator(".ezpz-pid").inner_text()

    kept = bench.panel.get_by_role("region", name="Kept ranks")
    bench.kernel("restart()")
    expect(kept.locator("dd")).to_have_text(["idle", re.compile(r"0:0[01]:\d\d")])
    expect(bench.headline).to_have_text("Kept, not attached")
    bench.button("Start").click()
    expect(bench.find(".jp-Notebook")).to_contain_text("Attached to")
    expect(bench.rows.locator(".ezpz-pid")).to_have_text(pid)
    expect(kept).to_have_count(0)

    bench.kernel("restart()")
    bench.run("%load_ext ezpz_nb")
    kept.get_by_role("button", name="Shut Down").click()
    bench.page.locator(".jp-Dialog").get_by_role("button", name="Shut Down").click()
    expect(bench.headline).to_have_text("No ranks")
    assert not psutil.pid_exists(int(pid.split()[1]))


def test_a_running_cell_goes_on_after_restart_and_run_all_and_after_attach(bench):
    def restart_and_run_all():
        bench.notebook.command("notebook:restart-run-all", wait=False)
        bench.page.get_by_role("button", name="Confirm Kernel Restart").click()

    say = (bench.lab.root / "say").write_text
    say("")
    cells = ["%load_ext ezpz_nb\n%ezpz_cluster start -n 2 --keep 1", KEPT_TRAINING, "%ezpz_cluster stop"]
    bench.open("training.ipynb", cells)
    output = bench.find(".jp-Cell-outputArea").nth
    bench.notebook.command("notebook:run-all-cells", wait=False)
    expect(output(1)).to_contain_text("[0-1] training 1")
    restart_and_run_all()
    expect(output(0)).to_contain_text("goes on in the background")
    expect(output(1)).to_contain_text("A background cell is running")
    say("one")
    expect(output(0)).to_contain_text("heard one")

    bench.find(".jp-InputPrompt").nth(2).click()
    bench.kernel("restart()")
    bench.double_click("Attach")
    expect(bench.headline).to_have_text("Busy in background")
    expect(output(2).locator(".ezpz-live-rank").first).to_contain_text("busy")
    say("fail")
    expect(output(2)).to_contain_text(re.compile("heard fail.*AssertionError.*told to fail", re.DOTALL))
    expect(output(2).locator(".ezpz-live-rank").first).not_to_contain_text("busy")
    expect(bench.panel.locator(".ezpz-notice, .ezpz-warning")).to_have_count(0)

    say("end")
    bench.notebook.run_all()
    expect(output(1)).to_contain_text("[0-1] training 2")
    expect(output(2)).to_have_text("")
    expect(output(3)).to_contain_text("Cluster stopped")


def test_automatic_mode_is_shown_on_the_cells_and_in_the_panel(bench):
    cells = ["", "x = 1", "%%local\nx", "%pip list", "x = 1\n%ezpz_pull x", "%%distributed\nx"]
    bench.open("automatic.ipynb", cells)

    def expect_labels(*places):
        script = """() => [...jupyterapp.shell.currentWidget.node.querySelectorAll('.jp-InputArea-editor')]
            .map(editor => getComputedStyle(editor, '::after').content).join()"""
        labels = ",".join(f'"automatic: {place}"' if place else "none" for place in places)
        bench.page.wait_for_function(f"labels => ({script})() == labels", arg=labels)

    bench.page.evaluate("jupyterapp.shell.collapseLeft()")
    bench.run("%load_ext ezpz_nb\n%ezpz_auto on")
    expect_labels("notebook", "ranks", None, "notebook", "notebook and ranks", None)
    bench.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(3).sharedModel.setSource('y = 2')")
    expect_labels("notebook", "ranks", None, "ranks", "notebook and ranks", None)
    slow = bench.run("%%local\nimport time; time.sleep(2); print('done')")
    expect(slow).to_have_text("done")  # a hidden panel is not taken for a missing one
    bench.notebook.command("ezpz-nb:show-panel")
    expect(bench.panel).to_contain_text("Automatic mode")
    bench.run("%ezpz_auto off")
    expect_labels(*[None] * 6)
    expect(bench.panel).not_to_contain_text("Automatic mode")


def test_a_page_whose_extension_is_silent_is_told_why_it_has_no_panel(bench):
    bench.open("silent.ipynb", [""])
    bench.kernel("sendControlMessage = () => ({done: new Promise(() => {}), dispose() {}})")
    expect(bench.run("%load_ext ezpz_nb\nimport time; time.sleep(2)")).to_contain_text("no Ranks panel")


def test_a_large_world_is_paged_with_trouble_first_and_hosts_as_text(bench):
    bench.open("large.ipynb", [""])
    bench.run(LARGE_WORLD)
    expect(bench.panel).to_contain_text("1,024 ranks on 257 hosts")
    expect(bench.panel.locator("dd")).to_have_text(["1 dead, 1,023 waiting", "2.0 TB", "30.7 TB", "1:02:05"])
    expect(bench.rows).to_have_count(16)
    expect(bench.rows.first).to_have_attribute("data-rank", "700")
    expect(bench.panel.locator(".ezpz-host").first).to_have_text(MARKUP_HOST)
    expect(bench.panel.locator("img")).to_have_count(0)
    assert bench.panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")

    bench.button("Next ranks").click()
    expect(bench.panel).to_contain_text("17–32 of 1,024")
    bench.panel.get_by_label("Filter ranks").press_sequentially("node255")
    expect(bench.rows.locator("td:first-child")).to_have_text(["1020", "1021", "1022", "1023"])


def test_a_hidden_panel_asks_nothing(bench):
    bench.run("%load_ext ezpz_nb")
    bench.page.evaluate("jupyterapp.shell.collapseLeft()")
    bench.kernel(
        "anyMessage.connect((_, {msg}) => { window.asked ||= msg.content.target_name == 'ezpz_nb' })"
    )
    bench.page.wait_for_timeout(1500)
    assert not bench.page.evaluate("window.asked")
    bench.notebook.command("ezpz-nb:show-panel")
    bench.page.wait_for_function("window.asked")


def test_the_cell_button_adds_and_removes_the_line(bench):
    code = "def double(x):\n    return 2 * x  # twice"
    flagged = f"\n%%distributed --ranks 0,2-3 --timeout 5\n{code}"
    prose = nbformat.v4.new_markdown_cell("%%distributed")
    locked = nbformat.v4.new_code_cell("pass", metadata={"editable": False})
    bench.open("cells.ipynb", [code, flagged, "%%local\npass", "%%distributed_other\npass", locked, prose])
    cell = bench.find(".jp-Cell").nth
    marked = bench.find(".ezpz-distributed")
    expect(marked).to_have_count(1)

    def toggle(index, caption):
        cell(index).locator(".jp-InputPrompt").click()
        cell(index).get_by_title(caption).first.click()
        return bench.sources()[index]

    def colours(index):
        tokens = cell(index).locator(".cm-line:not(.ezpz-magic) span")
        expect(tokens.first).to_have_text("def")
        return tokens.evaluate_all("spans => spans.map(s => [s.textContent, getComputedStyle(s).color])")

    as_python = colours(0)
    assert colours(1) == as_python and len({colour for _, colour in as_python}) > 3
    assert toggle(0, "Add %%distributed") == f"%%distributed\n{code}"
    expect(marked).to_have_count(2)
    assert colours(0) == as_python
    assert toggle(0, "Remove %%distributed") == code
    expect(marked).to_have_count(1)
    assert toggle(1, "Remove %%distributed") == code
    assert toggle(1, "Add %%distributed") == flagged.lstrip()

    cell(2).locator(".jp-InputPrompt").click()
    bench.notebook.command("notebook:select-all")
    bench.notebook.command("ezpz-nb:toggle-distributed")
    assert bench.sources() == [
        f"%%distributed\n{code}",
        flagged.lstrip(),
        "%%distributed\npass",
        "%%distributed\n%%distributed_other\npass",
        "pass",
        "%%distributed",
    ]
    expect(marked).to_have_count(4)


def test_the_magic_is_found_below_a_comment(bench):
    cells = ["# why\n\n%%distributed --ranks 0\npass", "# why\n%%local\npass", "pass\n%%distributed"]
    bench.open("headings.ipynb", cells)
    expect(bench.find(".ezpz-magic")).to_have_text(["%%distributed --ranks 0"])
    for index, toggled in enumerate(["# why\n\npass", "# why\n%%distributed\npass"]):
        bench.find(".jp-InputPrompt").nth(index).click()
        bench.notebook.command("ezpz-nb:toggle-distributed")
        assert bench.sources()[index] == toggled
    expect(bench.find(".ezpz-magic")).to_have_text(["%%distributed"])


def test_a_job_in_the_queue_shows_in_the_panel_which_can_cancel_it(bench, tmp_path):
    # Real Slurm is in tests/hosts, where no browser can reach the kernel.
    scheduler = {
        "sbatch": "echo 4711",
        "squeue": f"[ -e {tmp_path}/cancelled ] || echo '4711|PENDING|1:00:00|2030-01-02T03:04:05|{MARKUP_HOST}'",
        "scancel": f"echo $1 > {tmp_path}/cancelled",
    }
    for name, script in scheduler.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    bench.open("queued.ipynb", [""])
    bench.run(f"%load_ext ezpz_nb\nimport os; os.environ['PATH'] = '{tmp_path}:' + os.environ['PATH']")
    output = bench.run("%ezpz_cluster start --nodes 2 --time 1h", wait=False)
    for place in (output, bench.panel):
        expect(place).to_contain_text(f"Slurm job 4711 is pending ({MARKUP_HOST}).")
        expect(place).to_contain_text("Estimated start: 2030-01-02 03:04:05")
    bench.button("Interrupt").click()
    expect(output).to_contain_text("Slurm job 4711 was cancelled")
    expect(bench.headline).to_have_text("No ranks")
    assert (tmp_path / "cancelled").read_text() == "4711\n"
