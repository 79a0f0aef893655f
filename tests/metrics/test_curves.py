"""Downsampling."""

import json
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ezpz_nb.history.storage.curve import Curve
from ezpz_nb.history.storage.run_curves import make_dashboard_data
from ezpz_nb.protocol.metrics import MAX_PANELS
from ezpz_nb.views.series import read_series
from tests.metrics.helpers import dashboard_data, gathered


def add(curve, rank, steps, values):
    curve.add(rank, np.array([steps, steps, values, steps], dtype=float), (steps[0], steps[-1]))


def test_the_spread_compares_the_ranks_at_one_step():
    curve, spreads = Curve("loss"), []
    for rank, first, end in [(0, 0, 10), (1, 0, 4), (0, 10, 25), (1, 4, 12), (1, 12, 30), (0, 25, 30)]:
        add(curve, rank, range(first, end), [100 - step + rank for step in range(first, end)])
        spreads.append(curve.view(10)["spread"])
    assert spreads == ["", "", "", "90.5 ± 0.5 at step 10", "90.5 ± 0.5 at step 10", "71.5 ± 0.5"]


def test_single_spikes_survive_a_million_steps():
    curve, steps = Curve("loss"), np.arange(1_000_000)
    own, other = np.ones(len(steps)), np.ones(len(steps))
    own[123_457], own[700_001], other[555_555] = 50, -7, 90
    for start in range(0, len(steps), 10_000):
        for rank, values in ((1, other), (0, own)):
            add(curve, rank, steps[start : start + 10_000], values[start : start + 10_000])
    series = read_series(curve.view(100))
    points = set(map(tuple, series.line.T.tolist()))
    assert {(123_457, 50), (700_001, -7)} <= points and len(points) <= 200
    assert series.line[1].max() == 50 and series.band[2].max() == 90
    assert abs(series.band[0, series.band[2].argmax()] - 555_555) < 20_000


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.lists(st.floats(-1e6, 1e6, width=32), min_size=1)), min_size=1),
    st.sampled_from([1, 7, 5000]),
    st.sampled_from([-50, 0, 10**12]),
    st.integers(3, 40),
)
def test_whatever_the_order_the_line_is_real_points_and_the_band_holds_every_value(
    batches, stride, first, limit
):
    curve, logged = Curve("x"), {}
    for rank, values in batches:
        own = logged.setdefault(rank, {})
        steps = [first + stride * (len(own) + index) for index in range(len(values))]
        own.update(zip(steps, values))
        add(curve, rank, steps, values)
        view = curve.view(limit)
    series, line = read_series(view), logged[min(logged)]
    assert view["rank"] == min(logged) and series.line.shape[1] <= 2 * limit
    assert all(line[x] == y for x, y in series.line.T.tolist())
    assert (np.diff(series.line[0]) > 0).all()
    assert (series.line[1].min(), series.line[1].max()) == (min(line.values()), max(line.values()))
    if len(logged) > 1:
        everything = [value for own in logged.values() for value in own.values()]
        assert (series.band[1].min(), series.band[2].max()) == (min(everything), max(everything))


def test_the_flag_is_the_earliest_step_whichever_rank_reports_first():
    run = gathered(
        {0: [(9, {"x": math.inf})], 2: [(4, {"x": math.nan})], 1: [(3, {"x": 1}), (4, {"x": math.nan})]}
    )
    first = {"value": "NaN", "step": 4, "x": 4, "rank": 1, "count": 3}
    assert run.curves["x"].flag == {**first, "values": "NaN", "logged_by": "ranks 1-2"}


def test_epochs_that_count_from_zero_are_drawn_end_to_end():
    (run,) = dashboard_data({0: [(step % 3, {"x": step}) for step in range(9)]})["runs"]
    assert read_series(run["curves"][0]).line.tolist() == [list(range(9))] * 2
    assert "starts again" in run["notes"][0]


def test_the_latest_values_and_the_rate():
    (run,) = dashboard_data(
        {rank: [(step, {"iter": step, "x": rank + 1.0}) for step in range(101)] for rank in range(2)}
    )["runs"]
    (curve,) = run["curves"]
    assert (run["step"], run["rate"], curve["latest"], curve["spread"]) == (100, 50, "1", "1.5 ± 0.5")


def test_the_dashboards_data_is_bounded_whatever_is_logged():
    rows = [(step, {f"{key}{'x' * 500}": step * key for key in range(60)}) for step in range(300)]
    payload = make_dashboard_data([gathered({0: rows}, str(name)) for name in range(12)])
    assert sum(len(run["curves"]) for run in payload["runs"]) == MAX_PANELS
    assert payload["runs"][-1]["hidden"] == 57
    assert len(json.dumps(payload)) < 45_000
