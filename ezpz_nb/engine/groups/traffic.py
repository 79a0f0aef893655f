"""Counts the bytes that this rank has received over TCP.

Closing a gloo connection in mid-transfer can leave its work stuck for good, so repair first waits until
this count all but stands still.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct

_BYTES_RECEIVED = struct.Struct("=128xQ")  # tcpi_bytes_received in Linux's struct tcp_info


def bytes_received() -> int:
    """Sum over this process's TCP connections. Other systems than Linux give 0."""
    if not hasattr(socket, "TCP_INFO"):
        return 0
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, struct.error):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            # SOCK_NONBLOCK only describes the object: it keeps Python from changing the shared socket.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with socket.fromfd(descriptor, socket.AF_INET, kind) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                total += _BYTES_RECEIVED.unpack(info)[0]
    return total
