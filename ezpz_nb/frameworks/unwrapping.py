"""Pickles or copies models without their frameworks, for use outside their process groups."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from ezpz_nb.frameworks.accelerate import unprepared
from ezpz_nb.frameworks.lookup import attribute_prefixes, is_framework_hook, model_of
from ezpz_nb.frameworks.parameters import Parameters
from ezpz_nb.state import rebuilding


def reduce_module(module: nn.Module, parameters: Parameters) -> Any:
    """Act as a pickler's `reducer_override`. The pickler itself must see to FlatParameters and shards."""
    kind: type = type(module)
    if model := model_of(module):
        model.check_can_unwrap()
        parameters.add(module)
        if model.inner_name:
            return rebuilding.same, (model.module(),)
        kind = model.original_class()

    unflattened = parameters.unflatten(module, vars(module))
    attributes = unprepared(module, vars(module) if unflattened is None else unflattened)
    hooks = users_hooks({name: each for name, each in attributes.items() if name.endswith("_hooks")})
    has_lost_hooks = any(each is not attributes[name] for name, each in hooks.items())
    if kind is type(module) and attributes is vars(module) and not has_lost_hooks:
        return NotImplemented
    prefixes = attribute_prefixes()
    state = {name: each for name, each in {**attributes, **hooks}.items() if not name.startswith(prefixes)}
    return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]


def plain_copy(model: nn.Module, replace: Callable[[Any], Any]) -> nn.Module:
    """Return a shallow copy of each module, put together as the model was before any framework had it.

    `replace` gets each parameter, FlatParameter and buffer, and returns the tensor that the copy is to have.
    """
    parameters = Parameters([model])
    prefixes = attribute_prefixes()
    copies: dict[int, nn.Module] = {}

    def copy_of(module: Any) -> Any:
        if module is None or isinstance(module, ScriptModule):  # no framework can shard a scripted one
            return module
        adapter = model_of(module)
        if adapter and adapter.inner_name:
            return copy_of(adapter.module())
        if id(module) in copies:
            return copies[id(module)]
        plain: Any = object.__new__(adapter.original_class() if adapter else type(module))
        copies[id(module)] = plain
        attributes = {name: each for name, each in vars(module).items() if not name.startswith(prefixes)}
        own = parameters.of_module(module)
        buffers = {name: each for name, each in module._buffers.items() if each is not None}
        vars(plain).update(
            {name: each for name, each in attributes.items() if name not in own},
            **users_hooks({name: each for name, each in attributes.items() if name.endswith("_hooks")}),
        )
        vars(plain).update(
            _parameters=_replaced(module._parameters, replace, own),
            _buffers=_replaced(module._buffers, replace, buffers),
            _modules={name: copy_of(child) for name, child in module._modules.items()},
        )
        return plain

    return copy_of(model)


def _replaced(registered: dict[str, Any], replace: Callable[[Any], Any], own: dict[str, Any]) -> Any:
    unset = {name: None for name, each in registered.items() if each is None}
    return {**unset, **{name: replace(each) for name, each in own.items()}}


def users_hooks(hooks_by_attribute: dict[str, Any]) -> dict[str, Any]:
    """Leave out the hooks of frameworks. A dict with none is not copied, since handles may refer to it."""
    result = dict(hooks_by_attribute)
    for name, hooks in hooks_by_attribute.items():
        if isinstance(hooks, dict) and any(map(is_framework_hook, hooks.values())):
            result[name] = type(hooks)(
                (key, hook) for key, hook in hooks.items() if not is_framework_hook(hook)
            )
    return result
