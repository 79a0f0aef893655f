"""Merges the ranks' summaries of their parts of a model into one summary of the whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ezpz_nb.protocol.inspection import Figures, Layout, ObjectView, Region, joint_norm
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
    """Groups the ranks whose summaries share one list of names, so that only the first of each is read."""

    def __init__(self, views: Mapping[int, ObjectView]) -> None:
        groups = group_ranks(views, lambda view: id(view["names"])).values()
        self._groups = {ranks[0]: ranks for ranks in groups}
        self.firsts = {rank: views[rank] for rank in self._groups}
        self._has_replicas = len(self.firsts) < len(views)

    def of(self, firsts: Iterable[int]) -> list[int]:
        """Return all the ranks that these first ranks stand for."""
        if not self._has_replicas:
            return list(firsts)
        return sorted(rank for first in firsts for rank in self._groups[first])


class _Blocks:
    """Where the ranks' parts of a tensor lie. A position is an index into the list of those ranks."""

    def __init__(
        self, shape: Sequence[int], ranks: list[int], parts: list[Region | None], replicas: _Replicas
    ) -> None:
        held = {position: part for position, part in enumerate(parts) if part}
        self.positions = list(held)
        self.sizes = {math.prod(part["size"]) for part in held.values()}
        self.is_partial = any(part["start"] is None and math.prod(part["size"]) for part in held.values())
        flat = any(part["flat"] for part in held.values())
        by_block = {
            block: each for block, each in group_ranks(held, regions.block).items() if regions.volume(block)
        }
        self.first_copies = [copies[0] for copies in by_block.values()]  # positions, one for each block
        self.replicated = [copies for copies in by_block.values() if len(copies) > 1]
        self.copies = list(by_block.values())
        self.holders = {
            block: replicas.of(ranks[each] for each in copies) for block, copies in by_block.items()
        }
        self.missing = [] if self.is_partial else regions.missing(shape, flat, by_block)


class _Placement:
    """The layouts that some ranks have of a tensor. Tensors with the same layouts share one of these."""

    def __init__(self, ranks: list[int], layouts: list[Layout], replicas: _Replicas) -> None:
        self.ranks, self.layouts = ranks, layouts
        self.owners = replicas.of(ranks)
        self.stages = sorted({each["stage"] for each in layouts if each["stage"] is not None})
        self.notes = list(dict.fromkeys(each["note"] for each in layouts))
        shape = layouts[0]["shape"]
        self.value = _Blocks(shape, ranks, [each["value"] for each in layouts], replicas)
        self.gradient = _Blocks(shape, ranks, [each["gradient"] for each in layouts], replicas)


class _Measures(NamedTuple):
    """The figures of one tensor, or of its gradient, by position."""

    digests: Sequence[str]
    norms: Sequence[Any]
    not_finite: Sequence[Any]


class _Column(NamedTuple):
    """One tensor on some ranks."""

    name: str
    placement: _Placement
    value: _Measures
    gradient: _Measures


def _kind(layout: Layout) -> tuple[Any, ...]:
    """Tensors of one name get separate rows if they differ in this."""
    return tuple(layout["shape"]), layout["dtype"], layout["placement"]


def _columns(replicas: _Replicas) -> Iterator[_Column]:
    """Take the ranks that list the same tensors together, so that no loop runs for each tensor and rank."""

    def listing(view: ObjectView) -> tuple[Any, ...]:
        kinds = [(each["stage"], _kind(each)) for each in view["layouts"]]
        return tuple(view["names"]), tuple(view["layout_indices"]), tuple(kinds)

    for ranks in group_ranks(replicas.firsts, listing).values():
        views = [replicas.firsts[rank] for rank in ranks]
        placements = [
            _Placement(ranks, list(layouts), replicas)
            for layouts in zip(*(view["layouts"] for view in views))
        ]
        values = _by_tensor([view["values"] for view in views])
        gradients = _by_tensor([view["gradients"] for view in views])
        for name, index, value, gradient in zip(
            views[0]["names"], views[0]["layout_indices"], values, gradients
        ):
            yield _Column(name, placements[index], value, gradient)


def _by_tensor(by_rank: list[Figures]) -> Iterator[_Measures]:
    digests = zip(*(each["digests"] for each in by_rank))
    norms = zip(*(each["norms"] for each in by_rank))
    not_finite = zip(*(each["not_finite"] for each in by_rank))
    return map(_Measures, digests, norms, not_finite)


