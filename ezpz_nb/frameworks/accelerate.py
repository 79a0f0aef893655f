"""Accelerate: its wrappers, its mixed precision, and the state that all its objects in a process share."""

from __future__ import annotations

import functools
import os
import sys
import types
import weakref
from typing import Any

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.dist import devices, placement
from ezpz_nb.frameworks.base import OptimizerAdapter
from ezpz_nb.frameworks.hooking import Hook, wrap_when_imported
from ezpz_nb.frameworks.lookup import reduce_to_state, register
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.state import rebuilding

_STATE_MODULE = "accelerate.state"
_STATE_CLASSES = ("PartialState", "AcceleratorState", "GradientState")
_SET_ON_MODELS = ("_original_forward", "_is_accelerate_prepared")
_OTHER_PROCESS = "it holds Accelerate's view of the process that made it"

SharedStates = dict[str, dict[str, Any]]  # by the name of the class


@register
class AcceleratedOptimizer(OptimizerAdapter, ProcessBound):
    """It has no state of its own, and is also stepped for the batches that only accumulate gradients."""

    package = "accelerate.optimizer"
    class_name = "AcceleratedOptimizer"

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        # Accelerate and the Trainer would take the node's GPUs, even if the ranks were started on the CPU.
        if devices.get_torch_device_type() == "cpu" and devices.get_gpus_per_node():
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")

    def delegate(self) -> Any:
        return self.item.optimizer

    def reduce_for_transfer(self) -> Any:
        return rebuilding.same, (self.item.optimizer,)


@register
class AcceleratedScheduler(ProcessBound):
    package = "accelerate.scheduler"
    class_name = "AcceleratedScheduler"

    def reduce_for_transfer(self) -> Any:
        return rebuilding.same, (self.item.scheduler,)


@register
class Accelerator(ProcessBound):
    """Its `step` counts the batches of an accumulation, and so decides when gradients are reduced.

    A rank that was dead has its Accelerator from an older snapshot, and must take that count from its peer.
    The two are matched by the order in which their ranks made them.
    """

    package = "accelerate.accelerator"
    class_name = "Accelerator"
    environment_prefixes = (
        "ACCELERATE_USE_DEEPSPEED",
        "ACCELERATE_USE_FSDP",
        "ACCELERATE_USE_MEGATRON_LM",
        "ACCELERATE_DYNAMO_",
        "ACCELERATE_MIXED_PRECISION",
        "FSDP_CPU_RAM_EFFICIENT_LOADING",
    )
    made = 0
    numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    just_restored: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        wrap_when_imported(cls.package, cls.class_name, __init__=_make_accelerator)

    def reduce(self) -> Any:
        return reduce_to_state(self.item, (vars(self.item), self.numbers.get(self.item)))

    def restore(self, state: tuple[dict[str, Any], int | None]) -> None:
        attributes, number = state
        vars(self.item).update(attributes)
        if number is not None:
            rebuilding.at_commit.append(functools.partial(self._take_number, number))

    def with_loop_state(self) -> list[Any]:
        gradient_state = self.item.gradient_state
        loader = gradient_state.active_dataloader  # its last batch ends an accumulation
        return [self.item, gradient_state, *([] if loader is None else [loader])]

    def _take_number(self, number: int) -> None:
        for replaced in [each for each, own in self.numbers.items() if own == number]:
            del self.numbers[replaced]
        self.numbers[self.item] = number
        self.just_restored.add(self.item)

    @classmethod
    def get_settings(cls) -> dict[str, Any]:
        steps = {str(number): each.step for each, number in list(cls.numbers.items())}
        return {"accelerators": {"made": cls.made, "steps": steps}}

    @classmethod
    def set_settings(cls, settings: dict[str, Any]) -> None:
        if saved := settings.get("accelerators"):
            cls.made = max(cls.made, saved["made"])
            for each in cls.just_restored:
                each.step = saved["steps"].get(str(cls.numbers.get(each)), each.step)
        cls.just_restored.clear()

    def reduce_for_transfer(self) -> Any:
        raise TypeError(_OTHER_PROCESS)


