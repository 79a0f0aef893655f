import pytest

from tests.notebook.conftest import kernel_with_four_ranks, nb4  # noqa: F401
from tests.support import devices
from tests.support.kernel import Kernel


@pytest.fixture(scope="module")
def untouched_kernel(tmp_path_factory, private_state):
    """A kernel that finds the machine's first GPU as a user's would."""
    hide = [f"--unset={name}" for name in devices.variables() if name != "CUDA_VISIBLE_DEVICES"]
    kernel = Kernel(tmp_path_factory.mktemp("gpu"), env={"CUDA_VISIBLE_DEVICES": "0"}, prefix=["env", *hide])
    kernel.run("%load_ext ezpz_nb")
    yield kernel
    kernel.close()


@pytest.fixture
def one(untouched_kernel):
    untouched_kernel.run("%ezpz_cluster start", timeout=100)
    return untouched_kernel
