"""One training run under each kind of wrapper. With the same global batch, all end with the same weights."""

import importlib.util

import torch
import torch.distributed as dist
from torch import nn

import ezpz_nb
from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.dist.devices import own_device

GLOBAL_BATCH = 12
DEEPSPEED = [f"deepspeed{stage}" for stage in range(4)]
_SINCE = {
    **dict.fromkeys(["single", "ddp", "zero", "b_ddp", *DEEPSPEED], (2, 1)),
    "compiled": (2, 6),
    **dict.fromkeys(
        ["fsdp2", "hybrid", "tp", "fsdp2_tp", "fsdp1", "fsdp1_orig", "fsdp1_hybrid", "b_fsdp"], (2, 9)
    ),
}
ON_FOUR_RANKS = ("hybrid", "fsdp2_tp", "fsdp1_hybrid")
KINDS = [
    kind
    for kind, since in _SINCE.items()
    if torch_version() >= since and (kind not in DEEPSPEED or importlib.util.find_spec("deepspeed"))
]


def network(seed):
    """Its sizes do not divide evenly among the ranks."""
    torch.manual_seed(seed)
    net = nn.Sequential(
        nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1)
    )
    return net.to(own_device())


def _mesh(*shape, names=None):
    return dist.init_device_mesh(own_device().type, shape, mesh_dim_names=names)


def _wrap(kind, net, size):
    if kind in ("tp", "fsdp2_tp"):
        from torch.distributed.tensor import parallel

        grid = _mesh(size // 2, 2, names=("dp", "tp")) if kind == "fsdp2_tp" else None
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(net, grid["tp"] if grid else _mesh(size), plan)
    if kind in ("fsdp2", "hybrid", "fsdp2_tp"):
        from torch.distributed.fsdp import fully_shard

        if kind == "hybrid":
            mesh = _mesh(2, size // 2, names=("copies", "shards"))
        else:
            mesh = grid["dp"] if kind == "fsdp2_tp" else _mesh(size)
        for module in (net[0], net[2], net):
            fully_shard(module, mesh=mesh)
    if kind.startswith("fsdp1"):
        from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

        options = {"device_id": own_device(), "use_orig_params": kind == "fsdp1_orig"}
        if kind == "fsdp1_hybrid":
            options.update(sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=_mesh(2, size // 2))
        net[2] = FullyShardedDataParallel(net[2], **options)
        return FullyShardedDataParallel(net, **options)
    if kind in ("ddp", "zero", "compiled"):
        return nn.parallel.DistributedDataParallel(
            torch.compile(net, backend="eager") if kind == "compiled" else net
        )
    return net


def _adam(parameters):
    return torch.optim.AdamW(parameters, 0.01, foreach=False)


class Run:
    def __init__(self, kind, seed=0):
        size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        self.kind, self.done, self.b = kind, 0, None
        replicas, self.place = {"single": (1, 0), "tp": (1, 0), "fsdp2_tp": (size // 2, rank // 2)}.get(
            kind, (size, rank)
        )
        self.share = GLOBAL_BATCH // replicas
        net = network(seed)
        if kind.startswith("b_"):
            self.b = ezpz_nb.get_backend(kind[2:])
            self.model, self.opt = self.b.wrap(net, _adam)
        elif kind in DEEPSPEED:
            from ezpz_nb.dist.frameworks import start_deepspeed

            zero = {"stage": int(kind[-1]), "reduce_bucket_size": 600}
            config = {
                "train_micro_batch_size_per_gpu": self.share,
                "gradient_clipping": 0,
                "zero_optimization": zero,
            }
            self.opt = _adam(net.parameters())
            self.model, *_ = start_deepspeed().initialize(model=net, optimizer=self.opt, config=config)
        elif kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.model = _wrap(kind, net, size)
            self.opt = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01)
        else:
            self.model = _wrap(kind, net, size)
            self.opt = _adam(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.opt, [2, 5], 0.5)
        self.probe()  # as a set-up cell may, which leaves some wrappers with gathered weights

    def train(self, steps, after_backward=lambda: None):
        for _ in range(steps):
            rows = torch.randn(GLOBAL_BATCH, 5, generator=torch.Generator().manual_seed(self.done))
            x = rows[self.place * self.share :][: self.share].to(own_device())
            loss = (self.model(x) - x.sum(1, keepdim=True)).square().mean()
            engine = self.b or (self.model if self.kind in DEEPSPEED else None)
            if engine:
                engine.backward(loss)
                after_backward()
                engine.step()
            else:
                loss.backward()
                after_backward()
                self.opt.step()
                self.opt.zero_grad()
            self.schedule.step()
            self.done += 1
        return self

    def probe(self):
        with torch.no_grad():
            return self.model(torch.linspace(-2, 2, 20, device=own_device()).view(4, 5)).flatten().tolist()