def _make_accelerator(method: Hook, accelerator: Any, /, *arguments: Any, **options: Any) -> None:
    pass_on(method, accelerator, *arguments, **options)
    Accelerator.numbers[accelerator] = Accelerator.made
    Accelerator.made += 1


class _ByAttributes(ProcessBound):
    def reduce(self) -> Any:
        return rebuilding.allocate, (type(self.item),), vars(self.item), None, None, rebuilding.fill_dict

    def reduce_for_transfer(self) -> Any:
        return self.reduce()


@register
class Loader(_ByAttributes):
    """Its own pickling calls the constructor, and that sets up the shared state."""

    package = "accelerate.data_loader"
    class_name = "DataLoaderAdapter"


# Mixed precision


@register
class ConvertOutputs(_ByAttributes):
    """It wraps the `forward` of a prepared model, and refuses to be pickled."""

    package = "accelerate.utils"
    class_name = "ConvertOutputsToFp32"


def unprepared(module: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a module's attributes as they were before `prepare`. They are not copied if it changed none."""
    if attributes.keys().isdisjoint(_SET_ON_MODELS):
        return attributes
    attributes = {name: each for name, each in attributes.items() if name not in _SET_ON_MODELS}
    if "forward" in attributes:
        is_method = type(attributes["forward"]) is types.MethodType
        function = attributes["forward"].__func__ if is_method else attributes["forward"]
        while is_kind(
            getattr(function, "__wrapped__", None), ConvertOutputs.package, ConvertOutputs.class_name
        ):
            function = function.__wrapped__.model_forward.__wrapped__  # the second wrapper is autocast
        if function is type(module).forward:
            del attributes["forward"]
        elif is_method:
            attributes["forward"] = types.MethodType(function, attributes["forward"].__self__)
        else:
            attributes["forward"] = function
    return attributes


# The shared state. All instances of one of these classes have the same `__dict__`, which the class holds.


class _SharedState(ProcessBound):
    package = _STATE_MODULE

    def reduce(self) -> Any:
        """Each instance brings all three states, since Accelerate also reads them with no instance."""
        states = {name: dict(_shared_dict(name)) for name in _STATE_CLASSES}
        for name in ("_dataloader_references_ref", "dataloader_references"):  # the second is the older name
            if name in states["GradientState"]:
                states["GradientState"][name] = [None]  # no loop over a loader is running after a restore
        return join_shared_state, (type(self.item),), states, None, None, set_shared_states_at_commit


@register
class PartialState(_SharedState):
    class_name = "PartialState"

    def reduce_for_transfer(self) -> Any:
        """`TrainingArguments` hold one. Where they arrive, it describes that process."""
        return type(self.item), (vars(self.item).get("_cpu", False),)


@register
class AcceleratorState(_SharedState):
    class_name = "AcceleratorState"

    def reduce_for_transfer(self) -> Any:
        raise TypeError(_OTHER_PROCESS)


@register
class GradientState(_SharedState):
    class_name = "GradientState"

    def reduce_for_transfer(self) -> Any:
        return type(self.item), ()


def _shared_dict(class_name: str) -> dict[str, Any]:
    return getattr(sys.modules[_STATE_MODULE], class_name)._shared_state


def join_shared_state(kind: Any) -> Any:
    instance = rebuilding.allocate(kind)
    instance.__dict__ = kind._shared_state
    return instance


def set_shared_states_at_commit(_: Any, states: SharedStates) -> None:
    # The first to be loaded is set last. A rank that was dead loads its peer's before its own older ones.
    rebuilding.at_commit.insert(0, functools.partial(_set_shared_states, states))


def _set_shared_states(states: SharedStates) -> None:
    for name, state in states.items():
        shared = _shared_dict(name)
        shared.clear()
        shared.update(state)
        if shared.get("backend"):
            _follow_rank(shared)


def _follow_rank(state: dict[str, Any]) -> None:
    """A peer may have saved it, or this rank on another host or device."""
    place = placement.current()
    state.update(
        num_processes=place.world_size, process_index=place.rank, local_process_index=place.local_rank
    )
    kind = state["distributed_type"]
    if state["device"].type == "cpu" and kind.name.startswith("MULTI_") and kind.name != "MULTI_CPU":
        state.update(distributed_type=type(kind).MULTI_CPU, backend="gloo")
