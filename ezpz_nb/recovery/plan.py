"""Decides, from the ranks' surveys after a fault, what to reset, what to compare and what to copy."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ezpz_nb.protocol.collective_counts import group_of
from ezpz_nb.protocol.ranks import parse_ranks
from ezpz_nb.protocol.replies import PartView, Role, TrainingSurvey
from ezpz_nb.protocol.requests import ResetModels

Surveys = Mapping[int, TrainingSurvey]


@dataclass(frozen=True)
class Matched:
    """One part, as each of the ranks has it."""

    key: str
    views: dict[int, PartView]
    ranks: tuple[int, ...]  # those that should have it; empty if nothing ties it to other ranks
    group: str
    optimizer: Matched | None = None  # to which a scheduler, scaler or average belongs

    @property
    def first(self) -> PartView:
        return self.views[min(self.views)]

    @property
    def role(self) -> Role:
        return self.first["role"]

    @property
    def is_on_all_its_ranks(self) -> bool:
        return len(self.ranks) > 1 and set(self.ranks) == set(self.views)

    def values(self, field: str) -> list[Any]:
        return [view[field] for view in self.views.values()]  # type: ignore[literal-required]

    def on_any(self, field: str) -> bool:
        return any(self.values(field))

    def on_all(self, field: str) -> bool:
        return all(self.values(field))

    def differs_in(self, field: str) -> bool:
        return len(set(self.values(field))) > 1

    @property
    def is_at_one_step(self) -> bool:
        return not self.differs_in("updates") and not self.on_any("mid_update")


@dataclass(frozen=True)
class Copy:
    part: Matched
    source: int
    targets: list[int]
    is_for_new_ranks: bool  # all its targets have replaced dead ranks


def match(surveys: Surveys) -> list[Matched]:
    """Return every part once. Schedulers, scalers and averages come after the optimizers."""
    views_by_key: dict[str, dict[int, PartView]] = {}
    for rank, survey in sorted(surveys.items()):
        for key, view in survey["parts"].items():
            views_by_key.setdefault(key, {})[rank] = view
    matched: dict[str, Matched] = {}
    for key, views in views_by_key.items():
        first = views[min(views)]
        if first["role"] != "dependent":
            ranks = parse_ranks(first["ranks"], len(surveys)) if first["ranks"] else ()
            matched[key] = Matched(key, views, ranks, first["group"])
    dependents: list[Matched] = []
    for key in views_by_key.keys() - matched:
        dependents += _match_dependent(key, views_by_key[key], matched)
    return [*matched.values(), *sorted(dependents, key=lambda part: part.first["name"])]


def _match_dependent(
    key: str, views: dict[int, PartView], matched: Mapping[str, Matched]
) -> Iterator[Matched]:
    """It takes the ranks of its optimizer. A rank that has not used it yet does not know the optimizer."""
    optimizer_keys = sorted({view["optimizer"] for view in views.values()} & matched.keys())
    for optimizer in (matched[each] for each in optimizer_keys):
        own_views = {
            rank: view
            for rank, view in views.items()
            if rank in optimizer.views and view["optimizer"] in ("", optimizer.key)
        }
        yield Matched(key, own_views, optimizer.ranks, optimizer.group, optimizer)
    if not optimizer_keys:
        yield Matched(key, views, (), "")


def any_gradients(surveys: Surveys) -> bool:
    return any(view["gradients"] for survey in surveys.values() for view in survey["parts"].values())


def resets(surveys: Surveys, rebuilt: Collection[str] | None, has_trained: bool) -> ResetModels | None:
    """`rebuilt` names the groups that have got new backends, and is None if all have."""
    replicas, stale = [], []
    for part in match(surveys):
        is_reset = False
        # If some of its ranks lack a model, the fault came while it was made.
        if part.role == "model" and set(part.ranks) == set(part.views):
            is_reset = rebuilt is None or group_of(part.key) in rebuilt or part.on_any("mid_iteration")
        if is_reset:
            replicas.append(part.key)
        was_in_backward = is_reset and part.on_any("mid_iteration")
        has_stepped = part.role == "optimizer" and part.on_any("changed")
        if part.on_any("gradients") or was_in_backward or has_stepped:
            stale.append(part.key)
    all_others = has_trained or any(survey["mid_iteration"] for survey in surveys.values())
    return ResetModels(replicas, all_others, stale) if replicas or all_others else None


def agreed_loaders(surveys: Surveys) -> list[str]:
    """Name the loaders that are at the same position on all ranks that have them."""
    positions: dict[str, set[tuple[str, ...]]] = {}
    for survey in surveys.values():
        for name, position in survey["loaders"].items():
            positions.setdefault(name, set()).add(tuple(position))
    return [name for name, distinct in positions.items() if len(distinct) == 1]


def to_compare(surveys: Surveys, has_trained: bool) -> list[str]:
    """Choose the parts whose values are worth reading."""
    chosen = []
    for part in match(surveys):
        # A model can be updated by hand, and a scheduler's settings change with its optimizer's.
        may_have_changed = has_trained and part.role not in ("buffers", "module")
        if len(part.views) > 1 and _is_comparable(part) and (part.on_any("changed") or may_have_changed):
            chosen.append(part.key)
    return chosen


def _is_comparable(part: Matched) -> bool:
    if part.role in ("optimizer", "buffers"):
        return part.is_on_all_its_ranks and not part.first["is_sharded"]
    return part.role != "module" or not part.differs_in("structure")


def copies(surveys: Surveys, ran: Collection[int], new_ranks: Collection[int] = ()) -> list[Copy]:
    """Choose to copy what this fault has made unequal, and nothing else. `ran` has the cell's ranks."""
    chosen: list[Copy] = []
    for part in match(surveys):
        if not _can_be_copied(part, ran):
            continue
        survivors = replace(
            part, views={rank: view for rank, view in part.views.items() if rank not in new_ranks}
        )
        if not survivors.views:
            continue
        source = _source(survivors, surveys, chosen)
        has_new_ranks = len(survivors.views) < len(part.views)
        if source is None and has_new_ranks and part.role != "module" and _are_equal(survivors):
            source = min(survivors.views)
        if source is None:
            continue
        targets = [rank for rank, view in part.views.items() if _state(view) != _state(part.views[source])]
        if targets:
            chosen.append(Copy(part, source, targets, set(targets) <= set(new_ranks)))
    return chosen


