"""Lets a side thread wait for a CUDA stream while another thread may be capturing a graph."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def _exchange_mode() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):  # not an NVIDIA device
        return lambda _: 0


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Let this thread wait for a stream. By default, CUDA would cancel any other thread's graph capture."""
    mode = ctypes.c_int(_RELAXED)
    _exchange_mode()(ctypes.byref(mode))
    try:
        yield
    finally:
        _exchange_mode()(ctypes.byref(mode))
