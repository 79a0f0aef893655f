"""A real kernel on one machine, with the launchers that tests/notebook does not use."""

import shutil

import pytest

from tests.hosts.notebook import assert_children_are_alone, count_ranks
from tests.notebook.forking import assert_forked_ranks_are_like_plain_ones
from tests.support.kernel import Kernel


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    kernel.run("%load_ext ezpz_nb")
    yield kernel
    kernel.close()


def assert_survivors_stay(kernel):
    assert "rank 1" in kernel.fail("%distributed --ranks 1 import os; os._exit(3)").error.lower()
    assert "alive" in kernel.run("%distributed --ranks 0 import time; time.sleep(2); print('alive')").text


@pytest.mark.skipif(not shutil.which("mpiexec.openmpi"), reason="needs Debian's openmpi-bin")
def test_open_mpi(kernel):
    kernel.run("%ezpz_cluster start -n 3 --launcher openmpi")
    assert count_ranks(kernel) == "3"
    assert "Open MPI" in kernel.run("%distributed from mpi4py import MPI; print(MPI.get_vendor())").text
    assert_children_are_alone(kernel)
    assert_survivors_stay(kernel)


def test_no_mpi(kernel, tmp_path):
    kernel.run(f"%env MPI4PY_LIBMPI={tmp_path / 'absent.so'}")
    assert "No MPI found" in kernel.run("%ezpz_cluster start").text
    assert count_ranks(kernel) == "2"
    assert_survivors_stay(kernel)


@pytest.mark.restarts
@pytest.mark.skipif(not shutil.which("mpiexec.openmpi"), reason="needs Debian's openmpi-bin")
def test_a_forked_rank_is_like_a_plain_one_under_open_mpi(kernel):
    assert_forked_ranks_are_like_plain_ones(kernel, "-n 2 --launcher openmpi")
