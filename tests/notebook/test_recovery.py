"""Errors, Stop and hangs cost nothing that is in memory. How fast is measured in benchmarks/."""

import subprocess
import sys
import time

import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import (
    assert_collectives_work,
    begin,
    by_rank,
    eventually,
    fails_on_ranks,
    on_ranks,
    states,
    stop,
)

BACKEND = "dist.group.WORLD._get_backend(torch.device('cpu'))"
pytestmark = pytest.mark.faults


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(torch.ones(4))",
        "dist.barrier()",
        "dist.broadcast_object_list([1], src=1)",
        "dist.all_reduce(torch.ones(4), async_op=True).wait()",
        "dist.recv(torch.ones(1), src=1)",
        "dist.send(torch.ones(1), dst=1)",
        "dist.irecv(torch.ones(1), src=1).wait()",
        "dist.new_group([0, 1])",
        "dist.monitored_barrier()",
    ],
)
def test_one_rank_raises_while_the_other_waits(nb, call):
    cell = fails_on_ranks(nb, f"kept = rank\nif rank == 1: raise ValueError('boom')\n{call}")
    assert cell.error.startswith("Rank 1 raised ValueError") and "ValueError: boom" in cell.error
    assert cell.error.endswith(f"stopped at In[{cell.reply['execution_count']}] line 4: {call}\n")
    assert "gloo" not in cell.text
    assert by_rank(nb, "kept") == [0, 1]
    assert_collectives_work(nb)
    on_ranks(nb, "group = dist.new_group([0, 1]); dist.barrier(group); dist.destroy_process_group(group)")


def test_an_unanswered_asynchronous_collective_is_cleared(nb):
    fails_on_ranks(nb, "1 / rank\nwork = dist.all_reduce(torch.ones(9), async_op=True)")
    assert_collectives_work(nb)


def test_an_error_that_blocks_no_rank_costs_no_repair(nb):
    on_ranks(
        nb, f"backend = {BACKEND}\nx = torch.ones(1)\ndist.send(x, 1) if rank == 0 else dist.recv(x, 0);"
    )
    fails_on_ranks(nb, "import time; dist.barrier(); 1 / rank; time.sleep(0.6)")
    assert by_rank(nb, f"backend is {BACKEND}") == [True, True]


def test_a_rank_that_finishes_its_own_work_is_not_cut_off(nb4, tmp_path):
    flag = tmp_path / "go"
    code = f"""import os, time
if rank == 1: raise ValueError('boom')
if rank == 0:
    while not os.path.exists({str(flag)!r}): time.sleep(0.02)
    print('checkpoint written')
else:
    dist.barrier()"""
    cell = nb4.send(f"%%distributed\n{code}")
    nb4.wait_for_text(cell, "Rank 1 raised ValueError: boom\nThe others are finishing their own work")
    flag.touch()
    assert "[0] checkpoint written" in nb4.finish(cell).text
    assert "Ranks 2-3 could not go on alone" in cell.error
    assert_collectives_work(nb4)


def test_a_chain_of_waits_through_sub_groups_is_freed(nb4):
    on_ranks(nb4, "links = [dist.new_group([i, i + 1]) for i in range(3)]")
    walk = "for link in links[max(0, rank - 1) : rank + 1]: dist.barrier(link)"
    assert "Ranks 1-3 could not go on" in fails_on_ranks(nb4, f"1 / rank\n{walk}").error
    on_ranks(nb4, f"{walk}\nfor link in links: dist.destroy_process_group(link)")


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "import time; time.sleep(600)",
        "while True: dist.all_reduce(torch.ones(1000))",
        "if rank == 0: dist.barrier()",
        "dist.recv(torch.ones(1), src=1 - rank)",
        "dist.all_reduce(torch.ones(1)) if rank else dist.barrier()",
        "if rank == 0: dist.new_group([0, 1])",
        "import asyncio; await asyncio.sleep(600)",
        "!sleep 600\nimport time; time.sleep(600)",
        "import os, time; os.system('sleep 600'); time.sleep(600)",
        "while True: print('flood')",
    ],
)
def test_stop_ends_the_cell_and_the_next_one_runs(nb, code):
    on_ranks(nb, "kept = 'yes'")
    cell = begin(nb, code)
    nb.interrupt()
    following = nb.send("%%distributed\ndist.barrier(); kept")
    assert nb.finish(following, timeout=30).text == "[0-1] 'yes'\n"
    assert cell.reply["ename"] == "CellInterrupted" and "Variables are intact" in cell.error


