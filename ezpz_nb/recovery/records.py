"""Carries what the registry knows about saved objects over to the objects that are restored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ezpz_nb import frameworks
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.registry import registry

Record = dict[str, Any]

# The keys of a record are part of the snapshot format. These tables give a part's attribute for each.
_VALUES = {
    "updates": "updates",
    "updates_before": "updates_before_cell",
    "torn": "mid_update",
    "baseline": "baseline",
    "led": "optimizer_steps_at_last_update",
    "pace": "optimizer_steps_per_update",
    "born": "cell",
    "steps_with_all": "steps_with_all_ranks",
}
_SINCE_VERSION_3 = ("updates_given", "was_copied")
_LINKS = {"leader": "optimizer", "inside": "outer", "timed_by": "paced_by"}
# The part of a model follows from the model's framework, whatever its record says.
_KINDS: dict[str, type[parts.Part]] = {
    "Optimizer": parts.Optimizer,
    "Scheduler": parts.Scheduler,
    "Scaler": parts.Scaler,
    "Average": parts.Average,
    "Kept": parts.Synced,
}


def describe(references: Mapping[int, Sequence[Any]]) -> list[Record]:
    """`references` says, by id, where each saved object is. The result can be written as JSON."""
    kind_names = {kind: name for name, kind in _KINDS.items()}
    records = []
    for part in registry.living(parts.Part):
        if id(part.item) not in references or isinstance(part, parts.UnwrappedReplica):
            continue
        record = {
            "at": references[id(part.item)],
            "kind": kind_names.get(type(part), "Model"),
            "origin": part.origin,
            "senior": part is registry.main_optimizer,
            "sample": part.sample_digest() if isinstance(part, parts.Optimizer) else "",
            "order": part.adapter.gradient_order() if isinstance(part, parts.Replica) else None,
        }
        for key, attribute in _VALUES.items():
            record[key] = getattr(part, attribute, None)
        record.update({name: getattr(part, name) for name in _SINCE_VERSION_3})
        for key, attribute in _LINKS.items():
            other = getattr(part, attribute)
            record[key] = references.get(id(other.item)) if other else None
        records.append(record)
    return records


def restore(
    records: list[Record],
    objects: Mapping[str, Mapping[int, Any]],
    cluster: str,
    is_older: bool,
    records_of_rank: Callable[[int], list[Record]],
) -> None:
    """If the records are older than the other ranks', what they say of the latest cell is left out."""
    if not registry.on:
        return

    def origin_of(record: Record) -> str:
        # A new cluster numbers its cells afresh, and would give other objects the same origins.
        return record["origin"] if "/" in record["origin"] else f"{cluster}/{record['origin']}"

    def item_at(reference: Sequence[Any] | None) -> Any:
        return objects.get(reference[0], {}).get(reference[1]) if reference else None

    added = []
    for record in records:
        item = item_at(record["at"])
        if item is not None and (kind := _kind_of(record, item)):
            added.append((record, registry.add(item, kind, "")))
    for record, part in added:
        vars(part).update({attribute: record[key] for key, attribute in _VALUES.items()})
        vars(part).update(
            {attribute: registry.find(item_at(record[key])) for key, attribute in _LINKS.items()}
        )
        vars(part).update({name: record[name] for name in _SINCE_VERSION_3 if name in record})
        vars(part).update(origin=origin_of(record), sample=record["sample"])
        if is_older:
            part.begin_cell()
        elif record["senior"]:
            registry.note_update(part)
        if isinstance(part, parts.Replica):  # all replicas take the order of their first rank
            on_first_rank = records_of_rank(min(part.adapter.ranks()))
            order = next((each["order"] for each in on_first_rank if origin_of(each) == part.origin), None)
            if order:
                part.adapter.set_gradient_order(order)


def counts_of(item: Any) -> dict[str, int] | None:
    """Return how often an object has been updated, for one that is going to take over its state."""
    part = registry.find(item)
    return {name: getattr(part, name) for name in parts.COUNTS} if part else None


def set_counts(item: Any, counts: Mapping[str, int] | None) -> None:
    if counts and (part := registry.find(item)):
        vars(part).update(counts)
        part.begin_cell()


def _kind_of(record: Record, item: Any) -> type[parts.Part] | None:
    if record["kind"] in _KINDS:
        return _KINDS[record["kind"]]
    adapter = frameworks.model_of(item)
    return parts.class_for_model(type(adapter)) if adapter else None
