"""Lists the points from which this rank could go on, once its cell has been cut off or is being held.

There are two kinds. The program can go back to a mark, as long as no update has come since. Or it can run the
statement that failed again, if that has had no effect yet. The kernel chooses one point for each rank, so
that all have begun the same collectives.
"""

from __future__ import annotations

import ast
import copy
import dis
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ezpz_nb import frameworks
from ezpz_nb.compat import autograd
from ezpz_nb.dist import randomness
from ezpz_nb.dist.devices import own_device
from ezpz_nb.frameworks.lookup import untracked_models
from ezpz_nb.history.rewinding import RunsPosition
from ezpz_nb.loops import frames, marks, names, sources, undoing
from ezpz_nb.loops.frames import Entry
from ezpz_nb.loops.iterators import Fetched, Position
from ezpz_nb.loops.marks import Fetch, Loop, Mark
from ezpz_nb.loops.notes import Note
from ezpz_nb.loops.points import Point, SavedFrame, SavedLoop
from ezpz_nb.loops.sites import TrainerSite
from ezpz_nb.loops.sources import Place
from ezpz_nb.loops.tracker import tracker
from ezpz_nb.loops.undoing import StateChange, ValuesChange
from ezpz_nb.loops.watching import Irreversible, Record, owner_of
from ezpz_nb.protocol.replies import PointOffer
from ezpz_nb.recovery import parts
from ezpz_nb.recovery.registry import registry

_C10D = "distributed_c10d.py"


@dataclass
class Choice:
    point: Point
    counts: dict[str, int] | None  # None if the rank was waiting in a collective that some rank never began
    must_not_have_advanced: bool = False  # the ranks must have finished no collective since those counts
    is_in_ended_loop: bool = False
    live_frames: list[FrameType] = field(default_factory=list)
    # Each takes back a fetch that raised. They end workers, so they wait until the point is used.
    repairs: list[Callable[[], None]] = field(default_factory=list)

    def offer(self) -> PointOffer:
        point = self.point
        place = point.frames[-1].place.describe() if point.frames else ""
        return {
            "counts": self.counts,
            "must_not_have_advanced": self.must_not_have_advanced,
            "place": place,
            "iterations": [loop.iterations for loop in point.loops],
        }

    def take(self) -> None:
        """Do the slow part, now that this one has been chosen."""
        for saved, frame in zip(self.point.frames, self.live_frames):
            cells = frames.cells_of(frame) if frames.is_function(frame) else {}
            saved.variables.update(cells)
            saved.cells = set(cells)
        self.live_frames = []


def at_end() -> Choice:
    """For a rank that has finished the cell."""
    return Choice(Point([], metrics=RunsPosition.at(None)), tracker.surroundings.counts())


def while_running(is_held: bool) -> tuple[list[Choice], str]:
    """For a rank that is held, or stuck. Return the choices, and why there are no better ones."""
    return _from_marks(tracker.stack, None, is_held)


def after_error(error: BaseException, stack: Sequence[Entry], is_stop: bool) -> tuple[list[Choice], str]:
    """`stack` is the error's traceback, from the cell's own frame on."""
    if cut_short := [part for part in registry.living(parts.Part) if part.mid_update]:
        return [], f"an update of the {type(cut_short[0].item).__name__} was cut short"
    found, problem = _from_marks(tracker.unwound, error, is_held=False)
    try:
        again = _from_statement(stack, is_stop)
    except Irreversible as why:
        return found, problem or str(why)
    if again.point.loops and any(map(_has_cleaned_up, again.point.frames)):
        return [*found, again], problem  # a mark also undoes what a `finally` or the end of a `with` has done
    # A mark in a loop that has ended would repeat more than the statement does.
    return sorted([*found, again], key=lambda each: each.is_in_ended_loop), problem


def _has_cleaned_up(frame: SavedFrame) -> bool:
    return any(
        isinstance(node, ast.With) or getattr(node, "finalbody", None) for node in frame.place.nodes[:-1]
    )


# Going back to a mark


def _from_marks(
    open_loops: list[Loop], error: BaseException | None, is_held: bool
) -> tuple[list[Choice], str]:
    found = []
    problem = ""
    for mark in reversed(list(tracker.marks)):
        try:
            with autograd.unwatched():
                choice = _from_mark(mark, open_loops, error, is_held)
        except Irreversible as why:
            problem = problem or str(why)
        else:
            choice.is_in_ended_loop = mark.loops[-1] not in open_loops
            found.append(choice)
    return found, problem


