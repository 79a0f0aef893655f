"""Checks the result of every operator, and decides which values that are not finite end the cell.

A NaN that is computed does, and so does an infinity that is computed from finite values. Excused are an
infinity that the code writes on purpose, as for a mask; a NaN in the data, while it is only moved; and what
a line gives that the user has marked. Their origin is remembered, and reported if they lead to an alarm.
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
from ezpz_nb.dist import accelerator
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.nan import excuses, missing
from ezpz_nb.inspection.nan.call_sites import CallSites
from ezpz_nb.inspection.nan.findings import OVERWRITTEN, Finding, NotFiniteError
from ezpz_nb.inspection.nan.ranges import Range, floats_among, has_values, is_finite, storage_of

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These compute nothing, and a collective may still be writing to what they return.
_NO_VALUES = {"resize_", "resize_as_", "set_", "record_stream", "unsafe_view"}
_NO_VALUES |= {"wait_tensor", "wrap_tensor_autograd"}
_WRITE_ONLY = {"copy_", "foreach_copy_", "zero_", "foreach_zero_", "fill_"}
# Matrix products, each with the arguments that it multiplies. An infinity among those is never intended.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "convolution"), slice(0, 2)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), slice(1, 3)),
}
_PRUNE_ORIGINS_EVERY = 4096
# The origin of whatever a collective receives while a loss scaler is at work.
_OVERFLOW = Finding(
    "a collective", Range("", 0, 0, 0, 0, 0, 0, 0), [], None, "of a scaled backward pass", status="scaled"
)


def _find_in_lists(tensor: torch.Tensor, candidates: Iterable[Any]) -> tuple[int, int] | None:
    """Return the index of `tensor` in one of the lists among `candidates`, and the first list's length."""
    lists = [each for each in candidates if isinstance(each, list)]
    for tensors in lists:
        for index, each in enumerate(tensors):
            if each is tensor:
                return index, len(lists[0])
    return None


def _describe_inputs(
    result: torch.Tensor, named: dict[str, Any], written: list[str], before: dict[int, Range | str]
) -> list[tuple[str, Range | str]]:
    """Summarise an operator's inputs. For a foreach operator, only those that belong to `result`."""
    found = _find_in_lists(result, map(named.get, written))
    inputs: list[tuple[str, Range | str]] = []
    for key, value in named.items():
        if found and isinstance(value, list):
            index, length = found
            if len(value) == length:
                value = value[index]
        if type(value) is float:
            inputs.append((key, repr(value)))
        for tensor in filter(has_values, reading.tensors_among([value])):
            if id(tensor) in before:
                inputs.append((key, before[id(tensor)]))
            elif key not in written:
                inputs.append((key, Range.of(tensor)))
    return inputs


def _wait_for_copy(arguments: tuple) -> None:
    """Until a non-blocking copy to the host has arrived, its destination may hold anything."""
    for device in {each.device for each in reading.tensors_among(arguments)}:
        accelerator.wait_for_current_stream(device)


