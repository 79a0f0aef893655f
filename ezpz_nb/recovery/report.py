"""Says what recovery has copied, and names the training state that is not as an unbroken run's would be."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from ezpz_nb.protocol.ranks import by_ranks, format_ranks, group_ranks, name_ranks
from ezpz_nb.recovery.plan import Copy, Matched, Surveys, match

_MOST_GROUPS = 6
_REMEDY = "load a checkpoint, or train on knowing that."


def describe(copies: list[Copy], after: Surveys, ran: Collection[int]) -> list[str]:
    """`after` has the surveys that followed the copies."""
    parts = match(after)
    unequal = {(part.key, part.ranks) for part in parts if part.differs_in("digest")}
    notes = list(
        _describe_copies([copy for copy in copies if (copy.part.key, copy.part.ranks) not in unequal])
    )
    unexplained = []
    for part in parts:
        if note := _describe_unfinished_update(part, ran):
            notes.append(note)
        elif _should_be_equal_but_is_not(part):
            unexplained.append(part)
    notes += _describe_differences(unexplained)
    for part in parts:
        notes += _describe_what_is_left(part, ran)
    return list(dict.fromkeys(notes))


def _listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _describe_steps(part: Matched, ranks: Collection[int]) -> str:
    texts = {}
    for rank, view in part.views.items():
        if rank in ranks:
            texts[rank] = (
                f"{view['updates']} and part of another" if view["mid_update"] else str(view["updates"])
            )
    return "; ".join(f"{who}: {text}" for who, text in by_ranks(texts)[:_MOST_GROUPS])


def _describe_copies(copies: list[Copy]) -> Iterator[str]:
    names_by_route: dict[str, list[str]] = {}
    for copy in copies:
        part, route = copy.part, f"from rank {copy.source} to {name_ranks(copy.targets)}"
        view = part.views[copy.source]
        if part.role == "optimizer" and copy.is_for_new_ranks:
            names_by_route.setdefault(route, []).extend([view["model"] or "its model", view["name"]])
        elif part.role == "optimizer":
            yield (
                f"The replicas of {view['model']} had come apart (steps of {view['name']} in this cell: "
                f"{_describe_steps(part, part.views)}). Its parameters and optimizer state were copied "
                f"{route}. Counters of your own may still differ."
            )
        elif part.role != "buffers":
            names_by_route.setdefault(route, []).append(view["name"])
    for route, names in names_by_route.items():
        yield f"Copied {route}: {_listed(names)}."


def _describe_unfinished_update(part: Matched, ran: Collection[int]) -> str:
    name = part.first["name"]
    views = {rank: view for rank, view in part.views.items() if rank in ran}
    if interrupted := [rank for rank, view in views.items() if view["mid_update"]]:
        what = views[interrupted[0]]["model"] or "it"
        return (
            f"An update of {name} was cut short on {name_ranks(interrupted)}, "
            f"so take it that {what} is half updated: {_REMEDY}"
        )
    steps = {view["updates"] for view in views.values()}
    if part.role in ("optimizer", "dependent") and len(steps) > 1:
        where = _describe_steps(part, ran)
        return f"Ranks stopped at different steps of {name} ({where}). {_why_not_copied(part)}"
    only_some_ranks_stepped = any(steps) and len(views) < len(part.views)
    if part.role == "optimizer" and part.first["is_sharded"] and only_some_ranks_stepped:
        return f"Only {name_ranks(views)} stepped {name}, so its shards are at different steps: {_REMEDY}"
    return ""


def _why_not_copied(part: Matched) -> str:
    if part.role == "optimizer" and part.first["is_sharded"]:
        return f"No rank has a whole copy to mend the others from: {_REMEDY}"
    if not part.ranks:
        return "It belongs to no DDP model, so nothing was copied between ranks."
    return "The ranks differed by more than this fault, so nothing was copied."


def _describe_what_is_left(part: Matched, ran: Collection[int]) -> Iterator[str]:
    name = part.first["name"]
    views = [view for rank, view in part.views.items() if rank in ran]
    has_changed = any(view["changed"] for view in views)
    was_compared = len(part.ranks) == 1 or (part.is_on_all_its_ranks and part.on_all("digest"))
    if part.role == "synced" and has_changed and not was_compared:
        yield _sentence(
            f"{name} could not be compared: all ranks must give it to keep_in_sync in the same line, and its "
            "state_dict() must return what can be pickled."
        )
    if part.role == "buffers" and has_changed:
        yield f"Buffers of {name}, such as running statistics, may include the batch that failed."
    for optimizer in sorted({view["behind"] for view in views} - {""}):
        yield _sentence(
            f"{name} has not followed the last update of {optimizer}. If it should have, update it once "
            "before you go on."
        )


def _should_be_equal_but_is_not(part: Matched) -> bool:
    if not part.differs_in("digest") or part.role == "buffers":
        return False
    if part.role != "dependent":
        return True
    if part.optimizer and part.optimizer.ranks and not part.optimizer.first["is_sharded"]:
        return True
    # The scheduler of a shard, or of a rank's own model, may be meant to differ if it did so before the cell.
    return not part.differs_in("baseline")


def _describe_differences(unequal: list[Matched]) -> Iterator[str]:
    names_by_case: dict[tuple[str, bool], list[str]] = {}
    for part in unequal:
        sides = [
            format_ranks(ranks) for ranks in group_ranks(part.views, lambda view: view["digest"]).values()
        ]
        if len(sides) > _MOST_GROUPS:
            sides[_MOST_GROUPS:] = ["…"]
        names_by_case.setdefault((" | ".join(sides), part.role == "module"), []).append(part.first["name"])
    for (ranks, is_plain_module), names in names_by_case.items():
        if is_plain_module:
            remedy = "If that is not meant, make it equal and give it to ezpz.keep_in_sync."
        else:
            remedy = (
                "Recovery copies only what it knows this fault to have pulled apart. If that is not meant, "
                "load one rank's state_dict() on all."
            )
        yield f"Different between ranks ({ranks}), and left alone: {_listed(names)}. {remedy}"
