"""A History that a snapshot has pickled goes on in the same run."""

import base64
import pickle
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import ezpz_nb as ezpz
from ezpz_nb.history.pipeline.service import service
from ezpz_nb.history.storage import runfile
from ezpz_nb.history.storage.table import Table
from tests.metrics.helpers import launch

PICKLER = """
import cloudpickle, io, pickle
import ezpz_nb as ezpz
from ezpz_nb.history import resuming

class Pickler(cloudpickle.Pickler):
    def reducer_override(self, item):
        return resuming.reduce(item) if isinstance(item, ezpz.History) else super().reducer_override(item)

def dumps(item):
    Pickler(file := io.BytesIO()).dump(item)
    return file.getvalue()
"""
_names = {"__name__": "__main__"}
exec(PICKLER, _names)
dumps = _names["dumps"]


class Sink:
    def __init__(self):
        self.steps = []

    def log(self, row, step):
        self.steps.append(step)

    def finish(self):
        pass


class Tagged(ezpz.History):
    __slots__ = ("_tag", "unset")


def in_another_cluster(monkeypatch, saved):
    monkeypatch.setattr(service, "cluster", f"{service.cluster}0")
    return pickle.loads(saved)


def three_steps(**options):
    history = ezpz.History(report_dir="run", **options)
    for value in range(3):
        history.update({"x": value})
    return history


def test_new_ranks_go_on_in_any_order_after_an_uneven_end(nb):
    load = "history = pickle.loads(open(f'saved{rank}', 'rb').read())"
    log = "for _ in range(3): history.update({'loss': 100 + rank})"
    make = (  # as the first cell of each cluster would
        f"%%distributed\n{PICKLER}\nfrom ezpz_nb.history.pipeline.service import service\n"
        "cell, service.cell = service.cell, 1\nhistory = ezpz.History(name='resumed')\nservice.cell = cell"
    )
    nb.run(make)
    nb.run(
        "%%distributed\nfor _ in range(2): history.update({'loss': rank})\n"
        "with open(f'saved{rank}', 'wb') as file: file.write(dumps(history))\n"
        "if rank == 0: [history.update({'loss': -1}) for _ in range(2)]"
    )
    nb.run("%ezpz_cluster restart -n 2")
    nb.run(f"{make}\nother = history\nother.update({{'loss': 7}})")
    nb.run(f"%%distributed --ranks 1\n{load}\n{log}\nassert history.history['loss'] == [1, 1, 101, 101, 101]")
    cell = nb.run(f"%%distributed --ranks 0\n{load}\n{log}\nassert len(history.to_dataframe()) == 7")
    assert "step 4" in cell.text and "100.5 ± 0.5" in cell.text

    nb.run("frame = %ezpz_metrics")
    assert nb.value("frame['step'].tolist()") == [0, 1, 2, 3, 2, 3, 4]
    assert nb.value("frame['loss/mean'].tolist()") == [0.5, 0.5, -1, -1, 100.5, 100.5, 100.5]

    nb.run(
        f"%%distributed\nhistory = pickle.loads(dumps(history))\n{log}\nassert len(other.history['loss']) == 1"
    )
    nb.run("frame = %ezpz_metrics\nruns = %ezpz_metrics --list")
    assert nb.value("frame[['step', 'loss/mean']].values[7:].tolist()") == [
        [step, 100.5] for step in (5, 6, 7)
    ]
    assert nb.value("list(runs['name']).count('resumed')") == 2


def test_attributes_are_kept_and_an_unused_copy_changes_nothing():
    history = Tagged(report_dir="run", backends=(sink := Sink()))
    history._tag, history.itself, sink.history = "kept", history, history
    history.update({"x": 1})
    service.flush()
    history.tracker.flush()
    saved, before = dumps((history, sink)), history.path.read_bytes()
    copy, its_sink = pickle.loads(saved)
    assert history.path.read_bytes() == before
    assert (type(copy), copy._tag, copy.itself, its_sink.history) == (Tagged, "kept", copy, copy)
    history.update({"x": 2})
    service.flush()
    history.tracker.flush()
    copy.update({"x": 3})
    assert copy.finalize(plot=False)[["step", "x"]].values.tolist() == [[0, 1], [1, 2], [1, 3]]
    assert sink.steps == its_sink.steps == [0, 1] and copy.path == history.path


