"""Samples Python's stack with pyinstrument over a block of any length, in bounded memory."""

from __future__ import annotations

import sysconfig
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ezpz_nb import dist
from ezpz_nb.compat import profiler as private
from ezpz_nb.compat.spellings import DDP_COLLECTIVES
from ezpz_nb.profile.operators import empty_operator, top_operators, top_work
from ezpz_nb.profile.traces import free_path, noting_failure, write_trace
from ezpz_nb.protocol.profile import Operator, Report

_MAX_STACKS = 20_000
_TREE_LINES = 80
_DDP = "/torch/nn/parallel/distributed.py"
_COLLECTIVES = (
    "/torch/distributed/distributed_c10d.py",
    "/ezpz_nb/dist/collectives.py",
    "/horovod/torch/mpi_ops",
)
_BUILT_IN_COLLECTIVES = ("PyCapsule.wait", "Work.wait", *DDP_COLLECTIVES)
_INSTALLED = ("/site-packages/", "/dist-packages/")
_NOT_THE_USERS = (
    "<built-in>",
    "<frozen ",
    f"{sysconfig.get_path('stdlib')}/",
    f"{Path(__file__).parents[1]}/",
)

# A frame in a sample reads "function\0file\0line", and then perhaps "\1attribute".
Stack = tuple[str, ...]
_CELL_FRAME = "<cell>\x00cell\x000"


class PythonRecorder:
    """Equal stacks are added up as it goes. `in_cell` leaves out the shell's frames above the cell."""

    def __init__(self, outdir: Path, in_cell: bool = False) -> None:
        from pyinstrument import Profiler

        self._outdir = outdir
        self._in_cell = in_cell
        self._profiler = Profiler(async_mode="disabled")
        self._seconds: defaultdict[Stack, float] = defaultdict(float)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._add_up_every_second, name="ezpz-profile", daemon=True)

    def start(self) -> None:
        self._started = time.time()
        self._counted = private.collectives_so_far()
        self._thread.start()
        self._profiler.start()

    def stop(self, failed: bool = False) -> None:
        try:
            self._session: Any = self._profiler.stop()
        finally:
            self._done.set()
        self._stopped = time.time()
        counted_now = private.collectives_so_far()
        self._collectives = None  # how many ran during the block, if torch can tell
        if self._counted is not None and counted_now is not None:
            self._collectives = counted_now - self._counted

    def report(self) -> Report:
        from pyinstrument.renderers import HTMLRenderer

        self._thread.join()
        session = self._session
        seconds = self._stopped - self._started
        self._add_up(session.frame_records)
        stacks = self._cell_stacks() if self._in_cell else dict(self._seconds)
        session.frame_records = [(list(stack), spent) for stack, spent in stacks.items()]
        session.sample_count = len(stacks)
        in_collectives = sum(spent for stack, spent in stacks.items() if _is_collective(stack))
        ran_collectives = in_collectives > 0 if self._collectives is None else self._collectives > 1
        ran_ddp = any(_DDP in frame for stack in stacks for frame in stack)
        report = Report(
            kind="python",
            rank=dist.get_rank(),
            start=self._started,
            recorded=seconds,
            seconds=seconds,
            compute=[0.0, max(0.0, seconds - in_collectives)],
            collectives=[0.0, in_collectives],
            backward=sum(spent for stack, spent in stacks.items() if _is_backward(stack)),
            synced=ran_collectives or ran_ddp,
            ops=_functions(stacks),
            work=_work(stacks),
            tree=_call_tree(session) if stacks else "",
            traces=[],
            notes=[],
        )
        with noting_failure(report, self._outdir):
            report["traces"].append(str(write_trace(self._outdir, report["rank"], _flame_graph(stacks))))
            if stacks:
                page = free_path(self._outdir, f"rank{report['rank']}", ".html")
                page.write_text(HTMLRenderer().render(session), encoding="utf-8")
        return report

    def _add_up_every_second(self) -> None:
        while not self._done.wait(1):
            self._add_up(private.live_samples(self._profiler))

    def _add_up(self, samples: list[tuple[list[str], float]]) -> None:
        """Move the samples out of the list, to which the profiler may be appending meanwhile."""
        taken = samples[:]
        del samples[: len(taken)]
        for frames, seconds in taken:
            stack = tuple(frames)
            while len(self._seconds) >= _MAX_STACKS and len(stack) > 2 and stack not in self._seconds:
                stack = stack[:-1]  # with no room left, the time goes to a caller
            self._seconds[stack] += seconds

    def _cell_stacks(self) -> dict[Stack, float]:
        inside: defaultdict[Stack, float] = defaultdict(float)
        for stack, seconds in self._seconds.items():
            start = _index_in_cell(stack)
            if start is not None:
                # IPython compiles each statement of a cell by itself. One frame replaces all of those.
                inside[(_CELL_FRAME, *stack[start + 1 :])] += seconds
        return dict(inside or self._seconds)


