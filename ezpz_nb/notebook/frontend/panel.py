"""The kernel's side of the JupyterLab panel. It does nothing until the page asks.

The page asks on the control channel, which has its own thread and so answers during a busy cell. Its
question is a `comm_info_request` for the target "ezpz_nb", which a kernel without us answers harmlessly.
This wraps private parts of ipykernel; where they are missing, the panel is not served.
"""

from __future__ import annotations

import signal
import threading
import time
from functools import partial
from typing import Any, NamedTuple

from ezpz_nb.notebook.frontend.absence import MissingPanelNotice
from ezpz_nb.notebook.frontend.kept_report import describe_kept
from ezpz_nb.notebook.frontend.panel_flags import read_flags, would_be_refused
from ezpz_nb.notebook.frontend.panel_report import describe_ranks
from ezpz_nb.notebook.frontend.panel_task import PanelTask
from ezpz_nb.notebook.frontend.panel_variables import PanelVariables
from ezpz_nb.notebook.frontend.routing import Router
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import arguments, kept, operations, stopping
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.settings import Settings

# These four must agree with extensions/src/protocol.ts.
_VERSION = 2
_TARGET = "ezpz_nb"
_REQUEST = "comm_info_request"
_ANNOUNCEMENT = "ezpz_nb_loaded"


class _Start(NamedTuple):
    flags: str
    settings: Settings


class _Panel:
    def __init__(self, shell: Any, cluster: Cluster, router: Router) -> None:
        self._shell = shell
        self._cluster = cluster
        self._session = cluster.session
        self._router = router
        self._own_start: _Start | None = None  # while ranks that the panel asked for start or run
        self._task: PanelTask | None = None
        self._variables = PanelVariables(
            lambda: self._session.ranks, partial(operations.list_variables, self._session)
        )

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request.get("version") != _VERSION:
            return {"version": _VERSION}  # the page explains the difference
        refusal = None
        try:
            if action := request.get("action"):
                self._begin(str(action), request)
            elif request.get("list_variables"):  # not an action, which would disable the buttons
                self._variables.take()
        except UsageError as error:
            refusal = str(error)
        task = self._task
        pending = task.action if task and task.running else None  # read first: its end changes the status
        status = self._cluster.status()
        is_stopped = status.state == "stopped" and not pending
        start = self._own_start
        if start and not pending and (is_stopped or not self._has_settings(start.settings)):
            start = self._own_start = None
        notice = None
        if task:
            notice = task.progress() if pending else task.outcome(status)
        page = request.get("page")
        cells = request.get("cells")
        return {
            "version": _VERSION,
            "pending": pending,
            "notice": notice,
            "refusal": refusal,
            "automatic": self._router.automatic,
            "places": [self._router.place(str(cell)) for cell in cells] if isinstance(cells, list) else [],
            "started_with": start.flags if start else None,
            "refused_flags": self._if_refused(request.get("notebook_flags")),
            "kept": describe_kept() if is_stopped else [],
            "variables": self._variables.describe(request.get("variables")),
            **describe_ranks(status, str(request.get("filter", "")), page if isinstance(page, int) else 0),
        }

    def _has_settings(self, settings: Settings) -> bool:
        return self._session.nodes.complete(settings) == self._session.settings

    def _if_refused(self, flags: object) -> str | None:
        session, start = self._session, self._own_start
        if not isinstance(flags, str) or not (start or session.is_running):
            return None
        settings = start.settings if start else session.settings  # a start may wait in a queue for hours
        return flags if would_be_refused(flags, settings, session.nodes, self._shell.user_ns) else None

    def _begin(self, action: str, request: dict[str, Any]) -> None:
        earlier = self._task if self._task and self._task.running else None
        flags = str(request.get("flags", ""))
        name = str(request.get("name", ""))
        work = {
            "start": lambda: self._start(self._expand(flags)),
            "interrupt": lambda: self._interrupt(earlier),
            "restart": lambda: self._restart(bool(request.get("keep"))),
            "stop": lambda: self._stop_kept(name) if name else self._stop(earlier),
        }
        if action not in work:
            raise UsageError(f"The panel cannot {action!r}: it can {', '.join(work)}.")
        if earlier and (name or action in ("start", "restart")):
            raise UsageError(f"Wait for the {earlier.action} that is under way, then {action}.")
        self._task = PanelTask(action, work[action], self._cluster.status)

    def _expand(self, _flags: str) -> str:
        # var_expand also sees this frame's locals, so their names must not hide the user's variables.
        return self._shell.var_expand(_flags)

    def _start(self, flags: str) -> None:
        parsed = read_flags(flags)
        settings = arguments.settings_from(parsed)
        if parsed.dry_run:
            current_output().write(self._cluster.execute(operations.DescribeStart(settings)))
        else:
            self._own_start = _Start(flags.strip(), settings)
            self._cluster.execute(operations.StartRanks(settings, take_back=True))

    def _interrupt(self, earlier: PanelTask | None) -> None:
        while (earlier and earlier.running) or self._cluster.status().state == "starting":
            ranks = self._session.ranks
            ranks.owner.post(ranks.change.start_cancelled)
            time.sleep(0.05)
        status = self._cluster.status()
        if status.background:  # a local cell may be running, and must go on
            stopping.interrupt_cell(self._session)
        elif status.state == "busy" and (main := threading.main_thread().ident):
            signal.pthread_kill(main, signal.SIGINT)  # as Stop does: the cell may be waiting for input

    def _restart(self, keep_variables: bool) -> None:
        if not self._cluster.status().ranks:
            raise UsageError("No cluster is running: start one.")
        if not keep_variables:
            stopping.expect_end(self._session)
        self._interrupt(None)
        self._cluster.execute(operations.RestartRanks(None, keep_variables, take_back=True))

    def _stop(self, earlier: PanelTask | None) -> None:
        stopping.expect_end(self._session)
        self._interrupt(earlier)
        self._cluster.stop()

    def _stop_kept(self, name: str) -> None:
        with self._session.life_cycle_lock:  # a cell may have attached or started ranks while the page asked
            own = kept.ours()
            if self._cluster.status().ranks or own is None or own.name != name:
                raise UsageError(f"{name} is not waiting for this notebook, so nothing was shut down.")
            self._cluster.execute(operations.StopRanks(report=True))


