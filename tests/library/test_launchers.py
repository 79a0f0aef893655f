"""setup_torch in real scripts, under each launcher."""

import json
import socket
import sys

import pytest

from tests.library.ranks import run_command

SCRIPT = """
import json, os, sys
from dataclasses import asdict
import ezpz_nb as ezpz

seen = {"early": [ezpz.get_rank(), ezpz.get_world_size(), ezpz.get_local_rank()]}
seen["early imports"] = sorted({"torch", "mpi4py.MPI"} & set(sys.modules))
import psutil, torch, torch.distributed as dist

if "adopt" in sys.argv:
    dist.init_process_group("gloo")
    theirs = dist.group.WORLD
seen["returned"] = ezpz.setup_torch("DDP", seed=0, timeout="60")
seen["adopted"] = "adopt" in sys.argv and dist.group.WORLD is theirs
seen["slow imports"] = sorted({"torch._dynamo", "torch.distributed.tensor"} & set(sys.modules))
seen["placement"] = asdict(ezpz.dist.get_placement())
seen["env"] = {name: os.environ.get(name) for name in
    "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()}
listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
seen["store listens on"] = [each.ip for each in listening if str(each.port) == os.environ["MASTER_PORT"]]
seen["listens on"] = sorted({each.ip for each in listening})
seen["threads"] = torch.get_num_threads()
seen["draw"] = torch.rand(()).item()
seen["sums"] = [ezpz.all_reduce(1)]
ezpz.cleanup()
seen["cleaned"] = not dist.is_initialized()
seen["threads left"] = [psutil.Process(each.id).name() for each in psutil.Process().threads()]
seen["dict"] = ezpz.setup_torch_distributed()
seen["sums"].append(ezpz.all_reduce(1))
with open(f"{ezpz.get_rank()}.json", "w") as file:
    json.dump(seen, file)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
TWICE = 'RANK=1 LOCAL_RANK=1 "$@" & RANK=0 LOCAL_RANK=0 "$@" && wait $!'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def launch_of(name, folder):
    script, pair = [sys.executable, "script.py"], {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    address = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    return {
        "python": (script, {}),
        # Variables inherited from a parent that called setup_torch must not override the launcher's.
        "mpiexec": (["mpiexec", "-n", "2", *script], {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}),
        "torchrun": ([*TORCHRUN, f"--master-port={free_port()}", "script.py"], {"OMP_NUM_THREADS": "1"}),
        "file": (["sh", "-c", TWICE, "sh", *script], {**pair, "EZPZ_NB_RENDEZVOUS": str(folder / "meet")}),
        "adopt": (["sh", "-c", TWICE, "sh", *script, "adopt"], {**pair, **address}),
    }[name]


@pytest.fixture(scope="module", params=["python", "mpiexec", "torchrun", "file", "adopt"])
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "script.py").write_text(SCRIPT)
    argv, env = launch_of(request.param, folder)
    status, output = run_command(argv, folder, **env)
    assert status == 0, output
    ranks = [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
    assert len(ranks) == (1 if request.param == "python" else 2)
    return request.param, ranks, output, folder


def test_identity_and_standard_variables(launched):
    name, ranks, _, _ = launched
    size = len(ranks)
    for rank, seen in enumerate(ranks):
        place = seen["placement"]
        assert seen["early"] == [rank, size, rank]
        assert seen["returned"] == place["rank"] == place["local_rank"] == rank
        assert place["world_size"] == place["local_world_size"] == size
        assert (place["node_index"], place["num_nodes"], place["device"]) == (0, 1, "cpu")
        assert place["hosts"] == [place["host"]] == [socket.gethostname()]
        assert list(seen["env"].values())[:4] == [str(rank), str(rank), str(size), str(size)]
        assert seen["env"]["MASTER_PORT"] == ranks[0]["env"]["MASTER_PORT"]
        assert seen["adopted"] == (name == "adopt")


def test_cleanup_and_setting_up_again(launched):
    for rank, seen in enumerate(launched[1]):
        assert seen["cleaned"]
        # A gloo thread that still runs when Python exits can abort the process.
        assert seen["adopted"] or not [name for name in seen["threads left"] if "gloo" in name]
        assert seen["sums"] == [len(launched[1])] * 2
        assert seen["dict"] == {"world_size": len(launched[1]), "rank": rank, "local_rank": rank}


def test_it_is_light_and_silent(launched):
    name, ranks, output, folder = launched
    assert all(seen["early imports"] == seen["slow imports"] == [] for seen in ranks)
    assert output == "" or name in ("torchrun", "adopt"), output
    assert {file.suffix for file in folder.iterdir()} == {".py", ".json"}


def test_one_machine_stays_private_and_not_oversubscribed(launched):
    import psutil

    name, ranks, _, _ = launched
    assert sum(seen["threads"] for seen in ranks) <= max(len(ranks), psutil.cpu_count())
    if name not in ("torchrun", "adopt"):  # there the store is not ours
        assert ranks[0]["store listens on"] == ["127.0.0.1"]
    if name in ("python", "file"):  # MPI has sockets of its own
        assert all(seen["listens on"] == ["127.0.0.1"] for seen in ranks)


def test_seed_zero_gives_distinct_streams(launched):
    import torch

    draws = [seen["draw"] for seen in launched[1]]
    assert draws[0] == torch.rand((), generator=torch.Generator().manual_seed(0)).item()
    assert len(set(draws)) == len(draws)


def test_worlds_of_one_are_named(tmp_path):
    code = "import ezpz_nb; ezpz_nb.setup_torch()"
    status, output = run_command(
        [sys.executable, "-c", code], tmp_path, EZPZ_NB_MPI="1", EZPZ_NB_WORLD_SIZE="4"
    )
    assert status == 1
    assert "Started 4 processes, but each is rank 0 of 1" in output


@pytest.mark.parametrize("ending", ["raise KeyError('mine')", "raise SystemExit(3)"])
def test_one_failing_rank_ends_the_job(tmp_path, ending):
    (tmp_path / "script.py").write_text(
        "import ezpz_nb as ezpz, torch.distributed as dist\n"
        "rank = ezpz.setup_torch()\n"
        "ezpz.group_reference = dist.group.WORLD  # as a model that outlives the script would\n"
        f"if rank == 1: {ending}\n"
        "ezpz.barrier()\n"
    )
    status, output = run_command(["mpiexec", "-n", "2", sys.executable, "script.py"], tmp_path, timeout=45)
    assert status not in (0, "timed out"), output


def test_what_set_up_refuses_alone(tmp_path):
    code = """
import os, socket, ezpz_nb as ezpz
from tests.library.ranks import refusal
busy = socket.create_server(("127.0.0.1", 0))
print(refusal(ezpz.setup_torch, port=str(busy.getsockname()[1])))
os.environ.update(RANK="0", WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
print(refusal(ezpz.barrier))
print(refusal(ezpz.setup_torch))
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(busy.getsockname()[1]))
busy.close()
print(refusal(ezpz.setup_torch, timeout=0.3))
"""
    status, output = run_command([sys.executable, "-c", code], tmp_path)
    assert status == 0, output
    assert "Address already in use" in output
    assert "barrier needs a process group for its 3 ranks" in output
    assert "set MASTER_ADDR and MASTER_PORT" in output
    assert "ranks 1-2 of 3 did not call setup_torch within 0.3 s" in output
