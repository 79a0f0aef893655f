"""From the torch profiler's events to a table of operators, and to where the time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ezpz_nb.compat.profiler import Event
from ezpz_nb.protocol.profile import Operator
from ezpz_nb.views.text import plain

MAX_OPERATORS = 300
_MAX_WORK, _NAME_LENGTH = 100, 200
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
    """Few and short enough to send from every rank."""
    short: defaultdict[str, float] = defaultdict(float)
    for name, spent in seconds.items():
        short[plain(name, _NAME_LENGTH)] += spent
    largest = sorted(short.items(), key=lambda item: -item[1])[:_MAX_WORK]
    return {name: round(spent, 6) for name, spent in largest if spent >= 1e-6}


def fold(events: Sequence[Event]) -> list[Operator]:
    """Self time is an operator's time less that of the operators inside it."""
    table: dict[str, Operator] = {}
    launched_by: dict[int, Operator] = {}
    open_on: dict[int, list[tuple[float, Operator]]] = {}
    async_until: dict[str, float] = {}
    on_host = (event for event in events if not event.on_device)
    for event in sorted(on_host, key=lambda event: (event.start, -event.length)):
        stack = open_on.setdefault(event.thread, [])
        while stack and stack[-1][0] <= event.start:
            stack.pop()
        if event.name == "[memory]":
            if event.memory > 0:
                for outer in {id(outer): outer for _, outer in stack}.values():
                    outer["memory_bytes"] += event.memory
            continue
        name = _name(event)
        op = table.get(name) or table.setdefault(name, empty_operator(name))
        seconds = event.length / 1e6
        if event.is_async:  # collectives overlap, and the time that they share counts once
            end, covered = event.start + event.length, max(async_until.get(name, 0.0), event.start)
            seconds, async_until[name] = max(0.0, end - covered) / 1e6, max(end, covered)
        op["calls"] = (op["calls"] or 0) + 1
        op["flops"] += event.flops
        op["self_seconds"] += seconds
        if not any(outer is op for _, outer in stack):
            op["total_seconds"] += seconds
        launched_by[event.number] = op
        if not event.is_async:
            if stack:
                stack[-1][1]["self_seconds"] -= min(seconds, (stack[-1][0] - event.start) / 1e6)
            stack.append((event.start + event.length, op))
    for event in events:
        if event.on_device and event.number and event.number in launched_by:
            launched_by[event.number]["device_seconds"] += event.length / 1e6
    for op in table.values():
        op["self_seconds"] = max(op["self_seconds"], 0.0)
    return top_operators(table.values())


def work(events: Sequence[Event]) -> dict[str, float]:
    """Each operator's share of the time that `timeline` does not give to collectives.

    Self time will not do: a range round backward() holds the wait for the other ranks, and so lasts
    as long on a fast rank as on the slow one. On an accelerator an operator has its kernels' time,
    and its time on the host while the device is idle.
    """
    compute, collectives, workers = _sort_out(events)
    host = [event for event in events if not (event.on_device or event.is_async or event.name == "[memory]")]
    host = sorted(
        (event for event in host if event.thread not in workers), key=lambda e: (e.start, -e.length)
    )
    if not host:
        return {}
    origin = host[0].start / 1e6
    spans = np.array([(event.start - origin * 1e6, event.length) for event in host])
    edges = spans.cumsum(axis=1).ravel() / 1e6  # each event's start and end
    free = edges - _covered([*compute, *collectives], origin, edges)
    if not any(event.on_device for event in events):
        free += _covered(compute, origin, edges)
    seconds: defaultdict[str, float] = defaultdict(float)
    open_on: defaultdict[int, list[Event]] = defaultdict(list)
    for event, spent in zip(host, (free[1::2] - free[::2]).tolist()):
        stack = open_on[event.thread]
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


def _name(event: Event) -> str:
    return "ProfilerStep" if event.name.startswith("ProfilerStep#") else event.name


def is_collective(event: Event) -> bool:
    if event.on_device:
        return any(word in event.name.lower() for word in ("nccl", "rccl", "ccl::", "oneccl"))
    return event.name.startswith(_BACKENDS)


def timeline(events: Sequence[Event], start: float, seconds: float) -> tuple[list[float], list[float]]:
    """Cumulative seconds of compute, and of collectives that no compute overlaps.

    On an accelerator the host only queues work, so the device's kernels are what counts.
    """
    compute, collectives, _ = _sort_out(events)
    times = np.linspace(0, seconds, _TIMELINE_POINTS)
    computing = _covered(compute, start, times)
    exposed = _covered([*compute, *collectives], start, times) - computing
    return computing.round(6).tolist(), exposed.round(6).tolist()


def _sort_out(events: Sequence[Event]) -> tuple[list[Event], list[Event], set[int]]:
    """The events that compute, the collectives, and the threads that only serve collectives."""
    collectives = [event for event in events if is_collective(event)]
    if any(event.on_device for event in events):
        return [event for event in events if event.on_device and not is_collective(event)], collectives, set()
    # Copies that a collective makes on its own thread are part of it.
    workers = {event.thread for event in collectives} - {
        event.thread for event in events if event.name.startswith("c10d::")
    }
    compute = [event for event in events if event.name.startswith(_COMPUTE) and event.thread not in workers]
    return compute, collectives, workers


def _covered(events: Sequence[Event], origin: float, times: np.ndarray) -> np.ndarray:
    """The length of the union of the events, up to each of `times`."""
    if not events:
        return np.zeros_like(times)
    starts, lengths = np.array(sorted((event.start - origin * 1e6, event.length) for event in events)).T / 1e6
    ends = np.maximum.accumulate(starts + lengths)
    starts = np.maximum(starts, np.concatenate(([-np.inf], ends[:-1])))  # what earlier events do not cover
    totals = np.cumsum(ends - starts)
    knots = np.stack([starts, ends], axis=1).ravel()
    covered = np.interp(times, knots, np.stack([totals - (ends - starts), totals], axis=1).ravel())
    return covered - covered[0]
