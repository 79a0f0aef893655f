"""Reports to the kernel through the launcher's output, which works even when the engine does not."""

from __future__ import annotations

import json
import os
import socket

MARKER = "@ezpz_nb "
# Launchers forward a write of this size in one piece.
_MAX_BYTES = 4000


def write_report(descriptor: int, kind: str, pid: int, output: str = "", **fields: object) -> None:
    """Report on the engine `pid` of this host, with as much of the end of `output` as fits."""
    while True:
        report = {"kind": kind, "host": socket.gethostname(), "pid": pid, "output": output, **fields}
        line = f"{MARKER}{json.dumps(report)}\n".encode()
        if len(line) <= _MAX_BYTES or not output:
            break
        output = output[len(output) // 4 + 1 :]
    os.write(descriptor, line)


def read_report(line: str) -> dict | None:
    _, marker, text = line.partition(MARKER)
    if not marker:
        return None
    try:
        report = json.loads(text)
    except ValueError:
        return None
    return report if isinstance(report, dict) and "kind" in report else None
