"""Takes fingerprints of a replica's parameters now and then, which the kernel compares between the ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from ezpz_nb import frameworks
from ezpz_nb.compat import autograd, c10d
from ezpz_nb.dist import accelerator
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


class Samples:
    """A few values of each parameter. They are copied to the host with no wait for the device."""

    def __init__(self, moment: str, updates: int, parameters: dict[str, torch.Tensor]) -> None:
        self._moment = moment
        self._updates = updates
        device = next(iter(parameters.values())).device
        with autograd.unwatched():
            samples = {name: _sample(each, device) for name, each in parameters.items()}
            is_accelerator = accelerator.is_accelerator(device.type)
            self._values = torch.cat(list(samples.values())).to("cpu", non_blocking=is_accelerator)
        self._lengths = {name: len(sample) for name, sample in samples.items()}
        self._copied = None
        if is_accelerator:
            self._copied = accelerator.module_of(device).current_stream(device).record_event()

    def have_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def fingerprints(self) -> Fingerprints:
        values = iter(self._values.tolist())
        sums = {}
        for name, length in self._lengths.items():
            sample = list(itertools.islice(values, length))
            sums[name] = [sum(sample), sum(map(abs, sample))]
        return {"moment": self._moment, "updates": self._updates, "sums": sums}


def _sample(parameter: torch.Tensor, device: torch.device) -> torch.Tensor:
    stride = parameter.numel() // _VALUES_PER_PARAMETER | 1  # an odd one does not keep to a matrix's column
    return (
        parameter.detach().reshape(-1)[::stride][:_VALUES_PER_PARAMETER].to(device, torch.float32, copy=True)
    )


def take_samples(optimizer: parts.Optimizer, groups: Groups) -> Iterator[Samples]:
    """Call this just before an update."""
    trained = {id(each) for each in optimizer.parameters() if each.requires_grad}
    counts = groups.counts()
    for model in registry.models_of(optimizer):
        if not isinstance(model, parts.Replica):
            continue
        adapter = model.adapter
        group = c10d.name_of(adapter.process_group())
        if group not in counts or not adapter.keeps_replicas_equal():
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
            yield Samples(moment, optimizer.updates_in_cell, dict(named))


def _is_plain(parameter: Any) -> bool:
    is_dense = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
    return (
        is_dense
        and parameter.is_floating_point()
        and parameter.numel() > 0
        and frameworks.is_whole(parameter)
    )
