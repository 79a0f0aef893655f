"""Decides what start, restart, attach and stop do, given the ranks and the job that a session has."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import kept, launching, stopping, taking_over
from ezpz_nb.session.earlier import wait_for_earlier_cluster
from ezpz_nb.session.faults import error_report
from ezpz_nb.session.output.target import current_output
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.session import Session
from ezpz_nb.session.snapshots.autosave import mention_earlier_snapshot
from ezpz_nb.session.snapshots.handing_over import hand_over


def start(session: Session) -> None:
    _forget_ended_job(session)
    if not session.is_running:
        wait_for_earlier_cluster(current_output())
        launching.launch(session, session.settings)
        mention_earlier_snapshot(session.snapshots, current_output())


def start_with(session: Session, settings: Settings, take_back: bool) -> None:
    _wait_if_stopped(session)
    was_taken_back = take_back and taking_over.take_back(session)
    _forget_ended_job(session)
    settings = session.nodes.complete(settings)
    state = session.ranks.state
    output = current_output()
    if state.phase != "running":
        if settings.keep and (waiting := kept.mention()):
            output.write(f"{waiting}\n")
        launching.launch(session, settings)
        mention_earlier_snapshot(session.snapshots, output)
    elif settings != session.settings:
        raise UsageError(
            "The cluster is running with other flags: %ezpz_cluster restart --reset-flags with the new "
            "ones replaces it, and with --keep-variables keeps its variables."
        )
    elif state.dead:
        session.nodes.check(settings)
        deaths = error_report.describe_deaths(session.ranks, list(state.dead))
        raise UsageError(f"{deaths[0]} Run %ezpz_cluster restart --keep-variables.")
    elif state.lost_collectives:
        raise UsageError(state.lost_collectives)
    elif not was_taken_back:
        noun = "rank" if state.size == 1 else "ranks"
        where = f", in {session.nodes.held.job}" if session.nodes.held else ""
        output.write(f"Cluster ready: reusing its {state.size} {noun}{where}.\n")


def restart(session: Session, settings: Settings | None, keep_variables: bool, take_back: bool) -> None:
    if take_back:
        _wait_if_stopped(session)
        taking_over.take_back(session)
    _require_connection(session)
    has_new_flags = settings is not None
    settings = session.nodes.complete(settings) if settings else _present_settings(session)
    session.nodes.check(settings)
    if has_new_flags:
        session.nodes.count_ranks(settings)  # it raises on a mistake, which must not cost the running ranks
    if not keep_variables:
        _replace_ranks(session, settings)
        return
    ranks = session.require_ranks()
    _require_same_size(session, settings)
    stopping.end_cell(session)
    old = session.settings
    has_new_parallel_sizes = (settings.tp, settings.pp, settings.cp) != (old.tp, old.pp, old.cp)
    replace_ranks = partial(_replace_ranks, session, settings)
    hand_over(session.snapshots, ranks, replace_ranks, current_output(), has_new_parallel_sizes)


def settings_for_restart(session: Session) -> Settings:
    """A restart would first take back this notebook's kept cluster, and then go on with its settings."""
    own = taking_over.own_kept_cluster(session)
    return own.settings if own else _present_settings(session)


def attach(session: Session, name: str | None) -> None:
    taking_over.disconnect_if_cut_off(session)
    if session.is_running:
        raise UsageError("This notebook has a cluster already: run %ezpz_cluster stop first.")
    _wait_if_stopped(session)
    taking_over.take_over(session, name)


def stop_and_report(session: Session) -> None:
    if session.status().ranks:
        report = "Cluster stopped."
    elif session.nodes.held:
        report = "No ranks were running."
    elif own := kept.ours():
        report = f"Stopped the kept cluster {own.describe()}."
        taking_over.take_over(session, own.name, to_end_it=True)
    else:
        report = f"No cluster was running.\n{kept.mention()}".strip()
    stopping.stop(session)
    current_output().write(f"{report}\n")


def _wait_if_stopped(session: Session) -> None:
    if not session.is_running:
        wait_for_earlier_cluster(current_output())


def _present_settings(session: Session) -> Settings:
    """A start that failed holds its job, but has not put that job into the session's settings."""
    held = session.nodes.held
    return replace(session.settings, job=held.request) if held else session.settings


def _replace_ranks(session: Session, settings: Settings) -> Ranks:
    server = session.ranks.transport.hold_fork_server() if session.is_running and settings.fork else None
    try:
        session.nodes.renew(settings, vacate=partial(stopping.end_ranks, session))
        launching.launch(session, settings, server.name if server else None)
    finally:
        if server:
            server.release()
    return session.ranks


def _require_same_size(session: Session, settings: Settings) -> None:
    old = session.settings
    old_size = session.ranks.state.size
    new_size = session.nodes.count_ranks(settings)
    if new_size == old_size:
        return
    if new_size is None:  # it depends on a job that has yet to start
        has_like_job = old.job and settings.job and old.job.has_same_resources(settings.job)
        if has_like_job and settings.launch == old.launch:
            return
    gives = f"give {new_size}" if new_size else "may give more or fewer"
    raise UsageError(
        f"--keep-variables needs as many ranks as before, and these flags {gives}: "
        f"add -n {old_size}. Nothing was changed."
    )


def _forget_ended_job(session: Session) -> None:
    """If the ranks' job is over, count them as stopped, so that a start submits a new one."""
    _require_connection(session)
    if session.nodes.has_ended():
        stopping.end_ranks(session)


def _require_connection(session: Session) -> None:
    if taking_over.is_cut_off(session):
        raise UsageError(
            "The kept ranks go on, but the connection to their job was lost: use Cluster.attach()."
        )