def _joined(columns: list[_Column], replicas: _Replicas) -> _Column:
    """Join the columns that different groups of ranks have of one tensor."""
    if len(columns) == 1:
        return columns[0]
    places = {
        rank: (each, position) for each in columns for position, rank in enumerate(each.placement.ranks)
    }
    ranks = sorted(places)
    ordered = [places[rank] for rank in ranks]
    layouts = [each.placement.layouts[position] for each, position in ordered]
    value = zip(*([figures[position] for figures in each.value] for each, position in ordered))
    gradient = zip(*([figures[position] for figures in each.gradient] for each, position in ordered))
    return _Column(
        columns[0].name, _Placement(ranks, layouts, replicas), _Measures(*value), _Measures(*gradient)
    )


def merge(expression: str, answers: Answers[ObjectView]) -> Model:
    replicas = _Replicas(answers.values)
    listed = [(each.placement.layouts[0], each) for each in _columns(replicas)]
    # Two stages of a pipeline may each have a layer 0. If names clash, each gets its stage as a prefix.
    names_and_stages = {(column.name, layout["stage"]) for layout, column in listed}
    by_stage = len({name for name, _ in names_and_stages}) < len(names_and_stages)
    found: dict[tuple[Any, ...], list[_Column]] = {}
    for layout, column in sorted(listed, key=lambda each: each[0]["stage"] or 0):
        prefix = f"stage {layout['stage']}." if by_stage and layout["stage"] is not None else ""
        found.setdefault((prefix + (column.name or expression), _kind(layout)), []).append(column)
    modules: dict[str, str] = {}
    for each in replicas.firsts.values():
        if by_stage:
            for stage in {layout["stage"] for layout in each["layouts"]}:
                modules.update({f"stage {stage}.{path}": kind for path, kind in each["modules"].items()})
        else:
            modules.update(each["modules"])
    types = list(group_ranks(answers.values, lambda each: each["type"]))
    return Model(
        expression,
        " or ".join(types[:3]),
        [_tensor(name, _joined(each, replicas), answers, replicas) for (name, _), each in found.items()],
        modules,
        {rank: each["memory"] for rank, each in answers.values.items()},
        any(each["is_state_sharded"] for each in answers.values.values()),
        answers.notes,
    )


def _tensor(name: str, column: _Column, answers: Answers[ObjectView], replicas: _Replicas) -> Tensor:
    placed = column.placement
    first, owners = placed.layouts[0], placed.owners
    value = _whole(placed.ranks, placed.value, column.value, replicas)
    gradient = None
    if placed.gradient.positions:
        gradient = _whole(placed.ranks, placed.gradient, column.gradient, replicas)
    flat = bool(first["value"] and first["value"]["flat"])
    problems = _problems(value, "value", "replicas")
    if gradient:
        problems += _problems(gradient, "gradient", "gradients")
    if value.missing and first["value"]:
        problems.append(f"missing: {regions.spell('', flat, value.missing)}")
    whole_size = math.prod(first["shape"])
    is_split = value.is_partial or any(size != whole_size for size in placed.value.sizes)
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
    notes = [note for note in placed.notes[:2] if note]
    if value.is_partial:
        notes.append("its parts are not summed yet")
    return Tensor(
        name=name,
        role=first["role"],
        shape=tuple(first["shape"]),
        dtype=first["dtype"],
        placement=placement + "".join(f", stage {stage}" for stage in placed.stages),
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


def _whole(ranks: list[int], blocks: _Blocks, measures: _Measures, replicas: _Replicas) -> _Whole:
    digests, norms, counts = measures
    is_read = bool(blocks.positions) and all(map(digests.__getitem__, blocks.positions))
    norm = None
    if is_read and not blocks.missing and not blocks.is_partial:
        norm = joint_norm([norms[position] for position in blocks.first_copies])
    not_finite, not_finite_on = 0, []
    if any(counts):
        # Each block counts once, by its worst copy.
        not_finite = sum(max(counts[position] or 0 for position in copies) for copies in blocks.copies)
        not_finite_on = replicas.of(rank for rank, count in zip(ranks, counts) if count)
    return _Whole(
        holders=blocks.holders,
        missing=blocks.missing,
        differing=[] if blocks.is_partial else _differing(ranks, digests, blocks, replicas),
        norm=norm,
        not_finite=not_finite if is_read else None,
        not_finite_on=not_finite_on,
        is_partial=blocks.is_partial,
    )


def _differing(
    ranks: list[int], digests: Sequence[str], blocks: _Blocks, replicas: _Replicas
) -> list[list[int]]:
    """For the first block whose copies differ, group its ranks by their copy, largest group first."""
    for copies in blocks.replicated:
        versions = group_ranks({ranks[each]: digests[each] for each in copies if digests[each]}, str)
        if len(versions) > 1:
            return sorted(map(replicas.of, versions.values()), key=len, reverse=True)
    return []
