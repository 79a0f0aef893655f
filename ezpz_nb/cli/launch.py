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
from collections.abc import Callable, Sequence

from ezpz_nb.cli.lines import RankLines
from ezpz_nb.cli.outcome import Outcome, exit_code, explain
from ezpz_nb.cli.rank import CONTACT, ENDING_SIGNALS, USER_SIGNALS
from ezpz_nb.job.launch.diagnose import launcher_is_stuck
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.launch.plan import LaunchPlan, plan_launch
from ezpz_nb.job.schedulers import require_running
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.system.lifetime import adopt_orphans, wake_on_signals
from ezpz_nb.system.processes import end_process_tree, end_processes, process_tree
from ezpz_nb.system.state_dir import create_run_dir, name_run_dir

SECONDS_AFTER_SIGNAL = 60  # for a rank to save a checkpoint
SECONDS_AFTER_FAILURE = 15
_SECONDS_FOR_LAUNCHER = 5
_LOG_CHARACTERS = 64_000
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    # Open MPI 4 and 5 would print a page about the failed rank that did not call MPI_Finalize.
    "OMPI_MCA_orte_allowed_exit_without_sync": "1",
    "PRTE_MCA_prte_allowed_exit_without_sync": "1",
}


def launch(
    options: LaunchOptions,
    program: Sequence[str],
    dry_run: bool,
    on_signal: Callable[[], None] = lambda: None,
    on_lost_rank: Callable[[], None] = lambda: None,
) -> int:
    """`program` is a script, `-m` and a module, or `--` and a command, with its arguments."""
    run_dir = name_run_dir("launch")
    environ = {**_DEFAULTS, **os.environ, CONTACT: ""}
    plan = plan_launch(
        options, [sys.executable, "-m", "ezpz_nb.cli.rank", *program], run_dir, environ=environ
    )
    if dry_run:
        print(plan.describe())
        return 0
    require_running(plan.allocation, os.environ)
    for note in plan.notes:
        _say(note)
    woken = wake_on_signals((*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGCHLD))
    inherited = set(process_tree(os.getpid()))  # such as the tee of `> >(tee log)`
    create_run_dir(run_dir)
    try:
        plan.write_files()
        return _Launch(plan, woken, on_signal).run(on_lost_rank)
    finally:
        end_processes(set(process_tree(os.getpid())) - inherited, grace=1)
        shutil.rmtree(run_dir, ignore_errors=True)


class _Launch:
    """The event loop of one launch: its launcher's processes, the ranks' connections and our signals."""

    def __init__(self, plan: LaunchPlan, woken: int, on_signal: Callable[[], None]) -> None:
        self.plan, self.on_signal = plan, on_signal
        self.selector = selectors.DefaultSelector()
        self.selector.register(woken, selectors.EVENT_READ, lambda: self._on_signals(os.read(woken, 256)))
        self.lines = RankLines(plan.address, plan.world_size, self.selector)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.log = ""
        self.signal: int | None = None
        self.deadline = float("inf")

    def run(self, on_lost_rank: Callable[[], None]) -> int:
        lines = self.lines
        try:
            self._start()
            launcher_code = self._watch()
        finally:
            lines.close()
            self._end_launcher()
        outcome = Outcome(
            frozenset(lines.arrived), lines.ended, lines.failure, launcher_code, self.signal, self.log
        )
        for sentence in explain(self.plan, outcome):
            _say(sentence)
        if lines.failure and lines.failure.code is None:
            on_lost_rank()
        return exit_code(self.plan, outcome)

    def _start(self) -> None:
        adopt_orphans()
        errors, writer = os.pipe()
        self.selector.register(errors, selectors.EVENT_READ, lambda: self._copy_errors(errors))
        for index, command in enumerate(self.plan.commands):
            try:
                process = subprocess.Popen(
                    command.argv,
                    env={**command.env, CONTACT: self.lines.contact},
                    stdin=self._input() if index == 0 else subprocess.DEVNULL,
                    stderr=writer,
                    start_new_session=True,  # the terminal's Ctrl-C comes here only, and goes on once
                )
            except OSError as error:
                raise StartError(
                    f"Cannot run {command.argv[0]} ({error.strerror}): check --launcher."
                ) from None
            self.processes.append(process)
        os.close(writer)

    def _input(self) -> int | None:
        """A terminal is relayed, because Open MPI will not read one from another session."""
        if not os.isatty(0):
            return None
        if not _in_foreground():
            return subprocess.DEVNULL
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self.selector.register(0, selectors.EVENT_READ, lambda: self._copy_typing(writer))
        return reader

    def _copy_typing(self, writer: int) -> None:
        with contextlib.suppress(OSError):
            if _in_foreground() and (typed := os.read(0, 4096)):
                os.write(writer, typed)
                return
        self.selector.unregister(0)
        os.close(writer)

    def _watch(self) -> int | None:
        """Return the launcher's exit code if it ended by itself, or None when it must be ended."""
        size, lines = self.plan.world_size, self.lines
        start_deadline = time.monotonic() + self.plan.start_timeout

        def never_starts() -> bool:
            overdue = bool(lines.arrived) and time.monotonic() > start_deadline
            return len(lines.arrived) < size and (overdue or launcher_is_stuck(self.log))

        self._serve_until(lambda: bool(lines.failure or self.signal) or never_starts())
        if self.signal:
            self._serve_until(lambda: lines.ended >= size)
        elif lines.failure:
            if lines.failure.code is None:  # after MPI_Abort the launcher is about to end, and knows why
                self._serve_until(lambda: False, seconds=2)
            if self._launcher_runs():
                lines.send_signal(signal.SIGTERM, to_latecomers=True)
                self.deadline = time.monotonic() + SECONDS_AFTER_FAILURE
            self._serve_until(lambda: lines.ended >= size)
        if self._launcher_runs():
            return None
        self._drain()
        return next((process.returncode for process in self.processes if process.returncode), 0)

    def _end_launcher(self) -> None:
        all_arrived = len(self.lines.arrived) >= self.plan.world_size
        self.deadline = float("inf")
        self._serve_until(lambda: False, seconds=_SECONDS_FOR_LAUNCHER if all_arrived else 0.7)
        for process in self.processes:
            if process.poll() is None:
                end_process_tree(process.pid)
                process.wait()
        self._drain()

    def _launcher_runs(self) -> bool:
        return any(process.poll() is None for process in self.processes)

    def _serve_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        limit = time.monotonic() + seconds
        while self._launcher_runs() and not done() and time.monotonic() < min(limit, self.deadline):
            self._serve(0.2)

    def _drain(self) -> None:
        limit = time.monotonic() + 1  # a stray process may go on writing
        while self._serve(0) and time.monotonic() < limit:
            pass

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
                at_once = not self.lines.arrived or (self.signal is not None and number == signal.SIGINT)
                grace = 0 if at_once else SECONDS_AFTER_SIGNAL
                self.deadline = min(self.deadline, time.monotonic() + grace)
                is_first, self.signal = self.signal is None, self.signal or number
                if is_first:
                    self.on_signal()

    def _copy_errors(self, errors: int) -> None:
        chunk = os.read(errors, 65536)
        if not chunk:
            self.selector.unregister(errors)
        self.log = (self.log + chunk.decode(errors="replace"))[-_LOG_CHARACTERS:]
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ezpz-nb: {text}", file=sys.stderr, flush=True)