def _index_in_cell(stack: Stack) -> int | None:
    """The index of the cell's own frame, which IPython's `run_code` calls."""
    for index, frame in enumerate(stack[:-1]):
        if frame.startswith("run_code\0"):
            return index + 1
    return None


def _call_tree(session: Any) -> str:
    """pyinstrument's text, without its banner and footer."""
    from pyinstrument.renderers import ConsoleRenderer

    tree = []
    for line in ConsoleRenderer(unicode=True, color=False).render(session).splitlines():
        starts_with_time = line.lstrip(" │├└─")[:1].isdigit()
        if starts_with_time or "frames hidden]" in line:
            tree.append(line)
    if tree:
        tree[0] = tree[0].replace("<cell>  cell", "<cell>")
    if len(tree) > _TREE_LINES:
        tree[_TREE_LINES:] = ["…"]
    return "\n".join(tree)


def _is_collective(stack: Stack) -> bool:
    if any(marker in frame for frame in stack for marker in _COLLECTIVES):
        return True
    innermost_function = stack[-1].partition("\0")[0]
    return innermost_function.endswith(_BUILT_IN_COLLECTIVES)


def _is_backward(stack: Stack) -> bool:
    return "run_backward\0" in stack[-1]


def _is_the_users(frame: str) -> bool:
    file = frame.partition("\0")[2]
    return not file.startswith(_NOT_THE_USERS) and not any(folder in file for folder in _INSTALLED)


def _name(frame: str) -> str:
    """Return `load (data.py:7)`, or the function alone if it has no real file."""
    function, _, location = frame.partition("\1")[0].partition("\0")
    file, _, line = location.partition("\0")
    if file in ("", "cell") or file.startswith("<"):
        return function
    return f"{function} ({Path(file).name}:{line})"


def _functions(stacks: dict[Stack, float]) -> list[Operator]:
    names = {frame: _name(frame) for stack in stacks for frame in set(stack)}
    table = {name: empty_operator(name, None) for name in names.values()}
    for stack, seconds in stacks.items():
        for name in {names[frame] for frame in stack}:
            table[name]["total_seconds"] += seconds
        table[names[stack[-1]]]["self_seconds"] += seconds
    return top_operators(table.values())


def _work(stacks: dict[Stack, float]) -> dict[str, float]:
    """A library's function is named with the user's that led to it, since `sleep` alone says little."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for stack, spent in stacks.items():
        if _is_collective(stack) or _is_backward(stack):
            continue
        innermost = stack[-1]
        caller = next(filter(_is_the_users, reversed(stack)), innermost)
        name = _name(innermost)
        if caller != innermost:
            name += f" in {_name(caller)}"
        seconds[name] += spent
    return top_work(seconds)


def _flame_graph(stacks: dict[Stack, float]) -> Iterator[private.ProfilerEvent]:
    """The call tree as a flame graph: a function's width is its total time, and the order means nothing."""
    now = 0.0
    open_calls: list[tuple[str, float]] = []  # names and starts, the outermost first
    named = sorted((tuple(map(_name, stack)), seconds) for stack, seconds in stacks.items())
    named.append(((), 0.0))  # an empty stack, to close the calls that are still open
    for stack, seconds in named:
        shared = 0
        while shared < min(len(stack), len(open_calls)) and stack[shared] == open_calls[shared][0]:
            shared += 1
        for name, start in open_calls[shared:]:
            yield private.ProfilerEvent(
                start,
                now - start,
                name,
                thread=0,
                on_device=False,
                is_async=False,
                number=0,
                flops=0,
                memory=0,
            )
        open_calls[shared:] = [(name, now) for name in stack[shared:]]
        now += round(seconds * 1e6)
