"""What the kernel decides to copy, from made-up surveys."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ezpz_nb.recovery import plan, report
from tests.coordinator.simulation import part_view


def surveys_of(ranks):
    """Each rank is its first weights, its updates, and whether another was begun."""
    surveys = {}
    for rank, (start, updates, mid_update) in enumerate(ranks):
        now, before = f"{start}+{updates}", f"{start}+{updates - (not mid_update)}"
        view = part_view(
            ranks=f"0-{len(ranks) - 1}", updates=updates, mid_update=mid_update, baseline=str(start)
        )
        view.update(
            digest=f"{now} begun on {rank}" if mid_update else now,
            samples=[before, f"{now} begun" if mid_update else now],
        )
        surveys[rank] = {"cell": 1, "raised": False, "mid_iteration": False, "parts": {"optimizer": view}}
    return surveys


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("aaab"), st.integers(3, 5), st.booleans()), min_size=2, max_size=4),
    st.booleans(),
)
def test_replicas_end_equal_or_are_named_and_only_a_fault_is_ever_spread(ranks, all_ran):
    ran = range(len(ranks) - (not all_ran))
    copies = plan.copies(surveys_of(ranks), ran)
    for copy in copies:
        _, updates, mid_update = source = ranks[copy.source]
        assert all_ran and len({start for start, _, _ in ranks}) == 1 and not mid_update
        assert all(0 <= updates - other <= 1 for _, other, _ in ranks)
        ranks = [source if rank in copy.targets else own for rank, own in enumerate(ranks)]
        assert len(set(ranks)) == 1
    sound = len(set(ranks)) == 1 and not ranks[0][2]
    assert bool(report.describe(copies, surveys_of(ranks), ran)) == (bool(copies) or not sound)


def test_the_source_has_finished_the_most_steps_and_begun_no_other():
    (copy,) = plan.copies(surveys_of([("a", 4, True), ("a", 4, False), ("a", 5, False)]), range(3))
    assert (copy.source, copy.targets) == (2, [0, 1])


def test_replicas_of_another_structure_are_not_copied():
    surveys = surveys_of([("a", 4, False), ("a", 5, False)])
    surveys[0]["parts"]["optimizer"]["structure"] = "another"
    assert plan.copies(surveys, range(2)) == []
