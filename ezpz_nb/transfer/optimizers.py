"""Sees to the ties between the models, optimizers and schedulers of a move."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ezpz_nb.transfer import instances


def _driven(value: Any) -> set[int]:
    """The ids of an optimizer's parameters, or that of a scheduler's optimizer."""
    optim, kind = sys.modules["torch"].optim, type(value)
    if issubclass(kind, optim.Optimizer):
        return {id(each) for group in vars(value).get("param_groups", ()) for each in group["params"]}
    if issubclass(kind, (optim.lr_scheduler.LRScheduler, optim.lr_scheduler.ReduceLROnPlateau)):
        return {id(vars(value)["optimizer"])} if "optimizer" in vars(value) else set()
    return set()


def _parts(value: Any) -> set[int]:
    is_model = issubclass(type(value), sys.modules["torch"].nn.Module) and vars(value)
    return {id(value), *map(id, value.parameters() if is_model else ())}


def rejoin(moved: Mapping[str, Any]) -> None:
    """Pickling drops the watch that a scheduler keeps on `step`, and torch warns if a new one lacks it."""
    schedulers = getattr(getattr(sys.modules.get("torch"), "optim", None), "lr_scheduler", None)
    for value in moved.values():
        if (
            schedulers
            and issubclass(type(value), schedulers.LRScheduler)
            and vars(value).get("last_epoch") == 0
        ):
            with contextlib.suppress(Exception):  # the warning is all that is at stake
                schedulers.ConstantLR(value.optimizer, factor=1.0)  # sets that watch, and changes no rate


def notices(moved: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[str]:
    """`before` is the namespace as it was."""
    if not hasattr(sys.modules.get("torch"), "optim"):
        return
    optimizer = sys.modules["torch"].optim.Optimizer
    for name, value in moved.items():
        if driven := _driven(value):
            # A model's parameters do not count as held because another optimizer has them.
            others = [each for each in moved.values() if each is not value]
            if driven.isdisjoint(instances.reachable(others, optimizer)):
                what = "model" if isinstance(value, optimizer) else "optimizer"
                yield (
                    f"`{name}` came without its {what}, so it works on a copy that no variable has: "
                    "move both in one command."
                )
    replaced = {name: _parts(before[name]) for name in moved if name in before}
    for name, value in before.items() if replaced else ():
        driven = set() if name in moved or instances.is_history(name) else _driven(value)
        if old := [each for each, parts in replaced.items() if not driven.isdisjoint(parts)]:
            yield (
                f"`{name}` still works on the old {instances.listed(old)}: "
                "make it again, or move both in one command."
            )
