"""Plans for machines and launchers that cannot run here. tests/hosts runs the others."""

import os
import shlex
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb import UsageError
from ezpz_nb.job import LaunchOptions, plan_launch
from ezpz_nb.job.hosts import network, resources
from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.launch import choice, mpi
from ezpz_nb.job.launch.diagnose import diagnose_launch
from ezpz_nb.job.launch.distribution import distribute_ranks
from ezpz_nb.job.launch.mpi import MpiNotFound, MpiSoftware
from tests.job import qstat

BANNERS = {
    "mpich": "HYDRA build details:\n    Version:    4.2.1",
    "intel": "Intel(R) MPI Library for Linux* OS, Version 2021.6 Build 20220227",
    "openmpi4": "mpiexec (OpenRTE) 4.1.6",
    "openmpi5": "mpiexec (Open MPI) 5.0.8",
    "pals": "mpiexec version 1.3.4 revision 1a2b3c built Jan 1 2024",
}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_CPUS_PER_NODE": "8(x2)"}
INTERFACES = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "eth0": ["10.1.0.5"], "hsn0": ["10.2.0.5"]}


@pytest.fixture
def plan(site, monkeypatch, hostname):
    monkeypatch.setattr(sys, "prefix", str(site.folder))
    monkeypatch.setattr(network, "interfaces", lambda: INTERFACES)
    monkeypatch.setattr(network, "_default_interface", lambda: None)
    monkeypatch.setattr(resources, "available_memory", lambda: 8 * 10**9)
    hostname("here")

    def make(environ=(), library="mpich", mpiexec="mpich", keep_survivors=False, **options):
        def find_library(_):
            if library is None:
                raise MpiNotFound("cannot load MPI library")
            return MpiSoftware(library, "1.0") if isinstance(library, str) else library

        monkeypatch.setattr(choice, "find_library", find_library)
        if mpiexec:
            site.program("mpiexec", f"echo '{BANNERS[mpiexec]}'")
        environ = {**site.environ, **dict(environ)}
        return plan_launch(
            LaunchOptions(**options),
            ["train"],
            site.folder / "run",
            environ=environ,
            keep_survivors=keep_survivors,
        )

    return make


def flags(plan):
    """Return the launcher's flags, with the hostfile's path replaced by FILE."""
    text = shlex.join(plan.commands[0].argv[1:-1])
    if plan.files:
        hostfile, _ = plan.files[0]
        text = text.replace(str(hostfile), "FILE")
    return text


def pbs(site, *hosts):
    return {"PBS_JOBID": "5.pbs", "PBS_NODEFILE": site.file("nodes", "\n".join(hosts))}


def test_polaris_gets_a_rank_on_each_gpu_near_its_cores(plan, site):
    planned = plan(pbs(site, "x3001.hsn", "x3002.hsn"), "cray", "pals")
    assert flags(planned) == "-n 8 --ppn 4 --hostfile FILE --envall --cpu-bind list:24-31:16-23:8-15:0-7"
    assert planned.rank_hosts == ("x3001.hsn",) * 4 + ("x3002.hsn",) * 4
    assert not (site.folder / "run").exists()
    planned.write_files()
    assert (site.folder / "run" / "hostfile").read_text() == "x3001.hsn\nx3002.hsn\n"


@pytest.mark.parametrize("hierarchy, ranks", [("FLAT", 12), ("COMPOSITE", 6)])
def test_aurora_binds_each_tile_or_gpu_and_spares_the_reserved_cores(plan, site, hierarchy, ranks):
    planned = plan({**pbs(site, "x4001", "x4002"), "ZE_FLAT_DEVICE_HIERARCHY": hierarchy}, "mpich", "pals")
    assert (planned.ranks_per_host, planned.interface) == ((ranks, ranks), "hsn0")
    ranges = [map(int, text.split("-")) for text in flags(planned).split("list:")[1].split(":")]
    cores = [core for first, last in ranges for core in range(first, last + 1)]
    reserved = {0, 52, *range(42, 48), *range(94, 100)}  # for the system, and for oneCCL's workers
    assert (len(ranges), len(set(cores)), reserved & set(cores)) == (ranks, 48, set())


@pytest.mark.parametrize(
    "threads, select, options, expected",
    [
        ("64", "1:ncpus=64", {}, None),
        ("3", "1:ncpus=64", {}, "3"),
        ("64", "1:ncpus=128:ompthreads=64", {}, "64"),
        ("64", "1:ncpus=64", {"env": ["OMP_NUM_THREADS=64"]}, "64"),
    ],
    ids=["set by PBS", "exported", "asked of PBS", "given with --env"],
)
def test_ranks_get_no_thread_count_that_pbs_set_unasked(plan, site, threads, select, options, expected):
    qstat.install(site, {"5.pbs": {**qstat.job(), "Resource_List": {"select": select}}})
    planned = plan({**pbs(site, "a", "b"), "OMP_NUM_THREADS": threads, "NCPUS": "64"}, **options)
    assert planned.commands[0].env.get("OMP_NUM_THREADS") == expected


