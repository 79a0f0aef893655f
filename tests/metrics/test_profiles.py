"""Recording in one process, and comparing ranks from known reports."""

import argparse
import gzip
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ezpz_nb as ezpz
from ezpz_nb.compat import profiler as private
from ezpz_nb.compat.profiler import ProfilerEvent
from ezpz_nb.profile import operators, python_recorder
from ezpz_nb.profile.cell import CellProfiler
from ezpz_nb.profile.result import Profile
from ezpz_nb.protocol.profile import NO_KERNELS
from tests.metrics.helpers import eventually, picture_in


def event(name, start, length, thread=1, on_device=False, is_async=False, number=0, memory=0):
    """Times in seconds."""
    return ProfilerEvent(start * 1e6, length * 1e6, name, thread, on_device, is_async, number, 0, memory)


def report(rank, compute, collectives, seconds=10.0, **more):
    return {
        **{"kind": "torch", "rank": rank, "start": 100.0, "recorded": seconds, "seconds": seconds},
        **{"compute": [0, compute], "collectives": [0, collectives], "backward": 0.0, "synced": False},
        **{"ops": [], "work": {}, "tree": "", "traces": [], "notes": [], **more},
    }


def profile_of(*reports):
    return Profile({report["rank"]: report for report in reports})


def trace_events(path):
    return [
        each
        for each in json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
        if each["ph"] == "X"
    ]


def test_operators_match_torchs_own_table():
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    with private.quiet_torch(), torch.profiler.profile(with_flops=True, profile_memory=True) as theirs:
        for _ in range(3):
            model(torch.ones(16, 32)).sum().backward()
    ours = {op["name"]: op for op in operators.summarize(private.read_events(private.results_of(theirs)))}
    averages = {average.key: average for average in theirs.key_averages()}
    for name in ("aten::addmm", "aten::mm", "aten::linear", "aten::relu", "AddmmBackward0"):
        op, average = ours[name], averages[name]
        assert (op["calls"], op["flops"]) == (average.count, average.flops)
        assert op["total_seconds"] * 1e6 == pytest.approx(average.cpu_time_total, rel=0.01, abs=5)
        assert op["self_seconds"] * 1e6 == pytest.approx(average.self_cpu_time_total, rel=0.01, abs=10)
    assert ours["aten::addmm"]["flops"] == 3 * 2 * 16 * (32 * 64 + 64 * 4)
    assert ours["aten::addmm"]["memory_bytes"] == 3 * 4 * 16 * (64 + 4)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 15), st.integers(0, 5))))
def test_the_timeline_counts_overlaps_once_and_only_exposed_collectives(spans):
    events = [
        event("aten::mm", start, length) if computes else event("gloo:all_reduce", start, length, thread=2)
        for computes, start, length in spans
    ]
    seconds = [
        {second for each, start, length in spans if each == kind for second in range(start, start + length)}
        for kind in (True, False)
    ]
    compute, collectives = operators.timeline(events, 0, 20)
    assert (compute[-1], collectives[-1]) == pytest.approx((len(seconds[0]), len(seconds[1] - seconds[0])))


def test_collectives_that_overlap_do_not_take_longer_than_the_cell():
    (op,) = operators.summarize(
        [event("gloo:all_reduce", start, 3, start, is_async=True) for start in (1, 2)]
    )
    assert (op["calls"], op["self_seconds"], op["total_seconds"]) == (2, 4, 4)


def test_on_an_accelerator_the_devices_kernels_count():
    events = [
        event("aten::mm", 0, 0.1, number=7),
        event("aten::item", 1, 5, number=8),
        event("gemm", 1, 3, on_device=True, number=7),
        event("ncclDevKernel_AllReduce", 3, 3, thread=2, on_device=True),
    ]
    compute, collectives = operators.timeline(events, 0, 10)
    assert (compute[-1], collectives[-1]) == (3, 2)
    shown = profile_of(report(0, 3, 2, ops=operators.summarize(events)))
    assert shown.ops.loc[0, ["name", "device_seconds"]].tolist() == ["aten::mm", 3]
    assert "Device" in repr(shown)


