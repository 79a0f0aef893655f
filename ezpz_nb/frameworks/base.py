"""The interface between a framework and the rest of ezpz_nb.

An adapter answers for the instances of one of the framework's classes. It is made around an instance when
there is a question, and has no state of its own. Every method has a default, so a kind overrides only those
in which it differs from an ordinary module, optimizer or tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ezpz_nb.dist import placement
from ezpz_nb.state.shards import Shard

RankSet = frozenset[int]
NO_RANKS: RankSet = frozenset()


def all_ranks() -> RankSet:
    return frozenset(range(placement.world_size()))


def ranks_of(group: Any) -> RankSet:
    """Return the global ranks of a process group. None stands for the default group."""
    return frozenset(dist.get_process_group_ranks(group)) if group else all_ranks()


class Adapter:
    # The adapter answers for the class of this name, which is defined in or below this package, and for its
    # subclasses.
    package: ClassVar[str] = ""
    class_name: ClassVar[str] = ""
    # What the framework leaves on the user's modules and tensors. It knows its rank, so a pull drops it and
    # inspection does not compare it.
    hook_packages: ClassVar[tuple[str, ...]] = ()
    attribute_prefixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, item: Any) -> None:
        self.item = item

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        """Put the framework's own hooks in place. This is called once, as a rank starts."""

    def shard_ranks(self) -> RankSet:
        """The ranks that hold a part of it. A snapshot needs every one of them, or a replica of it."""
        return NO_RANKS

    def replica_ranks(self) -> RankSet:
        """Those of `shard_ranks` that hold the very same part as this rank, which can stand in for them."""
        return NO_RANKS

    def move_to_this_rank(self, saved_on: int) -> None:
        """It was restored from the snapshot of another rank, and must forget that rank's number."""

    def reduce(self) -> Any:
        """Say how a snapshot pickles it, as a pickler's `reducer_override` does. See also `restore`."""
        return NotImplemented

    def restore(self, state: Any) -> None:
        """Fill a blank instance with the state that `reduce` gave to `lookup.reduce_to_state`."""
        raise NotImplementedError

    @classmethod
    def reduce_other(cls, value: Any) -> Any:
        """Like `reduce`, for the framework's objects that have no adapter. Every saved object comes by."""
        return NotImplemented


