"""Showing any rank of a profile, and how it differs from the rest."""

import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ezpz_nb as ezpz
from ezpz_nb.profile import exchange, operators, python_recorder
from ezpz_nb.profile.torch_recorder import make_report
from tests.metrics.helpers import picture_in
from tests.metrics.test_profiles import event, profile_of, report


def recorded(rank, events, seconds=10.0, **more):
    """As it comes from a rank."""
    return json.loads(json.dumps({**make_report(events, 0.0, seconds, seconds), "rank": rank, **more}))


def step(products, idle=0, start=0):
    """Ten seconds: a second for each product, `idle` in Python, and the rest in an all_reduce."""
    arrives = products + idle
    return [
        *(event("aten::mm", start + at, 1) for at in range(products)),
        event("c10d::allreduce_", start + arrives, 0),
        event("gloo:all_reduce", start + arrives, 10 - arrives, thread=2, is_async=True),
    ]


def extra(profile, rank):
    table = profile.differences_of(rank)
    return {name: seconds for name, seconds in zip(table["name"], table["extra_seconds"].round(3)) if seconds}


def html_of(profile):
    return profile._repr_mimebundle_()["text/html"]


def folded_ranks(profile):
    return [int(rank) for rank in re.findall(r"<summary[^>]*>\w+ of rank (\d+)", html_of(profile))]


@pytest.fixture
def profile():
    return profile_of(recorded(0, step(2)), recorded(1, step(6, idle=3)), recorded(2, step(2)))


def test_the_slow_ranks_operators_are_shown_with_what_costs_it_more(profile):
    assert profile.differences_of(1).fillna(0).values.tolist() == [
        ["aten::mm", 6, 2, 4, 6, 2],
        ["(outside operators)", 3, 0, 3, 0, 0],
    ]
    text = repr(profile)
    assert "Operator on rank 1" in text and "Operator on rank 0" not in text
    assert re.search(r"aten::mm +\+4 s +6 s +2 s +6 vs 2\n\(outside operators\) +\+3 s +3 s +0\n", text)
    unfolded, _, folded = html_of(profile).partition("<details>")
    assert "How rank 1 differs" in unfolded and "Operator on rank 1" in unfolded
    assert folded_ranks(profile) == [0, 2] and "Operator on rank 2" in folded


def test_any_rank_can_be_chosen(profile):
    chosen = profile.for_rank(2)
    for shown in (repr(chosen), html_of(chosen).partition("<details>")[0]):
        assert "Operator on rank 2" in shown and "How rank 2 differs" in shown
        assert "rank 1 is the slowest" in shown
    assert profile.for_rank(1).ops.equals(profile.ops_of(1))
    assert profile.rank == 0 and profile.ops.equals(profile.ops_of(0)) and "on rank 1" in repr(profile)
    for method in (profile.for_rank, profile.differences_of, profile.ops_of):
        with pytest.raises(ezpz.UsageError, match="Rank 3 was not profiled: choose from ranks 0-2"):
            method(3)


def test_with_no_slow_rank_nothing_is_compared_by_default():
    even = profile_of(recorded(0, step(5)), recorded(1, step(4, idle=1)))
    assert "differs" not in repr(even) and "Operator on rank 0" in repr(even) and folded_ranks(even) == [1]
    assert extra(even, 1) == {"(outside operators)": 1, "aten::mm": -1}
    alone = profile_of(recorded(0, step(5)))
    assert alone.differences_of(0).empty and "differs" not in repr(alone.for_rank(0))


def test_a_wait_inside_a_range_neither_hides_the_cause_nor_becomes_one():
    fast = [event("step", 0, 10), *step(2), event("_c10d_functional::wait_tensor", 3, 7)]
    fast.append(event("aten::copy_", 8, 1, thread=2))  # the collective's own
    profile = profile_of(recorded(0, fast), recorded(1, [event("step", 0, 10), *step(2, idle=7)]))
    assert extra(profile, 1) == {"step": 7} and extra(profile, 0) == {"step": -7}


