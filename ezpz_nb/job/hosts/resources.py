"""This machine's cores, memory and accelerators, found without importing torch in this process."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import psutil

from ezpz_nb.system.programs import ask

_IMPORT_SECONDS = 300.0  # for torch, from a busy shared disk
VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)

ROOT = Path("/")


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    """Return the bytes that new processes can take, within any cgroup's limit."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headroom()]))


def _cgroup_headroom() -> Iterator[int]:
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount = "sys/fs/cgroup/memory"  # cgroup v1
            limit_file = "memory.limit_in_bytes"
            used_keys = "total_rss|total_shmem"
        elif not controllers:
            mount = "sys/fs/cgroup"  # cgroup v2
            limit_file = "memory.max"
            used_keys = "anon|shmem"
        else:
            continue
        for ancestor in (Path(group), *Path(group).parents):
            folder = ROOT / mount / ancestor.relative_to("/")
            limit = _read(folder / limit_file).strip()
            if limit.isdecimal():  # the page cache does not count as used, since the kernel can free it
                used = re.findall(rf"^(?:{used_keys}) ([0-9]+)$", _read(folder / "memory.stat"), re.MULTILINE)
                yield int(limit) - sum(map(int, used))


def torch_accelerator() -> str | None:
    """Return `cuda`, `hip` or `xpu`, whichever the installed torch was built for."""
    spec = find_spec("torch")
    text = _read(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    match = re.search(r"^(cuda|hip|xpu)\b[^=\n]*= *['\"][^'\"]", text, re.MULTILINE)
    if match:
        return match[1]
    return "xpu" if find_spec("intel_extension_for_pytorch") else None


def plugin_devices(environ: Mapping[str, str]) -> dict[str, int]:
    """Return the type and the number of the devices that a vendor's package adds to torch, if there is one.

    Only that package can count them, so another process imports torch and asks.
    """
    if not any(
        entry.group == "torch.backends" for package in distributions() for entry in package.entry_points
    ):
        return {}
    return _ask_torch(tuple(environ.items()))


@functools.cache
def _ask_torch(environ: tuple[tuple[str, str], ...]) -> dict[str, int]:
    code = "import torch; print(torch.accelerator.current_accelerator(), torch.accelerator.device_count())"
    answer = ask([sys.executable, "-c", code], dict(environ), _IMPORT_SECONDS)
    match = re.search(r"^(\w+) ([1-9][0-9]*)$", answer.out if answer else "", re.MULTILINE)
    return {match[1]: int(match[2])} if match and match[1] != "mps" else {}


def count_devices(environ: Mapping[str, str]) -> int:
    """Count the accelerators here that torch could use."""
    return _count_built_in(environ) or sum(plugin_devices(environ).values())


def _count_built_in(environ: Mapping[str, str]) -> int:
    accelerator = torch_accelerator()
    if accelerator is None:
        return 0
    if accelerator == "xpu":
        present = _count_intel(environ)
    elif accelerator == "hip":
        present = _count_amd()
    else:
        present = _count_nvidia()
    visible = count_visible(environ)
    if visible is None:
        return present
    if present and "MIG-" in environ.get("CUDA_VISIBLE_DEVICES", ""):
        return visible  # one GPU may hold several MIG instances
    return min(present, visible)


def has_gpu() -> bool:
    """Whether an NVIDIA or AMD GPU is here for this user, whatever torch was built for."""
    return bool(_count_nvidia() or _count_amd())


def count_visible(environ: Mapping[str, str]) -> int | None:
    """Return how many devices a variable such as CUDA_VISIBLE_DEVICES leaves, or None if none is set."""
    counts = []
    for name in VISIBILITY_VARIABLES:
        if name not in environ:
            continue
        if name == "ZE_AFFINITY_MASK" and not environ[name]:
            continue  # unlike the other variables, this one hides nothing when it is empty
        # The driver ignores the first invalid entry, and all that follow it.
        valid = re.split(r"(?:^|,)\s*(?:-|NoDevFiles|none)", environ[name])[0]
        counts.append(len([entry for entry in valid.split(",") if entry.strip()]))
    return min(counts, default=None)


def _usable(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)  # false, too, for a device that a cgroup withholds


def _count_nvidia() -> int:
    usable = [device for device in (ROOT / "dev").glob("nvidia[0-9]*") if _usable(device)]
    if not usable and (ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return 1  # WSL has no device file for each GPU
    return len(usable)


def _count_amd() -> int:
    count = 0
    for node in (ROOT / "sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        properties = dict(re.findall(r"^(\w+) ([0-9]+)$", _read(node), re.MULTILINE))
        is_gpu = int(properties.get("simd_count", 0)) > 0
        if is_gpu and _usable(ROOT / f"dev/dri/renderD{properties.get('drm_render_minor')}"):
            count += 1
    return count


def _count_intel(environ: Mapping[str, str]) -> int:
    by_tile = environ.get("ZE_FLAT_DEVICE_HIERARCHY", "FLAT").upper() != "COMPOSITE"
    count = 0
    for node in (ROOT / "sys/class/drm").glob("renderD*"):
        if _read(node / "device/vendor").strip() == "0x8086" and _usable(ROOT / "dev/dri" / node.name):
            tiles = [*node.glob("device/tile[0-9]*"), *node.glob("device/drm/card*/gt/gt[0-9]*")]
            count += max(1, len(tiles)) if by_tile else 1
    return count


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
