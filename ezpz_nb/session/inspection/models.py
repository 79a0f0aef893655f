"""Puts the ranks' summaries of their parts of a model together."""

from __future__ import annotations

import math
from collections import Counter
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
    differing: list[list[int]]  # the ranks that agree, for the first block on which not all do
    norm: float | None
    not_finite: int | None
    spoilt: list[int]  # the ranks that hold values that are not finite
    is_partial: bool


class _Replicas:
    """Ranks that share their list of tensors. The first of each group stands for the others."""

    def __init__(self, views: Mapping[int, ObjectView]) -> None:
        self._groups = {who[0]: who for who in group_ranks(views, lambda view: id(view["tensors"])).values()}
        self.firsts = {rank: views[rank] for rank in self._groups}
        self._are_single = len(self.firsts) == len(views)

    def of(self, firsts: Iterable[int]) -> list[int]:
        return (
            list(firsts)
            if self._are_single
            else sorted(rank for each in firsts for rank in self._groups[each])
        )


def merge(expression: str, answers: Answers[ObjectView]) -> Model:
    found: dict[tuple, dict[int, TensorView]] = {}
    modules: dict[str, str] = {}
    replicas = _Replicas(answers.values)
    listed = [(rank, view) for rank, each in replicas.firsts.items() for view in each["tensors"]]
    stages = Counter(name for name, _ in {(view["name"], view["stage"]) for _, view in listed})
    by_stage = any(count > 1 for count in stages.values())  # each stage may have a layer 0
    for rank, view in sorted(listed, key=lambda each: each[1]["stage"] or 0):
        prefix = f"stage {view['stage']}." if by_stage and view["stage"] is not None else ""
        key = prefix + (view["name"] or expression), tuple(view["shape"]), view["dtype"], view["placement"]
        found.setdefault(key, {})[rank] = view
    for each in replicas.firsts.values():
        for prefix in {f"stage {view['stage']}." for view in each["tensors"]} if by_stage else [""]:
            modules.update({prefix + path: kind for path, kind in each["modules"].items()})
    return Model(
        expression,
        " or ".join(list(group_ranks(answers.values, lambda each: each["type"]))[:3]),
        [_tensor(key[0], views, answers, replicas) for key, views in found.items()],
        modules,
        {rank: each["memory"] for rank, each in answers.values.items()},
        any(each["is_state_sharded"] for each in answers.values.values()),
        answers.notes,
    )


def _tensor(
    name: str, views: Mapping[int, TensorView], answers: Answers[ObjectView], replicas: _Replicas
) -> Tensor:
    first, owners = next(iter(views.values())), replicas.of(views)
    value = _join(first, {rank: view["value"] for rank, view in views.items() if view["value"]}, replicas)
    gradients = {rank: view["gradient"] for rank, view in views.items() if view["gradient"]}
    gradient = _join(first, gradients, replicas) if gradients else None
    flat = bool(first["value"] and first["value"]["flat"])
    problems = []
    for whole, kind in ((value, "value"), (gradient, "gradient")):
        if whole and whole.not_finite:
            count = f"{whole.not_finite:,} {kind}{'s' * (whole.not_finite > 1)}"
            problems.append(f"{count} not finite, on {name_ranks_briefly(whole.spoilt)}")
        if whole and whole.differing:
            what = "replicas" if kind == "value" else "gradients"
            problems.append(f"{what} differ: {format_rank_groups(whole.differing)}")
    if value.missing and first["value"]:
        problems.append(f"missing: {regions.spell('', flat, value.missing)}")
    sizes = {math.prod(view["value"]["size"]) for view in views.values() if view["value"]}
    is_split = value.is_partial or bool(sizes - {math.prod(first["shape"])})
    if value.differing:
        across = "differs"
    elif is_split:
        across = "sharded"
    elif len(owners) < len(answers.values):
        across = f"only {format_ranks(owners)}"
    else:
        across = "not compared" if value.not_finite is None or len(owners) == 1 < answers.size else "same"
    placement = first["placement"] or ("Replicate" if len(owners) > 1 else "Whole")
    stages = sorted({view["stage"] for view in views.values()} - {None})  # type: ignore[type-var]
    notes = dict.fromkeys(view["note"] for view in views.values())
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
        bytes=math.prod(first["shape"]) * first["item_size"],
        across_ranks=across,
        problems=problems,
        note="; ".join(filter(None, [*list(notes)[:2], "its parts are not summed yet" * value.is_partial])),
        extent=regions.extent(first["shape"], flat),
        holders=value.holders,
    )


def _join(view: TensorView, pieces: Mapping[int, Piece], replicas: _Replicas) -> _Whole:
    is_partial = any(piece["start"] is None and math.prod(piece["size"]) for piece in pieces.values())
    flat = any(piece["flat"] for piece in pieces.values())
    holders = {
        block: who for block, who in group_ranks(pieces, regions.block).items() if regions.volume(block)
    }
    missing = [] if is_partial else regions.missing(view["shape"], flat, holders)
    read = {rank: piece for rank, piece in pieces.items() if piece["digest"]}
    copies = (group_ranks({r: read[r]["digest"] for r in who if r in read}, str) for who in holders.values())
    differing = next((list(map(replicas.of, each.values())) for each in copies if len(each) > 1), [])
    is_read = bool(pieces) and len(read) == len(pieces)
    norms = [pieces[who[0]]["norm"] or 0.0 for who in holders.values()]
    norm = joint_norm(norms)
    count = sum(max(pieces[rank]["not_finite"] or 0 for rank in who) for who in holders.values())
    return _Whole(
        {block: replicas.of(who) for block, who in holders.items()},
        missing,
        [] if is_partial else sorted(differing, key=len, reverse=True),
        norm if is_read and not missing and not is_partial else None,
        count if is_read else None,
        replicas.of(rank for rank, piece in pieces.items() if piece["not_finite"]),
        is_partial,
    )
