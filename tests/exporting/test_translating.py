"""What `ezpz-nb export` writes, refuses and leaves alone. No rank is started."""

import ast
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb import exported
from ezpz_nb.batch.parameters import read_from_flags
from ezpz_nb.exporting import source

START = "%load_ext ezpz_nb\n%ezpz_cluster start -n 2"
TRAIN = "%%distributed\nprint(rank)"

REFUSED = {
    "%%distributed --timeout 5\npass": "--timeout",
    "%%distributed --ranks 2\npass": "no rank 2",
    "%%distributed --rank 0\npass": "did you mean --ranks",
    "%%distributed\nawait f()": "asyncio.run",
    "%%distributed\n%ezpz_push a": "only in the notebook's kernel",
    "%%distributed\nanswer = input()": "rank 0 alone",
    "%%distributed\nget_ipython().magic('x')": "`get_ipython`",
    "for lr in (1, 2):\n    %ezpz_push lr": "inside a block",
    "%ezpz_push {name}": "write them out",
    "view = %ezpz_inspect model": "uses the value",
    "%ezpz_cluster start -n 4": "second time",
    "%ezpz_cluster start {more}": "write the flags out",
    "%ezpz_cluster start --device $kind": "names a variable",
    "%ezpz_cluster start -n {n} --seed x": "whole number",
    "%ezpz_cluster restart": "changes the ranks",
    "%ezpz_cluster save": "no snapshots",
    "%ezpz_resume": "cut off",
    "%%timeit\nstep()": "needs IPython",
    "%%capture output\nstep()": "needs IPython",
    "%load_ext cython": "needs IPython",
    "%run -d other.py": "only -i and -m",
    "%run other.ipynb": "copy them",
    "%run train.py": "script's own name",
    "import train": "would be the script",
    "!pip install x && python prepare.py": "line of its own",
    "!ezpz-nb submit train.ipynb": "run again",
    "x = (": "not valid Python",
    "return 1": "not valid Python",
    ("1 / 0", "raises-exception"): "after an error",
    ("lr = 3", "injected-parameters"): "override",
}


def test_every_cell_that_cannot_be_translated_is_listed(export):
    code, report = export([START, TRAIN, *REFUSED])
    assert code == 2 and not Path("train.py").exists()
    lines = report.splitlines()[1:-1]
    assert len(lines) == len(REFUSED), report
    for number, (line, reason) in enumerate(zip(lines, REFUSED.values()), 3):
        assert line.startswith(f"Cell {number} (") and reason in line


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["%%distributed --background\nloop()", "%ezpz_push lr"], "runs in the background"),
        (["%%distributed --background\nloop()", "%ezpz_cluster stop"], "runs in the background"),
        (["%ezpz_cluster stop", TRAIN], "after %ezpz_cluster stop"),
        (["1 + 1", "print(_)"], "`_`"),
        (
            ["def f(x: int): pass", "%%distributed\nfrom __future__ import annotations"],
            "annotations into text",
        ),
        (["%ezpz_auto on", "if x:\n    pass\nwhile y:\n    %ezpz_whos"], "automatic mode"),
        ([("a = 1", "parameters"), ("b = 1", "parameters")], "merge the two"),
    ],
)
def test_a_cell_is_refused_for_what_others_do(export, cells, reason):
    code, report = export([START, TRAIN, *cells])
    assert code == 2 and reason in report


def test_what_only_shows_something_is_left_out_and_named(export):
    cells = [
        "%pip install timm",
        START,
        "%%distributed --profile\nfrom __future__ import annotations\nif rank:\n    %whos\nmodel?",
        ("view = %ezpz_inspect model", "skip-export"),
        "%ezpz_whos\n%ezpz_metrics --plot\n%ezpz_cluster status",
    ]
    code, report = export(cells)
    assert code == 0
    for left_out in (
        "%pip install timm",
        "--profile",
        "%whos",
        "%pinfo model",
        "%ezpz_whos",
        "--plot",
        "status",
    ):
        assert left_out in report
    text = Path("train.py").read_text()
    assert ast.parse(text).body[0].module == "__future__"
    assert "get_ipython" not in text and "view" not in text


