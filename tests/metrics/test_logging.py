"""`log` and `History` in one process."""

import argparse
import gc
import math
import pickle
import sys
import threading
import weakref
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import ezpz_nb as ezpz
from ezpz_nb.history import cell
from ezpz_nb.history.pipeline.service import PENDING_LIMIT, service
from ezpz_nb.history.storage import runfile
from tests.metrics.helpers import eventually


def default_run():
    service.flush()
    (path,) = Path("outputs/runs").glob("*/metrics.jsonl")
    return ezpz.History.load(path)


@pytest.mark.parametrize(
    ("value", "recorded"),
    [
        (0.1, 0.1),
        (3, 3),
        (True, 1),
        (2**70, 2.0**70),
        (np.float32(0.5), 0.5),
        (np.float64(0.1), 0.1),
        (np.longdouble(0.25), 0.25),
        (np.int64(7), 7),
        (np.bool_(True), 1),
        (np.array([[2.5]]), 2.5),
        (Fraction(1, 4), 0.25),
        (Decimal("1.5"), 1.5),
        (torch.tensor(1.5), 1.5),
        (torch.tensor([4]), 4),
        (torch.tensor(0.5, dtype=torch.bfloat16), 0.5),
        (torch.tensor(True), 1),
        (torch.ones((), requires_grad=True) * 2, 2.0),
    ],
)
def test_scalars_of_every_kind_keep_their_value(value, recorded):
    history = ezpz.History()
    history.update({"x": value})
    assert [(type(each), each) for each in history.history["x"]] == [(type(recorded), recorded)]


@pytest.mark.parametrize(
    "value",
    [[1, 2], "1.5", {"a": 1}, 1j, 10**400, np.zeros(3), np.array("a"), np.array([]), np.complex64(1)]
    + [torch.zeros(2, 2), torch.zeros(0), torch.tensor(1j), torch.empty((), device="meta")],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_key_and_nothing_of_that_call_is_kept(value):
    ezpz.log(loss=1.0)
    with pytest.raises(ezpz.UsageError, match="'odd one'"):
        ezpz.log({"loss": 2.0, "odd one": value})
    ezpz.log(loss=3.0)
    assert default_run().to_dataframe()[["step", "loss"]].values.tolist() == [[0, 1.0], [1, 3.0]]


def test_none_is_a_missing_value():
    ezpz.log(loss=1.0, mfu=None)
    ezpz.log(loss=None)  # it takes its step, as it does on a rank that has a value
    ezpz.log(loss=3.0, mfu=40.0, iter=None)
    frame = default_run().to_dataframe()
    assert frame[["step", "loss", "mfu"]].fillna(-1).values.tolist() == [[0, 1, -1], [2, 3, 40]]
    assert not frame.attrs.get("not_finite") and "iter" not in frame
    for fused in (None, True):
        history = ezpz.History(distributed_history=fused)
        assert history.update({"loss": 0.5, "mfu": None}) == "loss=0.5"
        assert history.update({"mfu": None}) == "" and history.history == {"loss": [0.5]}


def test_every_way_to_call_log():
    ezpz.log(a=1)
    ezpz.log(a=2, step=5)
    ezpz.log(7, a=3)
    ezpz.log({"a": 4})
    ezpz.log({"a": 5}, step=np.int64(10))
    ezpz.log({"a": 6}, 11, b=1)
    ezpz.log({"a": 7, "step": torch.tensor(12)})
    ezpz.log(a=8, step=None)
    ezpz.log(a=9, step=20.0)
    frame = default_run().to_dataframe()
    assert frame["step"].tolist() == [0, 5, 7, 8, 10, 11, 12, 13, 20]
    assert frame["a"].tolist() == list(range(1, 10))


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        ((0.5,), {}, "need names"),
        ((3,), {}, "need names"),
        (("loss", 0.5), {}, "need names"),
        (({1: 2},), {}, "must be a string"),
        ((), {"step": 1.5, "a": 1}, "whole number"),
        ((), {"step": "3", "a": 1}, "whole number"),
        ((), {"step": 2**60, "a": 1}, "too large"),
    ],
)
def test_mistaken_calls(arguments, named, message):
    with pytest.raises(ezpz.UsageError, match=message):
        ezpz.log(*arguments, **named)


def test_update_returns_a_line_and_leaves_the_dict_alone():
    metrics = {"iter": 10, "loss": torch.tensor(0.0512), "dt": 0.003}
    history = ezpz.History()
    assert history.update(metrics) == "iter=10 loss=0.0512 dt=0.003"
    assert isinstance(metrics["loss"], torch.Tensor)
    metrics["dt"] = 9.0
    assert history.to_dataframe()[["step", "dt"]].values.tolist() == [[10, 0.003]]


