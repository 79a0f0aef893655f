"""What is known of an operator that gave values that are not finite, and the error message about it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ezpz_nb.compat.storage import storage_key
from ezpz_nb.inspection.holdings import Holdings, is_model, is_optimizer
from ezpz_nb.inspection.nan.call_sites import CallSite
from ezpz_nb.inspection.nan.ranges import Range
from ezpz_nb.recovery import names
from ezpz_nb.views.text import plain

OVERWRITTEN = "overwritten by the result"  # in place of an input's range
_MAX_INPUTS = 8


class NotFiniteError(BaseException):
    """Like KeyboardInterrupt, it is not caught by the `except Exception` that skips a bad batch."""


@dataclass
class Finding:
    operator: str
    result: Range
    inputs: list[tuple[str, Range | str]]  # by the argument's name
    call_site: CallSite | None  # in a backward pass, that of the forward operator
    phase: str
    verb: str = "gave"
    node: int | None = None  # in a backward pass, the number of autograd's node
    # "alarm" ends the cell. The other statuses let it go on:
    # "intended" is an infinity that the code made on purpose;
    # "scaled" is an overflow under a loss scaler;
    # "suspect" arose inside a backward formula, which may still mask it.
    status: str = "alarm"
    cause: Finding | None = None  # where the infinities among its inputs came from
    is_older: bool = False  # an input was not finite already, and no operator of this cell made it so


def _not_finite(value: Range | str) -> int:
    return value.not_finite if isinstance(value, Range) else 0


class Wording:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._holdings = Holdings(namespace)

    def describe(self, finding: Finding) -> str:
        result = finding.result
        kinds = " and ".join(kind for kind, _ in result.kinds())
        lines = [
            f"{finding.operator} {finding.verb} {kinds} {finding.phase} "
            f"({result.not_finite:,} of {result.size:,} values).",
            *self._call_site(finding),
        ]
        lines += self._inputs(finding)
        if cause := finding.cause:
            how = "was first seen in an input of" if cause.is_older else "came from"
            lines += [f"The infinity {how} {cause.operator} {cause.phase}.", *self._call_site(cause)]
        elif finding.is_older:
            lines.append(
                "That input was not finite already: it came from data, a constant or an earlier cell."
            )
        return "\n".join(map(plain, lines))

    def _inputs(self, finding: Finding) -> list[str]:
        """List the inputs in their order. If there are too many, finite ones are left out first."""
        inputs = finding.inputs
        by_priority = sorted(range(len(inputs)), key=lambda index: _not_finite(inputs[index][1]) == 0)
        lines = []
        for index in sorted(by_priority[:_MAX_INPUTS]):
            argument, value = inputs[index]
            memory = finding.result if value is OVERWRITTEN else value
            variable = self._name(memory.storage) if isinstance(memory, Range) else ""
            label = f"{argument} ({variable})" if variable else argument
            lines.append(f"  input {label}: {value}")
        return lines

    def _call_site(self, finding: Finding) -> list[str]:
        if finding.call_site is None:
            return []
        lines = []
        referents = [reference() for reference in finding.call_site.modules]
        if modules := [module for module in referents if module is not None]:
            lines.append(f"  module: {self._module(modules)}")
        if line := finding.call_site.line():
            label = "line" if finding.node is None else "forward line"
            lines.append(f"  {label}: {line}")
        return lines

    def _module(self, modules: list[Any]) -> str:
        """Name the innermost of the running modules by its path in a model that holds it.

        A model in a variable is preferred, then the outermost running module, then the largest model.
        """
        outermost, innermost = modules[0], modules[-1]
        variables = names.variables(self._namespace)
        roots = [(name, value, True) for name, value in variables if is_model(value)]
        roots.append((type(outermost).__name__, outermost, False))
        paths: dict[tuple[bool, bool, int], str] = {}  # by preference
        for name, root, is_variable in roots:
            inside = list(self._holdings.modules(root))
            preference = (is_variable, root is outermost, len(inside))
            for path, module, _ in inside:
                if module is innermost:
                    paths.setdefault(preference, f"{name}.{path}" if path else name)
        best = paths[max(paths)] if paths else ""
        return f"{best} ({type(innermost).__name__})".strip()

    def _name(self, storage: int) -> str:
        """Name the variable, parameter or optimizer state in this storage; "" unless there is just one."""
        found: dict[int, str] = {}  # by address
        for name, tensor in self._named_tensors():
            if tensor.layout == torch.strided and storage_key(tensor.untyped_storage()) == storage:
                found.setdefault(tensor.data_ptr(), name)
        return next(iter(found.values())) if len(found) == 1 else ""

    def _named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in names.variables(self._namespace):
            if is_model(value) or is_optimizer(value) or type(value) in (torch.Tensor, torch.nn.Parameter):
                for held in self._holdings.tensors_in(value, name):
                    if shard := held.value():
                        yield held.name, shard.local
                    if gradient := held.gradient():
                        yield f"{held.name}.grad", gradient.local
