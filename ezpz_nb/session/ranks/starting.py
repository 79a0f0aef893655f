"""Starts the processes of a cluster, and waits until all its ranks answer or one cannot."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import socket
import sys
import textwrap
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from ezpz_nb import job
from ezpz_nb.job.launch.diagnose import diagnose_launch, known_cause, launcher_is_stuck
from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.job.schedulers import require_running
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.protocol.replies import Greeting
from ezpz_nb.session.ranks import programs, supervising
from ezpz_nb.session.ranks.client import UNTIL_STOPPED, Ranks
from ezpz_nb.session.ranks.cluster_dir import KIND, ClusterDir
from ezpz_nb.session.ranks.head import Head
from ezpz_nb.session.ranks.launch import Launch
from ezpz_nb.session.ranks.launch_log import describe_exit
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.system.files import SETTINGS, working_dir
from ezpz_nb.system.state_dir import new_run_dir, require_room, state_home


def import_path() -> list[str]:
    return [os.fspath(entry) for entry in sys.path]


def check_folders() -> None:
    working_dir()
    require_room(supervising.LOG_BYTES)


def check_job(settings: Settings) -> None:
    require_running(job.find_allocation(settings.launch), os.environ)


def plan_for(settings: Settings, folder: Path | None = None, gateway: str | None = None) -> LaunchPlan:
    """It runs on the head. A kernel outside the job reaches that at `gateway`."""
    folder = folder or state_home() / "runs" / f"{KIND}-ID"
    command = programs.command("engine.keeper", folder)
    environ = {**programs.environment(), **({"EZPZ_NB_GATEWAY": gateway} if gateway else {})}
    launch = settings.launch
    if (given := dict(launch.env).get("PYTHONPATH")) is not None:  # it must not hide this package
        launch = replace(launch, env=(*launch.env, *programs.variables(given).items()))
    plan = job.plan_launch(launch, command, folder, keep_survivors=True, environ=environ)
    settings.for_ranks(plan.world_size)
    return plan


def start(
    ranks: Ranks, settings: Settings, show_progress: Callable[[LaunchPlan, int], None], head: Head
) -> tuple[LaunchPlan, dict[int, Greeting]]:
    """Launch the processes of `ranks`, and return once all have answered; or raise, and leave no process."""
    check_folders()
    folder, job_folder = ClusterDir(new_run_dir(KIND)), head.job.folder if head.job else None
    try:
        plan = head.call(plan_for, settings, folder.path, head.address)
        if not head.job:
            require_running(plan.allocation, os.environ)
    except BaseException:
        folder.path.rmdir()
        raise
    # The values of --env may be secrets, and the log is for bug reports.
    discreet = replace(plan, inherited={**plan.inherited, **dict(settings.launch.env)})
    ranks.log.add("cluster", f"launching\n{discreet.describe()}")
    for_ranks = {
        "world_size": plan.world_size,
        "path": import_path(),
        "setup": settings.for_ranks(plan.world_size),
        "check_collectives": settings.check_collectives,
        "recovery": settings.recovery,
        "key": secrets.token_hex(),
    }
    folder.write(SETTINGS, for_ranks)
    address = head.address or (None if plan.is_local else plan.address)
    launch = Launch(folder, head, address, settings.launch, ranks.log)
    launch.allocation = plan.allocation
    try:
        ranks.owner.call(lambda: ranks.connect(launch, plan.world_size))
        launch.supervisor = head.call(
            supervising.start, folder, plan, settings.keep, job_folder, head.address
        )
        greetings = _Arrival(launch, plan, lambda count: show_progress(plan, count)).wait(ranks)
        folder.write_record(
            {
                "host": head.call(socket.gethostname),
                "job": job_folder and str(job_folder),
                "cwd": working_dir(),
                "supervisor": launch.supervisor,
                "settings": asdict(settings),
                "address": launch.address,
                "members": [[hello["host"], hello["pid"], hello["device"]] for hello in greetings.values()],
            }
        )
        ranks.owner.call(lambda: ranks.change.greeted(greetings))
        launch.watch(ranks.state.members)
    except BaseException:
        launch.end()
        ranks.owner.call(ranks.disconnect)
        raise
    return plan, greetings


class _Arrival:
    """Follows a start in the launcher's log, until all ranks answer or something shows that they will not."""

    def __init__(self, launch: Launch, plan: LaunchPlan, show_progress: Callable[[int], None]) -> None:
        self._launch, self._plan, self._show_progress = launch, plan, show_progress
        self._deadline = time.monotonic() + plan.start_timeout
        self._ranks_by_process: dict[tuple[str, int], int | None] = {}
        self._serving = 0
        self._loaded: list[int | None] = []

    def wait(self, ranks: Ranks) -> dict[int, Greeting]:
        while not self._launch.connect() or self._serving < self._plan.world_size:
            self._check()
            time.sleep(0.02)
        greeting = ranks.owner.start(ranks.greet(UNTIL_STOPPED))
        while not ranks.state.dead:
            with contextlib.suppress(queue.Empty):
                if len(greetings := greeting.get(timeout=0.02).result()) == self._plan.world_size:
                    return greetings
            self._check()
        raise self._failure(f"{self._plan.name_ranks(ranks.state.dead)} stopped answering")

    def _check(self) -> None:
        for report in self._launch.log.new_reports():
            process = (report["host"], report["pid"])
            if report["kind"] == "started":
                self._ranks_by_process[process] = report["rank"]
            elif report["kind"] == "loaded":
                self._loaded.append(self._ranks_by_process.get(process))
            elif report["kind"] == "serving":
                self._serving += 1
            else:
                rank = self._ranks_by_process.get(process)
                who = f"{'a rank' if rank is None else f'rank {rank}'} on {report['host']}"
                who = f"the {report['role']}" if "role" in report else who
                if report["kind"] == "failed":
                    raise self._set_up_error(who, report["output"])
                raise self._failure(f"{who} {describe_exit(report['code'])}")
        self._show_progress(len(self._loaded))
        if launcher_is_stuck(self._launch.log.news):
            raise self._failure(self._name_missing())
        if cause := self._launch.lacks_supervisor():
            raise self._failure(cause)
        if time.monotonic() > self._deadline:
            raise self._failure(
                f"{self._name_missing()} within {self._plan.start_timeout:g} s (--start-timeout sets that)"
            )

    def _name_missing(self) -> str:
        missing = sorted(set(range(self._plan.world_size)).difference(self._loaded))
        if not missing:
            return "all were launched, but they did not reach each other and the controller"
        return f"{self._plan.name_ranks(missing)} did not come"

    def _set_up_error(self, who: str, error: str) -> StartError:
        lines = [f"The ranks did not start: {who} failed in set-up."]
        cause = known_cause(self._plan, error)
        # Where both open alike, the plan's account is the rank's with more detail.
        if not (cause and error.startswith(cause.partition(":")[0])):
            lines.append(textwrap.indent(error.strip(), "  "))
        return StartError("\n".join(filter(None, [*lines, cause])))

    def _failure(self, what: str) -> StartError:
        log = self._launch.log
        tail = "".join(f"  {line}\n" for line in log.text(last=15).splitlines()) or "  (empty)\n"
        return StartError(
            f"The ranks did not start: {what}.\n"
            f"Command: {self._plan.command_line(self._plan.commands[0])}\n"
            f"The end of {log.path}:\n{tail}"
            f"{diagnose_launch(self._plan, log.text())}"
        )
