"""From the torch profiler's events to a table of operators, and to where the time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ezpz_nb.compat.profiler import ProfilerEvent
from ezpz_nb.protocol.profile import Operator
from ezpz_nb.views.text import plain

MAX_OPERATORS = 300
_MAX_WORK_NAMES = 100
_NAME_LENGTH = 200
MEMORY_EVENT = "[memory]"  # the name of torch's events for an allocation or a release
_TIMELINE_POINTS = 201
_BACKENDS = ("gloo:", "nccl:", "xccl:", "mpi:", "ucc:", "oneccl_bindings_for_pytorch::")
_COLLECTIVE_CALLS = (*_BACKENDS, "c10d::", "_c10d_functional::", "c10d_functional::", "record_param_comms")
_COMPUTE = ("aten::", "## Call CompiledFxGraph", "mkldnn::", "quantized::", "torchvision::")


def empty_operator(name: str, calls: int | None = 0) -> Operator:
    return Operator(
        name=name,
        calls=calls,
        self_seconds=0.0,
        total_seconds=0.0,
        device_seconds=0.0,
        memory_bytes=0,
        flops=0,
    )


def top_operators(operators: Iterable[Operator]) -> list[Operator]:
    return sorted(operators, key=lambda op: (-op["device_seconds"], -op["self_seconds"]))[:MAX_OPERATORS]


def top_work(seconds: Mapping[str, float]) -> dict[str, float]:
    """The largest times, under shortened names, so that every rank can send them."""
    short: defaultdict[str, float] = defaultdict(float)
    for name, spent in seconds.items():
        short[plain(name, _NAME_LENGTH)] += spent
    largest = sorted(short.items(), key=lambda item: -item[1])[:_MAX_WORK_NAMES]
    return {name: round(spent, 6) for name, spent in largest if spent >= 1e-6}


def _outermost_first(events: Iterable[ProfilerEvent]) -> list[ProfilerEvent]:
    """Sort by start, and put an event before those that are nested in it."""
    return sorted(events, key=lambda event: (event.start, -event.length))


def summarize(events: Sequence[ProfilerEvent]) -> list[Operator]:
    """Add up the events by operator. Self time is an operator's time less that of the operators inside it."""
    table: dict[str, Operator] = {}
    op_by_number: dict[int, Operator] = {}  # to find the operator that launched a kernel
    stacks: dict[int, list[tuple[float, Operator]]] = {}  # by thread, the open operators and their ends
    async_ends: dict[str, float] = {}  # by name, the latest end so far
    for event in _outermost_first(event for event in events if not event.on_device):
        stack = stacks.setdefault(event.thread, [])
        while stack and stack[-1][0] <= event.start:
            stack.pop()
        if event.name == MEMORY_EVENT:
            if event.memory > 0:
                enclosing = {outer["name"]: outer for _, outer in stack}  # a recursive one counts once
                for outer in enclosing.values():
                    outer["memory_bytes"] += event.memory
            continue
        name = _name(event)
        if name not in table:
            table[name] = empty_operator(name)
        op = table[name]
        end = event.start + event.length
        seconds = event.length / 1e6
        if event.is_async:  # collectives overlap, and the time that they share counts once
            counted_until = max(async_ends.get(name, 0.0), event.start)
            seconds = max(0.0, end - counted_until) / 1e6
            async_ends[name] = max(end, counted_until)
        op["calls"] = (op["calls"] or 0) + 1
        op["flops"] += event.flops
        op["self_seconds"] += seconds
        if not any(outer is op for _, outer in stack):
            op["total_seconds"] += seconds
        op_by_number[event.number] = op
        if not event.is_async:
            if stack:
                parent_end, parent = stack[-1]
                parent["self_seconds"] -= min(seconds, (parent_end - event.start) / 1e6)
            stack.append((end, op))
    for event in events:
        if event.on_device and event.number and event.number in op_by_number:
            op_by_number[event.number]["device_seconds"] += event.length / 1e6
    for op in table.values():
        op["self_seconds"] = max(op["self_seconds"], 0.0)
    return top_operators(table.values())


