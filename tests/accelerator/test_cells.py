"""Starting, logging, moving variables, inspecting and profiling, with the tensors on an accelerator."""

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks
from tests.support.devices import BACKEND, DEVICE, ON_GPU, needs_accelerator, needs_simulated

pytestmark = [pytest.mark.accelerator, needs_accelerator]
METRICS = "get_ipython().run_line_magic('ezpz_metrics', '')"
TRAINING = """
torch.manual_seed(0)
model = ezpz.wrap_model(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)), use_fsdp={sharded})
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
def step():
    optimizer.zero_grad()
    loss = model(torch.randn(3, 4, device=device)).square().mean()
    loss.backward(); optimizer.step(); schedule.step()
    return loss
"""


@needs_simulated
def test_a_bare_start_takes_every_device_and_each_rank_touches_its_own(new_kernel):
    kernel = new_kernel()
    assert "4 ranks" in kernel.run("%ezpz_cluster start").text
    on_ranks(kernel, TRAINING.format(sharded=None) + "for _ in range(3): ezpz.log(loss=step())")
    kernel.run("%ezpz_whos\n%ezpz_inspect model\n%ezpz_pull model\n%ezpz_cluster save\n%ezpz_cluster restore")
    found = by_rank(kernel, "(str(device), torch.sim.touched(), dist.get_backend())")
    assert found == [(f"sim:{rank}", [rank], BACKEND) for rank in range(4)]
    assert kernel.value("__import__('torch').sim.touched()") == []
    assert "would need 5 devices" in kernel.fail("%ezpz_cluster restart -n 5 --device sim").text

    kernel.run("%ezpz_cluster restart --reset-flags -n 1 --device cpu")
    on_ranks(kernel, TRAINING.format(sharded=None) + "import os; ezpz.log(loss=step())")
    kernel.run("%ezpz_cluster save")
    assert by_rank(kernel, "(torch.sim.touched(), os.environ['ACCELERATE_USE_CPU'])") == [([], "true")]


def test_the_doctor_is_content(nb):
    report = nb.run("%ezpz_cluster doctor", timeout=100).text
    assert DEVICE in report and "FAIL" not in report


@needs_simulated
@pytest.mark.parametrize("sharded", [False, True])
def test_logging_adds_no_wait_to_a_step_and_recovery_one(nb, sharded):
    code = """def waits(work):
    before = torch.sim.waits()
    for _ in range(10): work()
    return torch.sim.waits() - before
for _ in range(3): step()
counted = waits(step), waits(lambda: ezpz.log(loss=step(), **ezpz.get_memory_metrics()))"""
    on_ranks(nb, TRAINING.format(sharded=sharded) + code)
    assert by_rank(nb, "counted") == [(10, 10)] * 2


def test_logged_values_are_those_of_the_moment_from_any_stream(nb):
    code = """module, loss = getattr(torch, device.type), torch.zeros((), device=device)
module.synchronize()
with module.stream(module.Stream()):
    for step in range(4):
        loss.copy_(torch.tensor(float(step)).pin_memory(), non_blocking=True)
        ezpz.log(loss=loss, half=loss.half(), count=loss.long())"""
    on_ranks(nb, code)
    assert nb.value(f"{METRICS}[['loss', 'half', 'count']].values.tolist()") == [[n] * 3 for n in range(4)]


def test_memory_is_reported(nb):
    on_ranks(nb, "block = torch.empty(2**26, dtype=torch.uint8, device=device)")
    assert all(each >= 1 / 16 for each in by_rank(nb, "ezpz.get_memory_metrics()['mem_alloc']"))
    assert f"{DEVICE}:0" in nb.run("%ezpz_cluster status").text
    on_ranks(nb, "del block")


def test_pulled_variables_arrive_whole_on_the_cpu(nb):
    code = """net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).to(device)
net[1].weight = net[0].weight
net[0].weight.SCB = torch.arange(2.0, device=device)
model, values = torch.nn.parallel.DistributedDataParallel(net), torch.arange(3, device=device).bfloat16()
sharded = ezpz.wrap_model(torch.nn.Linear(2, 2))
whole = sharded.weight.full_tensor().tolist()"""
    on_ranks(nb, code)
    nb.run("%ezpz_pull model values sharded whole")
    tensors = "[values, model[0].weight.SCB, *model.parameters(), *sharded.parameters()]"
    assert nb.value(f"{{str(each.device) for each in {tensors}}}") == {"cpu"}
    assert nb.value("(values.tolist(), model[0].weight.SCB.tolist())") == ([0, 1, 2], [0, 1])
    assert nb.value("model[0].weight is model[1].weight and sharded.weight.tolist() == whole")
    assert not nb.value(f"__import__('torch').{DEVICE}.is_initialized()")


