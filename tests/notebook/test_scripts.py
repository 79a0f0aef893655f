"""Code that was written for torchrun runs in a cell."""

import pytest

from tests.notebook.helpers import assert_collectives_work, by_rank, fails_on_ranks, on_ranks, stop
from tests.support.manual import cells_under

SCRIPT = """
import argparse, multiprocessing, sys, time
import torch
from torch.distributed import barrier, destroy_process_group, get_rank, init_process_group

class Scale(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 0 + args.lr

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=1)
    parser.add_argument("--then", default="")
    args = parser.parse_args()
    multiprocessing.set_start_method("spawn")
    init_process_group("gloo")
    scale = torch.nn.parallel.DistributedDataParallel(Scale(1, 1))
    exec(args.then)
    barrier()
    destroy_process_group()
    sys.exit(0)
"""


@pytest.fixture
def script(nb, tmp_path):
    (tmp_path / "a_script.py").write_text(SCRIPT)
    nb.run(f"import os; old_folder = os.getcwd(); os.chdir({str(tmp_path)!r})")
    yield "%run a_script.py"
    nb.run("os.chdir(old_folder)")
    on_ranks(nb, "for name in ('scale', 'first', 'earlier', 'model'): globals().pop(name, None)")


@pytest.mark.faults
def test_a_script_runs_again_and_leaves_its_variables_and_earlier_models(nb, script):
    on_ranks(nb, "earlier = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))")
    on_ranks(nb, f"{script} --lr 0.25\nfirst = scale")
    said = on_ranks(nb, "lr = 0.5\n%run -m a_script --lr {lr}\nprint('on')").text
    assert said.startswith("[0-1] on\n[0-1] `Scale` has a new definition, but `first`")
    assert by_rank(nb, "[each(torch.ones(1)).item() for each in (first, scale)]") == [[0.25, 0.5]] * 2
    assert by_rank(nb, "args.lr, sys.argv, __spec__") == [(0.5, [""], None)] * 2
    on_ranks(nb, "earlier(torch.tensor([2.0 * rank])).backward()")
    assert by_rank(nb, "earlier.module.weight.grad.item()") == [1, 1]


@pytest.mark.faults
def test_a_script_that_fails_ends_the_cell_and_leaves_its_variables(nb, script):
    cell = fails_on_ranks(nb, f"{script} --lr 3 --then 1/get_rank()\nprint('went' + ' on')")
    assert "Rank 0 raised ZeroDivisionError" in cell.error and "went on" not in cell.text
    assert "a_script.py line 19: barrier()" in cell.error and "interactiveshell" not in cell.error
    assert by_rank(nb, "args.lr") == [3, 3]
    assert "SystemExit: 4" in fails_on_ranks(nb, f"{script} --then sys.exit(4)").error
    assert "unrecognized arguments: --typo" in fails_on_ranks(nb, f"{script} --typo").text
    cell = nb.send(
        f"%%distributed\n{script} --then \"print('begun'); time.sleep(60)\"\nprint('went' + ' on')"
    )
    nb.wait_for_text(cell, "begun")
    assert "Stopped" in stop(nb, cell).error and "went on" not in cell.text
    assert_collectives_work(nb)


def test_a_running_scripts_variables_are_the_ones_that_move(nb, script, tmp_path):
    (tmp_path / "job.py").write_text("""import sys, time, torch, ezpz_nb
label, stays, step = sys.argv[1], sys.argv[1] == "second", 0
weight = torch.full([1], float(stays))
while stays:
    ezpz_nb.log(step=(step := step + 1), x=1); time.sleep(0.01)
    if step == 1: print("looping")
score = len(label)
""")
    on_ranks(nb, "%run job.py first")
    nb.wait_for_text(on_ranks(nb, "%run job.py second", "--background"), "looping")
    nb.run("%ezpz_pull label\n%ezpz_pull label[:3] as start\ntable = %ezpz_whos label")
    assert nb.value("(label, start, table.value[0])") == ("second", "sec", "'second'")
    assert "score" in nb.fail("%ezpz_pull score").error
    nb.run("stays = False\n%ezpz_push stays\n%ezpz_cluster wait")
    assert by_rank(nb, "score") == [6, 6]


