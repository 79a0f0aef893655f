"""Pickles models without their frameworks, for a process that is no member of their process groups."""

from __future__ import annotations

import copyreg
from typing import Any

from torch import nn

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


def users_hooks(hooks_by_attribute: dict[str, Any]) -> dict[str, Any]:
    """Leave out the hooks of frameworks. A dict with none is not copied, since handles may refer to it."""
    result = dict(hooks_by_attribute)
    for name, hooks in hooks_by_attribute.items():
        if isinstance(hooks, dict) and any(map(is_framework_hook, hooks.values())):
            result[name] = type(hooks)(
                (key, hook) for key, hook in hooks.items() if not is_framework_hook(hook)
            )
    return result
