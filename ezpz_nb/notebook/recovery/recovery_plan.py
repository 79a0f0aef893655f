"""Decides, from the ranks' surveys after a fault, which models to reset and which replica to copy."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ezpz_nb.notebook.recovery.hangs import by_ranks
from ezpz_nb.protocol.collective_counts import group_of
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import Progress, TrainingSurvey

View = TypeVar("View", bound=Progress)  # one object, as one rank has it


@dataclass
class RecoveryPlan:
    resets: list[str] = field(default_factory=list)
    copies: list[tuple[str, int, list[str]]] = field(default_factory=list)  # model, source rank, parts
    notes: list[str] = field(default_factory=list)


def _across_ranks(by_rank: Mapping[int, Mapping[str, View]]) -> dict[str, dict[int, View]]:
    objects: dict[str, dict[int, View]] = {}
    for rank, own in sorted(by_rank.items()):
        for key, view in own.items():
            objects.setdefault(key, {})[rank] = view
    return objects


def _progress(views: Mapping[int, Progress]) -> str:
    texts = {rank: f"{view['steps']}" + " and part of another" * view["torn"] for rank, view in views.items()}
    return "; ".join(f"{ranks}: {text}" for ranks, text in by_ranks(texts)[:6])


def _source(views: Mapping[int, Progress]) -> int:
    return min(views, key=lambda rank: (views[rank]["torn"], -views[rank]["steps"], rank))


def decide(
    surveys: Mapping[int, TrainingSurvey], rebuilt: Collection[str] | None, ran: Collection[int]
) -> RecoveryPlan:
    """`rebuilt` names the groups with new backends (None for all); `ran`, the ranks that ran the cell."""
    plan = RecoveryPlan()
    for key, views in _across_ranks({rank: each["models"] for rank, each in surveys.items()}).items():
        first = next(iter(views.values()))
        if len(views) < first["size"]:  # its construction was cut short
            continue
        if rebuilt is None or group_of(key) in rebuilt or any(view["in_backward"] for view in views.values()):
            plan.resets.append(key)
        parts = [name for name in first["digests"] if all(name in view["digests"] for view in views.values())]
        if any(view["digests"][name] != first["digests"][name] for view in views.values() for name in parts):
            source = _source(views)
            plan.copies.append((key, source, parts))
            plan.notes.append(
                f"The replicas of {first['name']} had come apart (optimizer steps in this cell: "
                f"{_progress(views)}). Parameters, optimizer and scheduler state were copied from rank "
                f"{source} to {name_ranks(set(views) - {source})}. Counters of your own may still differ."
            )
    optimizers = {rank: each["optimizers"] for rank, each in surveys.items() if rank in ran}
    for twins in _across_ranks(optimizers).values():
        if len({(view["steps"], view["torn"]) for view in twins.values()}) > 1:
            one = next(iter(twins.values()))
            outcome = (
                "Its model is sharded, so no rank has a whole copy to mend the others from: training can go "
                "on with some shards a step ahead, or load a checkpoint."
                if one["sharded"]
                else "It does not train a DDP model, so nothing was copied between ranks."
            )
            plan.notes.append(
                f"Ranks stopped at different steps of {one['name']} ({_progress(twins)}). {outcome}"
            )
    return plan