def _can_be_copied(part: Matched, ran: Collection[int]) -> bool:
    if part.role == "model":  # its parameters are copied with its optimizer
        return False
    all_ran_the_cell = part.is_on_all_its_ranks and set(part.ranks) <= set(ran)
    return all_ran_the_cell and not part.differs_in("structure") and part.on_all("digest")


def _state(view: PartView) -> tuple[str, int, bool]:
    return view["digest"], view["updates"], view["mid_update"]


def _are_equal(part: Matched) -> bool:
    return part.is_at_one_step and not part.differs_in("digest")


def _source(part: Matched, surveys: Surveys, chosen: list[Copy]) -> int | None:
    """Choose the rank to copy from, if the ranks differ by no more than this fault explains."""
    if part.role == "buffers":  # the model has broadcast its first rank's in this cell, and will again
        return min(part.views) if part.on_all("changed") else None
    if part.differs_in("baseline") or not part.first["baseline"]:
        return None
    if part.role == "synced":
        return _furthest_rank(part, surveys)

    finished = [rank for rank, view in part.views.items() if not view["mid_update"]]
    if part.is_at_one_step or not finished:
        return None
    source = max(sorted(finished), key=lambda rank: part.views[rank]["updates"])
    lags = {part.views[source]["updates"] - view["updates"] for view in part.views.values()}
    # Ranks that wait for each other in every iteration cannot be more than one iteration apart.
    if not lags <= {0, 1, _updates_per_iteration(part, source)}:
        return None
    if part.optimizer:
        optimizer_is_copied = any(copy.part is part.optimizer for copy in chosen)
        return source if part.optimizer.is_at_one_step or optimizer_is_copied else None
    return source if _were_equal(part, source) else None


def _updates_per_iteration(part: Matched, rank: int) -> int:
    """This can be more than one: Accelerate steps a scheduler once for each rank."""
    updates = part.views[rank]["updates"]
    optimizer_steps = part.optimizer.views[rank]["updates"] if part.optimizer else 0
    if optimizer_steps and updates % optimizer_steps == 0:
        return updates // optimizer_steps
    return 1


def _were_equal(optimizer: Matched, source: int) -> bool:
    """Whether each replica had, after its last whole step, the values that the source had after that step."""
    ahead = optimizer.views[source]
    source_before, source_now = ahead["samples"]
    for view in optimizer.views.values():
        before, now = view["samples"]
        own = before if view["mid_update"] else now
        expected = source_now if view["updates"] == ahead["updates"] else source_before
        if own != expected:
            return False
    return True


def _furthest_rank(synced: Matched, surveys: Surveys) -> int | None:
    """An object of the user's has no count of updates, so the other parts tell which rank got furthest."""
    common_keys = set.intersection(*(set(surveys[rank]["parts"]) for rank in synced.views))

    def progress(rank: int) -> tuple[int, bool, bool]:
        updates = sum(surveys[rank]["parts"][key]["updates"] for key in common_keys)
        return updates, not surveys[rank]["raised"], synced.views[rank]["changed"]

    def is_mid_update(rank: int) -> bool:
        return any(view["mid_update"] for view in surveys[rank]["parts"].values())

    return max((rank for rank in sorted(synced.views) if not is_mid_update(rank)), key=progress, default=None)
