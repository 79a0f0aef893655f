"""Writes the one error that ends a failed cell: the first causes in full, and their effects in a line."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from ezpz_nb.protocol.errors import CellError, CellInterrupted, RankDied
from ezpz_nb.protocol.events import Failure
from ezpz_nb.protocol.ranks import group_ranks, name_ranks
from ezpz_nb.session.faults.hangs import list_by_ranks
from ezpz_nb.session.faults.repair import SAVE_AND_RESTART
from ezpz_nb.session.output.redrawing import last_written
from ezpz_nb.session.ranks.client import Ranks
from ezpz_nb.snapshot.folders import Snapshot

_MAX_CAUSES = 4
_ANSI = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Faults:
    """What went wrong in a cell, by rank."""

    failures: dict[int, Failure] = field(default_factory=dict)  # in the order in which they were raised
    died: list[int] = field(default_factory=list)
    stopped_by: str | None = None
    stuck: dict[int, str] = field(default_factory=dict)  # where each stuck rank is
    ran_on: set[int] = field(default_factory=set)  # the ranks whose devices ran past an aborted collective
    notes: list[str] = field(default_factory=list)
    loses_variables: bool = False
    resume_problem: str | None = None  # "" if the cell can go on in place, and None if it was in no loop
    resumes_from: Snapshot | None = None  # otherwise
    earlier_cell: list[str] = field(default_factory=list)  # how to go on with one that this would hide

    @property
    def failed(self) -> bool:
        return bool(self.failures or self.died or self.stopped_by or self.stuck)


def _heading(text: str) -> str:
    return f"\x1b[1m{text[0].upper()}{text[1:]}\x1b[0m"


def _summary(failure: Failure) -> str:
    return f"{failure.ename}: {failure.evalue}" if failure.evalue else failure.ename


def _hint(failure: Failure, local_names: Container[str]) -> list[str]:
    name = failure.missing_name
    if name and name in local_names:
        return [f"`{name}` is defined in the notebook, not on the ranks: copy it with %ezpz_push {name}"]
    if failure.ename == "NotFiniteError":
        return ["%ezpz_debug opens the debugger there."]
    if "initialize the default process group twice" in failure.evalue:
        return ["The ranks have their process group already: drop this call, or start without --no-recovery."]
    return []


def _describe_causes(causes: Mapping[int, Failure], local_names: Container[str]) -> list[str]:
    alike = list(group_ranks(causes, lambda failure: (failure.ename, failure.where)).values())
    lines = []
    for ranks in alike[:_MAX_CAUSES]:
        shown = causes[min(ranks)]
        same = [rank for rank in ranks if causes[rank].evalue == shown.evalue]
        lines.append(_heading(f"{name_ranks(same)} raised {shown.ename}:"))
        if shown.traceback:
            lines.append(shown.traceback)
        elif shown.where:
            lines += [shown.where, _summary(shown)]
        else:
            lines.append(_summary(shown))
        if others := {rank: causes[rank].evalue.partition("\n")[0] for rank in ranks if rank not in same}:
            lines += [f"The same line raised {shown.ename} elsewhere:", list_by_ranks(others)]
        lines += _hint(shown, local_names)
    rest = [rank for ranks in alike[_MAX_CAUSES:] for rank in ranks]
    if rest:
        lines += ["Other errors:", list_by_ranks({rank: _summary(causes[rank])[:200] for rank in rest})]
    return lines


def describe_deaths(ranks: Ranks, dead: Sequence[int], with_output: bool = True) -> list[str]:
    state = ranks.state
    if dead and (ending := ranks.transport.job_ending(len(state.dead))):
        return [f"{ending}, and its ranks with it."]
    alike = group_ranks({rank: (state.members[rank].host, state.dead[rank].cause) for rank in dead}, tuple)
    lines = []
    for (host, cause), group in list(alike.items())[:_MAX_CAUSES]:
        who = name_ranks(group).capitalize()
        lines.append(f"{who} on {host}: each {cause}." if len(group) > 1 else f"{who} on {host} {cause}.")
        if with_output and (output := state.dead[group[0]].last_output):
            last_lines = output.rstrip("\n").split("\n")[-25:]
            lines += ["Its last output:", *(f"  {last_written(line)}" for line in last_lines)]
    if len(alike) > _MAX_CAUSES:
        lines.append(f"In all, {name_ranks(dead)} are dead.")
    return lines


def advise_after_death(ranks: Ranks) -> str:
    state = ranks.state
    if ranks.transport.job_ending(len(state.dead)):
        return (
            f"{ranks.transport.next_job()} "
            "%ezpz_cluster restore brings back the latest snapshot, if there is one."
        )
    if not state.free:
        command = "%ezpz_cluster restart --keep-variables" if state.snapshot else "%ezpz_cluster restart"
        return f"No rank is left. {state.describe_going_back()} Run {command}."
    first = state.free[0]
    return (
        f"The variables of {name_ranks(state.free)} are intact, but collectives are lost. {SAVE_AND_RESTART} "
        f"Until then, %ezpz_pull NAME --rank {first} and %%distributed --ranks {first} work.\n"
        f"{state.describe_going_back()}"
    )


def _fate_of_variables(faults: Faults) -> str:
    if faults.loses_variables:
        return " The ranks are being shut down, and their variables go with them."
    return "" if faults.stuck else " Variables are intact."


def _how_to_resume(faults: Faults, ranks: Ranks) -> list[str]:
    if ranks.transport.job_ending(len(ranks.state.dead)) if faults.died else False:
        return ["In a new job, %ezpz_resume goes on from the latest snapshot."] if faults.resumes_from else []
    if faults.resumes_from:
        return [f"%ezpz_resume replaces the ranks, and goes on from {faults.resumes_from.describe()}."]
    if faults.resume_problem != "":
        return []
    if faults.stuck or ranks.state.lost_collectives:
        return ["%ezpz_resume replaces the ranks, and goes on from there."]
    if faults.stopped_by:
        return [*faults.earlier_cell, "%ezpz_resume goes on from there."]
    return [*faults.earlier_cell, "Mend the cause in another cell, and %ezpz_resume goes on from there."]


def make_error(faults: Faults, ranks: Ranks, local_names: Container[str]) -> CellError:
    failures, state = faults.failures, ranks.state
    causes = {rank: failure for rank, failure in failures.items() if failure.kind == "error"}
    if not causes and not faults.died and not faults.stopped_by:
        causes = dict(failures)
    cut_off = {rank: failure for rank, failure in failures.items() if rank not in causes}
    lines = describe_deaths(ranks, faults.died) + _describe_causes(causes, local_names)
    if faults.stopped_by:
        lines.append(_heading(faults.stopped_by) + _fate_of_variables(faults))
        if places := {rank: failure.where for rank, failure in cut_off.items() if failure.where}:
            lines.append(list_by_ranks({rank: f"at {where}" for rank, where in places.items()}))
    elif cut_off:
        place = cut_off[min(cut_off)].where or "the end of the cell."
        lines.append(f"{name_ranks(cut_off).capitalize()} could not go on alone, and stopped at {place}")
    if faults.ran_on:
        lines.append(
            f"On {name_ranks(faults.ran_on)} the device went past a collective that never finished. "
            "Tensors computed from it are not valid, but no optimizer has stepped with them."
        )
    if faults.stuck:
        lines += [f"Stuck, and cannot be freed: {name_ranks(faults.stuck)}.", list_by_ranks(faults.stuck)]
        lines.append(f"The cluster recovers if the call returns. Otherwise: {SAVE_AND_RESTART}")
    if faults.died:
        lines.append(advise_after_death(ranks))
    elif state.dead and any(failure.kind == "communication" for failure in failures.values()):
        lines += [*describe_deaths(ranks, list(state.dead), with_output=False), advise_after_death(ranks)]
    report = "\n".join([*lines, *faults.notes, *_how_to_resume(faults, ranks)])
    message = _ANSI.sub("", report)
    if faults.died:
        return RankDied(message, tuple(faults.died), report=report)
    if not causes:
        return CellInterrupted(message, tuple(sorted(failures)), "KeyboardInterrupt", report=report)
    first = next(iter(causes.values()))
    same = tuple(sorted(rank for rank, each in causes.items() if _summary(each) == _summary(first)))
    return CellError(message, same, first.ename, first.evalue, report)
