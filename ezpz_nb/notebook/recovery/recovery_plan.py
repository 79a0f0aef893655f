"""Decides, from the ranks' surveys after a fault, which models to reset and which replica to copy."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ezpz_nb.notebook.recovery.hangs import by_ranks
from ezpz_nb.protocol.collective_counts import group_of
from ezpz_nb.protocol.ranks import name_ranks

Views = dict[int, dict[str, Any]]  # one object, as each rank has it


@dataclass
class Remedy:
    resets: list[str] = field(default_factory=list)
    copies: list[tuple[str, int, list[str]]] = field(default_factory=list)  # model, source rank, parts
    notes: list[str] = field(default_factory=list)


def _across_ranks(surveys: Mapping[int, Any], section: str) -> dict[str, Views]:
    objects: dict[str, Views] = {}
    for rank, survey in sorted(surveys.items()):
        for key, view in survey[section].items():
            objects.setdefault(key, {})[rank] = view
    return objects


def _progress(views: Views) -> str:
    texts = {rank: f"{view['steps']}" + " and part of another" * view["torn"] for rank, view in views.items()}
    return "; ".join(f"{ranks}: {text}" for ranks, text in by_ranks(texts)[:6])


def _source(views: Views) -> int:
    return min(views, key=lambda rank: (views[rank]["torn"], -views[rank]["steps"], rank))


def decide(surveys: Mapping[int, Any], rebuilt: Collection[str] | None, ran: Collection[int]) -> Remedy:
    """`rebuilt` names the groups with new backends (None for all); `ran`, the ranks that ran the cell."""
    remedy = Remedy()
    for key, views in _across_ranks(surveys, "models").items():
        first = next(iter(views.values()))
        if len(views) < first["size"]:  # its construction was cut short
            continue
        if rebuilt is None or group_of(key) in rebuilt or any(view["in_backward"] for view in views.values()):
            remedy.resets.append(key)
        parts = [name for name in first["digests"] if all(name in view["digests"] for view in views.values())]
        if any(view["digests"][name] != first["digests"][name] for view in views.values() for name in parts):
            source = _source(views)
            remedy.copies.append((key, source, parts))
            remedy.notes.append(
                f"The replicas of {first['name']} had come apart (optimizer steps in this cell: "
                f"{_progress(views)}). Parameters, optimizer and scheduler state were copied from rank "
                f"{source} to {name_ranks(set(views) - {source})}. Counters of your own may still differ."
            )
    for views in _across_ranks(surveys, "optimizers").values():
        views = {rank: view for rank, view in views.items() if rank in ran}
        if len({(view["steps"], view["torn"]) for view in views.values()}) > 1:
            first = next(iter(views.values()))
            outcome = (
                "Its model is sharded, so no rank has a whole copy to mend the others from: training can go "
                "on with some shards a step ahead, or load a checkpoint."
                if first["sharded"]
                else "It does not train a DDP model, so nothing was copied between ranks."
            )
            remedy.notes.append(
                f"Ranks stopped at different steps of {first['name']} ({_progress(views)}). {outcome}"
            )
    return remedy