@given(st.lists(st.tuples(st.sampled_from(["aten::mm", "load", "gloo:recv"]), st.integers(1, 3)), min_size=1))
def test_work_and_collectives_add_up_to_the_whole(pieces):
    events, now = [event("c10d::recv_", 0, 0)], 0
    for name, length in pieces:
        events.append(event(name, now, length))
        now += length
    events.append(event("step", 0, now + 1))
    work, (compute, collectives) = operators.work(events), operators.timeline(events, 0, now + 1)
    assert sum(work.values()) + collectives[-1] == pytest.approx(now + 1)
    assert (work.get("aten::mm", 0), work["step"]) == pytest.approx((compute[-1], 1))


def test_on_an_accelerator_kernels_count_and_waiting_for_them_does_not():
    def events(gemm):
        return [
            event("load", 0, 1, number=6),
            event("aten::mm", 1, 0.1, number=7),
            event("nccl:all_reduce", 1.1, 0.1, number=8),
            event("aten::item", 2, 8, number=9),
            event("gemm", 1, gemm, on_device=True, number=7),
            event("ncclDevKernel_AllReduce", 1 + gemm, 9 - gemm, thread=2, on_device=True, number=8),
        ]

    assert operators.work(events(2)) == {"aten::mm": 2, "load": 1}
    assert extra(profile_of(recorded(0, events(2)), recorded(1, events(8))), 1) == {"aten::mm": 6}


def test_a_longer_recording_is_not_more_work():
    steps = [each for start in (0, 10, 20) for each in step(4, start=start)]
    longer, shorter = recorded(0, steps, 30.0), recorded(1, step(9))
    profile = profile_of({**longer, "seconds": 60.0}, {**shorter, "seconds": 60.0})
    assert extra(profile, 1) == {"aten::mm": pytest.approx(5, abs=0.1)}
    assert "scaled" in repr(profile) and " vs " not in repr(profile)


def test_a_slower_device_shows_in_many_operators():
    def spread(rank, each):
        return report(rank, 100 * each, 10 - 100 * each, work={f"aten::op{at}": each for at in range(100)})

    text = repr(profile_of(spread(0, 0.05), spread(1, 0.09)))
    assert text.count("+40 ms") == 5 and re.search(r"\(everything else\) +\+3.8 s", text)


def test_pythons_functions_are_named_with_their_caller_and_waits_are_left_out():
    cell, load = "<cell>\0cell\x000", "load\0/home/me/data.py\x007"
    library = "/env/lib/site-packages/torch"
    stacks = {
        (cell, load, f"fetch\0{library}/utils/data.py\x001", "read\0<built-in>\x000"): 3.0,
        (cell, load): 1.0,
        (cell, f"barrier\0{library}/distributed/distributed_c10d.py\x001"): 2.0,
        (cell, "run_backward\0<built-in>\x000"): 4.0,
    }
    assert python_recorder._work(stacks) == {"read in load (data.py:7)": 3, "load (data.py:7)": 1}


def test_pythons_wait_in_backward_is_no_difference():
    def sampled(rank, loading):
        more = {"work": {"load": loading}, "tree": f"{loading} <load{rank}>", "synced": True}
        return report(rank, 10, 0, kind="python", backward=10 - loading, **more)

    profile = profile_of(sampled(0, 1), sampled(1, 1), sampled(2, 8))
    assert extra(profile, 2) == {"load": 7} and extra(profile, 0) == {"load": -3.5}
    assert "<load2>" in repr(profile) and "<load1>" in repr(profile.for_rank(1))
    assert profile.for_rank(1).tree == "1 <load1>"
    assert "&lt;load1&gt;" in html_of(profile).partition("<details>")[2]


