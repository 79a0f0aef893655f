"""Summarises each of a rank's variables, so that the kernel can compare them with the other ranks'."""

from __future__ import annotations

import fnmatch
import math
import types
from collections.abc import Container, Mapping, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ezpz_nb.inspection import reading
from ezpz_nb.inspection.contents import SEQUENCES, Contents, digest_of
from ezpz_nb.inspection.graphs import Graphs
from ezpz_nb.inspection.holdings import Holdings, NamedTensor, is_model, is_optimizer
from ezpz_nb.inspection.values import SCALARS, attributes_and_slots, is_table, is_transparent, spelled
from ezpz_nb.inspection.watchdog import Allow, TooSlow, Watchdog, why
from ezpz_nb.protocol.inspection import VariableView
from ezpz_nb.state.code import is_from_cells
from ezpz_nb.state.digests import Digest
from ezpz_nb.state.tensors import dtype_name, is_plain
from ezpz_nb.state.walking import is_a
from ezpz_nb.views.text import format_count

_SECONDS = 3.0
_NAMED_SECONDS = 120.0  # for a variable that the user has asked for by name
_FEW = 8  # items, in a value that is shown
_LONGEST = 160
_LONGEST_PART = 10_000  # the kernel shows only the place where the ranks' texts differ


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


def _digest(known: dict[object, tuple[Any, str]], tensor: torch.Tensor) -> str:
    if not is_plain(tensor) or not tensor.is_contiguous():  # its memory does not tell its values
        return reading.digest(tensor)
    key = (reading.place_of(tensor), tensor.dtype, tensor.shape)
    if key not in known:
        known[key] = tensor, reading.digest(tensor)
    return known[key][1]


def _blank_view(value: Any) -> VariableView:
    return {
        "type": "class" if is_a(value, type) else type(value).__name__,
        "shape": None,
        "devices": [],
        "bytes": None,
        "text": "",
        "about": "",
        "digests": {},
        "shards": [],
        "unread": "",
        "has_parts": False,
        "graph": "",
    }


