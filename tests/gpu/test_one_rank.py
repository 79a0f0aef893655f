"""What a notebook does on one real GPU."""

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks
from tests.support.devices import needs_gpu

pytestmark = needs_gpu
METRICS = "get_ipython().run_line_magic('ezpz_metrics', '')"
KEEP_BUSY = "torch.cuda._sleep(3 * 10**9)"  # clock cycles: a second or two


def test_a_bare_start_takes_the_gpu(one):
    assert by_rank(one, "(str(device), dist.get_backend(), ezpz.get_gpus_per_node())") == [
        ("cuda:0", "nccl", 1)
    ]
    on_ranks(one, "block = torch.empty(2**30, dtype=torch.uint8, device=device)")
    assert "cuda:0" in one.run("%ezpz_cluster status").text
    assert by_rank(one, "ezpz.get_memory_metrics()['mem_alloc']")[0] >= 1
    assert "cannot share one GPU" in one.run("%ezpz_cluster start -n 2 --dry-run").text


def test_the_doctor_is_content(one):
    report = one.run("%ezpz_cluster doctor", timeout=100).text
    assert "FAIL" not in report


def test_variables_arrive_on_the_cpu_and_the_kernel_leaves_the_gpu_alone(one):
    code = """net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).to(device)
net[1].weight = net[0].weight
model, values = torch.nn.parallel.DistributedDataParallel(net), torch.arange(3, device=device).bfloat16()
sharded = ezpz.wrap_model(torch.nn.Linear(2, 2))"""
    on_ranks(one, code)
    one.run("%ezpz_pull model values sharded")
    assert one.value("{str(t.device) for t in [values, *model.parameters(), *sharded.parameters()]}") == {
        "cpu"
    }
    assert one.value("(values.tolist(), model[0].weight is model[1].weight)") == ([0, 1, 2], True)
    assert not one.value("__import__('torch').cuda.is_initialized()")


def test_logging_does_not_wait_for_the_device(one):
    code = f"""loss = torch.zeros((), device=device)
def log_three():
    for _ in range(3): ezpz.log(loss=loss, half=loss.half(), count=loss.long()); loss.add_(1)
log_three(); torch.cuda.synchronize()
{KEEP_BUSY}
log_three()
assert not torch.cuda.current_stream().query()"""
    on_ranks(one, code)
    assert one.value(f"{METRICS}[['loss', 'half', 'count']].values.tolist()") == [[n] * 3 for n in range(6)]


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_logging_does_not_spoil_the_capture_of_a_graph(one, mode):
    code = f"""import time
x, graph = torch.zeros((), device=device), torch.cuda.CUDAGraph()
for step in range(3):
    ezpz.log(x=x + step)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode={mode!r}); x += 1; time.sleep(0.5); graph.capture_end()
graph.replay(); ezpz.log(x=x)"""
    on_ranks(one, code)
    assert one.value(f"{METRICS}['x'].tolist()") == [0, 1, 2, 1]


def test_a_profile_has_the_time_on_the_device(one):
    on_ranks(
        one,
        "a = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16); a @ a; torch.cuda.synchronize()",
    )
    timed = """first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
first.record()
for _ in range(100): a @ a
last.record()"""
    on_ranks(one, timed, "--profile")
    seconds = by_rank(one, "first.elapsed_time(last) / 1000")[0]
    top = one.value("get_ipython().run_line_magic('ezpz_profile', '').ops.iloc[0].to_dict()")
    assert (top["name"], top["calls"], top["flops"]) == ("aten::mm", 100, 100 * 2 * 8192**3)
    assert seconds / 2 < top["device_seconds"] <= seconds * 1.01
    mfu = by_rank(one, f"ezpz.compute_mfu({top['flops']}, {top['device_seconds']})")[0]
    assert mfu is None or 0 < mfu < 100


def test_a_long_profile_is_cut_short_and_still_has_kernels(one):
    cell = on_ranks(one, "x = torch.ones(8, device=device)\nfor _ in range(300_000): x += 1", "--profile")
    assert "recording stopped" in cell.text
    assert (
        one.value("float(get_ipython().run_line_magic('ezpz_profile', '').ops['device_seconds'].sum())") > 0
    )


def test_flops_of_attention_are_those_of_the_cpu(one):
    code = "layer = torch.nn.TransformerEncoderLayer(64, 2, batch_first=True); on_cpu = ezpz.estimate_model_flops(layer, (2, 16, 64))"
    on_ranks(one, code)
    assert by_rank(one, "ezpz.estimate_model_flops(layer.to(device), (2, 16, 64)) / on_cpu") == [1]
    assert by_rank(one, "ezpz.estimate_model_flops(layer.bfloat16(), (2, 16, 64)) / on_cpu") == [1]


def test_loader_workers_start_after_cuda_has(one):
    code = """class Squares(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return index**2
loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=2, pin_memory=True)"""
    on_ranks(one, code)
    assert by_rank(one, "sum(batch.to(device).sum().item() for batch in loader)") == [140]


def test_running_out_of_memory_is_an_ordinary_error(one):
    on_ranks(one, "kept = torch.ones(3, device=device)")
    error = fails_on_ranks(one, "torch.empty(2**42, device=device)").error
    assert error.startswith("Rank 0 raised OutOfMemoryError") and "restart" not in error
    assert by_rank(one, "kept.sum().item()") == [3]


def test_a_device_side_assert_says_what_is_lost(one):
    on_ranks(
        one,
        "note = 'on the CPU'; model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))",
    )
    code = "dist.barrier(); torch.ones(3, device=device)[torch.tensor([7], device=device)].item()"
    error = fails_on_ranks(one, code).error
    try:
        assert "device-side assert" in error and "%ezpz_cluster restart" in error
        assert "Variables are intact" not in error
        assert by_rank(one, "note") == ["on the CPU"]
    finally:
        one.run("%ezpz_cluster restart", timeout=100)


def test_an_offloaded_model_is_inspected_searched_and_pulled(one):
    code = """from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
model = fully_shard(torch.nn.Linear(2, 2).to(device), offload_policy=CPUOffloadPolicy())
optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(1, 2, device=device)
model(x).sum().backward(); optimizer.step()"""
    on_ranks(one, code, "--find-nan")
    error = fails_on_ranks(one, "(0 * model(x)).sqrt().sum().backward()", "--find-nan").error
    assert "SqrtBackward0" in error and "forward line" in error
    one.run("view = %ezpz_inspect model\n%ezpz_pull model")
    assert one.value("float(view.table.norm[0])") == pytest.approx(one.value("model.weight.norm().item()"))
    assert one.value("int(view.memory.offloaded[0])") >= 72
