"""The notebook's settings that its ranks copy before each cell: environment variables and `%autoreload`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ezpz_nb.job.hosts.resources import VISIBILITY_VARIABLES
from ezpz_nb.system.shell import current_shell

# A rank reads these only when it starts.
_READ_AT_START = re.compile(
    "|".join([*VISIBILITY_VARIABLES, r"\w+_SOCKET_IFNAME", "TORCH_(DEVICE|BACKEND)", "EZPZ_NB_INTERFACE"])
)
# These describe one rank or one host, so the notebook's values are wrong for a rank.
_OF_A_RANK_OR_HOST = re.compile(
    r"((LOCAL|NODE|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|(SLURM|SRUN|PBS|LSB|COBALT|FLUX_JOB|FLUX_TASK|PMI|PMIX|OMPI|PRTE|PALS|HYDI|JSM|TORCHELASTIC|SSH|JPY|EZPZ_NB_MPI)(_\w+)?"
    r"|MPI_LOCAL\w+|EZPZ_NB_(WORLD_SIZE|ADDRESS|RENDEZVOUS)|HOST|HOSTNAME|DISPLAY|(OLD)?PWD|XDG_RUNTIME_DIR|MPLBACKEND"
)
_AUTORELOAD = ("enabled", "check_all", "autoload_obj", "modules", "skip_modules")


class Environment:
    """The environment variables that the notebook has changed since the ranks started."""

    def __init__(self, start: Mapping[str, str]) -> None:
        self.changes: dict[str, str | None] = {}  # None for one that was removed
        self._seen = dict(start)

    def update(self, now: Mapping[str, str]) -> str:
        """Note what is new. Return what the user should know of changes that the ranks do not follow."""
        changed = sorted({name for name, _ in now.items() ^ self._seen.items()})
        self._seen = dict(now)
        need_restart = [name for name in changed if _READ_AT_START.fullmatch(name)]
        followed = [
            name for name in changed if name not in need_restart and not _OF_A_RANK_OR_HOST.fullmatch(name)
        ]
        self.changes = {**self.changes, **{name: now.get(name) for name in followed}}
        if not need_restart:
            return ""
        return f"The ranks use their old {', '.join(need_restart)} until %ezpz_cluster restart."


def autoreload_settings() -> dict[str, Any] | None:
    """Read from the extension itself, so it does not matter how that was switched on."""
    shell = current_shell()
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    reloader = getattr(magics, "_reloader", None)
    if reloader is None:
        return None
    return {name: getattr(reloader, name, False) for name in _AUTORELOAD}
