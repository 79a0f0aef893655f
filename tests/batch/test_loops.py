"""Whether a cell that runs again on its snapshot goes on."""

import linecache
import sys
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb.batch import loops


class CutOff(Exception):
    pass


class Stateful:
    """A loader that goes on from its batch."""

    given = 0

    def state_dict(self):
        return {"given": self.given}

    def __iter__(self):
        while self.given < 100:
            self.given += 1
            yield self.given


def verdict_on(source, logs):
    """Run it until it has logged so often, and then again on the same variables."""
    linecache.cache["<cell>"] = (len(source), None, source.splitlines(keepends=True), "<cell>")
    places = []

    def log(step=None):
        frame = sys._getframe(1)
        outer = frame.f_back if frame.f_code.co_name != "<module>" else None
        places.append(
            loops.place_of(only(frame, outer and only(outer)), len(places) if step is None else step)
        )
        if len(places) >= logs:
            raise CutOff

    def only(frame, back=None):  # without this test's own frames
        names = ("f_code", "f_lineno", "f_globals", "f_locals")
        return types.SimpleNamespace(**{name: getattr(frame, name) for name in names}, f_back=back)

    variables = {"log": log, "step": 0, "epoch": 0, "left": 99, "data": list("abcde"), "loader": Stateful()}
    for _ in range(2):
        with pytest.raises(CutOff):
            exec(compile(source, "<cell>", "exec"), variables)
    return loops.what_is_repeated(places[0], *places[-2:])


GOING_ON = [
    "while step < 99:\n step += 1\n log(step)",
    "for x in (data * 99)[step:]:\n step += 1\n log(step)",
    "while left:\n left -= 1\n log()",
    "for i in range(step, 99):\n step = i + 1\n log(i)",
    "for i, x in enumerate(loader):\n step += 1\n log(step)",
    "for epoch in range(epoch, 9):\n for i, x in enumerate(loader):\n  log()",
]
STARTING_OVER = [
    "for step in range(99):\n log(step)",
    "for _ in range(99):\n log()",
    "step = 0\nwhile step < 99:\n step += 1\n log()",
    "for epoch in range(99):\n for i, x in enumerate(data):\n  step += 1\n  log(step)",
    "def train():\n for i in range(99):\n  log()\ntrain()",
    "def one():\n log()\nfor seed in (100, *range(99)):\n one()",
    "for a in range(1):\n log()\nfor b in range(99):\n log()",
    "list(map(log, range(99)))",
]


@given(st.sampled_from(GOING_ON), st.integers(1, 50))
def test_a_loop_that_goes_on_gets_no_word(source, logs):
    assert verdict_on(source, logs) == ""


@given(st.sampled_from(STARTING_OVER), st.integers(2, 50))
def test_a_loop_that_starts_over_is_caught_wherever_it_was_cut_off(source, logs):
    assert verdict_on(source, logs)


@pytest.mark.parametrize(
    "source, said",
    [
        ("for step in range(step, 99):\n log(step)", "step 7 is logged again"),
        ("for epoch in range(epoch, 9):\n for i, x in enumerate(data):\n  log()", "`i` is 0, and was 2"),
        ("while step < 99:\n for x in data:\n  step += 1\n  log(step)", "`data` begins its pass again"),
        ("while step < 99:\n for x in sorted(data):\n  step += 1\n  log(step)", "`sorted(data)` begins"),
        ("for step in range(step // 5 * 5, 99):\n log(step)", "`step` is 5, and was 7"),
    ],
)
def test_steps_or_batches_that_are_repeated_are_named(source, said):
    assert said in verdict_on(source, 8)
