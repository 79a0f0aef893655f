"""`doctor --recovery`: real faults in the training of a small model, on the user's own devices."""

from __future__ import annotations

import contextlib
import io
import textwrap
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from ezpz_nb.job.doctor import FAIL, OK, WARN, Check
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.protocol.errors import CellError, EzpzError
from ezpz_nb.session.cluster import Cluster

_SET_UP = """
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

def step(before_backward=lambda: None):
    optimizer.zero_grad()
    loss = model(torch.full((4, 16), 1 / (rank + 1), device=device)).square().mean()
    before_backward()
    loss.backward()
    optimizer.step()

def weights():
    return torch.cat([each.detach().flatten() for each in model.parameters()])

for _ in range(3):
    step()
"""
_VERIFY = """
before = weights()
step()
first = weights()
dist.broadcast(first, 0)
assert torch.equal(first, weights()), "the replicas differ"
assert first.isfinite().all() and not torch.equal(first, before), "the model does not train"
"""
_CELL_SECONDS = 10
_SET_UP_SECONDS = 120  # a device's first use loads its libraries


@dataclass(frozen=True)
class _Drill:
    """A fault to cause on purpose, and the error that it should give."""

    name: str
    fault: str
    code: str
    expected: str  # the name of the error
    stop_after: float = _CELL_SECONDS


_DRILLS = (
    _Drill(
        "Error",
        "one rank raised while the others were in backward",
        "step(lambda: 1 / (world_size - 1 - rank))",
        "ZeroDivisionError",
    ),
    _Drill("Stop", "training was stopped", "while True: step()", "KeyboardInterrupt", stop_after=1),
    _Drill(
        "Deadlock",
        "the ranks waited for each other, and were stopped",
        "x = torch.ones(1, device=device)\ndist.recv(x, 0) if rank else dist.all_reduce(x)\nx.item()",
        "KeyboardInterrupt",
        stop_after=2,
    ),
)


def with_drills(checks: Iterable[Check], options: LaunchOptions) -> Iterator[Check]:
    """Yield the doctor's checks and then, if ranks can start, the outcome of each drill."""
    has_failed = False
    for check in checks:
        if check.verdict == FAIL:
            has_failed = True
        yield check
    if has_failed:
        yield Check("Recovery", WARN, "Not tried: mend what failed first.")
        return
    cluster = Cluster(**asdict(options))
    try:
        for drill in _DRILLS:
            with contextlib.redirect_stdout(io.StringIO()):  # hide what the cells print
                if cluster.status().state == "stopped":
                    cluster.start().run(_SET_UP, timeout=_SET_UP_SECONDS)
                check = _run(cluster, drill)
            yield check
            if check.verdict == FAIL:
                cluster.stop()
    except EzpzError as error:
        yield Check("Recovery", FAIL, "The trial could not be set up.", str(error))
    finally:
        cluster.stop()


def _run(cluster: Cluster, drill: _Drill) -> Check:
    if cluster.world_size == 1 and drill.name == "Deadlock":
        return Check(drill.name, WARN, "Not tried: it takes two ranks, and -n or --ppn can ask for them.")
    began = time.monotonic()
    report = ""
    try:
        try:
            cluster.run(drill.code, timeout=drill.stop_after)
        except CellError as error:
            report = str(error)
            seconds = time.monotonic() - began
            if error.ename != drill.expected or cluster.status().state != "idle":
                raise
        else:
            return Check(drill.name, FAIL, f"The cell ended well, though {drill.fault}.")
        cluster.run(_VERIFY, timeout=_CELL_SECONDS)
    except EzpzError as error:
        details = report if report == str(error) else f"{report}\n{error}"
        quoted = textwrap.indent(details.strip(), "| ")
        return Check(drill.name, FAIL, f"No recovery after {drill.fault}.", quoted)
    outcome = f"the cell ended after {seconds:.1f} s, and training went on with equal replicas"
    return Check(drill.name, OK, f"{drill.fault.capitalize()}: {outcome}.")
