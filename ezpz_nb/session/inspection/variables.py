"""Compares the ranks' summaries of their variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import VariableView
from ezpz_nb.protocol.ranks import format_ranks, group_ranks
from ezpz_nb.session.inspection.asking import Answers
from ezpz_nb.views.text import format_rank_groups
from ezpz_nb.views.variables import Listing, Variable

_MOST_VALUES, _MOST_PARTS = 8, 4
_ORDER = ("differs", "only", "not", "sharded", "same")


def compare(answers: Answers[dict[str, VariableView]], patterns: Sequence[str]) -> Listing:
    by_name: dict[str, dict[int, VariableView]] = {}
    for rank, views in answers.values.items():
        for name, view in views.items():
            by_name.setdefault(name, {})[rank] = view
    if lacking := [name for name in patterns if name.isidentifier() and name not in by_name]:
        raise UsageError(f"No rank has a variable `{lacking[0]}`: %ezpz_whos lists them all.")
    variables = [_compare(name, views, answers) for name, views in by_name.items()]
    variables.sort(key=_order)
    return Listing(variables, answers.notes)


def _order(each: Variable) -> tuple[int, bool, str]:
    return _ORDER.index(each.across_ranks.split()[0]), each.type in ("function", "class"), each.name.lower()


def _compare(name: str, views: Mapping[int, VariableView], answers: Answers[Any]) -> Variable:
    first = next(iter(views.values()))
    if len(views) == len(answers.values) > 2 and all(view == first for view in views.values()):
        two = dict(islice(views.items(), 2))  # say as much as a thousand
        return _compare(name, two, replace(answers, values=two))
    verdict, note, groups = _verdict(views)
    if verdict == "differs" and not answers.still:
        verdict, note = "not compared", "the ranks are running"
    elif verdict == "same" and len(answers.values) == 1 < answers.size:
        verdict = "not compared"
    if len(views) < len(answers.values):
        verdict, note = (
            f"only {format_ranks(views)}",
            " ".join(["differs", note]) if verdict == "differs" else note,
        )
    texts = [views[each[0]]["text"] for each in groups]
    shown = {}
    if len(groups) > 1 and all(texts):
        shown = {format_ranks(each, 6): text for each, text in zip(groups[:_MOST_VALUES], texts)}
        more = [f"{len(groups) - _MOST_VALUES} more values"] * (len(groups) > _MOST_VALUES)
        note = "; ".join(filter(None, [note, *more]))
    elif len(groups) > 1:
        note = "; ".join(
            filter(None, [note, f"{len(groups)} versions, on ranks {format_rank_groups(groups)}"])
        )
    shapes = group_ranks(views, lambda view: None if view["shape"] is None else tuple(view["shape"]))
    abouts = {view["about"] for view in views.values()}
    sizes = [view["bytes"] for view in views.values() if view["bytes"] is not None]
    return Variable(
        name=name,
        type=" or ".join(list(group_ranks(views, lambda view: view["type"]))[:3]),
        shape=next(iter(shapes)) if len(shapes) == 1 else None,
        device=_devices({device for view in views.values() for device in view["devices"]}),
        bytes=max(sizes, default=None),
        across_ranks=verdict,
        value=""
        if shown
        else (len(groups) == 1 and first["text"]) or (first["about"] if len(abouts) == 1 else ""),
        values=shown or _shapes(shapes),
        note=note,
    )


def _shapes(shapes: Mapping[tuple[int, ...] | None, list[int]]) -> dict[str, str]:
    listed = [(format_ranks(who, 6), f"shape {list(shape or ())}") for shape, who in shapes.items()]
    return dict(listed[:_MOST_VALUES]) if len(shapes) > 1 and None not in shapes else {}


def _verdict(views: Mapping[int, VariableView]) -> tuple[str, str, list[list[int]]]:
    """Return the word, a note on it, and the ranks that agree, the largest group first."""
    unread = next(filter(None, (view["unread"] for view in views.values())), "")
    read = {rank: view for rank, view in views.items() if view["digests"] or not view["unread"]}
    if len(kinds := group_ranks(views, lambda view: view["type"])) > 1 and len(read) < len(views):
        return "differs", "in type", list(kinds.values())
    groups = list(group_ranks(read, lambda view: (view["type"], *sorted(view["digests"].items()))).values())
    if len(groups) > 1:
        groups.sort(key=len, reverse=True)
        examples = [read[each[0]]["digests"] for each in groups]
        names = dict.fromkeys(name for digests in examples for name in digests)
        parts = [name for name in names if name and len({each.get(name) for each in examples}) > 1]
        where = ", ".join([*parts[:_MOST_PARTS], *["…"] * (len(parts) > _MOST_PARTS)])
        return "differs", "in type" if len(kinds) > 1 else where and f"in {where}", groups
    sharded = {rank: view["shards"] for rank, view in views.items() if view["shards"]}
    for holders in group_ranks(sharded, lambda shards: shards[0]).values():
        if len(copies := group_ranks({rank: sharded[rank][1] for rank in holders}, str)) > 1:
            return "differs", "in copies of one shard", list(copies.values())
    return "sharded" if sharded else "not compared" if unread else "same", unread, [list(views)]


def _devices(devices: set[str]) -> str:
    """`cuda` stands for `cuda:0` and `cuda:1`."""
    kinds = group_ranks(dict(enumerate(listed := sorted(devices))), lambda device: device.partition(":")[0])
    return ", ".join(kind if len(each) > 1 else listed[each[0]] for kind, each in kinds.items())
