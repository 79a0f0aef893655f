"""What the ranks run in the soak: a training loop for each kind of model, with places at which to fail."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import ezpz_nb
from ezpz_nb.dist.devices import own_device

WIDTH = 16


@dataclass
class Plan:
    fault: tuple[str, int, int] | None = None  # the place, the rank, and how often it passes there first
    kills: bool = False
    raised_at: float = 0.0
    pause: float = 0.0  # in each turn


plan = Plan()


def _is_due(place: str) -> bool:
    if not plan.fault or plan.fault[:2] != (place, dist.get_rank()):
        return False
    plan.fault = (place, dist.get_rank(), plan.fault[2] - 1)
    if plan.fault[2] < 0 and plan.kills:
        os.kill(os.getpid(), signal.SIGKILL)
    plan.raised_at = time.time()
    return plan.fault[2] < 0


def trip(place: str) -> None:
    if _is_due(place):
        raise ValueError("on purpose")


class Trip(nn.Module):
    @torch.compiler.disable
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        trip("forward")
        if x.requires_grad:
            x.register_hook(lambda _: trip("backward"))
        return x.tanh()


class Tally:
    """State of the user's own."""

    def __init__(self) -> None:
        self.count = 0

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]


@functools.cache
def _mesh(*shape: int) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(own_device().type, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])


@functools.cache
def pair() -> Any:
    return dist.new_group([0, 1])


def _distribute(kind: str, net: Any, group: Any) -> Any:
    size, device = dist.get_world_size(), own_device()
    if kind in ("ddp", "compiled", "zero"):
        buckets = 25 if kind == "compiled" else 0.001  # the compiler refuses small ones
        model = nn.parallel.DistributedDataParallel(net, process_group=group, bucket_cap_mb=buckets)
        return torch.compile(model, backend="aot_eager") if kind == "compiled" else model
    if kind in ("fsdp2", "hybrid"):
        from torch.distributed.fsdp import fully_shard

        for part in (net[0], net[2], net):
            fully_shard(part, mesh=_mesh(2, size // 2) if kind == "hybrid" else _mesh(size))
    elif kind == "tp":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        parallelize_module(net, _mesh(size), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    elif kind.startswith("fsdp1"):
        from torch.distributed.fsdp import FullyShardedDataParallel

        wrap = functools.partial(FullyShardedDataParallel, device_id=device, use_orig_params=kind != "fsdp1")
        net[0], net[2] = wrap(net[0]), wrap(net[2])
        return wrap(net)
    return net


class Trainer:
    """A model with all that belongs to it. Its batches depend only on how many updates it has made."""

    def __init__(self, kind: str, extras: set[str], seed: int = 0, group: Any = None) -> None:
        torch.manual_seed(seed + dist.get_rank() * (kind == "pipeline"))
        layers = [nn.Linear(WIDTH, 32), Trip(), nn.Linear(32, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)]
        self.kind, self.net = kind, nn.Sequential(*layers).to(own_device())
        self.batches = 3 if "accumulation" in extras else 1
        self.model = _distribute(kind, self.net, group)
        self.optimizer = self._make_optimizer()
        self.scheduler = self.scaler = self.average = None
        if "scheduler" in extras:
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(
                self.optimizer, lambda step: 1 / (1 + step % 3)
            )
        if "scaler" in extras:
            self.scaler = torch.amp.GradScaler(own_device().type, 4.0, 1.01, growth_interval=2)
        if "average" in extras:
            # On an accelerator, the default would mix DTensors and plain tensors in one call.
            one_by_one = torch.optim.swa_utils.get_swa_avg_fn()
            self.average = torch.optim.swa_utils.AveragedModel(self.net, avg_fn=one_by_one)
        if kind == "pipeline":
            self.schedule = self._make_schedule()
        if kind.startswith("deepspeed"):
            self.model = self._make_engine(int(kind[-1]))

    def _make_optimizer(self) -> Any:
        settings: dict[str, Any] = {"lr": 1e-3, "eps": 1e-3}
        if self.kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, **settings)
        return torch.optim.Adam(self.model.parameters(), foreach=False, **settings)

    def _make_schedule(self) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        stage = PipelineStage(self.net, dist.get_rank(), dist.get_world_size(), own_device())
        return Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)

    def _make_engine(self, stage: int) -> Any:
        from ezpz_nb.dist.frameworks import start_deepspeed

        config = {
            "train_micro_batch_size_per_gpu": 8,
            "gradient_accumulation_steps": self.batches,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 600, "param_persistence_threshold": 0}
            if stage == 3
            else {"stage": stage, "reduce_bucket_size": 600},
        }
        arguments = {"optimizer": self.optimizer, "lr_scheduler": self.scheduler, "config": config}
        return start_deepspeed().initialize(model=self.net, **arguments)[0]

    def updates(self) -> int:
        """Read from the optimizer's own state, which must agree with itself."""
        states = getattr(self.optimizer, "optim", self.optimizer).state.values()
        (count,) = {int(state["step"]) for state in states if state} or {0}
        return count

    def iterate(self) -> None:
        first = self.updates() * self.batches
        for batch in range(first, first + self.batches):
            seed = batch * 64 + dist.get_rank() * (self.kind not in ("tp", "pipeline"))
            x = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed)).to(own_device())
            trip("before forward")
            self._pass(x, last=batch == first + self.batches - 1)
        if self.kind.startswith("deepspeed"):
            return
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        trip("before step")
        self.scaler.step(self.optimizer) if self.scaler else self.optimizer.step()
        trip("after step")
        if self.scaler:
            self.scaler.update()
        for name in ("scheduler", "average"):
            self.follow(name)
        trip("at the end")
        self.optimizer.zero_grad()  # last, so that only recovery keeps old gradients out

    def _pass(self, x: torch.Tensor, last: bool) -> None:
        if self.kind == "pipeline":
            trip("before backward")
            self.schedule.step(x) if dist.get_rank() == 0 else self.schedule.step(target=x)
            return
        with contextlib.nullcontext() if last or self.kind not in ("ddp", "zero") else self.model.no_sync():
            loss = (self.model(x) - x).square().mean()
            trip("before backward")
            if self.kind.startswith("deepspeed"):
                self.model.backward(loss)
                trip("before step")
                self.model.step()
                trip("after step")
                trip("at the end")
            else:
                (self.scaler.scale(loss) if self.scaler else loss).backward()

    def follow(self, name: str) -> None:
        if name == "optimizer":
            self.iterate()
        elif name == "scheduler" and self.scheduler:
            self.scheduler.step()
        elif name == "average" and self.average:
            self.average.update_parameters(self.net)

    def state(self) -> torch.Tensor:
        """This rank's share of everything."""
        inner = getattr(self.optimizer, "optim", self.optimizer)
        trained = [each for group in inner.param_groups for each in group["params"]]
        values = [*trained, *(getattr(each, "ds_tensor", each) for each in self.model.parameters())]
        values += [inner.state[each]["exp_avg"] * 10 for each in trained if inner.state.get(each)]
        values += self.average.state_dict().values() if self.average else []
        values += [self.updates(), self.optimizer.param_groups[0]["lr"] * 1e3]
        values += [self.scheduler.last_epoch] if self.scheduler else []
        values += self.scaler.state_dict().values() if self.scaler else []
        tensors = [torch.as_tensor(each.to_local() if hasattr(each, "to_local") else each) for each in values]
        return torch.cat([each.detach().flatten().cpu().double() for each in tensors])


