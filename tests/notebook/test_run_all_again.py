"""A Run All in automatic mode, after one that failed before `%ezpz_auto off`."""

import pytest


def on_the_rank(kernel, name):
    return float(kernel.run(f"%%distributed\nprint({name})").text.split()[-1])


def run_all(kernel, cells, with_ids):
    """Return the text of the cell that failed, if one did."""
    for name, code in cells.items():
        cell = kernel.finish(kernel.send(code, cell_id=name if with_ids else None))
        if not cell.ok:
            return cell.text


@pytest.mark.parametrize("with_ids", [True, False])
def test_the_cells_above_automatic_mode_stay_in_the_notebook(new_kernel, with_ids):
    kernel = new_kernel()
    cells = {
        "config": "import math\nlr = 0.1",
        "start": "%load_ext ezpz_nb\n%ezpz_cluster start -n 1",
        "data": "size = 4",
        "push": "%ezpz_push lr size",
        "on": "%ezpz_auto on",
        "train": "result = lr * size + rank; typo",
        "off": "%ezpz_auto off",
    }
    assert "typo" in run_all(kernel, cells, with_ids)
    cells.update(config="import math\nlr = 0.5", data="size = 2 + 4", train="result = lr * size + rank; typo")
    assert "typo" in run_all(kernel, cells, with_ids)
    assert on_the_rank(kernel, "result") == 3

    # A new cell at the very top cannot be told from one that is meant for the ranks, so its push is refused.
    del cells["config"]
    assert "Nothing was pushed" in run_all(kernel, {"new": "lr = float('1')", **cells}, with_ids)
    assert on_the_rank(kernel, "lr") == 1
    cells["train"] = "result = lr * size + rank"
    assert run_all(kernel, {"new": "lr = float('1')", **cells}, with_ids) is None
    assert on_the_rank(kernel, "result") == 6