class Summariser:
    """`named` has the names of the variables that the user has asked for, which get more time."""

    def __init__(
        self,
        variables: Mapping[str, Any],
        named: Container[str],
        holdings: Holdings,
        watchdog: Watchdog,
        still: bool,
    ) -> None:
        self._variables, self._named = variables, named
        self._holdings, self._watchdog, self._still = holdings, watchdog, still
        self._digests: dict[object, tuple[Any, str]] = {}  # variables share tensors
        self._graphs = Graphs(holdings)
        self._contents: dict[str, Contents] = {}  # of the variables whose parts have been asked for
        self._parts: dict[tuple[str, ...], Any] = {(name,): value for name, value in variables.items()}

    def summarise(self) -> dict[str, VariableView]:
        views = {name: _blank_view(value) for name, value in self._variables.items()}
        works = [partial(self._fill, view, name) for name, view in views.items()]
        names = list(views)
        for index, error in self._watchdog.run_each(works, _SECONDS).items():
            name, view = names[index], views[names[index]]
            may_be_large = name not in self._named and (view["shape"] or view["about"])
            advice = f"; %ezpz_whos {name} allows more" if may_be_large and isinstance(error, TooSlow) else ""
            view["unread"] = why(error) + advice
        return views

    def summarise_parts(self, paths: Sequence[Sequence[str]]) -> dict[str, VariableView]:
        """Leave out the parts that this rank lacks. A part's owner must have been asked for before it."""
        present = {str(index): tuple(path) for index, path in enumerate(paths) if tuple(path) in self._parts}
        views = {index: _blank_view(self._parts[path]) for index, path in present.items()}
        works = [partial(self._fill_part, views[index], path) for index, path in present.items()]
        listed = list(views.values())
        for index, error in self._watchdog.run_each(works, _SECONDS).items():
            listed[index]["unread"] = why(error)
        return views

    def _fill(self, view: VariableView, name: str, allow: Allow) -> None:
        value = self._variables[name]
        view["shape"], view["about"] = self._outline(value)
        allow(self._seconds_for(name))
        contents = self._new_contents()
        view["digests"] = contents.digests_by_part(value)
        view["text"] = self._short_text(value, _LONGEST)
        view["devices"], view["unread"] = sorted(contents.devices), contents.unread
        view["bytes"] = sum(contents.sizes.values()) or None
        view["shards"] = [digest_of(each) for each in zip(*contents.shards)]
        view["has_parts"] = not is_a(value, (torch.Tensor, np.ndarray)) and not is_a(value, SCALARS)
        if contents.with_graphs and self._still:  # a backward pass would free what is being read
            allow(_SECONDS + self._seconds_for(name))
            size, view["graph"] = self._graphs.measure(contents.with_graphs, contents.sizes)
            view["bytes"] = (view["bytes"] or 0) + size

    def _fill_part(self, view: VariableView, path: tuple[str, ...], allow: Allow) -> None:
        value = self._parts[path]
        if type(value) is Digest:
            return
        allow(self._seconds_for(path[0]))
        view["shape"], view["about"] = self._outline(value)
        view["text"] = self._short_text(value, _LONGEST_PART)
        if path[0] not in self._contents:
            self._contents[path[0]] = self._new_contents()
            self._contents[path[0]].assume(value, "itself")
        contents = self._contents[path[0]]
        owners = {id(self._parts[path[:end]]) for end in range(1, len(path) + 1)}
        parts = {name: each for name, each in contents.named_parts(value).items() if id(each) not in owners}
        self._parts.update({(*path, name): each for name, each in parts.items()})
        view["digests"] = {name: contents.digest(each)[:12] for name, each in parts.items()}

    def _seconds_for(self, name: str) -> float:
        return _NAMED_SECONDS if name in self._named else _SECONDS

    def _new_contents(self) -> Contents:
        return Contents(self._holdings, partial(_digest, self._digests) if self._still else None)

    def _outline(self, value: Any) -> tuple[tuple[int, ...] | None, str]:
        holdings = self._holdings
        if is_a(value, torch.Tensor):
            tensor = NamedTensor("", holdings.parameters.behind(value))
            shard, why_shapeless = tensor.value(), tensor.why_shapeless()
            if why_shapeless:
                return None, f"{dtype_name(shard.local)}, {why_shapeless}"
            return shard.shape, f"{dtype_name(shard.local)} {shard.placement}".strip()
        if is_model(value) or is_optimizer(value):
            held = holdings.of_model(value) if is_model(value) else holdings.trained_by(value)
            parameters = {id(each.source): each for each in held if each.role == "parameter"}
            count = format_count(sum(math.prod(each.value().shape) for each in parameters.values()))
            about = f"for {count} parameters" if is_optimizer(value) else f"{count} parameters"
            if lazy := sum(torch.nn.parameter.is_lazy(each.source) for each in parameters.values()):
                about += f", and {lazy:,} uninitialized tensors"
            return None, about
        if is_a(value, np.ndarray):
            return np.asarray(value).shape, str(np.asarray(value).dtype)
        if is_table(value):
            return value.shape, ""
        base: Any
        for base in (*SEQUENCES, dict, set, frozenset):
            if is_a(value, base):
                return (base.__len__(value),), ""
        return None, ""

    def _short_text(self, value: Any, longest: int) -> str:
        try:
            text = self._text(value, 3)
        except (_Large, reading.Unreadable):
            return ""
        return text if len(text) <= (longest if is_a(value, (str, PurePath)) else _LONGEST) else ""

    def _text(self, value: Any, depth: int) -> str:
        """As repr would have it, but without the user's code, and only if it is small."""

        def listed(items: Any, template: str = "{1}") -> str:
            if not depth or len(items) > _FEW:
                raise _Large
            return ", ".join(template.format(key, self._text(each, depth - 1)) for key, each in items)

        if is_a(value, (str, bytes, bytearray)) and value.__len__() > _LONGEST_PART:
            raise _Large
        if (text := spelled(value)) is not None:
            return text
        if is_a(value, torch.Tensor):
            tensor = NamedTensor("", self._holdings.parameters.behind(value))
            shard = tensor.value()
            if shard.is_split or math.prod(shard.shape) > _FEW or tensor.why_shapeless() or not self._still:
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
