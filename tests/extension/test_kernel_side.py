"""What the panel asks of a real kernel, without a browser."""

import json
import time

import psutil
import pytest

from ezpz_nb.notebook.frontend.panel_report import describe_ranks
from ezpz_nb.protocol.status import ClusterStatus, RankStatus
from tests.notebook.helpers import CLUSTER
from tests.support.kernel import Cell, Kernel

ENDLESS = "import time\nprint('training', flush=True)\nwhile True: time.sleep(0.05)"


def ask_control(kernel, content):
    message = kernel.client.session.msg("comm_info_request", content)
    kernel.client.control_channel.send(message)
    return kernel.client.control_channel.get_msg(timeout=60)["content"]


def ask(kernel, **question):
    return ask_control(kernel, {"target_name": "ezpz_nb", "version": 2, **question})["ezpz_nb"]


def await_report(kernel, condition):
    while not condition(report := ask(kernel)):
        time.sleep(0.05)
    return report


def act(kernel, action, **more):
    assert ask(kernel, action=action, **more)["refusal"] is None
    return await_report(kernel, lambda report: not report["pending"])


@pytest.fixture
def local_cell(nb, tmp_path):
    """Start a cell that keeps the kernel busy. The function that it returns ends that cell."""
    flag = tmp_path / "enough"

    def start():
        wait = f"while not os.path.exists({str(flag)!r}): time.sleep(0.02)"
        cell = nb.send(f"import os, time\nprint('local', flush=True)\n{wait}")
        nb.wait_for_text(cell, "local")
        return lambda: (flag.touch(), nb.finish(cell))[1]

    yield start
    flag.touch()


@pytest.fixture
def late_stop(nb):
    """Let an interrupted cell end before the ranks do, which is otherwise left to chance."""
    nb.run(
        f"import time\nslowed = {CLUSTER}\n"
        "def stop_late():\n"
        "    del slowed.stop\n"
        "    while slowed.status().state == 'busy': time.sleep(0.02)\n"
        "    slowed.stop()\n"
        "slowed.stop = stop_late"
    )


def test_questions_publish_nothing_and_other_targets_are_answered_as_before(nb):
    assert ask(nb)["counts"] == {"idle": 2}
    assert ask_control(nb, {"target_name": "another"}) == {"status": "ok", "comms": {}}
    published = []
    while len(published) < 2:
        message = nb.client.get_iopub_msg(timeout=60)
        if message["parent_header"].get("msg_type") == "comm_info_request":
            published.append(message)
    assert [message["content"]["execution_state"] for message in published] == ["busy", "idle"]
    last = f"{nb.client.session.session}_{nb.client.session.pid}_{nb.client.session.message_count - 1}"
    assert {message["parent_header"]["msg_id"] for message in published} == {last}


def test_bad_requests_change_nothing(nb):
    before = [rank["pid"] for rank in ask(nb)["ranks"]]
    assert ask(nb, version=1, action="stop") == {"version": 2}
    assert "cannot 'explode'" in ask(nb, action="explode")["refusal"]
    assert "nothing was shut down" in act(nb, "stop", name="cluster-gone")["notice"]["text"]
    for flags, cause in [("-n 1", "running with other flags"), ("now", "not 'now'"), ("'", "quotes")]:
        notice = act(nb, "start", flags=flags)["notice"]
        assert notice["failed"] and cause in notice["text"]
    assert [rank["pid"] for rank in ask(nb, page="last", filter=" ")["ranks"]] == before


def test_flags_may_name_variables(nb):
    nb.run("flags = 2")
    assert "reusing its 2 ranks" in act(nb, "start", flags="-n $flags")["notice"]["text"]
    assert "2 ranks" in act(nb, "start", flags="-n {flags} --dry-run")["notice"]["text"]


def test_only_a_start_line_that_would_be_refused_is_reported(nb):
    nb.run("size = 2")
    for flags in ("-n 3", "-n 2 --seed 1", "-n $size --keep 1", ""):
        assert ask(nb, notebook_flags=flags)["refused_flags"] == flags
        assert "running with other flags" in nb.run(f"%ezpz_cluster start {flags}", check=False).text
    for flags in ("-n=2", "--backend DDP --tp 1  -n {size} --device auto"):
        assert ask(nb, notebook_flags=flags)["refused_flags"] is None
        assert "reusing" in nb.run(f"%ezpz_cluster start {flags}").text
    for unclear in (None, "-n $undefined", "-n {size + 1}", "-n", "'"):
        assert ask(nb, notebook_flags=unclear)["refused_flags"] is None


def test_interrupt_ends_a_cell_that_waits_for_input(nb):
    cell = nb.send("%%distributed\ninput('name?')")
    nb.wait_until(lambda: nb.prompts)
    act(nb, "interrupt")
    assert "Stopped" in nb.finish(cell).error


def test_interrupt_ends_a_background_cell_and_spares_a_local_one(nb, local_cell):
    background = nb.run(f"%%distributed --background\n{ENDLESS}")
    nb.wait_for_text(background, "training")
    end_local_cell = local_cell()
    act(nb, "interrupt")
    nb.wait_for_text(background, "Stopped")
    local = end_local_cell()
    assert local.ok and local.text == "local\n"


