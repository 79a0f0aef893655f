"""Metrics and profiles of scripts, on real ranks."""

import gzip
import json
import math
import signal

import numpy as np
import pandas as pd
import pytest

import ezpz_nb as ezpz
from ezpz_nb.job.hosts.network import free_port
from tests.metrics.helpers import launch

SCRIPT = """
    import json, time
    import numpy as np, torch, torch.distributed as dist
    import ezpz_nb as ezpz

    rank = ezpz.setup_torch()
    facts = {}
    known = np.random.default_rng(0).normal(5, 2, (3, 200))

    def collectives():
        return dist.group.WORLD._get_sequence_number_for_group()

    if rank == 0:
        ezpz.History(name="alone").update({"only": 1})
        time.sleep(0.7)  # the other ranks' rows get there first
    before = collectives()
    history = ezpz.History(report_dir="known", config={"lr": 0.1})
    for step in range(200):
        history.update({"x": torch.tensor(known[rank, step])}, step=step)
        if step % (rank + 1) == 0:
            history.update({"uneven": rank, f"of{rank}": step}, step=step)
    history.update({"bad": float("nan") if rank else 1.0}, step=10 - rank)
    facts["collectives"] = collectives() - before
    dist.barrier()
    if rank == 0:
        history.finalize()
    facts["ranks seen"] = sorted(set(history.to_dataframe(per_rank=True)["rank"]))

    before = collectives()
    fused = ezpz.History(distributed_history=True, name="fused")
    facts["fused"] = fused.update({"iter": 3, "loss": rank + 1, "same": 0.1})
    facts["fused collectives"] = collectives() - before
    facts["fused, other keys"] = fused.update({f"key{rank}": 1, **({"more": 2} if rank else {})})

    local = ezpz.History(distributed_history=False, name="local")
    local.update({"x": rank})
    facts["local"] = local.to_dataframe()["x/max"].tolist()

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))

    def train(profiler, steps):
        for _ in range(steps):
            time.sleep(0.15 * (rank == 2))
            model(torch.ones(8, 32)).sum().backward()
            profiler.step()

    train(ezpz.profiling_context_from_args(None), 2)
    for name, options in {
        "whole": {},
        "scheduled": dict(wait=0, warmup=1, active=2, repeat=2, acc_events=True),
        "python": dict(profiler_type="pyinstrument"),
    }.items():
        with ezpz.get_profiling_context(rank_zero_only=False, outdir=name, **options) as profiler:
            dist.barrier()
            train(profiler, 6)
        facts[name] = profiler.profile.slowest
    with ezpz.get_profiling_context(outdir="zero") as profiler:
        train(profiler, 1)

    json.dump(facts, open(f"facts{rank}.json", "w"))
    ezpz.cleanup()
    for step in range(50):  # rank 0 is done long before rank 2, and nobody flushes
        time.sleep(0.01 * rank)
        ezpz.log(last=rank)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    ends = launch(SCRIPT, folder, ranks=3)
    assert [end.returncode for end in ends] == [0, 0, 0], [end.stderr for end in ends]
    facts = [json.loads((folder / f"facts{rank}.json").read_text()) for rank in range(3)]
    return folder, ends, facts


def runs(folder):
    loaded = [ezpz.History.load(path) for path in folder.glob("outputs/runs/*")]
    return {run.name: run for run in loaded}


def test_finalize_on_rank_0_alone_has_numpys_statistics(job):
    table = pd.read_csv(job[0] / "known/metrics.csv")
    known = np.random.default_rng(0).normal(5, 2, (3, 200))
    np.testing.assert_allclose(table["x"], known[0], rtol=1e-13)
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(table[f"x/{name}"], getattr(np, name)(known, axis=0), rtol=1e-12)


def test_ranks_may_log_different_keys_at_different_rates(job):
    table = pd.read_csv(job[0] / "known/metrics.csv")
    assert table["uneven/mean"][:7].tolist() == [1, 0, 0.5, 1, 0.5, 0, 1]
    assert table["of2"].dropna().tolist() == list(range(0, 200, 3))
    assert "only" not in table


def test_the_default_enters_no_collective_and_the_fused_form_one(job):
    for rank, facts in enumerate(job[2]):
        assert (facts["collectives"], facts["fused collectives"]) == (0, 1)
        assert facts["fused"] == "iter=3 loss=2(±0.82) same=0.1(±0)"
        assert facts["fused, other keys"].startswith(f"key{rank}=1")


def test_each_rank_can_read_its_own_values(job):
    assert [facts["ranks seen"] for facts in job[2]] == [[0, 1, 2], [1], [2]]
    assert [facts["local"] for facts in job[2]] == [[0], [1], [2]]


def test_a_nan_is_told_once_with_its_first_step_and_rank(job):
    folder, ends, _ = job
    assert "bad: NaN first at step 8, logged by rank 2 (2 in all)" in (folder / "known/report.md").read_text()
    assert [end.stderr.count("ezpz_nb:") for end in ends] == [1, 0, 0], [end.stderr for end in ends]
    assert "bad: NaN first at step" in ends[0].stderr


def test_rows_logged_just_before_exit_are_kept_and_no_stray_run_is_left(job):
    found = runs(job[0])
    (default,) = [run for name, run in found.items() if name not in ("alone", "fused", "local")]
    assert default.to_dataframe(per_rank=True).groupby("rank").size().tolist() == [50, 50, 50]


@pytest.mark.parametrize("name", ["whole", "scheduled", "python"])
def test_the_rank_slowed_on_purpose_is_named(job, name):
    folder, ends, facts = job
    assert facts[0][name] == 2
    assert "rank 2 is the slowest" in next((folder / name).glob("rank0*.txt")).read_text()
    assert ends[0].stdout.count("rank 2 is the slowest") == 3 and ends[1].stdout == ""


def test_the_schedule_gives_a_trace_a_cycle_and_rank(job):
    traces = sorted(path.name for path in (job[0] / "scheduled").glob("*.gz"))
    assert traces == [f"rank{rank}-step{step}.trace.json.gz" for rank in range(3) for step in (3, 6)]
    events = json.loads(gzip.decompress((job[0] / "scheduled" / traces[0]).read_bytes()))
    events = (
        events["traceEvents"] if isinstance(events, dict) else events
    )  # torch without Kineto writes a list
    assert sum(event["name"] == "aten::addmm" for event in events) == 2
    assert [path.name for path in (job[0] / "zero").glob("*.gz")] == ["rank0.trace.json.gz"]


def test_a_rank_outlives_a_killed_rank_0_and_keeps_its_rows(tmp_path):
    script = """
        import os, pathlib, time
        import ezpz_nb as ezpz

        rank = ezpz.setup_torch()
        history = ezpz.History(jsonl_path="run.jsonl")
        history.update({"x": 1.0})
        ezpz.barrier()
        if rank == 0:
            history.to_dataframe()
            pathlib.Path("dying").touch()
            os.kill(os.getpid(), 9)
        while not os.path.exists("dying"):
            time.sleep(0.01)
        for step in range(30_000):
            history.update({"x": 2.0})
    """
    first, second = launch(script, tmp_path, ranks=2)
    assert (first.returncode, second.returncode) == (-signal.SIGKILL, 0), second.stderr
    assert ezpz.History.load(tmp_path / "run.jsonl").to_dataframe(per_rank=True)["rank"].tolist()[:2] == [
        0,
        1,
    ]
    assert "Rank 0 did not gather all of rank 1's metrics" in second.stderr
    # torch itself reports a request that was under way when the store died. No other may follow it.
    assert second.stderr.count("[c10d]") <= 1 and "Traceback" not in second.stderr, second.stderr
    assert len(runs(tmp_path)["rank1"].to_dataframe()) == 30_001


def test_a_script_with_its_own_process_group_and_a_rank_that_dies(tmp_path):
    script = """
        import os, socket
        import torch.distributed as dist
        import ezpz_nb as ezpz

        rank, port = int(os.environ["RANK"]), int(os.environ["PORT"])
        listener = None if rank else socket.create_server(("127.0.0.1", port)).detach()
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=listener)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        del store
        history = ezpz.History(report_dir="out")
        history.update({"x": rank})
        dist.barrier()
        history.to_dataframe()
        dist.barrier()
        if rank == 1:
            os._exit(3)
        dist.destroy_process_group()
        print(history.finalize(plot=False)["x/mean"][0])
    """
    first, second = launch(script, tmp_path, 2, {"GLOO_SOCKET_IFNAME": "lo", "PORT": str(free_port())})
    assert (first.returncode, second.returncode) == (0, 3), first.stderr
    assert math.isclose(float(first.stdout), 0.5)
