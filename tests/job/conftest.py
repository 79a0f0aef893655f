import os
import socket

import pytest

from ezpz_nb.job.hosts import network, resources

SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "COBALT_", "LSB_", "NGPU_", "NERSC_", "TORCH_DEVICE")


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch, tmp_path):
    """No test sees a real job or a real GPU, or looks up one of its made-up hosts."""
    for name in [name for name in os.environ if name.startswith(SCHEDULER_PREFIXES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("EZPZ_NB_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(network, "resolve", lambda host: None)
    monkeypatch.setattr(resources, "torch_accelerator", lambda: None)


class Site:
    """Stand-ins for programs that cannot run here, on a PATH with nothing else."""

    def __init__(self, folder):
        self.folder = folder
        self.environ = {"PATH": str(folder / "bin"), "EZPZ_NB_HOME": str(folder / "home")}
        (folder / "bin").mkdir()

    def program(self, name, script):
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
        path.chmod(0o755)
        return path

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return str(self.folder / name)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def login(site, monkeypatch, tmp_path):
    """This process is on a host that has only the site's programs."""
    monkeypatch.setenv("PATH", site.environ["PATH"])
    monkeypatch.chdir(tmp_path)
    return site


@pytest.fixture
def hostname(monkeypatch):
    return lambda name: monkeypatch.setattr(socket, "gethostname", lambda: name)
