"""The simulated device notices the mistakes that the other tests rely on it to notice."""

import os
import subprocess
import sys

import pytest

from tests.support.devices import needs_simulated

pytestmark = [pytest.mark.accelerator, needs_simulated]

SCRIPT = """
import threading
import pytest, torch
sim = torch.sim

# Each thread has its own current device, and a wait for an event touches that one.
sim.set_device(2)
x = torch.arange(4.0, device="sim")
event = sim.current_stream().record_event()
assert (str(x.device), sim.touched()) == ("sim:2", [2])
thread = threading.Thread(target=event.synchronize)
thread.start(); thread.join()
assert sim.touched() == [0, 2]

for other in (torch.ones(4), torch.ones(4, device="sim:1")):
    with pytest.raises(RuntimeError, match="same device"):
        x + other

# A non-blocking copy arrives only with a wait for its own stream or event.
side = sim.Stream()
with sim.stream(side):
    copy = x.to("cpu", non_blocking=True)
    done = side.record_event()
x += 1
sim.current_stream().synchronize()
assert copy.is_pinned() and copy.isnan().all()
done.synchronize()
assert copy.tolist() == [0, 1, 2, 3]

source = torch.zeros(2).pin_memory()
arrived = source.to("sim", non_blocking=True)
source += 5
assert arrived.tolist() == [5, 5]

for waiting in (lambda: x.sum().item(), x.tolist, x.nonzero, lambda: x[x > 1], sim.synchronize):
    before = sim.waits()
    waiting()
    assert sim.waits() == before + 1, waiting
before = sim.waits()
(x @ x).exp().to("cpu", non_blocking=True)
assert sim.waits() == before

torch.manual_seed(0)
on_cpu, first = torch.get_rng_state(), torch.rand(3, device="sim:1").tolist()
assert torch.rand(3, device="sim:2").tolist() == first != torch.rand(3, device="sim:1").tolist()
torch.nn.functional.dropout(x)
assert torch.get_rng_state().equal(on_cpu) and torch.rand(3).tolist() != first

used = torch.accelerator.memory_allocated()
sim.set_memory_limit(used + 1000)
block = torch.empty(600, dtype=torch.uint8, device="sim")
assert torch.accelerator.memory_allocated() == used + 600
with pytest.raises(torch.OutOfMemoryError):
    block.clone()
del block
assert torch.accelerator.memory_allocated() == used < torch.accelerator.max_memory_allocated()
"""


def test_it_behaves_as_a_gpu_does(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "SIM_TOUCH_LOG": str(tmp_path / "touched")}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [line.split()[1] for line in (tmp_path / "touched").read_text().splitlines()] == ["2", "0", "1"]
