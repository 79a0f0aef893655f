"""The notice of a NaN names all the ranks that logged it, wherever it appears."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ezpz_nb as ezpz
from ezpz_nb.history.pipeline import gatherer
from ezpz_nb.history.pipeline.batch import Axes, make_batch
from ezpz_nb.history.storage.run_curves import make_dashboard_data
from ezpz_nb.history.storage.table import Table
from ezpz_nb.views import charts, terminal
from ezpz_nb.views.dashboard import Style, as_html, as_text, notes
from ezpz_nb.views.text import describe_flag
from tests.metrics.helpers import dashboard_data, gathered


def not_finite_from(first_step, value=math.nan):
    return [(step, {"loss": value if step >= first_step else 1.0, "lr": 0.1}) for step in range(5)]


def table_of(logged):
    return Table.from_rows((step, rank, 0.0, row) for rank, rows in logged.items() for step, row in rows)


def test_every_form_names_the_ranks_of_the_first_step():
    logged = {
        1: not_finite_from(4),
        3: not_finite_from(2),
        0: not_finite_from(2),
        2: not_finite_from(2, math.inf),
    }
    notice = "NaN or inf first at step 2, logged by ranks 0,2-3 (10 in all)"
    runs = dashboard_data(logged)["runs"]
    picture = ElementTree.fromstring(charts.draw(runs))
    assert " ".join(node.text for node in picture.iter() if node.get("class") == "f") == notice
    assert notice in terminal.plot(runs[0]["curves"][0])
    for form in (as_html("id", runs * 2, [], Style()), as_text(runs * 2, [])):
        assert notice in form and form.count("%%distributed --find-nan") == 1

    gathered(logged).write()
    (path,) = Path().glob("outputs/runs/*")
    frame = ezpz.History.load(path).finalize("report", plot=False)
    assert notice in Path("report/report.md").read_text()
    flag = {"value": "NaN", "step": 2, "rank": 0, "count": 10, "ranks": [0, 2, 3]}
    assert frame.attrs["not_finite"] == {"loss": flag}


def test_the_same_step_of_a_later_pass_does_not_count():
    logged = {0: not_finite_from(9) + not_finite_from(2), 1: not_finite_from(2) + not_finite_from(2)}
    for flag in (gathered(logged).curves["loss"].flag, table_of(logged).flags()["loss"]):
        assert describe_flag(flag) == "NaN first at step 2, logged by rank 1 (9 in all)"


@pytest.mark.parametrize(
    ("stride", "named"), [(1, "ranks 0-1023"), (2, "512 ranks: 0,2,4,6,8,10,12,14,16,18,20,22,24,26,28,…")]
)
def test_the_notice_is_short_in_a_large_world(stride, named):
    logged = {rank: [(0, {"loss": 1.0 if rank % stride else math.nan})] for rank in range(1024)}
    live, saved = gathered(logged).curves["loss"].flag, table_of(logged).flags()["loss"]
    notice = f"NaN first at step 0, logged by {named} ({1024 // stride} in all)"
    assert describe_flag(live) == describe_flag(saved) == notice and len(json.dumps(live)) < 200
    assert saved["ranks"] == list(range(0, 1024, stride))


def test_the_note_is_for_this_run_whether_or_not_the_metric_has_a_panel():
    without_panel = make_dashboard_data([gathered({0: not_finite_from(2)})], ["lr"])["runs"]
    assert "--find-nan" in notes(without_panel)[-1]
    assert not any(
        "--find-nan" in note for note in notes(dashboard_data({0: not_finite_from(9)})["runs"], without_panel)
    )


def test_a_script_is_warned_once_and_told_of_ranks_that_are_behind(monkeypatch):
    warnings, runs = [], gatherer.Gatherer()
    monkeypatch.setattr(gatherer, "warn", warnings.append)
    for rank, rows in enumerate([not_finite_from(2), not_finite_from(2), not_finite_from(2)[:2]]):
        runs.take([make_batch("key", "run", rank, [(step, 0.0, row) for step, row in rows], Axes())], 3)
    runs.warn_of_flags(wait=False)
    runs.warn_of_flags(wait=False)
    assert warnings == [
        "loss: NaN first at step 2, logged by ranks 0-1 (6 in all). That step has not come from rank 2."
    ]
