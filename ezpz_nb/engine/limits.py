"""What ezpz_nb cannot do on this rank's torch and backend, in the lines that `start` and `doctor` show."""

from __future__ import annotations

import torch.distributed as dist

from ezpz_nb.compat import abilities, c10d
from ezpz_nb.protocol.errors import EzpzError


def can_recover() -> bool:
    return abilities.RECOVER.on and not _why_uncounted()


def describe(recovery: bool = True) -> list[str]:
    """Return one line for each limit. `recovery` is False under --no-recovery."""
    lines = abilities.problems()
    if not recovery:
        lines.append("Recovery is off: a fault that leaves a rank waiting takes restart --keep-variables.")
    elif problem := _backend_problem():
        lines.append(problem)
    return lines


def require_checked_collectives() -> None:
    for ability in (abilities.RECOVER, abilities.REBUILD, abilities.CHECK_COLLECTIVES):
        if not ability.on:
            raise EzpzError(f"{ability.problem} Drop --check-collectives.")
    if problem := _why_uncounted():
        raise EzpzError(f"{problem}: drop --check-collectives.")


def _why_uncounted() -> str:
    # With several ranks, set-up has run a collective, so a count of 0 shows that torch is not counting.
    expected = 1 if dist.get_world_size() > 1 else 0
    return c10d.why_uncounted(dist.group.WORLD, at_least=expected)


def _backend_problem() -> str:
    if not abilities.RECOVER.on:
        return ""
    if problem := _why_uncounted():
        return f"{problem}, so {abilities.RECOVER.loss}."
    if dist.get_world_size() > 1 and (problem := c10d.why_unclosable(dist.group.WORLD)):
        return f"{problem}, so a fault that leaves a rank waiting takes restart --keep-variables."
    return ""
