import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import devices
from tests.support.kernel import Kernel

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Keep clusters, logs and saved jobs out of the user's home folder, and choose the ranks' device."""
    os.environ["EZPZ_NB_HOME"] = str(tmp_path_factory.mktemp("state"))
    # Saves at unforeseen moments would disturb the tests of other features. tests/safety turns them on.
    os.environ.setdefault("EZPZ_NB_AUTOSAVE", "0")
    os.environ.update(devices.variables())


@pytest.fixture(scope="session", autouse=True)
def touch_log(tmp_path_factory):
    """The file to which each process adds a line when it first touches a simulated device."""
    path = tmp_path_factory.mktemp("devices") / "touched"
    path.touch()
    os.environ["SIM_TOUCH_LOG"] = str(path)
    return path


@pytest.fixture(autouse=True)
def each_process_keeps_to_one_device(touch_log):
    earlier = len(touch_log.read_text().splitlines())
    yield
    touched = {}
    for number, line in enumerate(touch_log.read_text().splitlines()):
        pid, device = line.split()
        touched.setdefault(pid, []).append(device)
        assert number < earlier or len(touched[pid]) == 1, f"Process {pid} touched devices {touched[pid]}."


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory, private_state):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    kernel.run("%load_ext ezpz_nb")
    yield kernel
    kernel.close()


@pytest.fixture
def nb(shared_kernel):
    """A kernel with two healthy MPI ranks, shared by all tests that leave them so."""
    shared_kernel.cells.clear()
    shared_kernel.prompts.clear()
    if not shared_kernel.run("%ezpz_cluster start -n 2", check=False).ok:
        shared_kernel.run("%ezpz_cluster restart --reset-flags -n 2")
    return shared_kernel


@pytest.fixture(scope="module")
def new_ranks(shared_kernel):
    """Have `nb` start afresh for this file, without the models that other files have left on the ranks."""
    shared_kernel.run("%ezpz_cluster stop", check=False)


@pytest.fixture(scope="module")
def own_kernel(tmp_path_factory, private_state):
    """A kernel for the tests of one file, which start and break clusters in it."""
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("own"))) as kernel:
        kernel.run("%load_ext ezpz_nb")
        yield kernel


@pytest.fixture
def new_kernel(tmp_path):
    """Make kernels of a test's own, with the extension loaded."""
    kernels = []

    def make(**options):
        kernels.append(Kernel(tmp_path, **options))
        kernels[-1].run("%load_ext ezpz_nb")
        return kernels[-1]

    yield make
    for kernel in kernels:
        kernel.close()
