"""What only a real GPU can show: its kernels, its graphs, and how it is found."""

import pytest

from tests.notebook.helpers import by_rank, on_ranks
from tests.support.devices import needs_gpu

pytestmark = [pytest.mark.accelerator, needs_gpu]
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
