"""Says when a transfer parts an optimizer from its model, or a scheduler from its optimizer."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ezpz_nb.state.walking import is_a
from ezpz_nb.transfer import instances


def _works_on(value: Any) -> set[int]:
    """Return the ids of an optimizer's parameters, or the id of a scheduler's optimizer."""
    optim = sys.modules["torch"].optim
    if is_a(value, optim.Optimizer):
        return {id(each) for group in vars(value).get("param_groups", ()) for each in group["params"]}
    is_scheduler = is_a(value, (optim.lr_scheduler.LRScheduler, optim.lr_scheduler.ReduceLROnPlateau))
    if is_scheduler and "optimizer" in vars(value):
        return {id(vars(value)["optimizer"])}
    return set()


def _own_ids(value: Any) -> set[int]:
    """Return its id, and those of its parameters if it is a model."""
    if is_a(value, sys.modules["torch"].nn.Module) and vars(value):
        return {id(value), *map(id, value.parameters())}
    return {id(value)}


def notices(moved: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[str]:
    """`before` is the receiver's namespace as it was."""
    if not hasattr(sys.modules.get("torch"), "optim"):
        return
    optimizer_class = sys.modules["torch"].optim.Optimizer
    for name, value in moved.items():
        if needed := _works_on(value):
            others = [each for each in moved.values() if each is not value]
            # A model's parameters do not count as moved just because another optimizer has them.
            if needed.isdisjoint(instances.ids_held_by(others, not_through=optimizer_class)):
                what = "model" if is_a(value, optimizer_class) else "optimizer"
                yield (
                    f"`{name}` came without its {what}, so it works on a copy that no variable has: "
                    "move both in one command."
                )
    replaced = {name: _own_ids(before[name]) for name in moved if name in before}
    if not replaced:
        return
    for name, value in before.items():
        if name in moved or instances.is_history(name):
            continue
        needed = _works_on(value)
        if old := [each for each, ids in replaced.items() if not needed.isdisjoint(ids)]:
            yield (
                f"`{name}` still works on the old {instances.listed(old)}: "
                "make it again, or move both in one command."
            )
