"""Starts the processes of a cluster, and waits until all its ranks answer or one cannot."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import ezpz_nb
from ezpz_nb import job
from ezpz_nb.job.launch.diagnose import known_cause
from ezpz_nb.job.launch.plan import LaunchPlan
from ezpz_nb.job.schedulers import require_running
from ezpz_nb.notebook.ranks.cluster_dir import KIND, ClusterFolder, identify
from ezpz_nb.notebook.ranks.connection import Answers
from ezpz_nb.notebook.ranks.launch_log import describe_exit
from ezpz_nb.notebook.ranks.settings import Settings
from ezpz_nb.notebook.ranks.state import World
from ezpz_nb.protocol.errors import StartError
from ezpz_nb.system.files import CLIENT_CONNECTION, SETTINGS, read_if_present, write_private

_PACKAGE_PARENT = Path(ezpz_nb.__file__).parents[1]


def import_path() -> list[str]:
    return [os.fspath(entry) for entry in sys.path]


def _environment() -> dict[str, str]:
    environ = dict(os.environ)
    if _PACKAGE_PARENT.name not in ("site-packages", "dist-packages"):  # a checkout on the kernel's sys.path
        environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, (environ.get("PYTHONPATH"), str(_PACKAGE_PARENT)))
        )
    return environ


def _module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"ezpz_nb.{name}", *map(str, arguments)]


def check_job(settings: Settings) -> None:
    require_running(job.find_allocation(settings.launch), os.environ)


def plan_for(settings: Settings, folder: Path | None = None) -> LaunchPlan:
    folder = folder or job.state_home() / "runs" / f"{KIND}-ID"
    command = _module("engine.keeper", folder)
    plan = job.plan_launch(settings.launch, command, folder, keep_survivors=True, environ=_environment())
    settings.for_ranks(plan.world_size)
    return plan


def start(
    settings: Settings, show_progress: Callable[[LaunchPlan, int], None]
) -> tuple[World, LaunchPlan, str]:
    """Return the whole world, its plan and what its ranks printed; or raise, and leave no process."""
    folder = ClusterFolder(job.new_run_dir(KIND))
    try:
        plan = plan_for(settings, folder.path)
        require_running(plan.allocation, os.environ)
    except BaseException:
        folder.path.rmdir()
        raise
    plan.write_files()
    for_ranks = {
        "world_size": plan.world_size,
        "path": import_path(),
        "setup": settings.for_ranks(plan.world_size),
        "check_collectives": settings.check_collectives,
        "recovery": settings.recovery,
    }
    write_private(folder.path / SETTINGS, for_ranks)
    (folder.path / "ipython").mkdir()
    folder.claim()
    with folder.log.open("ab") as log:
        supervisor = subprocess.Popen(
            _module("notebook.supervisor", folder.path),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=_environment(),
            start_new_session=True,  # out of reach of the signals that Jupyter sends the kernel's group
        )
    supervisor.returncode = 0  # the world waits for it from here on
    process = psutil.Process(supervisor.pid)
    world = World(folder, process, plan.world_size, None if plan.is_local else plan.address)
    world.allocation = plan.allocation
    try:
        _give_orders(supervisor, plan, folder, settings)
        greetings = _Arrival(world, plan, lambda count: show_progress(plan, count)).wait()
        world.greet(greetings)
        folder.write_record(
            {
                "host": socket.gethostname(),
                "cwd": os.getcwd(),
                "supervisor": identify(process),
                "settings": settings.to_json(),
                "address": world.address,
                "members": [[hello["host"], hello["pid"], hello["device"]] for hello in greetings.values()],
            }
        )
    except BaseException:
        world.end([])
        raise
    world.watch()
    printed = dict.fromkeys(
        line for hello in greetings.values() for line in (*hello["output"].splitlines(), *hello["limits"])
    )
    return world, plan, "\n".join(printed)


def _give_orders(
    supervisor: subprocess.Popen[bytes], plan: LaunchPlan, folder: ClusterFolder, settings: Settings
) -> None:
    commands = [("launcher", command.argv, dict(command.env)) for command in plan.commands]
    controller = _module("notebook.controller", folder.path, plan.address)
    commands.append(("controller", tuple(controller), _environment()))
    assert supervisor.stdin
    with supervisor.stdin as pipe:
        pipe.write(json.dumps({"keep": 60 * settings.keep, "commands": commands}).encode())


def greet(world: World, ranks: list[int], keep_trying: Callable[[], bool]) -> dict[int, Any]:
    """Call on ranks until they answer. A request is dropped while a socket on its way is still connecting."""
    greetings: dict[int, Any] = {}
    calls: list[Answers] = []
    while (missing := [rank for rank in ranks if rank not in greetings]) and keep_trying():
        calls = [*calls[-200:], world.link.ask(missing, "hello")]
        calls[-1].within(0.02 + len(missing) / 500)
        for call in calls:
            greetings.update(dict(call.values))
    return dict(sorted(greetings.items()))


class _Arrival:
    def __init__(self, world: World, plan: LaunchPlan, show_progress: Callable[[int], None]) -> None:
        self._show_progress = show_progress
        self._world = world
        self._plan = plan
        self._deadline = time.monotonic() + plan.start_timeout
        self._ranks_by_process: dict[tuple[str, int], int | None] = {}
        self._serving = 0
        self._loaded: list[int | None] = []

    def wait(self) -> dict[int, Any]:
        info = None
        while info is None or self._serving < self._world.size:
            self._check()
            if info is None and (info := read_if_present(self._world.folder.path / CLIENT_CONNECTION)):
                self._world.connect(info)
            time.sleep(0.02)
        return greet(self._world, self._world.alive, self._check)

    def _check(self) -> bool:
        for report in self._world.log.new_reports():
            process = (report["host"], report["pid"])
            if report["kind"] == "started":
                self._ranks_by_process[process] = report["rank"]
            elif report["kind"] == "loaded":
                self._loaded.append(self._ranks_by_process.get(process))
            elif report["kind"] == "serving":
                self._serving += 1
            else:
                rank = self._ranks_by_process.get(process)
                who = (
                    f"the {report['role']}"
                    if "role" in report
                    else "a rank"
                    if rank is None
                    else f"rank {rank}"
                )
                where = "" if "role" in report else f" on {report['host']}"
                if report["kind"] == "failed":
                    raise self._set_up_error(f"{who}{where}", report["output"])
                raise self._failure(f"{who}{where} {describe_exit(report['code'])}")
        self._show_progress(len(self._loaded))
        if job.launcher_is_stuck(self._world.log.text()):
            raise self._failure(self._name_missing())
        if not self._world.is_supervised():
            raise self._failure("their supervisor ended")
        if time.monotonic() > self._deadline:
            raise self._failure(
                f"{self._name_missing()} within {self._plan.start_timeout:g} s (--start-timeout sets that)"
            )
        return True

    def _name_missing(self) -> str:
        missing = sorted(set(range(self._world.size)).difference(self._loaded))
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
        log = self._world.log
        tail = "".join(f"  {line}\n" for line in log.text(last=15).splitlines()) or "  (empty)\n"
        return StartError(
            f"The ranks did not start: {what}.\n"
            f"Command: {self._plan.command_line(self._plan.commands[0])}\n"
            f"The end of {log.path}:\n{tail}"
            f"{job.diagnose_launch(self._plan, log.text())}"
        )
