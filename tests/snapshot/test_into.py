"""`restore --into` and `restore --only`, with real ranks."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import torch

import ezpz_nb
from ezpz_nb.snapshot import folders
from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks
from tests.snapshot import resizing

pytestmark = [pytest.mark.restarts, pytest.mark.timeout(400)]

IMPORT = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\nfrom tests.snapshot.resizing import Run\n"
CLEAR = "%reset_selective -f ^(?!rank$|local_rank$|world_size$|device$|torch$|dist$|ezpz$)\n"


def begin_with(kernel, ranks, folder, code=""):
    kernel.run(f"%cd -q {folder}")
    kernel.run("%ezpz_cluster stop", check=False)
    kernel.run(f"%ezpz_cluster start -n {ranks}")
    on_ranks(kernel, code or "pass")


def kinds_on(ranks):
    unfit = {1: resizing.ON_FOUR_RANKS, 3: (*resizing.ON_FOUR_RANKS, "tp"), 4: ()}[ranks]
    return [kind for kind in resizing.KINDS if kind not in unfit]


def test_a_run_goes_from_each_wrapper_and_size_to_others_and_ends_like_an_unbroken_one(own_kernel, tmp_path):
    names = [f"run{number}" for number in range(len(resizing.KINDS))]
    draw, steps = random.Random(0), 0
    for ranks in (4, 3, 4, 1):
        kinds = kinds_on(ranks)
        kinds = draw.sample((2 * kinds)[: len(names)], len(names))
        building = "\n".join(f"{name} = Run({kind!r}, seed={steps})" for name, kind in zip(names, kinds))
        begin_with(own_kernel, ranks, tmp_path, IMPORT + building)
        if steps:
            said = own_kernel.run("%ezpz_cluster restore runs --into").text
            # Only some kinds have a backend.
            assert not re.search(r"(afresh|Left).*`run\d+\.(?!b`)", said), said
        on_ranks(own_kernel, f"for run in ({', '.join(names)}): run.train(2)\ndel run")
        steps += 2
        expected = by_rank(own_kernel, f"Run('single').train({steps}).probe()")[0]
        found = by_rank(own_kernel, f"[(each.done, each.probe()) for each in ({', '.join(names)})]")
        for kind, (done, outputs) in (pair for own in found for pair in zip(kinds, own)):
            assert done == steps and outputs == pytest.approx(expected, abs=1e-5), (kind, ranks)
        own_kernel.run("%ezpz_cluster save runs")


SETUP = """
import collections, random, types
from torch import nn
torch.manual_seed(SEED)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b, self.calls = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1), 0
        self.register_buffer('cache', torch.zeros(world_size), persistent=False)
    def forward(self, x):
        self.calls += 1
        return self.b(self.norm(self.a(x)))
