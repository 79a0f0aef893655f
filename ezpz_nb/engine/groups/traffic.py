"""Tells whether data is moving to or from this rank.

Closing a gloo connection in mid-transfer can leave its work stuck for good, so repair first waits until
the ranks are at rest, or else until the bytes that they receive all but stand still.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import struct
import termios
import threading
import time
from pathlib import Path

_BYTES_RECEIVED = struct.Struct("=128xQ")  # tcpi_bytes_received in Linux's struct tcp_info
_COUNT = struct.Struct("=i")
_CHATTER_BYTES = 4096  # our own small messages await their acknowledgement for a while
_GLOO_THREADS = {"gloo_tcp_loop", "pt_gloo_runloop"}


def measure() -> tuple[int, float | None]:
    """Return the bytes received over TCP; and the main thread's CPU time, if the rank is at rest.

    At rest, no socket holds data and no thread of gloo's wants to run. Other systems than Linux cannot tell.
    """
    if not hasattr(socket, "TCP_INFO"):
        return 0, None
    received = queued = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, struct.error):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            # SOCK_NONBLOCK only describes the object: it keeps Python from changing the shared socket.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with socket.fromfd(descriptor, socket.AF_INET, kind) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                received += _BYTES_RECEIVED.unpack(info)[0]
                for queue in (termios.FIONREAD, termios.TIOCOUTQ):
                    queued += _COUNT.unpack(fcntl.ioctl(connection, queue, bytes(_COUNT.size)))[0]
    if queued > _CHATTER_BYTES or not _threads_sleep():
        return received, None
    return received, time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


def _threads_sleep() -> bool:
    """An older torch does not name gloo's threads, so nothing is known of them."""
    states = set()
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            name, _, rest = (
                Path("/proc/self/task", task, "stat").read_bytes().partition(b"(")[2].rpartition(b") ")
            )
            states.add((name.decode(errors="replace"), rest[:1]))
    return {each for each in states if each[0] in _GLOO_THREADS} == {(name, b"S") for name in _GLOO_THREADS}
