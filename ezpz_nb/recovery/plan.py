"""Decides, from the ranks' surveys after a fault, what to reset, what to compare and what to copy."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ezpz_nb.protocol.collective_counts import group_of
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.protocol.replies import PartView, TrainingSurvey
from ezpz_nb.protocol.requests import ResetModels

Surveys = Mapping[int, TrainingSurvey]


@dataclass(frozen=True)
class Twins:
    """One object, as each rank has it."""

    key: str
    views: dict[int, PartView]
    team: tuple[int, ...]  # the ranks that should have it; empty if nothing ties them together
    group: str
    leader: Twins | None = None

    @property
    def first(self) -> PartView:
        return self.views[min(self.views)]

    @property
    def role(self) -> str:
        return self.first["role"]

    @property
    def is_whole(self) -> bool:
        return len(self.team) > 1 and set(self.team) == set(self.views)

    def values(self, field: str) -> list[Any]:
        return [view[field] for view in self.views.values()]  # type: ignore[literal-required]

    def differ_in(self, field: str) -> bool:
        return len(set(self.values(field))) > 1

    def furthest(self) -> int:
        return min(
            self.views, key=lambda rank: (self.views[rank]["torn"], -self.views[rank]["updates"], rank)
        )


@dataclass(frozen=True)
class Copy:
    twins: Twins
    source: int
    targets: list[int]
    revives: bool  # its targets are all new ranks, in place of dead ones


def match(surveys: Surveys) -> list[Twins]:
    """Return every object once, with each follower after its optimizer."""
    by_key: dict[str, dict[int, PartView]] = {}
    for rank, survey in sorted(surveys.items()):
        for key, view in survey["parts"].items():
            by_key.setdefault(key, {})[rank] = view
    matched: dict[str, Twins] = {}
    for key, views in by_key.items():
        first = views[min(views)]
        if first["role"] != "follower":
            team = parse_ranks(first["team"], len(surveys)) if first["team"] else ()
            matched[key] = Twins(key, views, team, first["group"])
    followers = [twins for key in by_key.keys() - matched for twins in _follow(key, by_key[key], matched)]
    return [*matched.values(), *sorted(followers, key=lambda twins: twins.first["name"])]


def _follow(key: str, views: dict[int, PartView], matched: Mapping[str, Twins]) -> Iterator[Twins]:
    # A rank that has not used its follower yet does not know the optimizer.
    leaders = [matched[name] for name in sorted({view["leader"] for view in views.values()} & matched.keys())]
    for leader in leaders:
        own = {
            r: view for r, view in views.items() if r in leader.views and view["leader"] in ("", leader.key)
        }
        yield Twins(key, own, leader.team, leader.group, leader)
    if not leaders:
        yield Twins(key, views, (), "")


def any_gradients(surveys: Surveys) -> bool:
    return any(view["gradients"] for survey in surveys.values() for view in survey["parts"].values())


def resets(surveys: Surveys, rebuilt: Collection[str] | None, touched: bool) -> ResetModels | None:
    """`rebuilt` names the groups with new backends, and is None for all."""
    everything = match(surveys)
    keys = [
        twins.key
        for twins in everything
        if twins.role == "model"
        and set(twins.team) == set(twins.views)  # or else its construction was cut short
        and (rebuilt is None or group_of(twins.key) in rebuilt or any(twins.values("mid_iteration")))
    ]
    stale = [
        twins.key
        for twins in everything
        if any(twins.values("gradients"))
        or twins.key in keys
        and any(twins.values("mid_iteration"))
        or (twins.role == "optimizer" and any(twins.values("changed")))
    ]
    all_others = touched or any(survey["mid_iteration"] for survey in surveys.values())
    return ResetModels(keys, all_others, stale) if keys or all_others else None


def agreed_loaders(surveys: Surveys) -> list[str]:
    """Name the loaders that stand at the same place on all ranks that have them."""
    places: dict[str, set[tuple[str, ...]]] = {}
    for survey in surveys.values():
        for name, positions in survey["loaders"].items():
            places.setdefault(name, set()).add(tuple(positions))
    return [name for name, distinct in places.items() if len(distinct) == 1]


def to_compare(surveys: Surveys, touched: bool) -> list[str]:
    """Choose the parts whose values are worth reading."""
    return [
        twins.key
        for twins in match(surveys)
        if len(twins.views) > 1
        and _is_comparable(twins)
        and (any(twins.values("changed")) or _may_drift(twins, touched))
    ]


def _is_comparable(twins: Twins) -> bool:
    if twins.role in ("optimizer", "buffers"):
        return twins.is_whole and not twins.first["together"]
    return twins.role != "module" or not twins.differ_in("structure")


def _may_drift(twins: Twins, touched: bool) -> bool:
    # A model can be updated by hand, and a follower's settings change with its optimizer's.
    return touched and twins.role in ("model", "optimizer", "follower", "kept")


def copies(surveys: Surveys, ran: Collection[int], revived: Collection[int] = ()) -> list[Copy]:
    """Choose to copy what this fault has pulled apart, and nothing else. `ran` are the cell's ranks."""
    chosen: list[Copy] = []
    for twins in match(surveys):
        sound = twins.is_whole and set(twins.team) <= set(ran) and not twins.differ_in("structure")
        if not sound or not all(twins.values("digest")) or twins.role == "model":
            continue
        survivors = replace(twins, views={r: view for r, view in twins.views.items() if r not in revived})
        source = _source(survivors, surveys, chosen) if survivors.views else None
        if source is None and len(survivors.views) < len(twins.views) and twins.role != "module":
            level = len(set(map(_place, survivors.views.values()))) == 1 and not any(survivors.values("torn"))
            source = min(survivors.views) if level else None
        if source is None:
            continue
        wanted = _place(twins.views[source])
        if targets := [rank for rank, view in twins.views.items() if _place(view) != wanted]:
            chosen.append(Copy(twins, source, targets, set(targets) <= set(revived)))
    return chosen


