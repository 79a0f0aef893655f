"""Carries what the registry knows of saved objects over to the objects that are restored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ezpz_nb.training import parts
from ezpz_nb.training.registry import registry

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
            **{name: getattr(part, name, None) for name in _CARRIED},
        }
        for part in registry.living(parts.Part)
        if id(part.item) in references
    ]


def restore(
    records: list[dict[str, Any]], objects: Mapping[str, Mapping[int, Any]], cluster: str, is_older: bool
) -> None:
    """If the records are older than the other ranks', what they say of their latest cell is left out."""

    def item_at(reference: Sequence[Any] | None) -> Any:
        return objects.get(reference[0], {}).get(reference[1]) if reference else None

    found = [
        (record, item) for record in records if registry.on and (item := item_at(record["at"])) is not None
    ]
    added = [(record, registry.add(item, getattr(parts, record["kind"]), "")) for record, item in found]
    for record, part in added:
        vars(part).update({name: record[name] for name in _CARRIED}, sample=record["sample"])
        # Cells are numbered afresh in a new cluster, and would give other objects the same origin.
        part.origin = record["origin"] if "/" in record["origin"] else f"{cluster}/{record['origin']}"
        vars(part).update({name: registry.find(item_at(record[name])) for name in _LINKS})
        if is_older:
            part.begin_cell()
        elif record["senior"]:
            registry.note_update(part)
