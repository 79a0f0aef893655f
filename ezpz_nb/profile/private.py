"""The private API of torch and pyinstrument that profiles need."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ezpz_nb.protocol.errors import EzpzError


class Event(NamedTuple):
    start: float  # microseconds of Unix time
    length: float
    name: str
    thread: int  # on a device, the stream
    on_device: bool
    is_async: bool
    number: int  # on a device, that of the operator which launched it
    flops: int
    memory: int


def start_recording(device_type: str, **options: bool) -> None:
    """torch's public profiler turns each event into Python objects, at ten times the cost of `read_events`."""
    import torch

    if not hasattr(torch.autograd, "_disable_profiler"):
        raise EzpzError(f"Cannot profile operators on torch {torch.__version__}. Profile Python instead.")
    if torch.autograd._profiler_enabled():
        raise EzpzError("Another torch profiler is running on this rank: stop it first.")
    device: dict[str, Any] = {"use_device": device_type} if device_type in ("cuda", "xpu") else {}
    if device_type == "cuda" and not hasattr(torch.profiler.ProfilerActivity, "XPU"):  # older torch
        device = {"use_cuda": True}
    torch.autograd.profiler.profile(use_kineto=True, **device, **options).__enter__()


def stop_recording() -> Any:
    import torch

    getattr(torch.autograd.profiler, "_run_on_profiler_stop", lambda: None)()
    return torch.autograd._disable_profiler()


def results_of(profiler: Any) -> Any:
    """What `stop_recording` returns, from a `torch.profiler.profile` whose trace is ready."""
    return profiler.profiler.kineto_results


def set_recording(enabled: bool) -> None:
    """Pause or resume on this thread. Operators that have begun still end safely."""
    import torch

    torch.autograd._enable_record_function(enabled)


def in_backward() -> bool:
    """Autograd restores the thread's profiler state when it ends, undoing whatever was changed meanwhile."""
    import torch

    return bool(torch._C._current_graph_task_id() != -1)


def read_events(results: Any) -> list[Event]:
    from torch.autograd import DeviceType

    events = []
    for raw in results.events():
        if hasattr(raw, "start_ns"):
            start, length = raw.start_ns() / 1000, raw.duration_ns() / 1000
        else:
            start, length = raw.start_us(), raw.duration_us()
        name = raw.name()
        if name == "[memory]":
            events.append(Event(start, 0, name, raw.start_thread_id(), False, False, 0, 0, raw.nbytes()))
        elif raw.device_type() == DeviceType.CPU:
            number = 0 if raw.linked_correlation_id() else raw.correlation_id()  # not a driver's call
            is_async = raw.is_async() or raw.start_thread_id() != raw.end_thread_id()
            events.append(
                Event(start, length, name, raw.start_thread_id(), False, is_async, number, raw.flops(), 0)
            )
        elif not getattr(raw, "is_user_annotation", bool)():
            events.append(
                Event(
                    start,
                    length,
                    name,
                    raw.device_resource_id(),
                    True,
                    False,
                    raw.linked_correlation_id(),
                    0,
                    0,
                )
            )
    return events


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Keep the profiler's own chatter, such as a line a second about earlier allocations, out of the output."""
    import torch

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
        level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (OSError, StopIteration, ValueError):
        level = ctypes.c_int()
    before, level.value = level.value, max(level.value, 2)
    try:
        yield
    finally:
        level.value = before


def live_samples(profiler: Any) -> list[tuple[list[str], float]]:
    """The list that a running pyinstrument profiler appends its samples to."""
    return getattr(getattr(profiler, "_active_session", None), "frame_records", [])
