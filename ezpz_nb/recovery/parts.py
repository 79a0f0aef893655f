"""A part is one object with training state: what it holds, how it is loaded, and how often it was updated."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ezpz_nb import frameworks
from ezpz_nb.compat import scaling
from ezpz_nb.frameworks import RankSet
from ezpz_nb.protocol.replies import Role
from ezpz_nb.recovery.copying import Copier, NotCopied
from ezpz_nb.state.checksums import digest_state, sample

# A rank that is given another's state also takes over these counts.
COUNTS = ("updates", "updates_before_cell", "optimizer_steps_at_last_update", "optimizer_steps_per_update")


class Part:
    """What recovery knows about one object. It does not keep the object alive."""

    role: ClassVar[Role] = "dependent"

    def __init__(self, item: Any, origin: str = "", cell: int = 0) -> None:
        self._item: Any = weakref.ref(item) if hasattr(item, "__weakref__") else lambda: item
        self.origin = origin  # equal on all ranks for the objects that the same code has made
        self.cell = cell  # in which it was made
        self.updates = 0  # finished ones, over all cells
        # A repair may give it the state of a rank that is some updates ahead. If the cell then goes on from
        # where this rank was, it must skip those updates.
        self.updates_given = 0
        self.updates_to_skip = 0
        self.was_copied = False
        self.first_update_time = math.inf
        self.optimizer: Part | None = None  # to which a scheduler, scaler or average belongs
        self.outer: Part | None = None  # another part, whose update includes this one's
        self.is_nested = False  # another optimizer steps this one, though each has state of its own
        # From these, recovery tells whether a fault came between an optimizer's step and this part's update.
        self.paced_by: Part | None = None
        self.optimizer_steps_at_last_update = 0
        self.optimizer_steps_per_update = 0
        self.begin_cell()

    def begin_cell(self) -> None:
        self.updates_before_cell = self.updates
        self.mid_update = False  # an update was begun and has not finished
        self.baseline: str | None = None  # the digest of its state before this cell changed it

    @property
    def item(self) -> Any:
        return self._item()

    @property
    def outermost(self) -> Part:
        return self.outer.outermost if self.outer else self

    @property
    def updates_in_cell(self) -> int:
        return self.updates - self.updates_before_cell

    def is_built(self) -> bool:
        """False if its constructor has not finished."""
        return True

    def parameters(self) -> list[torch.Tensor]:
        return []

    def state(self) -> Any:
        return self.item.state_dict()

    def compared_state(self) -> Any:
        """The share of the state that is equal on all ranks when nothing has gone wrong."""
        return self.state()

    def load(self, state: Any) -> None:
        self.item.load_state_dict(state)

    def copy(self, copier: Copier, device: torch.device) -> None:
        """Collective: take over the state of the copier's source rank."""
        if dist.get_rank() == copier.source:
            copier.send(lambda: [self.state(), *(getattr(self, name) for name in COUNTS)])
            return
        state, *counts = copier.receive([self.state()], device)
        try:
            self.load(state)
        except Exception as error:
            raise NotCopied(f"The state of rank {copier.source} cannot be loaded: {error}") from error
        updates_before = self.updates
        vars(self).update(zip(COUNTS, counts))
        self.updates_given += self.updates - updates_before
        self.was_copied = True
        self.mid_update = False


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
    steps_with_all_ranks = False  # a backend sets this if it uses collectives that the registry cannot see

    def begin_cell(self) -> None:
        super().begin_cell()
        # These two are looked up at the cell's first update. See `Registry.ranks_of`.
        self.ranks: RankSet | None = None
        self.is_sharded = False
        # A few values from just before the latest update. After a restore, only their digest is known.
        self.sample: list[torch.Tensor] | str = []

    def is_built(self) -> bool:
        return bool(getattr(self.item, "param_groups", None))

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.item.param_groups for parameter in group["params"]]

    def state(self) -> Any:
        return [self.parameters(), self.item.state_dict()]

    def load(self, state: Any) -> None:
        parameters, state_dict = state
        _overwrite(self.parameters(), parameters)
        groups = self.item.param_groups
        self.item.load_state_dict(state_dict)
        # That has made new groups, but the user's code may still hold the old ones.
        for old, new in zip(groups, self.item.param_groups):
            old.update(new)
        self.item.param_groups = groups

    def sample_digest(self) -> str:
        return self.sample if isinstance(self.sample, str) else digest_state(self.sample)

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
        state_dict, settings_by_group = state
        self.item.load_state_dict(state_dict)
        for group, settings in zip(self.item.optimizer.param_groups, settings_by_group):
            group.update(settings, params=group["params"])


