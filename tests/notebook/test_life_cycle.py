"""Starting, dying, stopping and outliving the kernel."""

import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.notebook.forking import server_of
from tests.notebook.helpers import (
    CLUSTER,
    assert_all_end,
    assert_collectives_work,
    begin,
    by_rank,
    descendants,
    eventually,
    fails_on_ranks,
    is_alive,
    on_ranks,
    states,
    stop,
)

# A daemon that has left the rank's session and lost its parent.
LEAVE_A_DAEMON = "import subprocess; subprocess.run('setsid sleep 600 > /dev/null 2>&1 &', shell=True);"


def folder_of(kernel):
    return Path(kernel.run("%ezpz_cluster logs").text.partition(":\n")[0]).parent


def test_run_all_reuses_the_ranks(nb):
    on_ranks(nb, "kept = 5")
    assert (
        "reusing its 2 ranks" in nb.run("%load_ext ezpz_nb\n%ezpz_cluster start -n 2  # it's the same").text
    )
    assert by_rank(nb, "kept") == [5, 5]


def test_status_and_dry_run(nb):
    rows = [line.split() for line in nb.run("%ezpz_cluster status").text.splitlines()]
    pids = by_rank(nb, "__import__('os').getpid()")
    assert rows[0] == ["rank", "host", "device", "pid", "state", "memory"]
    assert [(row[0], row[2], int(row[3]), row[4]) for row in rows[1:3]] == [
        ("0", "cpu", pids[0], "idle"),
        ("1", "cpu", pids[1], "idle"),
    ]
    assert re.search(r"mpiexec -n 3 .*ezpz_nb.daemons.keeper", nb.run("%ezpz_cluster -n 3 --dry-run").text)


def test_a_request_or_a_message_that_is_not_understood_costs_nothing(nb):
    ask = f"""from ezpz_nb.protocol.requests import Request
class Unknown(Request): pass
ranks = {CLUSTER}.session.ranks
ranks.owner.run(ranks.call([0, 1], Unknown(), 30))"""
    assert "On ranks 0-1: this rank does not know the request 'unknown'" in nb.fail(ask).error
    assert on_ranks(nb, "get_ipython().outbox._send(b'not JSON'); print('after')").text == "[0-1] after\n"
    assert "could not read a message" in nb.run("%ezpz_cluster logs").text


def test_our_sockets_are_on_loopback_and_our_files_are_private(nb):
    folder = folder_of(nb)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    files = list(folder.glob("ipcontroller-*.json"))
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600, 0o600]
    store_port = int(by_rank(nb, "__import__('os').environ['MASTER_PORT']")[0])
    addresses = [
        connection.laddr
        for process in descendants(nb)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
        and (connection.laddr.port == store_port or "ezpz_nb.daemons.controller" in process.cmdline())
    ]
    assert store_port in {address.port for address in addresses} and len(addresses) > 5
    assert {address.ip for address in addresses} == {"127.0.0.1"}


@pytest.mark.restarts
def test_a_start_beside_another_notebook_and_its_stop(nb, new_kernel):
    kernel = new_kernel()
    assert "%ezpz_cluster start" in fails_on_ranks(kernel, "1").error
    cell = kernel.run("%ezpz_cluster start -n 1 --env GREETING='a b#c' --seed 3")
    progress = [m["content"]["data"]["text/plain"] for m in cell.messages if "data" in m["content"]]
    assert progress[0] == "Starting: 0 of 1 ranks" and progress[-1].startswith("Cluster ready: 1 rank on")
    assert kernel.value("{'torch', 'mpi4py', 'pandas', 'plotly'} & set(__import__('sys').modules) or 0") == 0
    assert on_ranks(kernel, "import os; dist.barrier(); print(os.environ['GREETING'])").text == "a b#c\n"
    on_ranks(kernel, f"{LEAVE_A_DAEMON}\nunflushed = open('note.txt', 'w'); unflushed.write('kept');")
    folder, processes = folder_of(kernel), descendants(kernel)
    kernel.run("%ezpz_cluster stop")
    assert "sleep" not in str(descendants(kernel)) and not any(map(is_alive, processes))
    assert kernel.value("open('note.txt').read()") == "kept"
    assert not list(folder.glob("ipcontroller-*"))
    logs = kernel.run("%ezpz_cluster logs").text
    assert "GREETING" in logs and "a b#c" not in logs.partition("Events (")[2] and logs.endswith("stopped\n")
    assert_collectives_work(nb)