def _from_mark(mark: Mark, open_loops: list[Loop], error: BaseException | None, is_held: bool) -> Choice:
    loop = mark.loops[-1]
    live = [*(frame for frame, _ in loop.callers), loop.frame]
    saved = _saved_frames([*loop.callers, (loop.frame, loop.site.place)])
    for frame, at_mark in zip(saved, mark.variables):
        missing = undoing.Missing
        frame.at_mark = {
            name: each for name, each in at_mark.items() if frame.variables.get(name, missing) is not each
        }
    saved[-1].temporaries = set(loop.site.temporaries) if mark.is_left else set()
    if mark.has_graph and is_held:
        raise Irreversible("a forward pass was waiting for its backward pass")
    _require_gradients_to_survive(mark.has_gradients and tracker.has_gradients)
    point = Point(
        saved,
        [_saved_loop(each) for each in mark.loops],
        is_at_top=True,
        is_at_mark=True,
        changes=[*mark.record.changes_since(), *_orders_learned_since(mark)],
        random=mark.random,
        metrics=RunsPosition.at(mark.runs),
        needs_gradients=mark.has_gradients,
        drops_gradients=mark.backward_passes != tracker.backward_passes,
        repeated=_describe_iteration(mark, loop in open_loops) if mark.is_left and not mark.trainer else "",
        kept_in_sync=[] if is_held else _own_copies(),
    )
    choice = Choice(point, mark.counts, live_frames=live)
    for each, saved_loop in zip(mark.loops, point.loops):
        fetches = [fetch for fetch in mark.fetches if fetch.loop is each]
        saved_loop.fetched = [*map(_fetched, fetches)]
        if each.iterations is not None and each is not loop:
            saved_loop.iterations = each.iterations - len(fetches)
        if each.fetch and each in open_loops:
            _plan_to_fetch_again(choice, each.fetch, saved_loop, is_running=error is None)
    point.loops[-1].iterations = mark.iterations
    if mark.trainer:  # its own loop begins anew, and it logs no step twice
        point.trainer = mark.trainer
        point.repeated = mark.trainer.describe(mark.is_left)
        point.is_at_top = False
        point.loops.pop()
        point.metrics = RunsPosition.at(None)
    by_iterator: dict[int, tuple[Any, list[Fetched]]] = {}
    for fetch in (each for each in mark.fetches if each.loop is None):
        _, items = by_iterator.setdefault(id(fetch.iterator), (fetch.iterator, []))
        if fetch.error is not None and _has_led_to(fetch.error, error):
            _plan_to_fetch_again(choice, fetch, None, is_running=False)
        else:
            items.append(_fetched(fetch))
    for key, (iterator, waiting) in tracker.to_repeat.items():
        by_iterator.setdefault(key, (iterator, []))[1].extend(waiting)
    point.for_next = [entry for entry in by_iterator.values() if entry[1]]
    return choice


def _orders_learned_since(mark: Mark) -> list[undoing.Change]:
    replicas = [] if mark.trainer else registry.living(parts.Replica)
    learners = (each for each in replicas if each.order_learned_in > mark.backward_passes)
    return [undoing.OrderChange(each.item, None, None) for each in learners]


def _has_led_to(cause: BaseException, error: BaseException | None) -> bool:
    for _ in range(16):
        if error is None or error is cause:
            return error is not None and not isinstance(cause, StopIteration)
        error = error.__cause__ or error.__context__
    return False


def _fetched(fetch: Fetch) -> Fetched:
    to_item = fetch.item_record.changes_since() if fetch.item_record else []
    changes = fetch.before.changes_until(fetch.after) if fetch.before and fetch.after else []
    # To write a buffer's own values into it again would spoil a graph that waits for its backward pass.
    changes = [each for each in changes if not (type(each) is ValuesChange and each.before.equal(each.after))]
    error = None
    if fetch.error is not None:  # a copy has no traceback, which would keep frames alive
        error = StopIteration() if isinstance(fetch.error, StopIteration) else copy.copy(fetch.error)
    return Fetched(fetch.item, error, to_item, changes, fetch.random)


def _plan_to_fetch_again(choice: Choice, fetch: Fetch, loop: SavedLoop | None, is_running: bool) -> None:
    position = fetch.position
    if is_running:
        raise Irreversible("it was fetching a batch")
    if not position.can_be_saved():
        raise Irreversible("the error has ended the generator that gives its items")
    if loop is None and not position.goes_back_in_place():
        raise Irreversible("the error has ended the iterator that `next` was given")

    def repair() -> None:
        iterator = position.go_back()
        if loop:
            loop.iterator = iterator

    choice.repairs.append(repair)