class ModelAdapter(Adapter):
    """Something that wraps a module, or has changed it in place."""

    backend_name: ClassVar[str] = ""  # as `get_backend` calls the framework, if it has a backend
    inner_name: str | None = None  # the attribute that holds the wrapped module
    is_distributed: ClassVar[bool] = True  # its forward or backward pass communicates with other ranks
    shards_parameters: ClassVar[bool] = False
    # Recovery notes the instances of such a class as they are made. For any other, see `find_untracked`.
    is_tracked: ClassVar[bool] = True
    first_method: ClassVar[str] = "forward"  # an iteration begins with it; it is disabled if a reset fails
    update_method: ClassVar[str | None] = None  # if the model steps its own optimizer, the method that does
    takes_gradients_in_forward: ClassVar[bool] = False  # so old gradients must be dropped before that

    # Its parts

    def is_built(self) -> bool:
        """False until its constructor has finished, which it may never do."""
        return "training" in vars(self.item) and (not self.inner_name or hasattr(self.item, self.inner_name))

    def module(self) -> Any:
        """The module that has the user's parameters."""
        return getattr(self.item, self.inner_name) if self.inner_name else self.item

    def parameters(self) -> list[torch.Tensor]:
        return list(self.module().parameters())

    def stages(self) -> list[tuple[Any, int]]:
        """For a part of a pipeline: this rank's modules, each with the index of its stage."""
        return []

    def optimizer(self) -> Any:
        """The optimizer that it steps, if it has an `update_method`."""
        return None

    # Which ranks hold what

    def ranks(self) -> RankSet:
        """The ranks that train it together."""
        return all_ranks()

    def shard_ranks(self) -> RankSet:
        # Not just `ranks`: if all ranks of another such model die, only this can tell that shards are gone.
        return all_ranks() if self.is_distributed else NO_RANKS

    def flat_parameters(self) -> Iterable[FlatParameter]:
        """The user's parameters of which this rank has a slice, in a tensor that does not show that."""
        return ()

    def gathered_parameters(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        """Whole copies that the module shows during an iteration, each with the shard that it stands for."""
        return ()

    def gradient_buffer_bytes(self, device: torch.device) -> int:
        """The size of its buffers for gradients on a device, if no tensor in Python shows them."""
        return 0

    def counters(self) -> Iterable[tuple[str, Any, tuple[str, ...]]]:
        """Where it keeps numbers that training changes: a label, an object, and that object's attributes."""
        return ()

    def after_loading_weights(self) -> None:
        """This rank's part of the parameters has been overwritten. Any copies of them are out of date."""

    # Evaluation. Leaving either block takes no collective, since an error may have come on one rank only.

    def can_unshard(self) -> bool:
        """Whether `unsharded` makes the parameters of its modules whole."""
        return False

    def unsharded(self, keeps_changes: bool) -> AbstractContextManager[Any]:
        """Collective: a block in which the parameters are whole, and a forward pass needs no other rank."""
        raise NotImplementedError

    def evaluating(self) -> AbstractContextManager[Any]:
        """Collective: a block for forward passes without a backward, which may begin at an inner module."""
        return nullcontext()

    def data_parallel_dimensions(self) -> Iterable[tuple[torch.Tensor, int]]:
        """Its DTensors, each with the number of its mesh's leading dimensions along which batches differ."""
        return ()

    # Pull

    def original_class(self) -> type:
        """The class that the module had before the framework changed it in place."""
        return type(self.item)

    def check_can_unwrap(self) -> None:
        """Raise if the module would not work, or would be wrong, without the framework."""

    # Recovery

    @classmethod
    def find_untracked(cls, named_modules: Iterable[Any]) -> list[Any]:
        """Return the instances to reset, if the class is not tracked. The user's variables are at hand."""
        return []

    def is_mid_iteration(self) -> bool:
        """Whether it is in a state that only a fault can leave behind."""
        return False

    def is_accumulating(self) -> bool:
        """Whether a reset drops batches that the model has counted towards its next update."""
        return False

    def reset(self) -> bool:
        """Forget the half-done iteration, and return whether that was possible.

        All ranks that hold the model call this, in the same order, so it may use collectives.
        """
        return True


class ReplicaAdapter(ModelAdapter):
    """A model of which every rank of a group has a whole copy, so that one rank can repair another."""

    def process_group(self) -> Any:
        return dist.group.WORLD

    def ignored_names(self) -> Collection[str]:
        """The parameters and buffers of which each rank has its own."""
        return ()

    def broadcasts_buffers(self) -> bool:
        return False

    def keeps_replicas_equal(self) -> bool:
        """False while the replicas may be meant to differ, as in local SGD."""
        return True

    def parameters(self) -> list[torch.Tensor]:
        ignored = self.ignored_names()
        return [each for name, each in self.module().named_parameters() if name not in ignored]

    def buffers(self) -> list[torch.Tensor]:
        ignored = self.ignored_names()
        return [each for name, each in self.module().named_buffers() if name not in ignored]

    def ranks(self) -> RankSet:
        return ranks_of(self.process_group())

    def shard_ranks(self) -> RankSet:
        return self.ranks() if self.ignored_names() else NO_RANKS

    def after_fault(self) -> None:
        """Called on every replica after any fault, whether or not it is reset."""

    def reset_replica(self, has_updated: bool) -> bool:
        """As `reset`. `has_updated` tells whether an optimizer has ever stepped this replica."""
        return self.reset()

    def before_first_forward(self) -> None:
        """Called before the first forward pass after a fault that records gradients."""

    def retire(self) -> None:
        """Stop it from reducing the module's gradients, which a new wrapper is going to do."""

    def gradient_order(self) -> list[int] | None:
        """The order in which it sums gradients, if it has learnt one. The sum's last bits depend on it."""
        return None

    def set_gradient_order(self, order: list[int] | None) -> bool:
        """Return whether that was possible. All replicas must be given the same order."""
        return False

    def learn_order(self) -> bool:
        """Called after each backward pass. Return whether this pass has settled the order."""
        return False

    def forget_order(self) -> None:
        """Called for a new wrapper, which does not know what an earlier one has learnt."""


class OptimizerAdapter(Adapter):
    """Something that wraps an optimizer."""

    def state_ranks(self) -> RankSet:
        """The ranks among which its state is shared out, if it is."""
        return NO_RANKS

    def shard_ranks(self) -> RankSet:
        return all_ranks() if self.shards_state() else NO_RANKS

    def shards_state(self) -> bool:
        return False

    def flat_state(self, inner: Any) -> Iterator[tuple[str, Any]] | None:
        """Name its tensors and shards, if it has replaced the user's parameters with flat ones of its own."""
        return None

    def inner(self) -> Any:
        """The optimizer that has this rank's state."""
        return self.item

    def slots(self) -> list[Slot] | None:
        """Say where the state of each of the user's parameters is, unless `inner` has all of it as usual.

        Raise NotImplementedError, with the reason, if that cannot be told.
        """
        return None

    def delegate(self) -> Any:
        """The optimizer to which it only passes calls on. A step then counts as that one's."""
        return None


class TensorAdapter(Adapter):
    """A tensor that a framework has sharded, or has tied to its own state."""

    is_sharded: ClassVar[bool] = True
    is_flat: ClassVar[bool] = False  # the rank has a slice on which the user's operations would be wrong

    @classmethod
    def recognizes(cls, tensor: torch.Tensor) -> bool:
        """A framework may mark an ordinary parameter with attributes, so its class does not tell."""
        raise NotImplementedError

    def shard(self) -> Shard:
        return Shard.whole(self.item)

    def gradient(self) -> Shard | None:
        """This rank's part of its gradient, if the framework holds that outside `.grad`."""
        return None


@dataclass(frozen=True, eq=False)
class FlatParameter:
    """One of the user's parameters, of which this rank has a slice of the flattened values."""

    shard: Shard
    places: list[tuple[Any, str]]  # the modules that have the parameter, each with its name there
    trained: torch.Tensor  # the tensor that an optimizer gets
    joined: torch.Tensor | None = None  # a parameter of the framework's own that holds several of the user's

    def gradient(self) -> Shard | None:
        return self.cut(self.trained.grad)

    def cut(self, values: Any) -> Shard | None:
        """Return this parameter's slice of a gradient or an optimizer's state, and None for anything else."""
        if values is None or not values.dim() or values.numel() != self.shard.local.numel():
            return None
        return replace(self.shard, local=values.flatten())


@dataclass(frozen=True, eq=False)
class Slot:
    """Where an optimizer holds this rank's state for one of the user's parameters."""

    parameter: Any  # a tensor or a FlatParameter
    group: int  # its index in `param_groups`
    trained: torch.Tensor | None  # the key of its state; None if other ranks have all of that
    flat: FlatParameter | None = None  # set if `trained` is flat, to cut this parameter's slice out
    is_master_copy: bool = False  # `trained` is the optimizer's own copy of the weights, in full precision