def work(events: Sequence[ProfilerEvent]) -> dict[str, float]:
    """Each operator's share of the time that `timeline` does not give to collectives.

    Self time will not do: a range around backward() holds the wait for the other ranks, and so lasts
    as long on a fast rank as on the slow one. On an accelerator an operator has its kernels' time,
    and its time on the host while the device is idle.
    """
    compute, collectives, collective_threads = _classify(events)
    host = _outermost_first(
        event
        for event in events
        if not (event.on_device or event.is_async or event.name == MEMORY_EVENT)
        and event.thread not in collective_threads
    )
    if not host:
        return {}
    origin = host[0].start / 1e6
    starts_and_lengths = np.array([(event.start - origin * 1e6, event.length) for event in host])
    edges = starts_and_lengths.cumsum(axis=1).ravel() / 1e6  # each event's start and end, in turn
    # Up to each edge, the time that is not spent in a collective, nor in a kernel on an accelerator.
    host_time = edges - _covered([*compute, *collectives], origin, edges)
    if not any(event.on_device for event in events):
        host_time += _covered(compute, origin, edges)
    at_start, at_end = host_time.reshape(-1, 2).T
    seconds: defaultdict[str, float] = defaultdict(float)
    stacks: defaultdict[int, list[ProfilerEvent]] = defaultdict(list)  # by thread, the open events
    for event, spent in zip(host, (at_end - at_start).tolist()):
        stack = stacks[event.thread]
        while stack and stack[-1].start + stack[-1].length <= event.start:
            stack.pop()
        seconds[_name(event)] += spent
        if stack:
            seconds[_name(stack[-1])] -= spent
        stack.append(event)
    launchers = {event.number: event for event in host if event.number}
    for kernel in compute:
        if kernel.on_device:
            seconds[_name(launchers.get(kernel.number, kernel))] += kernel.length / 1e6
    # ProfilerStep spans a whole step, so its own time is what lies outside operators.
    left_out = (*_COLLECTIVE_CALLS, "ProfilerStep")
    return top_work({name: spent for name, spent in seconds.items() if not name.startswith(left_out)})


def _name(event: ProfilerEvent) -> str:
    return "ProfilerStep" if event.name.startswith("ProfilerStep#") else event.name


def is_collective(event: ProfilerEvent) -> bool:
    if event.on_device:
        return any(word in event.name.lower() for word in ("nccl", "rccl", "ccl::", "oneccl"))
    return event.name.startswith(_BACKENDS)


def timeline(
    events: Sequence[ProfilerEvent], start: float, seconds: float
) -> tuple[list[float], list[float]]:
    """Cumulative seconds of compute, and of collectives that no compute overlaps.

    On an accelerator the host only queues work, so the device's kernels are what counts.
    """
    compute, collectives, _ = _classify(events)
    times = np.linspace(0, seconds, _TIMELINE_POINTS)
    computing = _covered(compute, start, times)
    exposed = _covered([*compute, *collectives], start, times) - computing
    return computing.round(6).tolist(), exposed.round(6).tolist()


def _classify(events: Sequence[ProfilerEvent]) -> tuple[list[ProfilerEvent], list[ProfilerEvent], set[int]]:
    """The events that compute, the collectives, and the threads that only serve collectives."""
    collectives = [event for event in events if is_collective(event)]
    if any(event.on_device for event in events):
        kernels = [event for event in events if event.on_device and not is_collective(event)]
        return kernels, collectives, set()
    # Copies that a collective makes on its own thread are part of it.
    calling_threads = {event.thread for event in events if event.name.startswith("c10d::")}
    collective_threads = {event.thread for event in collectives} - calling_threads
    compute = [
        event
        for event in events
        if event.name.startswith(_COMPUTE) and event.thread not in collective_threads
    ]
    return compute, collectives, collective_threads


def _covered(events: Sequence[ProfilerEvent], origin: float, times: np.ndarray) -> np.ndarray:
    """The length of the union of the events, up to each of `times`."""
    if not events:
        return np.zeros_like(times)
    spans = sorted((event.start - origin * 1e6, event.length) for event in events)
    starts, lengths = np.array(spans).T / 1e6
    # Trim each span to the part that earlier ones do not cover.
    ends = np.maximum.accumulate(starts + lengths)
    starts = np.maximum(starts, np.concatenate(([-np.inf], ends[:-1])))
    # The covered time rises during a span and is flat between spans.
    covered_at_end = np.cumsum(ends - starts)
    covered_at_start = covered_at_end - (ends - starts)
    edges = np.stack([starts, ends], axis=1).ravel()
    covered = np.interp(times, edges, np.stack([covered_at_start, covered_at_end], axis=1).ravel())
    return covered - covered[0]
