"""The kernel's side of the JupyterLab panel. It does nothing until the page asks.

The page asks on the control channel, which has its own thread and so answers during a busy cell. Its
question is a `comm_info_request` for the target "ezpz_nb", which a kernel without us answers harmlessly.
This wraps private parts of ipykernel; where they are missing, the panel is not served.
"""

from __future__ import annotations

import re
import signal
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from ezpz_nb.notebook.frontend.absence import Absence
from ezpz_nb.notebook.frontend.kept_report import describe_kept
from ezpz_nb.notebook.frontend.panel_report import describe_ranks
from ezpz_nb.notebook.frontend.panel_variables import PanelVariables
from ezpz_nb.notebook.frontend.routing import Router
from ezpz_nb.protocol.errors import EzpzError, StartError, UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session import arguments, kept
from ezpz_nb.session.notebook_cluster import NotebookCluster
from ezpz_nb.session.output.target import Bundle, Output, current_output, divert_output

# These four must agree with extensions/src/protocol.ts.
_VERSION = 2
_TARGET = "ezpz_nb"
_REQUEST = "comm_info_request"
_ANNOUNCEMENT = "ezpz_nb_loaded"

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_MAX_CHARACTERS = 20_000  # after an attach, a running cell goes on writing to the panel


def _situation(status: ClusterStatus) -> tuple[str, int, bool] | None:
    """Which ranks these are, and whether they are in trouble."""
    if not status.ranks:
        return None
    in_trouble = status.state == "broken" or any(rank.state == "dead" for rank in status.ranks)
    return status.ranks[0].host, status.ranks[0].pid, in_trouble


def _gist(error: StartError) -> str:
    """What happened, the last line of the indented log or traceback, and the likely cause."""
    first, *rest = str(error).splitlines()
    quoted = [index for index, line in enumerate(rest) if line.startswith("  ")]
    news = [rest[index].strip() for index in quoted if rest[index].strip().lower() not in first.lower()]
    return "\n\n".join([first, *news[-1:], *rest[quoted[-1] + 1 if quoted else 0 :]])


class _Task(Output):
    """One action on a thread of its own, with the text that a cell would have shown for it."""

    def __init__(self, action: str, work: Callable[[], None], status: Callable[[], ClusterStatus]) -> None:
        self.action = action
        self.running = True
        self._id = uuid.uuid4().hex
        self._parts: dict[object, str] = {}  # in order; a display that is updated keeps its place
        self._failed = False
        self._summary: str | None = None
        self._left: tuple[str, int, bool] | None = None
        threading.Thread(target=self._run, args=(work, status), name="ezpz_nb panel", daemon=True).start()

    def write(self, text: str, stream: str = "stdout") -> None:
        self._parts[object()] = text

    def display(self, bundle: Bundle, metadata: Bundle | None = None, display_id: str | None = None) -> None:
        self._parts[display_id or object()] = f"{text}\n" if (text := bundle.get("text/plain")) else ""

    def update(self, bundle: Bundle, display_id: str, metadata: Bundle | None = None) -> None:
        self.display(bundle, metadata, display_id)

    def outcome(self, status: ClusterStatus) -> dict[str, Any] | None:
        if self._left != _situation(status):  # ranks have started, stopped or broken since
            self._parts = {}
        return self.progress()

    def progress(self) -> dict[str, Any] | None:
        text = _COLOURS.sub("", "".join(self._parts.copy().values())).strip()
        text = text if len(text) <= _MAX_CHARACTERS else f"…{text[-_MAX_CHARACTERS:]}"
        notice = {"id": self._id, "text": text, "failed": self._failed, "summary": self._summary}
        return notice if text else None

    def _run(self, work: Callable[[], None], status: Callable[[], ClusterStatus]) -> None:
        divert_output(self)
        try:
            work()
        except Exception as error:
            self._failed = True
            self._summary = _COLOURS.sub("", _gist(error)) if isinstance(error, StartError) else None
            self.write(str(error) if isinstance(error, EzpzError) else f"{type(error).__name__}: {error}")
        finally:
            self._left, self.running = _situation(status()), False