def test_odd_parameters_keep_their_kind_when_they_are_restored_and_pulled(nb):
    code = """class NoDecay(torch.nn.Parameter): pass
odd = torch.nn.Sequential(torch.nn.Linear(2, 2, device=device), torch.nn.LazyLinear(1, device=device))
odd[0].bias = NoDecay(torch.ones(2, device=device)); odd[0].bias.group = "biases"
torch.set_default_device(device)"""
    on_ranks(nb, code)
    try:
        nb.run("%ezpz_cluster save\n%distributed torch.set_default_device(None)\n%ezpz_cluster restore")
        devices = "{odd[0].bias.device, odd[1].weight.device, torch.empty(1).device}"
        assert by_rank(nb, f"type(odd[0].bias) is NoDecay and {devices} == {{device}}") == [True, True]
    finally:
        on_ranks(nb, "torch.set_default_device(None)")
    nb.run("%ezpz_pull odd\nodd(__import__('torch').ones(2)); bias = odd[0].bias")
    assert nb.value("(type(bias).__name__, bias.group, bias.tolist())") == ("NoDecay", "biases", [1, 1])
    on_ranks(nb, "del odd, NoDecay")


def test_a_pushed_model_trains_on_the_device(nb):
    nb.run(
        "import torch\npushed = torch.nn.Linear(2, 1, bias=False); pushed.weight.data.fill_(2)\n%ezpz_push pushed"
    )
    code = """wrapped = ezpz.wrap_model(pushed, use_fsdp=False)
wrapped(torch.full((1, 2), rank + 1.0, device=device)).sum().backward()"""
    on_ranks(nb, code)
    assert (
        by_rank(nb, "(pushed.weight.tolist(), pushed.weight.grad.tolist())") == [([[2, 2]], [[1.5, 1.5]])] * 2
    )


def test_loader_workers_start_after_the_device_has(nb):
    code = """class Squares(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return index**2
torch.ones(1, device=device)
loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=2, pin_memory=True)"""
    on_ranks(nb, code)
    assert (
        by_rank(nb, "sum(batch.to(device, non_blocking=True).sum().item() for batch in loader)") == [140] * 2
    )


def test_running_out_of_memory_is_an_ordinary_error(nb):
    on_ranks(nb, "kept = torch.ones(3, device=device)")
    error = fails_on_ranks(nb, "torch.empty(2**42, device=device)").error
    assert "raised OutOfMemoryError" in error and "restart" not in error
    assert by_rank(nb, "kept.sum().item()") == [3, 3]


def test_an_error_in_a_kernel_says_what_is_lost(nb):
    on_ranks(nb, "note = 'on the CPU'")
    code = "torch.ones(3, device=device)[torch.tensor([7], device=device)].item()"
    error = fails_on_ranks(nb, code if ON_GPU else f"torch.sim.fail(); {code}").error
    try:
        assert "device-side assert" in error and "%ezpz_cluster restart" in error
        assert "Variables are intact" not in error
        assert by_rank(nb, "note") == ["on the CPU"] * 2
    finally:
        nb.run("%ezpz_cluster restart", timeout=100)


def test_inspection_finds_the_replica_that_differs(nb):
    on_ranks(nb, TRAINING.format(sharded=False) + "step(); model.module[1].bias.data += rank")
    text = nb.run("%ezpz_inspect model").text
    assert "1.bias" in text and "differ" in text
    assert DEVICE in nb.run("%ezpz_whos model").text


def test_an_offloaded_model_is_inspected_searched_and_pulled(nb):
    code = """from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
model = fully_shard(torch.nn.Linear(2, 2).to(device), offload_policy=CPUOffloadPolicy())
optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(1, 2, device=device)
model(x).sum().backward(); optimizer.step()"""
    on_ranks(nb, code, "--find-nan")
    error = fails_on_ranks(nb, "(0 * model(x)).sqrt().sum().backward()", "--find-nan").error
    assert "SqrtBackward0" in error and "forward line" in error
    nb.run("view = %ezpz_inspect model\n%ezpz_pull model")
    assert nb.value("float(view.table.norm[0])") == pytest.approx(nb.value("model.weight.norm().item()"))
    assert nb.value("int(view.memory.offloaded[0])") >= 36


@pytest.mark.parametrize("sharded", [False, True])
def test_the_search_for_a_nan_is_silent_on_healthy_training_and_names_the_operator(nb, sharded):
    code = """for _ in range(3):
    fetched = step().detach().to('cpu', non_blocking=True)
    getattr(torch, device.type).synchronize()
    assert fetched > 0"""
    on_ranks(nb, TRAINING.format(sharded=sharded) + code, "--find-nan")
    error = fails_on_ranks(nb, "(torch.ones(2, device=device) - 2 * rank).log(); step()", "--find-nan").error
    assert error.startswith("Rank 1") and "log" in error and "NaN" in error


@needs_simulated
def test_a_profile_waits_for_the_last_work_and_says_what_it_could_not_see(nb):
    on_ranks(nb, TRAINING.format(sharded=False))
    text = on_ranks(nb, "for _ in range(3): step()", "--profile").text
    assert "recorded no kernels" in text and "cannot tell whether a rank" in text and "aten::" in text
    on_ranks(nb, "last = torch.ones(2, device=device).to('cpu', non_blocking=True)", "--profile")
    assert by_rank(nb, "last.tolist()") == [[1, 1]] * 2
