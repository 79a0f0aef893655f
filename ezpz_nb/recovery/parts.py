"""The kinds of training state: what each holds, how it is loaded, and how it forgets a failed iteration."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from ezpz_nb.compat import ddp, fsdp, pipelining, scaling
from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist import placement
from ezpz_nb.recovery import deepspeed_private
from ezpz_nb.recovery.state import Copier, NotCopied, digest, sample

Team = frozenset[int]


def team_of(group: Any = None) -> Team:
    return frozenset(dist.get_process_group_ranks(group) if group else range(placement.world_size()))


def meshes_of(tensors: Iterable[Any]) -> set[Team]:
    meshes = {each.device_mesh for each in tensors if is_dtensor(each)}
    return {frozenset(mesh.mesh.flatten().tolist()) for mesh in meshes}


class Part:
    """What is known of one object. It does not keep the object alive."""

    role: ClassVar[str] = "follower"
    entry: ClassVar[str] = "forward"  # the method with which an iteration begins

    def __init__(self, item: Any, origin: str = "", born: int = 0) -> None:
        self._item: Any = weakref.ref(item) if hasattr(item, "__weakref__") else lambda: item
        self.origin = origin  # equal for the twins that the same code made on other ranks
        self.born = born  # in which cell
        self.updates = 0  # finished, over all cells
        self.since = math.inf  # the time of the first
        self.leader: Part | None = None  # the optimizer that it follows
        self.inside: Part | None = None  # another part, whose update includes this one's
        self.nested = False  # an optimizer that another one steps, though each has state of its own
        self.timed_by: Part | None = None
        self.led = self.pace = 0  # that one's updates at this one's last, and between its last two
        self.begin_cell()

    def begin_cell(self) -> None:
        self.updates_before = self.updates
        self.torn = False  # an update was begun and not finished
        self.baseline: str | None = None  # the digest from before this cell changed it

    @property
    def item(self) -> Any:
        return self._item()

    @property
    def outermost(self) -> Part:
        return self.inside.outermost if self.inside else self

    def is_built(self) -> bool:
        """False if its constructor has not finished."""
        return True

    def parameters(self) -> list[torch.Tensor]:
        return []

    def state(self) -> Any:
        return self.item.state_dict()

    def compared(self) -> Any:
        """That share of the state which is equal on all ranks when nothing has gone wrong."""
        return self.state()

    def load(self, state: Any) -> None:
        self.item.load_state_dict(state)

    def forget_iteration(self) -> bool:
        """Return whether that is possible. All ranks that hold the object call this, in one order."""
        return True

    def copy(self, copier: Copier, device: torch.device) -> None:
        """Collective: take the source's state, and its counts."""
        if dist.get_rank() == copier.source:
            copier.send(lambda: [self.state(), self.updates, self.updates_before, self.led, self.pace])
            return
        state, *counts = copier.receive([self.state()], device)
        try:
            self.load(state)
        except Exception as error:
            raise NotCopied(f"The state of rank {copier.source} cannot be loaded: {error}") from error
        self.updates, self.updates_before, self.led, self.pace = counts
        self.torn = False


def _overwrite(tensors: Iterable[torch.Tensor], values: Iterable[torch.Tensor]) -> None:
    for tensor, value in zip(tensors, values):
        if value is not tensor:
            tensor.data.copy_(value)


class Weights(Part):
    """A list of tensors."""

    def state(self) -> Any:
        return self.item

    def load(self, state: Any) -> None:
        _overwrite(self.state(), state)


class Optimizer(Part):
    """Its state includes the parameters that it trains."""

    role = "optimizer"
    steps_with_all = False  # set by a backend, which knows of collectives that the registry cannot see

    def begin_cell(self) -> None:
        super().begin_cell()
        self.team: Team | None = None  # looked up at the cell's first update
        self.together = False
        self.sample: list[torch.Tensor] | str = []  # from just before the latest update; or its digest

    def is_built(self) -> bool:
        return bool(getattr(self.item, "param_groups", None))

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.item.param_groups for parameter in group["params"]]

    def state(self) -> Any:
        return [self.parameters(), self.item.state_dict()]

    def load(self, state: Any) -> None:
        _overwrite(self.parameters(), state[0])
        groups = self.item.param_groups
        self.item.load_state_dict(state[1])
        for kept, loaded in zip(groups, self.item.param_groups):  # the user's code may hold the old groups
            kept.update(loaded)
        self.item.param_groups = groups

    def sample_digest(self) -> str:
        return self.sample if isinstance(self.sample, str) else digest(self.sample)

    def take_sample(self) -> list[torch.Tensor]:
        return sample([each for each in self.parameters() if each.requires_grad])


