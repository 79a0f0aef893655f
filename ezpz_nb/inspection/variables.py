"""Summarises each of a rank's variables, so that the kernel can compare them with the other ranks'."""

from __future__ import annotations

import fnmatch
import math
import types
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ezpz_nb import frameworks
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.contents import SEQUENCES, Contents, digest_of
from ezpz_nb.inspection.holdings import Holdings, is_model, is_optimizer
from ezpz_nb.inspection.values import attributes_and_slots, is_table, is_transparent, spelled
from ezpz_nb.inspection.watchdog import TooSlow, Watchdog, why
from ezpz_nb.protocol.inspection import VariableView
from ezpz_nb.state.code import is_from_cells
from ezpz_nb.state.tensors import dtype_name
from ezpz_nb.state.walking import is_a
from ezpz_nb.views.text import format_count

_SECONDS = 3.0
_NAMED_SECONDS = 120.0  # for a variable that the user has asked for by name
_FEW = 8  # items, in a value that is shown
_LONGEST = 160


class _Large(Exception):
    pass


def chosen(namespace: Mapping[str, Any], given: Mapping[str, Any], patterns: Sequence[str]) -> dict[str, Any]:
    """With no pattern, leave out what was imported, and what the rank was `given`."""
    named = {name: value for name, value in list(namespace.items()) if type(name) is str}
    if patterns:
        return {n: v for n, v in named.items() if any(fnmatch.fnmatchcase(n, each) for each in patterns)}
    return {
        name: value
        for name, value in named.items()
        if not (name.startswith("_") or (name in given and given[name] is value) or _is_imported(value))
    }


def _is_imported(value: Any) -> bool:
    if is_a(value, (type, types.FunctionType)):
        return not is_from_cells(value)
    return is_a(value, (types.ModuleType, types.BuiltinFunctionType))


class Summariser:
    def __init__(self, holdings: Holdings, watchdog: Watchdog, still: bool) -> None:
        self._holdings, self._watchdog, self._still = holdings, watchdog, still
        self._digests: dict[object, tuple[Any, str]] = {}  # variables share tensors

    def summarise(self, name: str, value: Any, is_named: bool) -> VariableView:
        view: VariableView = {
            "type": "class" if is_a(value, type) else type(value).__name__,
            "shape": None,
            "devices": [],
            "bytes": None,
            "text": "",
            "about": "",
            "digests": {},
            "shards": [],
            "unread": "",
        }
        try:
            outline = self._watchdog.run(partial(self._outline, value), _SECONDS)
            view["shape"], view["about"] = outline
            contents, view["digests"], view["text"] = self._watchdog.run(
                partial(self._read, value), _NAMED_SECONDS if is_named else _SECONDS
            )
        except Exception as error:
            is_large = isinstance(error, TooSlow) and not is_named and (view["shape"] or view["about"])
            view["unread"] = why(error) + (f"; %ezpz_whos {name} allows more" if is_large else "")
            return view
        view["devices"], view["unread"] = sorted(contents.devices), contents.unread
        view["bytes"] = sum(contents.sizes.values()) or None
        view["shards"] = [digest_of(each) for each in zip(*contents.shards)]
        return view

    def _outline(self, value: Any) -> tuple[tuple[int, ...] | None, str]:
        holdings = self._holdings
        if is_a(value, torch.Tensor):
            shard = frameworks.shard_of(holdings.parameters.behind(value))
            is_ragged = any(type(each) is not int for each in shard.shape)
            return None if is_ragged else shard.shape, f"{dtype_name(shard.local)} {shard.placement}".strip()
        if is_model(value) or is_optimizer(value):
            held = holdings.of_model(value) if is_model(value) else holdings.trained_by(value)
            parameters = {id(each.source): each for each in held if each.role == "parameter"}
            count = format_count(sum(math.prod(each.value().shape) for each in parameters.values()))
            return None, f"for {count} parameters" if is_optimizer(value) else f"{count} parameters"
        if is_a(value, np.ndarray):
            return np.asarray(value).shape, str(np.asarray(value).dtype)
        if is_table(value):
            return value.shape, ""
        base: Any
        for base in (*SEQUENCES, dict, set, frozenset):
            if is_a(value, base):
                return (base.__len__(value),), ""
        return None, ""

    def _read(self, value: Any) -> tuple[Contents, dict[str, str], str]:
        contents = Contents(self._holdings, self._digest if self._still else None)
        digests = contents.digests_by_part(value)
        try:
            text = self._text(value, 3)
        except (_Large, reading.Unreadable):
            text = ""
        return contents, digests, text if len(text) <= _LONGEST else ""

    def _digest(self, tensor: torch.Tensor) -> str:
        if not tensor.is_sparse and not tensor.is_contiguous():  # its memory does not tell its values
            return reading.digest(tensor)
        key = (reading.place_of(tensor), tensor.dtype, tensor.shape)
        if key not in self._digests:
            self._digests[key] = tensor, reading.digest(tensor)
        return self._digests[key][1]

    def _text(self, value: Any, depth: int) -> str:
        """As repr would have it, but without the user's code, and only if it is small."""

        def listed(items: Any, template: str = "{1}") -> str:
            if not depth or len(items) > _FEW:
                raise _Large
            return ", ".join(template.format(key, self._text(each, depth - 1)) for key, each in items)

        if is_a(value, (str, bytes, bytearray)) and value.__len__() > _LONGEST:
            raise _Large
        if (text := spelled(value)) is not None:
            return text
        if is_a(value, torch.Tensor):
            shard = frameworks.shard_of(self._holdings.parameters.behind(value))
            if shard.is_split or math.prod(shard.shape) > _FEW or not self._still:
                raise _Large
            return reading.spell(shard.local)
        if is_a(value, np.ndarray) and np.asarray(value).size <= _FEW and not value.dtype.hasobject:
            return " ".join(np.array2string(np.asarray(value), separator=", ", floatmode="unique").split())
        if is_a(value, dict) and dict.__len__(value) <= _FEW:
            items = [(self._text(key, 0), each) for key, each in dict.items(value)]
            return "{" + listed(items, "{}: {}") + "}"
        for base, ends in ((list, "[]"), (tuple, "()"), (set, "{}"), (frozenset, "{}")):
            if is_a(value, base) and base.__len__(value) <= _FEW:
                return ends[0] + listed(list(enumerate(base.__iter__(value)))) + ends[1]
        if is_model(value) or not is_transparent(type(value)) or not (own := attributes_and_slots(value)):
            raise _Large
        return f"{type(value).__name__}({listed(list(own.items()), '{}={}')})"
