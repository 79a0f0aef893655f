"""Compares the ranks' summaries of their variables."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.inspection import VariableView, names_a_part
from ezpz_nb.protocol.ranks import format_ranks, group_ranks
from ezpz_nb.session.inspection.asking import Answers
from ezpz_nb.session.inspection.differences import MAX_PARTS, MAX_VERSIONS, show_values, versions_of
from ezpz_nb.views.text import format_rank_groups
from ezpz_nb.views.variables import Listing, Variable

_MAX_RANK_RANGES = 6
_ORDER = ("differs", "only", "not", "sharded", "same")  # of the rows, by the first word of `across_ranks`


def compare(answers: Answers[dict[str, VariableView]], patterns: Sequence[str]) -> Listing:
    by_name: dict[str, dict[int, VariableView]] = {}
    for rank, views in answers.values.items():
        for name, view in views.items():
            by_name.setdefault(name, {})[rank] = view
    if lacking := [name for name in patterns if name.isidentifier() and name not in by_name]:
        raise UsageError(f"No rank has a variable `{lacking[0]}`: %ezpz_whos lists them all.")
    for part in filter(names_a_part, patterns):
        if part not in by_name and not fnmatch.filter(by_name, part):  # `loss[12]` is a pattern too
            raise UsageError(f"No rank has `{part}`: check its spelling, and put a key in quotes.")
    variables = [_compare(name, views, answers) for name, views in by_name.items()]
    variables.sort(key=_order)
    return Listing(variables, answers.notes)


def _order(variable: Variable) -> tuple[int, bool, str]:
    first_word = variable.across_ranks.split()[0]
    is_code = variable.type in ("function", "class")
    return _ORDER.index(first_word), is_code, variable.name.lower()


def _join_notes(*notes: str) -> str:
    return "; ".join(note for note in notes if note)


def _compare(name: str, views: Mapping[int, VariableView], answers: Answers[Any]) -> Variable:
    first = next(iter(views.values()))
    is_on_all = len(views) == len(answers.values)
    if is_on_all and len(views) > 2 and all(view == first for view in views.values()):
        # Two equal summaries give the same row as a thousand, and much sooner.
        two = dict(islice(views.items(), 2))
        return _compare(name, two, replace(answers, values=two))

    verdict, note, groups = _verdict(views)
    differences = answers.differences.get(name, [])
    if differences:
        note = _name_parts([each.name for each in differences])
    if verdict == "differs" and not answers.still:
        verdict, note = "not compared", "the ranks are running"
    elif verdict == "same" and len(answers.values) == 1 and answers.size > 1:
        verdict = "not compared"  # no other rank has answered
    if not is_on_all:
        if verdict == "differs":
            note = f"differs {note}"
        verdict = f"only {format_ranks(views)}"

    texts = [views[ranks[0]]["text"] for ranks in groups[:MAX_VERSIONS]]
    if differences and not all(texts):
        texts = show_values(differences[:MAX_PARTS], [ranks[0] for ranks in groups[:MAX_VERSIONS]])
    values_by_ranks = {}
    if len(groups) > 1 and all(texts):
        for ranks, text in zip(groups[:MAX_VERSIONS], texts):
            values_by_ranks[format_ranks(ranks, _MAX_RANK_RANGES)] = text
        if len(groups) > MAX_VERSIONS:
            note = _join_notes(note, f"{len(groups) - MAX_VERSIONS} more values")
    elif len(groups) > 1:
        note = _join_notes(note, f"{len(groups)} versions, on ranks {format_rank_groups(groups)}")

    if values_by_ranks:
        value = ""
    elif len(groups) == 1 and first["text"]:
        value = first["text"]
    elif all(view["about"] == first["about"] for view in views.values()):
        value = first["about"]
    else:
        value = ""
    types = list(group_ranks(views, lambda view: view["type"]))
    shapes = group_ranks(views, lambda view: None if view["shape"] is None else tuple(view["shape"]))
    largest = max(views.values(), key=lambda view: view["bytes"] or 0)
    return Variable(
        name=name,
        type=" or ".join(types[:3]),
        shape=next(iter(shapes)) if len(shapes) == 1 else None,
        device=_devices({device for view in views.values() for device in view["devices"]}),
        bytes=largest["bytes"],
        across_ranks=verdict,
        value=value,
        values=values_by_ranks or _shapes(shapes),
        note=_join_notes(note, largest["graph"]),
    )


def _shapes(shapes: Mapping[tuple[int, ...] | None, list[int]]) -> dict[str, str]:
    """List the shapes by their ranks, if every rank has one and they differ."""
    if len(shapes) <= 1 or None in shapes:
        return {}
    return {
        format_ranks(ranks, _MAX_RANK_RANGES): f"shape {list(shape or ())}"
        for shape, ranks in islice(shapes.items(), MAX_VERSIONS)
    }


def _verdict(views: Mapping[int, VariableView]) -> tuple[str, str, list[list[int]]]:
    """Return the word for `across_ranks`, a note on it, and the groups of ranks that agree."""
    read = {rank: view for rank, view in views.items() if view["digests"] or not view["unread"]}
    by_type = group_ranks(views, lambda view: view["type"])
    if len(by_type) > 1 and len(read) < len(views):
        return "differs", "in type", list(by_type.values())

    groups = versions_of(read)
    if len(groups) > 1:
        if len(by_type) > 1:
            return "differs", "in type", groups
        return "differs", _name_differing_parts([read[ranks[0]]["digests"] for ranks in groups]), groups

    # `shards` has two digests: of which shards the rank holds, and of their values.
    sharded = {rank: view["shards"] for rank, view in views.items() if view["shards"]}
    for holders in group_ranks(sharded, lambda shards: shards[0]).values():
        copies = group_ranks({rank: sharded[rank][1] for rank in holders}, str)
        if len(copies) > 1:
            return "differs", "in copies of one shard", list(copies.values())

    why_unread = next((view["unread"] for view in views.values() if view["unread"]), "")
    if sharded:
        verdict = "sharded"
    elif why_unread:
        verdict = "not compared"
    else:
        verdict = "same"
    return verdict, why_unread, [list(views)]


def _name_differing_parts(versions: list[dict[str, str]]) -> str:
    """Return a note such as "in lr, warmup". Each version maps the names of its parts to their digests."""
    names = dict.fromkeys(name for digests in versions for name in digests if name)
    parts = [name for name in names if len({digests.get(name) for digests in versions}) > 1]
    return _name_parts(parts)


def _name_parts(parts: list[str]) -> str:
    shown = [*parts[:MAX_PARTS], "…"] if len(parts) > MAX_PARTS else parts
    return f"in {', '.join(shown)}" if parts else ""


def _devices(devices: set[str]) -> str:
    """List the devices. Several of one type, such as `cuda:0` and `cuda:1`, are shown as `cuda`."""
    by_type: dict[str, list[str]] = {}
    for device in sorted(devices):
        by_type.setdefault(device.partition(":")[0], []).append(device)
    return ", ".join(kind if len(names) > 1 else names[0] for kind, names in by_type.items())