class Scheduler(Part):
    """Its state includes the settings that it has given to its optimizer."""

    def is_built(self) -> bool:
        return hasattr(self.item, "optimizer")

    def state(self) -> Any:
        groups = self.item.optimizer.param_groups
        return [self.item.state_dict(), [{**group, "params": None} for group in groups]]

    def load(self, state: Any) -> None:
        self.item.load_state_dict(state[0])
        for group, settings in zip(self.item.optimizer.param_groups, state[1]):
            group.update(settings, params=group["params"])


class Scaler(Part):
    entry = "scale"

    def is_built(self) -> bool:
        return bool(vars(self.item)) and self.item.is_enabled()

    def forget_iteration(self) -> bool:
        return scaling.end_iteration(self.item, [self.leader.item] if self.leader else [])


class Average(Part):
    def is_built(self) -> bool:
        return hasattr(self.item, "use_buffers")

    def shards(self) -> Team:
        """The ranks over which it is sharded, if any."""
        return frozenset().union(*meshes_of(self.item.parameters()))

    def compared(self) -> Any:
        return [list(self.item.parameters()), self.item.n_averaged]  # each rank has its own statistics


class Model(Part):
    """Something that spreads a model over ranks."""

    role = "model"
    replicated: ClassVar[bool] = False

    @property
    def module(self) -> Any:
        return self.item

    def parameters(self) -> list[torch.Tensor]:
        return list(self.module.parameters())

    def members(self) -> Team:
        return team_of()

    def is_mid_iteration(self) -> bool:
        """Whether it is in a state that only a fault can leave."""
        return False


class Replicated(Model):
    """DistributedDataParallel."""

    replicated = True

    def parameters(self) -> list[torch.Tensor]:
        ignored = self.item.parameters_to_ignore
        return [each for name, each in self.item.module.named_parameters() if name not in ignored]

    def members(self) -> Team:
        return team_of(self.item.process_group)

    def state(self) -> Any:
        return self.parameters()

    def is_mid_iteration(self) -> bool:
        return ddp.is_in_backward(self.item)


class FormerWrapper(NamedTuple):
    """What is still asked of a DDP wrapper that is gone."""

    module: Any
    process_group: Any
    parameters_to_ignore: Any
    broadcast_buffers: bool


class Unwrapped(Replicated):
    """A model whose DDP wrapper a framework has taken off on its way out of the loop."""

    def __init__(self, item: Any, origin: str = "", born: int = 0) -> None:
        super().__init__(item.module, origin, born)
        self._facts = [getattr(item, name) for name in FormerWrapper._fields[1:]]

    @property
    def item(self) -> Any:
        return None if (module := self._item()) is None else FormerWrapper(module, *self._facts)

    def is_mid_iteration(self) -> bool:
        return False


class Buffers(Weights):
    """Those of a DDP model. Each rank changes its own, and DDP takes its first rank's for the true ones."""

    role = "buffers"

    def state(self) -> Any:
        ignored = self.item.parameters_to_ignore
        return [each for name, each in self.item.module.named_buffers() if name not in ignored]


class FullySharded(Model):
    """FullyShardedDataParallel."""

    def is_built(self) -> bool:
        return fsdp.is_wrapper_built(self.item)

    def members(self) -> Team:
        return team_of(None if "HYBRID" in self.item.sharding_strategy.name else self.item.process_group)

    def is_mid_iteration(self) -> bool:
        return self.item.training_state.name != "IDLE"

    def forget_iteration(self) -> bool:
        return fsdp.forget_wrapper_iteration(self.item)


class Stage(Model):
    def is_built(self) -> bool:
        return hasattr(self.item, "submod") and hasattr(self.item, "group")

    @property
    def module(self) -> Any:
        return self.item.submod

    def members(self) -> Team:
        return team_of(self.item.group)

    def forget_iteration(self) -> bool:
        pipelining.forget_receives(self.item)
        return True


class Schedule(Part):
    role = "model"
    entry = "step"

    def forget_iteration(self) -> bool:
        return pipelining.forget_step(self.item)


class Engine(Optimizer):
    """DeepSpeed's, which is a model and its optimizer in one."""

    steps_with_all = True

    def is_built(self) -> bool:
        return deepspeed_private.trains(self.item)

    def parameters(self) -> list[torch.Tensor]:
        return list(self.item.module.parameters())

    def forget_iteration(self) -> bool:
        deepspeed_private.drop_unfinished_step(self.item)
        return True


class Kept(Part):
    """What the user gave to `keep_in_sync`."""

    role = "kept"
