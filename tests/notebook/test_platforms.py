"""Starts that fail, clusters without recovery, and what the doctor finds out about recovery."""

import re
import subprocess
import sys

import pytest

from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import CLUSTER, assert_collectives_work, by_rank, fails_on_ranks, on_ranks

pytestmark = pytest.mark.faults

# What is ours among the attributes of torch's modules and classes, and in its lists of hooks.
PATCHES = """
import sys, types
def is_ours(value):
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return isinstance(code, types.CodeType) and "/ezpz_nb/" in code.co_filename
def values(holder):
    return [each for name, value in list(vars(holder).items()) if name != "__builtins__" for each in (value.values() if isinstance(value, dict) else [value])]
modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] == "torch" and type(module) is types.ModuleType]
classes = [value for module in modules for value in values(module) if issubclass(type(value), type) and str(value.__module__).startswith("torch")]
kinds = (types.FunctionType, types.MethodType, staticmethod)
patches = len({id(value) for holder in modules + classes for value in values(holder) if type(value) in kinds and is_ours(value)})
"""


def test_an_error_in_set_up_names_its_rank_and_host_while_the_others_wait(own_kernel, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'ezpz_nb.engine' in open('/proc/self/cmdline').read().split('\\0'):\n"
        "    import torch\n"
        "    real = torch.distributed.TCPStore\n"
        "    torch.distributed.TCPStore = lambda *a, **k: 1 / 0 if os.environ['PMI_RANK'] == '1' else real(*a, **k)\n"
    )
    error = own_kernel.fail(f"%ezpz_cluster restart --reset-flags -n 2 --env PYTHONPATH={tmp_path}").error
    assert re.search(r"rank 1 on \S+ failed in set-up", error) and "ZeroDivisionError" in error
    assert "No cluster" in own_kernel.fail("%distributed 1").error


def test_the_start_has_the_time_that_it_is_given(own_kernel):
    error = own_kernel.fail("%ezpz_cluster restart --reset-flags -n 2 --start-timeout 0.2").error
    assert "within 0.2 s (--start-timeout" in error
    assert "seconds above 0" in own_kernel.fail("%ezpz_cluster start --start-timeout nan").error
    assert (
        "no program no-such-box" in own_kernel.fail("%ezpz_cluster start --wrapper 'no-such-box run'").error
    )


@pytest.mark.restarts
def test_without_recovery_torch_is_as_it_was_and_a_fault_still_ends_the_cell(own_kernel, nb):
    on_ranks(nb, PATCHES)
    assert min(by_rank(nb, "patches")) >= 9
    flags = "--no-recovery --wrapper 'env BOX=inside' --env SLURM_JOB_GPUS=0,1 --env TORCH_DEVICE= --env CUDA_VISIBLE_DEVICES="
    started = own_kernel.run(f"%ezpz_cluster restart --reset-flags -n 2 {flags}").text
    assert "Recovery is off" in started
    assert re.search("use the CPU, though there are GPUs: .*(CPUs only|hidden by CUDA_VISIBLE)", started)
    on_ranks(own_kernel, PATCHES)
    assert by_rank(own_kernel, "patches, __import__('os').environ['BOX']") == [(0, "inside")] * 2

    assert "nothing was repaired or compared" in fails_on_ranks(own_kernel, "1 / 0").error
    assert_collectives_work(own_kernel)
    error = fails_on_ranks(own_kernel, "kept = 7\n1 / rank\ndist.barrier()").error
    assert error.startswith("Rank 0 raised ZeroDivisionError") and "cannot be freed: rank 1" in error
    own_kernel.run("%ezpz_pull kept")
    assert own_kernel.value("kept") == 7
    own_kernel.run("%ezpz_cluster stop")


def test_only_an_error_in_our_hooks_names_the_way_out(nb):
    assert "--no-recovery" not in fails_on_ranks(nb, "dist.group.WORLD.send('no tensors')").error
    on_ranks(nb, "from ezpz_nb.recovery import updates; sound, updates.parts = updates.parts, None")
    try:
        assert (
            "restart --no-recovery"
            in fails_on_ranks(nb, "torch.optim.SGD([torch.ones(1)], lr=1).step()").error
        )
    finally:
        on_ranks(nb, "updates.parts = sound")
    assert_collectives_work(nb)