def test_names_stay_text_in_the_comparison_and_in_folded_ranks():
    name = "</details><script>\x1b"
    profile = profile_of(*(recorded(r, [event(name, 1, 8 * r), *step(1, idle=8 * r)]) for r in range(2)))
    html = html_of(profile)
    assert html.count("&lt;/details&gt;&lt;script&gt;") == 3 and html.count("</details>") == 1
    assert "<script" not in html and "\x1b" not in html + repr(profile)


@pytest.mark.parametrize("kind", ["torch", "python"])
def test_a_thousand_ranks_make_bounded_output_and_each_can_be_reached(kind):
    names = [f"{at}{'x' * 300}" for at in range(100)]
    ops = [{**operators.empty_operator(name, 1), "self_seconds": 0.01} for name in names]
    more = {"kind": kind, "ops": ops, "tree": "\n".join(names[:80]) if kind == "python" else ""}
    work = dict.fromkeys(names, 0.01)
    reports = [report(rank, 1, 9, work=work, **more) for rank in range(1024)]
    reports[1::3] = [{**each, "collectives": [0, 1.5]} for each in reports[1::3]]  # almost as slow
    reports[700] = report(700, 9, 1, work={**work, "aten::mm": 8}, **more)
    profile = profile_of(*reports)
    assert profile.differences_of(700).loc[0, ["name", "extra_seconds"]].tolist() == ["aten::mm", 8]
    text, html = profile._repr_mimebundle_().values()
    assert "How rank 700 differs" in text and "Almost as slow: 340 ranks" in text
    assert len(text) < 16_000 and len(html) < 110_000 and html.count("<details>") == 15
    assert ".for_rank(N)" in html
    html = html_of(profile.for_rank(512))
    assert "on rank 512" in html and all(f">rank {rank}<" in picture_in(html) for rank in (512, 700))


def test_what_a_rank_sends_for_the_comparison_is_small():
    work = operators.work([event(f"{at}{'x' * 1000}", at, (at + 1) / 2000) for at in range(2000)])
    assert len(json.dumps(work)) < 25_000 and next(iter(work)).startswith("1999x")


def test_a_script_prints_the_slow_rank_and_saves_every_rank(monkeypatch, capsys):
    def gather(own, timeout):
        return {rank: recorded(rank, step(9 if rank == 1 else 2), traces=own["traces"]) for rank in range(3)}

    monkeypatch.setattr(exchange, "gather", gather)
    with ezpz.get_profiling_context(rank_zero_only=False, outdir="out"):
        torch.ones(1)
    printed, saved = capsys.readouterr().out, Path("out/rank0.txt").read_text(encoding="utf-8")
    assert "How rank 1 differs" in printed and re.findall(r"Operator on rank (\d)", printed) == ["1"]
    assert saved.startswith(printed) and re.findall(r"Operator on rank (\d)", saved) == list("1012")


SLOW_RANK_1 = """
import time
def read_batch():
    time.sleep(0.2 * rank)
for _ in range(3):
    with torch.profiler.record_function("step"):
        read_batch()
        if rank == 1:
            torch.ones(4).cumsum(0)
        torch.distributed.all_reduce(torch.ones(4, device=device))
"""


def test_real_ranks_show_what_slows_rank_1(nb):
    differences = "get_ipython().run_line_magic('ezpz_profile', '').differences_of(1)"
    for kind, cause, title in (("torch", "step", "Operator"), ("python", "sleep in read_batch", "Calls")):
        cell = nb.run(f"%%distributed --profile {kind}{SLOW_RANK_1}")
        assert re.search(rf"How rank 1 differs.*\n{cause} +\+", cell.text), cell.text
        unfolded, _, folded = cell.data("text/html")[0].partition("<details>")
        assert f"{title} on rank 1" in unfolded and f"{title} on rank 0" in folded
        names = nb.value(f"{differences}['name'].tolist()")
        assert not [name for name in names if re.search("all_?reduce", name)]
        assert kind == "python" or "aten::cumsum" in names
