"""Finds the MPI library that mpi4py loads, and the installed launchers, without loading MPI here."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ezpz_nb.system.programs import ask, which

TITLES = {
    "mpich": "MPICH",
    "openmpi": "Open MPI",
    "intel": "Intel MPI",
    "cray": "Cray MPICH",
    "pals": "Cray PALS",
    "srun": "Slurm's srun",
    "other": "an unknown MPI",
}

_PROBE = """
import json, mpi4py, os
mpi4py.rc.initialize = mpi4py.rc.finalize = False
from mpi4py import MPI
maps = open("/proc/self/maps").read().split() if os.path.exists("/proc/self/maps") else []
paths = [word for word in maps if os.path.basename(word).startswith("libmpi")]
print(json.dumps([MPI.Get_library_version(), paths]))
"""
_PROBE_TIMEOUT = 60  # a cold parallel file system is slow
_WHEEL_NETWORKS = (("ucx", "libucp.so.0"), ("ofi", "libfabric.so.1"))
_PROGRAMS = ("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.mpich", "mpiexec.openmpi")
_LIBRARY_SIGNS = {
    "openmpi": "Open MPI",
    "intel": r"Intel\(R\) MPI",
    "cray": "CRAY MPICH",
    "mpich": "M(VA)?PICH",
}
_LAUNCHER_SIGNS = {
    "openmpi": "Open MPI|OpenRTE|PRRTE",
    "intel": r"Intel\(R\) MPI",
    "mpich": "HYDRA",
    "pals": r"^mpi(exec|run) version \S+ revision",
    "srun": "^slurm",
}
_COMPATIBLE_LAUNCHERS = {
    "mpich": ("mpich", "pals", "intel"),
    "intel": ("intel", "mpich", "pals"),
    "cray": ("pals",),
    "openmpi": ("openmpi",),
    "other": ("other",),
}


@dataclass(frozen=True)
class MpiSoftware:
    """An MPI library or a launcher."""

    kind: str  # a key of TITLES
    version: str = ""
    path: str | None = None
    networks: tuple[str, ...] = ()  # MPICH's network modules, the default first
    gpu_transport: bool = False  # whether Cray's GTL library is linked

    def __str__(self) -> str:
        return f"{TITLES[self.kind]} {self.version}".strip()

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0] or 0)


class MpiNotFound(Exception):
    """mpi4py cannot load a library, for the reason given."""

    def __init__(self, reason: str, may_load_elsewhere: bool = False) -> None:
        super().__init__(reason)
        # True if this host was only too slow, or lacks something that the library needs, such as a driver.
        self.may_load_elsewhere = may_load_elsewhere


def is_compatible(launcher: MpiSoftware, library: MpiSoftware) -> bool:
    return launcher.kind == "srun" or launcher.kind in _COMPATIBLE_LAUNCHERS[library.kind]


def find_library(environ: Mapping[str, str]) -> MpiSoftware:
    if wheel := _mpich_wheel(environ):
        return wheel
    answer = ask([sys.executable, "-c", _PROBE], environ, _PROBE_TIMEOUT)
    if answer is None:
        raise MpiNotFound(f"importing mpi4py took over {_PROBE_TIMEOUT} s", may_load_elsewhere=True)
    reports = [line for line in answer.out.splitlines() if line.startswith('["')]
    if not reports:
        errors = re.findall(r"^\w*Error: (.*)", answer.err, re.MULTILINE)
        missing = re.findall(r"([^\s/]+): cannot open shared object file", answer.err)
        raise MpiNotFound(
            errors[-1] if errors else "importing mpi4py failed",
            may_load_elsewhere=any(not re.match(r"libmpi(?!_gtl)", name) for name in missing),
        )
    banner, paths = json.loads(reports[-1])
    path = min(paths, key=len, default=None)  # the main library has the shortest name
    has_gtl = any("libmpi_gtl" in loaded for loaded in paths)
    device = re.search(r"MPICH Device:\s*ch4:(.+)", banner)
    networks = tuple(re.findall(r"\w+", device[1])) if device else ()
    return MpiSoftware(_kind(banner, _LIBRARY_SIGNS), _version(banner), path, networks, has_gtl)


def _mpich_wheel(environ: Mapping[str, str]) -> MpiSoftware | None:
    """Return the mpich wheel's library if mpi4py is sure to load it. This common case needs no subprocess."""
    spec = find_spec("mpi4py")
    library = Path(sys.prefix, "lib", "libmpi.so.12")
    if not (spec and spec.origin and library.exists()):
        return None
    if any(environ.get(name) for name in ("MPI4PY_MPIABI", "MPI4PY_LIBMPI", "LD_PRELOAD")):
        return None
    if any(os.path.exists(f"{folder}/mpi4py") for folder in environ.get("PYTHONPATH", "").split(os.pathsep)):
        return None
    for folder in environ.get("LD_LIBRARY_PATH", "").split(os.pathsep):
        if folder and any(os.path.exists(f"{folder}/libmpi.so{suffix}") for suffix in ("", ".12", ".40")):
            return None
    package = Path(spec.origin).parent
    records = list(package.parent.glob("mpich-*.dist-info"))
    if not records or not any(package.glob("MPI.mpich.*")):
        return None
    networks = tuple(name for name, part in _WHEEL_NETWORKS if (library.parent / "mpich" / part).exists())
    return MpiSoftware("mpich", _version(records[0].name), str(library), networks)