def _describe_iteration(mark: Mark, is_open: bool) -> str:
    loop = mark.loops[-1]
    statement = loop.site.place.statement
    own = [fetch for fetch in mark.fetches if fetch.loop is loop]
    if not own and not is_open:
        return f"The statements after the last iteration of {loop.site.place.describe()} run again."
    shown = _numbers_in(statement.target, own[0].item) if own else []
    for outer in reversed(mark.loops[:-1]):
        if isinstance(target := getattr(outer.site.place.statement, "target", None), ast.Name):
            value = frames.variables_of(outer.frame).get(target.id, outer.frame.f_globals.get(target.id))
            shown[:0] = _numbers_in(target, value)
    number = "An iteration" if mark.iterations is None else f"Iteration {mark.iterations + 1}"
    values = f", with {' and '.join(shown)}," if shown else ""
    later = {0: "", 1: "", 2: ", and so is the next"}.get(len(own), f", and so are the next {len(own) - 1}")
    more = f"{later}, whose gradients were being accumulated" if later else ""
    return f"{number} of {loop.site.place.describe()}{values} is taken again{more}."


def _numbers_in(target: ast.AST, value: Any) -> list[str]:
    if isinstance(target, ast.Name):
        return [f"{target.id} = {value!r}"] if type(value) in (int, str) and len(str(value)) < 40 else []
    pairs = zip(getattr(target, "elts", ()), value if type(value) is tuple else ())
    return [text for each, item in pairs for text in _numbers_in(each, item)]


# Running the failed statement again


def _from_statement(stack: Sequence[Entry], is_stop: bool) -> Choice:
    note = tracker.note
    if note is None or not stack:
        raise Irreversible("the cell had not begun")
    if tracker.is_in_backward:
        raise Irreversible("it was in a backward pass that cannot be taken again")
    chain, below = _descend(stack)
    last, place = chain[-1]
    place = _with_its_condition(place)
    if _was_taken_in(note, last.frame, place):
        raise Irreversible("that line had already run a backward pass or an update")
    loops = _loops_of(chain)
    if any(type(each.site) is TrainerSite for each in tracker.unwound):
        raise Irreversible("the trainer was not between two steps, and has no means to go on from there")
    at_loop = [each for each in tracker.unwound if each.frame is last.frame and each.site.place == place]
    is_at_top = bool(at_loop) and (isinstance(place.statement, ast.While) or at_loop[0].iterator is not None)
    if is_at_top:
        loops.append(at_loop[0])
        if at_loop[0].iterator is not None and Position(at_loop[0].iterator).may_lose_items():
            raise Irreversible("the error came while its loop fetched an item")
    _require_no_effect(chain, below, is_stop)

    is_waiting = bool(below) and any(each.frame.f_code.co_filename.endswith(_C10D) for each in below[:3])
    calls = names.with_effects(sources.calls_in(place.statement))
    has_failed_at_once = len(calls) == 1 and last.span().may_be(calls[0]) and (is_waiting or not below)
    is_simple = not calls or has_failed_at_once or isinstance(place.statement, ast.Raise)
    random = randomness.get_state(portable=False)
    has_same_random = randomness.to_bytes(random) == randomness.to_bytes(note.random)
    if not is_simple and not has_same_random:
        raise Irreversible("that line may have drawn random numbers already")
    models = [*(part.adapter for part in registry.models()), *untracked_models([])]
    if autograd.nodes_made() != note.graph_nodes and any(each.is_mid_iteration() for each in models):
        raise Irreversible("a forward pass was waiting for its backward pass")
    _require_gradients_to_survive(tracker.has_gradients)

    counts = tracker.surroundings.counts()
    has_history = _was_taken_in(note, last.frame) or id(last.frame.f_code) in frames.continuations
    saved = _saved_frames([*((entry.frame, each) for entry, each in chain[:-1]), (last.frame, place)])
    point = Point(
        saved,
        [_saved_loop(each) for each in loops],
        is_at_top=is_at_top,
        changes=_present_state(loops),
        random=random,
        metrics=RunsPosition.at(None),
        needs_gradients=tracker.has_gradients or tracker.carries_gradients,
        repeated=f"{place.describe()} runs again." if loops else "",
        can_call_anew=has_same_random and counts == note.counts and not has_history,
        kept_in_sync=_own_copies(),
        for_next=[(iterator, list(waiting)) for iterator, waiting in tracker.to_repeat.values()],
    )
    live = [entry.frame for entry, _ in chain]
    has_begun_collective = bool(tracker.collective and _was_taken_in(tracker.collective, last.frame, place))
    if is_simple:
        # On a device, a collective does not block, so one that raises may not have been counted.
        is_counted = is_waiting and (has_begun_collective or own_device().type == "cpu")
        return Choice(point, None if is_counted else counts, live_frames=live)
    if tracker.collective and not has_begun_collective:
        note = tracker.collective
    return Choice(point, note.counts, must_not_have_advanced=True, live_frames=live)


