"""Merges the ranks' summaries of their parts of a model into one summary of the whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ezpz_nb.protocol.inspection import ObjectView, Piece, TensorView, joint_norm
from ezpz_nb.protocol.ranks import format_ranks, group_ranks
from ezpz_nb.session.inspection.asking import Answers
from ezpz_nb.views import regions
from ezpz_nb.views.models import Model, Tensor
from ezpz_nb.views.text import format_rank_groups, name_ranks_briefly


@dataclass(frozen=True)
class _Whole:
    """The values of one tensor, or of its gradient, over all ranks."""

    holders: dict[regions.Block, list[int]]
    missing: list[regions.Block]
    differing: list[list[int]]  # for the first block whose copies differ: the ranks, grouped by their copy
    norm: float | None
    not_finite: int | None
    not_finite_on: list[int]  # the ranks that hold values that are not finite
    is_partial: bool  # the ranks hold partial sums


class _Replicas:
    """Groups the ranks whose summaries share one list of tensors, so that only the first of each is read."""

    def __init__(self, views: Mapping[int, ObjectView]) -> None:
        groups = group_ranks(views, lambda view: id(view["tensors"])).values()
        self._groups = {ranks[0]: ranks for ranks in groups}
        self.firsts = {rank: views[rank] for rank in self._groups}
        self._has_replicas = len(self.firsts) < len(views)

    def of(self, firsts: Iterable[int]) -> list[int]:
        """Return all the ranks that these first ranks stand for."""
        if not self._has_replicas:
            return list(firsts)
        return sorted(rank for first in firsts for rank in self._groups[first])


def merge(expression: str, answers: Answers[ObjectView]) -> Model:
    found: dict[tuple, dict[int, TensorView]] = {}
    modules: dict[str, str] = {}
    replicas = _Replicas(answers.values)
    listed = [(rank, view) for rank, each in replicas.firsts.items() for view in each["tensors"]]
    # Two stages of a pipeline may each have a layer 0. If names clash, each gets its stage as a prefix.
    names_and_stages = {(view["name"], view["stage"]) for _, view in listed}
    by_stage = len({name for name, _ in names_and_stages}) < len(names_and_stages)
    for rank, view in sorted(listed, key=lambda each: each[1]["stage"] or 0):
        prefix = f"stage {view['stage']}." if by_stage and view["stage"] is not None else ""
        name = prefix + (view["name"] or expression)
        key = (name, tuple(view["shape"]), view["dtype"], view["placement"])
        found.setdefault(key, {})[rank] = view
    for each in replicas.firsts.values():
        prefixes = {f"stage {view['stage']}." for view in each["tensors"]} if by_stage else {""}
        for prefix in prefixes:
            modules.update({prefix + path: kind for path, kind in each["modules"].items()})
    types = list(group_ranks(answers.values, lambda each: each["type"]))
    return Model(
        expression,
        " or ".join(types[:3]),
        [_tensor(key[0], views, answers, replicas) for key, views in found.items()],
        modules,
        {rank: each["memory"] for rank, each in answers.values.items()},
        any(each["is_state_sharded"] for each in answers.values.values()),
        answers.notes,
    )


def _tensor(
    name: str, views: Mapping[int, TensorView], answers: Answers[ObjectView], replicas: _Replicas
) -> Tensor:
    first = next(iter(views.values()))
    owners = replicas.of(views)
    value = _join(first, {rank: view["value"] for rank, view in views.items() if view["value"]}, replicas)
    gradients = {rank: view["gradient"] for rank, view in views.items() if view["gradient"]}
    gradient = _join(first, gradients, replicas) if gradients else None
    flat = bool(first["value"] and first["value"]["flat"])
    problems = _problems(value, "value", "replicas")
    if gradient:
        problems += _problems(gradient, "gradient", "gradients")
    if value.missing and first["value"]:
        problems.append(f"missing: {regions.spell('', flat, value.missing)}")
    sizes = {math.prod(view["value"]["size"]) for view in views.values() if view["value"]}
    whole_size = math.prod(first["shape"])
    is_split = value.is_partial or any(size != whole_size for size in sizes)
    is_unread = value.not_finite is None
    is_only_answer = len(owners) == 1 and answers.size > 1
    if value.differing:
        across = "differs"
    elif is_split:
        across = "sharded"
    elif len(owners) < len(answers.values):
        across = f"only {format_ranks(owners)}"
    elif is_unread or is_only_answer:
        across = "not compared"
    else:
        across = "same"
    placement = first["placement"]
    if not placement:
        placement = "Replicate" if len(owners) > 1 else "Whole"
    stages = sorted({view["stage"] for view in views.values() if view["stage"] is not None})
    distinct_notes = list(dict.fromkeys(view["note"] for view in views.values()))
    notes = [note for note in distinct_notes[:2] if note]
    if value.is_partial:
        notes.append("its parts are not summed yet")
    return Tensor(
        name=name,
        role=first["role"],
        shape=tuple(first["shape"]),
        dtype=first["dtype"],
        placement=placement + "".join(f", stage {stage}" for stage in stages),
        norm=value.norm,
        grad_norm=gradient.norm if gradient else None,
        not_finite=value.not_finite,
        grad_not_finite=gradient.not_finite if gradient else None,
        bytes=whole_size * first["item_size"],
        across_ranks=across,
        problems=problems,
        note="; ".join(notes),
        extent=regions.extent(first["shape"], flat),
        holders=value.holders,
    )


def _problems(whole: _Whole, noun: str, copies: str) -> list[str]:
    problems = []
    if whole.not_finite:
        nouns = noun if whole.not_finite == 1 else f"{noun}s"
        where = name_ranks_briefly(whole.not_finite_on)
        problems.append(f"{whole.not_finite:,} {nouns} not finite, on {where}")
    if whole.differing:
        problems.append(f"{copies} differ: {format_rank_groups(whole.differing)}")
    return problems


def _join(view: TensorView, pieces: Mapping[int, Piece], replicas: _Replicas) -> _Whole:
    is_partial = any(piece["start"] is None and math.prod(piece["size"]) for piece in pieces.values())
    flat = any(piece["flat"] for piece in pieces.values())
    by_block = group_ranks(pieces, regions.block)
    holders = {block: ranks for block, ranks in by_block.items() if regions.volume(block)}
    missing = [] if is_partial else regions.missing(view["shape"], flat, holders)
    is_read = bool(pieces) and all(piece["digest"] for piece in pieces.values())
    norm = joint_norm([pieces[ranks[0]]["norm"] or 0.0 for ranks in holders.values()])
    # Each block counts once, by its worst copy.
    not_finite = sum(max(pieces[rank]["not_finite"] or 0 for rank in ranks) for ranks in holders.values())
    return _Whole(
        holders={block: replicas.of(ranks) for block, ranks in holders.items()},
        missing=missing,
        differing=[] if is_partial else _differing(pieces, holders.values(), replicas),
        norm=norm if is_read and not missing and not is_partial else None,
        not_finite=not_finite if is_read else None,
        not_finite_on=replicas.of(rank for rank, piece in pieces.items() if piece["not_finite"]),
        is_partial=is_partial,
    )


def _differing(
    pieces: Mapping[int, Piece], holders: Iterable[list[int]], replicas: _Replicas
) -> list[list[int]]:
    """For the first block whose copies differ, group its ranks by their copy, largest group first."""
    for ranks in holders:
        digests = {rank: pieces[rank]["digest"] for rank in ranks if pieces[rank]["digest"]}
        copies = group_ranks(digests, str)
        if len(copies) > 1:
            return sorted(map(replicas.of, copies.values()), key=len, reverse=True)
    return []
