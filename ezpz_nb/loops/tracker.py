"""Follows the loops of the running cell. Rewritten code calls this: see `rewriting.py`.

At the top of an iteration it takes a mark, unless gradients are still being accumulated. An update ends all
marks, because it cannot be undone. A loop whose iterations are very short stops reporting, and then costs
only the test of a flag.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

import torch

from ezpz_nb.compat import autograd
from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.compat.versions import changes_of
from ezpz_nb.dist import accelerator, randomness
from ezpz_nb.dist.devices import own_device
from ezpz_nb.history import rewinding
from ezpz_nb.loops import frames, marks, sites
from ezpz_nb.loops.hooks import hooks
from ezpz_nb.loops.iterators import Fetched, Position
from ezpz_nb.loops.marks import Fetch, Loop, Mark
from ezpz_nb.loops.notes import Note, Surroundings, stack_from
from ezpz_nb.loops.searching import Search
from ezpz_nb.loops.sites import Site, TrainerSite
from ezpz_nb.loops.sources import Place
from ezpz_nb.loops.watching import Record
from ezpz_nb.protocol.replies import ANY_TOP, BETWEEN_STEPS, OF_TRAINING_LOOP
from ezpz_nb.recovery import parts, updates
from ezpz_nb.recovery.registry import registry
from ezpz_nb.state.walking import is_atom

_QUICK_SECONDS = 2e-4  # for an iteration, or for a whole inner loop. A mark takes a tenth of this or more.
_QUICK_ITERATIONS = 16  # after so many in a row, a loop stops reporting them
_QUICK_RUNS = 64  # after so many in a row, a loop is no longer tracked in this cell
# While tracking has taken this long and this share of a cell, loops that do not train get no marks, and one
# short iteration or run is enough to give up on one. That happens in plain Python with many loops.
_COSTLY_SECONDS = 0.25
_COSTLY_SHARE = 0.2
_SHORT_SECONDS = 0.05


class Tracker:
    def __init__(self) -> None:
        self.surroundings = Surroundings()
        self.backward_passes = 0  # over all cells
        self.on_new_training: Callable[[], None] = lambda: None
        self.on_backward: Callable[..., None] = lambda *arguments, **options: None
        self.to_reenter: deque[Any] = deque()  # the iterators of the loops that are going on
        self.to_repeat: dict[int, tuple[Any, deque[Fetched]]] = {}  # for `next`, by the iterator's id
        self.had_optimizer = False  # whether the latest loop that took a mark could reach one
        self.cell_file = ""
        self._device = torch.device("cpu")
        self._is_running = False
        self._thread = threading.main_thread().ident
        self._used: set[Site] = set()
        self.forget()

    def forget(self) -> None:
        self.stack: list[Loop] = []
        self.unwound: list[Loop] = []  # the loops that an error has ended since the latest top
        self.marks: list[Mark] = []  # those that can still be gone back to, oldest first
        self.fetches: list[Fetch] = []  # that are under way, or have raised
        self.note: Note | None = None
        self.collective: Note | None = None  # as of the user's latest collective since `note`
        self.has_looped = False
        self.has_updated = False
        self.has_backward = False
        self.has_gradients = False  # a backward pass has come since the latest update
        self.is_in_backward = False  # this stays set if the pass raises
        self.carries_gradients = False  # the code does not clear them between its updates
        self.tops = 0
        self.steps = 0  # the tops of training loops, between steps
        self.updates_since_top = 0
        self._has_gone_on = False
        self._began = time.perf_counter()
        self._seconds_of_ours = 0.0
        self._backward_depth = 0
        self._graph_nodes = 0  # when there was last no graph
        self._last_gradient: tuple[Any, Any, int] | None = None
        self._entering: Loop | None = None
        self.to_repeat = {}
        hooks.has_marks = False
        for site in self._used:
            site.reset()
        self._used = set()

    def begin(self, cell_file: str) -> None:
        self.forget()
        self.cell_file = cell_file
        self._device = own_device()
        self._is_running = True
        self.take_note()

    def end(self) -> None:
        """What is known stays, in case the cell has failed here or on another rank."""
        self._is_running = False
        hooks.has_marks = False
        if self._has_gone_on:
            for part in registry.living(parts.Part):  # another cell must skip none of its updates
                part.updates_given += part.updates_to_skip
                part.updates_to_skip = 0

    def release(self) -> None:
        """Let go of the frames and batches of a cell that has ended."""
        self.stack, self.unwound, self.marks, self.fetches, self.to_repeat = [], [], [], [], {}
        for site in self._used:
            site.watched = {}

    def arrive(self, has_gradients: bool, for_next: list[tuple[Any, list[Fetched]]]) -> None:
        """The cell has reached the point from which it goes on."""
        self.has_looped = self._has_gone_on = True
        self.has_gradients = has_gradients
        self.to_repeat = {id(iterator): (iterator, deque(items)) for iterator, items in for_next}
        self._set_marks([])
        self._graph_nodes = self.take_note().graph_nodes

    @property
    def is_on(self) -> bool:
        return self._is_running and threading.get_ident() == self._thread

    @property
    def is_in_loop(self) -> bool:
        return self._is_running and bool(self.stack)

    def wake(self) -> None:
        """Have every loop report its next iterations. Any thread may call this."""
        for loop in list(self.stack):
            loop.site.set_reporting(True)

    # Entering and leaving a loop

    def enter(self, number: int) -> bool:
        """Return whether the program can go on from inside this loop. If not, its plain form runs."""
        if not self.is_on or updates.status.open or self.fetches or sys.exc_info()[1] is not None:
            return False
        began = time.perf_counter()
        self._entering = self._new_loop(sites.by_number[number], sys._getframe(1))
        self._seconds_of_ours += time.perf_counter() - began
        return self._entering is not None

    def _new_loop(self, site: Site, frame: FrameType) -> Loop | None:
        outer = self.stack[-1] if self.stack else None
        callers = self._callers_of(frame, outer)
        self._used.add(site)
        if callers is not None and frames.can_go_on_in(site.place):
            return Loop(site, frame, callers)
        self._count_run(site, 0.0)
        return None

    def _callers_of(self, frame: FrameType, outer: Loop | None) -> list[tuple[FrameType, Place]] | None:
        """Return None unless every frame from the cell's to this one can go on."""
        found = []
        between: list[FrameType] = []
        callee = frame
        while not (callee is outer.frame if outer else self.is_cells(callee)):
            caller = (between[-1] if between else callee).f_back
            if caller is None:
                return None
            if not frames.is_users(caller):
                between.append(caller)
                continue
            place = frames.call_between(frames.Entry.of(caller), between, callee)
            if place is None or len(place.loops_around()) > sum(each.frame is caller for each in self.stack):
                return None
            found.append((caller, place))
            callee = caller
            between = []
        return [*(outer.callers if outer else ()), *reversed(found)]

    def is_cells(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename == self.cell_file and frame.f_code.co_name == "<module>"

    def innermost(self) -> Tracker:
        return self

    def reenter(self, number: int) -> Tracker:
        """Take the place of `enter` and `innermost`, for a loop that goes on."""
        site, frame = sites.by_number[number], sys._getframe(1)
        loop = self._new_loop(site, frame)
        assert loop, f"{site.place.describe()} cannot be entered again"
        loop.iterator, loop.iterations, loop.is_at_first_top = self.to_reenter.popleft()
        self._entering = loop
        return self

    def __enter__(self) -> None:
        assert self._entering
        if not self.stack:
            self._graph_nodes = autograd.nodes_made()  # building a model adds to the graph too
        self.stack.append(self._entering)
        self._entering.began = self._entering.left_top_at = self._programs_time()
        self._entering = None
        self.has_looped = True

    def __exit__(self, kind: Any, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.stack:  # this is a forked child
            return
        loop = self.stack.pop()
        if error is not None:
            self.unwound.append(loop)
            self.fetches = []
            return
        self._end_fetch(loop)
        marks.forget_batches(loop.site)
        if self.marks and loop not in self.marks[0].loops:  # an older mark serves for what comes next
            self._set_marks([mark for mark in self.marks if loop not in mark.loops])
        self._count_run(loop.site, self._programs_time() - loop.began)

    def _programs_time(self) -> float:
        """A clock that stands still while the tracker works."""
        return time.perf_counter() - self._seconds_of_ours

    def _is_too_costly(self, site: Site, seconds: float) -> bool:
        allowed = max(_COSTLY_SECONDS, _COSTLY_SHARE * (time.perf_counter() - self._began))
        return self._seconds_of_ours > allowed and seconds < _SHORT_SECONDS and not site.has_training

    def _count_run(self, site: Site, seconds: float) -> None:
        site.quick_runs = site.quick_runs + 1 if seconds < _QUICK_SECONDS and not site.has_training else 0
        if site.quick_runs >= _QUICK_RUNS or self._is_too_costly(site, seconds):
            setattr(hooks, site.tracked_flag, False)

    def iterate(self, iterable: Any) -> Any:
        loop = self.stack[-1]
        iterator = iter(iterable)
        loop.iterator = iterator
        if self.marks and any(
            id(each.iterator) in self.marks[-1].iterators for each in Position(iterator).all()
        ):
            self._set_marks([])  # if this loop began again, it would not get the same items
        return self.iterate_again()

    def iterate_again(self) -> Any:
        loop = self.stack[-1]
        if getattr(hooks, loop.site.reporting_flag):
            self._top(loop)
        else:
            loop.iterations = None
        return loop.iterator

    def exhausted(self) -> None:
        self._end_fetch(self.stack[-1])

    # The top of an iteration

    def top(self, number: int) -> None:
        """The loop need not be the innermost, since the `else` of another can continue it."""
        for loop in reversed(self.stack):
            if loop.site.number == number:
                self._top(loop)
                return

    def _top(self, loop: Loop) -> None:
        began = time.perf_counter()
        site = loop.site
        is_too_quick = False
        if not loop.is_at_first_top:
            seconds = self._programs_time() - loop.left_top_at
            is_too_quick = self._is_too_costly(site, seconds)
            is_quick = seconds < _QUICK_SECONDS and not site.has_training
            site.quick_iterations = site.quick_iterations + 1 if is_quick else 0
            if loop.iterations is not None:
                loop.iterations += 1
        loop.is_at_first_top = False
        self.unwound = []
        self.tops += 1
        is_wanted = self.surroundings.is_top_wanted()
        is_too_quick |= site.quick_iterations > _QUICK_ITERATIONS
        if not is_wanted and (is_too_quick or self._is_disturbing()):
            self._stop_reporting(loop)
            return
        if self.note and self.note.stack:  # a step has just ended, whatever its logging has computed
            self._graph_nodes = autograd.nodes_made()
        self.updates_since_top = 0
        if not is_wanted and self._is_too_costly(site, 0.0):
            self.take_note()
            is_between_steps = False
        else:
            is_between_steps = self._mark(loop)
        if is_between_steps and site.has_updates:
            self.steps += 1
        is_wanted = is_wanted or self.surroundings.is_top_wanted()  # Stop may have come during the mark
        if is_wanted and self.surroundings.at_top(self._grade(loop, is_between_steps), site.place.describe()):
            began = time.perf_counter()
            self._mark(loop)  # a push may have changed the variables
        for mark in self.marks:
            mark.is_left = True
        if loop.iterator is not None:
            loop.fetch = self._begin_fetch(loop.iterator, loop)
        self._seconds_of_ours += time.perf_counter() - began
        loop.left_top_at = self._programs_time()

    def _is_disturbing(self) -> bool:
        """A debugger would step into the tracker, and a captured graph would replay its copies."""
        is_debugged = "bdb" in getattr(sys.gettrace(), "__module__", "")
        return is_debugged or accelerator.is_capturing(self._device)

    def _stop_reporting(self, loop: Loop) -> None:
        site = loop.site
        site.set_reporting(False)
        site.quick_iterations = 0
        loop.iterations = None
        self._set_marks([mark for mark in self.marks if all(each.site is not site for each in mark.loops)])
        if self.surroundings.is_top_wanted():  # the request has come just now
            site.set_reporting(True)

    def _grade(self, loop: Loop, is_between_steps: bool) -> int:
        if is_between_steps and loop.site.has_updates:
            return OF_TRAINING_LOOP
        positions = (Position(each.iterator) for each in self.stack if each.iterator is not None)
        return (
            BETWEEN_STEPS if is_between_steps and all(each.can_be_saved() for each in positions) else ANY_TOP
        )

    def _mark(self, loop: Loop, trainer: Any = None) -> bool:
        """Take a mark, unless an earlier one is better. Return whether the top lies between two steps."""
        trains = self.has_backward or any(mark.has_optimizer for mark in self.marks)
        has_graph = trains and autograd.nodes_made() != self._graph_nodes
        has_gradients = self.has_gradients or self.carries_gradients
        is_between_steps = not has_gradients and not has_graph
        note = self.take_note()
        has_better = not is_between_steps and any(mark.is_between_steps for mark in self.marks)
        if has_better or self.surroundings.may_have_garbage():
            return False
        loops = tuple(self.stack[: self.stack.index(loop) + 1])
        with autograd.unwatched():
            found = marks.look_around(loop, self.has_updated or trainer is not None)
            record = Record(found.watched)
        self.had_optimizer = found.has_optimizer
        mark = Mark(
            loops,
            found.variables,
            record,
            found.iterators,
            found.has_optimizer,
            note.random,
            note.counts,
            rewinding.step_states(),
            loop.iterations,
            self.backward_passes,
            has_gradients,
            has_graph,
            trainer,
        )
        self._set_marks([*(each for each in self.marks if each.loops[-1] in loops[:-1]), mark])
        for each in loops:  # their items may have to be given again
            each.site.set_reporting(True)
        return not self.has_gradients and not has_graph  # gradients that are never cleared are no obstacle

    def _set_marks(self, kept: list[Mark]) -> None:
        self.marks = kept
        hooks.has_marks = bool(kept or self.to_repeat)

    def take_note(self, with_stack: bool = False) -> Note:
        stack = stack_from(sys._getframe(1)) if with_stack else ()
        random = self._random_state()
        self.note = Note(random, self.surroundings.counts(), autograd.nodes_made(), stack)
        self.collective = None
        return self.note

    def _random_state(self) -> dict[str, Any]:
        return randomness.get_state(portable=False, with_device=self._device.type != "cpu")

    def note_collective(self, caller: FrameType) -> None:
        """This lets a later statement that fails tell the collective from one of its own."""
        if self.note and self.stack and self.is_on and frames.is_users(caller):
            self.collective = self.note._replace(counts=self.surroundings.counts(), stack=stack_from(caller))

    # A trainer's loop

    @contextlib.contextmanager
    def in_trainer(self, method: str) -> Iterator[None]:
        caller: FrameType | None = sys._getframe()
        while caller is not None and not frames.is_users(caller):
            caller = caller.f_back
        call = frames.call_named(frames.Entry.of(caller), method) if caller and self.is_on else None
        self._entering = None
        if caller and call and len(call.loops_around()) == sum(each.frame is caller for each in self.stack):
            self._entering = self._new_loop(TrainerSite(call), caller)
        with self if self._entering else contextlib.nullcontext():
            yield
            self.drop_marks()

    def trainer_top(self, place: Any, can_hold: bool, keeps_previous: bool = False) -> None:
        """The trainer can go on from `place`. If a peer is behind, it may need the place before that too."""
        loop = self.stack[-1] if self.is_on and self.stack else None
        if loop is None or type(loop.site) is not TrainerSite:
            return
        previous = [mark for mark in self.marks if mark.loops[-1] is loop][-1:] if keeps_previous else []
        self._graph_nodes = autograd.nodes_made()
        self.unwound = []
        self.tops += 1
        self.updates_since_top = 0
        is_wanted = self.surroundings.is_top_wanted()
        if not self.has_gradients and self._mark(loop, place):
            self.marks[-1:-1] = previous
            if can_hold:
                self.steps += 1
            if can_hold and is_wanted:
                self.surroundings.at_top(OF_TRAINING_LOOP, loop.site.place.describe())
        for mark in self.marks:
            mark.is_left = True

    # Fetching

    def _begin_fetch(self, iterator: Any, loop: Loop | None) -> Fetch:
        fetch = Fetch(iterator, Position(iterator), loop, tuple(self.fetches))
        if self.marks and fetch.position.runs_users_code():
            latest = self.marks[-1]
            is_just_marked = loop is latest.loops[-1] and self.note and latest.random is self.note.random
            with autograd.unwatched():
                fetch.before = latest.record if is_just_marked else Record(latest.record.watched)
        self.fetches.append(fetch)
        return fetch

    def _end_fetch(self, loop: Loop) -> Fetch | None:
        fetch, loop.fetch = loop.fetch, None
        if fetch in self.fetches:
            self.fetches.remove(fetch)
        return fetch

    def fetched(self, *item: Any) -> None:
        """There is no item if the loop assigns it to an attribute or a subscript."""
        loop = self.stack[-1]
        began = time.perf_counter()
        if loop.fetch and item:
            self._keep(loop.fetch, item[0])
        else:
            self._set_marks([mark for mark in self.marks if loop not in mark.loops])
        self._end_fetch(loop)
        self._seconds_of_ours += time.perf_counter() - began

    def _keep(self, fetch: Fetch, item: Any) -> None:
        if not any(mark.needs(fetch) for mark in self.marks):
            return
        fetch.item = item
        with autograd.unwatched():
            if fetch.before:
                fetch.after = Record(fetch.before.watched)
                fetch.random = self._random_state()
            if not is_atom(item):
                search = Search(item, is_batch=True)
                fetch.item_record = Record(list(search.watched.values()))
                fetch.size = search.tensor_bytes
        self._set_marks([mark for mark in self.marks if not mark.needs(fetch) or mark.add(fetch)])

    def recording(self, function: Any) -> Any:
        """Return what to call in place of `next`."""
        if function is not next or not self.is_on:
            return function
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not (self.stack and frame is self.stack[-1].frame):
            if frames.is_compiled_call(frame):
                return function
            frame = frame.f_back
        return self._next

    def _next(self, iterator: Any, *default: Any) -> Any:
        fetch = self._begin_fetch(iterator, None)
        try:
            _, waiting = self.to_repeat.get(id(iterator), (None, None))
            item = waiting.popleft().repeat() if waiting else pass_on(next, iterator)
        except BaseException as error:
            fetch.error = error
            self._keep(fetch, None)
            if default and isinstance(error, StopIteration):
                return default[0]
            raise
        else:
            self._keep(fetch, item)
        finally:
            self.fetches = [each for each in self.fetches if each is not fetch]
        return item

    # Training

    def begin_backward(self, *arguments: Any, **options: Any) -> None:
        """The arguments are those of `torch.autograd.backward`."""
        self.backward_passes += 1
        if not self.is_on:
            return
        if not self._backward_depth:
            self.on_backward(*arguments, **options)
        self._backward_depth += 1
        self.is_in_backward = True
        if not self.has_backward:
            self.has_backward = True
            for part in registry.living(parts.Part):  # what a repair has given it belongs to another cell
                part.updates_given = 0
        if self._last_gradient:
            parameter, gradient, count = self._last_gradient
            self._last_gradient = None
            present = getattr(parameter(), "grad", None)
            self.carries_gradients = (
                present is not None and present is gradient() and count == changes_of(present)
            )
        self.has_gradients = True
        self._note_training()
        # The gradients of this pass can be dropped again, but only together with all earlier ones.
        can_drop = not self.carries_gradients
        self._set_marks(
            [mark for mark in self.marks if can_drop and mark.is_between_steps and mark.has_optimizer]
        )

    def end_backward(self, has_finished: bool) -> None:
        if not self.is_on:
            return
        self._backward_depth -= 1
        if has_finished and not self._backward_depth and not accelerator.is_capturing(self._device):
            self.is_in_backward = False
            for replica in registry.living(parts.Replica):
                if replica.adapter.learn_order():
                    replica.order_learned_in = self.backward_passes
            self.take_note(with_stack=True)

    def after_update(self, part: parts.Part) -> None:
        if not self.is_on or accelerator.is_capturing(self._device):
            return
        self._set_marks([])
        self._note_training()
        if isinstance(part, parts.Optimizer):
            if not self.has_updated and part.cell == registry.cell:
                self.on_new_training()
            self.has_updated = True
            self.has_gradients = False
            self.updates_since_top += 1
            self._watch_a_gradient(part)
            if self.stack:
                self.stack[-1].site.has_updates = True
        self.take_note(with_stack=True)

    def _watch_a_gradient(self, optimizer: parts.Optimizer) -> None:
        """If it is unchanged at the next backward pass, the code adds to the gradients of earlier steps."""
        if type(optimizer) is not parts.Optimizer:
            return
        parameters = (each for group in optimizer.item.param_groups for each in group["params"])
        parameter = next((each for each in parameters if each.grad is not None), None)
        if parameter is not None:
            self._last_gradient = (
                weakref.ref(parameter),
                weakref.ref(parameter.grad),
                changes_of(parameter.grad),
            )

    def _note_training(self) -> None:
        for loop in self.stack:
            if not loop.site.has_training:
                loop.site.has_training = True
                loop.site.set_reporting(True)

    def drop_marks(self) -> None:
        if self.is_on:
            self._set_marks([])


tracker = Tracker()
