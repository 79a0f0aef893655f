"""What may be logged, and how it reads in a line."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist import accelerator
from ezpz_nb.history.partial import PartialValue
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import format_number

LARGEST_STEP = 2**53  # steps travel as float64


def to_scalar(key: str, value: Any) -> Any:
    """Return an int or a float.

    An accelerator's tensor gives a copy, and a partial DTensor a `PartialValue`, for `read_device_values`.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise _too_many(key, value)
        if value.is_complex() or value.is_meta:
            raise UsageError(
                f"Cannot log {key!r}: this {value.dtype} tensor on {value.device} has no real value."
            )
        # The first test is for speed: `is_dtensor` looks through all base classes.
        if type(value) is not torch.Tensor and is_dtensor(value):
            if not all(each.is_replicate() for each in value.placements):
                return PartialValue(key, value)
            value = value.detach().to_local()
        if not value.is_cpu and not value.is_mps:  # Metal cannot be used from a second thread
            return _copy_on_device(value)
        value = value.item()
    elif type(value) is not int and hasattr(value, "shape"):
        if not hasattr(value, "item") and hasattr(value, "numpy"):  # TensorFlow
            value = value.numpy()
        if getattr(value, "size", None) != 1 or not hasattr(value, "item"):
            raise _too_many(key, value)
        value = value.item()
    if type(value) is float:
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return int(value)
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        try:
            return float(value)  # type: ignore[arg-type]
        except OverflowError:
            raise UsageError(f"Cannot log {key!r}: it is too large for a float. Log its logarithm.") from None
    raise UsageError(
        f"Cannot log {key!r}: it is a {type(value).__name__}, not a real number. "
        "Log one number a key, and put settings in History(config=...)."
    )


def _copy_on_device(value: Any) -> Any:
    copy = value.detach().reshape(()).clone()  # the caller may go on to change it in place
    if accelerator.is_accelerator(copy.device.type):
        stream = accelerator.module_of(copy.device).current_stream(copy.device)
        copy.copied = stream.record_event()  # `read_device_values` waits for it
    return copy


def _too_many(key: str, value: Any) -> UsageError:
    return UsageError(
        f"Cannot log {key!r}: it has shape {tuple(value.shape)}, and a metric is one number. "
        "Reduce it first, for example with .mean()."
    )


def to_step(step: Any) -> int:
    try:
        whole = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        raise UsageError(f"The step must be a whole number, not {step!r}.") from None
    if abs(whole) > LARGEST_STEP:
        raise UsageError(f"The step {whole} is too large: it must be within 2**53.")
    return int(whole)


def copy_metrics(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise UsageError(
            f'Metrics need names: pass a dict such as {{"loss": loss}}, not a {type(metrics).__name__}.'
        )
    for key in metrics:
        if not isinstance(key, str):
            raise UsageError(f"The name of a metric must be a string, not {key!r}.")
    return dict(metrics)


def on_device(value: Any) -> bool:
    """Whether a result of `to_scalar` has yet to be read."""
    return type(value) is not float and type(value) is not int


def read_device_values(rows: Iterable[dict[str, Any]]) -> None:
    """Replace each accelerator tensor by its number, with one transfer a device and dtype.

    A partial DTensor is replaced by its whole, or else removed.
    """
    by_device_and_dtype: dict[tuple[Any, Any], list[tuple[dict[str, Any], str]]] = {}
    for row in rows:
        for key, value in list(row.items()):
            if type(value) is PartialValue:
                row[key] = value.whole()
                if row[key] is None:
                    del row[key]
            elif on_device(value):
                by_device_and_dtype.setdefault((value.device, value.dtype), []).append((row, key))
    for (device, _), group in by_device_and_dtype.items():
        copies = [row[key] for row, key in group]
        with accelerator.from_any_thread(device):
            for copy in copies:
                if hasattr(copy, "copied"):  # it may have been queued on any stream
                    copy.copied.synchronize()
            read = sys.modules["torch"].stack(copies).tolist()
        for (row, key), number in zip(group, read):
            row[key] = to_scalar(key, number)


def format_line(
    metrics: Mapping[str, Any], spreads: Mapping[str, float] | None = None, places: int | None = None
) -> str:
    """Return `iter=10 loss=0.0512`, or with spreads `iter=10 loss=0.0512(±0.003)`.

    Floats have `places` decimal places, or by default four digits.
    """

    def text(value: Any, digits: int) -> str:
        if on_device(value):
            return "…"
        if places is not None and type(value) is float and math.isfinite(value):
            return f"{value:.{places}f}"
        return format_number(value, digits)

    parts = []
    for key, value in metrics.items():
        if spreads and key in spreads:
            parts.append(f"{key}={text(value, 4)}(±{text(spreads[key], 2)})")
        else:
            parts.append(f"{key}={text(value, 4)}")
    return " ".join(parts)


class DeferredLine(str):
    """A line whose accelerator values are fetched only if somebody prints or uses it."""

    _metrics: dict[str, Any]
    _places: int | None

    @classmethod
    def of(cls, metrics: Mapping[str, Any], places: int | None = None) -> DeferredLine:
        line = cls(format_line(metrics, places=places))
        line._metrics = dict(metrics)
        line._places = places
        return line

    def __str__(self) -> str:
        read_device_values([self._metrics])
        return format_line(self._metrics, places=self._places)

    def __radd__(self, other: str) -> str:
        return other + str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _after_reading(name: str) -> Callable[..., Any]:
    """Return str's method `name`, made to work on the line with its values read."""
    return lambda self, *args, **kwargs: getattr(str(self), name)(*args, **kwargs)


_PUBLIC_METHODS = [name for name in vars(str) if not name.startswith("_")]
_OPERATORS = ["repr", "format", "add", "mod", "len", "iter", "getitem", "contains", "eq", "ne", "hash"]

for _name in _PUBLIC_METHODS:
    setattr(DeferredLine, _name, _after_reading(_name))
for _name in _OPERATORS:
    setattr(DeferredLine, f"__{_name}__", _after_reading(f"__{_name}__"))
