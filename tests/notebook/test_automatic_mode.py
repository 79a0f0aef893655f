"""Automatic mode, which runs cells on the ranks with no `%%distributed` line."""

import pytest

from tests.notebook.helpers import completions


@pytest.fixture
def nb(own_kernel):
    """Automatic mode remembers the cells that ran in the notebook, so no other file may use this kernel."""
    own_kernel.run("%ezpz_cluster start -n 2")
    return own_kernel


def test_automatic_mode(nb):
    nb.run("where = 'notebook'\n%ezpz_auto on")
    try:
        assert nb.run("where = 'ranks'\nprint(world_size)").text == "[0-1] 2\n"
        assert nb.run("%%local\n%time x = 1\nwhere").text.endswith("'notebook'\n")
        assert nb.run("%%distributed --ranks 1\nwhere").text == "[1] 'ranks'\n"
        assert "line 2" in nb.fail("x = 1\n1 / 0").error
        assert "line 3" in nb.fail("%%local\nx = 1\n1 / 0").error
        assert "[0-1] 2" in nb.run("%%time\nprint(world_size)").text
        assert completions(nb, "local_ra") == ["local_rank"]
        assert nb.run("%ezpz_pull where\nwhere").text.endswith("\n'ranks'\n")
    finally:
        nb.run("%ezpz_auto off")
    assert nb.run("print(1)").text == "1\n"


@pytest.fixture
def automatic(nb):
    nb.run("%ezpz_auto on")
    yield nb
    nb.run("%ezpz_auto off")


def test_automatic_mode_divides_a_cell_with_one_of_our_magics(automatic):
    nb = automatic
    assert nb.run("mixed = rank + 1\nmixed\n%ezpz_pull mixed --all\nmixed").text.endswith(".\n[1, 2]\n")
    assert "[0-1] 2" in nb.run("%%time\nonly_there = 2\n%ezpz_cluster status\nprint(only_there)").text
    assert "not in the notebook" in nb.fail("%%local\nonly_there").error
    assert "line 4" in nb.fail("\nx = 1\n%ezpz_cluster status\n1 / 0").error
    assert completions(nb, "%ezpz_cluster status\nonly_th")[0].endswith("only_there")
    assert "Nothing ran" in nb.fail("only_there = 3\nif rank:\n    %ezpz_cluster status").error
    assert nb.run("only_there").text == "[0-1] 2\n"


def test_automatic_mode_says_which_code_stays_in_the_notebook(automatic):
    nb = automatic
    set_up = nb.run("import colorsys\n%load_ext ezpz_nb\n%ezpz_cluster start -n 2\n%ezpz_auto on")
    assert "runs in the notebook, not on the ranks: the cell sets up the ranks" in set_up.text
    assert nb.run("%%local\ncolorsys.__name__").text == "'colorsys'\n"
    nb.run("ezpz.log(height=7)")
    used = nb.run("df = %ezpz_metrics\nprint(int(df.height.iloc[-1]))")
    assert used.text.endswith("it shares `df` with %ezpz_metrics.\n7\n")
    assert completions(nb, "df = %ezpz_metrics\ndf.ilo")[0].endswith("df.iloc")


def test_automatic_mode_writes_and_sets_once(automatic, tmp_path):
    nb, file = automatic, tmp_path / "once"
    nb.run(f"%%writefile -a {file}\nline")
    nb.run(f"target = {str(file)!r}")
    nb.run("%%file -a {target}\nmore")
    assert file.read_text() == "line\nmore\n"
    assert nb.run("%env ONCE=yes\nimport os; print(os.environ['ONCE'])").text == "env: ONCE=yes\n[0-1] yes\n"
    assert nb.run("%%local\nimport os; os.environ.pop('ONCE')").text == "'yes'\n"
