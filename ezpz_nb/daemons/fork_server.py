"""Imports torch once on a host, and forks each of that host's ranks from there.

    launcher ── client ╌╌ server ── keeper ── engine

The launcher still starts a process for each rank, the client. It sends its descriptors and variables here,
and then only waits. The keeper is forked too, so that the ranks do not depend on the server once they run.
The server exits when it has no ranks and nobody is connected. A kernel that restarts its ranks stays
connected meanwhile, so that the next launch finds the imports done.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from ezpz_nb.daemons import fork_context, fork_socket
from ezpz_nb.daemons.keeper import Keeper
from ezpz_nb.system.files import read_settings
from ezpz_nb.system.imports import INSTALLED
from ezpz_nb.system.lifetime import SignalWaiter, reap_children

_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_MPI_LIBRARIES = ("libmpi", "libpmi")  # some read the launcher's variables as they are loaded
_IMPORT_SETTINGS = ("path", "recovery")  # those of a launch's settings on which the imports depend


class ForkServer:
    def __init__(self, folder: str, listener_descriptor: int) -> None:
        self._listener = socket.socket(fileno=listener_descriptor)
        self._listener.set_inheritable(False)
        self._listener.listen(fork_socket.BACKLOG)  # again, so that those who connect learn this process's id
        self._folder = folder  # of the latest launch
        self._is_reused = False
        self._settings = read_settings(folder)
        self._context = fork_context.current()
        self._cpus = sorted(os.sched_getaffinity(0))
        self._connections: list[socket.socket] = []
        self._keepers: set[int] = set()
        self._refusal = ""
        self._import_output = b""
        self._variables_read: dict[str, str | None] = {}  # the rank variables on which the imports depend
        self._imported_files: dict[str, Any] = {}

    def preload(self, import_everything: Callable[[], None]) -> None:
        with tempfile.TemporaryFile() as output:
            for standard in (1, 2):
                os.dup2(output.fileno(), standard)
            try:
                with fork_context.noting_reads(self._variables_read):
                    import_everything()
            except Exception as error:  # each rank meets it again, and reports it
                self._refusal = f"the fork server's imports raised {type(error).__name__}"
            sys.stdout.flush()
            sys.stderr.flush()
            self._import_output = os.pread(output.fileno(), os.fstat(output.fileno()).st_size, 0)
        self._imported_files = {path: _version_of(path) for path in _imported_paths()}
        self._refusal = self._refusal or _why_unsafe(self._listener.fileno())
        gc.freeze()  # a collection would write to every object, and so copy every page into each rank

    def serve(self) -> tuple[str, int]:
        """This returns only in a new rank, with its launch's folder and the descriptor of the log."""
        signals = SignalWaiter()
        while True:
            is_needed = self._keepers or self._connections
            ready = signals.wait(None if is_needed else 0, [self._listener, *self._connections])
            if not ready and not is_needed:
                os._exit(0)
            self._keepers -= reap_children().keys()
            if self._listener in ready:
                self._accept()
            for connection in [each for each in self._connections if each in ready]:
                self._connections.remove(connection)
                if forked := self._answer(connection):
                    signals.close()
                    return self._become_rank(connection, *forked)
                connection.close()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        if fork_socket.is_same_user(connection):
            self._connections.append(connection)
        else:
            connection.close()

    def _answer(self, connection: socket.socket) -> tuple[dict[str, Any], list[int]] | None:
        """In the forked process, return the request and its descriptors. In the server, return None."""
        try:
            request, descriptors = fork_socket.receive(connection)
        except EOFError:
            return None
        differences = fork_context.differences(self._context, request["context"])
        for name, value in self._variables_read.items():
            if request["variables"].get(name) != value:
                differences.append(f"variable {name}, which the imports read")
        if request["folder"] != self._folder:
            self._begin_launch(request["folder"], differences)
        refusal = self._refusal
        if differences and not refusal:
            refusal = f"it differs from its host's fork server in: {', '.join(differences[:5])}"
        if not refusal:
            try:
                pid = _fork()
            except OSError as error:
                refusal = f"the fork server could not fork ({error.strerror})"
            else:
                if pid == 0:
                    return request, descriptors
                self._keepers.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(OSError):  # the client may have been ended
            fork_socket.send(connection, {"refusal": refusal})
        return None

    def _begin_launch(self, folder: str, differences: list[str]) -> None:
        """Exit, so that the clients start a new server, unless a new one would import just the same."""
        settings = read_settings(folder)
        has_other_settings = any(settings[name] != self._settings[name] for name in _IMPORT_SETTINGS)
        has_other_files = any(_version_of(path) != version for path, version in self._imported_files.items())
        if differences or has_other_settings or has_other_files:
            self._close_sockets()  # first, so that no client takes an exiting server for a live one
            os._exit(0)
        self._folder = folder
        self._is_reused = True

    def _close_sockets(self) -> None:
        for each in (self._listener, *self._connections):
            each.close()

    def _become_rank(
        self, client: socket.socket, request: dict[str, Any], received: list[int]
    ) -> tuple[str, int]:
        self._close_sockets()
        os.setpgid(0, 0)  # as launchers do, so that a rank which signals its own group reaches no other
        client = _take_descriptors(client, received, request["descriptors"])
        for name in filter(fork_context.is_rank_variable, list(os.environ)):
            del os.environ[name]
        os.environ.update(request["variables"])
        if request["cpus"] != self._cpus:
            os.sched_setaffinity(0, request["cpus"])

        keeper = Keeper(client)
        if keeper.fork_engine(self._import_output) != 0:
            how = "forked from the last launch's server" if self._is_reused else "forked"
            _watch_and_exit(keeper, request["folder"], how)
        _seed_afresh()
        importlib.invalidate_caches()  # the user may have written modules since the server looked
        return request["folder"], keeper.log


