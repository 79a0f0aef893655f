"""Describes this rank's part of a model, an optimizer, a state dict or a tensor."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import torch

from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import Holdings, NamedTensor, class_name, is_model, is_optimizer
from ezpz_nb.inspection.watchdog import Allow, Watchdog, why
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import Memory, ObjectView, Piece, TensorView
from ezpz_nb.state.shards import Shard
from ezpz_nb.state.tensors import dtype_name
from ezpz_nb.views.text import join_nonempty

_SECONDS = 3.0
_BYTES_A_SECOND = 1e8  # slower than any memory, so that only a hang runs out of time
_MOST_TENSORS = 20_000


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
        views = self._views([first for first, *_ in tied.values()])
        for view, (_, *others) in zip(views, tied.values()):
            view["note"] = join_nonempty(", ", [view["note"], *(f"also {each.name}" for each in others)])
        return {
            "type": modules.pop("", type(value).__name__),
            "tensors": views,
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

    def _views(self, tensors: list[NamedTensor]) -> list[TensorView]:
        views = [_blank_view(tensor) for tensor in tensors]
        works = [partial(self._fill, view, tensor) for view, tensor in zip(views, tensors)]
        for index, error in self._watchdog.run_each(works, _SECONDS).items():
            views[index]["note"] = str(error) if isinstance(error, reading.Unreadable) else why(error)
        return views

    def _fill(self, view: TensorView, tensor: NamedTensor, allow: Allow) -> None:
        value, gradient = tensor.value(), tensor.gradient()
        view["shape"], view["placement"], view["note"] = value.shape, value.placement, tensor.why_shapeless()
        view["dtype"], view["item_size"] = dtype_name(value.local), value.local.element_size()
        view["value"] = _piece(value)
        view["gradient"] = _piece(gradient) if gradient else None
        if self._still:
            allow(_SECONDS + 2 * reading.size_of(value.local) / _BYTES_A_SECOND)
            for piece, shard in ((view["value"], value), (view["gradient"], gradient)):
                if piece and shard:
                    piece["digest"], piece["norm"], piece["not_finite"] = reading.measure(shard.local)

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


def _blank_view(tensor: NamedTensor) -> TensorView:
    return {
        "name": tensor.name,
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


def _piece(shard: Shard) -> Piece:
    return {**shard.region(), "digest": "", "norm": None, "not_finite": None}
