"""The state of the random generators is read quickly, and is never stale."""

import random

import numpy

from ezpz_nb.dist import randomness


def test_numpys_state_is_the_present_one_after_any_draws():
    rng = random.Random(0)
    actions = [numpy.random.rand, numpy.random.randn, lambda: numpy.random.seed(1), lambda: None]
    for _ in range(500):
        rng.choice(actions)()
        found = randomness.get_state(portable=False, with_device=False)["numpy"]
        numpy.testing.assert_equal(found, numpy.random.get_state(legacy=False))
