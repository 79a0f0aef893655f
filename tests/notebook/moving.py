"""For the tests of push and pull."""

import pytest

from tests.notebook.helpers import on_ranks


@pytest.fixture
def lab(nb):
    """The names that a test makes are gone after it, on both sides."""
    remember = "_names = {*globals(), '_names'}"
    forget = "for _name in [n for n in globals() if n not in _names and n[0] != '_']: del globals()[_name]"
    nb.run(f"{remember}\n%distributed {remember}")
    yield nb
    nb.run(forget)
    on_ranks(nb, forget)


def quietly(nb, code):
    assert nb.run(code).text == ""


def one_line(cell):
    (line,) = cell.text.splitlines()
    return line
