"""The private API of torch and pyinstrument that profiles need."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ezpz_nb.compat import gloo_threads
from ezpz_nb.compat.abilities import PROFILE_OPERATORS, RECOVER
from ezpz_nb.protocol.errors import EzpzError

# torch stores events in blocks of 512, and numbers the blocks with this static variable.
_BLOCK_COUNTER = (
    "_ZZN5torch8profiler4impl19ThreadLocalSubqueue14TorchOpStorage10EventBlock"
    "INS1_21KinetoObserverContext5EventELm512EEC4EvE8counter_"
)
_BYTES_PER_EVENT = 700  # while recording; stopping takes about ten times that


class ProfilerEvent(NamedTuple):
    start: float  # microseconds of Unix time
    length: float
    name: str
    thread: int  # on a device, the stream
    on_device: bool = False
    is_async: bool = False
    number: int = 0  # the correlation id; for an event on a device, that of the operator which launched it
    flops: int = 0
    memory: int = 0


def start_recording(device_type: str, **options: Any) -> None:
    """Start torch's profiler. The public one makes an object of each event, which `read_events` avoids."""
    import torch

    PROFILE_OPERATORS.require()
    if torch.autograd._profiler_enabled():
        raise EzpzError("Another torch profiler is running on this rank: stop it first.")
    device: dict[str, Any] = {"use_device": device_type} if device_type not in ("cpu", "mps") else {}
    if device_type == "cuda" and not hasattr(torch.profiler.ProfilerActivity, "XPU"):  # older torch
        device = {"use_cuda": True}
    torch.autograd.profiler.profile(use_kineto=True, **device, **options).__enter__()


def stop_recording() -> Any:
    import torch

    gloo_threads.wait_for_workers()
    torch.autograd.profiler._run_on_profiler_stop()
    return torch.autograd._disable_profiler()


def results_of(profiler: Any) -> Any:
    """Return the same as `stop_recording`, for a `torch.profiler.profile` whose trace is ready."""
    PROFILE_OPERATORS.require()
    return profiler.profiler.kineto_results


def set_recording(enabled: bool) -> None:
    """Pause or resume on this thread. Operators that have begun still end safely."""
    import torch

    torch.autograd._enable_record_function(enabled)


def in_backward() -> bool:
    """Whether this thread is in a backward pass, whose end undoes any change to the profiler's state."""
    import torch

    return bool(torch._C._current_graph_task_id() != -1)


def read_events(results: Any) -> list[ProfilerEvent]:
    from torch.autograd import DeviceType

    events = []
    for raw in results.events():
        if hasattr(raw, "start_ns"):
            start, length = raw.start_ns() / 1000, raw.duration_ns() / 1000
        else:
            start, length = raw.start_us(), raw.duration_us()
        name = raw.name()
        if name == "[memory]":
            events.append(ProfilerEvent(start, 0, name, raw.start_thread_id(), memory=raw.nbytes()))
        elif raw.device_type() == DeviceType.CPU:
            # A call to the driver is linked to an operator, and gets no number of its own.
            number = 0 if raw.linked_correlation_id() else raw.correlation_id()
            thread = raw.start_thread_id()
            is_async = raw.is_async() or thread != raw.end_thread_id()
            events.append(ProfilerEvent(start, length, name, thread, False, is_async, number, raw.flops()))
        elif not (hasattr(raw, "is_user_annotation") and raw.is_user_annotation()):
            stream, number = raw.device_resource_id(), raw.linked_correlation_id()
            events.append(ProfilerEvent(start, length, name, stream, on_device=True, number=number))
    return events


def _variable(library: str, name: str, kind: Any) -> Any:
    """A variable in one of torch's libraries, or None if this build does not export it."""
    import torch

    try:
        path = next((Path(torch.__file__).parent / "lib").glob(f"{library}.*"))
        return kind.in_dll(ctypes.CDLL(str(path)), name)
    except (OSError, StopIteration, ValueError):
        return None


def count_events() -> Callable[[], int]:
    """Return a function that gives the number of events recorded from now on. Any thread may call it.

    Without torch's counter, the number is estimated from the growth of the process, and tends to be too high.
    """
    blocks = _variable("libtorch_cpu", _BLOCK_COUNTER, ctypes.c_uint64)
    if blocks is not None:
        first = blocks.value
        return lambda: 512 * (blocks.value - first)
    import psutil

    process = psutil.Process()
    resident = process.memory_info().rss
    return lambda: (process.memory_info().rss - resident) // _BYTES_PER_EVENT


def release_memory() -> None:
    """Make glibc return the hundreds of megabytes that stopping the profiler took."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Silence the profiler's warnings, such as a line a second about earlier allocations."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    level = _variable("libc10", "FLAGS_caffe2_log_level", ctypes.c_int)
    if level is None:
        yield
        return
    before = level.value
    level.value = max(before, 2)  # errors only
    try:
        yield
    finally:
        level.value = before


def collectives_so_far() -> int | None:
    """Return how many collectives the default group has begun; None if there is no group, or no count."""
    group = getattr(sys.modules.get("torch.distributed"), "group", None)
    world = getattr(group, "WORLD", None)
    with contextlib.suppress(RuntimeError):
        if world is not None and RECOVER.on:
            from ezpz_nb.compat.c10d import operations_begun  # late, since it imports torch

            # The group's own count would not do. After a repair it is still that of the replaced backend.
            return operations_begun(world)
    return None


def live_samples(profiler: Any) -> list[tuple[list[str], float]]:
    """The list that a running pyinstrument profiler appends its samples to."""
    return getattr(getattr(profiler, "_active_session", None), "frame_records", [])
