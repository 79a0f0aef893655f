"""Where automatic mode puts each part of a cell, with no kernel."""

import pytest

from ezpz_nb.notebook.frontend.placement import plan_cell


@pytest.mark.parametrize(
    ("code", "places"),
    [
        ("text = '''\n%ezpz_cluster stop\n'''", "ranks"),
        ("%pip install x", "notebook"),
        ("pip install x", "notebook"),
        ("%conda install x\nimport x", "notebook, ranks"),
        ("!pip -q install x\n!python -m pip install y\n!uv pip install z", "notebook, notebook, notebook"),
        ("%%capture\n!pip install x", "notebook"),
        ("%%file a.py\n%ezpz_cluster stop", "notebook"),
        ("%%writefile {name}\ntext", "rank 0"),
        ("import sys\n!{sys.executable} -m pip install x", "ranks, rank 0"),
        ("if local_rank == 0:\n    !pip install x", "ranks"),
        ("%%bash\npip install x", "ranks"),
        ("!pip list\n!hostname\n%env RANK\n%env A={rank}", "ranks"),
        ("%load_ext autoreload\n%autoreload 2\n%cd ..\nimport x", "notebook, notebook, notebook, ranks"),
        ("model = train()\n%ezpz_pull model\nsave(model)", "ranks, notebook, notebook"),
        ("%ezpz_pull loss --rank 1\nprint(rank)", "notebook, ranks"),
        ("lr = 1\n%ezpz_push lr\ntrain(lr)", "notebook, notebook, ranks"),
        ("for lr in (1, 2):\n    %ezpz_push lr\n    %distributed train(lr)", "notebook"),
        ("n = 4\n%ezpz_cluster restart -n $n", "notebook, notebook"),
        ("x = 1\n%ezpz_auto off\ny = 2", "ranks, notebook, notebook"),
    ],
)
def test_places(code, places):
    plan = plan_cell(code)
    assert ", ".join(piece.place for piece in plan.pieces) == places and not plan.refusal
