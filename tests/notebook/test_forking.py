"""Ranks that are forked from one import of torch."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from tests.notebook.forking import assert_forked_ranks_are_like_plain_ones, how_ranks_started, server_of
from tests.notebook.helpers import (
    assert_all_end,
    assert_collectives_work,
    by_rank,
    descendants,
    eventually,
    fails_on_ranks,
    is_alive,
    on_ranks,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked on Linux only")

REUSED = ["forked from the last launch's server"]
TRAINING = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())
def step(fails=False):
    model(torch.rand(4)).sum().backward()
    assert not fails
    optimizer.step(); optimizer.zero_grad()
step()
"""
# Python runs this in every process as it starts. It acts when torch is imported, as a part of torch would.
AT_IMPORT = """
import sys
def on_event(event, arguments):
    if event == "import" and arguments[0] == "torch.nn":
        {action}
sys.addaudithook(on_event)
"""


def restart(kernel, flags=""):
    kernel.run(f"%ezpz_cluster restart --reset-flags -n 2 {flags}")
    return how_ranks_started(kernel)


def site_folder(folder, source):
    """Return the flag that has each process of a launch run this source first."""
    (folder / "sitecustomize.py").write_text(source)
    return f"--env PYTHONPATH={folder}"


@pytest.mark.faults
def test_a_forked_rank_is_like_a_plain_one(own_kernel):
    assert_forked_ranks_are_like_plain_ones(own_kernel, "-n 2 --env OMP_NUM_THREADS=2 --env GREETING='a b'")


@pytest.mark.restarts
def test_it_is_without_an_mpi_launcher_too(own_kernel):
    assert_forked_ranks_are_like_plain_ones(own_kernel, "-n 2 --launcher none")


@pytest.mark.restarts
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_each_rank_gets_the_cpus_that_its_launcher_chose(own_kernel):
    assert restart(own_kernel, "--env HYDRA_BINDING=hwthread") == ["forked"]
    one, other = by_rank(own_kernel, "sorted(__import__('os').sched_getaffinity(0))")
    assert len(one) == len(other) == 1 and one != other


def test_restart_uses_the_server_again_until_what_it_imported_has_changed(own_kernel, tmp_path):
    flag = site_folder(tmp_path, "VERSION = 1")
    restart(own_kernel, flag)
    server = server_of(own_kernel)
    on_ranks(own_kernel, "torch.changed_by_a_cell = True")
    assert restart(own_kernel, flag) == REUSED and server_of(own_kernel) == server
    assert by_rank(own_kernel, "hasattr(torch, 'changed_by_a_cell')") == [False, False]

    site_folder(tmp_path, "VERSION = 22")
    assert restart(own_kernel, flag) == ["forked"] and not is_alive(server)
    assert by_rank(own_kernel, "__import__('sitecustomize').VERSION") == [22, 22]


@pytest.mark.restarts
def test_another_environment_or_directory_gets_a_new_server(new_kernel, tmp_path):
    kernel = new_kernel()
    restart(kernel)
    kernel.run("%env TORCH_LOGS=recompiles")
    assert restart(kernel) == ["forked"]
    (tmp_path / "elsewhere").mkdir()
    kernel.run("%cd elsewhere")
    assert restart(kernel) == ["forked"]
    assert by_rank(kernel, "__import__('os').getcwd()") == [str(tmp_path / "elsewhere")] * 2
    (tmp_path / "elsewhere" / "written_later.py").write_text("VALUE = 3")
    assert restart(kernel) == REUSED
    assert by_rank(kernel, "__import__('written_later').VALUE") == [3, 3]


@pytest.mark.restarts
@pytest.mark.parametrize(
    "action, reason",
    [
        ("sys.kept = open('/dev/full')", "the imports opened the device /dev/full"),
        ("sys.kept = open(__file__)", "sitecustomize.py open"),
        ("__import__('_thread').start_new_thread(__import__('time').sleep, (600,))", "started a thread"),
    ],
    ids=["device", "file", "thread"],
)
def test_ranks_start_plainly_after_imports_that_a_fork_would_break(own_kernel, tmp_path, action, reason):
    (way,) = restart(own_kernel, site_folder(tmp_path, AT_IMPORT.format(action=action)))
    assert way.startswith("not forked") and way.endswith(reason)
    assert_collectives_work(own_kernel)