def test_each_script_gets_the_modules_beside_it_as_they_are_now(nb, script, tmp_path):
    def write(folder, value):
        (tmp_path / folder / "parts").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "parts" / "size.py").write_text(f"SIZE = {value}")
        (tmp_path / folder / "helper.py").write_text(
            "from parts.size import SIZE\nclass Net: pass\nreads = []"
        )
        (tmp_path / folder / "train.py").write_text("from helper import SIZE, Net, reads\nreads.append(0)")

    def run(folder):
        on_ranks(nb, f"%run {folder}/train.py")
        return by_rank(nb, "SIZE, len(reads)")[0]

    write("a", 1)
    write("b", 2)
    (tmp_path / "helper.py").write_text("SIZE = 0")
    assert [run("a"), run("a"), run("b")] == [(1, 1), (1, 2), (2, 1)]
    write("b", 30)
    assert run("b") == (30, 1)
    on_ranks(nb, "%run a_script.py\nimport helper")
    assert run("a") == (1, 1)
    assert by_rank(nb, "helper.SIZE, __import__('helper') is helper") == [(0, True)] * 2
    on_ranks(nb, "del helper, Net, __import__('sys').modules['helper']")


@pytest.mark.faults
@pytest.mark.parametrize("destroy", ["dist.destroy_process_group()", "ezpz_nb.cleanup()"])
def test_the_rest_of_a_script_sees_no_group_once_it_has_destroyed_it(nb, script, tmp_path, destroy):
    (tmp_path / "job.py").write_text(f"""import ezpz_nb, torch.distributed as dist
seen = []
for _ in range(2):
    dist.init_process_group(); me = dist.get_rank(); seen.append(dist.is_initialized())
    {destroy}; seen.append(dist.is_initialized())
if me == 0: dist.barrier()
""")
    assert "has not been initialized" in fails_on_ranks(nb, "%run job.py").error
    assert by_rank(nb, "seen") == [[True, False] * 2] * 2
    assert_collectives_work(nb)


@pytest.mark.restarts
def test_pythonpath_and_a_scripts_own_modules_reach_new_ranks(new_kernel, tmp_path):
    for file, text in {
        "extra/mine.py": "",
        "project/network.py": "class Net: whose = 'the script'",
        "project/train.py": "from network import Net\nnet = Net()",
        "network.py": "class Net: whose = 'the notebook'",
    }.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(text)
    kernel = new_kernel()
    kernel.run(f"%ezpz_cluster start -n 1 --env PYTHONPATH={tmp_path / 'extra'}")
    kernel.run("import sys; sys.path.append('elsewhere')")
    on_ranks(kernel, "import mine\n%run project/train.py")
    kernel.run("%ezpz_cluster restart --keep-variables")
    assert by_rank(kernel, "net.whose, mine.__name__") == [("the script", "mine")]


def test_a_script_that_silences_ranks_does_so_only_while_it_runs(nb, script):
    silence = "import builtins, io; builtins.print = len; sys.stdout = io.StringIO()"
    assert on_ranks(nb, f"{script} --then '{silence}'\nprint('heard')").text == "[0-1] heard\n"


def test_a_script_with_bad_syntax_says_where(nb, script, tmp_path):
    (tmp_path / "a_script.py").write_text("x = 1\ny = (\n")
    error = fails_on_ranks(nb, script).error
    assert "SyntaxError" in error and "a_script.py:2" in error


def test_exiting_with_zero_ends_a_cell_well(nb):
    assert on_ranks(nb, "import sys; print(1); sys.exit(0); print(2)").text == "[0-1] 1\n"
    assert on_ranks(nb, "exit(); print(2)").text == ""
    with_every_warning = "import warnings; filters = warnings.filters[:]; warnings.simplefilter('always')"
    said = on_ranks(nb, f"{with_every_warning}\nsys.exit(0)").text
    on_ranks(nb, "warnings.filters[:] = filters")
    assert said == ""


