"""Takes fingerprints of a replica's parameters now and then, which the kernel compares between the ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat import autograd, c10d
from ezpz_nb.engine.groups.tracking import Groups
from ezpz_nb.protocol.health import Fingerprints
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.registry import registry

_MOST_PARAMETERS = 256  # a model with more gets a different share of them checked each time
_VALUES_PER_PARAMETER = 64
_UPDATES_BETWEEN_CHECKS = 64  # for up to `_RANKS_PER_PERIOD` ranks; more ranks are checked less often
_RANKS_PER_PERIOD = 32


def is_due(optimizer: parts.Optimizer) -> bool:
    """Early in a cell the checks come after 2, 4, 8 and so on updates, so that a short loop gets some."""
    ranks = len(optimizer.ranks or ())
    done = optimizer.updates_in_cell
    if ranks < 2 or done < 2:
        return False
    period = _UPDATES_BETWEEN_CHECKS * math.ceil(ranks / _RANKS_PER_PERIOD)
    return optimizer.updates % period == 0 or (done < period and done & (done - 1) == 0)


def take_fingerprints(optimizer: parts.Optimizer, groups: Groups) -> Iterator[Fingerprints]:
    """Call this just before an update, when the device has finished the backward pass."""
    trained = {id(each) for each in optimizer.parameters() if each.requires_grad}
    counts = groups.counts()
    for model in registry.models_of(optimizer):
        if not isinstance(model, parts.Replica):
            continue
        adapter = model.adapter
        group = next((name for name, each in c10d.groups().items() if each is adapter.process_group()), "")
        if group not in counts or not getattr(model.item, "require_backward_grad_sync", True):
            continue
        own = trained.intersection(map(id, adapter.parameters()))
        named = [
            (name, each)
            for name, each in adapter.module().named_parameters()
            if id(each) in own and _is_plain(each)
        ]
        stride = math.ceil(len(named) / _MOST_PARAMETERS)
        if named := named and named[optimizer.updates // _UPDATES_BETWEEN_CHECKS % stride :: stride]:
            # Under Join, ranks take different numbers of updates. Then the number of collectives tells apart
            # the moments that have the same number of updates.
            moment = f"{model.origin}/{optimizer.origin}/{group}/{optimizer.updates}/{counts[group]}"
            sums = _sum_samples([each for _, each in named])
            by_name = {name: each for (name, _), each in zip(named, sums)}
            yield {"moment": moment, "updates": optimizer.updates_in_cell, "sums": by_name}


def _is_plain(parameter: Any) -> bool:
    is_dense = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
    return (
        is_dense
        and parameter.is_floating_point()
        and parameter.numel() > 0
        and frameworks.is_whole(parameter)
    )


def _sum_samples(parameters: list[torch.Tensor]) -> list[list[float]]:
    """For each parameter, return the sum of a few of its values, and the sum of their magnitudes."""
    with autograd.unwatched():
        samples = []
        for parameter in parameters:
            # An odd stride does not keep to one column of a matrix.
            stride = parameter.numel() // _VALUES_PER_PARAMETER | 1
            sample = parameter.detach().reshape(-1)[::stride][:_VALUES_PER_PARAMETER]
            samples.append(sample.to(parameters[0].device, torch.float32, copy=True))
        on_host = torch.cat(samples).cpu().double().numpy()
    sums, start = [], 0
    for sample in samples:
        values = on_host[start : start + len(sample)]
        sums.append([float(values.sum()), float(abs(values).sum())])
        start += len(sample)
    return sums
