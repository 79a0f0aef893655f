import os
import subprocess
import sys

import pytest

RACE = """
import os
from concurrent.futures import ThreadPoolExecutor
import torch.distributed as dist
from ezpz_nb.compat.store import compare_set, peek

server = dist.TCPStore("127.0.0.1", 0, 1, True)
stores = [dist.PrefixStore("p", dist.TCPStore("127.0.0.1", server.port)) for _ in range(4)]
with ThreadPoolExecutor(4) as pool:
    for key in map(str, range(50)):
        assert peek(stores[0], key) == ""
        (winner,) = set(pool.map(lambda rank: compare_set(stores[rank], key, "", f"rank {rank}"), range(4)))
        assert peek(stores[1], key) == winner == compare_set(stores[2], key, "wrong", "next")
        assert compare_set(stores[3], key, winner, "next") == "next"
os._exit(0)
"""


@pytest.mark.faults
def test_compare_set_has_one_winner_and_never_allocates_without_the_gil():
    environ = {**os.environ, "PYTHONMALLOC": "debug"}  # which ends the process at such an allocation
    done = subprocess.run(
        [sys.executable, "-c", RACE], env=environ, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr
