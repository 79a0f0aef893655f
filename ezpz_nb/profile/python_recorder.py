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


class PythonRecorder:
    """Equal stacks are added up as it goes. `in_cell` leaves out the shell's frames above the cell."""

    def __init__(self, outdir: Path, in_cell: bool = False) -> None:
        from pyinstrument import Profiler

        self._outdir, self._in_cell = outdir, in_cell
        self._profiler = Profiler(async_mode="disabled")
        self._seconds: defaultdict[Stack, float] = defaultdict(float)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_small, name="ezpz-profile", daemon=True)

    def start(self) -> None:
        self._started, self._counted = time.time(), private.collectives_so_far()
        self._thread.start()
        self._profiler.start()

    def stop(self, failed: bool = False) -> None:
        try:
            self._session: Any = self._profiler.stop()
        finally:
            self._done.set()
        self._stopped = time.time()
        before, after = self._counted, private.collectives_so_far()
        self._collectives = None if before is None or after is None else after - before

    def report(self) -> Report:
        from pyinstrument.renderers import ConsoleRenderer, HTMLRenderer

        self._thread.join()
        session, seconds = self._session, self._stopped - self._started
        self._add_up(session.frame_records)
        stacks = self._cell_stacks() if self._in_cell else dict(self._seconds)
        session.frame_records = [(list(stack), spent) for stack, spent in stacks.items()]
        session.sample_count = len(stacks)
        lines = ConsoleRenderer(unicode=True, color=False).render(session).splitlines() if stacks else []
        tree = [line for line in lines if line.lstrip(" │├└─")[:1].isdigit() or "frames hidden]" in line]
        tree[:1] = [line.replace("<cell>  cell", "<cell>") for line in tree[:1]]
        in_collectives = sum(spent for stack, spent in stacks.items() if _is_collective(stack))
        met = in_collectives > 0 if self._collectives is None else self._collectives > 1
        report = Report(
            kind="python",
            rank=dist.get_rank(),
            start=self._started,
            recorded=seconds,
            seconds=seconds,
            compute=[0.0, max(0.0, seconds - in_collectives)],
            collectives=[0.0, in_collectives],
            backward=sum(spent for stack, spent in stacks.items() if _is_backward(stack)),
            synced=met or any(_DDP in frame for stack in stacks for frame in stack),
            ops=_functions(stacks),
            work=_work(stacks),
            tree="\n".join(tree[:_TREE_LINES] + (["…"] if len(tree) > _TREE_LINES else [])),
            traces=[],
            notes=[],
        )
        with noting_failure(report, self._outdir):
            report["traces"].append(str(write_trace(self._outdir, report["rank"], _flames(stacks))))
            if stacks:
                page = free_path(self._outdir, f"rank{report['rank']}", ".html")
                page.write_text(HTMLRenderer().render(session), encoding="utf-8")
        return report

    def _keep_small(self) -> None:
        while not self._done.wait(1):
            self._add_up(private.live_samples(self._profiler))

    def _add_up(self, samples: list[tuple[list[str], float]]) -> None:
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
            above = next((index for index, frame in enumerate(stack) if frame.startswith("run_code\0")), None)
            if above is not None and len(stack) > above + 1:
                # IPython compiles each statement of a cell by itself, under the same file name.
                inside[("<cell>\x00cell\x000", *stack[above + 2 :])] += seconds
        return dict(inside or self._seconds)


def _is_collective(stack: Stack) -> bool:
    in_python = any(marker in frame for frame in stack for marker in _COLLECTIVES)
    return in_python or stack[-1].partition("\0")[0].endswith(_BUILT_IN_COLLECTIVES)


def _is_backward(stack: Stack) -> bool:
    return "run_backward\0" in stack[-1]


def _is_the_users(frame: str) -> bool:
    file = frame.partition("\0")[2]
    return not file.startswith(_NOT_THE_USERS) and not any(folder in file for folder in _INSTALLED)


def _name(frame: str) -> str:
    function, file, line = [*frame.partition("\1")[0].split("\0"), "", ""][:3]
    return (
        function if file in ("", "cell") or file.startswith("<") else f"{function} ({Path(file).name}:{line})"
    )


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
        if not _is_collective(stack) and not _is_backward(stack):
            caller = next(filter(_is_the_users, reversed(stack)), stack[-1])
            seconds[_name(stack[-1]) + ("" if caller == stack[-1] else f" in {_name(caller)}")] += spent
    return top_work(seconds)


def _flames(stacks: dict[Stack, float]) -> Iterator[private.Event]:
    """The call tree as a flame graph: a function's width is its total time, and the order means nothing."""
    now = 0.0
    begun: list[tuple[str, float]] = []
    named = sorted((tuple(map(_name, stack)), seconds) for stack, seconds in stacks.items())
    for stack, seconds in [*named, ((), 0.0)]:
        shared = 0
        while shared < min(len(stack), len(begun)) and stack[shared] == begun[shared][0]:
            shared += 1
        for name, start in begun[shared:]:
            yield private.Event(start, now - start, name, 0, False, False, 0, 0, 0)
        begun[shared:] = [(name, now) for name in stack[shared:]]
        now += round(seconds * 1e6)
