"""Tells whether data is moving to or from this rank.

Closing a gloo connection in mid-transfer can leave its work stuck for good, so repair first waits until
the ranks are at rest, or else until the bytes that they receive have almost stopped growing.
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

from ezpz_nb.compat import gloo_threads

_BYTES_RECEIVED = struct.Struct("=128xQ")  # tcpi_bytes_received in Linux's struct tcp_info
_COUNT = struct.Struct("=i")
_IGNORED_BYTES = 4096  # ezpz_nb's own small messages stay queued until they are acknowledged


def measure() -> tuple[int, float | None]:
    """Return the bytes received over TCP; and the main thread's CPU time, if the rank is at rest.

    At rest, no socket holds data and all of gloo's threads sleep. Only Linux can tell.
    """
    if not hasattr(socket, "TCP_INFO"):
        return 0, None
    received = queued = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, struct.error):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            # SOCK_NONBLOCK only describes the object: it stops Python from changing the shared socket.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with socket.fromfd(descriptor, socket.AF_INET, kind) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                received += _BYTES_RECEIVED.unpack(info)[0]
                for queue in (termios.FIONREAD, termios.TIOCOUTQ):
                    queued += _COUNT.unpack(fcntl.ioctl(connection, queue, bytes(_COUNT.size)))[0]
    if queued > _IGNORED_BYTES or not gloo_threads.all_sleep():
        return received, None
    cpu_clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    return received, time.clock_gettime(cpu_clock)
