"""`ezpz-nb launch`: run a plan to its end, pass signals on, and leave nothing behind."""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from ezpz_nb.cli.lines import Ending, RankLines
from ezpz_nb.cli.rank import CONTACT, ENDING_SIGNALS, USER_SIGNALS, wake_on_signals
from ezpz_nb.job.diagnose import diagnose_launch, launcher_is_stuck
from ezpz_nb.job.options import LaunchOptions
from ezpz_nb.job.plan import LaunchPlan, plan_launch
from ezpz_nb.job.processes import end_descendants, end_process_tree
from ezpz_nb.job.state import create_run_dir, name_run_dir
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.protocol.lifetime import adopt_orphans

SECONDS_AFTER_SIGNAL = 60  # for a rank to save a checkpoint
SECONDS_AFTER_FAILURE = 5
_SECONDS_FOR_LAUNCHER = 5
_LOG_BYTES = 64_000


def launch(options: LaunchOptions, command: Sequence[str], dry_run: bool) -> int:
    run_dir = name_run_dir("launch")
    environ = {"PYTHONUNBUFFERED": "1", **os.environ, CONTACT: ""}
    plan = plan_launch(
        options, [sys.executable, "-m", "ezpz_nb.cli.rank", *command], run_dir, environ=environ
    )
    if dry_run:
        print(plan.describe())
        return 0
    for note in plan.notes:
        _say(note)
    woken = wake_on_signals((*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGCHLD))
    create_run_dir(run_dir)
    try:
        plan.write_files()
        return _Launch(plan, woken).run()
    finally:
        end_descendants(os.getpid(), grace=1)
        shutil.rmtree(run_dir, ignore_errors=True)


class _Launch:
    def __init__(self, plan: LaunchPlan, woken: int) -> None:
        self.plan = plan
        self.selector = selectors.DefaultSelector()
        self.selector.register(woken, selectors.EVENT_READ, lambda: self._on_signals(os.read(woken, 256)))
        self.lines = RankLines(plan.address, plan.world_size, self.selector)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.log = b""
        self.signal: int | None = None
        self.deadline = float("inf")

    def run(self) -> int:
        self._start()
        try:
            self._watch()
        finally:
            failure = self._first_failure()
            self.lines.close()
            self._wait_for_launcher()
        return self._verdict(failure)

    def _start(self) -> None:
        adopt_orphans()
        errors, writer = os.pipe()
        self.selector.register(errors, selectors.EVENT_READ, lambda: self._copy_errors(errors))
        for index, command in enumerate(self.plan.commands):
            try:
                process = subprocess.Popen(
                    command.argv,
                    env={**command.env, CONTACT: self.lines.contact},
                    stdin=None if index == 0 and _may_read_input() else subprocess.DEVNULL,
                    stderr=writer,
                    start_new_session=True,  # the terminal's Ctrl-C comes here only, and goes on once
                )
            except OSError as error:
                raise StartError(
                    f"Cannot run {command.argv[0]} ({error.strerror}): check --launcher."
                ) from None
            self.processes.append(process)
        os.close(writer)

    def _watch(self) -> None:
        start_deadline = time.monotonic() + self.plan.start_timeout
        while self._launcher_runs() and time.monotonic() < self.deadline:
            self._serve(0.2)
            failure = self._first_failure()
            if failure and self.deadline == float("inf"):
                self.lines.send_signal(signal.SIGTERM, to_latecomers=True)
                self.deadline = time.monotonic() + SECONDS_AFTER_FAILURE
            if failure and len(self.lines.endings) >= self.plan.world_size:
                return
            if len(self.lines.arrived) < self.plan.world_size:
                overdue = self.lines.arrived and time.monotonic() > start_deadline
                if overdue or launcher_is_stuck(self.log.decode(errors="replace")):
                    return
        while self._serve(0) and time.monotonic() < self.deadline and not self._launcher_runs():
            self.deadline = min(self.deadline, time.monotonic() + 1)

    def _wait_for_launcher(self) -> None:
        all_arrived = len(self.lines.arrived) >= self.plan.world_size
        deadline = time.monotonic() + (_SECONDS_FOR_LAUNCHER if all_arrived else 0.7)
        while self._launcher_runs() and time.monotonic() < deadline:
            self._serve(0.05)
        for process in self.processes:
            if process.poll() is None:
                end_process_tree(process.pid)
                process.wait()
        while self._serve(0) and time.monotonic() < deadline:
            pass

    def _launcher_runs(self) -> bool:
        return any(process.poll() is None for process in self.processes)

    def _serve(self, timeout: float) -> bool:
        events = self.selector.select(timeout)
        for key, _ in events:
            key.data()
        return bool(events)

    def _on_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number == signal.SIGCHLD:
                continue
            self.lines.send_signal(number, to_latecomers=number in ENDING_SIGNALS)
            if number in ENDING_SIGNALS:
                at_once = self.signal is not None or not self.lines.arrived
                self.deadline = min(
                    self.deadline, time.monotonic() + (0 if at_once else SECONDS_AFTER_SIGNAL)
                )
                self.signal = self.signal or number

    def _copy_errors(self, errors: int) -> None:
        chunk = os.read(errors, 65536)
        if not chunk:
            self.selector.unregister(errors)
        self.log = (self.log + chunk)[-_LOG_BYTES:]
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()

    def _first_failure(self) -> Ending | None:
        return next((ending for ending in self.lines.endings if ending.code != 0), None)

    def _verdict(self, failure: Ending | None) -> int:
        plan, log = self.plan, self.log.decode(errors="replace")
        launcher_code = next((_shell_code(p.returncode) for p in self.processes if p.returncode), 0)
        code = _shell_code(failure.code) if failure and failure.code else launcher_code
        if (
            failure is None
            and len(self.lines.endings) >= plan.world_size
            and not (launcher_code and not self.signal)
        ):
            return 0
        if self.signal:
            return code if failure and failure.code else 128 + self.signal
        absent = set(range(plan.world_size)) - set(self.lines.arrived)
        if "is rank 0 of 1" in log and (failure or code):
            _say(diagnose_launch(plan, log))
        elif failure and (failure.code or not launcher_code or launcher_code > 128):
            _say(self._describe(failure))
        elif absent and (code or self.lines.arrived):
            _say(f"No word from {plan.name_ranks(absent)}. {diagnose_launch(plan, log)}")
            _say(f"The command was: {plan.command_line(plan.commands[0])}")
        elif not failure:
            return code
        return code or 1

    def _describe(self, failure: Ending) -> str:
        known = failure.rank is not None and failure.rank < self.plan.world_size
        who = self.plan.name_ranks([failure.rank or 0]) if known else "a rank"
        if failure.code is None:
            return f"Lost contact with {who}: its host went down, or it was killed."
        if failure.code < 0:
            return f"The launch failed: {who} died of signal {-failure.code} ({signal.strsignal(-failure.code)})."
        return f"The launch failed: {who} exited with code {failure.code}."


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def _may_read_input() -> bool:
    """A launcher reads its input at once, and in the background would take what is typed to the shell."""
    try:
        return not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ezpz-nb: {text}", file=sys.stderr, flush=True)
