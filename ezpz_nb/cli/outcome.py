"""The exit code of a launch, and the messages that explain a failed one."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from ezpz_nb.cli.connections import RankExit
from ezpz_nb.job.launch.diagnose import diagnose_launch, known_cause
from ezpz_nb.job.launch.plan import LaunchPlan


@dataclass(frozen=True)
class LaunchOutcome:
    connected: frozenset[int | None]  # the ranks that connected to `ezpz-nb`
    ended: int  # how many of them have ended
    failure: RankExit | None  # the first failure
    launcher_code: int | None  # None if the launcher had to be ended
    signal: int | None  # the signal that asked the launch to end
    log: str


def exit_code(plan: LaunchPlan, outcome: LaunchOutcome) -> int:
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


def explain(plan: LaunchPlan, outcome: LaunchOutcome) -> list[str]:
    if outcome.signal or exit_code(plan, outcome) == 0:
        return []
    if "is rank 0 of 1" in outcome.log:
        return [diagnose_launch(plan, outcome.log)]
    failure = outcome.failure
    if failure and failure.code:
        if failure.code < 0:
            how = f"died of signal {-failure.code} ({signal.strsignal(-failure.code)})"
        else:
            how = f"exited with code {failure.code}"
        return [f"The launch failed: {_name_rank(plan, failure.rank)} {how}."]
    if failure and not outcome.launcher_code:
        return [f"Lost contact with {_name_rank(plan, failure.rank)}: its host went down, or it was killed."]
    if not failure and len(outcome.connected) < plan.world_size:
        absent = set(range(plan.world_size)) - outcome.connected
        return [
            f"No response from {plan.name_ranks(absent)}. {diagnose_launch(plan, outcome.log)}",
            f"The command was: {plan.command_line(plan.commands[0])}",
        ]
    cause = known_cause(plan, outcome.log) or "The cause should be in the output above."
    return [f"The launcher ended the ranks, with code {exit_code(plan, outcome)}. {cause}"]


def _name_rank(plan: LaunchPlan, rank: int | None) -> str:
    return plan.name_ranks([rank]) if rank is not None and rank < plan.world_size else "a rank"


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code
