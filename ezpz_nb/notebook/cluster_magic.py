"""`%ezpz_cluster`: checks which flags go with which action, and shows what the Cluster returns."""

from __future__ import annotations

import argparse
import time

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import arguments, kept, operations
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.snapshot import folders
from ezpz_nb.system.files import working_dir
from ezpz_nb.system.shell import this_notebook
from ezpz_nb.views.status import status_html, status_text
from ezpz_nb.views.text import format_bytes, plain, text_table


def serve(cluster: Cluster, flags: argparse.Namespace) -> None:
    action = flags.action
    has_flags = bool(arguments.given_flags(flags))
    _check(flags, has_flags)
    old = None
    if action == "restart" and not flags.reset_flags:
        old = cluster.execute(operations.ReadSettings())
    settings = arguments.settings_from(flags, old)
    if settings.job and action == "doctor":
        raise UsageError("%ezpz_cluster doctor checks this host or its job, and submits none: drop --time.")
    if flags.dry_run:
        print(cluster.execute(operations.DescribeStart(settings)))
        return
    new_settings = settings if has_flags or flags.reset_flags else None
    actions = {
        "start": lambda: cluster.execute(operations.StartRanks(settings, take_back=True)),
        "restart": lambda: cluster.execute(
            operations.RestartRanks(new_settings, flags.keep_variables, take_back=True)
        ),
        "stop": lambda: cluster.execute(operations.StopRanks(report=True)),
        "attach": lambda: cluster.execute(operations.AttachRanks(flags.name)),
        "wait": cluster.wait,
        "interrupt": cluster.interrupt,
        "save": lambda: cluster.save(flags.name),
        "restore": lambda: cluster.restore(flags.name, only=flags.only, into=flags.into),
        "snapshots": lambda: print(_snapshot_table(cluster.snapshots())),
        "status": lambda: _show_status(cluster),
        "logs": lambda: print(cluster.logs()),
        "stacks": lambda: print(cluster.stacks()),
        "doctor": lambda: _run_doctor(settings, flags.drills),
    }
    actions[action]()


def _check(flags: argparse.Namespace, has_flags: bool) -> None:
    action = flags.action
    if flags.name and action not in ("attach", "save", "restore"):
        raise UsageError(f"%ezpz_cluster {action} does not take {flags.name!r}: remove it.")
    if (has_flags or flags.dry_run) and action not in ("start", "restart", "doctor"):
        raise UsageError(f"%ezpz_cluster {action} takes no flags: remove them.")
    if flags.drills and action != "doctor":
        raise UsageError("--recovery belongs to %ezpz_cluster doctor. A cluster recovers by default.")
    if (flags.only or flags.into) and action != "restore":
        raise UsageError(f"{'--only' if flags.only else '--into'} belongs to %ezpz_cluster restore.")
    if (flags.keep_variables or flags.reset_flags) and action != "restart":
        flag = "--keep-variables" if flags.keep_variables else "--reset-flags"
        raise UsageError(f"{flag} belongs to %ezpz_cluster restart.")


def _show_status(cluster: Cluster) -> None:
    status = cluster.status(refresh=True)
    if not status.ranks and not status.job and (waiting := kept.mention()):
        current_output().write(f"{waiting}\n")
    else:
        current_output().display({"text/plain": status_text(status), "text/html": status_html(status)})


def _run_doctor(settings: Settings, try_faults: bool) -> None:
    from ezpz_nb.job.doctor import run_checks
    from ezpz_nb.session.drills import with_drills

    working_dir()  # raises if the folder is gone, where every check that launches would fail obscurely
    checks = run_checks(settings.launch)
    if try_faults:
        checks = with_drills(checks, settings.launch)
    for check in checks:
        print(check, flush=True)


def _snapshot_table(snapshots: list[folders.Snapshot]) -> str:
    if not snapshots:
        return "There are no snapshots: %ezpz_cluster save takes one."
    notebook = this_notebook()
    rows = [
        [
            plain(folders.shown(each.path)),
            plain(each.describe_owner(notebook)),
            each.reason,
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.time)),
            format_bytes(each.size),
            str(each.ranks),
            "" if each.step is None else str(each.step),
        ]
        for each in snapshots
    ]
    return text_table(
        [["path", "saved by", "taken for", "time", "size", "ranks", "last step"], *rows], left=4
    )