def _descend(stack: Sequence[Entry]) -> tuple[list[tuple[Entry, Place]], Sequence[Entry]]:
    """Return the frames that can go on, each with its place, and the frames below the last of them."""
    chain = []
    at = 0
    while True:
        deeper = next(
            (each for each in range(at + 1, len(stack)) if frames.is_users(stack[each].frame)), None
        )
        between = [entry.frame for entry in stack[at + 1 : deeper]]
        call = frames.call_between(stack[at], between, stack[deeper].frame) if deeper else None
        if not deeper or call is None or len(stack[deeper].places()) != 1:
            break
        chain.append((stack[at], call))
        at = deeper
    places = stack[at].places()
    if len(places) != 1:
        raise Irreversible("its line has several statements, and this Python does not tell which one failed")
    if not frames.can_go_on_in(places[0]):
        raise Irreversible("that line is in an `except` or `finally` block, or under `fork_rng`")
    below = [entry for entry in stack[at + 1 :] if not _is_ours(entry.frame) or frames.is_users(entry.frame)]
    return [*chain, (stack[at], places[0])], below


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(
        ("ezpz_nb.loops", "ezpz_nb.compat", "ezpz_nb.engine")
    )


def _loops_of(chain: Sequence[tuple[Entry, Place]]) -> list[Loop]:
    loops = []
    for entry, place in chain:
        for node in place.loops_around():
            own = [each for each in tracker.unwound if each.frame is entry.frame]
            matches = [each for each in own if each.site.place.statement is node]
            if not matches:
                raise Irreversible(
                    f"the loop {sources.describe(place.source, node)} was too short to be tracked"
                )
            loops.append(matches[-1])
    return loops


def _require_no_effect(chain: Sequence[tuple[Entry, Place]], below: Sequence[Entry], is_stop: bool) -> None:
    last, place = chain[-1]
    for entry in below:
        is_forward = entry.frame.f_code.co_name == "forward"
        if not is_forward and any(each.loops_around() for each in entry.places()):
            loop = entry.places()[0].loops_around()[0]
            where = sources.describe(entry.places()[0].source, loop)
            raise Irreversible(f"the loop {where} is called in a way that cannot be taken up again")
    if isinstance(place.statement, ast.With) and any(
        each.frame.f_code.co_name == "__exit__" for each in below
    ):
        raise Irreversible("it was leaving a `with` block")
    operation = dis.opname[last.frame.f_code.co_code[last.instruction]]
    if is_stop and not below and "CALL" not in operation and "CACHE" not in operation:
        raise Irreversible("it is not known whether that line had ended")


def _was_taken_in(note: Note, frame: FrameType, place: Place | None = None) -> bool:
    """Whether a backward pass, update or collective came in this frame, and if given, in this statement."""
    for identity, code, instruction, line in note.stack:
        if identity == id(frame) and code is frame.f_code:
            found = sources.places_at(code, sources.span_of(code, instruction, line))
            return place is None or any(each.path[: len(place.path)] == place.path for each in found)
    return False


def _with_its_condition(place: Place) -> Place:
    """To run a `raise` again would only raise again, so the `if` that chose it is tested again."""
    if isinstance(place.statement, ast.Raise) and len(place.path) > 1 and isinstance(place.nodes[-2], ast.If):
        return Place(place.source, place.function, place.path[:-1])
    return place


def _present_state(loops: list[Loop]) -> list[undoing.Change]:
    """A repair replaces a model's buffers, and the user may change its mode. Both have to be as now."""
    if not loops:
        return []
    with autograd.unwatched():
        record = Record(marks.look_around(loops[-1], has_trained=True).watched)
        return record.changes_until(record)


# Both kinds


def _saved_frames(chain: Iterable[tuple[FrameType, Place]]) -> list[SavedFrame]:
    return [
        SavedFrame(place, owner_of(frame.f_globals), frames.variables_of(frame)) for frame, place in chain
    ]


def _saved_loop(loop: Loop) -> SavedLoop:
    return SavedLoop(loop.site.place.describe(), loop.iterator, loop.iterations)


def _require_gradients_to_survive(are_needed: bool) -> None:
    """A sharded model may hold gradients where no snapshot finds them, and a repair drops those."""
    models = itertools.chain((part.adapter for part in registry.models()), untracked_models([]))
    if are_needed and any(not isinstance(each, frameworks.ReplicaAdapter) for each in models):
        raise Irreversible("a sharded model was accumulating gradients")


def _own_copies() -> list[undoing.Change]:
    """A repair may overwrite what was given to `keep_in_sync` with the state of a rank that is ahead."""
    synced = [part.item for part in registry.living(parts.Synced) if not hasattr(part.item, "described_as")]
    return [StateChange(item, copy.deepcopy(item.state_dict()), None) for item in synced]
