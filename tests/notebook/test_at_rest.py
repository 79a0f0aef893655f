"""When groups may be closed: at once if the ranks are at rest, and never while data moves."""

import itertools
import math
from types import SimpleNamespace

import pytest

from ezpz_nb.session.faults.unblock import QUIET_SECONDS, Unblocker
from ezpz_nb.session.ranks.event_log import EventLog
from ezpz_nb.session.ranks.state import ClusterState

IDLE = {"refusal": "", "call": "", "traffic": 0, "at_rest": 0.0}
IDLE |= dict.fromkeys(("updating", "asynchronous", "unsettled"), False)


def seconds_until_closed(changing):
    """Rank 0 waits for rank 1, which has left the cell. `changing(now)` gives fields of rank 0's probe."""
    told = []

    def ask(*_):
        probes = {0: {**IDLE, "counts": {"a": 1}, **changing(now)}, 1: {**IDLE, "counts": {"a": 0}}}
        return SimpleNamespace(waiting=(), values=probes)

    ranks = SimpleNamespace(
        ask=ask, tell=lambda *_: told.append(1), state=ClusterState(size=2), log=EventLog()
    )
    unblocker = Unblocker(ranks, cell=1)
    for now in itertools.takewhile(lambda now: now < 10, itertools.count(0, 0.002)):
        unblocker.tick(now, {0}, stopping=False, died=False)
        if told:
            return now
    return math.inf


@pytest.mark.parametrize(
    "changing, least, most",
    [
        (lambda now: {}, 0, 0.02),
        (lambda now: {"at_rest": now / 1000}, 0, 0.02),  # signals wake it
        (lambda now: {"at_rest": now}, QUIET_SECONDS, 0.3),  # it computes
        (lambda now: {"at_rest": None}, QUIET_SECONDS, 0.3),
        (lambda now: {"at_rest": None, "traffic": int(1e6 * min(now, 1))}, 1, 1.4),
        (lambda now: {"at_rest": None, "traffic": int(1e6 * now)}, 5, 5.3),
    ],
)
def test_groups_are_closed_as_soon_as_it_is_safe(changing, least, most):
    assert least <= seconds_until_closed(changing) <= most
