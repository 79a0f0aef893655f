"""New processes train every kind of model on, bit for bit as the old ones would have."""

import importlib.util
from pathlib import Path

import pytest
import torch

import ezpz_nb
from ezpz_nb.compat.abilities import torch_version
from tests.notebook.helpers import begin, by_rank, fails_on_ranks, on_ranks, stop

pytestmark = [pytest.mark.restarts, pytest.mark.timeout(400)]

DDP = ["ddp", "hooked", "power", "static", "views", "unused", "zero", "b-ddp", "b-shard", "b-bf16"]
DEEPSPEED = ["deepspeed0", "deepspeed1", "deepspeed2", "deepspeed3", "b-deepspeed"]
SINCE = {
    **dict.fromkeys([*DDP, *DEEPSPEED, "compiled"], (2, 1)),
    "tp": (2, 7),
    **dict.fromkeys(["fsdp2", "hybrid", "b-fsdp", "fsdp1", "fsdp1-orig", "pipeline"], (2, 9)),
}
KINDS = [
    kind
    for kind, since in SINCE.items()
    if torch_version() >= since and (kind not in DEEPSPEED or importlib.util.find_spec("deepspeed"))
]
# After one step DDP has learnt the order of its gradients, and after two it has used it.
CASES = [(kind, steps) for kind in KINDS for steps in (0, 3)] + [("ddp", 1), ("ddp", 2), ("static", 2)]
WHOLE = [kind for kind in ("fsdp2", "fsdp1", "fsdp1-orig", "deepspeed3") if kind in KINDS]

SETUP = f"""
import sys, zlib; sys.path.append({str(Path(__file__).parents[2] / "benchmarks")!r})
import soak_ranks as soak
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
"""
MODELS = """
KEYWORDS = dict(static='static_graph', views='gradient_as_bucket_view', unused='find_unused_parameters')
BACKENDS = {
    'b-ddp': ('ddp', {}), 'b-shard': ('ddp', dict(shard_optimizer=True)), 'b-bf16': ('ddp', dict(precision='bf16')),
    'b-fsdp': ('fsdp', {}), 'b-deepspeed': ('deepspeed', dict(config={'zero_optimization': {'stage': 2}}, precision='bf16')),
}

class Own:
    def __init__(self, kind):
        torch.manual_seed(0)
        net, self.b, self.count = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 16)), None, 0
        if kind in BACKENDS:
            self.b = ezpz.get_backend(BACKENDS[kind][0], **BACKENDS[kind][1])
            self.model, self.optimizer = self.b.wrap(net, lambda parameters: torch.optim.Adam(parameters, 0.1))
            return
        self.model = nn.parallel.DistributedDataParallel(net, **({KEYWORDS[kind]: True} if kind in KEYWORDS else {}))
        self.optimizer = torch.optim.SGD(net.parameters(), 0.1)
        if kind == 'hooked':
            self.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if kind == 'power':
            self.model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)

    def iterate(self):
        self.count += 1
        loss = self.model(torch.randn(4, 16, generator=torch.Generator().manual_seed(self.count * 9 + rank))).square().mean()
        if self.b:
            self.b.backward(loss); self.b.step()
        else:
            loss.backward(); self.optimizer.step()  # the gradients stay, and add up

    def state(self):
        return torch.cat([getattr(p, 'to_local', p.detach)().flatten().double() for p in self.model.parameters()])

def make(kind, steps):
    extras = {'scheduler'} | ({'accumulation'} if kind in ('zero', 'deepspeed2') else set())
    extras |= {'average'} if kind in ('ddp', 'compiled', 'zero', 'tp') else set()
    extras |= {'scaler'} if kind in ('ddp', 'zero', 'fsdp2') and hasattr(torch.amp, 'GradScaler') else set()
    trainer = Own(kind) if kind in (*BACKENDS, *KEYWORDS, 'hooked', 'power') else soak.Trainer(kind, extras)
    go_on(trainer, steps)
    return trainer

def go_on(trainer, steps=3):
    for _ in range(steps):
        trainer.iterate()
    return zlib.crc32(repr(trainer.state().tolist()).encode())

def whole(kind, model):
    if kind == 'deepspeed3':
        with sys.modules['deepspeed'].zero.GatheredParameters(list(model.parameters())):
            return {name: each.tolist() for name, each in model.module.state_dict().items()}
    return {name: getattr(each, 'full_tensor', each.detach)().tolist() for name, each in model.state_dict().items()}
"""
COMPILED = """
graphs = []
def counting(graph, inputs):
    graphs.append(len(inputs))
    return graph

@torch.compile(backend=counting, fullgraph=True)
def strict(x, breaks=False):
    if breaks:
        print(end='')
    return x + 1

wrapped = torch.compile(nn.Linear(2, 2), backend=counting)
class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x
in_place = Doubling(); in_place.compile(backend=counting)
weight = nn.Parameter(torch.ones(2)); weight.grad = torch.ones(2); sgd = torch.optim.Adam([weight], 0.5)
update = torch.compile(sgd.step, backend=counting)
hooked = torch.ones(1, requires_grad=True); handle = hooked.register_hook(lambda gradient: 2 * gradient)
"""


