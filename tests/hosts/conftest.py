import pytest

from tests.hosts.lab import Lab, why_unavailable


@pytest.fixture(scope="session")
def running_lab(private_state):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(running_lab):
    """The hosts, put back afterwards as they were."""
    yield running_lab
    running_lab.reset()