@pytest.mark.accelerator
@pytest.mark.restarts
def test_the_doctor_recovers_from_real_faults():
    command = [sys.executable, "-m", "ezpz_nb", "doctor", "--recovery", "-n", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"(?m)^ok +(Torch|Error|Stop|Deadlock) ", result.stdout) == [
        "Torch",
        "Error",
        "Stop",
        "Deadlock",
    ]


def test_a_backend_that_cannot_abort_is_named(nb):
    as_xccl = "c10d.why_unclosable = lambda group: 'no abort here' * (group is not dist.group.WORLD)"
    on_ranks(nb, f"from ezpz_nb.compat import c10d\nreal = c10d.why_unclosable\n{as_xccl}")
    try:
        assert "no abort here, so a fault" in on_ranks(nb, "pair = dist.new_group([0, 1])").text
        assert "lost" not in fails_on_ranks(nb, "1 / 0").error
        assert_collectives_work(nb)
        nb.run(f"from ezpz_nb.protocol.requests import Probe; ranks = {CLUSTER}.session.ranks")
        assert nb.value("ranks.owner.run(ranks.call([1], Probe(), 30))[1]['refusal']") == "no abort here"
    finally:
        on_ranks(nb, "c10d.why_unclosable = real; dist.destroy_process_group(pair)")


def test_every_rank_meets_for_a_group_that_is_split_from_the_default_one(nb4):
    split = "c10d.NewGroup = lambda name, members, _: real(name, members, True)"
    on_ranks(nb4, f"from ezpz_nb.compat import c10d\nreal = c10d.NewGroup\n{split}")
    try:
        error = fails_on_ranks(nb4, "1 / (3 - rank); dist.new_group([0, 1])").error
        assert "Ranks 0-2 could not go on alone" in error
        on_ranks(nb4, "pair = dist.new_group([0, 1])\nif rank < 2: dist.barrier(pair)")
    finally:
        on_ranks(nb4, "c10d.NewGroup = real")


NEW_NCCL2 = """
import os, datetime, torch, torch.distributed as dist
from ezpz_nb.compat import c10d
kind = torch._C._distributed_c10d.ProcessGroupNCCL2
options = kind.Options()
options._timeout, options.group_name = datetime.timedelta(days=7), "3"
options.enable_reconfigure = True  # or it would look for a GPU at once
c10d._COPIED_OPTIONS += ("enable_reconfigure",)
old = kind(dist.HashStore(), 0, 2, options)
class group:
    rank, size, _get_backend, _device_types, bound_device_id = lambda: 0, lambda: 2, lambda _: old, ["cuda"], None
new = c10d._new_accelerated(dist.HashStore(), group, old)
print(new.name(), new.options._timeout.days, new.options.group_name, c10d.operations_begun(group),
      c10d.has_failed(group), repr(c10d.why_unclosable(group)), flush=True)
os._exit(0)  # without a GPU, the backend's destructor crashes
"""


def test_torchs_own_nccl2_takes_the_calls_that_repair_makes_before_it_connects():
    import torch

    if not hasattr(torch._C._distributed_c10d, "ProcessGroupNCCL2"):
        pytest.skip("this torch has no nccl2")
    result = subprocess.run([sys.executable, "-c", NEW_NCCL2], capture_output=True, text=True, timeout=100)
    assert result.stdout == "nccl2 7 3 0 False ''\n", result.stderr


def test_local_rank_is_set_before_the_backend_chooses_its_device():
    code = """import os, torch, ezpz_nb
torch.distributed.init_process_group = lambda *_, **__: (print(os.environ["LOCAL_RANK"], flush=True), os._exit(0))
ezpz_nb.setup_torch()"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100) == "0\n"


@pytest.mark.skipif(torch_version() < (2, 6), reason="DeviceMesh does not split groups yet")
def test_the_default_group_can_be_split_after_a_repair_and_a_fault_leaves_nobody_waiting_in_that(nb):
    split = "from torch.distributed import device_mesh\nboth = device_mesh.split_group(split_ranks=[[0, 1]])"
    fails_on_ranks(nb, "1 / rank; dist.barrier()")
    assert "could not go on alone" in fails_on_ranks(nb, f"1 / rank\n{split}").error
    on_ranks(
        nb,
        f"{split}\nalone = dist.split_group(None, [[1]]); x = torch.ones(1); dist.all_reduce(x, group=both)",
    )
    assert by_rank(nb, "(x.item(), isinstance(alone, dist.ProcessGroup))") == [(2, False), (2, True)]
    on_ranks(nb, "dist.destroy_process_group(both)\nif rank: dist.destroy_process_group(alone)")