STOP_NOW = """import os, psutil, sys, time
def stop_now():
    get_ipython().interrupts.request(get_ipython().outbox.cell)
    time.sleep(30)
"""


def test_stop_is_not_lost_while_the_collector_closes_files(nb):
    code = """import gc, os, threading, time, warnings
with warnings.catch_warnings():
    warnings.simplefilter('ignore'); gc.disable()
    junk = [open(os.devnull, 'wb') for _ in range(50)]
    for each in junk: each.write(b'x')
    junk += [junk, [[] for _ in range(1_000_000)]]; del junk, each
    threading.Timer(0.002, get_ipython().interrupts.request, [get_ipython().outbox.cell]).start()
    try: gc.collect()
    finally: gc.enable()
    time.sleep(30)"""
    error = fails_on_ranks(nb, code, "--timeout 20").error
    assert "raised KeyboardInterrupt" in error and "--timeout" not in error


@pytest.mark.parametrize(
    ("command", "moment"),
    [
        ("!sleep 600", "('_spawn', 'call')"),
        ("!sleep 600", "('_spawn', 'return')"),
        ("!sleep 600", "('expect_loop', 'call')"),
        ("lines = !sleep 600", "('_execute_child', 'return')"),
        ("lines = !sleep 600; sleep 600", "('_communicate', 'call')"),
    ],
)
def test_stop_while_a_shell_command_starts(nb, command, moment):
    watch = (
        f"sys.setprofile(lambda frame, event, _: (frame.f_code.co_name, event) == {moment} and stop_now())"
    )
    cell = fails_on_ranks(nb, f"{STOP_NOW}{watch}\n{command}\nprint('went on')", "--timeout 20")
    assert cell.error.startswith("Ranks 0-1 raised KeyboardInterrupt") and "went on" not in cell.text
    sleepers = "[p.pid for p in psutil.Process().children(True) if p.status() != 'zombie' and '600' in str(p.cmdline())]"
    assert by_rank(nb, sleepers) == [[], []]


def test_stop_that_lands_in_a_finalizer_is_sent_again(nb):
    code = """def dawdle(frame, event, _):  # so that Stop comes again before the first has been dealt with
    if (frame.f_code.co_name, event) == ('start', 'return'): time.sleep(0.1)
class Dying:
    def __del__(self):
        try: stop_now()
        finally: sys.setprofile(dawdle)
try: Dying(); time.sleep(600)
finally: sys.setprofile(None)"""
    cell = fails_on_ranks(nb, STOP_NOW + code, "--timeout 20")
    assert cell.error.startswith("Ranks 0-1 raised KeyboardInterrupt") and "ignored" not in cell.text


@pytest.mark.parametrize(("folder", "seconds", "whole"), [("site-packages", 1, True), ("own", 600, False)])
def test_stop_waits_for_the_import_of_an_installed_package_only(nb, tmp_path, folder, seconds, whole):
    name = f"slow_{seconds}"
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"{name}.py").write_text(f"import time; print('importing'); time.sleep({seconds})")
    on_ranks(nb, f"import sys, time; sys.path.append({str(tmp_path / folder)!r})")
    cell = nb.send(f"%%distributed\nimport {name}; time.sleep(600)")
    nb.wait_for_text(cell, "[0-1] importing")
    assert stop(nb, cell).reply["ename"] == "CellInterrupted"
    assert by_rank(nb, f"{name!r} in sys.modules") == [whole, whole]


def test_stop_discards_the_cells_sent_before_it_and_runs_those_sent_after(nb):
    cell = nb.send("%%distributed\nprint('begun')\ndist.recv(torch.ones(1), 1 - rank)", stop_on_error=True)
    queued = nb.send("print('from Run All')", stop_on_error=True)
    nb.wait_for_text(cell, "begun")
    time.sleep(0.5)
    nb.interrupt()
    later = nb.send("%distributed dist.barrier(); 1", stop_on_error=True)
    assert nb.finish(later).text == "[0-1] 1\n"
    assert nb.finish(queued).reply["status"] == "aborted"


def test_stop_lets_the_cells_own_handler_finish(nb):
    code = "import time\ntry: print('in'); time.sleep(600)\nexcept KeyboardInterrupt: time.sleep(1); print('saved')"
    cell = nb.send(f"%%distributed\n{code}")
    nb.wait_for_text(cell, "in")
    assert "[0-1] saved" in stop(nb, cell).text


