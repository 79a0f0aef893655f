import pytest
from hypothesis import given
from hypothesis import strategies as st
from nbformat import v4

from ezpz_nb.batch.parameters import inject
from ezpz_nb.protocol.errors import UsageError

DEFAULTS = "lr: float = 0.1\nname, on = 'a', True\nsizes = [1]\npath = None"


def injected(source, *settings):
    tagged = v4.new_code_cell(source, metadata={"tags": ["parameters"]})
    notebook = v4.new_notebook(cells=[tagged, v4.new_code_cell("later")])
    notes = inject(notebook, settings)[1]
    assert [cell.source for cell in notebook.cells[::2]] == [source, "later"]
    return notebook.cells[1].source, notes


def value_of(setting):
    exec(injected(DEFAULTS, setting)[0], found := {})
    return found[setting.partition("=")[0]]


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
    "source, first, last",
    [
        ("# rates\n%%distributed --ranks 0\nlr = 1", "%%distributed --ranks 0", "lr = 2"),
        ("%%local\nlr = 1", "%%local", "lr = 2"),
        ("lr = n = 1\n%ezpz_push lr, n", "# Parameters", "%ezpz_push lr"),
    ],
)
def test_the_values_go_wherever_the_defaults_went(source, first, last):
    lines = injected(source, "lr=2")[0].splitlines()
    assert (lines[0], lines[-1]) == (first, last)


def test_a_default_that_is_computed_from_another_is_named():
    (note,) = injected("lr = 1\nend = lr / 10", "lr=2")[1]
    assert "`end` is computed" in note


@pytest.mark.parametrize(
    "source, setting, message",
    [
        (DEFAULTS, "lrr=1", "did you mean lr"),
        (DEFAULTS, "lr", "write it as NAME=VALUE"),
        (DEFAULTS, "lr=3e-4x", "is no Python value"),
        (DEFAULTS, "on=no", "is no Python value"),
        (DEFAULTS, "lr=__import__('os')", "is no Python value"),
        ("lr = (", "lr=1", "not valid Python"),
        ("lr = 1\n%ezpz_auto on", "lr=1", "move it to a cell of its own"),
        ("lr = 1\n%distributed x = 1", "lr=1", "move it to a cell of its own"),
    ],
)
def test_a_value_that_would_not_take_effect_is_refused(source, setting, message):
    with pytest.raises(UsageError, match=message):
        injected(source, setting)
