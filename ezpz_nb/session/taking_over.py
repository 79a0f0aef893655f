"""Makes a kept cluster's ranks a session's own, and follows the cell that they are running."""

from __future__ import annotations

import atexit
from collections.abc import Mapping

from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.protocol.replies import HelloReply
from ezpz_nb.session import kept, launching
from ezpz_nb.session.execution.cell import Cell
from ezpz_nb.session.output.target import Notice, current_output
from ezpz_nb.session.output.unattended import Unattended
from ezpz_nb.session.ranks import attaching
from ezpz_nb.session.ranks.settings import Settings
from ezpz_nb.session.session import Session

_LAST_OUTPUT_SECONDS = 5.0


def take_over(session: Session, name: str | None, to_end_it: bool = False) -> None:
    chosen = kept.choose(name)
    folder = chosen.folder
    head = session.nodes.take_over(chosen, to_end_it)
    if head is None:  # it has no ranks yet, or they are out of reach and about to be ended
        if not to_end_it:
            launching.launch(session, chosen.settings)
        return
    ranks = session.new_ranks()
    cell = session.new_cell()
    output = current_output()
    try:
        settings, replies = attaching.attach(ranks, folder, head, Notice(output).show)
    except BaseException:
        session.nodes.leave()
        raise
    folder.note_notebook(kept.this_notebook())
    session.log.inherit(folder.path)
    session.log.add("cluster", f"attached to {chosen.name}, which has {settings.describe()}")
    if not to_end_it:
        output.write(f"Attached to {chosen.name}, with the variables of {name_ranks(ranks.state.alive)}.\n")
    unattended = Unattended(folder.path)
    if missed := unattended.take_text():
        output.write(missed)
    error = unattended.take_error()
    if follow_last_cell(session, cell, settings, replies):
        if not any(
            reply["busy"] for reply in replies.values()
        ):  # it has ended, and its outcome is on the way
            ranks.owner.run(ranks.until(lambda: cell.outcome, _LAST_OUTPUT_SECONDS))
    elif error:
        cell.outcome = error
        session.background = cell
    if session.background is cell and not to_end_it:
        cell.reported = cell.outcome is not None
        output.write(f"Its last cell {kept.fate_of(cell.outcome)}: %ezpz_cluster wait gives the outcome.\n")


def follow_last_cell(
    session: Session, cell: Cell, settings: Settings, replies: Mapping[int, HelloReply]
) -> bool:
    """Adopt ranks that are connected. If their last cell is unfinished, `cell` follows it: return whether."""
    cell.may_restart = bool(settings.max_restarts)
    details = ClusterDir(session.ranks.transport.directory).cell_details()
    variables = {**cell.environment, **details.pop("environment", {})}
    vars(cell).update(
        details, environment={name: text for name, text in variables.items() if text is not None}
    )
    is_unfinished = session.ranks.owner.call(lambda: session.coordinator.take_over(cell, replies))
    if is_unfinished:
        session.background = cell
    launching.adopt(session, settings)
    return is_unfinished


def own_kept_cluster(session: Session) -> kept.KeptCluster | None:
    """Return the kept cluster that waits for this notebook, unless the session has ranks or a job."""
    if session.is_running or session.nodes.held:
        return None
    return kept.ours()


def take_back(session: Session) -> bool:
    """Take over this notebook's kept cluster, or new ranks would train beside it. Return whether it runs."""
    disconnect_if_cut_off(session)
    own = own_kept_cluster(session)
    if own is None:
        return False
    if own.is_queued:
        session.nodes.take_over(own)
        session.settings = own.settings
        return False
    take_over(session, own.name)
    return True


def is_cut_off(session: Session) -> bool:
    """Whether kept ranks may still be running in a job to which this kernel has lost its connection."""
    return bool(session.settings.keep) and session.is_running and session.nodes.goes_on_unreached()


def disconnect_if_cut_off(session: Session) -> None:
    """Leave such ranks to their caretaker, so that they can be attached again."""
    if is_cut_off(session):
        atexit.unregister(session.exit_handler)
        session.log.copy_to(None)
        session.ranks.owner.call(session.ranks.disconnect)
        session.nodes.leave()