def build(kind: str, extras: set[str]) -> tuple[Trainer, Trainer | None]:
    """Return the model, and the second one that ranks 0 and 1 train beside it."""
    group = pair() if "two" in extras else None
    second = Trainer("ddp", {"scheduler"}, 1, group) if "two" in extras and dist.get_rank() < 2 else None
    return Trainer(kind, extras), second


def make_tally() -> Tally:
    return ezpz_nb.keep_in_sync(Tally())


def train(trainers: tuple[Trainer | None, ...], tally: Tally, turns: int) -> None:
    for _ in range(turns):
        time.sleep(plan.pause)
        for trainer in filter(None, trainers):
            trainer.iterate()
        tally.count += 1


def check_steps(main: Trainer, tally: Tally) -> None:
    plan.fault, plan.pause, seen = None, 0.0, [None] * dist.get_world_size()
    dist.all_gather_object(seen, (main.updates(), tally.count))
    assert len(set(seen)) == 1, f"ranks are at different steps: {seen}"


def train_on(main: Trainer, second: Trainer | None, tally: Tally, behind: list[tuple[str, str]]) -> None:
    """Where %ezpz_resume has refused, do what the error asked for, and nothing more, and then train on."""
    for owner, name in sorted(behind, key=lambda entry: entry[1] == "optimizer"):
        if trainer := main if owner == "main" else second:
            trainer.follow(name)
    train((main, second), tally, 2)


def compare(
    trainers: tuple[Trainer | None, ...], unbroken: tuple[Trainer | None, ...], tolerance: float
) -> None:
    assert trainers[0] and unbroken[0]
    train(unbroken, Tally(), trainers[0].updates() - unbroken[0].updates())
    for trainer, reference in zip(trainers, unbroken):
        if trainer and reference:
            distance = (trainer.state() - reference.state()).abs().max()
            assert distance <= tolerance, f"silently off by {distance}"
