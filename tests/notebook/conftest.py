import pytest

from tests.support.kernel import Kernel


@pytest.fixture(scope="session")
def kernel_with_four_ranks(tmp_path_factory, private_state):
    kernel = Kernel(tmp_path_factory.mktemp("four"))
    kernel.run("%load_ext ezpz_nb")
    yield kernel
    kernel.close()


@pytest.fixture
def nb4(kernel_with_four_ranks):
    kernel_with_four_ranks.run("%ezpz_cluster start -n 4")
    return kernel_with_four_ranks
