"""What History has for scripts written for ezpz, and the MLflow sink."""

import re
import sqlite3
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ezpz_nb as ezpz
from ezpz_nb.history import StopWatch
from tests.metrics.helpers import launch, picture_in
from tests.metrics.test_sinks import Sink


@pytest.fixture
def wandb(monkeypatch):
    for name in ("WANDB_DISABLED", "WANDB_MODE", "TENSORBOARD_DIR"):
        monkeypatch.delenv(name, raising=False)
    module = mock.MagicMock(run=None, __version__="9")
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def test_precision_and_summarize_change_only_the_line():
    history = ezpz.History()
    assert history.update({"iter": 1, "loss": 0.123456, "x": 2.0}, precision=2) == "iter=1 loss=0.12 x=2.00"
    assert history.update({"loss": 0.5}, summarize=False) == ""
    with pytest.raises(ezpz.UsageError, match="precision must be"):
        history.update({"loss": 9.0}, precision=-1)
    assert history.history["loss"] == [0.123456, 0.5]


def test_outdir_timings_and_verbose(wandb, capsys):
    history = ezpz.History(outdir="out", project_name="p")
    history.update({"loss": 1})
    history.finalize(plot=False, timings={"set-up": 1.25})
    assert "1.25" in Path("out/report.md").read_text().partition("## Timings")[2]
    assert history.path.parent == wandb.init.call_args.kwargs["dir"] == Path("out").absolute()
    assert capsys.readouterr().out == ""
    history.finalize(plot=False, verbose=True)
    assert "out/metrics.csv" in capsys.readouterr().out


def test_plot():
    history = ezpz.History()
    with pytest.raises(ezpz.UsageError, match="nothing to plot"):
        history.plot()
    for step in range(4):
        history.update({"loss": 900 if step == 0 else step, "speed": 7})
    assert all(word in picture_in(history.plot()._repr_html_()) for word in ("loss", "speed"))
    assert "900" in repr(history.plot("loss"))
    later = repr(history.plot("loss", warmup=1, outdir="out"))
    assert "loss = 3" in later and "900" not in later and "speed" not in later
    assert [file.name for file in Path("out/plots").glob("*.svg")] == ["loss.svg"]
    assert "given = 5" in repr(history.plot(np.array([[1, 2], [5, 6]]), "given"))
    for bad, message in (("los", "choose from loss, speed"), (np.zeros((1, 1, 1)), "1 or 2 dimensions")):
        with pytest.raises(ezpz.UsageError, match=message):
            history.plot(bad)


def test_watch_reaches_wandb_or_says_that_nothing_can(wandb, capsys):
    ezpz.History().tracker.watch("model")
    history = ezpz.History(backends=["wandb", Sink()])
    history.tracker.watch("model", log="all")
    history.tracker.finish()
    wandb.init.return_value.watch.assert_called_once_with("model", log="all")
    assert capsys.readouterr().err == ""
    ezpz.History(backends=Sink()).tracker.watch("model")
    assert "can watch a model" in capsys.readouterr().err


def test_setting_up_and_verifying_wandb(wandb, monkeypatch, capsys):
    ezpz.setup_wandb(outdir="a", dir="b", start_method="thread")
    assert (
        wandb.init.call_args.kwargs["dir"] == "b"
        and wandb.Settings.call_args.kwargs["start_method"] == "thread"
    )
    wandb.Settings.return_value = object()
    assert ezpz.setup_wandb(start_method="thread") and "has no start_method" in capsys.readouterr().err
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", "logins")
    Path("logins").write_text("machine api.wandb.ai login user password made-up")
    assert ezpz.verify_wandb()
    Path("logins").unlink()
    for mode, usable in (("online", False), ("offline", True), ("disabled", False)):
        monkeypatch.setenv("WANDB_MODE", mode)
        assert ezpz.verify_wandb() is usable


def test_wandbs_folder_may_be_under_the_home_folder(wandb, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    ezpz.setup_wandb(outdir="~/wb")
    assert wandb.init.call_args.kwargs["dir"] == str(tmp_path / "home/wb") and not Path("~").exists()


def test_stopwatch(wandb, capsys):
    wandb.run = mock.Mock()
    with StopWatch("loading", wbtag="load", iter=3) as watch:
        time.sleep(0.01)
    assert watch.seconds >= 0.01 and "loading took" in capsys.readouterr().out
    assert StopWatch("quiet", log_output=False)(abs)(-2) == 2 and capsys.readouterr().out == ""
    row = {"StopWatch/": {"load/dt": watch.seconds, "load/iter": 3}}
    wandb.run.log.assert_called_once_with(row, commit=False)


def test_training_goes_on_without_mlflow(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert ezpz.setup_mlflow() is None and "pip install mlflow" in capsys.readouterr().err
    assert ezpz.History(backends="mlflow").update({"x": 1}) == "x=1"


@pytest.mark.skipif(not find_spec("mlflow"), reason="needs mlflow")
def test_the_real_mlflow_client(tmp_path):
    script = """
        import pickle
        import ezpz_nb as ezpz
        from ezpz_nb.history import sinks

        rank = ezpz.setup_torch()
        own = ezpz.History(backends="mlflow", project_name="first", name="own", outdir="out", config={"a": {"b": 1}})
        for step in range(3):
            own.update({"loss": step + rank, "top@5 (%)": 1, "nan": float("nan"), "mfu": None})
        own.tracker.log({"note": "text"})
        saved = pickle.dumps([sinks.for_snapshot(sink) for sink in own.tracker.sinks])
        ezpz.barrier()
        own.finalize(plot=False)
        for sink in pickle.loads(saved):
            sink.log({"loss/max": 9}, 3)
            sink.finish()
        run = ezpz.setup_mlflow("second", {"lr": 0.1}, "out", run_name="opened")
        assert (run is None) == (rank != 0)
        ezpz.log(default=rank)
        if rank == 0:
            import mlflow

            client = mlflow.MlflowClient()
            (first,) = client.search_runs([client.get_experiment_by_name("first").experiment_id])
            points = client.get_metric_history(first.info.run_id, "loss/max")
            assert [(point.step, point.value) for point in points] == [(0, 1), (1, 2), (2, 3), (3, 9)], points
            assert (first.info.run_name, first.info.status, first.data.params) == ("own", "FINISHED", {"a.b": "1"})
            assert first.data.tags["note"] == "text" and first.data.metrics["top_5 ___"] == 1
    """
    env = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": ""}
    ends = launch(script, tmp_path, 2, env)
    assert [end.returncode for end in ends] == [0, 0], ends[0].stderr
    assert not re.search("ezpz_nb:.*mlflow", ends[0].stderr, re.IGNORECASE)

    database = sqlite3.connect("out/mlflow.db")
    query = "select name, status, value from runs join metrics using (run_uuid) where key = 'default/max'"
    assert database.execute(query).fetchall() == [("opened", "FINISHED", 1)]
    database.close()
