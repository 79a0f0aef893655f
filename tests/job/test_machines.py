import json

import pytest

from ezpz_nb import UsageError
from ezpz_nb.job.hosts import resources
from ezpz_nb.job.machines import machine_for


@pytest.mark.parametrize(
    "host, variables, name",
    [
        ("frontier00123", {}, "Frontier"),
        ("sophia-gpu-01", {}, "Sophia"),
        ("polaris-login-02.hsn.cm.polaris.alcf.anl.gov", {}, "Polaris"),
        ("aurora-uan-0009", {}, "Aurora"),
        ("thetagpu04", {}, "ThetaGPU"),
        ("x1921c0s0b0n0", {}, "SunSpot"),
        ("X3005c0s7b1n0.hsn.cm.polaris", {}, "Polaris"),
        ("x3200c0s1b0n0", {"PBS_O_HOST": "sirius-uan-0001"}, "Sirius"),
        ("x4117c4s2b0n0", {}, "Aurora"),
        ("nid001234", {"NERSC_HOST": "perlmutter"}, "Perlmutter"),
        ("nid001234", {}, None),
        ("login01", {}, None),
    ],
)
def test_known_machines(site, host, variables, name):
    machine = machine_for(host, {**site.environ, **variables})
    assert (machine and machine.name) == name


def machine_list(site, *machines, version=1):
    path = site.file("machines.json", json.dumps({"version": version, "machines": machines}))
    return {**site.environ, "EZPZ_NB_MACHINES": path}


def test_a_site_adds_machines_and_overrides_the_built_in_ones(site):
    environ = machine_list(site, {"name": "Ours", "hosts": ["gpu*", "x3*"], "devices_per_node": 8})
    assert machine_for("gpu07", environ).devices_per_node == 8
    assert machine_for("x3005", environ).name == "Ours"
    assert machine_for("x4005", environ).name == "Aurora"


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"name": None, "hosts": ["a*"]}, 'needs a "name"'),
        ({"name": "A"}, '"hosts" or "when"'),
        ({"name": "A", "hosts": "a*"}, "list of patterns"),
        ({"name": "A", "hosts": ["a*"], "gpus": 4}, "unknown key 'gpus'"),
        ({"name": "A", "hosts": ["a*"], "devices_per_node": "4"}, 'whole number, not "4"'),
        ({"name": "A", "hosts": ["a*"], "needs_account": "yes"}, "true or false"),
        ({"name": "A", "hosts": ["a*"], "queue_flag": "qos"}, "a flag like --qos"),
        ({"name": "A", "hosts": ["a*"], "queues": ["debug"]}, "list of objects"),
        ({"name": "A", "hosts": ["a*"], "queues": [{"max_nodes": 2}]}, 'queue 1 needs a "name"'),
        ({"name": "A", "hosts": ["a*"], "queues": [{"name": "q", "nodes": 2}]}, "unknown key 'nodes'"),
        ({"name": "A", "hosts": ["a*"], "queues": [{"name": "q", "gpu_counts": ["1"]}]}, "whole numbers"),
    ],
)
def test_a_bad_entry_is_named(site, entry, message):
    with pytest.raises(UsageError, match=f"Machine 1 in .*{message}"):
        machine_for("a", machine_list(site, entry))


def test_stray_spaces_count_only_in_what_goes_to_a_shell_or_a_rank(site):
    entry = {"name": "A", "hosts": [" gpu* "], "when": {"SITE ": " ours"}, "queue": " debug "}
    environ = machine_list(site, {**entry, "env": {"PS1": "$ "}, "setup": ["  true"]}, version=2)
    machine = machine_for("gpu07", {**environ, "SITE": "ours"})
    assert (machine.queue, machine.env, machine.setup) == ("debug", {"PS1": "$ "}, ("  true",))


def test_a_deeply_nested_list_is_refused(site):
    path = site.file("machines.json", "[" * 200_000)
    with pytest.raises(UsageError, match="nested too deeply"):
        machine_for("a", {**site.environ, "EZPZ_NB_MACHINES": path})


def test_a_newer_list_is_refused(site):
    with pytest.raises(UsageError, match="upgrade"):
        machine_for("a", machine_list(site, version=4))


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Write files into a stand-in for /dev, /proc and /sys."""
    monkeypatch.setattr(resources, "ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_devices_are_those_that_torch_was_built_for(root, monkeypatch):
    root(dict.fromkeys(["dev/nvidia0", "dev/nvidia1", "dev/nvidia2", "dev/nvidiactl"], ""))
    root({"dev/dri/renderD128": "", "dev/dri/renderD129": ""})
    root({"sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\ndrm_render_minor 0\n"})
    root({"sys/class/kfd/kfd/topology/nodes/1/properties": "simd_count 440\ndrm_render_minor 128\n"})
    intel = "sys/class/drm/renderD129/device"
    root({f"{intel}/vendor": "0x8086\n", f"{intel}/tile0/id": "", f"{intel}/tile1/id": ""})

    def count(build, **environ):
        monkeypatch.setattr(resources, "torch_accelerator", lambda: build)
        return resources.count_devices(environ)

    assert [count(None), count("cuda"), count("hip"), count("xpu")] == [0, 3, 1, 2]
    assert count("xpu", ZE_FLAT_DEVICE_HIERARCHY="COMPOSITE") == 1
    assert [count("cuda", CUDA_VISIBLE_DEVICES=text) for text in ("2,0", "", "-1", "1,-1,2")] == [2, 0, 0, 1]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "5000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 900\nfile 3000\nshmem 100\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_cache 3000\ntotal_rss 1000\n",
        },
    ],
)
def test_memory_is_the_tightest_cgroups_less_what_cannot_be_reclaimed(root, files):
    root(files)
    assert resources.available_memory() == 4000