class Finder:
    def __init__(
        self, call_sites: CallSites, describe: Callable[[Finding], str], is_in_ezpz: Callable[[], bool]
    ) -> None:
        self.is_scaled = False  # a loss scaler is at work, so the backward pass may overflow
        self.update = ""  # the class of the optimizer that is stepping
        self.error: NotFiniteError | None = None
        self.has_excused = False
        self._call_sites = call_sites
        self._describe = describe
        self._is_in_ezpz = is_in_ezpz
        # Where each excused value came from, by the key of the storage that holds it.
        self._origins: dict[int, tuple[StorageWeakRef, Finding]] = {}
        self._suspects: set[int] = set()  # the keys of those whose status is "suspect"
        self._pid = os.getpid()  # a DataLoader's forked workers inherit the dispatch mode
        self._pauses = 0

    def run(self, operator: Any, arguments: tuple, options: dict) -> Any:
        # After the alarm, code that cleans up may touch the same values.
        if self.error or self._pauses or self._is_in_ezpz() or os.getpid() != self._pid:
            return operator(*arguments, **options)
        signature = dispatch.signature(operator)
        name = signature.name.lstrip("_")
        self._call_sites.note_operator()
        # A higher-order operator has no schema, so its arguments are named by their positions.
        names = signature.arguments or map(str, range(len(arguments)))
        named = dict(zip(names, arguments), **options)
        if self._suspects:
            self._check_suspects(named.values())
        if signature.is_collective:
            self._check_sent(name, named)
        if name == "ones_like" and self.has_excused and excuses.is_starting_backward():
            self._check_loss(arguments[0])
        if name == "mul" and excuses.is_scaling_loss():
            # Once the scale has fallen to 1, lowering it cannot cure an overflow.
            self.is_scaled = float(arguments[1]) > 1
        before = self._overwritten(name, signature, named, arguments) if signature.written else {}
        result = operator(*arguments, **options)
        if named.get("non_blocking"):
            _wait_for_copy(arguments)
        if name in _UNINITIALISED:
            # A NaN left in this memory must not be blamed on an operator that writes only part of it.
            for each in floats_among([result]):
                each.zero_()
        elif not (signature.is_view or signature.is_collective or name in _NO_VALUES):
            written = [named.get(each) for each in signature.written]
            # A forward operator's further results are only for its backward, and may hold anything.
            main = result[0] if type(result) is tuple and result and "backward" not in name else result
            for tensor in floats_among(written or [main]):
                if not is_finite(tensor) and not self._excuse_missing(name, tensor, named):
                    finding = self._make_finding(name, tensor, named, signature.written, before)
                    self._judge(finding, tensor, named)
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
        if finding.node is not None and finding.call_site and finding.call_site.frame:
            self.error.forward_frame = finding.call_site.frame.as_traceback
        return self.error

    def _origin_of(self, tensor: torch.Tensor) -> Finding | None:
        return self._origin_in(storage_key(storage_of(tensor)))

    def _origin_in(self, storage: int) -> Finding | None:
        if storage not in self._origins:
            return None
        _, finding = self._origins[storage]
        return finding

    def _overwritten(
        self, name: str, signature: Signature, named: dict[str, Any], arguments: tuple
    ) -> dict[int, Range | str]:
        """Summarise the inputs that an operator is about to overwrite, by their ids.

        In an optimizer's update that would take too long, so there they are only marked as overwritten.
        """
        if signature.is_collective or name in _NO_VALUES or name in _WRITE_ONLY:
            return {}
        read = set(map(id, reading.tensors_among(arguments)))  # not `out`, which is passed by keyword
        written = [each for each in floats_among(map(named.get, signature.written)) if id(each) in read]
        return {id(each): OVERWRITTEN if self.update else Range.of(each) for each in written}

    def _excuse_missing(self, name: str, tensor: torch.Tensor, named: dict[str, Any]) -> bool:
        """Excuse a result whose NaN have only been moved. No gradient or update may have any."""
        if self.update or (dispatch.running_node() and not torch.is_grad_enabled()):
            return False
        found = missing.passes_nan_on(name, tensor, named)
        if found is None:
            return False
        sources = list(dict.fromkeys(storage_key(storage_of(each)) for each in floats_among(named.values())))
        origins = [each for each in map(self._origin_in, sources) if each and each.status != "intended"]
        if origins:
            origin = origins[0]
        else:
            site, phase = self._call_sites.here(), "in the forward pass"
            origin = Finding(name, found, [], site, phase, status="missing", is_older=True, sources=sources)
        self.has_excused = True
        self._remember(tensor, origin)
        return True

    def _make_finding(
        self,
        name: str,
        tensor: torch.Tensor,
        named: dict[str, Any],
        written: list[str],
        before: dict[int, Any],
    ) -> Finding:
        inputs = _describe_inputs(tensor, named, written, before)
        node = dispatch.running_node()
        call_site = self._call_sites.here()
        # If a module is running inside a backward pass, checkpointing is repeating the forward pass.
        if node and not call_site.modules:
            number, node_name = node
            phase = f"in the backward pass, for {node_name}"
            forward = self._call_sites.of_node(number)
            return Finding(name, Range.of(tensor), inputs, forward, phase, node=number)
        phase = f"in the update of {self.update}" if self.update else "in the forward pass"
        return Finding(name, Range.of(tensor), inputs, call_site, phase)

    def _judge(self, finding: Finding, tensor: torch.Tensor, named: dict[str, Any]) -> None:
        """Raise the alarm for a result that is not finite, or else excuse it and remember its origin."""
        bad_inputs = [each for _, each in finding.inputs if isinstance(each, Range) and each.not_finite]
        if any(each is OVERWRITTEN for _, each in finding.inputs) and self._origin_of(tensor):
            bad_inputs.append(finding.result)
        origins = [origin for each in bad_inputs if (origin := self._origin_in(each.storage))]
        if origins:
            finding.cause = max(origins, key=lambda origin: bool(origin.result.nan))
        elif bad_inputs:
            finding.is_older = True
        inherited = [origin for origin in origins if origin.status in ("scaled", "suspect")]
        has_missing = any(origin.status == "missing" for origin in origins)
        if inherited:
            finding = inherited[0]
        elif self._is_allowed(finding):
            finding = replace(finding, status="allowed", cause=None)
        elif self.is_scaled and dispatch.running_node() and not has_missing:
            finding.status = "scaled"
        elif self._may_be_intended(finding, named) and (
            bad_inputs or excuses.is_intended(finding, *named.values())
        ):
            finding = finding.cause or replace(finding, status="intended")
        elif finding.node is not None:
            finding.status = "suspect"  # some of torch's formulas divide by zero, and then mask the result
        else:
            raise self.alarm(finding)
        self.has_excused = True
        self._remember(tensor, finding)

    def _is_allowed(self, finding: Finding) -> bool:
        """In a backward pass, the mark may be on the forward line or on the call of `backward`."""
        return any(site and site.is_allowed for site in (finding.call_site, self._call_sites.here()))

    def _may_be_intended(self, finding: Finding, named: dict[str, Any]) -> bool:
        """No infinity is intended in a gradient, in what an update changes, or in a matrix product."""
        is_gradient = finding.node is not None and not torch.is_grad_enabled()
        is_updated_in_place = self.update and finding.operator.endswith("_")
        if finding.result.nan or is_gradient or is_updated_in_place:
            return False
        if finding.operator not in _PRODUCTS:
            return True
        factors = list(named.values())[_PRODUCTS[finding.operator]]
        return all(is_finite(factor) for factor in floats_among(factors))

    def _remember(self, tensor: torch.Tensor, finding: Finding) -> None:
        if (len(self._origins) + 1) % _PRUNE_ORIGINS_EVERY == 0:
            self._origins = {key: each for key, each in self._origins.items() if self._is_alive(key)}
        storage = storage_of(tensor)
        self._origins[storage_key(storage)] = StorageWeakRef(storage), finding
        if finding.status == "suspect":
            self._suspects.add(storage_key(storage))

    def _is_alive(self, storage: int) -> bool:
        return storage in self._origins and not self._origins[storage][0].expired()

    def _check_suspects(self, values: Iterable[Any]) -> None:
        """Raise the alarm if a suspect value has left its backward node without being masked."""
        self._suspects = set(filter(self._is_alive, self._suspects))
        node = dispatch.running_node()
        number = node[0] if node else None
        for tensor in floats_among(values):
            origin = self._origin_of(tensor)
            if origin and origin.status == "suspect" and origin.node != number and not is_finite(tensor):
                raise self.alarm(origin)

    def _check_loss(self, loss: torch.Tensor) -> None:
        """A missing value may have been picked as the loss, with no arithmetic on it."""
        origin = self._origin_of(loss) if has_values(loss) else None
        site = self._call_sites.here()
        if origin and origin.status == "missing" and not site.is_allowed and (found := Range.of(loss)).nan:
            raise self.alarm(Finding("backward", found, [], site, "as the loss", "was given", cause=origin))

    def _check_sent(self, name: str, named: dict[str, Any]) -> None:
        """A NaN must not leave this rank, or the others would report it too."""
        only_receives = name.startswith("recv") or ("broadcast" in name and not dispatch.is_source(named))
        if not only_receives:
            sent = [value for key, value in named.items() if key.startswith(("input", "tensors"))]
            for tensor in floats_among(sent):
                self._check_sent_tensor(name, tensor)
        if self.is_scaled:  # these tensors may receive another rank's overflow
            for tensor in floats_among(named.values()):
                self._remember(tensor, _OVERFLOW)

    def _check_sent_tensor(self, name: str, tensor: torch.Tensor) -> None:
        origin = self._origin_of(tensor)
        if (origin and origin.status == "scaled") or is_finite(tensor):
            return
        found = Range.of(tensor)
        site = self._call_sites.here()
        if found.nan and not site.is_allowed:
            finding = Finding(name.strip("_"), found, [("tensor", found)], site, "to send", cause=origin)
            raise self.alarm(replace(finding, verb="was given", is_older=True))
        if site.is_allowed:
            self.has_excused = True
