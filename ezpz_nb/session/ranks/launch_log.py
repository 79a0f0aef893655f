"""Follows the launcher's output, in which the keepers and the head write their reports."""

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
        self.news = ""  # the other text that `new_reports` last read, with any unfinished line
        self._offset = 0

    def new_reports(self) -> list[dict[str, Any]]:
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
        except OSError:
            return []
        self._offset += sum(len(line) + 1 for line in lines)
        reports = [read_report(line.decode(errors="replace")) for line in lines]
        others = [line for line, report in zip(lines, reports) if not report]
        self.news = b"\n".join([*others, unfinished]).decode(errors="replace")
        return [report for report in reports if report]

    def text(self, last: int | None = None, with_deaths: bool = True) -> str:
        """Return the log for a person to read, without the reports of a good start."""
        lines: list[str] = []
        outputs = set()  # ranks often die with the same output, which is shown once
        # The user may have cleared the folder, and deaths must still be reported.
        content = self.path.read_text(errors="replace") if self.path.exists() else ""
        for line in content.splitlines():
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
