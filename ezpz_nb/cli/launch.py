"""`ezpz-nb launch`: starts the ranks, passes signals on to them, and ends every process that remains."""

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

from ezpz_nb.cli.connections import RankConnections
from ezpz_nb.cli.outcome import LaunchOutcome, exit_code, explain
from ezpz_nb.cli.rank import ENDING_SIGNALS, SERVER_VARIABLE, USER_SIGNALS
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
    is_time_limit: Callable[[int], bool] = lambda signal_number: False,
) -> int:
    """Run `program` on every rank, and return the exit code.

    `program` is a script, or `-m` and a module, or `--` and a command. Its arguments follow.
    A signal for which `is_time_limit` holds ends the launch, as SIGTERM does.
    """
    run_dir = name_run_dir("launch")
    environ = {**_DEFAULTS, **os.environ, SERVER_VARIABLE: ""}
    plan = plan_launch(
        options, [sys.executable, "-m", "ezpz_nb.cli.rank", *program], run_dir, environ=environ
    )
    if dry_run:
        print(plan.describe())
        return 0
    require_running(plan.allocation, os.environ)
    for note in plan.notes:
        _report(note)
    signal_fd = wake_on_signals((*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGCHLD))
    # Leave alone the children that exist already, such as the tee of `> >(tee log)`.
    inherited = set(process_tree(os.getpid()))
    create_run_dir(run_dir)
    try:
        plan.write_files()
        return _LaunchLoop(plan, signal_fd, on_signal, is_time_limit).run(on_lost_rank)
    finally:
        end_processes(set(process_tree(os.getpid())) - inherited, grace=1)
        shutil.rmtree(run_dir, ignore_errors=True)


class _LaunchLoop:
    """The event loop of one launch: its launcher's processes, the ranks' connections, and signals."""

    def __init__(
        self,
        plan: LaunchPlan,
        signal_fd: int,
        on_signal: Callable[[], None],
        is_time_limit: Callable[[int], bool],
    ) -> None:
        self.plan = plan
        self.on_signal = on_signal
        self.is_time_limit = is_time_limit
        self.selector = selectors.DefaultSelector()
        self.selector.register(
            signal_fd, selectors.EVENT_READ, lambda: self._on_signals(os.read(signal_fd, 256))
        )
        self.ranks = RankConnections(plan.address, plan.world_size, self.selector)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.log = ""  # the end of the launcher's standard error
        self.signal: int | None = None  # the first signal that asked the launch to end
        self.deadline = float("inf")  # when to stop waiting for the ranks

    def run(self, on_lost_rank: Callable[[], None]) -> int:
        ranks = self.ranks
        try:
            self._start()
            launcher_code = self._watch()
        finally:
            ranks.close()
            self._end_launcher()
        outcome = LaunchOutcome(
            connected=frozenset(ranks.connected),
            ended=ranks.ended,
            failure=ranks.failure,
            launcher_code=launcher_code,
            signal=self.signal,
            log=self.log,
        )
        for sentence in explain(self.plan, outcome):
            _report(sentence)
        if ranks.failure and ranks.failure.code is None:
            on_lost_rank()
        return exit_code(self.plan, outcome)

    def _start(self) -> None:
        adopt_orphans()
        errors, writer = os.pipe()
        self.selector.register(errors, selectors.EVENT_READ, lambda: self._relay_stderr(errors))
        for index, command in enumerate(self.plan.commands):
            try:
                process = subprocess.Popen(
                    command.argv,
                    env={**command.env, SERVER_VARIABLE: self.ranks.address_and_token},
                    stdin=self._stdin_for_launcher() if index == 0 else subprocess.DEVNULL,
                    stderr=writer,
                    start_new_session=True,  # so Ctrl-C reaches only this process, which relays it once
                )
            except OSError as error:
                raise StartError(
                    f"Cannot run {command.argv[0]} ({error.strerror}): check --launcher."
                ) from None
            self.processes.append(process)
        os.close(writer)

    def _stdin_for_launcher(self) -> int | None:
        """Relay a terminal through a pipe, because Open MPI will not read another session's terminal."""
        if not os.isatty(0):
            return None
        if not _in_foreground():
            return subprocess.DEVNULL
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self.selector.register(0, selectors.EVENT_READ, lambda: self._relay_terminal_input(writer))
        return reader

    def _relay_terminal_input(self, writer: int) -> None:
        with contextlib.suppress(OSError):
            if _in_foreground() and (typed := os.read(0, 4096)):
                os.write(writer, typed)
                return
        self.selector.unregister(0)
        os.close(writer)

    def _watch(self) -> int | None:
        """Return the launcher's exit code if it ended by itself, or None when it must be ended."""
        size = self.plan.world_size
        ranks = self.ranks
        start_deadline = time.monotonic() + self.plan.start_timeout

        def start_has_failed() -> bool:
            if len(ranks.connected) >= size:
                return False
            # If no rank has connected, a firewall may be in the way, and the ranks may be running well.
            overdue = bool(ranks.connected) and time.monotonic() > start_deadline
            return overdue or launcher_is_stuck(self.log)

        self._handle_events_until(lambda: bool(ranks.failure or self.signal) or start_has_failed())
        if self.signal:
            self._handle_events_until(lambda: ranks.ended >= size)
        elif ranks.failure:
            if ranks.failure.code is None:
                # The cause may be MPI_Abort. Give the launcher time to exit, since its code says why.
                self._handle_events_for(2)
            if self._launcher_is_running():
                ranks.send_signal(signal.SIGTERM, also_to_later_ranks=True)
                self.deadline = time.monotonic() + SECONDS_AFTER_FAILURE
            self._handle_events_until(lambda: ranks.ended >= size)
        if self._launcher_is_running():
            return None
        self._drain()
        return next((process.returncode for process in self.processes if process.returncode), 0)

    def _end_launcher(self) -> None:
        all_connected = len(self.ranks.connected) >= self.plan.world_size
        self.deadline = float("inf")
        self._handle_events_for(_SECONDS_FOR_LAUNCHER if all_connected else 0.7)
        for process in self.processes:
            if process.poll() is None:
                end_process_tree(process.pid)
                process.wait()
        self._drain()

    def _launcher_is_running(self) -> bool:
        return any(process.poll() is None for process in self.processes)

    def _handle_events_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        limit = time.monotonic() + seconds
        while self._launcher_is_running() and not done() and time.monotonic() < min(limit, self.deadline):
            self._handle_events(0.2)

    def _handle_events_for(self, seconds: float) -> None:
        self._handle_events_until(lambda: False, seconds)

    def _drain(self) -> None:
        limit = time.monotonic() + 1  # a stray process may go on writing
        while self._handle_events(0) and time.monotonic() < limit:
            pass

    def _handle_events(self, timeout: float) -> bool:
        events = self.selector.select(timeout)
        for key, _ in events:
            key.data()
        return bool(events)

    def _on_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number == signal.SIGCHLD:
                continue
            is_ending = number in ENDING_SIGNALS or self.is_time_limit(number)
            self.ranks.send_signal(number, also_to_later_ranks=is_ending)
            if is_ending:
                is_first = self.signal is None
                is_further_ctrl_c = not is_first and number == signal.SIGINT
                grace = 0 if is_further_ctrl_c or not self.ranks.connected else SECONDS_AFTER_SIGNAL
                self.deadline = min(self.deadline, time.monotonic() + grace)
                if is_first:
                    self.signal = number
                    self.on_signal()

    def _relay_stderr(self, errors: int) -> None:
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


def _report(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ezpz-nb: {text}", file=sys.stderr, flush=True)