def test_stop_and_start_work_during_busy_cells(nb, local_cell, late_stop):
    processes = [psutil.Process(rank["pid"]) for rank in ask(nb)["ranks"]]
    cell = nb.send(f"%%distributed\n{ENDLESS}")
    nb.wait_for_text(cell, "training")
    assert act(nb, "stop")["state"] == "stopped"
    assert "their variables go with them" in nb.finish(cell).error and "are intact" not in cell.error
    assert not any(process.is_running() for process in processes)
    assert "No cluster is running" in act(nb, "restart")["notice"]["text"]

    end_local_cell = local_cell()
    assert ask(nb, action="start", flags="-n 2")["pending"] == "start"
    assert "under way" in ask(nb, action="start", flags="-n 2")["refusal"]
    assert act(nb, "stop")["state"] == "stopped"

    ask(nb, action="start", flags="-n 2")
    await_report(nb, lambda report: report["state"] != "stopped")
    assert end_local_cell().text == "local\n"
    assert "2" in nb.run("%distributed print(world_size)").text  # it waits for the ranks


def test_restart_works_during_a_background_cell(nb, local_cell, late_stop):
    before = {rank["pid"] for rank in ask(nb)["ranks"]}
    nb.wait_for_text(background := nb.run(f"%%distributed --background\n{ENDLESS}"), "training")
    end_local_cell = local_cell()
    report = act(nb, "restart")
    assert report["counts"] == {"idle": 2} and not before & {rank["pid"] for rank in report["ranks"]}
    assert "Cluster ready" in report["notice"]["text"]
    assert end_local_cell().text == "local\n"
    assert "their variables go with them" in background.text and "are intact" not in background.text


def test_a_refusal_to_keep_variables_is_shown_after_its_notes(nb):
    nb.run(
        "from ezpz_nb.session.output import target\n"
        "from ezpz_nb.protocol import errors\n"
        "def refuse(proceed, operation):\n"
        "    if type(operation).__name__ != 'RestartRanks': return proceed(operation)\n"
        "    progress = target.Notice(target.current_output())\n"
        "    progress.show('Saving')\n"
        "    target.current_output().write(f'keep={operation.keep_variables}\\n', 'stderr')\n"
        "    progress.show('Saved')\n"
        "    target.Notice(target.current_output()).show('Checking')\n"
        "    raise errors.UsageError('No room.')\n"
        "patched = get_ipython().magics_manager.registry['EzpzMagics'].cluster\n"
        "patched.wrappers.append(refuse)"
    )
    try:
        notice = act(nb, "restart", keep=True)["notice"]
    finally:
        nb.run("patched.wrappers.clear()")
    assert notice["failed"] and notice["text"] == "Saved\nkeep=True\nChecking\nNo room."


def test_only_jupyterlab_is_told_of_a_missing_extension_and_only_once(tmp_path, request):
    kernel = Kernel(tmp_path)
    request.addfinalizer(kernel.close)
    kernel.run(
        "from ezpz_nb.notebook.frontend import absence; absence._ANSWER_SECONDS = 0\n%load_ext ezpz_nb"
    )

    def run_with(metadata):
        message = kernel.client.session.msg(
            "execute_request", {"code": "pass", "silent": False}, metadata=metadata
        )
        kernel.client.shell_channel.send(message)
        cell = kernel.cells[message["msg_id"]] = Cell(message["msg_id"])
        return kernel.finish(cell)

    jupyterlab, vs_code = {"cellId": "1", "deletedCells": []}, {"cellId": "vscode-notebook-cell:/a.ipynb#1"}
    assert run_with({}).text == run_with(vs_code).text == ""
    told = run_with(jupyterlab)
    assert "no Ranks panel" in told.text and run_with(jupyterlab).text == ""
    ask(kernel)  # it was there after all
    kernel.wait_until(lambda: told.text == "")


def world(size):
    states = {5: "stuck", 700: "dead"}
    ranks = (
        RankStatus(rank, f"Node{rank // 4:04}", f"cuda:{rank % 4}", rank, states.get(rank, "busy"), 10)
        for rank in range(size)
    )
    return ClusterStatus("busy", tuple(ranks))


@pytest.mark.parametrize(
    ("wanted", "ranks"),
    [
        ("0,2-3", [0, 2, 3]),
        ("DEAD", [700]),
        ("node0001", [4, 5, 6, 7]),
        ("0-7 cuda:1", [1, 5]),
        ("9999", []),
        (".*", []),
    ],
)
def test_filter(wanted, ranks):
    assert [rank["rank"] for rank in describe_ranks(world(1024), wanted)["ranks"]] == ranks


def test_pages_hold_every_rank_once_with_trouble_first():
    status = world(1024)
    pages = [describe_ranks(status, page=page) for page in range(64)]
    ranks = [rank["rank"] for page in pages for rank in page["ranks"]]
    assert ranks[:3] == [700, 5, 0] and sorted(ranks) == list(range(1024))
    assert describe_ranks(status, page=99) == pages[-1] and describe_ranks(status, page=-1) == pages[0]
    assert pages[0]["memory"] == 10230  # without the dead rank's


def test_a_report_stays_small_in_any_world():
    assert len(json.dumps(describe_ranks(world(16384)))) < 2500
