"""Builds the simulated accelerator for the torch in use, as a package that `import torch` loads."""

import fcntl
import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent
COMPILE = """
import sys
from torch.utils.cpp_extension import load
load("_torch_sim", [sys.argv[1]], build_directory=sys.argv[2], extra_cflags=["-O1"])
"""


def build():
    """Return the folder to put on the module path. It is built again when torch or a source has changed."""
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    folder = Path(sys.prefix, "simulated-accelerator", digest.hexdigest()[:16])
    metadata = folder / "torch_sim-1.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # each worker of pytest asks for it
        if not metadata.exists():
            (folder / "lock").unlink(missing_ok=True)  # torch's own, if a build was killed
            subprocess.run([sys.executable, "-c", COMPILE, SOURCES / "extension.cpp", folder], check=True)
            metadata.mkdir()
            (metadata / "METADATA").write_text("Name: torch_sim\nVersion: 1\n")
            (metadata / "entry_points.txt").write_text("[torch.backends]\nsim = torch_sim:register\n")
        module = folder / "torch_sim.py"
        if not module.exists() or module.read_bytes() != (SOURCES / module.name).read_bytes():
            shutil.copy(SOURCES / module.name, module)
    return folder
