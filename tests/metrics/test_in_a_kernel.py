"""Metrics and profiles through a real kernel and real ranks."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.metrics.helpers import eventually, picture_in

FRAME = "get_ipython().run_line_magic('ezpz_metrics', {!r})"


def column(nb, name, line=""):
    return nb.value(f"{FRAME.format(line)}[{name!r}].tolist()")


def values_by_rank(nb):
    return nb.value(f"{FRAME.format('--per-rank')}.groupby('rank').size().to_dict()")


def test_statistics_equal_numpys_and_the_cell_has_one_chart(nb):
    cell = nb.run(
        "%%distributed\nimport numpy as np\n"
        "for step, value in enumerate(np.random.default_rng(rank).normal(size=300)):\n"
        "    ezpz.log(loss=torch.tensor(value), step=step)"
    )
    known = np.array([np.random.default_rng(rank).normal(size=300) for rank in range(2)])
    assert column(nb, "loss") == known[0].tolist()
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(column(nb, f"loss/{name}"), getattr(np, name)(known, axis=0), atol=1e-14)
    assert column(nb, "loss", "--per-rank") == known.T.ravel().tolist()
    (output,) = cell.outputs
    assert set(output["data"]) == {"text/html", "text/plain"}
    assert ">loss<" in picture_in(output["data"]["text/html"]) and "step 299" in cell.text


def test_a_chart_costs_few_bytes_and_a_runner_with_no_browser_gets_no_widget(nb):
    def sizes(cell):
        comms = [message for message in cell.messages if message["msg_type"].startswith("comm")]
        return [len(json.dumps(each["content"])) + sum(map(len, each["buffers"])) for each in comms]

    source = "%%distributed\nezpz.log(x=1)"
    nb.run(source)
    assert 0 < sum(sizes(nb.run(source))) < 5000
    nb.allow_stdin = False
    try:
        cell = nb.run(source)
    finally:
        nb.allow_stdin = True
    assert not sizes(cell) and len(cell.data("text/html")) == 1


def test_every_value_is_there_after_an_error(nb):
    cell = nb.fail("%%distributed\nfor step in range(100 + rank):\n    ezpz.log(x=step)\nezpz.log(x=[1, 2])")
    assert "Cannot log 'x'" in cell.error
    assert values_by_rank(nb) == {0: 100, 1: 101}


def test_the_chart_grows_while_the_cell_runs_and_stop_loses_nothing(nb):
    cell = nb.send(
        "%%distributed\nimport time\ndone = 0\nwhile True:\n"
        "    ezpz.log(x=done)\n    done += 1\n    time.sleep(0.002)"
    )
    nb.wait_until(lambda: sum(message["msg_type"] == "update_display_data" for message in cell.messages) >= 1)
    nb.wait_for_text(cell, "before the cell had ended")
    nb.interrupt()
    assert not nb.finish(cell).ok
    nb.run("%ezpz_pull done --all")
    counts = values_by_rank(nb)
    assert all(counts[rank] - done in (0, 1) for rank, done in enumerate(nb.value("done")))


def test_rank_0_gathers_for_a_cell_that_leaves_it_out(nb):
    cell = nb.run("%%distributed --ranks 1\nezpz.log(x=float('nan'), step=12)")
    assert "NaN first at step 12, logged by rank 1" in cell.text and "--find-nan" in cell.text
    assert values_by_rank(nb) == {1: 1}


def test_a_cell_that_has_find_nan_is_not_advised_to_use_it(nb):
    cell = nb.run("%%distributed --find-nan\nezpz.log(x=float('nan'), step=12)")
    for form in (cell.text, *cell.data("text/html")):
        assert "NaN first at step 12" in form and "--find-nan" not in form


def test_a_history_spans_cells_and_finalizes_on_rank_0_alone(nb):
    nb.run("%%distributed\nhistory = ezpz.History(name='long')\n_ = history.update({'x': rank})")
    nb.run("%%distributed\nezpz.log(other=1)")
    assert "long · step 1" in nb.run("%%distributed\n_ = history.update({'x': 2 + rank})").text
    assert column(nb, "x/mean") == column(nb, "x/mean", "--run long") == [0.5, 2.5]
    for source in ("%%distributed --ranks 0\n", "%%distributed\nif rank == 0: "):
        cell = nb.run(source + "print(history.finalize('report')['x/max'].tolist())")
        assert cell.text == "[0] [1.0, 3.0]\n"
    assert nb.value("'x/max' in open('report/metrics.csv').read()")


def test_runs_can_be_named_and_overlaid(nb):
    for rate in (0.1, 0.5):
        nb.run(f"%%distributed\nfor step in range(20):\n    ezpz.log(loss=(1 - {rate}) ** step)")
        nb.run(f"%ezpz_metrics --name lr={rate}")
    (html,) = nb.run("%ezpz_metrics --overlay lr=0.1 --log-scale").data("text/html")
    assert picture_in(html).count("class='l'") == 2 and "lr=0.1<" in html and "lr=0.5<" in html


def test_a_background_run_can_be_read_as_it_goes(nb):
    def logged_by_rank_0():
        # Rank 1 is ahead, so the table ends with steps at which rank 0 has no value yet.
        return nb.value(f"int({FRAME.format('')}['ongoing'].count())")

    nb.run(
        "%%distributed --background\nimport os, time\nwhile not os.path.exists('enough'):\n"
        "    ezpz.log(ongoing=1)\n    time.sleep(0.01 if rank else 0.05)"
    )
    try:
        eventually(lambda: nb.run("%ezpz_metrics", check=False).text.count("ongoing"))
        first = logged_by_rank_0()
        eventually(lambda: logged_by_rank_0() > first)
    finally:
        nb.run("open('enough', 'w').close()\n%ezpz_cluster wait")


TRAIN = """
import time
def load_batch():
    time.sleep(0.2 * rank)
    return torch.ones(8, 16)
