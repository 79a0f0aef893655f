"""What is known of an operator that gave values that are not finite, and the words for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ezpz_nb.compat.storage import storage_key
from ezpz_nb.inspection.holdings import Holdings, is_model, is_optimizer
from ezpz_nb.inspection.models import tensors_in
from ezpz_nb.inspection.nan.places import Place
from ezpz_nb.inspection.nan.ranges import Range
from ezpz_nb.recovery import names
from ezpz_nb.views.text import plain

OVERWRITTEN = "overwritten by the result"  # in place of an input's range
_MOST_INPUTS = 8


class NotFiniteError(BaseException):
    """Like KeyboardInterrupt, it passes the `except Exception` with which a loop skips a bad batch."""


@dataclass
class Finding:
    operator: str
    result: Range
    inputs: list[tuple[str, Range | str]]  # by the argument's name
    place: Place | None  # for a backward pass, that of its forward pass
    phase: str
    verb: str = "gave"
    node: int | None = None  # autograd's, in a backward pass
    # Or meant, scaled (a loss scaler's overflow), or suspect (its node may yet mask it).
    status: str = "alarm"
    cause: Finding | None = None  # where the infinities among its inputs came from
    is_older: bool = False  # an input was so already, and no operator of this cell made it so


class Wording:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace, self._holdings = namespace, Holdings(namespace)

    def describe(self, finding: Finding) -> str:
        result = finding.result
        kinds = " and ".join(kind for kind, _ in result.kinds())
        lines = [
            f"{finding.operator} {finding.verb} {kinds} {finding.phase} "
            f"({result.spoilt:,} of {result.size:,} values).",
            *self._place(finding),
        ]
        worst_first = sorted(finding.inputs, key=lambda each: not getattr(each[1], "spoilt", 0))
        shown = set(map(id, worst_first[:_MOST_INPUTS]))
        for name, value in (each for each in finding.inputs if id(each) in shown):
            memory = result if value is OVERWRITTEN else value
            known = self._name(memory.storage) if isinstance(memory, Range) else ""
            lines.append(f"  input {name}{f' ({known})' * bool(known)}: {value}")
        if cause := finding.cause:
            how = "was first seen in an input of" if cause.is_older else "came from"
            lines += [f"The infinity {how} {cause.operator} {cause.phase}.", *self._place(cause)]
        elif finding.is_older:
            lines.append(
                "That input was not finite already: it came from data, a constant or an earlier cell."
            )
        return "\n".join(map(plain, lines))

    def _place(self, finding: Finding) -> list[str]:
        if finding.place is None:
            return []
        modules = [module for each in finding.place.modules if (module := each()) is not None]
        line, label = finding.place.line(), "line" if finding.node is None else "forward line"
        lines = [f"  module: {self._module(modules)}"] if modules else []
        return [*lines, f"  {label}: {line}"] if line else lines

    def _module(self, modules: list[Any]) -> str:
        """Name the innermost by the largest variable that holds it."""
        module = modules[-1]
        roots = [(name, value) for name, value in names.variables(self._namespace) if is_model(value)]
        roots += [(type(modules[0]).__name__, modules[0])]
        paths: dict[tuple[bool, bool, int], str] = {}  # by their merit
        for order, (name, root) in enumerate(roots):
            inside = list(self._holdings.modules(root))
            merit = order < len(roots) - 1, root is modules[0], len(inside)
            for path in (path for path, each, _ in inside if each is module):
                paths.setdefault(merit, ".".join(filter(None, [name, path])))
        best = paths[max(paths)] if paths else ""
        return f"{best} ({type(module).__name__})".strip()

    def _name(self, storage: int) -> str:
        """The variable, parameter or optimizer's state that has this memory to itself."""
        found: dict[int, str] = {}
        for name, value in names.variables(self._namespace):
            if is_model(value) or is_optimizer(value) or type(value) in (torch.Tensor, torch.nn.Parameter):
                for held in tensors_in(value, self._holdings, name):
                    for suffix, shard in (("", held.value()), (".grad", held.gradient())):
                        if (
                            shard
                            and shard.local.layout == torch.strided
                            and storage_key(shard.local.untyped_storage()) == storage
                        ):
                            found.setdefault(shard.local.data_ptr(), held.name + suffix)
        return next(iter(found.values())) if len(found) == 1 else ""
