"""What ezpz_nb cannot do on this rank's torch and backend, in the lines that `start` and `doctor` show."""

from __future__ import annotations

import torch.distributed as dist

from ezpz_nb.compat import abilities, c10d
from ezpz_nb.protocol.errors import EzpzError


def can_recover() -> bool:
    return abilities.RECOVER.on and not _why_uncounted()


def describe(recovery: bool = True) -> list[str]:
    """`recovery` says whether the user wants it."""
    if not recovery:
        return [
            *abilities.problems(),
            "Recovery is off: a fault that leaves a rank waiting takes restart --keep-variables.",
        ]
    return [*abilities.problems(), *filter(None, [_backend_problem()])]


def require_checked_collectives() -> None:
    for ability in (abilities.RECOVER, abilities.REBUILD, abilities.CHECK_COLLECTIVES):
        if not ability.on:
            raise EzpzError(f"{ability.problem} Drop --check-collectives.")
    if problem := _why_uncounted():
        raise EzpzError(f"{problem}: drop --check-collectives.")


def _why_uncounted() -> str:
    # Set-up has run a collective by now, so a count of 0 is one that does not move.
    return c10d.why_uncounted(dist.group.WORLD, at_least=int(dist.get_world_size() > 1))


def _backend_problem() -> str:
    if not abilities.RECOVER.on:
        return ""
    if problem := _why_uncounted():
        return f"{problem}, so {abilities.RECOVER.loss}."
    if dist.get_world_size() > 1 and (problem := c10d.why_unclosable(dist.group.WORLD)):
        return f"{problem}, so a fault that leaves a rank waiting takes restart --keep-variables."
    return ""