def test_the_rank_that_never_waits_is_the_slowest():
    profile = profile_of(report(0, 3, 7), report(1, 3, 1), report(2, 3, 7))
    assert profile.slowest == 1
    assert "rank 1 is the slowest: a typical other rank waits 6 s for it, 60% of the time" in repr(profile)
    assert "outside torch's operators" in repr(profile)
    assert profile.ranks.values.tolist() == [[0, 10, 3, 0, 1, 6], [1, 10, 3, 6, 1, 0], [2, 10, 3, 0, 1, 6]]
    assert "is in torch's operators" in repr(profile_of(report(0, 9, 1), report(1, 3, 7)))


def test_nobody_is_blamed_for_jitter_or_for_a_slow_network():
    for profile in (
        profile_of(report(0, 8, 1.5), report(1, 8, 1)),
        profile_of(report(0, 1, 9), report(1, 1, 9)),
    ):
        assert profile.slowest is None and "No single rank" in repr(profile)
    one_waits = profile_of(report(0, 1, 0), report(1, 1, 0), report(2, 1, 0), report(3, 1, 8))
    assert one_waits.slowest is None and "Waiting for the rest: rank 3" in repr(one_waits)


def test_no_rank_is_blamed_when_the_devices_kernels_were_not_recorded():
    profile = profile_of(report(0, 3, 7, notes=[NO_KERNELS]), report(1, 3, 1, notes=[NO_KERNELS]))
    assert profile.slowest is None and "cannot tell whether a rank" in repr(profile)


def test_pythons_profile_finds_the_waiting_in_backward_only_if_the_ranks_met_there():
    def slowest(synced):
        spent = {0: 8.0, 1: 8.0, 2: 1.0}
        return profile_of(
            *(report(r, 10, 0, kind="python", backward=spent[r], synced=synced and r == 1) for r in spent)
        ).slowest

    assert (slowest(True), slowest(False)) == (2, None)


def test_a_rank_that_ends_late_is_the_slowest_without_any_collective():
    assert profile_of(report(0, 1, 0, seconds=1), report(1, 1, 0, seconds=5)).slowest == 1


def test_a_late_start_a_wrong_clock_or_a_shorter_recording_is_not_slowness():
    late = report(1, 8, 0, seconds=8, start=102.0)
    assert profile_of({**report(0, 0, 0), "collectives": [0] + [2] * 5}, late).slowest is None
    assert profile_of(report(0, 9, 1), report(1, 9, 1, start=9999.0)).slowest is None
    assert (
        profile_of(
            report(0, 2.5, 2.5, recorded=5, seconds=60), report(1, 5, 5, recorded=10, seconds=60)
        ).slowest
        is None
    )


def test_a_thousand_ranks_make_a_short_summary_that_includes_the_slow_one():
    profile = profile_of(*(report(rank, 3, 1 if rank == 700 else 7) for rank in range(1024)))
    html = profile._repr_mimebundle_()["text/html"]
    assert profile.slowest == 700 and len(profile.ranks) == 1024
    assert len(html) < 20_000 and ">rank 700<" in picture_in(html)


def test_a_failing_cell_gives_its_profile_with_names_as_text():
    with pytest.raises(ZeroDivisionError), CellProfiler("torch", Path("traces")) as profiler:  # noqa: SIM117
        with torch.profiler.record_function('<script>"x"'):
            torch.ones(4, 4) @ torch.ones(4, 4)
            raise ZeroDivisionError
    profile = Profile({0: json.loads(json.dumps(profiler.report()))})
    assert profile.ops.set_index("name").loc["aten::mm", ["calls", "flops"]].tolist() == [1, 128]
    assert {'<script>"x"', "aten::mm"} <= {each["name"] for each in trace_events(profile.trace_paths[0])}
    html = profile._repr_mimebundle_()["text/html"]
    assert "&lt;script&gt;" in html and "<script" not in html + picture_in(html)