net = Net().to(device)
model = nn.parallel.DistributedDataParallel(net) if world_size > 1 else net
temperature = nn.Parameter(torch.ones((), device=device))
opt = torch.optim.Adam([{'params': model.parameters()}, {'params': [temperature], 'lr': 0.5}], 0.01)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
average = torch.optim.swa_utils.AveragedModel(net)
shadow = {name: each.detach().clone() for name, each in model.named_parameters()}
order = torch.Generator().manual_seed(1)
state = types.SimpleNamespace(step=0, share=12 // world_size, best=None)
share, seen, mine, history = 12 // world_size, [], [], ezpz.History()
alias = seen
"""
LOOP = """
for _ in range(3):
    x = torch.randn(8, 4, generator=order).to(device)
    opt.zero_grad(); loss = (model(x) * temperature - 1).square().mean(); loss.backward(); opt.step()
    average.update_parameters(net); plateau.step(1.0)
    for name, each in model.named_parameters():
        shadow[name].lerp_(each.detach(), 0.5)
    state.step += 1; state.best = {'at': state.step}; seen.append(state.step); mine.append(rank)
    history.update({'loss': loss})
"""
STATE = """(
    [each.sum().item() for each in (*net.state_dict().values(), temperature, *average.parameters(), *shadow.values())],
    [group['lr'] for group in opt.param_groups], int(average.n_averaged), net.calls, state.step, state.best, list(alias),
)"""


@pytest.fixture(scope="module")
def saved(own_kernel, tmp_path_factory):
    """A folder with a snapshot of two ranks, and what they had three steps later."""
    folder = tmp_path_factory.mktemp("into")
    begin_with(own_kernel, 2, folder, "SEED = 0" + SETUP)
    on_ranks(own_kernel, LOOP)
    own_kernel.run("%ezpz_cluster save half")
    on_ranks(own_kernel, LOOP)
    return folder, by_rank(own_kernel, STATE)[0], by_rank(own_kernel, "str(history.path)")[0]


@pytest.mark.accelerator
@pytest.mark.parametrize("ranks", [1, 3])
def test_all_that_training_changed_follows_and_the_set_up_stays(own_kernel, saved, ranks):
    folder, expected, run_file = saved
    begin_with(own_kernel, ranks, folder, "SEED = 1" + SETUP)
    for _ in range(2):
        said = own_kernel.run("%ezpz_cluster restore half --into").text
        assert "Random generators are not restored" in said and "different values: `mine`" in said
        on_ranks(own_kernel, LOOP)
        for found in by_rank(own_kernel, STATE):
            assert found[0] == pytest.approx(expected[0], abs=1e-4) and found[1:] == expected[1:]
    assert (
        by_rank(own_kernel, "share, state.share, len(net.cache)")
        == [(12 // ranks, 12 // ranks, ranks)] * ranks
    )
    assert by_rank(own_kernel, "str(history.path)")[0] == run_file
    rows = ezpz_nb.History.load(run_file).to_dataframe(per_rank=True)
    assert set(rows[rows["rank"] == ranks - 1]["step"]) >= {3, 4, 5}
    assert "step 5" in own_kernel.run("%ezpz_cluster save").text


def test_a_plain_restore_on_another_size_points_to_into_and_names_the_cells(own_kernel, saved):
    begin_with(own_kernel, 1, saved[0])
    error = own_kernel.fail("%ezpz_cluster restore half").error
    assert "%ezpz_cluster restore half --into" in error and "SEED = 0: `SEED`" in error, error
    assert "Build the model" in own_kernel.fail("%ezpz_cluster restore half --into").error


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("nn.Linear(6, 1)", "nn.Linear(6, 2)", "`b.weight` has the shape 2×6, and 1×6 in the snapshot"),
        ("self.b,", "self.head,", "the snapshot lacks `head.weight`, `head.bias`; it lacks `b.weight`"),
        ("optim.Adam(", "optim.Adamax(", "it was a Adam, and is a Adamax"),
        ("'params': model.parameters()", "'params': net.a.parameters()", "it does not train"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_changes(own_kernel, saved, old, new, words):
    if by_rank_or_none(own_kernel) != [1]:
        begin_with(own_kernel, 1, saved[0])
    own_kernel.run(f"%cd -q {saved[0]}")
    on_ranks(own_kernel, CLEAR + "SEED = 1" + SETUP.replace(old, new))
    before = by_rank(own_kernel, STATE)
    assert words in own_kernel.fail(f"%ezpz_cluster restore {saved[0] / 'half'} --into").error
    assert by_rank(own_kernel, STATE) == before


def by_rank_or_none(kernel):
    return by_rank(kernel, "world_size") if kernel.run("%distributed pass", check=False).ok else None


def test_a_damaged_part_is_found_before_anything_changes(own_kernel, tmp_path):
    begin_with(own_kernel, 1, tmp_path, "small, large = torch.nn.Linear(2, 2), torch.nn.Linear(1024, 1024)")
    own_kernel.run("%ezpz_cluster save whole")
    (file,) = tmp_path.glob("whole/*/rank-0.data")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    on_ranks(own_kernel, "small.weight.data.zero_(); large.weight.data.zero_();")
    assert "is damaged" in own_kernel.fail("%ezpz_cluster restore whole --into").error
    assert by_rank(own_kernel, "bool(small.weight.any() or large.weight.any())") == [False]
    own_kernel.run("%ezpz_cluster restore whole --into --only small")
    assert by_rank(own_kernel, "bool(small.weight.any()), bool(large.weight.any())") == [(True, False)]


def test_models_that_differ_between_ranks_load_only_into_the_same_size(own_kernel, tmp_path):
    build = "torch.manual_seed(rank + {}); own = torch.nn.Linear(2, 2); sgd = torch.optim.SGD(own.parameters(), 1)"
    begin_with(own_kernel, 2, tmp_path, build.format(0))
    expected = by_rank(own_kernel, "own.weight.tolist()")
    own_kernel.run("%ezpz_cluster save apart")
    on_ranks(own_kernel, build.format(5))
    own_kernel.run("%ezpz_cluster restore apart --into")
    assert by_rank(own_kernel, "own.weight.tolist()") == expected
    begin_with(own_kernel, 1, tmp_path, build.format(5))
    assert "each rank had other weights" in own_kernel.fail("%ezpz_cluster restore apart --into").error


def test_only_takes_what_is_named_and_what_is_tied_to_it(own_kernel, tmp_path):
    code = """
net = torch.nn.Linear(2, 1); model = torch.nn.parallel.DistributedDataParallel(net); net.settings = settings = {'lr': 1}
opt = torch.optim.SGD(model.parameters(), 0.1); schedule = torch.optim.lr_scheduler.StepLR(opt, 1)
other, note = torch.nn.Linear(1, 1), 'old'
def scale(): return 1
def holder(m=model): return m, 'old'
def step(): model(torch.ones(2) * scale()).sum().backward(); opt.step(); schedule.step(); opt.zero_grad()
step(); good = net.weight.tolist()"""
    begin_with(own_kernel, 2, tmp_path, code)
    own_kernel.run("%ezpz_cluster save good")
    mending = """step(); note = 'new'; settings['lr'] = 2; kept = other; later = torch.optim.SGD(net.parameters(), 1)
def scale(): return 2
def holder(m=model): return m, 'mended'
torch.manual_seed(7); drawn = torch.rand(1); torch.manual_seed(7);"""
    on_ranks(own_kernel, mending)
    for flags, words in (
        ("--only nothing", "has no variable `nothing`"),
        ("--only a.b", "names of variables"),
    ):
        assert words in own_kernel.fail(f"%ezpz_cluster restore good {flags}").error
    said = own_kernel.run("%ezpz_cluster restore good --only model").text
    assert all(
        f"`{name}`" in said.partition("Tied")[2].partition("\n")[0] for name in ("net", "opt", "schedule")
    )
    assert "make them again: `holder`, `later`" in said
    checks = """
assert net.weight.tolist() == good and model.module is net and schedule.optimizer is opt and schedule.last_epoch == 1
assert (note, scale(), holder()[1], settings['lr']) == ('new', 2, 'mended', 2) and other is kept
assert torch.rand(1) == drawn
step(); assert net.weight.tolist() != good"""
    on_ranks(own_kernel, checks)
    assert torch.is_tensor(ezpz_nb.read_snapshot(tmp_path / "good")["net.weight"])


def test_the_locals_of_a_function_that_was_cut_off_are_stored_by_name(own_kernel, tmp_path):
    code = """
def main():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    torch.nn.init.zeros_(model.module.weight); opt = torch.optim.SGD(model.parameters(), 1)
    for step in range(5):
        opt.zero_grad(); model(torch.ones(2)).sum().backward(); opt.step()
        assert step < 2"""
    begin_with(own_kernel, 2, tmp_path, code)
    fails_on_ranks(own_kernel, "main()")
    assert "step 3" in own_kernel.run("%ezpz_cluster save cut").text
    found = ezpz_nb.read_snapshot(tmp_path / "cut")
    assert found["main.model.weight"].tolist() == [[-3, -3]] and found["main.step"] == 2


OLDER_ENVIRONMENT = os.environ.get("EZPZ_NB_OLDER_ENV", "")
SAVING = f"""
import ezpz_nb
with ezpz_nb.Cluster(2) as cluster:
    cluster.run({IMPORT + "runs = [Run(kind) for kind in ('ddp', 'zero', 'compiled', 'b_ddp')]"!r})
    cluster.run("for run in runs: run.train(3)")
    cluster.save("older")
"""


@pytest.mark.skipif(not OLDER_ENVIRONMENT, reason="needs EZPZ_NB_OLDER_ENV, an environment with torch 2.6")
def test_a_run_goes_on_under_a_later_torch(own_kernel, tmp_path):
    programs = Path(OLDER_ENVIRONMENT, "bin")
    environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(
        [programs / "python", "-c", SAVING], cwd=tmp_path, env=environment, check=True, timeout=200
    )
    assert folders.read(tmp_path / "older").torch.startswith("2.6") and not torch.__version__.startswith(
        "2.6"
    )
    begin_with(
        own_kernel,
        3,
        tmp_path,
        IMPORT + "runs = [Run(kind, 1) for kind in ('fsdp2', 'ddp', 'fsdp1', 'b_fsdp')]",
    )
    own_kernel.run("%ezpz_cluster restore older --into")
    expected = by_rank(own_kernel, "Run('single').train(7).probe()")[0]
    assert (
        by_rank(own_kernel, "[run.train(4).probe() for run in runs]")[0]
        == [pytest.approx(expected, abs=1e-5)] * 4
    )


HALF_PRECISION = """
from ezpz_nb.dist.frameworks import start_deepspeed
def build(stage):
    net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
    config = {'train_micro_batch_size_per_gpu': 1, 'bf16': {'enabled': True}, 'gradient_clipping': 0}
    config['zero_optimization'] = {'stage': stage, 'reduce_bucket_size': 600}
    config['scheduler'] = {'type': 'WarmupLR', 'params': {'warmup_num_steps': 10, 'warmup_max_lr': 0.003}}
    return start_deepspeed().initialize(model=net, optimizer=torch.optim.Adam(net.parameters()), config=config)[0]
def train(engine, steps=4):
    for _ in range(steps):
        engine.backward(engine(torch.ones(3).bfloat16()).sum()); engine.step()
    masters = [sys.modules['deepspeed'].utils.safe_get_full_fp32_param(each) for each in engine.parameters()]
    return [engine.global_steps, *engine.get_lr(), *(each.sum().item() for each in masters)]
import sys
torch.manual_seed(0)
"""


@pytest.mark.skipif("deepspeed2" not in resizing.KINDS, reason="needs DeepSpeed")
def test_deepspeeds_master_weights_and_schedule_follow_and_what_has_no_names_is_refused(own_kernel, tmp_path):
    begin_with(own_kernel, 2, tmp_path, HALF_PRECISION + "engine, unsharded = build(2), build(0)")
    saved = by_rank(own_kernel, "train(engine)")[0]
    own_kernel.run("%ezpz_cluster save half")
    unbroken = by_rank(own_kernel, "train(engine)")[0]
    assert "half precision without ZeRO" in own_kernel.fail("%ezpz_cluster restore half --into").error
    # Once a process has a stage 3 engine, DeepSpeed rounds differently, also with no snapshot.
    for stage, tolerance in ((2, 0), (3, 1e-3)):
        on_ranks(own_kernel, f"engine = build({stage})")
        own_kernel.run("%ezpz_cluster restore half --into --only engine")
        assert by_rank(own_kernel, "train(engine, 0)")[0] == saved
        assert by_rank(own_kernel, "train(engine)")[0] == pytest.approx(unbroken, abs=tolerance)


# DeepSpeed allows fp16 only on the processors that are fast at it.
WITH_LOSS_SCALE = HALF_PRECISION.replace("'bf16'", "'fp16'").replace("bfloat16", "half") + (
    "type(start_deepspeed().get_accelerator()).is_fp16_supported = lambda self: True\nengine = build(2)"
)


@pytest.mark.skipif("deepspeed2" not in resizing.KINDS, reason="needs DeepSpeed")
def test_deepspeeds_loss_scale_follows_so_that_no_update_is_skipped_again(own_kernel, tmp_path):
    begin_with(own_kernel, 2, tmp_path, WITH_LOSS_SCALE)
    on_ranks(own_kernel, "train(engine, 8);")
    own_kernel.run("%ezpz_cluster save scaled")
    asking = "train(engine), engine.skipped_steps, engine.optimizer.loss_scale"
    weights, skipped, scale = by_rank(own_kernel, asking)[0]
    assert skipped and scale < 2**16
    on_ranks(own_kernel, "engine = build(2)")
    assert "`engine`" in own_kernel.run("%ezpz_cluster restore scaled --into").text
    assert by_rank(own_kernel, asking)[0] == (weights, skipped, scale)
