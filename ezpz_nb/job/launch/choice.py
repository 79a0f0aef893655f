"""Choosing the launcher, and the PMI, that suit the MPI library."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.launch.mpi import (
    TITLES,
    Installed,
    NoMpi,
    find_launchers,
    find_library,
    identify_launcher,
    pmi_plugins,
    suits,
)
from ezpz_nb.job.schedulers import scheduler_of
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import which

INSTALL_MPI = "load the site's MPI module, or run `pip install mpich`"

# Cray's library uses the site's default plugin.
_SRUN_PMI = {"mpich": "pmi2", "intel": "pmi2", "openmpi": "pmix"}


@dataclass(frozen=True)
class Choice:
    """No launcher means ranks without MPI."""

    launcher: Installed | None = None
    library: Installed | None = None
    pmi: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def choose_launcher(
    wanted: str | None,
    allocation: Allocation,
    is_local: bool,
    environ: Mapping[str, str],
    needs_srun: bool = False,
) -> Choice:
    choice = _choose(wanted or ("srun" if needs_srun else None), allocation, is_local, environ)
    if needs_srun and choice.launcher and choice.launcher.kind != "srun":
        raise UsageError(
            f"Only srun reaches beyond the first part of the heterogeneous {allocation}: drop --launcher, or "
            "give that part's --hosts."
        )
    if choice.library and choice.library.kind == "cray":
        # Cray's MPICH must be loaded before torch, and aborts if told of GPUs without its library for them.
        gpus = {} if choice.library.gpu_transport else {"MPICH_GPU_SUPPORT_ENABLED": "0"}
        return replace(choice, env={**choice.env, "EZPZ_NB_MPI_FIRST": "1", **gpus})
    return choice


def _choose(wanted: str | None, allocation: Allocation, is_local: bool, environ: Mapping[str, str]) -> Choice:
    if wanted == "none":
        if not is_local:
            raise UsageError(
                "--launcher none starts ranks on this machine only: drop it, or the other hosts."
            )
        return Choice()
    try:
        library = find_library(environ)
    except NoMpi as reason:
        if wanted is None and is_local:
            return Choice(notes=("No MPI found: running local ranks without it.",))
        need = f"--launcher {wanted}" if wanted else "Starting ranks on other hosts"
        raise UsageError(
            f"{need} needs MPI, which mpi4py could not load ({reason}): {INSTALL_MPI}."
        ) from None
    if wanted is None:
        return _best(library, allocation, is_local, environ)
    if wanted == "mpiexec":
        launcher = _own_launcher(library, environ)
        if launcher is None:
            raise UsageError(_no_launcher(library))
        return Choice(launcher, library)
    launcher = _named(wanted, library, environ)
    if launcher.kind == "srun":
        if scheduler_of(allocation).launcher != "srun":
            raise UsageError("srun would submit a new job, since these hosts are in none: run salloc first.")
        return _through_srun(launcher, library, environ)
    if suits(launcher, library) or launcher.kind == "other":
        return Choice(launcher, library)
    return _switch_library(launcher, library, environ)


def _best(library: Installed, allocation: Allocation, is_local: bool, environ: Mapping[str, str]) -> Choice:
    srun = (
        which("srun", environ) if scheduler_of(allocation).launcher == "srun" and allocation.job_id else None
    )
    own_first = srun is None or _doubts_srun(library, allocation, environ)
    if own_first and (launcher := _own_launcher(library, environ)):
        return Choice(launcher, library)
    pmi = _SRUN_PMI.get(library.kind)
    if srun and (pmi is None or pmi in pmi_plugins(srun, environ)):
        return _through_srun(Installed("srun", path=srun), library, environ)
    if not own_first and (launcher := _own_launcher(library, environ)):
        return Choice(launcher, library)
    if is_local:
        return Choice(notes=(f"No launcher found for {library}: running local ranks without MPI.",))
    raise UsageError(_no_launcher(library))


def _doubts_srun(library: Installed, allocation: Allocation, environ: Mapping[str, str]) -> bool:
    if library.kind == "openmpi":
        # Slurm lists PMIx even where it cannot load it. But Open MPI's own launcher starts this host's
        # ranks in the caller's step, which may hold fewer GPUs than the job.
        return not (allocation.in_step and any(allocation.devices))
    if library.kind == "intel":
        return "I_MPI_PMI_LIBRARY" not in environ
    return _overflows_slurms_pmi(library)


def _overflows_slurms_pmi(library: Installed) -> bool:
    """Over UCX, MPICH sends addresses in lines longer than the 1,024 bytes that Slurm's PMI reads."""
    return library.kind == "mpich" and library.networks[:1] == ("ucx",)


def _through_srun(srun: Installed, library: Installed, environ: Mapping[str, str]) -> Choice:
    env = {}
    if _overflows_slurms_pmi(library) and "ofi" in library.networks:
        env["MPIR_CVAR_CH4_NETMOD"] = environ.get("MPIR_CVAR_CH4_NETMOD") or "ofi"
    return Choice(srun, library, _SRUN_PMI.get(library.kind), env)


def _own_launcher(library: Installed, environ: Mapping[str, str]) -> Installed | None:
    return next((found for found in find_launchers(library, environ) if suits(found, library)), None)


def _no_launcher(library: Installed) -> str:
    return (
        f"mpi4py loads {library}, but no mpiexec for it was found: load its module, or give --launcher PATH."
    )


def _named(wanted: str, library: Installed, environ: Mapping[str, str]) -> Installed:
    if os.sep in wanted:
        if not os.path.isfile(wanted) or not os.access(wanted, os.X_OK):
            raise UsageError(f"The launcher {wanted} is not a program: check its path.")
        return identify_launcher(wanted, environ)
    if wanted == "srun":
        path = which("srun", environ)
        launcher = Installed("srun", path=path) if path else None
    else:
        launcher = next((found for found in find_launchers(library, environ) if found.kind == wanted), None)
    if launcher is None:
        raise UsageError(f"No launcher of {TITLES[wanted]} is on PATH: load its module, or drop --launcher.")
    return launcher


def _switch_library(launcher: Installed, library: Installed, environ: Mapping[str, str]) -> Choice:
    """mpi4py's wheel can load either family of MPI, so try the launcher's."""
    env = {"MPI4PY_MPIABI": "openmpi" if launcher.kind == "openmpi" else "mpich"}
    if not (environ.get("MPI4PY_MPIABI") or environ.get("MPI4PY_LIBMPI")):
        try:
            other = find_library({**environ, **env})
        except NoMpi:
            other = library
        if suits(launcher, other):
            return Choice(launcher, other, env=env)
    warning = f"The launcher is {launcher} and mpi4py loads {library}: the ranks may not find each other."
    return Choice(launcher, library, notes=(warning,))
