"""The kernel's side, with a page that only records."""

import html
import json
import math
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import mistune
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ezpz_nb as ezpz
from benchmarks.metrics_replay import replay
from ezpz_nb.notebook.metrics_magic import serve
from ezpz_nb.protocol.status import ClusterStatus, RankStatus
from ezpz_nb.session.metrics.dashboard import CellDashboard, SeenRuns
from ezpz_nb.views import charts, terminal
from ezpz_nb.views.dashboard import Style, as_html, as_text, rank_strip
from ezpz_nb.views.text import escape_markdown
from tests.metrics.helpers import dashboard_data, picture_in

HOSTILE = "<img src=x onerror=alert(1)>'\"&]]>\x1b[2J\n\ud800"


class Metrics(SeenRuns):
    magic = serve


class Page:
    def __init__(self, rich=True):
        self.rich = rich
        self.now = 0.0
        self.text = ""
        self.pictures = []
        self.live = []
        self.state = "busy"
        self.dashboard = CellDashboard(Metrics(), self, self.status, lambda: self.now, self.sleep)
        self.dashboard.feed_page = self.receive_live if rich else None

    def receive_live(self, identity, state, write):
        self.live.append(json.loads(state))
        return True

    def status(self):
        return ClusterStatus("busy", (RankStatus(0, "a", "cpu", 1, self.state, 3 * 10**8),))

    def display(self, bundle, metadata=None, display_id=None):
        assert not self.pictures
        self.pictures.append(bundle)

    def update(self, bundle, display_id, metadata=None):
        self.pictures.append(bundle)

    def write(self, text, stream="stdout"):
        self.text += text

    def sleep(self, seconds):
        self.now += seconds

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.sleep(0.1)
            self.dashboard.tick()


def falling(steps):
    return dashboard_data(
        {rank: [(step, {"loss": (1 + rank) / (1 + step)}) for step in range(steps)] for rank in (0, 1)}
    )


def test_a_cell_that_logs_nothing_shows_nothing():
    page = Page()
    page.wait(3)
    page.dashboard.close()
    assert (page.pictures, page.live, page.text) == ([], [], "")


def test_the_page_follows_the_run_and_ends_on_its_last_state():
    page = Page()
    for steps in (10, 20, 30):
        page.dashboard.feed(falling(steps))
        page.wait(2)
    page.dashboard.feed(falling(40))
    page.dashboard.close()
    page.wait(10)
    assert [state["runs"][0]["curves"][0]["step"] for state in page.live] == [9, 19, 29, 39]
    text = page.pictures[-1]["text/plain"]
    for part in ("step 39 · 50 steps/s", "loss  0.025", "2 ranks: 0.0375 ± 0.013", "rank 0 busy 300 MB"):
        assert part in text


def test_a_picture_from_mid_run_gives_its_time_and_a_quiet_run_is_still_heard_from():
    page = Page()
    page.dashboard.feed(falling(10))
    page.wait(14)
    for form in page.pictures[-1].values():
        assert "This picture is from 20" in form and "steps/s" not in form and "busy" not in form
    assert len(page.live) == 3


def test_a_constant_has_an_axis_that_shows_it():
    runs = dashboard_data({0: [(step, {"lr": 0.01}) for step in range(5)]})["runs"]
    y_labels = ElementTree.fromstring(charts.draw(runs)).find(".//{*}g[@class='e']")
    assert "0.01" in y_labels.itertext()


def test_a_rank_that_gets_stuck_shows_although_no_metrics_come():
    page = Page()
    page.dashboard.feed(falling(10))
    page.wait(10)
    page.state = "stuck"
    page.wait(4)
    assert page.live[-1]["strip"] == [{"label": "rank 0", "state": "stuck", "memory": "300 MB"}]


def test_a_terminal_gets_a_line_now_and_then_and_a_summary():
    page = Page(rich=False)
    for steps in range(10, 130, 10):
        page.dashboard.feed(falling(steps))
        page.wait(1)
    page.dashboard.close()
    assert not page.pictures and page.text.count("loss=") == 3
    assert "loss  0.008333  █" in page.text


