"""Carries what the registry knows of saved objects over to the objects that are restored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ezpz_nb.compat import ddp
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.registry import registry

_CARRIED = ("updates", "updates_before", "torn", "baseline", "led", "pace", "born", "steps_with_all")
_LINKS = ("leader", "inside", "timed_by")


def describe(references: Mapping[int, Sequence[Any]]) -> list[dict[str, Any]]:
    """`references` say, by id, where each saved object is. The result is for JSON."""
    return [
        {
            "at": references[id(part.item)],
            "kind": type(part).__name__,
            "origin": part.origin,
            **{name: (other := getattr(part, name)) and references.get(id(other.item)) for name in _LINKS},
            "senior": part is registry.senior,
            "sample": part.sample_digest() if isinstance(part, parts.Optimizer) else "",
            "order": ddp.gradient_order(part.item) if isinstance(part, parts.Replicated) else None,
            **{name: getattr(part, name, None) for name in _CARRIED},
        }
        for part in registry.living(parts.Part)
        if id(part.item) in references
    ]


def restore(
    records: list[dict[str, Any]],
    objects: Mapping[str, Mapping[int, Any]],
    cluster: str,
    is_older: bool,
    records_of: Callable[[int], list[dict[str, Any]]],
) -> None:
    """`records_of` reads another rank's. Of records older than theirs, the latest cell is left out."""

    def origin_of(record: dict[str, Any]) -> str:
        # Cells are numbered afresh in a new cluster, and would give other objects the same origin.
        return record["origin"] if "/" in record["origin"] else f"{cluster}/{record['origin']}"

    def item_at(reference: Sequence[Any] | None) -> Any:
        return objects.get(reference[0], {}).get(reference[1]) if reference else None

    found = [
        (record, item) for record in records if registry.on and (item := item_at(record["at"])) is not None
    ]
    added = [(record, registry.add(item, getattr(parts, record["kind"]), "")) for record, item in found]
    for record, part in added:
        vars(part).update({name: record[name] for name in _CARRIED}, sample=record["sample"])
        part.origin = origin_of(record)
        vars(part).update({name: registry.find(item_at(record[name])) for name in _LINKS})
        if is_older:
            part.begin_cell()
        elif record["senior"]:
            registry.note_update(part)
        if isinstance(part, parts.Replicated):  # all take their first rank's order, as DDP itself does
            twins = (each for each in records_of(min(part.members())) if origin_of(each) == part.origin)
            if order := next(twins, {}).get("order"):
                ddp.set_order(part.item, order)
