"""The collectives on plain values, and creating and destroying the default group, on two ranks."""

import contextlib
import io
import os
import random
import threading
import time
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist

import ezpz_nb as ezpz
from tests.library.ranks import refusal
from tests.support.devices import BACKEND, deepspeed_runs

pytestmark = pytest.mark.accelerator


def _reductions():
    rank = ezpz.get_rank()
    tensor = torch.tensor([[1.0, 2.0]]).t() * (rank + 1)
    summed = ezpz.all_reduce(tensor)
    assert tensor.flatten().tolist() == [rank + 1, 2 * rank + 2], "the input must not change"
    array = ezpz.all_reduce(numpy.array([rank, 5]), "max")
    return [
        summed.tolist(),
        (type(array).__name__, array.tolist()),
        ezpz.all_reduce(2**60 + rank),
        ezpz.all_reduce(0.5 if rank else 0),  # the types differ by rank
        ezpz.all_reduce(rank, "mean"),
        ezpz.all_reduce((rank + 2, 3), "prod"),
        ezpz.all_reduce(rank == 1),
        ezpz.all_reduce(rank, dist.ReduceOp.MIN),
        "Unknown reduction" in refusal(ezpz.all_reduce, 1, "median"),
        "takes a number" in refusal(ezpz.all_reduce, "text"),
    ]


def test_all_reduce_preserves_kinds_and_digits(two):
    expected = [[[3.0], [6.0]], ("ndarray", [1, 5]), 2**61 + 1, 0.5, 0.5, (6, 9), 1, 0, True, True]
    assert two.same(_reductions) == expected


def _broadcasts():
    rank = ezpz.get_rank()
    return [
        ezpz.broadcast(f"from {rank}", root=1),
        ezpz.broadcast(lambda: rank + 7)(),
        refusal(ezpz.broadcast, threading.Lock())[:31],
        refusal(ezpz.broadcast, 1, root=2)[:18],
    ]


def test_broadcast(two):
    assert two.same(_broadcasts) == ["from 1", 7, "Rank 0 cannot broadcast a lock:", "There is no rank 2"]


def _async_barrier(flag):
    if ezpz.get_rank() == 1:
        while not flag.exists():
            time.sleep(0.01)
    handle = ezpz.barrier(async_op=True)
    pending = ezpz.get_rank() == 1 or not handle.is_completed()
    flag.touch()
    handle.wait()
    return pending


def test_barrier_returns_its_handle(two, tmp_path):
    assert two.same(_async_barrier, tmp_path / "go")


def _rank_zero_first(file):
    with ezpz.rank_zero_first():
        found = file.exists()
        time.sleep(0.05)
        file.touch()
    try:
        with ezpz.rank_zero_first():
            assert ezpz.get_rank() == 0
            raise OSError("disk full")
    except (OSError, ezpz.EzpzError) as error:
        return found, str(error)


def test_rank_zero_goes_first_and_its_failure_frees_the_others(two, tmp_path):
    assert two.run(_rank_zero_first, tmp_path / "cache") == [
        (False, "disk full"),
        (True, "Rank 0 failed in rank_zero_first, with OSError: disk full"),
    ]


def _draws(**sizes):
    ezpz.setup_torch(seed=3, **sizes)
    return torch.rand(()).item(), numpy.random.rand(), random.random()


def test_streams_follow_the_data_parallel_rank(two):
    first, second = two.run(_draws)
    assert all(a != b for a, b in zip(first, second))
    assert two.same(_draws, tensor_parallel_size=2) == first


def _again():
    ezpz.setup_torch(tensor_parallel_size=2)
    world, mesh = dist.group.WORLD, ezpz.get_device_mesh()
    if ezpz.get_rank() == 0:
        ezpz.setup_torch("ddp", port="1234")  # one rank alone: there must be no collective
    message = refusal(ezpz.setup_torch, tensor_parallel_size=3)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        ezpz.check()
    assert ("All 2 rank(s) answered." in output.getvalue()) == (ezpz.get_rank() == 0)
    return dist.group.WORLD is world, ezpz.get_device_mesh() is mesh, message[:55]


def test_setting_up_again_reuses_the_groups(two):
    assert two.same(_again) == (True, True, "tp 3 x pp 1 x cp 1 = 3 does not divide the world size 2")


def _reopened():
    from ezpz_nb.dist import world
    from tests.library import training

    before = training.train("deepspeed", range(2))
    ezpz.setup_torch(pipeline_parallel_size=2)
    if ezpz.get_rank() == 1:
        dist.destroy_process_group()
    world.reopen(1)
    peers = ezpz.all_reduce(1, group=ezpz.tp.get_pipeline_parallel_group())
    side = dist.TCPStore(*world.store_address(), is_master=False)
    side.set(f"side {ezpz.get_rank()}", "here")
    dist.destroy_process_group()
    dist.init_process_group(BACKEND)  # as a library that reads the standard variables would
    ezpz.setup_torch()
    return peers, side.get("side 1"), ezpz.all_reduce(1), training.train("deepspeed", range(2)) == before


@deepspeed_runs
def test_the_world_can_be_made_again(two):
    assert two.same(_reopened) == (2, b"here", 2, True)


def _getters_on_one_rank():
    if ezpz.get_rank() == 1:
        return None
    before = dict(os.environ), sorted(Path().iterdir())
    info = ezpz.get_dist_info()
    shape = tuple(ezpz.get_device_mesh().shape)
    assert (dict(os.environ), sorted(Path().iterdir())) == before
    return info["WORLD_SIZE_IN_USE"], info["DISTRIBUTED_BACKEND"], info["LAUNCH_CMD"], shape


def test_getters_need_no_other_rank(two):
    assert two.run(_getters_on_one_rank)[0] == (2, BACKEND, "ezpz-nb launch -n 2", (2, 1, 1, 1))


class _Attack:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def _with_a_wrong_key(folder):
    """Rank 0 stands for somebody who writes to the group's sockets, and lacks the key."""
    backend = ezpz.get_backend("ddp")
    backend.wrap(torch.nn.Linear(1, 1), lambda parameters: torch.optim.SGD(parameters, 0.1))
    torchs_own = ("gather_object", "all_gather_object", "scatter_object_list", "broadcast_object_list")
    with mock.patch.multiple(dist, **dict.fromkeys(torchs_own)):
        backend.load(backend.save(folder / "checkpoint"))
    calls = [
        lambda: ezpz.broadcast(_Attack(folder / "unpickled")),
        lambda: ezpz.all_gather(0),
        lambda: backend.save(folder / "checkpoint"),
    ]
    refused = []
    with mock.patch.object(ezpz.dist.world._state, "key", "another" if ezpz.get_rank() == 0 else ""):
        for call in calls:
            try:
                call()
            except ezpz.EzpzError as error:
                refused.append("wrong signature" in str(error))
    return refused


def test_nothing_is_unpickled_without_the_ranks_signature(two, tmp_path):
    assert two.run(_with_a_wrong_key, tmp_path) == [[True] * 2, [True] * 3]
    assert not (tmp_path / "unpickled").exists()