@pytest.mark.parametrize(
    "world",
    [
        {"ranks": 1024, "seconds": 2, "rate": 5, "metrics": 2},
        {"ranks": 2, "seconds": 12, "rate": 300, "metrics": 3},
        {"ranks": 2, "seconds": 12, "rate": 20, "metrics": 50},
    ],
)
def test_traffic_and_the_saved_output_stay_within_their_limits(world):
    figures = replay(**world)
    assert (
        figures["rows_written"] == figures["rows_logged"] == world["ranks"] * world["seconds"] * world["rate"]
    )
    assert figures["browser_peak_updates_per_second"] <= 4
    assert 0 < figures["saved_bytes"] < figures["browser_peak_bytes_per_second"] <= 100_000


def test_a_large_worlds_strip_is_short_and_names_the_rank_in_trouble():
    ranks = [RankStatus(r, "h", "cuda", r, "dead" if r == 700 else "busy", r, 2 * 10**9) for r in range(1024)]
    strip = rank_strip(ranks)
    assert len(strip) == 32
    assert strip[0] == {"label": "ranks 0-31", "state": "busy", "memory": "31 B + 2 GB on device"}
    assert [cell["label"] for cell in strip if cell["state"] == "dead"] == ["rank 700"]


def test_names_stay_text():
    runs = dashboard_data({0: [(0, {HOSTILE: 1.0}), (1, {HOSTILE: math.nan})]}, HOSTILE)["runs"] * 2
    markup, tags = as_html("id", runs, [], Style()), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, *dict(attributes)))
    parser.feed(markup.encode().decode())
    assert [tag for tag in tags if tag[0] == "img"] == [("img", "class", "alt", "src")]
    svg = ElementTree.fromstring(picture_in(markup))
    assert {node.tag.rpartition("}")[2] for node in svg.iter()} == {"svg", "style", "g", "text", "path"}
    assert any(text.startswith("<img src=x") for text in svg.itertext())
    assert "<b>&lt;img src=x onerror" in markup
    assert "\x1b" not in as_text(runs, []) + terminal.plot(runs[0]["curves"][0])


def test_long_labels_of_an_axis_are_inside_the_picture():
    runs = dashboard_data({0: [(0, {"x": 3.430905}), (1, {"x": 3.430893})]})["runs"]
    texts = [node for node in ElementTree.fromstring(charts.draw(runs)).iter() if node.text == "3.430895"]
    assert [float(node.get("x")) >= 7 * len(node.text) for node in texts] == [True]


@given(st.text(alphabet="ab_*`[]()<>!|&;#~\\:/$ ", min_size=1))
def test_markdown_shows_a_name_as_it_is(name):
    page = mistune.html(f"| head |\n|---|\n| x{escape_markdown(name)}x |\n")
    cell = page.partition("<td>")[2].partition("</td>")[0]
    assert "<" not in cell and html.unescape(cell) == f"x{name}x"


@settings(max_examples=150)
@given(
    st.lists(st.floats(), min_size=1, max_size=6), st.booleans(), st.sampled_from([0, 0.9]), st.integers(1, 2)
)
def test_any_values_give_a_valid_picture(values, log_scale, smoothing, ranks):
    rows = {rank: [(step, {"x": value}) for step, value in enumerate(values)] for rank in range(ranks)}
    runs = dashboard_data(rows)["runs"]
    svg = ElementTree.fromstring(charts.draw(runs, log_scale, smoothing))
    lines = [node.get("d") for node in svg.iter() if node.get("class") == "l"]
    assert bool(lines) == any(map(math.isfinite, values))
    assert not any("nan" in (node.get("d") or "") + (node.get("y") or "") for node in svg.iter())
    assert terminal.plot(runs[0]["curves"][0]).startswith("x = ") and as_text(runs, [])


@pytest.fixture
def metrics():
    for name, value in (("slow", 1.0), ("fast", 2.0)):
        history = ezpz.History(name=name)
        history.update({"loss": value, "accuracy": 0.5})
        assert history.path
    return Metrics()


