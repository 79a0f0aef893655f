"""What a fault leaves on the ranks: old backends, data loaders, and the frames of its error."""

import pytest

from tests.notebook.helpers import assert_collectives_work, by_rank, fails_on_ranks, on_ranks, stop

pytestmark = pytest.mark.faults

REPAIRED = "assert rank == 0, 'on purpose'\ndist.barrier()"
RENEW = """
import datetime, os, psutil, unittest.mock, uuid
from ezpz_nb.compat import c10d
def descriptors_left(times, checked=False, seconds=600, **variables):
    with unittest.mock.patch.dict(os.environ, variables):
        group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=seconds))
        counts, names = [], [uuid.uuid4().hex]
        dist.broadcast_object_list(names, device=torch.device("cpu"), group=group)
        for turn in range(times + 1):
            c10d.close([group])
            c10d.renew(group, dist.PrefixStore(f"{names}/{turn}", c10d.default_store()), checked)
            total = torch.tensor(turn + rank); dist.all_reduce(total, group=group)
            assert total == 2 * turn + 1
            dist.barrier(); counts.append(psutil.Process().num_fds()); dist.barrier()
    dist.destroy_process_group(group)
    return counts[-1] - counts[0]
"""


def test_repairs_leave_no_descriptors(nb):
    on_ranks(nb, "import psutil; before = psutil.Process().num_fds()")
    for _ in range(3):
        fails_on_ranks(nb, REPAIRED)
    assert max(by_rank(nb, "psutil.Process().num_fds() - before")) < 3


@pytest.mark.parametrize(
    "options", ["checked=True", "GLOO_SOCKET_IFNAME=','.join([os.environ['GLOO_SOCKET_IFNAME']] * 2)"]
)
def test_nor_with_checked_collectives_or_two_interfaces(nb, options):
    on_ranks(nb, f"{RENEW}\nleft = descriptors_left(6, {options}); assert left < 3, left")


@pytest.mark.parametrize("options", ["seconds=30", "TORCH_GLOO_LAZY_INIT='1'"])
def test_a_backend_gets_a_device_of_its_own_where_sharing_could_crash(nb, options):
    on_ranks(nb, f"{RENEW}\nleft = descriptors_left(2, {options}); assert left >= 4, left")


def test_a_backend_whose_worker_is_stuck_holds_up_nothing(nb):
    code = """import threading
from ezpz_nb.compat import c10d
entered, freed = threading.Event(), threading.Event()
if rank == 0:  # the worker that ends the barrier runs the callback
    dist.barrier(async_op=True).get_future().then(lambda _: (entered.set(), freed.wait(60)))
    c10d.default_store().set("callback added", "yes"); assert entered.wait(20)
else:
    c10d.default_store().get("callback added"); dist.barrier()"""
    on_ranks(nb, code)
    fails_on_ranks(nb, "assert rank == 0\ndist.all_reduce(torch.ones(1))")  # a barrier would wait for it
    assert_collectives_work(nb)
    on_ranks(nb, "freed.set()")


def test_a_repair_warns_when_descriptors_run_short(nb):
    code = """import os, psutil, resource
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
files = [open(os.devnull) for _ in range(200)]
resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))"""
    on_ranks(nb, code)
    text = fails_on_ranks(nb, REPAIRED).text
    text += on_ranks(nb, "resource.setrlimit(resource.RLIMIT_NOFILE, limits); del files").text
    assert "file descriptors are in use" in text and "ulimit -n" in text


LOADER = """
import os, threading, time
class Numbers(torch.utils.data.Dataset):
    def __init__(self, stall): self.stall = stall
    def __len__(self): return 6
    def __getitem__(self, index):
        while index == 3 and os.path.exists(self.stall): time.sleep(0.01)
        return index
def make(stall="", workers=1, **options):
    return torch.utils.data.DataLoader(
        Numbers(stall), None, num_workers=workers, persistent_workers=workers > 0, **options)
def rest(batches): return [int(each) for each in batches]
def three_of(loader):
    batches = iter(loader); next(batches); next(batches); next(batches)
    return batches
def soon_say(text): threading.Timer(0.2, print, [text]).start()
"""
WHOLE = list(range(6))
REPLACED = "It has new ones"


@pytest.fixture
def stall(nb, tmp_path):
    """A file. While it exists, the fourth item of `make(stall)` does not come."""
    path = tmp_path / "stall"
    path.touch()
    on_first(nb, f"{LOADER}\nstall = {str(path)!r}")
    yield path
    path.unlink(missing_ok=True)
    on_first(nb, "loader = batches = None")