@pytest.mark.parametrize(
    ("kernel_code", "needs_kernel"),
    [
        ("lr = 0.1\nsizes = [1, 2 * lr]\nunused = f'{lr}'\n%ezpz_push lr sizes", False),
        ("lr = draw()\n%ezpz_push lr", True),
        ("lr = 0.1\n%ezpz_push lr\nlr = 0.2", True),
        ("lr = 0.1", True),
        ("device = 'cpu'", True),
        ("a = []\nlr = a\n%ezpz_push a\n%ezpz_push lr", True),
    ],
)
def test_only_constants_run_on_the_ranks_in_place_of_the_kernel(export, kernel_code, needs_kernel):
    assert export([START, kernel_code, "%%distributed\nprint(lr)"])[0] == 0
    assert ("in_kernel" in Path("train.py").read_text()) == needs_kernel


def test_the_scripts_own_names_give_way_to_the_notebooks(export):
    export([START, ("flags = 1", "parameters"), "%%distributed\nnotebook = 2"])
    assert "flags_ = notebook_.read_flags(flags=1)" in Path("train.py").read_text()


def test_only_an_unedited_export_is_replaced(export):
    script = Path("train.py")
    script.write_text("my work\n")
    assert "export did not write it" in export([START, TRAIN])[1] and script.read_text() == "my work\n"
    assert export([START, TRAIN], "--force")[0] == 0
    assert export([START, TRAIN + "\nnewer = 1"])[0] == 0 and "newer" in script.read_text()
    exported_text = script.read_text()
    for edited in (exported_text.replace("newer", "mine"), exported_text + "mine = 1\n"):
        script.write_text(edited)
        assert "has been edited" in export([START, TRAIN])[1] and script.read_text() == edited
    Path("link.py").symlink_to("train.ipynb")
    for name in ("train.ipynb", "link.py", ".", "missing/train.py", "random.py"):
        assert export([START, TRAIN], "--force", "-o", name)[0] == 2
    assert sorted(each.name for each in Path().iterdir()) == ["link.py", "train.ipynb", "train.py"]


PARAMETERS = """
lr: float = 1e-3  # a comment
steps, name = 100, "1e3"
warm_up = steps // 10
low = high = 0
extra: int
first, second = "ab"
if steps > 500:
    long = True
lr = 2 * lr
"""


@pytest.mark.parametrize(
    ("words", "changed"),
    [
        ("", {}),
        ("--steps 1000 --lr 1", {"steps": 1000, "warm_up": 100, "long": True, "lr": 2}),
        ("--warm-up 3 --name 5 --long false", {"warm_up": 3, "name": "5", "long": False}),
        ("--high [1,2] --second z --extra 1", {"high": [1, 2], "second": "z", "extra": 1}),
    ],
)
def test_a_flag_takes_the_place_of_its_default(monkeypatch, words, changed):
    defaults = {}
    exec(PARAMETERS, {}, defaults)
    code, literals = read_from_flags(PARAMETERS, "flags")
    monkeypatch.setattr(sys, "argv", ["train.py", *words.split()])
    flags = exported.read_flags(
        **{name: eval(text) if text else exported.COMPUTED for name, text in literals.items()}
    )
    values = {}
    exec(code, {"flags": flags}, values)
    assert values == {**defaults, **changed}
    assert sys.argv == ["train.py"]


@pytest.mark.parametrize("words", ["--lr fast", "--l 1", "--other 1"])
def test_a_bad_flag_is_refused(monkeypatch, words):
    monkeypatch.setattr(sys, "argv", ["train.py", *words.split()])
    with pytest.raises(SystemExit, match="2"):
        exported.read_flags(lr=0.1)


@given(st.text(st.sampled_from("a \n\t\\'\"#{é\f\r\u2028\0")))
def test_text_survives_quoting_indenting_and_commenting(text):
    for literal in (source.quoted(text), source.quoted_lines(text)):
        variables = {}
        exec(source.comment(text) + source.under("if True:", f"x = {literal}\n"), variables)
        assert variables["x"] == text
