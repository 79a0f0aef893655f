"""For the tests of push and pull."""

import pytest

from tests.notebook.helpers import on_ranks

OWN = """shell = __import__('IPython').get_ipython()
standard = {*shell.user_ns_hidden, *'rank local_rank world_size device torch dist ezpz'.split()}
own = {name: shell.user_ns.pop(name) for name in [*shell.user_ns] if name[0] != '_' and name not in standard}"""


@pytest.fixture
def lab(nb):
    """A test meets no name of an earlier one and leaves none, on either side."""

    def on_both(then):
        code = f"exec({OWN + then!r}, {{}})"
        nb.run(code)
        on_ranks(nb, code)

    on_both("; shell.set_aside = own")
    yield nb
    on_both("; shell.user_ns.update(vars(shell).pop('set_aside'))")


def quietly(nb, code):
    assert nb.run(code).text == ""


def one_line(cell):
    (line,) = cell.text.splitlines()
    return line