def test_a_run_killed_in_mid_row_goes_on_with_its_curve(monkeypatch):
    saved = dumps(three_steps())
    runfile.append(path := Path("run/metrics.jsonl"), b'{"step":3,"ra')
    before = path.read_bytes()
    history = in_another_cluster(monkeypatch, saved)
    assert path.read_bytes() == before
    history.update({"later": 5}, step=2)
    history.update({"x": 3})
    frame = history.to_dataframe()
    assert frame["x"].tolist() == [0, 1, 2, 3] and frame["later"][2] == 5
    points = base64.b64decode(history._stream.run.curves["x"].view(100)["points"])
    assert np.frombuffer(points, "<f4").reshape(-1, 7)[:, :2].tolist() == [[x, x] for x in range(4)]


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_file_that_is_gone_or_replaced_is_told(monkeypatch, capsys, replaced, restarted):
    original = three_steps(jsonl_overwrite=True)
    saved = dumps(original)
    original.path.unlink()
    if replaced:
        dumps(three_steps())
    history = in_another_cluster(monkeypatch, saved) if restarted else pickle.loads(saved)
    assert "without its earlier rows" in capsys.readouterr().err and history.history == {}
    history.update({"x": 9})
    assert history.to_dataframe()[["step", "x"]].values.tolist() == [[3, 9]]
    assert history.path.name == ("metrics-2.jsonl" if replaced else "metrics.jsonl")


def test_it_is_saved_and_loaded_on_a_side_thread_at_a_logged_step(monkeypatch):
    history, copies = three_steps(), []
    with ThreadPoolExecutor(1) as side, monkeypatch.context() as patch:
        copy = lambda: copies.append(pickle.loads(dumps(history)))  # noqa: E731
        patch.setattr(service, "step_hook", lambda step: side.submit(copy).result(30))
        history.update({"x": 3})
    copies[0].update({"x": 4})
    assert copies[0].to_dataframe()[["step", "x"]].values.tolist() == [[x, x] for x in range(5)]


def test_a_loaded_run_stays_read_only():
    history = pickle.loads(dumps(ezpz.History.load(three_steps().path)))
    assert history.history == {"x": [0, 1, 2]}
    with pytest.raises(Exception, match="read-only"):
        history.update({"x": 1})


def test_repeated_steps_line_up_across_ranks_and_metrics():
    def rows(rank, steps, value):
        return [(step, rank, 0.0, {"x": value}) for step in steps]

    def resumed(rank):
        return [(0, rank, 0.0, runfile.ResumeMark("b"))]

    table = Table.from_rows(
        rows(0, range(4), 0)
        + rows(1, range(2), 0)
        + [*resumed(1), *rows(1, [2, 3], 1), *resumed(0), *rows(0, [2, 3], 1), (3, 0, 0.0, {"rare": 5})]
    )
    frame = table.frame().fillna(-1)
    assert frame["x/mean"].tolist() == [0, 0, 0, 0, 1, 1] and frame["rare"].tolist() == [-1] * 5 + [5]
    assert table.to_run("run").curves["x"].latest == {0: (5, 1), 1: (5, 1)}


@pytest.mark.skipif(
    not (find_spec("wandb") and find_spec("tensorboard")), reason="needs wandb and tensorboard"
)
def test_wandb_and_tensorboard_go_on(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    script = """
history = ezpz.History(backends="wandb,tensorboard", report_dir="out")
history.update({"x": 1})
history = pickle.loads(dumps(history))  # which takes over the open sinks
history.update({"x": 1})
saved = dumps(history)
history.finalize(plot=False)
resuming.service.cluster = "another"
unused, history = pickle.loads(saved), pickle.loads(saved)
history.update({"x": 1})
history.finalize(plot=False)
"""
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DISABLED": "false"}
    env.update({f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")})
    (end,) = launch(PICKLER + script, tmp_path, 1, env)
    assert end.returncode == 0 and "ezpz_nb:" not in end.stderr, end.stderr
    assert [scalar.step for scalar in EventAccumulator("out/tensorboard").Reload().Scalars("x")] == [0, 1, 2]
    assert len(list(Path("out/tensorboard").iterdir())) == 2
    one, two = Path("wandb").glob("offline-run-*/*.wandb")
    assert one.name == two.name  # it holds the run's id
