"""Starts the processes of a cluster, and waits until all its ranks answer or one cannot."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

from ezpz_nb import job
from ezpz_nb.daemons import programs
from ezpz_nb.daemons.children import Orders
from ezpz_nb.daemons.cluster_dir import KIND, LOG_BYTES, ClusterDir
from ezpz_nb.daemons.wire import ContactLost
from ezpz_nb.job.launch.diagnose import diagnose_launch, known_cause, launcher_is_stuck
from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.job.schedulers import require_running
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.session.ranks.client import UNTIL_STOPPED, Ranks
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.launch import Launch
from ezpz_nb.session.ranks.launch_log import describe_exit
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.system.files import SETTINGS, working_dir
from ezpz_nb.system.state_dir import new_run_dir, require_room, state_home, writing_in


def import_path() -> list[str]:
    return [os.fspath(entry) for entry in sys.path]


def check_folders() -> None:
    working_dir()
    require_room(LOG_BYTES)


def check_job(settings: Settings) -> None:
    require_running(job.find_allocation(settings.launch), os.environ)


def plan_for(settings: Settings, head: Head, folder: ClusterDir | None = None) -> LaunchPlan:
    """Without a folder, the plan is only for showing and checking."""
    path = folder.path if folder else state_home() / "runs" / f"{KIND}-ID"
    plan = head.plan(settings.launch, path)
    settings.for_ranks(plan.world_size)  # raises if the parallel sizes do not fit
    return plan


def start(
    ranks: Ranks,
    settings: Settings,
    show_progress: Callable[[LaunchPlan, int], None],
    head: Head,
    notebook: Mapping[str, str | None],
    fork_server: str | None = None,
) -> tuple[LaunchPlan, dict[int, HelloReply]]:
    """Launch the processes of `ranks`, and return once all have answered; or raise, and leave no process."""
    check_folders()
    folder = ClusterDir(new_run_dir(KIND))
    try:
        head.start(folder)
        plan = plan_for(settings, head, folder)
        if not head.job:
            require_running(plan.allocation, os.environ)
        _write_files(folder, plan, settings, fork_server or secrets.token_hex(16))
    except BaseException:
        if not head.job:
            head.end_launch()
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    address = head.address
    if not address and not plan.is_local:
        address = plan.address
    launch = Launch(folder, head, address, settings.launch, ranks.log)
    launch.allocation = plan.allocation
    try:
        ranks.owner.call(lambda: ranks.connect(launch, plan.world_size))
        # The values of --env may be secrets, and the log is for bug reports.
        redacted = replace(plan, inherited={**plan.inherited, **dict(settings.launch.env)})
        ranks.log.add("cluster", f"launching\n{redacted.describe()}")
        watcher = _StartWatcher(launch, plan, lambda count: show_progress(plan, count))
        try:
            host, head_identity = head.call("start_launch", folder, _orders(folder, plan, settings, head))
        except ContactLost:
            raise watcher.failure("the cluster's head process does not answer") from None
        hellos = watcher.wait(ranks)
        folder.write_record(
            {
                "host": host,
                "job": str(head.job.folder) if head.job else None,
                "cwd": working_dir(),
                "notebook": notebook,
                "supervisor": head_identity,  # every release looks for the process under this key
                "settings": asdict(settings),
                "address": launch.address,
                "members": [[hello["host"], hello["pid"], hello["device"]] for hello in hellos.values()],
            }
        )
        ranks.owner.call(lambda: ranks.change.ranks_answered(hellos))
        launch.watch(ranks.state.members)
    except BaseException:
        launch.end()
        ranks.owner.call(ranks.disconnect)
        raise
    return plan, hellos


def _write_files(folder: ClusterDir, plan: LaunchPlan, settings: Settings, fork_server: str) -> None:
    """Write what the launcher, the controller and the ranks read as they start."""
    plan.write_files()
    with writing_in(folder.path):
        (folder.path / "ipython").mkdir()
    for_ranks = {
        "world_size": plan.world_size,
        "path": import_path(),
        "setup": settings.for_ranks(plan.world_size),
        "check_collectives": settings.check_collectives,
        "recovery": settings.recovery,
        "saves_last": settings.saves_last,
        "key": secrets.token_hex(),
        "fork_server": fork_server,
        "why_not_forked": _why_not_forked(settings),
    }
    folder.write(SETTINGS, for_ranks)


def _why_not_forked(settings: Settings) -> str:
    if not settings.fork:
        return "--no-fork was given"
    if settings.launch.wrapper:
        return "a --wrapper, such as a profiler, may need the rank to be its own descendant"
    return ""


def _orders(folder: ClusterDir, plan: LaunchPlan, settings: Settings, head: Head) -> Orders:
    addresses = [plan.address, head.address] if head.address else [plan.address]
    return Orders(
        launchers=[(command.argv, dict(command.env)) for command in plan.commands],
        controller=programs.command("daemons.controller", folder.path, *addresses),
        caretaker=programs.command("session.caretaker", folder.path),
        keep_seconds=60 * settings.keep,
        saves_last=settings.saves_last,
    )


class _StartWatcher:
    """Follows a start in the launcher's log, until all ranks answer or something shows that they will not."""

    def __init__(self, launch: Launch, plan: LaunchPlan, show_progress: Callable[[int], None]) -> None:
        self._launch = launch
        self._plan = plan
        self._show_progress = show_progress
        self._deadline = time.monotonic() + plan.start_timeout
        self._ranks_by_process: dict[tuple[str, int], int | None] = {}
        self._ranks_by_way: dict[str, list[int]] = {}  # whether they were forked, and if not, why
        self._serving = 0
        self._loaded: list[int | None] = []

    def wait(self, ranks: Ranks) -> dict[int, HelloReply]:
        while not self._connect() or self._serving < self._plan.world_size:
            self._check()
            time.sleep(0.02)
        for how, started in self._ranks_by_way.items():
            ranks.log.add("cluster", f"{name_ranks(started)}: {how}")
        finished = ranks.owner.start(ranks.say_hello(UNTIL_STOPPED))
        while not ranks.state.dead:
            with contextlib.suppress(queue.Empty):
                hellos = finished.get(timeout=0.02).result()
                if len(hellos) == self._plan.world_size:
                    return hellos
            self._check()
        raise self.failure(f"{self._plan.name_ranks(ranks.state.dead)} stopped answering")

    def _connect(self) -> bool:
        try:
            return self._launch.connect()
        except ContactLost:  # `_check` reports it, with the end of the log
            return False

    def _check(self) -> None:
        for report in self._launch.log.new_reports():
            process = (report["host"], report["pid"])
            if report["kind"] == "started":
                self._ranks_by_process[process] = report["rank"]
                if report["rank"] is not None:
                    self._ranks_by_way.setdefault(report["how"], []).append(report["rank"])
            elif report["kind"] == "loaded":
                self._loaded.append(self._ranks_by_process.get(process))
            elif report["kind"] == "serving":
                self._serving += 1
            elif report["kind"] in ("warned", "closing"):
                continue
            elif report["kind"] == "failed":
                raise self._set_up_error(self._name_process(report), report["output"])
            else:
                raise self.failure(f"{self._name_process(report)} {describe_exit(report['code'])}")
        self._show_progress(len(self._loaded))
        if launcher_is_stuck(self._launch.log.news):
            raise self.failure(self._name_missing())
        if cause := self._launch.head.check():
            raise self.failure(cause)
        if time.monotonic() > self._deadline:
            raise self.failure(
                f"{self._name_missing()} within {self._plan.start_timeout:g} s (--start-timeout sets that)"
            )

    def _name_process(self, report: dict[str, Any]) -> str:
        if "role" in report:
            return f"the {report['role']}"
        rank = self._ranks_by_process.get((report["host"], report["pid"]))
        who = "a rank" if rank is None else f"rank {rank}"
        return f"{who} on {report['host']}"

    def _name_missing(self) -> str:
        missing = sorted(set(range(self._plan.world_size)).difference(self._loaded))
        if not missing:
            return "all were launched, but they did not reach each other and the controller"
        return f"{self._plan.name_ranks(missing)} did not come"

    def _set_up_error(self, who: str, error: str) -> StartError:
        lines = [f"The ranks did not start: {who} failed in set-up."]
        cause = known_cause(self._plan, error)
        # If the known cause begins with the same words as the rank's error, it repeats that in more detail.
        repeats_error = cause and error.startswith(cause.partition(":")[0])
        if error.strip() and not repeats_error:
            lines.append(textwrap.indent(error.strip(), "  "))
        if cause:
            lines.append(cause)
        return StartError("\n".join(lines))

    def failure(self, what: str) -> StartError:
        log = self._launch.log
        tail = "".join(f"  {line}\n" for line in log.text(last=15).splitlines()) or "  (empty)\n"
        return StartError(
            f"The ranks did not start: {what}.\n"
            f"Command: {self._plan.command_line(self._plan.commands[0])}\n"
            f"The end of {log.path}:\n{tail}"
            f"{diagnose_launch(self._plan, log.text())}"
        )