@pytest.mark.restarts
def test_a_failed_or_stopped_start_leaves_no_process(new_kernel, tmp_path):
    kernel = new_kernel()
    error = kernel.fail("%ezpz_cluster start -n 2 --launcher-args=--no-such-flag").error
    assert "the launcher exited" in error and "Command: " in error and error.count("no-such-flag") >= 2
    assert descendants(kernel) == []
    launcher, _, events = kernel.run("%ezpz_cluster logs").text.partition("Events (ezpz_nb")
    assert "no-such-flag" in launcher and "Command: " in events and "the launcher exited" in events

    (tmp_path / "torch.py").write_text("raise ImportError('a broken torch')")
    kernel.run(f"import sys; sys.path.insert(0, {str(tmp_path)!r})")
    assert "ImportError: a broken torch" in kernel.fail("%ezpz_cluster start -n 2").error
    assert descendants(kernel) == []

    (tmp_path / "torch.py").write_text("open('began', 'w'); import time; time.sleep(600)")
    cell = kernel.send("%ezpz_cluster start -n 2")
    eventually((tmp_path / "began").exists)
    assert "start was stopped" in stop(kernel, cell).error
    assert descendants(kernel) == []


@pytest.mark.faults
@pytest.mark.restarts
def test_ranks_die_and_the_survivors_keep_their_variables(new_kernel):
    kernel = new_kernel()
    kernel.run("%ezpz_cluster start -n 3")
    on_ranks(kernel, "import ctypes, os; kept = 10 + rank")
    cell = fails_on_ranks(
        kernel, "if rank == 1: print('last words'); os.kill(os.getpid(), 9)\ndist.barrier()"
    )
    assert re.match(r"Rank 1 on \S+ was killed by SIGKILL", cell.error) and "  last words" in cell.error
    assert "variables of ranks 0,2 are intact" in cell.error
    assert states(kernel) == ["idle", "dead", "idle"]
    assert "--ranks 0" in fails_on_ranks(kernel, "pass").error
    assert "restart" in kernel.fail("%ezpz_cluster start -n 3").error

    error = fails_on_ranks(kernel, "ctypes.string_at(0)", "--ranks 0").error
    assert "Rank 0" in error and "SIGSEGV" in error and "string_at" in error
    kernel.run("%ezpz_pull kept --rank 2")
    assert kernel.value("kept") == 12

    # A rank that holds the GIL answers nothing at all.
    cell = kernel.send(
        "%%distributed --ranks 2\nprint('in'); __import__('time').sleep(0.3); ctypes.PyDLL(None).system(b'touch held; sleep 600')"
    )
    eventually((Path(kernel.manager._launch_args["cwd"]) / "held").exists)
    kernel.interrupt()
    kernel.wait_for_text(cell, "holding the GIL")
    assert "cannot be freed: rank 2" in stop(kernel, cell).error

    old = set(descendants(kernel)) - {server_of(kernel)}
    kernel.run("%ezpz_cluster restart -n 2")
    assert not any(map(is_alive, old))
    assert_collectives_work(kernel)

    launcher = next(process for process in descendants(kernel) if "mpiexec" in process.name())
    cell = begin(kernel, "import time; time.sleep(600)")
    launcher.kill()
    assert "No rank is left" in kernel.finish(cell).error
    refusal = kernel.fail("%ezpz_cluster restart --keep-variables").error
    assert "nothing was changed. Run %ezpz_cluster restart." in refusal


