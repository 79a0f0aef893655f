import pytest
from hypothesis import given
from hypothesis import strategies as st
from nbformat import v4

from ezpz_nb.batch.parameters import defaults_in, inject
from ezpz_nb.protocol.errors import UsageError

DEFAULTS = "lr: float = 0.1\nname, on = 'a', True\nsizes = [1]\npath = None"


def injected(source, *settings):
    tagged = v4.new_code_cell(source, metadata={"tags": ["parameters"]})
    papermills = v4.new_code_cell("lr = 9", metadata={"tags": ["injected-parameters"]})
    notebook = v4.new_notebook(cells=[tagged, papermills, v4.new_code_cell("later")])
    inject(notebook, settings)
    assert [cell.source for cell in notebook.cells[1:]] == ["later"]
    return notebook.cells[0].source


def variables_of(source, *settings):
    exec(injected(source, *settings), found := {})
    return found


def value_of(setting):
    return variables_of(DEFAULTS, setting)[setting.partition("=")[0]]


@pytest.mark.parametrize(
    "setting, value",
    [("lr=3e-4", 3e-4), ("lr=007", 7), ("lr=-inf", float("-inf")), ("lr=None", None), ("lr='auto'", "auto")]
    + [("name=1e3", "1e3"), ("name=a=b", "a=b"), ("name=", ""), ("on=false", False), ("sizes=1,2", (1, 2))]
    + [("sizes=[1,\n 2] # two", [1, 2]), ("path=/data/x", "/data/x"), ("path=5", 5)],
)
def test_a_value_gets_the_type_that_was_meant(setting, value):
    assert repr(value_of(setting)) == repr(value)


@given(st.text().filter(lambda text: "None" not in text and not set(text) & set("'\"")))
def test_text_stays_text(text):
    assert value_of(f"name={text}") == text


@pytest.mark.parametrize(
    "source, expected",
    [
        (
            "# rates\n%%distributed --ranks 0\n\nlr = 1  # é",
            "# rates\n%%distributed --ranks 0\n\nlr = 2  # é",
        ),
        ("%%local\r\n  s = 'é'; lr = 1\r\n", "%%local\ns = 'é'; lr = 2"),
        ("lr = n = 1\n%ezpz_push lr, n", "lr = n = 1; lr = 2\n%ezpz_push lr, n"),
        ("!ls\nlr = %env LR\n%ezpz_auto on", "!ls\nlr = 2\n%ezpz_auto on"),
    ],
)
def test_the_value_takes_the_place_of_the_default(source, expected):
    assert injected(source, "lr=2") == expected


@pytest.mark.parametrize(
    "source, lr, end",
    [
        ("lr = 1\nend = lr / 10", 20, 2),
        ("lr: float = (\n 1 +\n 0\n); end = f'run-{lr}'", 20, "run-20"),
        ("a, lr = 1, 2\nend = {'lr': lr, 'a': a}", 20, {"lr": 20, "a": 1}),
        ("a, lr = range(2)\nend = a + lr", 20, 20),
        ("lr = end = 1", 20, 1),
        ("lr: float\nend = lr", 20, 20),
        ("lr = 1\nlr = 2 * lr\nlr *= 2\nend = lr", 80, 80),
        ("lr = 1\nif lr:\n    lr = 3; end = lr + 1", 20, 21),
        ("if False: lr = 1\nend = lr", 20, 20),
        ("import os\nlr = float(os.environ['NOT_SET'])\nend = -lr", 20, -20),
        (
            "lr = 1\nclass Config:\n    lr = 5\n    rate = globals()['lr']\nend = Config.lr, Config.rate",
            20,
            (5, 20),
        ),
    ],
)
def test_what_the_cell_computes_follows_the_new_value(source, lr, end):
    found = variables_of(source, "lr=20")
    assert (found["lr"], found["end"]) == (lr, end)


def test_several_values_in_one_statement():
    found = variables_of("a, b, c = 1, [2,\n 2], 3\nend = a, b, c", "a=(4, 5)", "b=[6]", "c=-7")
    assert found["end"] == ((4, 5), [6], -7)


@pytest.mark.parametrize(
    "source, setting, message",
    [
        (DEFAULTS, "lrr=1", "did you mean lr"),
        (DEFAULTS, "lr", "write it as NAME=VALUE"),
        (DEFAULTS, "lr=3e-4x", "is no Python value"),
        (DEFAULTS, "on=no", "is no Python value"),
        (DEFAULTS, "lr=__import__('os')", "is no Python value"),
        ("lr = (", "lr=1", "not valid Python"),
        ("%distributed lr = 1", "lr=1", "does not assign"),
        ("!ls \\\n  -l\nlr = 1", "lr=1", "a magic of several lines"),
    ],
)
def test_a_value_that_would_not_take_effect_is_refused(source, setting, message):
    with pytest.raises(UsageError, match=message):
        injected(source, setting)


@pytest.mark.parametrize(
    "source, expected",
    [
        (DEFAULTS, {"lr": "0.1", "name": "'a'", "on": "True", "sizes": "[1]", "path": "None"}),
        ("%%distributed\nlr = 1\nlr = 2\nleast = lr / 4", {"lr": "2", "least": "lr / 4"}),
        ("size = 1\nif big:\n    size = 2", {"size": "1 or 2"}),
        ("this is not Python", {}),
    ],
)
def test_the_defaults_are_read_for_the_list_of_runs(source, expected):
    cells = [v4.new_code_cell(source, metadata={"tags": ["parameters"]}), v4.new_code_cell("other = 1")]
    assert defaults_in(v4.new_notebook(cells=cells)) == expected
