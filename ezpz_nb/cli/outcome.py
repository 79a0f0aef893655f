"""The exit code of a launch, and what to say of it."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from ezpz_nb.cli.lines import Ending
from ezpz_nb.job.launch.diagnose import diagnose_launch, known_cause
from ezpz_nb.job.launch.plan import LaunchPlan


@dataclass(frozen=True)
class Outcome:
    arrived: frozenset[int | None]  # the ranks that opened their line
    ended: int  # how many of them have ended
    failure: Ending | None  # the first
    launcher_code: int | None  # None if it had to be ended
    signal: int | None  # that asked the launch to end
    log: str


def exit_code(plan: LaunchPlan, outcome: Outcome) -> int:
    """Return the code of the first rank that failed, as a shell would give it."""
    failure = outcome.failure
    if failure and failure.code:
        return _shell_code(failure.code)
    if outcome.signal:
        all_succeeded = failure is None and outcome.ended >= plan.world_size
        return 0 if all_succeeded else 128 + outcome.signal
    if outcome.launcher_code:
        return _shell_code(outcome.launcher_code)
    return 1 if failure or outcome.launcher_code is None else 0


def explain(plan: LaunchPlan, outcome: Outcome) -> list[str]:
    if outcome.signal or exit_code(plan, outcome) == 0:
        return []
    if "is rank 0 of 1" in outcome.log:
        return [diagnose_launch(plan, outcome.log)]
    failure = outcome.failure
    if failure and failure.code:
        how = f"exited with code {failure.code}"
        if failure.code < 0:
            how = f"died of signal {-failure.code} ({signal.strsignal(-failure.code)})"
        return [f"The launch failed: {_name(plan, failure.rank)} {how}."]
    if failure and not outcome.launcher_code:
        return [f"Lost contact with {_name(plan, failure.rank)}: its host went down, or it was killed."]
    if not failure and len(outcome.arrived) < plan.world_size:
        absent = set(range(plan.world_size)) - outcome.arrived
        return [
            f"No word from {plan.name_ranks(absent)}. {diagnose_launch(plan, outcome.log)}",
            f"The command was: {plan.command_line(plan.commands[0])}",
        ]
    cause = known_cause(plan, outcome.log) or "The cause should be in the output above."
    return [f"The launcher ended the ranks, with code {exit_code(plan, outcome)}. {cause}"]


def _name(plan: LaunchPlan, rank: int | None) -> str:
    return plan.name_ranks([rank]) if rank is not None and rank < plan.world_size else "a rank"


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code
