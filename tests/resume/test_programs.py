"""Random programs are cut off in every iteration, and must leave the trace of an unbroken run."""

import os

import pytest

from ezpz_nb import Cluster
from ezpz_nb.protocol.errors import CellError
from tests.resume.programs import SET_UP, Program

SEEDS = range(int(os.environ.get("EZPZ_NB_TEST_PROGRAMS", 3)))
LONGEST_TRACE = 120


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("programs"))
        with Cluster(n=1) as cluster:
            cluster.run(SET_UP)
            yield cluster


def run_with_cuts(rank, text, places, between):
    rank.run(f"torch.due = set({places})")
    go_on, cuts = (lambda: rank.run(text)), 0
    while True:
        try:
            go_on()
            return rank.pull("trace"), cuts
        except CellError as error:
            assert error.ename == "KeyError" and "%ezpz_resume" in str(error), f"{error}\n{text}"
        assert cuts <= len(places), text
        between()
        go_on, cuts = rank.resume, cuts + 1


@pytest.mark.parametrize("way", ["in place", "through a snapshot", "too quick for marks"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_that_is_cut_off_leaves_the_unbroken_trace(rank, seed, way):
    is_quick = way == "too quick for marks"
    for attempt in range(100):
        text = Program(f"{seed} {way} {attempt}", has_cleanup=not is_quick).text
        rank.run(f"torch.pace, torch.due = {0 if is_quick else 3e-4}, set()")
        rank.run(text)
        unbroken = rank.pull("trace")
        if 10 < len(unbroken) < LONGEST_TRACE:
            break

    def between():
        rank.run("random.random(); _ = torch.rand(3)")
        if way == "through a snapshot":
            rank.save("cut")
            rank.restore("cut")

    places = range(len(unbroken))
    trace, cuts = run_with_cuts(rank, text, places[:: 4 if way == "through a snapshot" else 1], between)
    assert trace == unbroken, text
    for place in places[seed % 5 :: 5] if way != "through a snapshot" else ():
        trace, once = run_with_cuts(rank, text, [place], between)
        assert trace == unbroken, f"cut at {place}:\n{text}"
    assert cuts or way == "through a snapshot"
