"""What an editor or mypy knows of the package, and that the same names are there at run time."""

import ast
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ezpz_nb

PACKAGE = Path(ezpz_nb.__file__).parent
TYPES = {
    "ezpz.get_rank()": "int",
    "ezpz.__version__": "str",
    "ezpz.History().update({})": "str",
    "ezpz.Cluster().world_size": "int",
    "ezpz.get_backend().step()": "bool",
    "ezpz.compute_mfu(1, 1)": "float | None",
    "ezpz.CellError('').ename": "str",
    "ezpz.dist.get_placement().host": "str",
    "ezpz.distributed.setup_torch()": "int",
    "ezpz.tp.get_tensor_parallel_ranks()": "list[int]",
    "ezpz.job.LaunchOptions().n": "int | None",
    "ezpz.examples.fsdp.main()": "int",
    "ezpz.test_dist.run().outdir.name": "str",
    "get_world_size()": "int",
}
PLACES = ["", ".dist", ".distributed", ".tp", ".history", ".profile", ".backends", ".job", ".examples"]


@pytest.mark.parametrize("stub", sorted(PACKAGE.rglob("__init__.pyi")), ids=lambda stub: stub.parent.name)
def test_every_name_in_a_stub_is_the_same_at_run_time(stub):
    package = importlib.import_module(".".join(stub.parent.relative_to(PACKAGE.parent).parts))
    imports = [node for node in ast.parse(stub.read_text()).body if isinstance(node, ast.ImportFrom)]
    promised = {alias.name: node.module for node in imports for alias in node.names}
    assert set(dir(package)) - {"__version__"} == set(promised)
    for name, module in promised.items():
        assert getattr(package, name) is getattr(importlib.import_module(module), name)
    with pytest.raises(AttributeError, match=f"'{package.__name__}' has no attribute 'get_rnak'"):
        _ = package.get_rnak


def test_importing_the_packages_loads_nothing_that_they_export():
    code = "import sys, ezpz_nb.dist, ezpz_nb.examples, ezpz_nb.job; print(*{m.__name__ for m in sys.modules.values()})"
    loaded = subprocess.check_output(
        [sys.executable, "-S", "-c", code], cwd=PACKAGE.parent, text=True
    ).split()
    ours = {name for name in loaded if name.startswith("ezpz_nb.")}
    assert ours == {"ezpz_nb.dist", "ezpz_nb.examples", "ezpz_nb.job"}
    assert not {"typing", "ast", "inspect"} & set(loaded)


def test_mypy_knows_the_types_and_refuses_a_misspelt_name(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import ezpz_nb as ezpz", "from ezpz_nb import *"]
    lines += [f"reveal_type({expression})" for expression in TYPES]
    mistakes = [f"ezpz{place}.get_rnak()" for place in PLACES] + ["ezpz.seed_everything('zero')"]
    lines += mistakes
    (tmp_path / "program.py").write_text("\n".join(lines))
    # On PYTHONPATH the package counts as installed, and needs py.typed. torch alone would take 20 s to read.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\ncache_dir = /dev/null\n"
        "[mypy-torch.*,numpy.*,pandas.*,IPython.*,ipyparallel.*,zmq.*,jupyter_client.*,traitlets.*,anywidget.*,xarray.*,pyinstrument.*,mpi4py.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    output = subprocess.run(
        [sys.executable, "-m", "mypy", "program.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(PACKAGE.parent)},
        capture_output=True,
        text=True,
    ).stdout.replace("builtins.", "")
    assert dict(zip(TYPES, re.findall(r'Revealed type is "(.*)"', output))) == TYPES, output
    refused = [lines[int(number) - 1] for number in re.findall(r"^program.py:(\d+): error", output, re.M)]
    assert refused == mistakes, output
