"""What a DeepSpeed engine keeps outside itself, and what it knows by `id`."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import torch

from ezpz_nb.compat import pickling
from ezpz_nb.dist.frameworks import start_deepspeed
from ezpz_nb.recovery.deepspeed_private import ENGINES
from ezpz_nb.recovery.tensors import is_instance

_PARTITIONS = "deepspeed.runtime.zero.partition_parameters"
_OFFLOAD = "deepspeed.runtime.zero.parameter_offload"
_SETTINGS = ("deepspeed.utils.groups", "deepspeed.runtime.activation_checkpointing.checkpointing")
_LOWER_CASE = ("mpu", "mesh_device", "num_layers", "deepspeed_checkpointing_enabled")


def reduce(value: Any) -> Any:
    if isinstance(value, type) and value.__module__ == _OFFLOAD and "<locals>" in value.__qualname__:
        # Each module has classes of its own, which cloudpickle would share with an earlier copy of it.
        methods = {name: each for name, each in vars(value).items() if isinstance(each, staticmethod)}
        names = {"__module__": _OFFLOAD, "__qualname__": value.__qualname__}
        constants = {name: each for name, each in vars(value).items() if isinstance(each, bool)}
        return type(value), (value.__name__, value.__bases__, {**names, **constants}), (None, methods)
    if not (is_instance(value, *ENGINES) or is_instance(value, _PARTITIONS, "Init")):
        return NotImplemented
    settings = {
        module: {
            name: each
            for name, each in vars(sys.modules[module]).items()
            if name in _LOWER_CASE or (name.isupper() and (each is True or "GROUP" in name))
        }
        for module in _SETTINGS
    }
    linear = torch.nn.functional.linear  # ZeRO 3 replaces it for good, which changes the order of gradients
    patched = linear if str(linear.__module__).startswith("deepspeed") else None
    state = (vars(value), settings, sys.modules[_PARTITIONS].Init.param_id, patched)
    return _new, (_Start(), type(value)), state, None, None, _fill


class _Start:
    """Comes ahead of the class, whose import would let DeepSpeed choose a device."""

    def __reduce__(self) -> Any:
        return start_deepspeed, ()


def _new(_: Any, kind: Any) -> Any:
    return kind.__new__(kind)


def _fill(value: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]], int, Any]) -> None:
    attributes, settings, numbered, linear = state
    torch.nn.functional.linear = linear or torch.nn.functional.linear
    vars(value).update(attributes)
    for module, saved in settings.items():
        present = vars(importlib.import_module(module))
        present.update({name: each for name, each in saved.items() if not present.get(name)})
    numbering = sys.modules[_PARTITIONS].Init
    numbering.param_id = max(numbering.param_id, numbered)  # or a new parameter passes for an old one
    if is_instance(value, *ENGINES):
        pickling.unfinished.append(functools.partial(_finish, value))


def _finish(engine: Any) -> None:
    sys.modules["deepspeed.comm"].configure(engine._config)
    optimizer = vars(engine).get("optimizer")
    if (stage := engine.zero_optimization_stage()) == 3:
        sys.modules[_OFFLOAD].FWD_MODULE_STACK.append(engine.module)
        for module in engine.module.modules():
            if external := vars(module).get("_external_params"):
                module._external_params = {id(each): each for each in external.values()}
    elif stage and hasattr(optimizer, "param_dict"):
        optimizer.param_id = {id(each): number for number, each in optimizer.param_dict.items()}
