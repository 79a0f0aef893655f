import pytest

from tests.library.ranks import Ranks


def _shared(size):
    @pytest.fixture(scope="package")
    def fixture(private_state):
        ranks = Ranks(size)
        yield ranks
        ranks.close()

    return fixture


two = _shared(2)
four = _shared(4)
