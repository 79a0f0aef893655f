"""ezpz's conversions of values to text and to NumPy."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist.options import whole_number
from ezpz_nb.protocol.errors import UsageError


def summarize_dict(
    d: Mapping[Any, Any], precision: int = 6, keys_to_skip: Iterable[Any] | None = None
) -> str:
    """One line, such as `iter=3 val.loss=0.051200 lr[0]=0.100000`, with `precision` decimal places."""
    places = whole_number(precision, "precision", 0)
    skipped = {keys_to_skip} if isinstance(keys_to_skip, str) else set(keys_to_skip or ())
    words: list[str] = []
    for key, value in d.items():
        if key not in skipped:
            words += _words(str(key), value, places)
    return " ".join(words)


def _words(name: str, value: Any, places: int) -> Iterator[str]:
    value = value.tolist() if hasattr(value, "tolist") and not is_dtensor(value) else value
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _words(f"{name}.{key}", item, places)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _words(f"{name}[{index}]", item, places)
    else:
        yield f"{name}={value:.{places}f}" if isinstance(value, float) else f"{name}={value}"


def grab_tensor(x: Any, force: bool = False) -> Any:
    """A tensor, or a list of tensors or numbers, as a NumPy array. A number and None stay as they are.

    `force` is ignored. As with ezpz's `force=True`, a tensor may be on any device and require gradients.
    """
    import numpy
    import torch

    if x is None or isinstance(x, (numbers.Number, numpy.ndarray, numpy.generic)):
        return x
    if is_dtensor(x):
        raise UsageError("A DTensor is spread over ranks: pass its to_local() or full_tensor().")
    if isinstance(x, torch.Tensor):
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)  # NumPy has no bfloat16
    if isinstance(x, (list, tuple)):
        return numpy.array([grab_tensor(item) for item in x])
    if hasattr(x, "__array__"):  # TensorFlow, JAX
        return numpy.asarray(x)
    raise UsageError(f"grab_tensor takes a tensor, an array, a number or a list, not a {type(x).__name__}.")