@pytest.fixture(scope="module")
def restored(own_kernel, tmp_path_factory):
    """The snapshot, the whole weights in it, and where the old and the new processes went on to."""
    path = tmp_path_factory.mktemp("models") / "snapshot"
    own_kernel.run("%ezpz_cluster restart -n 4")
    on_ranks(own_kernel, SETUP + MODELS + COMPILED)
    for kind, steps in CASES:
        on_ranks(own_kernel, f"{name_of(kind, steps)} = make({kind!r}, {steps})")
    saved = own_kernel.run(f"%ezpz_cluster save {path}", timeout=240).text
    weights = {kind: by_rank(own_kernel, f"whole({kind!r}, {name_of(kind, 3)}.model)")[0] for kind in WHOLE}
    expected = go_on(own_kernel)
    own_kernel.run("%ezpz_cluster stop\n%ezpz_cluster start -n 4")  # a restart would keep the hash seed
    text = saved + own_kernel.run(f"%ezpz_cluster restore {path}", timeout=240).text
    assert "Not saved" not in text and "Not restored" not in text, text
    return path, weights, expected, go_on(own_kernel)


def go_on(kernel):
    ends = by_rank(kernel, f"[go_on(each) for each in ({', '.join(name_of(*case) for case in CASES)})]")
    return dict(zip(CASES, zip(*ends)))


def name_of(kind, steps):
    return f"{kind.replace('-', '_')}_{steps}"


@pytest.mark.parametrize("kind, steps", CASES)
def test_training_goes_on_bit_for_bit(restored, kind, steps):
    assert restored[3][kind, steps] == restored[2][kind, steps]


@pytest.mark.parametrize("kind", WHOLE)
def test_sharded_weights_are_read_whole_with_no_cluster(restored, kind):
    tensors = ezpz_nb.read_snapshot(restored[0], rank=1)
    assert len(restored[1][kind]) == 6
    for name, weight in restored[1][kind].items():
        assert torch.equal(tensors[f"{name_of(kind, 3)}.model.{name}"], torch.tensor(weight))


def test_what_was_compiled_is_compiled_with_the_same_options(own_kernel, restored):
    for call in ("strict(torch.ones(2))", "wrapped(torch.ones(2))", "in_place(torch.ones(2))", "update()"):
        on_ranks(own_kernel, f"graphs.clear(); {call}; assert graphs")
    on_ranks(own_kernel, "assert torch.allclose(weight, torch.tensor(0.5))")
    assert "Unsupported" in fails_on_ranks(own_kernel, "strict(torch.ones(2), True)").error


def test_a_handle_still_removes_its_hook(own_kernel, restored):
    on_ranks(own_kernel, "hooked.backward(); handle.remove(); hooked.backward(); assert hooked.grad == 3")


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_checkpoint_of_ddp_goes_on_bit_for_bit(own_kernel, restored, tmp_path, steps):
    code = f"""old, new = make('b-ddp', {steps}), make('b-ddp', 0)
old.b.save({str(tmp_path / "saved")!r}); new.b.load({str(tmp_path / "saved")!r}); new.count = old.count
assert go_on(old, 4) == go_on(new, 4)"""
    on_ranks(own_kernel, code)


def test_models_are_kept_through_a_restart_with_a_stuck_rank(own_kernel):
    kinds = [kind for kind in ("ddp", "fsdp2", "fsdp1", "fsdp1-orig", "deepspeed3") if kind in KINDS]
    own_kernel.run("%ezpz_cluster restart -n 2")
    on_ranks(own_kernel, SETUP + MODELS)
    on_ranks(own_kernel, f"ezpz.setup_torch(tensor_parallel_size=2); kinds = {kinds}")
    on_ranks(own_kernel, "trainers = [make(kind, 2) for kind in kinds]")
    expected = by_rank(own_kernel, "[go_on(make(kind, 2)) for kind in kinds]")
    code = """from mpi4py import MPI
for trainer in trainers:  # each is left in the middle of its backward pass
    soak.plan.fault = ('backward', rank, 0)
    try:
        trainer.iterate()
    except ValueError:
        pass
if rank == 1:
    print('waits'); MPI.COMM_WORLD.recv(source=0)"""
    cell = begin(own_kernel, code)
    own_kernel.wait_for_text(cell, "[1] waits")
    own_kernel.interrupt()
    own_kernel.wait_for_text(cell, "Stop again")
    assert "cannot be freed" in stop(own_kernel, cell).error
    text = own_kernel.run("%ezpz_cluster restart --keep-variables").text
    assert "trainer" not in text, text
    same = by_rank(own_kernel, "[go_on(trainer) for trainer in trainers]") == expected
    assert same and by_rank(own_kernel, "sys.modules['ezpz_nb.dist.mesh'].layout().size('tp')") == [2, 2]
