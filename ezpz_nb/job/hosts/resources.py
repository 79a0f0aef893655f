"""This machine's cores, memory and accelerators, found without importing torch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

import psutil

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
            mount, limit_file, used_keys = (
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "total_rss|total_shmem",
            )
        elif not controllers:
            mount, limit_file, used_keys = "sys/fs/cgroup", "memory.max", "anon|shmem"
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            folder = ROOT / mount / level.relative_to("/")
            limit = _read(folder / limit_file).strip()
            if limit.isdecimal():  # the page cache is left out of the use, since it gives way
                used = re.findall(rf"^(?:{used_keys}) ([0-9]+)$", _read(folder / "memory.stat"), re.MULTILINE)
                yield int(limit) - sum(map(int, used))


def torch_accelerator() -> str | None:
    """Return `cuda`, `hip` or `xpu`, whichever the installed torch was built for."""
    spec = find_spec("torch")
    text = _read(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    match = re.search(r"^(cuda|hip|xpu)\b[^=\n]*= *['\"][^'\"]", text, re.MULTILINE)
    return match[1] if match else "xpu" if find_spec("intel_extension_for_pytorch") else None


def count_devices(environ: Mapping[str, str]) -> int:
    """Count the accelerators here that torch could use."""
    accelerator = torch_accelerator()
    if accelerator is None:
        return 0
    present = _intel(environ) if accelerator == "xpu" else _amd() if accelerator == "hip" else _nvidia()
    visible = count_visible(environ)
    if visible is None:
        return present
    return visible if present and "MIG-" in environ.get("CUDA_VISIBLE_DEVICES", "") else min(present, visible)


def has_gpu() -> bool:
    """Whether an NVIDIA or AMD GPU is here for this user, whatever torch was built for."""
    return bool(_nvidia() or _amd())


def count_visible(environ: Mapping[str, str]) -> int | None:
    """Return how many devices a variable such as CUDA_VISIBLE_DEVICES leaves, or None if none is set."""
    counts = []
    for name in VISIBILITY_VARIABLES:
        if name in environ and (environ[name] or name != "ZE_AFFINITY_MASK"):
            before_invalid = re.split(r"(?:^|,)\s*(?:-|NoDevFiles|none)", environ[name])[0]
            counts.append(len([entry for entry in before_invalid.split(",") if entry.strip()]))
    return min(counts, default=None)


def _usable(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)  # false, too, for a device that a cgroup withholds


def _nvidia() -> int:
    found = sum(_usable(device) for device in (ROOT / "dev").glob("nvidia[0-9]*"))
    return found or int((ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists())  # WSL has no file for each GPU


def _amd() -> int:
    count = 0
    for node in (ROOT / "sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        properties = dict(re.findall(r"^(\w+) ([0-9]+)$", _read(node), re.MULTILINE))
        if int(properties.get("simd_count", 0)):
            count += _usable(ROOT / f"dev/dri/renderD{properties.get('drm_render_minor')}")
    return count


def _intel(environ: Mapping[str, str]) -> int:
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