def _is_ours(message: dict[str, Any] | None) -> bool:
    return bool(message and message.get("content", {}).get("target_name") == _TARGET)


def announce(shell: Any) -> None:
    """Have the page ask once, even if its panel is hidden."""
    kernel: Any = getattr(shell, "kernel", None)
    if _REQUEST in getattr(kernel, "control_handlers", {}):
        kernel.session.send(kernel.iopub_socket, _ANNOUNCEMENT, {})  # it has no parent, so no cell gets it


def install(shell: Any, cluster: Cluster, router: Router) -> None:
    kernel: Any = getattr(shell, "kernel", None)
    answer_others = getattr(kernel, "control_handlers", {}).get(_REQUEST)
    publish_status = getattr(kernel, "_publish_status", None)
    if answer_others is None or publish_status is None:
        return
    panel = _Panel(shell, cluster, router)
    missing_panel = MissingPanelNotice(kernel)
    shell.events.register("post_run_cell", missing_panel.show_if_due)

    def answer(stream: Any, identities: Any, message: dict[str, Any]) -> Any:
        if not _is_ours(message):
            return answer_others(stream, identities, message)
        missing_panel.withdraw()
        content = {"status": "ok", "comms": {}, _TARGET: panel.answer(message["content"])}
        return kernel.session.send(stream, "comm_info_reply", content, message, identities)

    def publish_status_of_others(status: str, channel: str, *more: Any, **options: Any) -> None:
        # An "idle" after each of our answers would make a busy kernel look idle to every front end.
        if channel != "control" or not _is_ours(kernel.get_parent("control")):
            publish_status(status, channel, *more, **options)

    kernel.control_handlers[_REQUEST] = answer
    kernel._publish_status = publish_status_of_others
    announce(shell)
