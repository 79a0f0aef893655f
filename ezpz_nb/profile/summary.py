"""A model's layers and sizes, as a table."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from ezpz_nb.profile.trial import harmless_run, unwrap
from ezpz_nb.views.text import format_bytes, plain, text_table

_MAX_ROWS = 200


class ModelSummary(str):
    """A string whose repr is its text, so that the table also reads well at the end of a cell."""

    parameters: int
    trainable: int

    def __repr__(self) -> str:
        return str(self)


def model_summary(model: Any, input_shape: Sequence[int] | None = None, depth: int = 2) -> ModelSummary:
    """Each layer down to `depth` with its parameters, and with `input_shape` its output's shape.

    Shared weights count once, and sharded ones at their full size.
    """
    model = unwrap(model)
    layers = [(name, module) for name, module in model.named_modules() if name and name.count(".") < depth]
    shapes = {} if input_shape is None else _output_shapes(model, layers, input_shape)
    rows = [["Layer", "Type", "Output" if shapes else "", "Parameters"]]
    for name, module in layers[:_MAX_ROWS]:
        label = "  " * name.count(".") + plain(name.rpartition(".")[2], 40)
        rows.append([label, type(module).__name__, shapes.get(name, ""), f"{_count(module.parameters()):,}"])
    weights = [weight for weight in model.parameters() if _count([weight])]  # lazy ones have no size yet
    total = _count(weights)
    trainable = _count(weight for weight in weights if weight.requires_grad)
    size = format_bytes(sum(weight.numel() * weight.element_size() for weight in weights))
    lines = []
    if layers:
        lines.append(text_table(rows, left=3))
    if len(layers) > _MAX_ROWS:
        lines.append(f"… and {len(layers) - _MAX_ROWS} more layers")
    lines.append(f"{type(model).__name__}: {total:,} parameters ({trainable:,} trainable), {size}")
    summary = ModelSummary("\n".join(lines))
    summary.parameters = total
    summary.trainable = trainable
    return summary


def _count(weights: Any) -> int:
    from torch.nn.parameter import is_lazy

    return sum(weight.numel() for weight in weights if not is_lazy(weight))


def _output_shapes(model: Any, layers: list[tuple[str, Any]], input_shape: Sequence[int]) -> dict[str, str]:
    import torch

    shapes: dict[str, str] = {}

    def note_shape(name: str, module: Any, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, (tuple, list)) and output else output
        shapes[name] = str(list(first.shape)) if isinstance(first, torch.Tensor) else ""

    with contextlib.ExitStack() as hooks:
        for name, module in layers:
            hooks.enter_context(module.register_forward_hook(functools.partial(note_shape, name)))
        with harmless_run(model, input_shape) as example, torch.no_grad():
            model(example)
    return shapes