def test_no_graph_is_kept_and_later_changes_do_not_count():
    total = torch.ones((), requires_grad=True) * 2
    watched = weakref.ref(total)
    ezpz.log(total=total)
    total.data += 5
    del total
    gc.collect()
    assert watched() is None
    assert default_run().history == {"total": [2.0]}


class OnDevice(torch.Tensor):
    """Stands for an accelerator's tensor, and notes the threads that would have waited for the device."""

    readers = set()
    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "numpy", "__float__", "__format__", "__bool__"):
            cls.readers.add(threading.current_thread())
        return super().__torch_function__(function, types, args, kwargs)


def test_an_accelerator_is_read_only_in_the_background_or_when_the_line_is_used():
    OnDevice.readers.clear()
    history, loss = ezpz.History(), torch.zeros(1).as_subclass(OnDevice)
    for _ in range(3):
        line = history.update({"loss": loss, "n": torch.tensor(4).as_subclass(OnDevice)})
        loss += 0.5
    assert history.history == {"loss": [0, 0.5, 1], "n": [4, 4, 4]}
    assert OnDevice.readers and threading.current_thread() not in OnDevice.readers
    expected = "loss=1 n=4"
    assert isinstance(line, str) and line == expected
    assert [str(line), f"{line}", "" + line, pickle.loads(pickle.dumps(line))] == [expected] * 4
    assert line.replace("loss", "l") == "l=1 n=4"


def test_steps_that_repeat_or_start_again_lose_nothing():
    history = ezpz.History()
    for epoch in range(2):
        for step in (0, 1, 1, 2):
            history.update({"loss": 10 * epoch + step + 0.5}, step=step)
    frame = history.to_dataframe()
    assert frame["step"].tolist() == [0, 1, 1, 2] * 2
    assert frame["loss"].tolist() == [0.5, 1.5, 1.5, 2.5, 10.5, 11.5, 11.5, 12.5]


def test_calls_at_one_step_share_a_row():
    ezpz.log(loss=1.0, step=3)
    ezpz.log(accuracy=0.5, step=3)
    assert default_run().to_dataframe()[["step", "loss", "accuracy"]].values.tolist() == [[3, 1.0, 0.5]]


def test_names_that_clash_with_our_columns_keep_their_values():
    history = ezpz.History()
    history.update({"loss": 1, "loss/mean": 2, "rank": 3, "loss/mean_": 4})
    row = history.to_dataframe().iloc[0]
    assert (row["loss/mean"], row["loss/mean__"], row["loss/mean_"], row["rank"]) == (1, 2, 4, 3)
    assert history.to_dataframe(per_rank=True).iloc[0][["rank", "rank_"]].tolist() == [0, 3]


def test_nan_and_infinity_are_kept_and_flagged(capsys):
    history = ezpz.History()
    for value in (1.0, math.inf, math.nan, -math.inf, 1e308):
        history.update({"unstable": value, "large": 1e308})
    frame = history.to_dataframe()
    np.testing.assert_array_equal(frame["unstable"], [1, np.inf, np.nan, -np.inf, 1e308])
    flag = {"value": "inf", "step": 1, "rank": 0, "count": 3, "ranks": [0]}
    assert frame.attrs["not_finite"] == {"unstable": flag}


def test_the_buffer_stays_bounded_in_a_tight_loop():
    longest = 0
    for step in range(3 * PENDING_LIMIT):
        ezpz.log(x=1.0, step=step)
        longest = max(longest, len(service.pending))
    assert longest <= PENDING_LIMIT
    assert len(default_run().history["x"]) == 3 * PENDING_LIMIT