def _place(view: PartView) -> tuple[str, int, bool]:
    return view["digest"], view["updates"], view["torn"]


def _source(twins: Twins, surveys: Surveys, chosen: list[Copy]) -> int | None:
    if twins.role == "buffers":  # DDP has broadcast these in this cell, and will again
        return min(twins.views) if all(twins.values("changed")) else None
    if twins.differ_in("baseline") or not twins.first["baseline"]:
        return None
    if twins.role == "kept":
        return _furthest_rank(twins, surveys)
    source = twins.furthest()
    lags = {twins.views[source]["updates"] - view["updates"] for view in twins.views.values()}
    # Ranks that wait for each other in every iteration cannot be further apart.
    close = lags <= {0, 1, _updates_an_iteration(twins, source)}
    if twins.views[source]["torn"] or not close or (lags == {0} and not any(twins.values("torn"))):
        return None
    if twins.leader:
        level = not twins.leader.differ_in("updates") and not any(twins.leader.values("torn"))
        return source if level or any(copy.twins is twins.leader for copy in chosen) else None
    return source if _were_equal(twins, source) else None


def _updates_an_iteration(twins: Twins, rank: int) -> int:
    """Accelerate steps a scheduler once for each rank."""
    led = twins.leader.views[rank]["updates"] if twins.leader else 0
    return twins.views[rank]["updates"] // led if led and not twins.views[rank]["updates"] % led else 1


def _were_equal(optimizers: Twins, source: int) -> bool:
    """Whether the replicas were equal up to the last update, and had not gone their own ways in the cell."""
    ahead = optimizers.views[source]
    before, now = ahead["samples"]
    return all(
        view["samples"][0 if view["torn"] else 1] == (now if view["updates"] == ahead["updates"] else before)
        for view in optimizers.views.values()
    )


def _furthest_rank(kept: Twins, surveys: Surveys) -> int | None:
    def progress(rank: int) -> tuple[bool, int, bool, bool, int]:
        views = surveys[rank]["parts"]
        shared = [views[key] for key in common]
        torn, updates = any(view["torn"] for view in views.values()), sum(view["updates"] for view in shared)
        return not torn, updates, not surveys[rank]["raised"], kept.views[rank]["changed"], -rank

    common = set.intersection(*(set(surveys[rank]["parts"]) for rank in kept.views))
    return source if progress(source := max(kept.views, key=progress))[0] else None