def test_timeout_ends_a_cell_as_stop_does(nb):
    cell = fails_on_ranks(nb, "if rank == 0: dist.barrier()", "--timeout 0.5")
    assert "Stopped by --timeout after 0.5 s" in cell.error and "rank 0: at In[" in cell.error
    assert_collectives_work(nb)


def test_a_hang_explains_itself_and_a_slow_rank_is_left_alone(nb4, tmp_path):
    flag = tmp_path / "go"
    code = f"""import os, time
while rank == 1 and not os.path.exists({str(flag)!r}): time.sleep(0.02)
if rank < 3: dist.all_reduce(torch.ones(1), group=three)"""
    on_ranks(nb4, "three = dist.new_group([0, 1, 2])")
    cell = nb4.send(f"%%distributed\n{code}")
    nb4.wait_for_text(cell, "ranks 0,2: waiting in all_reduce at In[", timeout=20)
    assert "line 4: if rank < 3" in cell.text and "rank 3: has finished the cell" in cell.text
    assert "rank 1: running at In[" in cell.text and "line 3: while rank == 1" in cell.text
    flag.touch()
    assert nb4.finish(cell).ok and "Some ranks" not in cell.text
    on_ranks(nb4, "dist.destroy_process_group(three)")


def test_stacks_are_folded(nb4):
    cell = nb4.run("%%distributed --background\ndef wait(): dist.barrier()\nif rank: wait()")
    eventually(lambda: "Ranks 1-3:" in nb4.run("%ezpz_cluster stacks").text)
    text = nb4.run("%ezpz_cluster stacks").text
    assert text.startswith("Rank 0:\n  idle\nRanks 1-3:\n") and "line 2, in wait: def wait()" in text
    assert "Stopped" in nb4.run("%ezpz_cluster interrupt").text
    assert cell.ok
    assert_collectives_work(nb4)


def test_a_second_stop_gives_the_prompt_back_from_a_blocked_mpi_call(nb):
    on_ranks(nb, "from mpi4py import MPI; comm = MPI.COMM_WORLD; kept = rank")
    cell = begin(nb, "if rank == 1: print('in'); comm.recv(source=0)")
    nb.wait_for_text(cell, "[1] in")
    nb.interrupt()
    nb.wait_for_text(cell, "Stop again")
    stop(nb, cell)
    assert "cannot be freed: rank 1" in cell.error and "MPI recv" in cell.error and "restart" in cell.error
    assert states(nb) == ["idle", "stuck"]
    assert "stuck" in fails_on_ranks(nb, "pass").error
    nb.run("%ezpz_pull kept")
    assert nb.value("kept") == 0
    on_ranks(nb, "comm.send(None, dest=1)", "--ranks 0")
    eventually(lambda: states(nb) == ["idle", "idle"])
    assert_collectives_work(nb)


def test_mismatched_shapes_raise_with_check_collectives(new_kernel):
    kernel = new_kernel()
    kernel.run("%ezpz_cluster start -n 2 --check-collectives")
    on_ranks(kernel, "group = dist.new_group([0, 1])")
    for group in ("None", "group"):
        error = fails_on_ranks(kernel, f"dist.all_reduce(torch.ones(2 + rank), group={group})").error
        assert "mismatch" in error and "TensorShape" in error
        if torch_version() >= (2, 2):
            fails_on_ranks(kernel, f"1 / rank; dist.barrier({group})")
        else:  # its count does not show a rank that waits in the check
            stop(kernel, begin(kernel, f"if rank: dist.barrier({group})"))
        assert_collectives_work(kernel)


WATCHED_UNDER_COLLECTION = """
import gc, sys, threading, time
from ezpz_nb.engine import stacks
gc.set_threshold(1); sys.setswitchinterval(1e-5)
gc.callbacks.append(lambda *_: threading.current_thread() is threading.main_thread() or time.sleep(1e-5))
watcher = threading.Thread(target=lambda: [len(stacks.main_frames()) for _ in range(500)])
def deep(n): return deep(n - 1) + 1 if n else sum(x for x in range(20))
watcher.start()
while watcher.is_alive(): deep(300)
print(gc.isenabled())
"""


def test_watching_the_main_thread_during_a_collection_does_not_crash_the_rank():
    assert subprocess.check_output([sys.executable, "-c", WATCHED_UNDER_COLLECTION], timeout=100) == b"True\n"
