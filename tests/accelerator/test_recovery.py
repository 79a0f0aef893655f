"""Errors, Stop, hangs and dead ranks on a device whose collectives return before they are done."""

import pytest

from tests.notebook.helpers import begin, by_rank, fails_on_ranks, on_ranks, stop
from tests.support.devices import ON_GPU, needs_accelerator, needs_gpu, needs_simulated

pytestmark = [pytest.mark.accelerator, needs_accelerator]
SETUP = "import os, time; x = torch.ones(2, device=device)\n"
KEEP_BUSY = "torch.cuda._sleep(10**9)" if ON_GPU else "time.sleep(0.5 * rank)"
FAIL_IN_KERNEL = "x[torch.tensor([7], device=device)]" if ON_GPU else "torch.sim.fail()"
TRAINING = """torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(): optimizer.zero_grad(); model(x + rank).square().sum().backward(); optimizer.step()
for _ in range(3): step()
before = model.module.weight.tolist()"""


def assert_collectives_work(kernel):
    code = """total = torch.ones(1, device=device); dist.all_reduce(total); assert total == world_size
if rank == 0: dist.send(total * 3, 1)
if rank == 1: dist.recv(total, 0); assert total == 3 * world_size"""
    assert on_ranks(kernel, code).text == ""


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(x)",
        "dist.all_reduce(x); print('sum', x.sum().item())",
        "while True: dist.all_reduce(x)",
        "dist.barrier()",
        "dist.all_gather_object([0, 0], 1)",
        "dist.new_group([0, 1])",
        "dist.recv(x, src=1)",
        "dist.all_to_all_single(x, x.clone())",
        "dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 1)])[0].wait()",
    ],
)
def test_one_rank_raises_while_the_other_waits(nb, call):
    for _ in range(2):  # the second time, the communicators are new
        cell = fails_on_ranks(nb, f"{SETUP}kept = x + rank\nif rank == 1: raise ValueError('boom')\n{call};")
        assert (
            cell.text.startswith("Rank 1 raised ValueError") and "Rank 0 could not go on alone" in cell.error
        )
        assert "[0] sum" not in cell.text and "repair failed" not in cell.text
    assert by_rank(nb, "kept.tolist()") == [[1, 1], [2, 2]]
    assert_collectives_work(nb)


def test_the_first_use_of_a_new_group_can_be_freed(nb):
    on_ranks(nb, f"{SETUP}group = dist.new_group([0, 1])")
    assert "past a collective" in fails_on_ranks(nb, "1 / rank; dist.broadcast(x, 0, group)").error
    on_ranks(
        nb, "x.fill_(rank); dist.broadcast(x, 1, group); assert x.all(); dist.destroy_process_group(group)"
    )


def test_an_error_that_strands_nobody_costs_no_repair(nb):
    backend = "dist.group.WORLD._get_backend(device)"
    on_ranks(nb, f"{SETUP}backend = {backend}")
    error = fails_on_ranks(nb, f"{KEEP_BUSY}; dist.all_reduce(x); 1 / rank").error
    assert "past a collective" not in error
    assert by_rank(nb, f"(backend is {backend}, x.tolist())") == [(True, [2, 2])] * 2


@pytest.mark.parametrize(
    "code",
    [
        "while True: dist.all_reduce(x)",
        "if rank == 0: dist.all_reduce(x)",
        "dist.recv(x, src=1 - rank)",
        "dist.broadcast(x, 1 - rank); x.tolist()",
    ],
)
def test_stop_ends_the_cell_and_the_next_one_runs(nb, code):
    on_ranks(nb, SETUP)
    cell = fails_on_ranks(nb, code, "--timeout 1")
    assert cell.reply["ename"] == "CellInterrupted" and "Variables are intact" in cell.error
    assert_collectives_work(nb)


def test_a_collective_that_meets_an_aborted_communicator_is_not_shown_as_an_error(nb):
    on_ranks(nb, SETUP)
    on_ranks(
        nb,
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device), find_unused_parameters=True)",
    )
    error = fails_on_ranks(nb, "loss = model(x).sum(); 1 / rank; loss.backward()").error
    assert "Rank 1 could not go on alone" in error and "DistBackendError" not in error


def test_a_hang_in_a_later_line_explains_itself(nb):
    cell = begin(nb, f"{SETUP}if rank == 0: dist.all_reduce(x)\nx.tolist()")
    try:
        nb.wait_for_text(cell, "rank 0: waiting in a collective queued on its device at In[", timeout=15)
    finally:
        stop(nb, cell)
    assert_collectives_work(nb)


def test_a_chain_of_waits_is_freed_and_work_of_ones_own_goes_on(nb4):
    on_ranks(nb4, f"{SETUP}links = [dist.new_group([0, 1]), dist.new_group([1, 2])]")
    walk = "for link in links[max(0, rank - 1) : rank + 1]: dist.all_reduce(x, group=link)\nprint('read', x.tolist())"
    own = "if rank == 3:\n    for _ in range(30): (x + x).tolist(); time.sleep(0.1)\n"
    cell = fails_on_ranks(nb4, f"1 / rank\n{own}{walk}")
    assert "Ranks 1-2 could not go on" in cell.error and "[3] read [1.0, 1.0]" in cell.text
    assert cell.stream("stdout").count("read") == 1
    on_ranks(nb4, f"{walk}\nfor link in links: dist.destroy_process_group(link)")