@pytest.mark.restarts
def test_a_rank_that_differs_from_the_server_starts_plainly_and_recovers_with_the_others(
    own_kernel, tmp_path
):
    source = "import os\nif os.environ.get('PMI_RANK') == '1': os.umask(0o027)"
    assert sorted(restart(own_kernel, site_folder(tmp_path, source))) == [
        "forked",
        "not forked, since it differs from its host's fork server in: umask",
    ]
    assert by_rank(own_kernel, "__import__('os').umask(0) == 0o027") == [False, True]
    on_ranks(own_kernel, TRAINING)
    fails_on_ranks(own_kernel, "step(fails=rank == 1); step()")
    on_ranks(own_kernel, "step()")
    one, other = by_rank(own_kernel, "model.module.weight.tolist()")
    assert one == other


@pytest.fixture
def cgroup(own_kernel):
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    if not mounts or not os.access(mounts[0] + own, os.W_OK):
        pytest.skip("needs a cgroup of version 2 that this user may write to")
    folder = Path(mounts[0] + own, f"ezpz-nb-test-{os.getpid()}")
    folder.mkdir()
    yield folder
    own_kernel.run("%ezpz_cluster stop")
    eventually(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


@pytest.mark.restarts
def test_a_rank_with_a_cgroup_of_its_own_stays_in_it(own_kernel, tmp_path, cgroup):
    source = f"import os, pathlib\nif os.environ.get('PMI_RANK') == '1': pathlib.Path('{cgroup}/cgroup.procs').write_text('0')"
    assert max(restart(own_kernel, site_folder(tmp_path, source))).endswith("fork server in: cgroup")
    assert by_rank(own_kernel, f"{cgroup.name!r} in open('/proc/self/cgroup').read()") == [False, True]


@pytest.mark.restarts
def test_no_rank_gets_what_an_import_made_of_another_ranks_variable(own_kernel, tmp_path):
    action = "sys.rank_at_import = __import__('os').environ['PMI_RANK']"
    ways = restart(own_kernel, site_folder(tmp_path, AT_IMPORT.format(action=action)))
    assert by_rank(own_kernel, "__import__('sys').rank_at_import") == ["0", "1"]
    assert len(ways) == 2 and max(ways).endswith("variable PMI_RANK, which the imports read")


@pytest.mark.restarts
def test_a_wrapper_is_the_ancestor_of_its_rank(own_kernel):
    (way,) = restart(own_kernel, "--wrapper 'timeout 600'")
    assert way.startswith("not forked")
    ancestors = by_rank(own_kernel, "[each.name() for each in __import__('psutil').Process().parents()]")
    assert all("timeout" in names for names in ancestors)


@pytest.mark.restarts
def test_an_import_that_fails_is_reported_as_without_a_server(own_kernel, tmp_path):
    flag = site_folder(tmp_path, AT_IMPORT.format(action="raise OSError('libbroken.so is missing')"))
    error = own_kernel.fail(f"%ezpz_cluster restart --reset-flags -n 2 {flag}").error
    assert "libbroken.so is missing" in error


@pytest.mark.restarts
def test_ranks_outlive_their_server(own_kernel):
    restart(own_kernel)
    on_ranks(own_kernel, TRAINING)
    processes = descendants(own_kernel)
    server_of(own_kernel).kill()
    on_ranks(own_kernel, "step()")
    assert restart(own_kernel) == ["forked"]
    assert_all_end(processes)


@pytest.mark.parametrize("fork", ["", pytest.param("--no-fork", marks=pytest.mark.restarts)])
def test_stop_runs_exit_handlers_once_and_leaves_no_process(own_kernel, tmp_path, fork):
    restart(own_kernel, fork)
    assert restart(own_kernel, fork) == REUSED or fork
    handler = f"lambda: open('{tmp_path}/ended', 'a').write(str(rank))"
    on_ranks(
        own_kernel,
        f"import atexit, subprocess\natexit.register({handler})\nsubprocess.Popen(['sleep', '99'])",
    )
    processes = descendants(own_kernel)
    own_kernel.run("%ezpz_cluster stop")
    assert not any(map(is_alive, processes))
    assert sorted(Path(tmp_path, "ended").read_text()) == ["0", "1"]


@pytest.mark.restarts
@pytest.mark.parametrize("during_restart", [False, True])
def test_a_killed_kernel_leaves_no_process_of_a_reused_server(new_kernel, during_restart):
    kernel = new_kernel()
    restart(kernel)
    assert restart(kernel) == REUSED
    pid = kernel.value("__import__('os').getpid()")
    processes = descendants(kernel)
    if during_restart:
        engine = psutil.Process(by_rank(kernel, "__import__('os').getpid()")[0])
        kernel.send("%ezpz_cluster restart")
        assert_all_end([engine])
        processes += kernel.offspring(pid)
    psutil.Process(pid).kill()
    assert_all_end(processes)
