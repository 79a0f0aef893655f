"""The one interface through which this package uses an accelerator, whoever made it.

It goes through the device's module, such as `torch.cuda`, which every supported torch has, and which a
vendor's package registers for a PrivateUse1 device. Apple's `mps` does not count as an accelerator here: it
has no device index, streams or collectives.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_BUILT_IN = ("cuda", "xpu")
_RELAXED_CAPTURE_MODE = 2  # in CUDA and in HIP


def types() -> tuple[str, ...]:
    """Return the device types that count as accelerators in this process, the preferred one first."""
    import torch

    try:
        chosen = torch.accelerator.current_accelerator()
    except (AttributeError, RuntimeError):  # torch 2.6 raises if there is none, and earlier ones cannot say
        return _BUILT_IN
    if chosen is None or chosen.type in (*_BUILT_IN, "cpu", "mps"):
        return _BUILT_IN
    return (chosen.type, *_BUILT_IN)


def is_accelerator(device_type: str) -> bool:
    return device_type != "cpu" and (device_type in _BUILT_IN or device_type in types())


def module_of(device: torch.device) -> Any:
    import torch

    return getattr(torch, device.type)


def memory_function(device: torch.device, name: str) -> Callable[[torch.device], Any]:
    """Return a function such as `memory_allocated`. A vendor may leave these to `torch.accelerator`."""
    import torch

    return getattr(module_of(device), name, None) or getattr(torch.accelerator, name)


def graph_class(device: torch.device) -> type | None:
    """Return the class of the device's captured graphs, such as `CUDAGraph`, if it has one."""
    return getattr(module_of(device), f"{device.type.upper()}Graph", None)


def wait_for_current_stream(device: torch.device) -> None:
    """Return at once if the device is no accelerator."""
    if is_accelerator(device.type):
        module_of(device).current_stream(device).synchronize()


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's stream is being captured into a graph."""
    if not is_accelerator(device.type):
        return False
    ask = getattr(module_of(device), "is_current_stream_capturing", None)
    return bool(ask and ask())


@contextlib.contextmanager
def from_any_thread(device: torch.device) -> Iterator[None]:
    """Let a thread other than the training thread use `device`.

    A new thread's current device is the first one, where it would open a context of half a gigabyte. And by
    default, its wait for a stream would cancel the capture of a graph on any other thread.
    """
    if not is_accelerator(device.type):
        yield
        return
    exchange_mode = _capture_mode_exchanger(device.type)
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    with module_of(device).device(device):
        exchange_mode(ctypes.byref(mode))
        try:
            yield
        finally:
            exchange_mode(ctypes.byref(mode))


@contextlib.contextmanager
def on_new_stream(device: torch.device) -> Iterator[None]:
    """Run the block on any thread, without waiting for the work that the training thread has queued."""
    with from_any_thread(device), contextlib.ExitStack() as stack:
        if is_accelerator(device.type):
            module = module_of(device)
            stack.enter_context(module.stream(module.Stream(device)))
        yield


@functools.cache
def _capture_mode_exchanger(device_type: str) -> Callable[[Any], object]:
    """Return the driver's function that swaps a thread's capture mode. torch does not expose it."""
    import torch

    with contextlib.suppress(OSError, AttributeError):  # other vendors' builds call their devices cuda too
        if device_type == "cuda" and torch.version.hip:
            # Looking through torch's own library finds the copy of HIP that torch has loaded.
            return ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
        if device_type == "cuda":
            return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    return lambda mode: None