class _Panel:
    def __init__(self, shell: Any, cluster: NotebookCluster, router: Router) -> None:
        self._shell, self._cluster, self._router = shell, cluster, router
        self._started_with: str | None = None  # the flags, while ranks that the panel started are there
        self._task: _Task | None = None
        self._variables = PanelVariables(cluster.present_ranks, cluster.list_variables)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request.get("version") != _VERSION:
            return {"version": _VERSION}  # the page explains the difference
        refusal = None
        try:
            if action := request.get("action"):
                self._begin(str(action), request)
            elif request.get("list_variables"):  # not an action, since the buttons wait for those
                self._variables.take()
        except UsageError as error:
            refusal = str(error)
        task = self._task
        pending = task.action if task and task.running else None  # read first: its end changes the status
        status, page = self._cluster.status(), request.get("page")
        is_stopped, cells = status.state == "stopped" and not pending, request.get("cells")
        if is_stopped:
            self._started_with = None
        return {
            "version": _VERSION,
            "pending": pending,
            "notice": None if task is None else task.progress() if pending else task.outcome(status),
            "refusal": refusal,
            "automatic": self._router.automatic,
            "places": [self._router.place(str(cell)) for cell in cells] if isinstance(cells, list) else [],
            "started_with": self._started_with,
            "kept": describe_kept() if is_stopped else [],
            "variables": self._variables.describe(request.get("variables")),
            **describe_ranks(status, str(request.get("filter", "")), page if isinstance(page, int) else 0),
        }

    def _begin(self, action: str, request: dict[str, Any]) -> None:
        earlier = self._task if self._task and self._task.running else None
        flags, name = str(request.get("flags", "")), str(request.get("name", ""))
        work = {
            "start": lambda: self._start(self._expand(flags)),
            "interrupt": lambda: self._interrupt(earlier),
            "restart": lambda: self._restart(bool(request.get("keep"))),
            "stop": lambda: self._stop_kept(name) if name else self._stop(earlier),
            "attach": lambda: self._cluster.attach_here(name or None),
        }
        if action not in work:
            raise UsageError(f"The panel cannot {action!r}: it can {', '.join(work)}.")
        if earlier and (name or action in ("start", "restart", "attach")):
            raise UsageError(f"Wait for the {earlier.action} that is under way, then {action}.")
        self._task = _Task(action, work[action], self._cluster.status)

    def _expand(self, _flags: str) -> str:
        return self._shell.var_expand(_flags)  # it sees this frame's names too, so they must hide none

    def _start(self, flags: str) -> None:
        parsed = arguments.cluster_parser().read(f"start {flags}")
        if parsed.name:
            raise UsageError(f"Start takes flags such as -n 4, not {parsed.name!r}.")
        settings = arguments.settings_from(parsed)
        if parsed.dry_run:
            current_output().write(self._cluster.describe_start(settings))
        else:
            self._cluster.start_with(settings)
            self._started_with = flags.strip()

    def _interrupt(self, earlier: _Task | None) -> None:
        while (earlier and earlier.running) or self._cluster.status().state == "starting":
            self._cluster.cancel_start()
            time.sleep(0.05)
        status = self._cluster.status()
        if status.background:  # a local cell may be running, and must go on
            self._cluster.stop_background_cell()
        elif status.state == "busy" and (main := threading.main_thread().ident):
            signal.pthread_kill(main, signal.SIGINT)  # as Stop does: the cell may be waiting for input

    def _restart(self, keep_variables: bool) -> None:
        if not self._cluster.status().ranks:
            raise UsageError("No cluster is running: start one.")
        if not keep_variables:
            self._cluster.expect_end()
        self._interrupt(None)
        self._cluster.restart_with(None, keep_variables)

    def _stop(self, earlier: _Task | None) -> None:
        self._cluster.expect_end()
        self._interrupt(earlier)
        self._cluster.stop()

    def _stop_kept(self, name: str) -> None:
        with self._cluster.changing:  # a cell may have attached or started ranks while the page asked
            own = kept.ours()
            if self._cluster.status().ranks or own is None or own.name != name:
                raise UsageError(f"{name} is not waiting for this notebook, so nothing was shut down.")
            self._cluster.stop_and_say()


def _is_ours(message: dict[str, Any] | None) -> bool:
    return bool(message and message.get("content", {}).get("target_name") == _TARGET)


def announce(shell: Any) -> None:
    """Have the page ask once, even if its panel is hidden."""
    kernel: Any = getattr(shell, "kernel", None)
    if _REQUEST in getattr(kernel, "control_handlers", {}):
        kernel.session.send(kernel.iopub_socket, _ANNOUNCEMENT, {})  # it has no parent, so no cell gets it


def install(shell: Any, cluster: NotebookCluster, router: Router) -> None:
    kernel: Any = getattr(shell, "kernel", None)
    answer_others = getattr(kernel, "control_handlers", {}).get(_REQUEST)
    publish_status = getattr(kernel, "_publish_status", None)
    if answer_others is None or publish_status is None:
        return
    panel, absence = _Panel(shell, cluster, router), Absence(kernel)
    shell.events.register("post_run_cell", absence.mention)

    def answer(stream: Any, identities: Any, message: dict[str, Any]) -> Any:
        if not _is_ours(message):
            return answer_others(stream, identities, message)
        absence.disprove()
        content = {"status": "ok", "comms": {}, _TARGET: panel.answer(message["content"])}
        return kernel.session.send(stream, "comm_info_reply", content, message, identities)

    def publish_status_of_others(status: str, channel: str, *more: Any, **options: Any) -> None:
        # An "idle" after each of our answers would make a busy kernel look idle to every front end.
        if channel != "control" or not _is_ours(kernel.get_parent("control")):
            publish_status(status, channel, *more, **options)

    kernel.control_handlers[_REQUEST], kernel._publish_status = answer, publish_status_of_others
    announce(shell)