def test_the_survivor_of_a_dead_rank_keeps_a_sound_model(nb):
    on_ranks(nb, SETUP + TRAINING)
    cell = fails_on_ranks(nb, "if rank == 1: os.kill(os.getpid(), 9)\nwhile True: step()")
    assert "Rank 1" in cell.error and "SIGKILL" in cell.error
    nb.run("%ezpz_pull model before")
    assert nb.value("model.weight.tolist() == before")


def test_a_device_side_assert_leaves_the_other_ranks_model_sound(nb):
    on_ranks(nb, SETUP + TRAINING)
    cell = fails_on_ranks(nb, f"if rank == 1: {FAIL_IN_KERNEL}\nwhile True: step()")
    assert "the device of rank 1 cannot be used again" in cell.error
    nb.run("%ezpz_pull model before")
    assert nb.value("model.weight.tolist() == before")


def test_a_time_out_does_not_end_the_process(nb):
    on_ranks(nb, f"{SETUP}import datetime; brief = dist.new_group([0, 1], datetime.timedelta(seconds=2))")
    fails_on_ranks(nb, "if rank == 0: dist.all_reduce(x, group=brief)")
    on_ranks(nb, "dist.barrier(brief); dist.destroy_process_group(brief)")
    assert_collectives_work(nb)


def test_mismatched_shapes_raise_with_check_collectives(nb):
    nb.run("%ezpz_cluster restart --reset-flags -n 2 --check-collectives", timeout=100)
    try:
        assert "mismatch" in fails_on_ranks(nb, "dist.all_reduce(torch.ones(2 + rank, device=device))").error
        fails_on_ranks(nb, "1 / rank; dist.barrier()")
        assert_collectives_work(nb)
    finally:
        nb.run("%ezpz_cluster stop")


@needs_gpu
def test_the_profile_names_a_slow_rank(nb):
    on_ranks(nb, SETUP + TRAINING)
    text = on_ranks(nb, "for _ in range(10): time.sleep(0.1 * rank); step()", "--profile").text
    assert "rank 1 is the slowest" in text


SHARDED = """model = ezpz.wrap_model(torch.nn.Linear(2, 2), use_fsdp=True)
optimizer = torch.optim.Adam(model.parameters())
def step(before_update=lambda: None):
    optimizer.zero_grad(); model(x).sum().backward(); before_update(); optimizer.step()
step()
"""
# The stream of rank 1 is busy, with work that recovery knows nothing of, until 3 s after rank 0 has stepped.
SLOW_DEVICE = """import datetime, threading, types
from ezpz_nb.dist import world
private = torch.sim.Backend(
    dist.PrefixStore('private', world.default_store()), rank, 2,
    types.SimpleNamespace(_timeout=datetime.timedelta(minutes=1)))
def keep_busy():
    if rank == 1: private.recv([torch.ones(1, device=device)], 0, 0).wait()
def free_later():
    if rank == 0: threading.Timer(3, private.send, [[torch.ones(1, device=device)], 1, 0]).start()
"""


@needs_simulated
def test_shards_vote_while_the_device_works_and_stop_does_not_divide_them(nb):
    on_ranks(nb, f"{SETUP}{SHARDED}{SLOW_DEVICE}")
    cell = begin(nb, "step(keep_busy); free_later(); print('stepped'); time.sleep(60)")
    nb.wait_for_text(cell, "[0] stepped")
    assert "different steps" not in stop(nb, cell).error
    assert by_rank(nb, "{int(state['step']) for state in optimizer.state.values()}") == [{2}] * 2
    on_ranks(nb, "step()")


@needs_simulated
def test_collectives_in_a_replayed_graph_are_waited_for_and_not_replayed_after_a_repair(nb):
    code = """with_collective, without = torch.sim.SIMGraph(), torch.sim.SIMGraph()
with_collective.capture_begin(); dist.all_reduce(x); with_collective.capture_end()
without.capture_begin(); without.capture_end()
optimizer = torch.optim.SGD([x.clone().requires_grad_()], lr=0.1); optimizer.step()
def waits(graph):
    before = torch.sim.waits(); graph.replay(); optimizer.step()
    return torch.sim.waits() - before"""
    on_ranks(nb, SETUP + code)
    # A cell's first update also reads the variables, so that they can be compared between ranks.
    assert by_rank(nb, "(waits(without), waits(without), waits(with_collective))[1:]") == [(0, 1)] * 2
    fails_on_ranks(nb, "1 / rank; with_collective.replay()")
    assert "capture it again" in fails_on_ranks(nb, "without.replay(); with_collective.replay()").error
    assert_collectives_work(nb)