def test_a_laptop_named_like_a_known_machine_is_not_one(plan, hostname):
    hostname("x4-laptop")
    assert (plan().machine, plan().world_size) == (None, 2)


def test_the_users_flags_replace_ours(plan, site):
    planned = plan(
        pbs(site, "x3001"),
        "cray",
        "pals",
        launcher_args="--depth=8 --cpu-bind depth",
        keep_survivors=True,
    )
    assert flags(planned).endswith("--envall --no-abort-on-failure --depth=8 --cpu-bind depth")


def test_pals_cannot_place_unequal_counts(plan):
    assert "-n 3 --ppn 2" in flags(plan({}, "cray", "pals", hosts="a,b", n=3))
    with pytest.raises(UsageError, match="give --ppn"):
        plan({}, "cray", "pals", hosts="a:1,b:2")


def test_intel_mpi_is_not_overruled_by_the_scheduler(plan, site):
    planned = plan({**pbs(site, "a", "b"), "I_MPI_PMI_LIBRARY": "/lib/libpmi2.so"}, "intel", "intel", ppn=3)
    assert (flags(planned), planned.files[0][1]) == ("-n 6 -machinefile FILE -iface eth0", "a:3\nb:3\n")
    assert planned.commands[0].env["I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] == "0"
    assert "I_MPI_PMI_LIBRARY" not in planned.commands[0].env


@pytest.mark.parametrize("version, survive", [(4, "--enable-recovery"), (5, "--runtime-options recoverable")])
def test_open_mpi_forwards_variables_by_name_and_binds_nothing(plan, version, survive):
    planned = plan({"TOKEN": "secret"}, "openmpi", f"openmpi{version}", hosts="a,b", keep_survivors=True)
    for expected in ("--map-by ppr:2:node:OVERSUBSCRIBE", "--bind-to none", "-x TOKEN", survive):
        assert expected in flags(planned)
    assert "secret" not in planned.describe() + repr(planned)


@pytest.mark.parametrize(
    "library, plugins, mpiexec, launcher, pmi",
    [
        ("mpich", "pmi2 pmix", "mpich", "srun", "--mpi=pmi2"),
        ("mpich", "none", "mpich", "mpich", None),
        ("cray", "cray_shasta", None, "srun", None),
        ("openmpi", "pmi2 pmix", "openmpi5", "openmpi", None),
        ("openmpi", "pmi2 pmix", "mpich", "srun", "--mpi=pmix"),
        ("intel", "pmi2", "intel", "intel", None),
    ],
)
def test_in_slurm_the_launcher_and_pmi_suit_the_library(plan, site, library, plugins, mpiexec, launcher, pmi):
    site.program("srun", f"echo {plugins}")
    planned = plan(SLURM, library, mpiexec)
    assert planned.launcher.kind == launcher
    assert next((word for word in planned.commands[0].argv if word.startswith("--mpi")), None) == pmi


def test_mpich_over_ucx_does_not_overflow_slurms_pmi(plan, site):
    site.program("srun", "echo pmi2")
    library = MpiSoftware("mpich", "5.0", networks=("ucx", "ofi"))
    assert plan(SLURM, library).launcher.kind == "mpich"
    assert plan(SLURM, library, launcher="srun").commands[0].env["MPIR_CVAR_CH4_NETMOD"] == "ofi"


def test_the_wheel_is_recognised_as_loading_it_would_show():
    wheel = mpi._mpich_wheel(os.environ)
    if wheel is None:
        pytest.skip("needs the mpich wheel")
    loaded = mpi.find_library({**os.environ, "MPI4PY_LIBMPI": wheel.path})
    assert replace(loaded, path=None) == replace(wheel, path=None)


def test_nothing_of_the_callers_step_or_rank_reaches_the_launcher(plan, site):
    site.program("srun", "echo pmi2")
    stale = (
        "SLURM_NTASKS SLURM_CPU_BIND SLURM_MEM_PER_CPU SLURM_EXACT SRUN_CPUS_PER_TASK PMI_FD PMIX_RANK RANK"
    )
    stale = dict.fromkeys([*stale.split(), "MASTER_PORT", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"], "1")
    preserved = {"SLURM_CONF": "/etc/other.conf", "PMIX_MCA_gds": "hash", "MINE": "x", **SLURM}
    env = plan({**stale, **preserved}, env={"MASTER_PORT": "29500"}).commands[0].env
    assert {name: env[name] for name in stale if name in env} == {"MASTER_PORT": "29500"}
    assert preserved.items() <= env.items()


@pytest.mark.parametrize(
    "devices, options, ranks",
    [
        (0, {"hosts": "a,b"}, (2, 2)),
        (0, {"hosts": "a:3,b"}, (3, 1)),
        (0, {"hosts": "a,b,c", "n": 2}, (1, 1)),
        (0, {"hosts": "a,b", "n": 7}, (4, 3)),
        (4, {"hosts": "a,b"}, (4, 4)),
        (4, {"hosts": "a:64,b:2"}, (4, 2)),
        (4, {"hosts": "a:1,b:4", "n": 7}, (4, 3)),
        (4, {"hosts": "a,b,c", "n": 5, "ppn": 4}, (4, 1)),
        (4, {"hosts": "a,b", "ppn": 6, "device": "cpu"}, (6, 6)),
    ],
)
def test_ranks_on_each_host(plan, devices, options, ranks):
    assert plan({"NGPU_PER_HOST": str(devices)}, **options).ranks_per_host == ranks


@given(st.lists(st.integers(0, 8), min_size=1, max_size=6).filter(any), st.data())
def test_a_request_that_fits_is_met_exactly_with_no_device_shared(devices, data):
    n = data.draw(st.integers(1, sum(devices)))
    hosts = tuple(f"n{index}" for index in range(len(devices)))
    distribution = distribute_ranks(
        LaunchOptions(n=n), Allocation(hosts, "slurm", devices=tuple(devices)), None
    )
    assert distribution.world_size == n
    assert all(distribution.rank_hosts.count(host) <= count for host, count in zip(hosts, devices))


def test_two_ranks_on_a_laptop_with_one_gpu_use_the_cpu_and_say_so(plan):
    planned = plan({"NGPU_PER_HOST": "1"}, n=2)
    assert planned.commands[0].env["TORCH_DEVICE"] == "cpu"
    assert "using the CPU" in planned.notes[0]


@pytest.mark.parametrize(
    "given, message",
    [
        (
            {"n": 100},
            "100 ranks need about 30.0 GB of memory and this machine has 8.0 GB free: start at most 26",
        ),
        ({"environ": {"NGPU_PER_HOST": "2"}, "n": 3}, "would need 3 devices, and it has 2"),
        ({"environ": {"NGPU_PER_HOST": "1"}, "n": 2, "device": "cuda"}, "add --device cpu"),
        ({"environ": {"NGPU_PER_HOST": "many"}}, "whole number"),
        ({"hosts": "a,b", "n": 5, "ppn": 2}, "needs 3 hosts"),
        ({"interface": "ib9"}, "choose --interface from lo, docker0, eth0, hsn0"),
        ({"hosts": "a,b", "interface": "lo"}, "cannot reach"),
        ({"hosts": "a,b", "library": None}, "pip install mpich"),
        ({"hosts": "a,b", "launcher": "none"}, "this machine only"),
        ({"hosts": "a,b", "library": "openmpi"}, "no mpiexec for it"),
        ({"launcher": "intel"}, "No launcher of Intel MPI"),
        ({"launcher": "/absent/mpiexec"}, "not a program"),
    ],
)
def test_refusals(plan, given, message):
    with pytest.raises(UsageError, match=message):
        plan(**given)


def test_srun_never_submits_a_job(plan, site):
    site.program("srun", "")
    with pytest.raises(UsageError, match="run salloc first"):
        plan(launcher="srun")


def test_without_mpi_each_rank_has_its_own_command(plan):
    planned = plan(library=None, n=3)
    assert (planned.uses_mpi, planned.address) == (False, "127.0.0.1")
    assert planned.notes == ("No MPI found: running local ranks without it.",)
    assert [(command.env["RANK"], command.env["WORLD_SIZE"]) for command in planned.commands] == [
        (rank, "3") for rank in "012"
    ]


def test_the_interface_is_a_real_network_unless_one_is_named(plan):
    assert (plan(hosts="a,b").interface, plan().interface) == ("eth0", "lo")
    planned = plan(hosts="a,b", interface="hsn0")
    assert (planned.address, planned.commands[0].env["GLOO_SOCKET_IFNAME"]) == ("10.2.0.5", "hsn0")


def test_the_time_to_start_grows_with_the_job(plan):
    timeouts = [plan(hosts=hosts).start_timeout for hosts in ("a", "a,b", "a:8,b:8", "n[1-1000]:8")]
    assert timeouts == sorted(set(timeouts))


@pytest.mark.parametrize(
    "log, cause",
    [
        ("StartError: ... each is rank 0 of 1", "Open MPI 4.1.6 and mpi4py loaded MPICH"),
        ("me@b: Permission denied (publickey).", "set up a key"),
        ("ssh: Could not resolve hostname b: Name or service not known", "The host b is unknown"),
        ("srun: error: Unable to create step for job 7: Memory specification", "(Memory specification)"),
        ("ModuleNotFoundError: No module named 'ezpz_nb'", "cannot import ezpz_nb"),
        ("match_arg: unrecognized argument frobnicate", "The flag frobnicate"),
        ("RuntimeError: bind: Invalid argument\n", "ezpz-nb doctor"),
        ("", "ezpz-nb doctor"),
    ],
)
def test_diagnosis(plan, site, log, cause):
    assert cause in diagnose_launch(plan(mpiexec="openmpi4", launcher=site.folder / "bin" / "mpiexec"), log)


def test_an_unknown_host_is_named_when_hydra_drops_the_line_from_ssh(plan, monkeypatch):
    planned = plan(hosts="a,b")
    log = "[mpiexec@here] ui_cmd_cb (pmiserv_pmci.c:51): Launch proxy failed."
    monkeypatch.setattr(network, "resolve", {"a": "10.0.0.1"}.get)
    assert "The host b is unknown" in diagnose_launch(planned, log)
    monkeypatch.setattr(network, "resolve", lambda host: "10.0.0.1")
    assert "no cause" in diagnose_launch(planned, log)


FRONTIER = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "frontier[01-02]"}


def test_frontier_gets_its_cores_network_and_cache(plan, site):
    site.program("srun", "echo cray_shasta")
    planned = plan(FRONTIER, library="cray", mpiexec=None)
    masks = flags(planned).partition("mask_cpu:")[2].split()[0].split(",")
    cores = [[core for core in range(64) if int(mask, 16) >> core & 1] for mask in masks]
    assert cores == [list(range(first, first + 7)) for first in (49, 57, 17, 25, 1, 9, 33, 41)]
    env = planned.commands[0].env
    assert (planned.world_size, env["MPICH_OFI_NIC_POLICY"], env["NCCL_SOCKET_IFNAME"]) == (
        16,
        "BLOCK",
        "hsn",
    )
    assert env["MIOPEN_USER_DB_PATH"].startswith("/tmp/") and env["MIOPEN_CUSTOM_CACHE_DIR"].startswith(
        "/tmp/"
    )


@pytest.mark.parametrize(
    "linked, given, value", [(False, (), "0"), (True, (), "1"), (False, ["MPICH_GPU_SUPPORT_ENABLED=1"], "1")]
)
def test_cray_mpich_loads_first_and_has_gpu_support_only_with_gtl(plan, linked, given, value):
    library = MpiSoftware("cray", "8.1", gpu_transport=linked)
    env = (
        plan({"MPICH_GPU_SUPPORT_ENABLED": "1", "TMPDIR": "/var/tmp/pbs.1"}, library, "pals", env=given)
        .commands[0]
        .env
    )
    assert (env["MPICH_GPU_SUPPORT_ENABLED"], env["EZPZ_NB_MPI_FIRST"], env["TMPDIR"]) == (value, "1", "/tmp")


@pytest.mark.parametrize(
    "gres, extra, asked", [("gpu:4", (), True), ("gpu:4", ["--gpus-per-task=1"], False), ("", (), False)]
)
def test_a_step_asks_for_the_jobs_gpus(plan, site, gres, extra, asked):
    site.program("srun", "echo pmi2")
    site.program("scontrol", f"echo '  Nodes=a,b CPU_IDs=0-7 Mem=0 GRES={gres}'")
    assert ("--gpus-per-node=4" in flags(plan(SLURM, launcher_args=extra))) == asked


@pytest.mark.parametrize("nodes, launcher", [("here", "fork"), ("here,b", "ssh")])
def test_in_a_container_hydra_does_without_srun(plan, nodes, launcher):
    assert f"-launcher {launcher}" in flags(plan({"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": nodes}))


def test_a_wrapper_comes_before_the_ranks_command(plan):
    planned = plan(hosts="a,b", wrapper="apptainer exec 'my image.sif'")
    assert planned.commands[0].argv[-4:] == ("apptainer", "exec", "my image.sif", "train")


def test_a_pinned_library_is_named_whatever_the_log_says(plan):
    planned = plan({"MPI4PY_MPIABI": "openmpi"}, library="openmpi", launcher="mpich")
    assert "MPICH 4.2.1 and mpi4py loaded Open MPI 1.0, as MPI4PY_MPIABI asks" in diagnose_launch(
        planned, "abort"
    )
