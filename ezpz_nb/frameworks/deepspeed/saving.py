"""Saves an engine with what DeepSpeed holds outside it, and mends what the engine knows by `id`."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import torch

from ezpz_nb.compat.kinds import is_kind
from ezpz_nb.dist.frameworks import start_deepspeed
from ezpz_nb.state import rebuilding
from ezpz_nb.state.pickling import Call
from ezpz_nb.state.walking import is_a

_PARTITIONS = "deepspeed.runtime.zero.partition_parameters"
_OFFLOAD = "deepspeed.runtime.zero.parameter_offload"
# The modules whose globals hold process groups and settings, and those of them that are not in capitals.
_MODULES_WITH_SETTINGS = (
    "deepspeed.utils.groups",
    "deepspeed.runtime.activation_checkpointing.checkpointing",
)
_LOWER_CASE_SETTINGS = ("mpu", "mesh_device", "num_layers", "deepspeed_checkpointing_enabled")


def reduce_other(value: Any) -> Any:
    if is_a(value, type):
        is_per_module = value.__module__ == _OFFLOAD and "<locals>" in value.__qualname__
        return _reduce_class(value) if is_per_module else NotImplemented
    if _PARTITIONS in sys.modules and is_kind(value, _PARTITIONS, "Init"):
        return reduce_with_settings(value)
    return NotImplemented


def _reduce_class(cls: type) -> Any:
    """Stage 3 makes classes for each module, which cloudpickle would share with an earlier copy."""
    methods = {name: each for name, each in vars(cls).items() if isinstance(each, staticmethod)}
    constants = {name: each for name, each in vars(cls).items() if isinstance(each, bool)}
    body = {"__module__": _OFFLOAD, "__qualname__": cls.__qualname__, **constants}
    return type(cls), (cls.__name__, cls.__bases__, body), (None, methods)


def _is_setting(name: str, value: Any) -> bool:
    if name.isupper():
        return value is True or "GROUP" in name
    return name in _LOWER_CASE_SETTINGS


def reduce_with_settings(value: Any) -> Any:
    settings = {
        module: {name: each for name, each in vars(sys.modules[module]).items() if _is_setting(name, each)}
        for module in _MODULES_WITH_SETTINGS
    }
    # Stage 3 replaces this function for good, which changes the order of gradients.
    linear = torch.nn.functional.linear
    replaced_linear = linear if str(linear.__module__).startswith("deepspeed") else None
    state = (vars(value), settings, sys.modules[_PARTITIONS].Init.param_id, replaced_linear)
    # DeepSpeed is started before its class is loaded, since that import would let it choose a device.
    return new_after_start, (Call(start_deepspeed), type(value)), state, None, None, fill


def new_after_start(_: Any, kind: Any) -> Any:
    return rebuilding.new(kind)


def fill(value: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]], int, Any]) -> None:
    attributes, settings, next_parameter_id, replaced_linear = state
    if replaced_linear:
        torch.nn.functional.linear = replaced_linear
    vars(value).update(attributes)
    for module, saved in settings.items():
        present = vars(importlib.import_module(module))
        present.update({name: each for name, each in saved.items() if not present.get(name)})
    init = sys.modules[_PARTITIONS].Init
    init.param_id = max(init.param_id, next_parameter_id)  # or a new parameter would pass for an old one
    if is_a(value, torch.nn.Module):
        rebuilding.after_loading.append(functools.partial(_finish_engine, value))


def _finish_engine(engine: Any) -> None:
    sys.modules["deepspeed.comm"].configure(engine._config)
    optimizer, stage = vars(engine).get("optimizer"), engine.zero_optimization_stage()
    if stage == 3:
        sys.modules[_OFFLOAD].FWD_MODULE_STACK.append(engine.module)
        for module in engine.module.modules():
            if external := vars(module).get("_external_params"):
                module._external_params = {id(each): each for each in external.values()}
    elif stage and hasattr(optimizer, "param_dict"):
        optimizer.param_id = {id(each): number for number, each in optimizer.param_dict.items()}
