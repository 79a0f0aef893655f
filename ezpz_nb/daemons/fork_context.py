"""What two processes must have in common for a fork of one to pass for a child of the other.

A forked rank gets its launcher's variables, its descriptors and its CPU mask from the process that the
launcher started for it. Everything else it has from the fork server, so that must be equal already.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Iterator

# The launcher gives these to each rank, or anew to each launch. The server checks that no import reads them.
_RANK_VARIABLES = frozenset(
    """
    RANK LOCAL_RANK MASTER_PORT EZPZ_NB_RENDEZVOUS EZPZ_NB_WORLD_SIZE WORLD_SIZE LOCAL_WORLD_SIZE
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
    """.split()  # noqa: SIM905
)
_RANK_PREFIXES = (
    "PMI_",
    "PMIX_",
    "OMPI_",
    "PRTE_",
    "MPI_LOCAL",
    "HYDI_",
    "HYDRA_",
    "SLURM_",
    "PALS_",
    "JSM_",
)
# With one of these, the OpenMP library binds its threads to the CPUs that its process had when it was loaded.
_BINDING_VARIABLES = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_STATUS_FIELDS = {
    "user": ("Uid", "Gid", "Groups"),
    "umask": ("Umask",),
    "privileges": ("CapEff", "CapBnd", "NoNewPrivs", "Seccomp"),
    "memory nodes": ("Mems_allowed",),
    "debugger": ("TracerPid",),
}
_NAMESPACES = ("mnt", "pid", "user", "ipc", "uts", "net", "cgroup")

Context = dict[str, str]  # each key names, for the event log, what its value describes


def is_rank_variable(name: str) -> bool:
    return name in _RANK_VARIABLES or name.startswith(_RANK_PREFIXES)


@contextlib.contextmanager
def noting_reads(found: dict[str, str | None]) -> Iterator[None]:
    """Put each rank variable that Python code reads by name in the block into `found`, with its value."""
    original = type(os.environ)

    class Watched(original):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> str:
            is_listing_all = sys._getframe(1).f_code.co_name == "__iter__"  # as `items()` does
            if is_rank_variable(name) and not is_listing_all:
                found[name] = None  # unless the next line finds it
                found[name] = super().__getitem__(name)
            return super().__getitem__(name)

    os.environ.__class__ = Watched
    try:
        yield
    finally:
        os.environ.__class__ = original


def current() -> Context:
    """Describe this process. It takes Linux's /proc."""
    status = dict(line.split(":", 1) for line in _read("/proc/self/status").splitlines())
    cpus = sorted(os.sched_getaffinity(0))
    is_binding = any(name in os.environ for name in _BINDING_VARIABLES)
    limits = [
        resource.getrlimit(value) for name, value in vars(resource).items() if name.startswith("RLIMIT_")
    ]
    context: dict[str, object] = {
        "cgroup": _read("/proc/self/cgroup"),
        "container": [
            _file_identity(path) for path in ("/", *(f"/proc/self/ns/{name}" for name in _NAMESPACES))
        ],
        "Python": sys.executable,
        "working directory": (os.getcwd(), _file_identity(".")),
        "limits": limits,
        "ignored signals": [each for each in signal.Signals if signal.getsignal(each) == signal.SIG_IGN],
        "blocked signals": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "priority": (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
        # Libraries size their thread pools by the number of CPUs when they are loaded.
        "CPU mask": cpus if is_binding else len(cpus),
        "memory policy": _read("/proc/self/numa_maps").split(maxsplit=2)[1:2],
    }
    for name, fields in _STATUS_FIELDS.items():
        context[name] = [status.get(field) for field in fields]
    for name, value in os.environ.items():
        if not is_rank_variable(name):
            context[f"variable {name}"] = value
    return {name: repr(value) for name, value in context.items()}


def differences(one: Context, other: Context) -> list[str]:
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))


def _read(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path) as file:  # a kernel may be built without it
        return file.read()
    return ""


def _file_identity(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
