"""However ranks come and go, all take the same number of updates. Threads stand in for ranks."""

import random
import threading
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from ezpz_nb.engine.groups.agreement import Agreement
from ezpz_nb.engine.groups.gate import GroupAbandoned

pytestmark = pytest.mark.faults


def run(size, act, cell_ranks=None):
    """`act(rank, turn, voters)` comes before each vote, and returns True to end its rank. Count the updates."""
    store, team, taken = dist.HashStore(), frozenset(range(size)), [0] * size
    voters = [Agreement(store, SimpleNamespace(pending=False, check=lambda: None)) for _ in team]

    def rank_of(rank):
        try:
            while not act(rank, taken[rank], voters):
                voters[rank].reach(team)
                taken[rank] += 1
        except GroupAbandoned:
            pass

    for voter in voters:
        voter.begin(1, cell_ranks or team)
    threads = [threading.Thread(target=rank_of, args=(rank,), daemon=True) for rank in team]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert not any(thread.is_alive() for thread in threads)
    return taken


@pytest.mark.parametrize("seed", range(40))
def test_a_failure_or_a_stop_at_any_moment_leaves_all_level(seed):
    rng = random.Random(seed)
    size, last = rng.randint(2, 5), rng.randrange(6)
    culprit = rng.randrange(size)

    def act(rank, turn, voters):
        time.sleep(rng.random() ** 4 / 500)
        if (rank, turn) != (culprit, last):
            return False
        for voter in voters:
            voter.abandon(1, [rank])
        return seed % 2 == 0  # otherwise it still votes, as a rank that Stop has not reached does

    taken = run(size, act)
    assert len(set(taken)) == 1 and (taken[0] == last if seed % 2 == 0 else taken[0] >= last)


def test_a_waived_vote_lets_every_rank_go_its_own_way():
    def act(rank, turn, voters):
        if (rank, turn) == (1, 2):
            voters[0].waive(1)
        return turn == (5, 2)[rank]

    assert run(2, act) == [5, 2]


def test_a_cell_on_part_of_the_team_has_no_vote():
    assert run(2, lambda rank, turn, _: turn == (3, 0)[rank], cell_ranks=[0]) == [3, 0]