for _ in range(4):
    model(load_batch()).sum().backward()
"""


def test_both_profiles_name_the_rank_that_was_slowed(nb):
    nb.run("%%distributed\nmodel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))")
    cell = nb.run(f"%%distributed --profile{TRAIN}")
    assert "rank 1 is the slowest" in cell.text and len(cell.outputs) == 1, cell.text
    nb.run("p = %ezpz_profile")
    assert nb.value("p.ops.set_index('name').loc['aten::addmm', ['calls', 'flops']].tolist()") == [
        4,
        4 * 4096,
    ]
    assert nb.value("bool(p.ranks.waiting[0] > p.ranks.waiting[1] and p.ranks.other[1] > 0.7)")
    assert nb.value("[path.stat().st_size > 0 for path in p.trace_paths]") == [True, True]

    text = nb.run(f"%%distributed --profile python{TRAIN}").text
    assert "rank 1 is the slowest" in text and "interactiveshell" not in text
    assert "load_batch" in text.partition("Calls on rank 1")[2]
    nb.run("%%distributed\ndel model")


SLOW_WORKERS = """
import os
from ezpz_nb.compat import gloo_threads
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
cpus = sorted(os.sched_getaffinity(0))
for thread in map(int, os.listdir('/proc/self/task')):  # a worker gives way to the thread that it wakes
    os.sched_setaffinity(thread, {cpus[rank % len(cpus)]})
    if 'runloop' in open(f'/proc/self/task/{thread}/comm').read():
        os.setpriority(os.PRIO_PROCESS, thread, os.nice(0) + 8)

at_work, disable = [], torch.autograd._disable_profiler
def watched_disable():
    at_work.append(('pt_gloo_runloop', False) in gloo_threads._threads())
    return disable()