@pytest.mark.faults
@pytest.mark.parametrize("ending", ["killed", "restarted"])
@pytest.mark.restarts
def test_no_process_outlives_the_kernel(new_kernel, ending):
    kernel = new_kernel()
    kernel.run("%ezpz_cluster start -n 2")
    on_ranks(kernel, LEAVE_A_DAEMON)
    kernel.run("%%distributed --background\nif rank: dist.barrier()")
    processes, pid = descendants(kernel), kernel.value("__import__('os').getpid()")
    assert [process.name() for process in processes].count("sleep") == 2
    if ending == "killed":
        os.kill(pid, signal.SIGKILL)
    else:
        kernel.manager.restart_kernel()
    assert_all_end(processes)


@pytest.mark.faults
@pytest.mark.restarts
def test_a_kept_cluster_is_found_again_and_then_expires(new_kernel, tmp_path):
    first, second = new_kernel(), new_kernel()
    assert "No kept cluster" in second.fail("%ezpz_cluster attach").error
    first.run("%ezpz_cluster start -n 2 --keep 0.1")
    processes, pid = descendants(first), first.value("__import__('os').getpid()")
    assert "No kept cluster" in second.fail("%ezpz_cluster attach").error
    wait = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)"
    begin(first, f"kept = rank\n{wait}\n1 / rank\ndist.barrier()")
    os.kill(pid, signal.SIGKILL)
    (tmp_path / "go").touch()
    eventually(lambda: not first.manager.is_alive())

    assert "wait gives the outcome" in second.run("%ezpz_cluster attach").text
    assert "Rank 0 raised ZeroDivisionError" in second.fail("%ezpz_cluster wait").error
    assert by_rank(second, "kept") == [0, 1]
    assert_collectives_work(second)
    assert second.value(f"{CLUSTER}.world_size") == 2
    second.manager.shutdown_kernel()
    assert all(map(is_alive, processes))
    assert_all_end(processes, seconds=6 + 10)


@pytest.mark.faults
@pytest.mark.restarts
def test_vs_code_signals_every_descendant_of_the_kernel_and_the_ranks_live(new_kernel):
    first, second = new_kernel(), new_kernel()
    first.run("%ezpz_cluster start -n 2 --keep 1")
    process = psutil.Process(first.value("__import__('os').getpid()"))

    def signal_all(number):
        for each in (*process.children(recursive=True), process):
            each.send_signal(number)

    cell = begin(first, "import time; kept = rank; time.sleep(600)")
    signal_all(signal.SIGINT)  # Interrupt
    assert "Variables are intact" in first.finish(cell).error
    assert by_rank(first, "kept") == [0, 1]
    signal_all(signal.SIGTERM)  # Restart
    eventually(lambda: not first.manager.is_alive())
    second.run("%ezpz_cluster attach")
    assert by_rank(second, "kept") == [0, 1]
    second.run("%ezpz_cluster stop")


def test_the_cluster_class_works_in_a_plain_script(tmp_path):
    script = """
import ezpz_nb
with ezpz_nb.Cluster(n=2, launcher="none") as cluster:
    cluster.push({})
    cluster.push(base=10)
    result = cluster.run("x = base + rank; print('hello')")
    assert (result.text, result.ranks) == ("[0-1] hello\\n", (0, 1))
    assert (cluster.pull("x", rank=1), cluster.pull_all("x")) == (11, [10, 11])
    try:
        cluster.run("1 / rank; dist.barrier()")
    except ezpz_nb.CellError as error:
        print(error.ranks, error.ename)
    cluster.run("ezpz.log(loss=rank)")
    print(cluster.metrics()["loss/mean"].tolist())
print(cluster.status().state)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "[0-1] hello\n(0,) ZeroDivisionError\n" in done.stdout and done.stdout.endswith("[0.5]\nstopped\n")