def on_first(kernel, code):
    return on_ranks(kernel, code, "--ranks 0")


def stop_in(kernel, code):
    cell = kernel.send(f"%%distributed --ranks 0\nsoon_say('inside')\n{code}")
    kernel.wait_for_text(cell, "inside")
    return stop(kernel, cell)


def test_the_stop_that_ends_a_command_spares_workers(nb, stall):
    code = """loaders = [make(multiprocessing_context=each) for each in ("fork", "spawn", "forkserver")]
begun = [iter(each) for each in loaders]
[next(each) for each in begun]
os.system("echo inside; sleep 600"); time.sleep(600)"""
    cell = nb.send(f"%%distributed --ranks 0\n{code}")
    nb.wait_for_text(cell, "inside")
    stop(nb, cell)
    on_first(nb, f"assert [rest(each) for each in begun + loaders] == {[WHOLE[1:]] * 3 + [WHOLE] * 3}")
    on_first(nb, "del loaders, begun")


def test_an_iterator_that_only_waited_keeps_its_place_and_its_workers(nb, stall):
    on_first(nb, "loader = make(stall); batches = three_of(loader)")
    stop_in(nb, "next(batches)")
    stall.unlink()
    code = f"assert rest(batches) == {WHOLE[3:]} and iter(loader) is batches and rest(loader) == {WHOLE}"
    assert REPLACED not in on_first(nb, code).text


def test_stop_at_the_start_of_a_pass_costs_neither_the_next_nor_random_numbers(nb, stall):
    on_first(nb, "loader = make(stall); batches = three_of(loader)")
    stop_in(nb, "iter(loader)")
    stall.unlink()
    assert "iter(loader)" in fails_on_ranks(nb, "next(batches)", "--ranks 0").error
    code = f"""state = torch.get_rng_state()
assert rest(loader) == rest(loader) == {WHOLE}
assert torch.get_rng_state().equal(state) and loader.generator is None"""
    assert on_first(nb, code).text.count(REPLACED) == 1


def test_a_worker_that_stays_stuck_is_replaced_in_the_cell_that_catches_stop(nb, stall):
    code = """loader = make(stall); batches = three_of(loader)
try:
    soon_say("inside"); next(batches)
except KeyboardInterrupt:
    loader.dataset.stall = ""
print("served", rest(loader))"""
    cell = nb.send(f"%%distributed --ranks 0\n{code}")
    nb.wait_for_text(cell, "inside")
    nb.interrupt()
    nb.finish(cell)
    assert f"served {WHOLE}" in cell.text and REPLACED in cell.text


def test_an_iterator_without_workers_does_not_skip_the_batch_that_was_stopped(nb, stall):
    on_first(nb, "batches = three_of(make(stall, workers=0))")
    stop_in(nb, "next(batches)")
    assert "iter(loader)" in fails_on_ranks(nb, "next(batches)", "--ranks 0").error


FORWARD = """
import asyncio, gc, weakref
gc.disable()
def forward():
    global activation
    big = torch.ones(1000); activation = weakref.ref(big)
    circle = [big]; circle.append(circle)
    if rank == 1: fail(big)
    dist.barrier()
def fail(big):
    {}
"""


@pytest.mark.parametrize(
    "failure, call",
    [
        ("raise torch.cuda.OutOfMemoryError('no room')", "await asyncio.sleep(0); forward()"),
        ("torch.empty(1 << 60, dtype=torch.uint8)", "forward()"),
        (
            "try: raise MemoryError\n    except MemoryError: raise ValueError('too large') from None",
            "forward()",
        ),
    ],
)
def test_memory_is_back_in_the_cell_after_it_ran_out(nb, failure, call):
    fails_on_ranks(nb, FORWARD.format(failure) + call)
    nb.answers[:] = ["p big.numel()", "quit"]
    assert "[1] 1000" in nb.run("%ezpz_debug").text
    assert by_rank(nb, "[activation() is None, gc.enable()][0]") == [True, True]
    for _ in range(2):
        assert "ran out of memory, so its frames were freed" in nb.fail("%ezpz_debug").error


def test_another_error_can_be_debugged_after_later_cells(nb):
    fails_on_ranks(nb, FORWARD.format("raise ValueError") + "forward()")
    on_ranks(nb, "gc.enable()")
    nb.answers[:] = ["p big.numel()", "quit"]
    assert "[1] 1000" in nb.run("%ezpz_debug").text
