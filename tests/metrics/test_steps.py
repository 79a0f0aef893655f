"""Steps that start again, go back or count something else: the table and the chart agree."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ezpz_nb as ezpz
from ezpz_nb.history.pipeline.batch import Axes, make_batch
from ezpz_nb.history.pipeline.live_run import LiveRun, RunOptions
from ezpz_nb.history.steps import Steps
from ezpz_nb.history.storage.run_curves import make_dashboard_data
from ezpz_nb.history.storage.table import Table
from ezpz_nb.views.series import read_series
from tests.metrics.helpers import dashboard_data


def table(rows_by_rank):
    return Table.from_rows(
        (step, rank, 0.0, dict(metrics)) for rank, rows in rows_by_rank.items() for step, metrics in rows
    )


def curves(payload):
    return {curve["key"]: curve for curve in payload["runs"][0]["curves"]}


def epochs(validation_step, rank=0):
    rows = []
    for epoch in range(3):
        rows += [(step, {"loss": 10 * epoch + step + rank}) for step in range(4)]
        rows.append((validation_step(epoch), {"val": epoch + rank}))
    return rows


@pytest.mark.parametrize(
    ("step", "drawn"),
    [
        (lambda epoch: 3, [3, 7, 11]),
        (lambda epoch: 4 * epoch + 3, [3, 7, 11]),
        (lambda epoch: epoch, [0, 5, 10]),
    ],
    ids=["the last step", "the step in all", "the epoch"],
)
def test_a_metric_logged_once_an_epoch_is_in_its_epoch(step, drawn):
    rows = {0: epochs(step)}
    for payload in (dashboard_data(rows), make_dashboard_data([table(rows).to_run("run")])):
        assert read_series(curves(payload)["val"]).line.tolist() == [drawn, [0, 1, 2]]
        assert read_series(curves(payload)["loss"]).line[0].tolist() == list(range(12))
    frame = table(rows).frame()
    validated = frame["val"].notna()
    assert frame["step"][validated].tolist() == [step(epoch) for epoch in range(3)]
    assert (frame["loss"].ffill()[validated] // 10).tolist() == [0, 1, 2]


@pytest.mark.parametrize("shared", ["loss", "val"])
def test_ranks_line_up_although_one_logs_more_metrics(shared):
    other = [row for row in epochs(lambda epoch: 3, rank=1) if shared in row[1]]
    rows = {1: other, 0: epochs(lambda epoch: 3)}
    frame = table(rows).frame()
    assert len(frame) == 12 and (frame[f"{shared}/max"] - frame[shared]).dropna().tolist() == [1] * len(other)
    series = read_series(curves(dashboard_data(rows))[shared])
    assert series.band.tolist() == [*series.line.tolist(), (series.line[1] + 1).tolist()]


def test_going_on_from_an_earlier_step_keeps_the_order_of_time():
    def rows(stop):
        logged = []
        for time, step in [*enumerate(range(stop)), *enumerate(range(3, 9), 10)]:
            logged.append((step, {"time": time}))
            if step % 4 == 3 and time > 3:
                logged.append((step, {"val": time}))
        return logged

    uneven = {1: rows(6), 0: rows(7)}
    frame = table(uneven).frame()
    assert frame["time"].tolist() == frame["time/mean"].tolist() == [*range(7), *range(10, 16)]
    assert frame[["time", "val"]].dropna().values.tolist() == [[10, 10], [14, 14]]
    drawn = curves(dashboard_data(uneven))
    assert read_series(drawn["val"]).line[0].tolist() == [7, 11] and drawn["time"]["spread"] == "15 ± 0"


def test_the_count_goes_on_past_a_step_that_counts_something_else():
    history = ezpz.History()
    for epoch in range(3):
        for _ in range(4):
            history.update({"loss": 1.0})
        history.update({"val": 2.0}, step=epoch)
    assert history.to_dataframe().dropna(subset="loss")["step"].tolist() == list(range(12))
    history.update({"loss": 1.0}, step=5)
    history.update({"loss": 1.0})
    assert history.to_dataframe()["step"].tolist()[-2:] == [5, 6]


def test_a_call_with_no_step_follows_steps_that_start_again():
    history = ezpz.History()
    for _ in range(3):
        for step in range(4):
            history.update({"loss": 1.0}, step=step)
        history.update({"val": 2.0})
    assert history.to_dataframe()["step"].tolist() == [0, 1, 2, 3] * 3
    assert history.to_dataframe().dropna(subset="val")["step"].tolist() == [3] * 3


def steps_of(calls, key):
    """A call is the names of its metrics, with its step if it has one."""
    steps = Steps()
    taken = [(names, steps.take(tuple(names.split()), given)) for names, given in calls]
    return [step for names, step in taken if key in names.split()]


OTHERS = st.lists(
    st.tuples(st.sampled_from(["val", "val acc", "lr"]), st.none() | st.integers(0, 99)), max_size=6
)


@given(st.lists(OTHERS, min_size=1, max_size=8), st.sampled_from(["loss", "train/loss", "norm loss"]))
def test_no_other_metric_moves_the_count_of_the_loss(between, own):
    calls = [call for others in between for call in (*others, (own, None))]
    assert steps_of(calls, own.split()[-1]) == list(range(len(between)))


@pytest.mark.parametrize("main", ["loss", "reward"])
def test_a_rare_metric_is_at_the_latest_step_of_the_main_one(main):
    epoch = [(main, None), ("time", None)] * 10 + [("val", None)]
    calls = [("val", None), *epoch * 3]
    assert steps_of(calls, "val") == [0, 9, 19, 29]
    assert steps_of(calls, main) == steps_of(calls, "time") == list(range(30))


def test_the_loss_comes_first_and_gives_the_step():
    rows = [(step, {"val_loss_step": 1.0}) for step in range(30)]
    rows += [(step, {"grad_norm": 1.0, "loss": 1.0}) for step in (49, 99)] + [(99, {"train_loss": 1.0})]
    payload = dashboard_data({0: rows})
    assert list(curves(payload)) == ["loss", "val_loss_step", "grad_norm", "train_loss"]
    assert payload["runs"][0]["step"] == 99


CALLS = st.lists(
    st.tuples(st.integers(0, 5), st.sampled_from(["a", "b", "ab", "c"])), min_size=1, max_size=25
)


@settings(max_examples=60)
@given(CALLS, CALLS, st.integers(1, 9))
def test_any_steps_lose_no_value_and_each_point_knows_its_step(first, second, size):
    rows = {
        rank: [(step, dict.fromkeys(keys, time)) for time, (step, keys) in enumerate(calls)]
        for rank, calls in ((1, second), (0, first))
    }
    frame, run = table(rows).frame(per_rank=True), LiveRun("run", 2, RunOptions())
    for rank, own in rows.items():
        for key in {key for _, metrics in own for key in metrics}:
            logged = [[step, metrics[key]] for step, metrics in own if key in metrics]
            assert sorted(frame[frame["rank"] == rank][["step", key]].dropna().values.tolist()) == sorted(
                logged
            )
        axes = Axes()
        for start in range(0, len(own), size):
            part = [(step, 0.0, metrics) for step, metrics in own[start : start + size]]
            run.add(make_batch("key", "run", rank, part, axes))
    for curve in curves(make_dashboard_data([run])).values():
        for x, time in read_series(curve).line.T.tolist():
            shift = [0, *(shift for start, shift in curve["shifts"] if start <= x)][-1]
            assert x - shift == rows[curve["rank"]][int(time)][0]
