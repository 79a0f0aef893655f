import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ezpz_nb as ezpz
from ezpz_nb.history.pipeline.batch import Axes, decode, encode, make_batch
from ezpz_nb.history.storage import runfile
from ezpz_nb.history.storage.table import Table

HEADER = '{"format":"ezpz_nb.metrics","version":1,"name":"é"}\n'
ROWS = [f'{{"step":{step},"rank":0,"time":1.5,"metrics":{{"loss":{step}.25}}}}\n' for step in range(3)]
TEXT = HEADER + "".join(ROWS)
ALL = {"loss": [0.25, 1.25, 2.25]}


def load(content):
    Path("run.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return ezpz.History.load("run.jsonl")


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@given(st.dictionaries(st.text(max_size=8), st.floats() | st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_a_row_is_strict_json_and_reads_back_exactly(metrics):
    batch = decode(encode(make_batch("run", None, 3, [(7, 1.0, metrics)], Axes())))
    json.loads(batch.text, parse_constant=refuse)
    ((step, rank, _, read),) = runfile.parse_rows(enumerate([batch.text.decode()]), "test")
    assert (step, rank, repr(read)) == (7, 3, repr(metrics))
    np.testing.assert_array_equal(
        [series[2, 0] for series in batch.series.values()], [*map(float, read.values())]
    )


@given(st.binary(max_size=30) | st.sampled_from([b'["r",null,1,[["k",5,0,0]]]\nshort', b"[1,2,3,4]\n"]))
def test_a_message_that_is_not_a_batch_is_refused(message):
    with pytest.raises(ValueError):
        decode(message)


def test_a_run_cut_at_any_byte_opens_with_its_whole_rows():
    content = TEXT.encode()
    for size in range(len(HEADER.encode()), len(content) + 1):
        whole = sum(row.strip().encode() in content[:size] for row in ROWS)
        assert load(content[:size]).history.get("loss", []) == ALL["loss"][:whole]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\n\n"),
        "\n" + TEXT,
        TEXT.rstrip(),
        TEXT + ROWS[0][:20],
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT + "\0" * 100,
        TEXT.replace('"step":1', '"step":1.0'),
    ],
)
def test_a_run_that_has_passed_through_other_tools(content):
    run = load(content)
    assert (run.name, run.history) == ("é", ALL)
    assert runfile.read_last(run.path) == (2, {"loss": 2.25})


def test_a_killed_run_can_still_be_renamed():
    run = load(TEXT + ROWS[0][:20])
    runfile.rename(run.path, 'lr "0.1"')
    assert (run.name, run.history) == ('lr "0.1"', ALL)


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_run_keeps_its_name_and_can_be_renamed_in_any_encoding(encoding, bom):
    saved = bom + (TEXT + '\n{"rename":"first"}\n').replace("\n", "\r\n")
    run = load(saved.encode(encoding))
    assert run.name == "first"
    runfile.rename(run.path, "naïve")
    assert (run.name, ezpz.History.load(run.path).history) == ("naïve", ALL)
    assert run.path.read_bytes().decode(encoding) == saved + '\n{"rename":"na\\u00efve"}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a run"),
        ("step,loss\n1,2\n", "not a run"),
        (b"\x80\x02junk", "not a run"),
        (TEXT.replace('"version":1', '"version":2'), "version 2.*Upgrade"),
        (HEADER + ROWS[0] + "{broken\n" + ROWS[1], "Line 3 .* not JSON"),
        (TEXT.replace("1.25", '"high"'), "Line 3 .* numeric"),
        (TEXT.replace('"step":2', '"step":2.5'), "Line 4 .* whole step"),
        (TEXT.replace('"step":2', '"step":1e30'), "Line 4 .* whole step"),
        (TEXT[:-1] + ",\n", "Line 4 .* not JSON"),
        (TEXT + TEXT, "Line 5"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(ezpz.UsageError, match=message):
        load(content).to_dataframe()


def test_a_missing_run():
    with pytest.raises(ezpz.UsageError, match="no run at"):
        ezpz.History.load("nowhere")


VALUES = st.floats(-1e6, 1e6) | st.sampled_from([math.nan, math.inf, 1e9, 1e9 + 1])


@settings(max_examples=60)
@given(st.dictionaries(st.tuples(st.integers(0, 5), st.integers(0, 3)), VALUES, min_size=1))
def test_statistics_equal_numpys_over_the_ranks_that_logged(logged):
    rows = [(step, rank, 0.0, {"x": value}) for (step, rank), value in sorted(logged.items())]
    frame = Table.from_rows(rows).frame().set_index("step")
    lowest = min(rank for _, rank in logged)
    assert frame.index.tolist() == sorted({step for step, _ in logged})
    for step, row in frame.iterrows():
        values = np.array([value for (at, _), value in logged.items() if at == step])
        with np.errstate(all="ignore"):
            expected = [
                logged.get((step, lowest), np.nan),
                values.mean(),
                values.std(),
                values.min(),
                values.max(),
            ]
        np.testing.assert_allclose(row[["x", "x/mean", "x/std", "x/min", "x/max"]], expected, 1e-12, 1e-6)


def test_the_last_step_is_that_of_the_training_and_not_of_the_last_row(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text(TEXT + '{"step":0,"rank":0,"time":2,"metrics":{"val_loss":7}}\n')
    assert runfile.read_last(path) == (2, {"loss": 2.25, "val_loss": 7})


@pytest.mark.parametrize("before", ["", HEADER])
def test_deeply_nested_json_is_refused_by_its_line(tmp_path, before):
    path = tmp_path / "metrics.jsonl"
    path.write_text(before + "[" * 200_000 + "\n" + ROWS[0])
    with pytest.raises(ezpz.UsageError, match="Line 2 of" if before else "its first line"):
        ezpz.History.load(path).to_dataframe()
