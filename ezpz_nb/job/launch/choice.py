"""Chooses the launcher, and srun's PMI plugin, that work with the MPI library that mpi4py loads."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.launch.mpi import (
    TITLES,
    MpiNotFound,
    MpiSoftware,
    find_launchers,
    find_library,
    identify_launcher,
    is_compatible,
    pmi_plugins,
)
from ezpz_nb.job.schedulers import scheduler_of
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import which

INSTALL_MPI = "load the site's MPI module, or run `pip install mpich`"

# Cray's library uses the site's default plugin.
_SRUN_PMI = {"mpich": "pmi2", "intel": "pmi2", "openmpi": "pmix"}


@dataclass(frozen=True)
class LauncherChoice:
    """How to start the ranks. If `launcher` is None, they are started directly, without MPI."""

    launcher: MpiSoftware | None = None
    library: MpiSoftware | None = None
    pmi: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def choose_launcher(
    wanted: str | None,
    allocation: Allocation,
    is_local: bool,
    environ: Mapping[str, str],
    needs_srun: bool = False,
) -> LauncherChoice:
    if needs_srun and not wanted:
        wanted = "srun"
    choice = _choose(wanted, allocation, is_local, environ)
    if needs_srun and choice.launcher and choice.launcher.kind != "srun":
        raise UsageError(
            f"Only srun reaches beyond the first part of the heterogeneous {allocation}: drop --launcher, or "
            "give that part's --hosts."
        )
    if choice.library and choice.library.kind == "cray":
        # Cray's MPICH must be loaded before torch.
        env = {**choice.env, "EZPZ_NB_MPI_FIRST": "1"}
        if not choice.library.gpu_transport:
            env["MPICH_GPU_SUPPORT_ENABLED"] = "0"  # with GPU support on and no GTL library, it aborts
        return replace(choice, env=env)
    return choice


def _choose(
    wanted: str | None, allocation: Allocation, is_local: bool, environ: Mapping[str, str]
) -> LauncherChoice:
    if wanted == "none":
        if not is_local:
            raise UsageError(
                "--launcher none starts ranks on this machine only: drop it, or the other hosts."
            )
        return LauncherChoice()
    try:
        library = find_library(environ)
    except MpiNotFound as reason:
        if wanted is None and is_local:
            return LauncherChoice(notes=("No MPI found: running local ranks without it.",))
        need = f"--launcher {wanted}" if wanted else "Starting ranks on other hosts"
        raise UsageError(
            f"{need} needs MPI, which mpi4py could not load ({reason}): {INSTALL_MPI}."
        ) from None
    if wanted is None:
        return _choose_automatically(library, allocation, is_local, environ)
    if wanted == "mpiexec":
        launcher = _compatible_mpiexec(library, environ)
        if launcher is None:
            raise UsageError(_no_launcher_message(library))
        return LauncherChoice(launcher, library)
    launcher = _find_named_launcher(wanted, library, environ)
    if launcher.kind == "srun":
        if scheduler_of(allocation).launcher != "srun":
            raise UsageError("srun would submit a new job, since these hosts are in none: run salloc first.")
        return _with_srun(launcher, library, environ)
    if is_compatible(launcher, library) or launcher.kind == "other":
        return LauncherChoice(launcher, library)
    return _switch_library(launcher, library, environ)


def _choose_automatically(
    library: MpiSoftware, allocation: Allocation, is_local: bool, environ: Mapping[str, str]
) -> LauncherChoice:
    srun = None
    if scheduler_of(allocation).launcher == "srun" and allocation.job_id:
        srun = which("srun", environ)
    mpiexec_first = srun is None or _prefers_mpiexec(library, allocation, environ)
    if mpiexec_first and (launcher := _compatible_mpiexec(library, environ)):
        return LauncherChoice(launcher, library)
    pmi = _SRUN_PMI.get(library.kind)
    if srun and (pmi is None or pmi in pmi_plugins(srun, environ)):
        return _with_srun(MpiSoftware("srun", path=srun), library, environ)
    if not mpiexec_first and (launcher := _compatible_mpiexec(library, environ)):
        return LauncherChoice(launcher, library)
    if is_local:
        return LauncherChoice(notes=(f"No launcher found for {library}: running local ranks without MPI.",))
    raise UsageError(_no_launcher_message(library))


def _prefers_mpiexec(library: MpiSoftware, allocation: Allocation, environ: Mapping[str, str]) -> bool:
    """Whether the library's own mpiexec is more likely to work than srun."""
    if library.kind == "openmpi":
        # Slurm lists PMIx even where it cannot load it, so mpiexec is safer. The exception is a caller
        # inside a job step: mpiexec would start this host's ranks in that step, which may hold fewer GPUs.
        return not (allocation.in_step and any(allocation.devices))
    if library.kind == "intel":
        return "I_MPI_PMI_LIBRARY" not in environ
    return _overflows_slurms_pmi(library)


def _overflows_slurms_pmi(library: MpiSoftware) -> bool:
    """Over UCX, MPICH sends addresses in lines longer than the 1,024 bytes that Slurm's PMI reads."""
    return library.kind == "mpich" and library.networks[:1] == ("ucx",)


def _with_srun(srun: MpiSoftware, library: MpiSoftware, environ: Mapping[str, str]) -> LauncherChoice:
    env = {}
    if _overflows_slurms_pmi(library) and "ofi" in library.networks:
        env["MPIR_CVAR_CH4_NETMOD"] = environ.get("MPIR_CVAR_CH4_NETMOD") or "ofi"
    return LauncherChoice(srun, library, _SRUN_PMI.get(library.kind), env)


def _compatible_mpiexec(library: MpiSoftware, environ: Mapping[str, str]) -> MpiSoftware | None:
    return next((found for found in find_launchers(library, environ) if is_compatible(found, library)), None)


def _no_launcher_message(library: MpiSoftware) -> str:
    return (
        f"mpi4py loads {library}, but no mpiexec for it was found: load its module, or give --launcher PATH."
    )


def _find_named_launcher(wanted: str, library: MpiSoftware, environ: Mapping[str, str]) -> MpiSoftware:
    if os.sep in wanted:
        if not os.path.isfile(wanted) or not os.access(wanted, os.X_OK):
            raise UsageError(f"The launcher {wanted} is not a program: check its path.")
        return identify_launcher(wanted, environ)
    if wanted == "srun":
        path = which("srun", environ)
        launcher = MpiSoftware("srun", path=path) if path else None
    else:
        launcher = next((found for found in find_launchers(library, environ) if found.kind == wanted), None)
    if launcher is None:
        raise UsageError(f"No launcher of {TITLES[wanted]} is on PATH: load its module, or drop --launcher.")
    return launcher


def _switch_library(
    launcher: MpiSoftware, library: MpiSoftware, environ: Mapping[str, str]
) -> LauncherChoice:
    """Try to make mpi4py load the launcher's kind of MPI. Its wheel supports both MPICH and Open MPI."""
    env = {"MPI4PY_MPIABI": "openmpi" if launcher.kind == "openmpi" else "mpich"}
    if not (environ.get("MPI4PY_MPIABI") or environ.get("MPI4PY_LIBMPI")):
        try:
            other = find_library({**environ, **env})
        except MpiNotFound:
            other = library
        if is_compatible(launcher, other):
            return LauncherChoice(launcher, other, env=env)
    warning = f"The launcher is {launcher} and mpi4py loads {library}: the ranks may not find each other."
    return LauncherChoice(launcher, library, notes=(warning,))
