"""Describes this rank's part of a model, an optimizer, a state dict or a tensor."""

from __future__ import annotations

import contextlib
from collections import Counter
from functools import partial
from typing import Any

import torch

from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import Holdings, NamedTensor, is_model, is_optimizer
from ezpz_nb.inspection.watchdog import Watchdog, why
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import Memory, ObjectView, Piece, TensorView
from ezpz_nb.state.shards import Shard
from ezpz_nb.state.tensors import dtype_name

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
        views: dict[Any, TensorView] = {}
        for tensor in tensors:
            # A tied parameter or buffer gets one row.
            identity = tensor.name if tensor.role in ("tensor", "state") else id(tensor.source)
            key = (identity, tensor.stage)
            if key in views:
                note = views[key]["note"]
                views[key]["note"] = f"{note}, also {tensor.name}" if note else f"also {tensor.name}"
            else:
                views[key] = self._view(tensor)
        return {
            "type": modules.pop("", type(value).__name__),
            "tensors": list(views.values()),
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
            kind, outer = type(module).__name__, modules.get(path)
            is_inside_root_wrapper = not path and outer is not None and kind not in outer
            modules[path] = f"{outer} of {kind}" if is_inside_root_wrapper else kind
        if is_optimizer(value):
            return tensors, modules, (holdings.trained_by(value), tensors)
        own = {id(tensor.source) for tensor in tensors}
        state = [
            tensor for each in holdings.optimizers_of(tensors) for tensor in holdings.state_of(each, own)
        ]
        return tensors, modules, (tensors, state)

    def _view(self, tensor: NamedTensor) -> TensorView:
        view: TensorView = {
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
        try:
            pieces, size = self._watchdog.run(partial(self._outline, tensor, view), _SECONDS)
            if self._still:
                self._watchdog.run(partial(self._measure, pieces), _SECONDS + size / _BYTES_A_SECOND)
        except reading.Unreadable as error:
            view["note"] = str(error)
        except Exception as error:
            view["note"] = why(error)
        return view

    @staticmethod
    def _outline(tensor: NamedTensor, view: TensorView) -> tuple[list[tuple[Piece, Shard]], int]:
        value, gradient = tensor.value(), tensor.gradient()
        view["shape"], view["placement"] = value.shape, value.placement
        view["dtype"], view["item_size"] = dtype_name(value.local), value.local.element_size()
        view["value"] = _piece(value)
        view["gradient"] = _piece(gradient) if gradient else None
        pieces = [(view["value"], value), (view["gradient"], gradient)]
        size = 2 * reading.size_of(value.local)
        return [(piece, shard) for piece, shard in pieces if piece and shard], size

    @staticmethod
    def _measure(pieces: list[tuple[Piece, Shard]]) -> None:
        for piece, shard in pieces:
            piece["digest"], piece["norm"], piece["not_finite"] = reading.measure(shard.local)

    def _memory(
        self, parameters: list[NamedTensor], state: list[NamedTensor], device: torch.device, used: int
    ) -> Memory:
        sizes: dict[object, tuple[str, int]] = {}  # by memory, which tensors may share

        def count(tensor: NamedTensor, kind: str) -> None:
            for name, shard in ((kind, tensor.value()), ("gradients", tensor.gradient())):
                if shard:
                    name = name if shard.local.device.type == device.type else "offloaded"
                    sizes.setdefault(reading.place_of(shard.local), (name, reading.size_of(shard.local)))

        for kind, tensors in (("parameters", parameters), ("optimizer", state)):
            for tensor in tensors:
                with contextlib.suppress(Exception):  # its row says why
                    self._watchdog.run(partial(count, tensor, kind), _SECONDS)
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


def _piece(shard: Shard) -> Piece:
    return {**shard.region(), "digest": "", "norm": None, "not_finite": None}
