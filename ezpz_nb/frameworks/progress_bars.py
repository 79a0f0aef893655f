"""tqdm's bars, which hold their output stream. A trainer that was stopped goes on calling its own."""

from __future__ import annotations

from typing import Any

from ezpz_nb.frameworks.lookup import register
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.state.code import is_from_cells

_OPTIONS = ("iterable", "desc", "total", "leave", "disable", "unit", "unit_scale", "unit_divisor", "postfix")
_DELAY_SECONDS = 0.1  # with any delay, a bar shows nothing until it is updated


@register
class Bar(ProcessBound):
    package = "tqdm"
    class_name = "tqdm"

    def reduce(self) -> Any:
        if is_from_cells(type(self.item)):
            raise TypeError("it holds a progress bar")  # a plain bar would lack the class's own methods
        attributes = vars(self.item)
        options = {name: attributes[name] for name in _OPTIONS if name in attributes}
        return new_bar, ({**options, "initial": attributes.get("n", 0)},)

    def reduce_for_transfer(self) -> Any:
        return self.reduce()


def new_bar(options: dict[str, Any]) -> Any:
    from tqdm import tqdm

    return tqdm(**options, delay=_DELAY_SECONDS)