class Scaler(Part):
    def is_built(self) -> bool:
        return bool(vars(self.item)) and self.item.is_enabled()

    def reset(self) -> bool:
        updates_before = self.updates
        is_reset = scaling.end_iteration(self.item, [self.optimizer.item] if self.optimizer else [])
        self.updates_given += self.updates - updates_before
        return is_reset


class Average(Part):
    def is_built(self) -> bool:
        return hasattr(self.item, "use_buffers")

    def shard_ranks(self) -> RankSet:
        return frozenset().union(*frameworks.shard_ranks(self.item.parameters()))

    def compared_state(self) -> Any:
        return [list(self.item.parameters()), self.item.n_averaged]  # each rank has its own buffers


class Synced(Part):
    """What the user has given to `keep_in_sync`."""

    role = "synced"


class Model(Part):
    """Something that spreads a model over ranks. Its framework's adapter answers for it."""

    role = "model"

    @property
    def adapter(self) -> Any:
        return frameworks.model_of(self.item)

    def is_built(self) -> bool:
        return self.adapter.is_built()

    def parameters(self) -> list[torch.Tensor]:
        return self.adapter.parameters()


class Replica(Model):
    """This rank's copy of a replicated model."""

    order_learned_in = 0  # the number of the backward pass that settled the order of its gradients

    def state(self) -> Any:
        return self.parameters()


class UnwrappedReplica(Replica):
    """A module whose wrapper a trainer has taken off on its way out of the loop."""

    def __init__(self, wrapped: Replica) -> None:
        adapter = wrapped.adapter
        super().__init__(adapter.module(), wrapped.origin, wrapped.cell)
        self._facts = (adapter.process_group(), adapter.ignored_names(), adapter.broadcasts_buffers())

    @property
    def adapter(self) -> Any:
        return _GoneWrapper(self.item, *self._facts)


class _GoneWrapper(frameworks.ReplicaAdapter):
    def __init__(self, module: Any, group: Any, ignored: Collection[str], broadcasts: bool) -> None:
        super().__init__(module)
        self._group, self._ignored, self._broadcasts = group, ignored, broadcasts

    def process_group(self) -> Any:
        return self._group

    def ignored_names(self) -> Collection[str]:
        return self._ignored

    def broadcasts_buffers(self) -> bool:
        return self._broadcasts


class Buffers(Weights):
    """Those of a replica. Each rank changes its own, and the first rank's count as the true ones."""

    role = "buffers"

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica.item)
        self.replica = replica

    def state(self) -> Any:
        return self.replica.adapter.buffers()


class ModelWithOptimizer(Optimizer):
    """A model that steps its own optimizer, as DeepSpeed's engine does."""

    steps_with_all_ranks = True

    @property
    def adapter(self) -> Any:
        return frameworks.model_of(self.item)

    def is_built(self) -> bool:
        return self.adapter.is_built() and self.adapter.optimizer() is not None

    def parameters(self) -> list[torch.Tensor]:
        return self.adapter.parameters()


def class_for_model(adapter: type[frameworks.ModelAdapter]) -> type[Part]:
    if issubclass(adapter, frameworks.ReplicaAdapter):
        return Replica
    return ModelWithOptimizer if adapter.update_method else Model
