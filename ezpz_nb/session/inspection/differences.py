"""Finds the parts in which a variable differs between ranks, by asking for one level of it at a time."""

from __future__ import annotations

import os.path
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from ezpz_nb.protocol.inspection import VariableView
from ezpz_nb.protocol.ranks import group_ranks
from ezpz_nb.views.regions import format_shape

MAX_VERSIONS = 8  # of one variable, whose values are shown
MAX_PARTS = 4
_MAX_VARIABLES = 200
_WIDTH = 60  # of one value
_CONTEXT = 20  # characters that are shown before the place where long texts differ
_LONGEST_NAME = 120

Views = Mapping[int, Mapping[str, VariableView]]  # by rank
Path = tuple[str, ...]  # the name of a variable, and then of its parts


@dataclass(frozen=True)
class Difference:
    name: str  # such as `optim.betas[1]`
    texts: dict[int, str]  # of its value, by rank; empty if it is not shown


def versions_of(views: Mapping[int, VariableView]) -> list[list[int]]:
    """Group the ranks that agree on a variable, with the largest group first."""
    groups = group_ranks(
        dict(sorted(views.items())), lambda view: (view["type"], *sorted(view["digests"].items()))
    )
    return sorted(groups.values(), key=len, reverse=True)


def find_differences(
    listed: Views, ask: Callable[[Iterable[int], list[list[str]]], Views]
) -> dict[str, list[Difference]]:
    """`ask` takes ranks and paths. Of the ranks that agree on a variable, only the first is asked."""
    asked = dict(islice(_ranks_to_ask(listed), _MAX_VARIABLES))
    # For each variable, the paths that lead to a difference. Those in `ended` lead no further.
    paths: dict[str, list[Path]] = {name: [(name,)] for name in asked}
    ended: dict[Path, Difference] = {}
    while waiting := [path for each in paths.values() for path in each if path not in ended]:
        replies = ask({rank for path in waiting for rank in asked[path[0]]}, list(map(list, waiting)))
        deeper: dict[Path, list[Path]] = {}
        for index, path in enumerate(waiting):
            views = {rank: replies[rank].get(str(index)) for rank in asked[path[0]] if rank in replies}
            if parts := _differing_parts(list(views.values())):
                deeper[path] = [(*path, part) for part in parts]
            else:
                ended[path] = Difference(_spell(path), _texts(views))
        for name, each in paths.items():
            # One more than is shown tells that there are more.
            paths[name] = [step for path in each for step in deeper.get(path, [path])][: MAX_PARTS + 1]
    return {name: [ended[path] for path in each if len(path) > 1] for name, each in paths.items()}


def _ranks_to_ask(listed: Views) -> Iterable[tuple[str, list[int]]]:
    by_name: dict[str, dict[int, VariableView]] = {}
    for rank, views in listed.items():
        for name, view in views.items():
            if view["has_parts"]:
                by_name.setdefault(name, {})[rank] = view
    for name, read in by_name.items():
        first, *others = read.values()
        if any(view["digests"] != first["digests"] for view in others):
            same_kind = all(
                name not in views or views[name]["type"] == first["type"] for views in listed.values()
            )
            if same_kind:
                yield name, [ranks[0] for ranks in versions_of(read)[:MAX_VERSIONS]]


def _differing_parts(views: Sequence[VariableView | None]) -> list[str]:
    present = [view for view in views if view and not view["unread"]]
    if len(present) < len(views) or len({view["type"] for view in present}) > 1:
        return []
    names = dict.fromkeys(name for view in present for name in view["digests"])
    differing = (name for name in names if len({view["digests"].get(name) for view in present}) > 1)
    return list(islice(differing, MAX_PARTS + 1))


def _spell(path: Path) -> str:
    """Leave out the variable's name, except before a bracket, which would look like a list of ranks."""
    parts = path if len(path) > 1 and path[1].startswith("[") else path[1:]
    name = "".join(part if part.startswith("[") else f".{part}" for part in parts).removeprefix(".")
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def _texts(views: Mapping[int, VariableView | None]) -> dict[int, str]:
    texts = {rank: _text(view) for rank, view in views.items()}
    if len(set(texts.values())) < 2:
        return {}
    if max(map(len, texts.values())) <= _WIDTH:
        return texts
    start = max(0, len(os.path.commonprefix(list(texts.values()))) - _CONTEXT)
    return {rank: _excerpt(text, start) for rank, text in texts.items()}


def _text(view: VariableView | None) -> str:
    if view is None:
        return "<missing>"
    shape = "" if view["shape"] is None else f" {format_shape(view['shape'])}"
    return view["text"] or f"<{view['type']}{shape}>"


def _excerpt(text: str, start: int) -> str:
    before = "…" if start else ""
    after = "…" if len(text) > start + _WIDTH else ""
    return f"{before}{text[start : start + _WIDTH]}{after}"


def show_values(differences: Sequence[Difference], ranks: Sequence[int]) -> list[str]:
    """Return a text such as `lr=0.1, warmup=100` for each rank. It is empty if no value can be shown."""
    return [
        ", ".join(f"{each.name}={each.texts[rank]}" for each in differences if rank in each.texts)
        for rank in ranks
    ]
