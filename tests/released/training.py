"""The cells behind a released snapshot.

All values are small multiples of powers of two in float64, so no sum is ever rounded. That is why every
processor must give the very same weights.
"""

SET_UP = """
import dataclasses
from torch import nn
from torch.distributed.fsdp import fully_shard

@dataclasses.dataclass
class Config:
    lr: float = 0.25
    seen: list = dataclasses.field(default_factory=list)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 3).double(), nn.Linear(3, 1).double()
        for number, parameter in enumerate(self.parameters()):
            parameter.data.copy_((torch.arange(parameter.numel()) % 3 - number % 2).view_as(parameter))

    def forward(self, x):
        return self.second(self.first(x).relu()).abs().sum()

def sgd(parameters):
    return torch.optim.SGD(parameters, config.lr, momentum=0.5)

config, step = Config(), 0
replicated = nn.parallel.DistributedDataParallel(Net())
sharded = Net()
for module in (sharded.first, sharded):
    fully_shard(module)
optimizers = [sgd(replicated.parameters()), sgd(sharded.parameters())]
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda count: 0.5 ** (count // 4))
backend = ezpz.get_backend("ddp", batch_size_per_device=2)
wrapped, _ = backend.wrap(Net(), sgd)
loader = backend.loader((torch.arange(32).double() % 5 - 2).view(16, 2))
history = ezpz.History(name="released", config=config, report_dir="/proc/self/cwd/snapshot-run")
torch.manual_seed(rank)

def train(until):
    global step
    for batch in loader:
        for model, optimizer in zip((replicated, sharded), optimizers):
            optimizer.zero_grad()
            model(torch.randint(-2, 3, (2, 2)).double()).backward()
            optimizer.step()
        scheduler.step()
        backend.backward(wrapped(batch))
        backend.step()
        config.seen.append(batch.tolist())
        history.update({"total": batch.sum()})
        step += 1
        yield step
        if step == until:
            return

def state():
    models = (replicated, sharded, wrapped)
    weights = [getattr(each, "full_tensor", each.detach)().tolist() for model in models for each in model.parameters()]
    return [step, backend.steps, config.seen, weights, isinstance(replicated.module, Net)]
"""

# The snapshot is taken in the middle of the loader's first pass. What follows ends that pass, and begins another.
BEFORE_THE_SNAPSHOT = "_ = train(0); next(_), next(_); held = [_]"
AFTER_THE_SNAPSHOT = "list(train(0)), list(train(5))"
AS_IF_UNBROKEN = "list(held[0]), list(train(5))"
