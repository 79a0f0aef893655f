"""Looks at the results of every operator, and decides which values that are not finite are an alarm.

A NaN always is, and so is an infinity that is computed from finite values. One that the code spells out, as
for a mask, is followed, and named if a NaN comes of it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ezpz_nb.compat import dispatch
from ezpz_nb.compat.dispatch import Signature
from ezpz_nb.compat.storage import storage_key
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.nan import excuses
from ezpz_nb.inspection.nan.findings import OVERWRITTEN, Finding, NotFiniteError
from ezpz_nb.inspection.nan.places import Places
from ezpz_nb.inspection.nan.ranges import Range, floats_among, has_values, is_finite

_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These compute nothing, and a collective may still be writing to what they return.
_NO_VALUES = {"resize_", "resize_as_", "set_", "record_stream", "unsafe_view"}
_NO_VALUES |= {"wait_tensor", "wrap_tensor_autograd"}
_WRITE_ONLY = {"copy_", "foreach_copy_", "zero_", "foreach_zero_", "fill_"}
# For these, an infinity among the arguments that are multiplied is never meant.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "convolution"), slice(0, 2)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), slice(1, 3)),
}
_MOST_ORIGINS = 4096
_OVERFLOW = Finding(
    "a collective", Range("", 0, 0, 0, 0, 0, 0, 0), [], None, "of a scaled backward pass", status="scaled"
)


class Finder:
    def __init__(
        self, places: Places, describe: Callable[[Finding], str], is_in_ours: Callable[[], bool]
    ) -> None:
        self.is_scaled = False  # a loss scaler is at work, so the backward pass may overflow
        self.update = ""  # the optimizer that is stepping
        self.error: NotFiniteError | None = None
        self.has_excused = False
        self._places, self._describe, self._is_in_ours = places, describe, is_in_ours
        self._origins: dict[int, tuple[StorageWeakRef, Finding]] = {}
        self._suspects: set[int] = set()
        self._pid = os.getpid()  # a DataLoader's forked workers inherit the watch
        self._pauses = 0

    def run(self, operator: Any, arguments: tuple, options: dict) -> Any:
        # After the alarm, code that cleans up may touch the same values.
        if self.error or self._pauses or self._is_in_ours() or os.getpid() != self._pid:
            return operator(*arguments, **options)
        signature = dispatch.signature(operator)
        name = signature.name.lstrip("_")
        self._places.note_operator()
        named = {**dict(zip(signature.arguments or map(str, range(len(arguments))), arguments)), **options}
        if self._suspects:
            self._check_suspects(named.values())
        if signature.is_collective:
            self._check_sent(name, named)
        if name == "mul" and excuses.is_scaling_loss():  # at 1 it has no more room to go down
            self.is_scaled = float(arguments[1]) > 1
        before = self._overwritten(name, signature, named, arguments) if signature.written else {}
        result = operator(*arguments, **options)
        if name in _EMPTY:  # what a later operator leaves unwritten must not pass for its result
            for each in floats_among([result]):
                each.zero_()
        elif not (signature.is_view or signature.is_collective or name in _NO_VALUES):
            written = [named.get(each) for each in signature.written]
            # A forward operator's further results are for its own backward, and may hold anything.
            own = result[0] if type(result) is tuple and result and "backward" not in name else result
            for tensor in floats_among(written or [own]):
                if not is_finite(tensor):
                    self._judge(self._find(name, tensor, named, signature.written, before), tensor, named)
        return result

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def alarm(self, finding: Finding) -> NotFiniteError:
        self.error = NotFiniteError(self._describe(finding))
        return self.error

    def _origin_of(self, tensor: torch.Tensor) -> Finding | None:
        return self._origins.get(storage_key(tensor.untyped_storage()), (None, None))[1]

    def _overwritten(
        self, name: str, signature: Signature, named: dict[str, Any], arguments: tuple
    ) -> dict[int, Range | str]:
        """Describe the inputs that an operator is about to change. In an update that would take too long."""
        if signature.is_collective or name in _NO_VALUES or name in _WRITE_ONLY:
            return {}
        read = set(map(id, reading.tensors_among(arguments)))  # `out` is a keyword
        written = [each for each in floats_among(map(named.get, signature.written)) if id(each) in read]
        return {id(each): OVERWRITTEN if self.update else Range.of(each) for each in written}

    def _find(
        self,
        name: str,
        tensor: torch.Tensor,
        named: dict[str, Any],
        written: list[str],
        before: dict[int, Any],
    ) -> Finding:
        """Of an operator on lists, only the tensors that go with this result are described."""
        lists = [each for key in written if isinstance(each := named.get(key), list)]
        index = next((at for each in lists for at, one in enumerate(each) if one is tensor), None)
        inputs: list[tuple[str, Range | str]] = []
        for key, value in named.items():
            if index is not None and isinstance(value, list) and len(value) == len(lists[0]):
                value = value[index]
            if type(value) is float:
                inputs.append((key, repr(value)))
            for each in filter(has_values, reading.tensors_among([value])):
                if id(each) in before or key not in written:
                    inputs.append((key, before.get(id(each)) or Range.of(each)))
        node, place = dispatch.running_node(), self._places.here()
        if node and not place.modules:  # or else checkpointing is running the forward pass again
            phase = f"in the backward pass, for {node[1]}"
            return Finding(name, Range.of(tensor), inputs, self._places.of_node(node[0]), phase, node=node[0])
        phase = f"in the update of {self.update}" if self.update else "in the forward pass"
        return Finding(name, Range.of(tensor), inputs, place, phase)

    def _judge(self, finding: Finding, tensor: torch.Tensor, named: dict[str, Any]) -> None:
        spoilt = [each for _, each in finding.inputs if isinstance(each, Range) and each.spoilt]
        if any(each is OVERWRITTEN for _, each in finding.inputs) and self._origin_of(tensor):
            spoilt.append(finding.result)
        known = [origin for each in spoilt if (origin := self._origins.get(each.storage, (None, None))[1])]
        excused = next((each for each in known if each.status in ("scaled", "suspect")), None)
        finding.cause, finding.is_older = next(iter(known), None), bool(spoilt) and not known
        if excused:
            finding = excused
        elif self.is_scaled and dispatch.running_node():
            finding.status = "scaled"
        elif self._may_be_meant(finding, named) and (spoilt or excuses.is_meant(finding, *named.values())):
            finding = finding.cause or replace(finding, status="meant")
        elif finding.node is not None:
            finding.status = "suspect"  # torch's formulas divide by zero, and then mask the result
        else:
            raise self.alarm(finding)
        self.has_excused = True
        self._remember(tensor, finding)

    def _may_be_meant(self, finding: Finding, named: dict[str, Any]) -> bool:
        """No infinity is meant in a gradient, in what an update changes, or in a matrix product."""
        is_gradient = finding.node is not None and not torch.is_grad_enabled()
        if finding.result.nan or is_gradient or (self.update and finding.operator.endswith("_")):
            return False
        return all(
            map(is_finite, floats_among(list(named.values())[_PRODUCTS.get(finding.operator, slice(0))]))
        )

    def _remember(self, tensor: torch.Tensor, finding: Finding) -> None:
        if len(self._origins) % _MOST_ORIGINS == _MOST_ORIGINS - 1:
            self._origins = {key: each for key, each in self._origins.items() if not each[0].expired()}
        storage = tensor.untyped_storage()
        self._origins[storage_key(storage)] = StorageWeakRef(storage), finding
        if finding.status == "suspect":
            self._suspects.add(storage_key(storage))

    def _check_suspects(self, values: Iterable[Any]) -> None:
        """It is an alarm once it has left its node."""
        self._suspects = {
            key for key in self._suspects if key in self._origins and not self._origins[key][0].expired()
        }
        node = dispatch.running_node()
        for tensor in floats_among(values):
            origin = self._origin_of(tensor)
            has_left = origin and origin.status == "suspect" and (node and node[0]) != origin.node
            if origin and has_left and not is_finite(tensor):
                raise self.alarm(origin)

    def _check_sent(self, name: str, named: dict[str, Any]) -> None:
        """A NaN must not leave this rank, or the others would report it too."""
        is_source = "broadcast" not in name or dispatch.is_source(named)
        sent = [value for key, value in named.items() if key.startswith(("input", "tensors"))]
        for tensor in floats_among(sent if is_source and not name.startswith("recv") else ()):
            is_excused = (origin := self._origin_of(tensor)) and origin.status == "scaled"
            if not is_excused and not is_finite(tensor) and (found := Range.of(tensor)).nan:
                finding = Finding(name.strip("_"), found, [("tensor", found)], self._places.here(), "to send")
                raise self.alarm(replace(finding, verb="was given", is_older=True))
        if self.is_scaled:  # another rank's overflow may come
            for tensor in floats_among(named.values()):
                self._remember(tensor, _OVERFLOW)
