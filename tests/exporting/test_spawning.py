"""A script that starts its own ranks with mp.spawn, on ranks that exist already."""

import socket
import subprocess
import sys

# The form of torch's DDP tutorial. Its workers are forked here, since those start sooner.
TUTORIAL = """
import os, sys
import torch.distributed as dist
import torch.multiprocessing as mp

def train(rank, world_size):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1])
    dist.init_process_group("gloo", rank=rank, world_size=world_size)

def prepare(index):
    if index == 1 and len(sys.argv) > 2:
        raise OSError("Address already in use, by a server of the worker's own")

if __name__ == "__main__":
    mp.start_processes(prepare, nprocs=2, start_method="fork")
    print("prepared")
    mp.start_processes(train, args=(2,), nprocs=2, start_method="fork")
"""


def test_under_launch(tmp_path):
    (tmp_path / "train.py").write_text(TUTORIAL)
    with socket.create_server(("127.0.0.1", 0)) as taken:  # as by the worker of a rank that came first
        command = [
            sys.executable,
            "-m",
            "ezpz_nb",
            "launch",
            "-n",
            "2",
            "train.py",
            str(taken.getsockname()[1]),
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "prepared" in done.stdout
    assert "Run it with plain `python`" in done.stderr and "EADDRINUSE" not in done.stderr


def test_under_run(nb, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TUTORIAL)
    assert "server of the worker's own" in nb.fail(f"%distributed %run {script} 0 fail").error
    assert "The workers of mp.spawn" in nb.fail(f"%distributed %run {script} 0").error
    script.write_text(TUTORIAL.replace('(2,), nprocs=2, start_method="fork"', "(2,), nprocs=1"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # One rank's worker gets the port and waits for a peer. The other's finds the port in use.
    cell = nb.send(f"%distributed %run {script} {port}")
    nb.wait_for_text(cell, "The workers of mp.spawn")
    nb.interrupt()
    assert "`!python`" in nb.finish(cell).text and "EADDRINUSE" not in cell.text
    nb.run("%distributed dist.barrier()")

    def is_port_free():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    nb.wait_until(is_port_free)
