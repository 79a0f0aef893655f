"""Follows the launcher's output, in which keepers and the supervisor report."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Any

from ezpz_nb.protocol.reports import read_report

_LIKELY_CAUSES = {
    "SIGKILL": " (the usual sender is the system, when memory runs out)",
    "SIGSEGV": " (a crash in compiled code)",
    "SIGBUS": " (often a full /dev/shm)",
}


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}{_LIKELY_CAUSES.get(name, '')}"


class LaunchLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.news = ""  # what `new_reports` last read besides reports, an unfinished line included
        self._offset = 0

    def new_reports(self) -> list[dict[str, Any]]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
        except OSError:
            return []
        self._offset += sum(map(len, lines)) + len(lines)
        reports = [read_report(line.decode(errors="replace")) for line in lines]
        others = [line for line, report in zip(lines, reports) if not report]
        self.news = b"\n".join([*others, unfinished]).decode(errors="replace")
        return list(filter(None, reports))

    def text(self, last: int | None = None, with_deaths: bool = True) -> str:
        """Return the log for a person to read, without the reports of a good start."""
        lines: list[str] = []
        outputs = set()
        # A user may have cleared the folder, and deaths must be told all the same.
        for line in self.path.read_text(errors="replace").splitlines() if self.path.exists() else ():
            report = read_report(line)
            if report is None:
                lines.append(line)
            elif report["kind"] == "exited":
                lines.append(f"The {report['role']} {describe_exit(report['code'])}.")
            elif report["kind"] == "failed":
                lines += report["output"].splitlines()
            elif report["kind"] == "ended" and with_deaths:
                if report["output"] not in outputs:
                    outputs.add(report["output"])
                    lines += report["output"].splitlines()
                lines.append(f"Process {report['pid']} on {report['host']} {describe_exit(report['code'])}.")
        return "\n".join(lines[-last:] if last else lines)
