"""The ledger of a memory profile, what it makes of odd tensors, and its views."""

import gc
import random
import re
import weakref

import pytest
import torch

from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.engine import stacks
from ezpz_nb.profile.memory_recorder import MemoryRecorder
from ezpz_nb.profile.memory_result import MemoryProfile
from ezpz_nb.profile.tensors.ledger import MOST_PERIODS, Block, Ledger, Site
from ezpz_nb.protocol.errors import UsageError

needs_profile = pytest.mark.skipif(torch_version() < (2, 6), reason="--profile memory needs torch 2.6")


def record(work, **variables):
    with MemoryRecorder(variables, stacks.main_frames, stacks.describe_code) as recorder:
        work()
    return recorder.report()


def by_kind(blocks):
    return [sum(block.size for block in blocks if block.kind == kind) for kind in range(6)]


@pytest.mark.parametrize("seed", range(10))
def test_the_peak_and_the_timeline_are_those_of_a_full_record(seed):
    draw = random.Random(seed)
    ledger = Ledger(lambda: None)
    live, history, now = [], [], 0.0
    for _ in range(1500):
        action = draw.random()
        if action < 0.45 or not live:
            live.append(Block(draw.randrange(1, 1000), draw.randrange(5), Site(draw.randrange(5), "")))
            ledger.add(live[-1])
        elif action < 0.88:
            ledger.remove(live.pop(draw.randrange(len(live))))
        else:
            ledger.change_kind(draw.choice(live), draw.randrange(5))
        now += draw.expovariate(1000) * draw.choice([1, 1, 1, 50])
        ledger.sample(now, Site(0, ""))
        history.append((now, list(live)))

    def total(entry):
        return sum(block.size for block in entry[1])

    seconds, blocks = max(history, key=total)
    assert (ledger.peak_seconds, ledger.peak.sizes) == (seconds, by_kind(blocks))
    assert set(ledger.blocks_at_peak()) == set(blocks)
    timeline = ledger.timeline(now)
    assert MOST_PERIODS // 2 <= len(timeline) <= MOST_PERIODS
    for number, sizes in enumerate(timeline):
        during = [entry for entry in history if int(entry[0] / ledger.period) == number]
        before = [entry for entry in history if entry[0] < number * ledger.period][-1:]
        assert sizes == by_kind(max(during or before or [(0, [])], key=total)[1])


@needs_profile
def test_a_long_loop_takes_no_more_memory_than_a_short_one():
    net = torch.nn.Linear(4, 4)
    counts = []

    def work():
        for _ in range(2):
            for _ in range(300):
                torch.nn.MSELoss()(net(torch.ones(4)).detach(), torch.ones(4))
            counts.append(sum(type(each) in (Block, weakref.ref) for each in gc.get_objects()))

    record(work)
    assert counts[1] - counts[0] < 50


@needs_profile
def test_odd_tensors_are_counted_or_passed_over():
    lazy = torch.nn.LazyLinear(3)
    shared = torch.nn.Linear(500, 500, bias=False)

    def work():
        meta = torch.empty(10**12, device="meta") + 1
        sparse = torch.eye(50).to_sparse()
        lazy(sparse @ torch.ones(50, 5))
        torch.vmap(torch.func.grad(lambda x: x.sin().sum()))(torch.ones(3, 4))
        with torch.inference_mode():
            output = torch.nn.Sequential(shared, shared)(torch.ones(1000, 500))
        return meta, output[:10], output.view(-1)

    report = record(work, shared=shared)
    row = next(row for row in report["modules"] if row["name"].startswith(("shared", "Sequential")))
    assert row["at_peak"][0] == 500 * 500 * 4
    assert sum(report["peak"]) - report["start"] == pytest.approx(3 * 1000 * 500 * 4, rel=0.01)


@pytest.mark.skipif(torch_version() >= (2, 6), reason="needs an older torch")
def test_an_older_torch_is_refused():
    with pytest.raises(UsageError, match=r"needs torch 2\.6"):
        record(list)


@needs_profile
def test_many_ranks_stay_short_and_names_stay_text():
    model = torch.nn.ModuleDict({"<script>": torch.nn.Linear(3000, 3000)})
    report = record(lambda: model["<script>"](torch.ones(3000)), model=model)
    reports = {rank: {**report, "rank": rank} for rank in range(1000)}
    reports[700]["peak"] = [2 * size for size in report["peak"]]
    profile = MemoryProfile(reports)
    shown = profile._repr_mimebundle_()
    assert profile.rank == 700 and len(profile.ranks) == 1000
    assert "model.<script>" in shown["text/plain"] and len(shown["text/plain"].splitlines()) < 55
    assert "<script>" not in shown["text/html"] and len(re.findall("<details>", shown["text/html"])) == 7