def _watch_and_exit(keeper: Keeper, folder: str, how: str) -> NoReturn:
    try:
        keeper.watch(folder, how)
    finally:
        os._exit(0)  # the exit handlers are the engine's


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, for which `_why_unsafe` looks
        return os.fork()


def _take_descriptors(client: socket.socket, received: list[int], numbers: list[int]) -> socket.socket:
    """Give the client's descriptors the numbers that they had there, and return the moved connection."""

    def move_out_of_the_way(descriptor: int) -> int:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(*numbers, 2) + 1)
        os.close(descriptor)
        return moved

    client = socket.socket(fileno=move_out_of_the_way(client.detach()))
    for moved, number in zip([move_out_of_the_way(each) for each in received], numbers):
        os.dup2(moved, number)
        os.close(moved)
    os.dup2(1, 2)
    return client


def _seed_afresh() -> None:
    """Python's `random` does this by itself after a fork. A device's generator is made with its context."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    multiprocessing.current_process().authkey = os.urandom(32)


def _imported_paths() -> set[str]:
    """Return the files of all modules, and the folders of installed packages, which any install changes."""
    files = {
        vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")
    }
    folders = {entry for entry in sys.path if INSTALLED.search(os.path.join(entry, ""))}
    return {path for path in files if isinstance(path, str)} | folders


def _version_of(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _why_unsafe(listener_descriptor: int) -> str:
    """Say what the imports have done that a fork would not carry over, or would share among the ranks."""
    with open("/proc/self/maps") as maps:
        mapped = {line.split(maxsplit=5)[-1].strip() for line in maps}
    opened = set()
    for descriptor in os.listdir("/proc/self/fd"):
        if int(descriptor) > 2 and int(descriptor) != listener_descriptor:
            with contextlib.suppress(FileNotFoundError):  # the listing's own
                opened.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    for path in sorted(opened | mapped):
        if path.startswith("/dev/") and not path.startswith(_HARMLESS_DEVICES):
            return f"the imports opened the device {path}"
        if os.path.basename(path).startswith(_MPI_LIBRARIES):
            return f"the imports loaded {os.path.basename(path)}"
    if opened:
        return f"the imports left {min(opened)} open"
    # Some thread pools, such as OpenBLAS's, end before a fork and start again when they are needed.
    pid = _fork()
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        return "the imports started a thread"
    return ""
