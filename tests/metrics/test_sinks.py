import json
import math
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import ezpz_nb as ezpz
from ezpz_nb.history.pipeline.batch import Axes, make_batch
from ezpz_nb.history.sinks.tracker import Tracker
from tests.metrics.helpers import eventually, launch


class Sink:
    def __init__(self):
        self.rows, self.finished = [], 0

    def log(self, row, step):
        self.rows.append((step, row))

    def finish(self):
        self.finished += 1


def test_a_sink_gets_each_step_once_with_the_ranks_combined():
    sink, values = Sink(), np.random.default_rng(1).normal(size=(3, 4))
    values[1, 3] = math.nan
    tracker = Tracker([sink], world_size=3)
    for rank in (2, 0, 1):
        rows = [(step, 0.0, {"x": float(values[rank, step])}) for step in range(4)]
        tracker.add(rank, make_batch("run", None, rank, rows, Axes()).series)
    eventually(lambda: len(sink.rows) == 4)
    tracker.add(1, make_batch("run", None, 1, [(9, 0.0, {"late": 1})], Axes()).series)
    tracker.finish()
    assert [step for step, _ in sink.rows] == [0, 1, 2, 3, 9] and sink.finished == 1
    for step, row in sink.rows[:4]:
        column = values[:, step]
        expected = [column[0], column.mean(), column.std(), column.min(), column.max()]
        np.testing.assert_allclose(
            [row[f"x{name}"] for name in ("", "/mean", "/std", "/min", "/max")], expected
        )


def test_a_failing_sink_warns_once_and_harms_nothing(capsys):
    class Failing(Sink):
        def log(self, row, step):
            raise ConnectionError("no route")

    good = Sink()
    history = ezpz.History(backends=[Failing(), good])
    for step in range(5):
        history.update({"x": step})
    history.tracker.log({"note": "text"})
    assert history.finalize(plot=False)["x"].tolist() == list(range(5))
    assert capsys.readouterr().err.count("no route") == 1
    assert len(good.rows) == 6 and (None, {"note": "text"}) in good.rows


def test_a_hanging_sink_holds_up_neither_training_nor_the_file():
    release = threading.Event()

    class Hanging(Sink):
        def log(self, row, step):
            release.wait()

    history = ezpz.History(backends=Hanging())
    try:
        for step in range(100):
            history.update({"x": step})
        assert len(history.to_dataframe()) == 100
    finally:
        release.set()
    history.tracker.finish()


def test_backends_that_are_unknown_missing_or_disabled(monkeypatch, capsys):
    with pytest.raises(ezpz.UsageError, match="Unknown backend 'comet'"):
        ezpz.History(backends="wandb, Comet")
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("WANDB_DISABLED", "true")
    assert ezpz.setup_wandb("p") is None and ezpz.History(project_name="p").tracker.sinks == []
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("WANDB_DISABLED", "false")
    assert ezpz.History(project_name="p").update({"x": 1}) == "x=1"
    assert "pip install wandb" in capsys.readouterr().err


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        left_in_block = -at % 32768
        if left_in_block < 7:  # too small for a record's header, and so padding
            at += left_in_block
        size = int.from_bytes(content[at + 4 : at + 6], "little")
        kind = content[at + 6]
        parts += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


@pytest.mark.skipif(
    not (find_spec("wandb") and find_spec("tensorboard")), reason="needs wandb and tensorboard"
)
def test_the_real_wandb_and_tensorboard_clients(tmp_path):
    script = """
        import ezpz_nb as ezpz

        rank = ezpz.setup_torch()
        run = ezpz.setup_wandb(config={"lr": 0.1}, outdir="wb")
        assert (run is None) == (rank != 0)
        history = ezpz.History(backends="wandb,tensorboard", report_dir="out")
        for step in range(5):
            history.update({"loss": step + rank})
        ezpz.log(default=rank)
    """
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DISABLED": "false"}
    env.update({f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")})
    ends = launch(script, tmp_path, 2, {**env, "WB_PROJECT": "digits", "API_TOKEN": "hunter2-secret"})
    assert [(end.returncode, "ezpz_nb:" in end.stderr) for end in ends] == [(0, False)] * 2, ends[0].stderr

    (path,) = Path("wb").glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    losses = [(row["step"], row["loss"], row["loss/mean"], row["loss/std"]) for row in rows if "loss" in row]
    assert losses == [(step, step, step + 0.5, 0.5) for step in range(5)]
    assert [row["default/max"] for row in rows if "default" in row] == [1]
    assert next(record.run.project for record in records if record.HasField("run")) == "digits"
    assert b"world_size" in path.read_bytes() and b"hunter2" not in path.read_bytes()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scalars = EventAccumulator("out/tensorboard").Reload().Scalars("loss/max")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(step, step + 1) for step in range(5)]
