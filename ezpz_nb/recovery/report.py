"""Says what recovery has copied, and names the training state that is not as an unbroken run's would be."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from ezpz_nb.protocol.ranks import by_ranks, format_ranks, group_ranks, name_ranks
from ezpz_nb.recovery.plan import Copy, Surveys, Twins, match

_MOST_GROUPS = 6
_REMEDY = "load a checkpoint, or train on knowing that."


def describe(copies: list[Copy], after: Surveys, ran: Collection[int]) -> list[str]:
    """`after` are the surveys that followed the copies."""
    everything = match(after)
    unequal = {(twins.key, twins.team) for twins in everything if twins.differ_in("digest")}
    notes = list(_copied([copy for copy in copies if (copy.twins.key, copy.twins.team) not in unequal]))
    named = [(twins, _unfinished(twins, ran)) for twins in everything]
    notes += [note for _, note in named if note]
    notes += _differences([twins for twins, note in named if not note and _is_unequal(twins)])
    notes += [note for twins in everything for note in _left_to_do(twins, ran)]
    return list(dict.fromkeys(notes))


def _listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _progress(twins: Twins, ranks: Collection[int]) -> str:
    views = {rank: view for rank, view in twins.views.items() if rank in ranks}
    texts = {
        rank: f"{view['updates']}" + " and part of another" * view["torn"] for rank, view in views.items()
    }
    return "; ".join(f"{ranks}: {text}" for ranks, text in by_ranks(texts)[:_MOST_GROUPS])


def _copied(copies: list[Copy]) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for copy in copies:
        twins, route = copy.twins, f"from rank {copy.source} to {name_ranks(copy.targets)}"
        view = twins.views[copy.source]
        if twins.role == "optimizer" and copy.revives:
            alike.setdefault(route, []).extend([view["model"] or "its model", view["name"]])
        elif twins.role == "optimizer":
            model = view["model"]
            yield (
                f"The replicas of {model} had come apart (steps of {view['name']} in this cell: "
                f"{_progress(twins, twins.views)}). Its parameters and optimizer state were copied {route}. "
                "Counters of your own may still differ."
            )
        elif twins.role != "buffers":
            alike.setdefault(route, []).append(view["name"])
    yield from (f"Copied {route}: {_listed(names)}." for route, names in alike.items())


def _unfinished(twins: Twins, ran: Collection[int]) -> str:
    """Describe an update that not all ranks have finished."""
    name, role = twins.first["name"], twins.role
    views = {rank: view for rank, view in twins.views.items() if rank in ran}
    if torn := [rank for rank, view in views.items() if view["torn"]]:
        what = views[torn[0]]["model"] or "it"
        return (
            f"An update of {name} was cut short on {name_ranks(torn)}, "
            f"so take it that {what} is half updated: {_REMEDY}"
        )
    if role in ("optimizer", "follower") and len({view["updates"] for view in views.values()}) > 1:
        return (
            f"Ranks stopped at different steps of {name} ({_progress(twins, ran)}). {_why_not_copied(twins)}"
        )
    if role == "optimizer" and twins.first["together"] and _is_partial(twins, views):
        return f"Only {name_ranks(views)} stepped {name}, so its shards are at different steps: {_REMEDY}"
    return ""


def _left_to_do(twins: Twins, ran: Collection[int]) -> Iterator[str]:
    name, views = twins.first["name"], [view for rank, view in twins.views.items() if rank in ran]
    changed = any(view["changed"] for view in views)
    if twins.role == "kept" and changed and not _is_comparable(twins):
        yield _sentence(
            f"{name} could not be compared: all ranks must give it to keep_in_sync in the same line, and its "
            "state_dict() must return what can be pickled."
        )
    if twins.role == "buffers" and changed:
        yield f"Buffers of {name}, such as running statistics, may include the batch that failed."
    for leader in sorted({view["owes"] for view in views} - {""}):
        yield _sentence(
            f"{name} has not followed the last update of {leader}. If it should have, update it once before "
            "you go on."
        )


def _is_partial(twins: Twins, ran: Collection[int]) -> bool:
    return not set(twins.views) <= set(ran) and any(twins.views[rank]["updates"] for rank in ran)


def _is_comparable(twins: Twins) -> bool:
    return len(twins.team) == 1 or (twins.is_whole and all(twins.values("digest")))


def _why_not_copied(twins: Twins) -> str:
    if twins.role == "optimizer" and twins.first["together"]:
        return f"No rank has a whole copy to mend the others from: {_REMEDY}"
    if not twins.team:
        return "It belongs to no DDP model, so nothing was copied between ranks."
    return "The ranks differed by more than this fault, so nothing was copied."


def _is_unequal(twins: Twins) -> bool:
    if not twins.differ_in("digest") or twins.role == "buffers":
        return False
    # The followers of shards, or of separate models, may be meant to differ.
    replicas = twins.leader and twins.leader.team and not twins.leader.first["together"]
    return twins.role != "follower" or bool(replicas) or not twins.differ_in("baseline")


def _differences(unequal: list[Twins]) -> Iterator[str]:
    alike: dict[tuple[str, bool], list[str]] = {}
    for twins in unequal:
        sides = group_ranks(twins.views, lambda view: view["digest"])
        listed = [*map(format_ranks, sides.values())][:_MOST_GROUPS] + ["…"] * (len(sides) > _MOST_GROUPS)
        alike.setdefault((" | ".join(listed), twins.role == "module"), []).append(twins.first["name"])
    for (ranks, is_module), names in alike.items():
        remedy = (
            "If that is not meant, make it equal and give it to ezpz.keep_in_sync."
            if is_module
            else "Recovery copies only what it knows this fault to have pulled apart. If that is not meant, "
            "load one rank's state_dict() on all."
        )
        yield f"Different between ranks ({ranks}), and left alone: {_listed(names)}. {remedy}"
