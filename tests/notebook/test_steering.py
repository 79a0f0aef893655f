"""A push into a background loop lands at one step, whichever ranks log."""

import pytest

from tests.notebook import moving
from tests.notebook.helpers import by_rank, on_ranks

lab = moving.lab

LOOP = """import time
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)); opt = torch.optim.SGD(net.parameters(), 1)
own = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
def train(): net(torch.ones(2)).sum().backward(); opt.step()
def reduce(): dist.all_reduce(torch.ones(1))
rate, used = 1, []
while rate:
    used.append(rate); i = len(used)
    time.sleep(0.002 * rank)
    {}
    if i == 5 and rank: print('begun')"""
BODIES = {
    "only rank 0 logs": "train()\n    if rank == 0: ezpz.log(loss=1.0); own.step()",
    "rank 0 logs more": "train(); ezpz.log(loss=1.0)\n    if rank == 0 and i % 3 == 0: ezpz.log(val=1.0)",
    "no rank logs": "train()",
    "no optimizer": "reduce(); reduce()\n    if rank == 0: ezpz.log(loss=1.0)",
    "logs one step apart": "own.step()\n    if i % 4 == 0: reduce()\n    if i > rank: ezpz.log(loss=1.0)",
}


@pytest.fixture
def loop(lab):
    def begin(body, is_tracked=True):
        code = LOOP.format(body) if is_tracked else f"exec({LOOP.format(body)!r})"  # as a package's loop
        lab.wait_for_text(on_ranks(lab, code, "--background"), "begun")

    yield begin
    lab.run("%ezpz_cluster interrupt", check=False)


@pytest.mark.parametrize("is_tracked", [True, False])
@pytest.mark.parametrize("kind", BODIES)
def test_a_push_lands_at_one_step(lab, loop, kind, is_tracked):
    loop(BODIES[kind], is_tracked)
    lab.run("rate = 0\n%ezpz_push rate\n%ezpz_cluster wait", timeout=30)
    first, second = by_rank(lab, "len(used)")
    assert first == second >= 5


def test_a_packages_loop_is_saved_though_the_ranks_log_no_step_in_common(lab, loop):
    loop("train(); ezpz.log(step=2 * i + rank, loss=1.0)", is_tracked=False)
    assert "Saved" in lab.run("%ezpz_cluster save", timeout=30).text
    lab.run("%ezpz_pull i\nfirst = i\n%ezpz_pull i\n%ezpz_pull i")
    assert lab.value("i > first")
    lab.run("%ezpz_cluster interrupt\n%ezpz_cluster restore")
    first, second = by_rank(lab, "i, net.module.weight.tolist()")
    assert first == second