def test_a_new_kernel_finds_earlier_runs_by_name_place_or_path(metrics):
    listed = metrics.magic("--list")
    assert listed["name"].tolist() == ["slow", "fast"]
    assert metrics.magic("  # the latest")["loss"].tolist() == [2]
    for run in ("slow", "-2", listed["path"][0], Path(listed["path"][0]).parent.name):
        assert metrics.magic(f"--run {run} --per-rank").values.tolist() == [[0, 0, 1, 0.5]]


def test_the_list_compares_configs_and_last_values(metrics, monkeypatch, tmp_path, capsys):
    (tmp_path / "outputs/jobs/a/state").mkdir(parents=True)
    job = {"folder": str(tmp_path / "outputs/jobs/a"), "id": "12", "parameters": {"lr": 1, "seed": 2**60 + 1}}
    monkeypatch.setenv("EZPZ_NB_SUBMISSION", json.dumps(job))
    history = ezpz.History(report_dir="elsewhere", config={"lr": 0.5, "name": "<b>", "loss": {"kind": "mse"}})
    history.update({"loss": 3.0, "val": 7.0}, step=4)
    history.update({"loss": float("inf")}, step=5)
    with open(history.path, "a") as file:
        file.write('{"step":6,"rank":1,"time":1,"metrics":{"loss":9}}\n{"step":6,"ra')
    listed = metrics.magic("--list")
    assert listed["loss"].tolist() == [1, 2, float("inf")] and listed["step"].tolist() == [0, 0, 5]
    row = listed.iloc[-1][["job", "val", "lr", "seed", "name_", "loss.kind", "path"]]
    assert row.tolist() == ["12", 7, 0.5, 2**60 + 1, "<b>", "mse", "elsewhere/metrics.jsonl"]
    with open(history.path, "a") as file:
        file.write("\n")
    assert metrics.magic("--list")["step"].isna().tolist() == [False, False, True]
    assert "elsewhere/metrics.jsonl is damaged" in capsys.readouterr().err


def test_naming_and_overlaying(metrics, capsys):
    metrics.magic("--run slow --name 'lr 0.01'")
    metrics.magic("--overlay 'lr 0.01' --keys loss --log-scale --smoothing 0.5")
    shown = capsys.readouterr().out
    assert "fast · step 0" in shown and "lr 0.01 · step 0" in shown and "accuracy" not in shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--run nope", "no run 'nope'. The latest are fast, slow"),
        ("--run -3", "no run '-3'"),
        ("--run ''", "no run ''"),
        ("--run", "expected one argument"),
        ("--perrank", "did you mean --per-rank"),
        ("--run 'open", "check its quotes"),
        ("--list --plot", "do not go together"),
        ("--smoothing 1", "below 1"),
        ("--smoothing nan", "below 1"),
        ("--keys los", "choose from loss, accuracy"),
        ("--name ' '", "cannot be empty"),
    ],
)
def test_mistakes(metrics, line, message):
    with pytest.raises(ezpz.UsageError, match=message):
        metrics.magic(line)


def test_before_anything_is_logged():
    with pytest.raises(ezpz.UsageError, match="Nothing has been logged"):
        Metrics().magic("")
    assert Metrics().magic("--list").empty


def test_list_says_that_it_ignores_run(metrics, capsys):
    assert list(metrics.magic("--list --run slow")["name"]) == ["slow", "fast"]
    assert "--run has no effect" in capsys.readouterr().err


def test_several_runs_as_one_table(metrics):
    frame = metrics.magic("--runs -2 -1")
    assert frame[["run", "step", "loss"]].values.tolist() == [["slow", 0, 1], ["fast", 0, 2]]
    again = ezpz.History(name="fast")
    again.update({"loss": math.nan, "run": 7})
    folder = again.path.parent.name
    frame = metrics.magic("--runs fast fast --per-rank")
    assert frame["run"][0] == folder and frame[["loss", "run_"]].fillna(0).values.tolist() == [[0, 7], [2, 0]]
    assert list(frame.attrs["not_finite"]) == [folder]
    assert metrics.magic(f"--run {frame['run'][1]}")["loss"].tolist() == [2]
    with pytest.raises(ezpz.UsageError, match="--runs and --plot do not go together"):
        metrics.magic("--runs slow --log-scale")