def find_launchers(library: MpiSoftware | None, environ: Mapping[str, str]) -> Iterator[MpiSoftware]:
    """Yield each mpiexec, the one installed with the library first. The environment need not be activated."""
    folders = []
    if library and library.path:
        # The library is in PREFIX/lib, or one folder deeper.
        prefixes = list(Path(library.path).parents)[1:3]
        folders += [str(prefix / "bin") for prefix in prefixes]
    folders.append(os.path.join(sys.prefix, "bin"))
    folders += environ.get("PATH", os.defpath).split(os.pathsep)
    candidates = []
    for folder in dict.fromkeys(folders):
        if folder:
            candidates += [os.path.join(folder, name) for name in _PROGRAMS]
    # A site that provides PALS builds its MPICH for it, even where hydra is installed too.
    first = which("mpiexec", environ)
    if first and _is_pals(first) and not _mpich_wheel(environ):
        candidates.insert(0, first)
    seen = set()
    for path in candidates:
        if os.access(path, os.X_OK) and os.path.realpath(path) not in seen:
            seen.add(os.path.realpath(path))
            yield identify_launcher(os.path.abspath(path), environ)


def identify_launcher(path: str, environ: Mapping[str, str]) -> MpiSoftware:
    if os.path.basename(path) == "srun":
        return MpiSoftware("srun", path=path)
    if _is_pals(path):
        return MpiSoftware("pals", path=path)
    answer = ask([path, "--version"], environ, _PROBE_TIMEOUT)
    banner = answer.out + answer.err if answer else ""
    return MpiSoftware(_kind(banner, _LAUNCHER_SIGNS), _version(banner), path)


def pmi_plugins(srun: str, environ: Mapping[str, str]) -> set[str]:
    answer = ask([srun, "--mpi=list"], environ)
    if not (answer and answer.ok):
        return set()
    return set(re.findall(r"\b(?:pmi2|pmix|cray_shasta)\b", answer.out + answer.err))


def _is_pals(path: str) -> bool:
    return any(part in ("pals", "cray-pals") for part in Path(os.path.realpath(path)).parts)


def _kind(banner: str, signs: Mapping[str, str]) -> str:
    return next((kind for kind, sign in signs.items() if re.search(sign, banner, re.MULTILINE)), "other")


def _version(banner: str) -> str:
    match = re.search(r"[0-9]+(?:\.[0-9]+)+", banner)
    return match[0] if match else ""
