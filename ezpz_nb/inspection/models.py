"""Describes this rank's part of a model, an optimizer, a state dict or a tensor."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import Held, Holdings, is_a, is_model, is_optimizer
from ezpz_nb.inspection.watchdog import Watchdog, why
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import Memory, ObjectView, Piece, TensorView
from ezpz_nb.transfer.shards import Shard

_SECONDS = 3.0
_BYTES_A_SECOND = 1e8  # slower than any memory, so that only a hang runs out of time
_DEEPEST = 6
_MOST_TENSORS = 20_000


def tensors_in(value: Any, holdings: Holdings, name: str = "", depth: int = _DEEPEST) -> Iterator[Held]:
    prefix = f"{name}." if name else ""
    if is_a(value, torch.Tensor):
        role = "parameter" if is_a(value, torch.nn.Parameter) else "tensor"
        yield Held(name, holdings.layouts.behind(value), role)
    elif is_model(value) or is_optimizer(value):
        for held in holdings.of_model(value) if is_model(value) else holdings.state_of(value):
            yield Held(prefix + held.name, held.source, held.role, held.stage)
    elif depth and is_a(value, (dict, list, tuple)):
        base = list if is_a(value, list) else tuple
        for key, each in list(dict.items(value) if is_a(value, dict) else enumerate(base.__iter__(value))):
            if type(key) in (int, str):
                yield from tensors_in(each, holdings, f"{prefix}{key}", depth - 1)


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
        for held in tensors:
            key = held.name if held.role in ("tensor", "state") else id(held.source), held.stage
            if key in views:
                views[key]["note"] = ", ".join(filter(None, [views[key]["note"], f"also {held.name}"]))
            else:
                views[key] = self._view(held)
        return {
            "type": modules.pop("", type(value).__name__),
            "tensors": list(views.values()),
            "modules": modules,
            "memory": self._memory(parameters, state, device, used),
            "is_state_sharded": any(map(self._holdings.is_spread, self._holdings.optimizers_of(parameters))),
        }

    def _list(self, value: Any) -> tuple[list[Held], dict[str, str], tuple[list[Held], list[Held]]]:
        """Return the tensors, the modules' classes, and the parameters and state that go with them."""
        holdings, modules = self._holdings, dict[str, str]()
        tensors = list(tensors_in(value, holdings))
        for path, module, _ in holdings.modules(value) if is_model(value) else ():
            kind, outer = type(module).__name__, modules.get(path)
            modules[path] = kind if path or outer is None or kind in outer else f"{outer} of {kind}"
        if is_optimizer(value):
            return tensors, modules, (holdings.trained_by(value), tensors)
        own = {id(held.source) for held in tensors}
        state = [held for each in holdings.optimizers_of(tensors) for held in holdings.state_of(each, own)]
        return tensors, modules, (tensors, state)

    def _view(self, held: Held) -> TensorView:
        view: TensorView = {
            "name": held.name,
            "role": held.role,
            "stage": held.stage,
            "shape": (),
            "dtype": "",
            "item_size": 0,
            "placement": "",
            "value": None,
            "gradient": None,
            "note": "",
        }
        try:
            pieces, size = self._watchdog.run(partial(self._outline, held, view), _SECONDS)
            if self._still:
                self._watchdog.run(partial(self._measure, pieces), _SECONDS + size / _BYTES_A_SECOND)
        except reading.Unreadable as error:
            view["note"] = str(error)
        except Exception as error:
            view["note"] = why(error)
        return view

    @staticmethod
    def _outline(held: Held, view: TensorView) -> tuple[list[tuple[Piece, Shard]], int]:
        value, gradient = held.value(), held.gradient()
        view["shape"], view["placement"] = value.shape, value.placement
        view["dtype"], view["item_size"] = str(value.local.dtype)[6:], value.local.element_size()
        view["value"], view["gradient"] = _piece(value), _piece(gradient) if gradient else None
        pieces = [(view["value"], value), (view["gradient"], gradient)]
        size = 2 * reading.size_of(value.local)
        return [(piece, shard) for piece, shard in pieces if piece and shard], size

    @staticmethod
    def _measure(pieces: list[tuple[Piece, Shard]]) -> None:
        for piece, shard in pieces:
            piece["digest"], piece["norm"], piece["not_finite"] = reading.measure(shard.local)

    def _memory(self, parameters: list[Held], state: list[Held], device: torch.device, used: int) -> Memory:
        sizes: dict[object, tuple[str, int]] = {}  # by memory, which tensors may share

        def count(held: Held, kind: str) -> None:
            for name, shard in ((kind, held.value()), ("gradients", held.gradient())):
                if shard:
                    name = name if shard.local.device.type == device.type else "offloaded"
                    sizes.setdefault(reading.place_of(shard.local), (name, reading.size_of(shard.local)))

        for kind, tensors in (("parameters", parameters), ("optimizer", state)):
            for held in tensors:
                with contextlib.suppress(Exception):  # its row says why
                    self._watchdog.run(partial(count, held, kind), _SECONDS)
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