@pytest.mark.parametrize("counter", ["torch's", "memory"])
def test_a_long_cell_stops_recording_and_goes_on(monkeypatch, counter):
    monkeypatch.setenv("EZPZ_NB_PROFILE_EVENTS", "2000")
    if counter == "memory":
        monkeypatch.setattr(private, "_BLOCK_COUNTER", "no such symbol")
    weight, deadline = torch.ones(2, requires_grad=True), time.monotonic() + 60
    with CellProfiler("torch", Path("traces")) as profiler:
        while torch.autograd._profiler_enabled() and time.monotonic() < deadline:
            with torch.profiler.record_function("step"):
                (weight * 2).sum().backward()
        assert not torch.autograd._profiler_enabled()
        torch.cos(weight)
    profile = Profile({0: profiler.report()})
    assert "aten::mul" in set(profile.ops["name"]) and "aten::cos" not in set(profile.ops["name"])
    assert "the first" in repr(profile) and "EZPZ_NB_PROFILE_EVENTS" in repr(profile)
    with CellProfiler("torch", Path("traces")) as again:
        torch.cos(weight)
    assert "aten::cos" in [op["name"] for op in again.report()["ops"]]
    assert again.report()["traces"] != profiler.report()["traces"]


def test_a_second_torch_profiler_is_refused():
    with (
        private.quiet_torch(),
        torch.profiler.profile(),
        pytest.raises(ezpz.EzpzError, match="Another torch"),
    ):
        CellProfiler("torch", Path("traces")).__enter__()


def test_an_unwritable_folder_costs_only_the_trace():
    Path("file").touch()
    with CellProfiler("torch", Path("file/traces")) as profiler:
        torch.ones(1)
    profile = Profile({0: profiler.report()})
    assert profile.trace_paths == [] and len(profile.ops) and "Cannot write a trace" in repr(profile)


def nap():
    time.sleep(0.05)


def test_pythons_call_tree_and_its_samples_do_not_pile_up():
    recorder = python_recorder.PythonRecorder(Path("traces"))
    recorder.start()
    samples = private.live_samples(recorder._profiler)
    nap()
    oldest = samples[0]
    eventually(lambda: nap() or samples[0] is not oldest)
    recorder.stop()
    profile = Profile({0: recorder.report()})
    functions = profile.ops.set_index("name")["total_seconds"]
    napped = functions[functions.index.str.startswith("nap (test_profiles.py")].item()
    assert " nap " in profile.tree and napped >= 0.05
    flames = [each["dur"] for each in trace_events(profile.trace_paths[0]) if each["name"].startswith("nap ")]
    assert np.sum(flames) / 1e6 == pytest.approx(napped, abs=0.01)


def test_the_flags_drive_the_schedule(capsys):
    parser = ezpz.add_profiling_args(argparse.ArgumentParser())
    flags = "--profile --pytorch-profiler-active 2 --pytorch-profiler-repeat 2 --acc-events"
    with ezpz.profiling_context_from_args(parser.parse_args(flags.split()), "out") as profiler:
        for _ in range(20):
            torch.ones(2).cos()
            profiler.step()
    assert profiler.profile.ops.set_index("name").loc["aten::cos", "calls"] == 4
    assert len(profiler.profile.trace_paths) == 2 and "Profile of rank 0" in capsys.readouterr().out
    with ezpz.profiling_context_from_args(parser.parse_args([]), "none") as profiler:
        profiler.step()
    assert profiler.profile is None and not Path("none").exists()
    with pytest.raises(ezpz.UsageError, match="distort"):
        ezpz.profiling_context_from_args(parser.parse_args(["--profile", "--pyinstrument-profiler"]))


def test_a_schedule_that_is_never_stepped_says_so(capsys):
    with ezpz.get_profiling_context(active=3):
        torch.ones(1)
    assert "Call step()" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"profiler_type": "nsys"}, {"active": 0}, {"wait": -1}, {"repeat": 1.5}])
def test_mistaken_options(options):
    with pytest.raises(ezpz.UsageError, match=next(iter(options))):
        ezpz.get_profiling_context(**options)
