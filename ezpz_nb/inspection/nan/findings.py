"""What is known of an operator that gave values that are not finite, and the error message about it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import torch

from ezpz_nb.compat.storage import storage_key
from ezpz_nb.inspection.holdings import Holdings, is_model, is_optimizer
from ezpz_nb.inspection.nan.allowed_lines import COMMENT
from ezpz_nb.inspection.nan.call_sites import CallSite
from ezpz_nb.inspection.nan.ranges import Range, has_values, storage_of
from ezpz_nb.recovery import names
from ezpz_nb.state.walking import is_a
from ezpz_nb.views.text import plain

OVERWRITTEN = "overwritten by the result"  # in place of an input's range
_MAX_INPUTS = 8


class NotFiniteError(BaseException):
    """Like KeyboardInterrupt, it is not caught by the `except Exception` that skips a bad batch."""

    # For a backward pass: makes the entry of a traceback for the line of the forward pass.
    forward_frame: Callable[[], TracebackType | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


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
    # "missing" is a NaN that came with the data, and has only been moved;
    # "allowed" arose on a line that the user has marked;
    # "scaled" is an overflow under a loss scaler;
    # "suspect" arose inside a backward formula, which may still mask it.
    status: str = "alarm"
    cause: Finding | None = None  # where the values that are not finite among its inputs came from
    is_older: bool = False  # an input was not finite already, and no operator of this cell made it so
    sources: list[int] = field(default_factory=list)  # if it has only moved NaN: its inputs' storages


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
            lines += self._cause(cause)
        elif finding.is_older:
            lines.append(
                "That input was not finite already: it came from data, a constant or an earlier cell."
            )
        if finding.call_site and finding.call_site.line() and not finding.phase.startswith("in the update"):
            lines.append(f"If this is meant, end the line with `{COMMENT}`.")
        return "\n".join(map(plain, lines))

    def _cause(self, cause: Finding) -> list[str]:
        kind = "NaN" if cause.result.nan else "infinity"
        how = "was first seen in an input of" if cause.is_older else "came from"
        lines = [f"The {kind} {how} {cause.operator} {cause.phase}.", *self._call_site(cause)]
        if len(cause.sources) == 1 and (variable := self._name(cause.sources[0])):
            lines.append(f"  input: {variable}")
        return lines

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
            if has_values(tensor) and storage_key(storage_of(tensor)) == storage:
                found.setdefault(0 if tensor.is_nested else tensor.data_ptr(), name)
        return next(iter(found.values())) if len(found) == 1 else ""

    def _named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in names.variables(self._namespace):
            if is_model(value) or is_optimizer(value) or is_a(value, torch.Tensor):
                for held in self._holdings.tensors_in(value, name):
                    try:
                        shard, gradient = held.value(), held.gradient()
                    except Exception:  # a subclass's code may raise, which must not hide the NaN
                        continue
                    yield held.name, shard.local
                    if gradient:
                        yield f"{held.name}.grad", gradient.local
