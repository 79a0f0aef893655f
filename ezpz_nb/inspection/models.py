"""Describes this rank's part of a model, an optimizer, a state dict or a tensor."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, Optional

import torch

from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import Holdings, NamedTensor, class_name, is_model, is_optimizer
from ezpz_nb.inspection.watchdog import Allow, Watchdog, why
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import Figures, Layout, Memory, ObjectView
from ezpz_nb.state.tensors import dtype_name
from ezpz_nb.views.text import join_nonempty

_SECONDS = 3.0
_BYTES_A_SECOND = 1e8  # slower than any memory, so that only a hang runs out of time
_MOST_TENSORS = 20_000


_Measured = tuple[str, Optional[float], Optional[int]]  # a digest, a norm, and a count of values not finite


@dataclass
class _Row:
    layout: Layout
    value: _Measured = ("", None, None)
    gradient: _Measured = ("", None, None)


class Describer:
    def __init__(self, holdings: Holdings, watchdog: Watchdog, still: bool) -> None:
        self._holdings, self._watchdog, self._still = holdings, watchdog, still

    def describe(self, value: Any, device: torch.device, used: int) -> ObjectView:
        """`used` is all the memory that the rank has taken on its device."""
        tensors, modules, (parameters, state) = self._watchdog.run(partial(self._list, value), 10 * _SECONDS)
        if not tensors and not is_model(value) and not is_optimizer(value):
            raise UsageError(
                f"This {type(value).__name__} holds no tensor. %ezpz_inspect takes a model, an optimizer, "
                "a state dict or a tensor, and %ezpz_whos compares any variable."
            )
        if len(tensors) > _MOST_TENSORS:
            raise UsageError(
                f"This holds {len(tensors):,} tensors: inspect a part with at most {_MOST_TENSORS:,}."
            )
        tied: dict[Any, list[NamedTensor]] = {}  # a tied parameter or buffer gets one row
        for tensor in tensors:
            identity = tensor.name if tensor.role in ("tensor", "state") else id(tensor.source)
            tied.setdefault((identity, tensor.stage), []).append(tensor)
        rows = self._rows([first for first, *_ in tied.values()])
        for row, (_, *others) in zip(rows, tied.values()):
            also = [f"also {each.name}" for each in others]
            row.layout["note"] = join_nonempty(", ", [row.layout["note"], *also])
        keys = [repr(row.layout) for row in rows]
        layouts = {key: row.layout for key, row in zip(keys, rows)}
        indices = {key: index for index, key in enumerate(layouts)}
        return {
            "type": modules.pop("", type(value).__name__),
            "names": [first.name for first, *_ in tied.values()],
            "layouts": list(layouts.values()),
            "layout_indices": [indices[key] for key in keys],
            "values": _figures([row.value for row in rows]),
            "gradients": _figures([row.gradient for row in rows]),
            "modules": modules,
            "memory": self._memory(parameters, state, device, used),
            "is_state_sharded": any(
                map(self._holdings.shards_state, self._holdings.optimizers_of(parameters))
            ),
        }

    def _list(
        self, value: Any
    ) -> tuple[list[NamedTensor], dict[str, str], tuple[list[NamedTensor], list[NamedTensor]]]:
        """Return the tensors, the modules' classes, and the parameters and state that go with them."""
        holdings, modules = self._holdings, dict[str, str]()
        tensors = list(holdings.tensors_in(value))
        for path, module, _ in holdings.modules(value) if is_model(value) else ():
            kind, outer = class_name(module), modules.get(path)
            is_inside_root_wrapper = not path and outer is not None and kind not in outer
            modules[path] = f"{outer} of {kind}" if is_inside_root_wrapper else kind
        if is_optimizer(value):
            return tensors, modules, (holdings.trained_by(value), tensors)
        own = {id(tensor.source) for tensor in tensors}
        state = [
            tensor for each in holdings.optimizers_of(tensors) for tensor in holdings.state_of(each, own)
        ]
        return tensors, modules, (tensors, state)

    def _rows(self, tensors: list[NamedTensor]) -> list[_Row]:
        rows = [_Row(_blank_layout(tensor)) for tensor in tensors]
        works = [partial(self._fill, row, tensor) for row, tensor in zip(rows, tensors)]
        for index, error in self._watchdog.run_each(works, _SECONDS).items():
            rows[index].layout["note"] = str(error) if isinstance(error, reading.Unreadable) else why(error)
        return rows

    def _fill(self, row: _Row, tensor: NamedTensor, allow: Allow) -> None:
        layout, value, gradient = row.layout, tensor.value(), tensor.gradient()
        layout["shape"], layout["placement"] = value.shape, value.placement
        layout["dtype"], layout["item_size"] = dtype_name(value.local), value.local.element_size()
        layout["value"], layout["gradient"] = value.region(), gradient.region() if gradient else None
        layout["note"] = tensor.why_shapeless()
        if self._still:
            allow(_SECONDS + 2 * reading.size_of(value.local) / _BYTES_A_SECOND)
            row.value = reading.measure(value.local)
            if gradient:
                row.gradient = reading.measure(gradient.local)

    def _memory(
        self, parameters: list[NamedTensor], state: list[NamedTensor], device: torch.device, used: int
    ) -> Memory:
        sizes: dict[object, tuple[str, int]] = {}  # by memory, which tensors may share

        def count(tensor: NamedTensor, kind: str, _: Allow) -> None:
            for name, shard in ((kind, tensor.value()), ("gradients", tensor.gradient())):
                if shard:
                    name = name if shard.local.device.type == device.type else "offloaded"
                    sizes.setdefault(reading.place_of(shard.local), (name, reading.size_of(shard.local)))

        works = [partial(count, tensor, "parameters") for tensor in parameters]
        works += [partial(count, tensor, "optimizer") for tensor in state]
        self._watchdog.run_each(works, _SECONDS)  # if one fails, its row says why
        totals = Counter[str]()
        for name, size in list(sizes.values()):
            totals[name] += size
        return {
            "parameters": totals["parameters"],
            "gradients": totals["gradients"],
            "optimizer": totals["optimizer"],
            "rest": max(0, used - sum(totals.values()) + totals["offloaded"]),
            "offloaded": totals["offloaded"],
        }


def _blank_layout(tensor: NamedTensor) -> Layout:
    return {
        "role": tensor.role,
        "stage": tensor.stage,
        "shape": (),
        "dtype": "",
        "item_size": 0,
        "placement": "",
        "value": None,
        "gradient": None,
        "note": "",
    }


def _figures(measured: list[_Measured]) -> Figures:
    return {
        "digests": [digest for digest, _, _ in measured],
        "norms": [norm for _, norm, _ in measured],
        "not_finite": [count for _, _, count in measured],
    }