torch.autograd._disable_profiler = watched_disable
"""


def test_a_profile_stops_only_when_gloo_has_written_its_last_event(new_kernel):
    kernel = new_kernel()
    kernel.run("%ezpz_cluster start -n 2")
    kernel.run(f"%%distributed{SLOW_WORKERS}")
    for _ in range(20):
        kernel.run("%%distributed --profile\nmodel(torch.ones(8, 16)).sum().backward()")
    kernel.run("%distributed assert at_work == [False] * 20, at_work")


def test_a_profile_still_counts_collectives_after_a_repair(nb):
    nb.fail("%%distributed\nassert rank\ntorch.distributed.barrier()")
    nb.run(
        "%%distributed\nfrom ezpz_nb.compat.profiler import collectives_so_far\n"
        "before = collectives_so_far()\ntorch.distributed.barrier()\nassert collectives_so_far() == before + 1"
    )


def test_a_cell_that_fails_still_gives_its_profile(nb):
    cell = nb.fail("%%distributed --profile\ntorch.ones(3).cumsum(0)\n1 / 0")
    assert "ZeroDivisionError" in cell.error
    assert nb.value("'aten::cumsum' in set(get_ipython().run_line_magic('ezpz_profile', '').ops.name)")


def test_a_terminal_gets_text_and_a_dead_rank_costs_only_its_last_rows(tmp_path):
    cells = [
        "%load_ext ezpz_nb",
        "%ezpz_cluster start -n 2",
        "%%distributed\nimport os\nhistory = ezpz.History()\nfor step in range(9):\n"
        "    history.update({'loss': 8 - step})\ndist.barrier()\nhistory.to_dataframe()\ndist.barrier()\n"
        "if rank == 1:\n    os._exit(1)\n_ = history.update({'loss': -1})",
        "frame = %ezpz_metrics --per-rank",
        "print('rows', frame.groupby('rank').size().tolist())",
        "%ezpz_cluster stop",
    ]
    program = f"for cell in {cells!r}: get_ipython().run_cell(cell)"
    command = [sys.executable, "-m", "IPython", "--no-banner", "--colors=nocolor", "-c", program]
    env = {**os.environ, "IPYTHONDIR": str(tmp_path / "ipython")}
    shown = subprocess.run(command, capture_output=True, text=True, timeout=100, env=env).stdout
    assert "loss  -1  █▇" in shown and "rank 1 dead" in shown and "<" not in shown, shown
    assert "rows [10, 9]" in shown


def test_ranks_line_up_with_no_step_although_one_also_validates(nb):
    code = """for epoch in range(5):
    for _ in range(3 if rank == 0 else 0): ezpz.log(val_loss=0.5)
    for i in range(10): ezpz.log(loss=100.0 * epoch + i)"""
    nb.run(f"%%distributed\n{code}")
    nb.run("table = %ezpz_metrics")
    assert nb.value("(int(table['loss/mean'].count()), float(table['loss/std'].max()))") == (50, 0)


@pytest.mark.skipif(torch_version() < (2, 5), reason="DTensor is public from torch 2.5")
def test_a_partial_dtensor_is_logged_whole_or_not_at_all(nb):
    code = """from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
mesh = init_device_mesh("cpu", (2,))
t, one = (distribute_tensor(each, mesh, [Shard(0)]) for each in (torch.arange(8.0), torch.tensor([7.0])))
ezpz.history.partial._PATIENCE_SECONDS = 1
history = ezpz.History()
for scale in (1, 2):
    x = scale * t
    line = history.update({"sum": x.sum(), "mean": x.mean(), "max": x.max(), "norm": x.norm(), "one": one}, step=0)
    if rank == 0: history.update({"alone": x.sum()})
    total = torch.ones(1); dist.all_reduce(total); assert total == 2
ezpz.history.partial._PATIENCE_SECONDS = 5
print(line)"""
    said = nb.run(f"%%distributed\n{code}").text
    assert "[0-1] sum=56 mean=7 max=14 norm=23.66 one=7" in said and "'alone' is a partial DTensor" in said
    nb.run("table = %ezpz_metrics --per-rank")
    assert (
        nb.value("table[['sum', 'mean', 'max', 'one']].values.tolist()")
        == [[28, 3.5, 7, 7]] * 2 + [[56, 7, 14, 7]] * 2
    )
    assert nb.value("'alone' in table") is False
    assert (
        "shape (2,)"
        in nb.fail("%distributed ezpz.log(two=distribute_tensor(torch.ones(2), mesh, [Shard(0)]))").error
    )


def test_each_ranks_own_history_keeps_its_config(nb):
    nb.run("%distributed ezpz.History(name=f'trial-{rank}', config={'rate': rank + 1}).update({'loss': 1})")
    nb.run("runs = %ezpz_metrics --list")
    assert {("trial-0", 1), ("trial-1", 2)} <= {
        *nb.value("[*zip(runs['name'], runs['rate'].fillna(0).tolist())]")
    }
