"""Variables that move in one command stay tied."""

import pytest

from tests.notebook import moving
from tests.notebook.helpers import by_rank, on_ranks
from tests.notebook.moving import one_line, quietly

lab = moving.lab

MODEL = "import torch; net = torch.nn.Linear(4, 2)\n"
TRAINERS = """
opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9); weights = net.state_dict()
schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
"""
STEP = "net(torch.ones(1, 4)).sum().backward(); opt.step(); schedule.step()\n"
TIED = f"""
was = net.weight.detach().clone(); {STEP}
assert not net.weight.equal(was) and weights['weight'].equal(net.weight)
assert schedule.optimizer is opt and net.weight in opt.state and opt.param_groups[0]['lr'] == 0.025
"""


def test_a_pushed_optimizer_trains_the_model_that_came_with_it(lab):
    quietly(lab, f"{MODEL}{TRAINERS}%ezpz_push schedule net opt weights")
    assert on_ranks(lab, STEP + TIED).stream("stderr") == ""


@pytest.mark.parametrize(
    "wrap",
    [
        "net = torch.nn.parallel.DistributedDataParallel(net)",
        "from torch.distributed.fsdp import fully_shard; fully_shard(net)",
    ],
    ids=["ddp", "fsdp"],
)
def test_a_pulled_optimizer_trains_the_unwrapped_model(lab, wrap):
    on_ranks(lab, f"{MODEL}{wrap}{TRAINERS}{STEP}weights = getattr(net, 'module', net).state_dict()")
    quietly(lab, f"import torch\n%ezpz_pull net opt schedule weights{TIED}")


def test_views_share_memory_and_bring_no_more_than_they_need(lab):
    code = """base = torch.arange(100_000.0); head, apart = base[:4], base[50_000:50_002]
left, right = base[1001:1005], base[1003:1009].view(2, 3).T"""
    on_ranks(lab, code)
    lab.run("%ezpz_pull head base\nhead += 1")
    assert lab.value("base[:5].tolist()") == [1, 2, 3, 4, 4]
    lab.run("%ezpz_pull right apart left\nleft *= -1")
    assert lab.value("right.tolist()") == [[-1003, 1006], [-1004, 1007], [1005, 1008]]
    assert lab.value("apart.tolist()") == [50_000, 50_001]
    assert lab.value("[each.untyped_storage().nbytes() for each in (left, apart)]") == [36, 8]


def test_a_move_that_parts_an_optimizer_from_its_model_says_so(lab):
    quietly(lab, f"{MODEL}{TRAINERS}%ezpz_push net")
    assert "`opt` came without its model" in one_line(lab.run("%ezpz_push opt"))
    assert "`schedule` came without its optimizer" in one_line(lab.run("%ezpz_push schedule"))
    quietly(lab, "parts = {'net': net}\n%ezpz_push parts opt schedule\n%ezpz_push net opt schedule")
    assert "`opt` still works on the old `net`" in one_line(lab.run("%ezpz_push net"))
    assert by_rank(lab, "opt.param_groups[0]['params'][0] is net.weight") == [False, False]
