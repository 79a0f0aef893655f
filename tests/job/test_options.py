import argparse
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from ezpz_nb import UsageError
from ezpz_nb.job import LaunchOptions
from ezpz_nb.job.launch.environment import launcher_rank
from ezpz_nb.job.launch.options import add_launch_arguments, attach_launcher_args
from ezpz_nb.system.state_dir import new_run_dir


def parse(*words):
    parser = argparse.ArgumentParser()
    add_launch_arguments(parser)
    return LaunchOptions.from_args(parser.parse_args(attach_launcher_args(words)))


def test_flags_python_values_and_json_give_equal_options():
    flags = "-n 4 --hosts a,b --launcher Hydra --device CUDA --env B=x=y --env A= --launcher-args --no-vni"
    options = parse(*flags.split(), "--launcher-args=-x 'a b'")
    assert options == LaunchOptions(
        n=4,
        hosts=["a", "b"],
        launcher="mpich",
        device="cuda",
        env={"A": "", "B": "x=y"},
        launcher_args=("--no-vni", "-x", "a b"),
    )
    assert LaunchOptions(**json.loads(json.dumps(asdict(options)))) == options
    assert parse() == LaunchOptions()
    assert LaunchOptions(hostfile=Path("hosts")).hostfile == "hosts"


@pytest.mark.parametrize(
    "given, message",
    [
        ({"n": 0}, "-n takes a number of ranks from 1"),
        ({"n": 2.5}, "not 2.5"),
        ({"ppn": -1}, "--ppn takes"),
        ({"env": ["A"]}, "NAME=VALUE"),
        ({"env": ["A B=1"]}, "NAME=VALUE"),
        ({"launcher": "aprun"}, "choose from mpiexec, srun"),
        ({"device": "tpu"}, "choose from cpu, cuda"),
        ({"hosts": "a", "hostfile": "f"}, "not both"),
        ({"hosts": " , "}, "empty"),
        ({"hosts": "-a"}, "not a host name"),
        ({"launcher_args": "'open"}, "check its quotes"),
    ],
)
def test_a_mistake_gets_one_sentence(given, message):
    with pytest.raises(UsageError, match=message):
        LaunchOptions(**given)


def test_the_innermost_launcher_gives_the_rank():
    assert launcher_rank({"SLURM_PROCID": "1", "PALS_RANKID": "1", "PMI_RANK": "3"}) == 3
    assert launcher_rank({"SLURM_PROCID": "1", "OMPI_COMM_WORLD_RANK": "5"}) == 5
    assert launcher_rank({"EZPZ_NB_MPI": "0", "PMI_RANK": "0", "RANK": "2"}) == 2
    assert launcher_rank({}) is None


def test_run_folders_are_distinct_and_private():
    first, second = new_run_dir("test"), new_run_dir("test")
    assert first != second
    assert {folder.stat().st_mode & 0o777 for folder in (first, first.parent, first.parent.parent)} == {0o700}


def test_an_unwritable_home_names_the_remedy(site, monkeypatch):
    monkeypatch.setenv("EZPZ_NB_HOME", site.file("file", "") + "/home")
    with pytest.raises(UsageError, match="set EZPZ_NB_HOME"):
        new_run_dir("test")


def test_planning_loads_neither_torch_nor_mpi_and_writes_nothing(tmp_path):
    code = """if True:
        import sys
        from ezpz_nb.job import *
        assert plan_launch(LaunchOptions(n=2), ["true"], "run").world_size == 2
        print([name for name in sys.modules if name.startswith(("torch", "mpi4py"))])
    """
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr, list(tmp_path.iterdir())) == ("[]\n", "", [])
