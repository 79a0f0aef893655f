"""Code whose loops are tracked is, to every other tool, the code that the user wrote."""

import re
from itertools import groupby

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks

pytestmark = pytest.mark.faults

FUNCTION = """def power(x: torch.Tensor, count: int) -> torch.Tensor:
    for i in range(count):
        x = x * 2
    while count > 0:
        count -= 1
    return x
"""


def test_source_locals_and_pickles_are_as_written(nb):
    on_ranks(nb, f"{FUNCTION}\ndef own():\n    for i in [1]:\n        return locals()")
    on_ranks(nb, "import inspect, cloudpickle")
    assert by_rank(nb, "inspect.getsource(power), own()") == [(FUNCTION, {"i": 1})] * 2
    on_ranks(nb, "pickled = cloudpickle.dumps(power)")
    nb.run("%ezpz_pull pickled\n%ezpz_pull power as pulled\nimport pickle, torch")
    assert nb.value("[each(torch.ones(()), 3).item() for each in (pickle.loads(pickled), pulled)]") == [8, 8]


def test_a_traceback_shows_only_the_users_lines(nb):
    on_ranks(nb, FUNCTION)
    error = fails_on_ranks(nb, "for each in [None]:\n    power(each, 1)").error
    assert re.search(r"(?s)--> 3 +power\(each, 1\).*--> 4 +x = x \* 2", error), error
    assert "ezpz_nb" not in error and "__ezpz" not in error


def test_torchscript_compiles_a_function_with_loops(nb):
    if not by_rank(nb, "hasattr(torch.jit, 'script')")[0]:
        pytest.skip("this torch has no TorchScript")
    on_ranks(
        nb, f"{FUNCTION}\nfor _ in range(2):\n    found = torch.jit.script(power)(torch.ones(()), 3).item()"
    )
    assert by_rank(nb, "found") == [8, 8]


COMPILED = """
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph
class Blocks(torch.nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = block(x)
        return power(x, next(iter([2])))
net = Blocks(torch.nn.Linear(2, 2) for _ in range(3))
compiled, opt = torch.compile(net, backend=backend, fullgraph=True), torch.optim.SGD(net.parameters(), 0.1)
"""


@pytest.mark.timeout(180)
def test_the_compiler_makes_one_graph_however_the_loops_around_it_run(nb):
    on_ranks(nb, FUNCTION + COMPILED)
    step = "compiled(torch.ones(2)).sum().backward(); opt.step(); opt.zero_grad()"
    on_ranks(nb, step)
    fails_on_ranks(
        nb, f"limit = 80\nfor i in range(100):\n    {step}\n    net(torch.ones(2))\n    assert i < limit"
    )
    on_ranks(nb, "limit = 100")
    nb.run("%ezpz_resume")
    assert by_rank(nb, "len(graphs), i") == [(1, 99)] * 2
    assert "__compiled_fn" not in nb.run("%ezpz_cluster save").text


def test_a_tracer_sees_the_users_lines_in_their_order(nb):
    tracing = """import bdb
class Stepper(bdb.Bdb):
    def user_line(self, frame):
        lines.append((frame.f_code.co_name, frame.f_lineno - frame.f_code.co_firstlineno))
        self.set_next(frame)
lines = []
for _ in range(1):
    Stepper().runcall(power, torch.ones(()), 2)"""
    on_ranks(nb, f"{FUNCTION}{tracing}")
    plain = f"exec(compile({FUNCTION + tracing!r}, 'plain', 'exec'), scope := {{'torch': torch}}) or scope['lines']"
    for tracked, untracked in by_rank(nb, f"lines, ({plain})"):
        # Before Python 3.10, a loop's first line can come twice in a row.
        assert [line for line, _ in groupby(tracked)] == [line for line, _ in groupby(untracked)] != []


def test_autoreload_replaces_a_tracked_function_of_a_module(nb):
    write = "__import__('pathlib').Path(f'reloaded{{rank}}.py').write_text({!r})"
    summing = "def total():\n    found = 0\n    for i in range(4):\n        found += {}\n    return found\n"
    on_ranks(nb, f"_ = {write.format(summing.format('i'))}\n__import__('importlib').invalidate_caches()")
    on_ranks(nb, "%load_ext autoreload\n%autoreload 2\ntotal = __import__(f'reloaded{rank}').total")
    try:
        assert by_rank(nb, "total()") == [6, 6]
        on_ranks(nb, f"_ = {write.format(summing.format('10 * i'))}")
        on_ranks(nb, "__import__('os').utime(f'reloaded{rank}.py', (2**31, 2**31))")
        assert by_rank(nb, "total()") == [60, 60]
    finally:
        on_ranks(nb, "%autoreload 0")


@pytest.mark.restarts
def test_without_recovery_a_loop_is_left_as_written_and_there_is_nothing_to_resume(own_kernel):
    own_kernel.run("%ezpz_cluster restart --reset-flags -n 2 --no-recovery")
    loop = "def count():\n    for i in range(3):\n        1 / (2 - i)\ncount()"
    assert "%ezpz_resume" not in fails_on_ranks(own_kernel, loop).error
    assert by_rank(own_kernel, "count.__code__.co_names") == [("range",)] * 2
    assert "nothing to resume" in own_kernel.fail("%ezpz_resume").error