@pytest.mark.faults
def test_ranks_may_destroy_and_make_the_group_at_different_times(nb):
    on_ranks(
        nb,
        "import time\nfor turn in range(2):\n"
        "    dist.destroy_process_group(); time.sleep(0.1 * (rank == turn))\n"
        "    dist.init_process_group('cpu:gloo', 'env://', rank=rank, world_size=2)",
    )
    assert_collectives_work(nb)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("world_size=3, rank=rank", "3 ranks, and the cluster has 2"),
        ("world_size=2, rank=1 - rank", "rank 1 on rank 0"),
        ("'nccl'", "NCCL needs GPUs"),
        ("backend='mpi'", "%env TORCH_BACKEND=mpi"),
    ],
)
def test_a_group_that_the_ranks_cannot_be_is_refused(nb, arguments, cause):
    assert cause in fails_on_ranks(nb, f"dist.init_process_group({arguments})").error


def test_the_manuals_script(nb, script):
    for cell in cells_under("From torchrun"):
        nb.run(cell)
    first, second = by_rank(nb, "model.module.weight.flatten().tolist()")
    assert first == second == pytest.approx([1] * 8, abs=0.05)


def test_ranks_have_the_variables_of_torchrun_and_no_framework(nb):
    names = "[__import__('os').environ[name] for name in ('GROUP_RANK', 'ROLE_RANK', 'ROLE_WORLD_SIZE')]"
    assert by_rank(nb, names) == [["0", "0", "2"], ["0", "1", "2"]]
    loaded = "{'lightning', 'pytorch_lightning', 'transformers'} & set(__import__('sys').modules)"
    assert by_rank(nb, f"dist.is_torchelastic_launched(), len({loaded})") == [(True, 0)] * 2


def test_a_child_of_a_rank_is_alone_in_mpi(nb):
    child = "[sys.executable, '-c', 'from mpi4py import MPI; print(MPI.COMM_WORLD.size)']"
    code = f"import os, subprocess, sys; subprocess.run({child}, env=dict(os.environ), close_fds=False, timeout=30);"
    assert on_ranks(nb, code).text == "[0-1] 1\n"
    on_ranks(nb, "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2")


def test_the_notebooks_variables_reach_the_ranks(nb):
    read = "[os.environ.get(name) for name in ('A_ROOT', 'A_GONE', 'A_OWN', 'LOCAL_RANK')]"
    nb.run("import os; os.environ.update(A_ROOT='/v 1', A_GONE='x', A_OWN='theirs', LOCAL_RANK='7')")
    try:
        on_ranks(nb, "import os; os.environ['A_OWN'] += str(rank)", "--ranks 0")
        nb.run("del os.environ['A_GONE']; os.environ['ZE_AFFINITY_MASK'] = '1'")
        assert "use their old ZE_AFFINITY_MASK until" in on_ranks(nb, "import os").text
        assert by_rank(nb, read) == [["/v 1", None, "theirs0", "0"], ["/v 1", None, "theirs", "1"]]
    finally:
        nb.run(
            "for name in ('A_ROOT', 'A_OWN', 'LOCAL_RANK', 'ZE_AFFINITY_MASK'): os.environ.pop(name, None)"
        )
        on_ranks(nb, "pass")


@pytest.mark.restarts
def test_autoreload_from_ipythons_configuration_is_on_for_the_ranks(new_kernel, tmp_path):
    (profile := tmp_path / "ipython" / "profile_default").mkdir(parents=True)
    lines = ["%load_ext autoreload", "%autoreload 2"]
    (profile / "ipython_config.py").write_text(f"c.InteractiveShellApp.exec_lines = {lines}")
    kernel = new_kernel(env={"IPYTHONDIR": str(profile.parent)})
    kernel.run("%ezpz_cluster start -n 2")

    def edit(value):
        kernel.run(
            f"import os, time; open('edited.py', 'w').write('def f(): return {value}')\n"
            f"os.utime('edited.py', (time.time() + {10 * value},) * 2)"
        )

    edit(1)
    on_ranks(kernel, "from edited import f")
    edit(2)
    assert by_rank(kernel, "f()") == [2, 2]
    kernel.run("%autoreload 0")
    edit(3)
    assert by_rank(kernel, "f()") == [2, 2]


def test_library_frames_are_hidden_until_asked_for(nb):
    error = fails_on_ranks(nb, "torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(3))").error
    assert "in Linear.forward" in error and "_call_impl" not in error
    assert "frames of libraries (torch) are hidden" in error
    assert "_call_impl" in nb.run("%distributed %tb").text