def test_an_interrupt_at_any_bytecode_leaves_whole_rows():
    """Strikes the first bytecode of a call, then the second, and so on until a call gets through."""
    history, countdown = ezpz.History(), [0]

    def strike(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode":
            countdown[0] -= 1
        if countdown[0] < 0:
            raise KeyboardInterrupt
        return strike

    before, done = sys.gettrace(), []
    for step in range(5000):
        countdown[0] = step
        sys.settrace(strike)
        try:
            history.update({"a": step, "b": np.float32(step)}, step=step)
            done.append(step)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        if len(done) == 3:
            break
    frame = history.to_dataframe()
    assert done[0] > 50 and set(done) <= set(frame["step"])
    assert (
        frame["step"].is_unique
        and (frame["a"] == frame["step"]).all()
        and (frame["b"] == frame["step"]).all()
    )


def test_threads_may_log_at_once():
    history = ezpz.History()

    def work(key):
        for step in range(500):
            history.update({key: step}, step=step)

    threads = [threading.Thread(target=work, args=(key,)) for key in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert history.history == {key: list(range(500)) for key in "abc"}


def test_rows_reach_the_file_with_no_flush():
    history = ezpz.History(jsonl_path="run.jsonl")
    history.update({"x": 1})
    assert eventually(lambda: list(runfile.read_rows(Path("run.jsonl"))))[0][3] == {"x": 1}


def test_the_step_hook_runs_after_the_row_is_recorded():
    seen = []
    history = ezpz.History()
    cell.set_step_hook(lambda step: seen.append((step, len(history.history["x"]))))
    try:
        history.update({"x": 1}, step=4)
        ezpz.log(y=1, step=9)
    finally:
        cell.set_step_hook(None)
    assert seen == [(4, 1), (9, 1)]


def test_a_run_is_not_overwritten_unless_asked(capsys):
    def run(value, **options):
        history = ezpz.History(jsonl_path="run.jsonl", **options)
        history.update({"x": value})
        return history.path.name

    assert [run(1), run(2)] == ["run.jsonl", "run-2.jsonl"]
    assert "jsonl_overwrite=True" in capsys.readouterr().err
    assert ezpz.History.load("run.jsonl").history == {"x": [1]}
    assert run(3, jsonl_overwrite=True) == "run.jsonl"
    assert ezpz.History.load("run.jsonl").history == {"x": [3]}


def test_a_place_that_cannot_be_written_is_refused_at_once(tmp_path):
    Path("file").touch()
    with pytest.raises(ezpz.UsageError, match="Cannot write the run"):
        ezpz.History(report_dir="file/folder")
    with pytest.raises(ezpz.UsageError, match="report_dir"):
        ezpz.History(jsonl_path=tmp_path)


def test_with_no_usable_outputs_folder_the_run_goes_elsewhere(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("outputs").touch()
    history = ezpz.History()
    history.update({"x": 1})
    assert history.history == {"x": [1]}
    assert str(history.path.parent) in capsys.readouterr().err


def test_rows_wait_out_a_full_disk(monkeypatch, capsys):
    history = ezpz.History(jsonl_path="run.jsonl")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(runfile, "append", full)
        history.update({"x": 1})
        service.flush()
    assert "No space left" in capsys.readouterr().err
    assert history.history == {"x": [1]}


def test_finalize_writes_the_table_the_plots_and_the_report(capsys):
    config = argparse.Namespace(lr=0.1, layers=(4, 2), note="a|b <i>", path=Path("data"))
    history = ezpz.History(["loss"], config=config, report_dir="out")
    for step in range(20):
        history.update(
            {"=cmd()": step, "loss": 1 / (step + 1), "a/b": math.nan if step == 1 else 1.0, "a b": 2}
        )
    frame = history.finalize(run_name="first *try*", warmup=5, env_info={"queue": "debug"})
    assert frame["step"].tolist() == list(range(5, 20)) and frame.columns[1] == "loss"
    table = Path("out/metrics.csv").read_text().splitlines()
    assert len(table) == 16 and ",'=cmd()," in table[0] and ",=" not in table[0]
    assert {path.name for path in Path("out/plots").iterdir()} == {
        *("loss.svg", "cmd.svg", "a_b.svg", "a_b_.svg", "terminal.txt")
    }
    report = Path("out/report.md").read_text()
    for line in (r"# first \*try\*", "| lr | 0.1 |", r"| note | a\|b \<i\> |", "| queue | debug |"):
        assert line in report
    assert "| loss | 0.05 | 0.08763 |" in report and "a/b: NaN first at step 1, logged by rank 0" in report
    assert "loss = 0.05" in capsys.readouterr().out
    assert ezpz.History.load("out").config["layers"] == [4, 2]


def test_finalize_writes_only_what_is_asked_and_copes_with_no_rows():
    assert ezpz.History().finalize("empty").columns.tolist() == ["step"]
    history = ezpz.History(report_enabled=False)
    history.update({"x": math.nan})
    history.finalize("a", dataset_fname="train", plot=False)
    assert [path.name for path in Path("a").iterdir()] == ["train.csv"]
    history.finalize("b", save=False)
    assert [path.name for path in Path("b").iterdir()] == ["plots"]
    with pytest.raises(ezpz.UsageError, match="warmup"):
        history.finalize(warmup=-1)


def test_get_dataset():
    pytest.importorskip("xarray")
    history = ezpz.History()
    for step in range(10):
        history.update({"train/loss": step / 2})
    assert history.get_dataset(warmup=0.2)["train_loss"].values.tolist() == [
        step / 2 for step in range(2, 10)
    ]
    assert history.get_dataset(warmup=7)["step"].values.tolist() == [7, 8, 9]


def test_a_loaded_run_is_read_only():
    ezpz.log(x=1)
    with pytest.raises(ezpz.UsageError, match="read-only"):
        default_run().update({"x": 2})
