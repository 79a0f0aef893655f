"""What needs no ranks: reading a launcher's variables, placing ranks, choosing devices, checking arguments."""

import logging
import os
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ezpz_nb as ezpz
from ezpz_nb import UsageError
from ezpz_nb.dist import cores, devices, options, placement, seeds
from ezpz_nb.dist.launcher import read_launcher_info, rendezvous_name
from ezpz_nb.dist.mesh import DIMENSIONS, Layout

SRUN = (
    "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_STEP_NUM_NODES=3 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),1"
)
HYDRA = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"
TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2 LOCAL_RANK=0"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.fixture(autouse=True)
def not_set_up(monkeypatch):
    """Other tests may have set this process up."""
    monkeypatch.setattr(placement, "_measured", None)
    monkeypatch.setattr(placement, "has_group", lambda: False)
    monkeypatch.setattr(
        os, "environ", {"PATH": os.environ["PATH"], "EZPZ_NB_HOME": os.environ["EZPZ_NB_HOME"]}
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("python", 0, 1, 0, False)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=1", ("python", 0, 1, 0, False)),  # a batch script
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=0", ("srun", 0, 1, None, False)),  # JupyterHub
        (SRUN, ("srun", 4, 5, 0, False)),
        (f"{SRUN} PMI_RANK=4 PALS_RANKID=4", ("srun", 4, 5, 0, True)),
        (f"{SRUN} {HYDRA}", ("hydra", 5, 8, 1, True)),
        (f"{SRUN} {OPEN_MPI}", ("Open MPI", 3, 4, 1, True)),
        (f"{HYDRA} {TORCHRUN}", ("torchrun", 1, 2, 0, False)),
        (f"{HYDRA} RANK=0 WORLD_SIZE=1", ("hydra", 5, 8, 1, True)),
        (f"{SRUN} RANK=9 WORLD_SIZE=20 LOCAL_RANK=1", ("variables", 9, 20, 1, False)),
        (f"{HYDRA} RANK=1 WORLD_SIZE=2 EZPZ_NB_MPI=0", ("variables", 1, 2, None, False)),
        ("PALS_RANKID=13 PALS_LOCAL_RANKID=1 PMIX_RANK=13", ("PALS", 13, None, 1, True)),
        ("PALS_RANKID=13 EZPZ_NB_MPI=1 EZPZ_NB_WORLD_SIZE=24", ("PALS", 13, 24, None, True)),
        ("HOROVOD_GLOO_RENDEZVOUS_PORT=9 HOROVOD_RANK=1 HOROVOD_SIZE=2", ("horovodrun", 1, 2, None, False)),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=-1", ("variables", 0, 1, None, False)),
    ],
)
def test_the_innermost_launcher_wins(text, expected):
    launch = read_launcher_info(variables(text))
    assert (launch.name, launch.rank, launch.world_size, launch.local_rank, launch.mpi) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [("RANK=2 WORLD_SIZE=2", "RANK=2 does not fit"), ("RANK=x WORLD_SIZE=2", "RANK must be")],
)
def test_bad_variables_are_named(text, words):
    with pytest.raises(UsageError, match=words):
        read_launcher_info(variables(text))


def test_getters_follow_the_launcher_and_change_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.environ.update(variables(SRUN), NGPU_PER_HOST="4")
    before = dict(os.environ)
    assert (ezpz.get_rank(), ezpz.get_local_rank(), ezpz.get_node_index(), ezpz.get_num_nodes()) == (
        4,
        0,
        2,
        3,
    )
    assert ezpz.dist.get_placement().local_world_size == 1
    assert ezpz.query_environment() == {"world_size": 5, "rank": 4, "local_rank": 0}
    assert ezpz.get_dist_info()["GPUS_PER_NODE"] == ezpz.get_gpus_per_node() == 4
    assert ezpz.get_cpus_per_node() == os.cpu_count()
    assert os.environ == before
    assert not list(tmp_path.iterdir())


def test_steps_of_one_job_have_different_rendezvous_names():
    steps = [
        variables(f"{SRUN} SLURM_JOB_ID=7 SLURM_CLUSTER_NAME=../x SLURM_STEP_ID={step}") for step in "01"
    ]
    names = [rendezvous_name(read_launcher_info(env), env) for env in steps]
    assert names == ["srun-.._x-7-0", "srun-.._x-7-1"]


def test_dist_info_counts_distinct_hosts_and_honours_the_hostfile(tmp_path):
    (tmp_path / "nodes").write_text("a\na\nb\nb\n")
    (tmp_path / "mine").write_text("c\n")
    os.environ.update(PBS_NODEFILE=str(tmp_path / "nodes"), PBS_JOBID="1.pbs", NGPU_PER_HOST="4")
    info = ezpz.get_dist_info()
    assert " ".join(info) == (
        "DEVICE DEVICE_ID DISTRIBUTED_BACKEND GPUS_PER_NODE HOSTS HOSTFILE HOSTNAME LOCAL_RANK MACHINE NUM_NODES "
        "NGPUS NGPUS_AVAILABLE NODE_ID RANK SCHEDULER WORLD_SIZE_TOTAL WORLD_SIZE_IN_USE LAUNCH_CMD"
    )
    assert (info["HOSTS"], info["SCHEDULER"], info["NGPUS_AVAILABLE"]) == (["a", "b"], "PBS", 8)
    assert info["HOSTFILE"] == str(tmp_path / "nodes")
    assert (ezpz.get_world_size(total=True), ezpz.get_world_size(in_use=True)) == (8, 1)
    assert ezpz.get_dist_info("torch", hostfile=tmp_path / "mine")["HOSTS"] == ["c"]


@pytest.mark.parametrize(
    ("host", "text", "machine"),
    [
        ("frontier01234", "", "Frontier"),
        ("sophia-gpu-01", "", "Sophia"),
        ("thetagpu05", "", "ThetaGPU"),
        ("x1921c0s0b0n0", "", "SunSpot"),
        ("x3005c0s1b0n0", "", "Polaris"),
        ("x3200c0s1b0n0", "PBS_O_HOST=sirius-uan-0001", "Sirius"),
        ("x4103c1s0b0n0", "", "Aurora"),
        ("nid001000", "NERSC_HOST=perlmutter", "Perlmutter"),
        ("nid001000", "", "nid001000"),
        ("login1", "", "login1"),
    ],
)
def test_machines(host, text, machine):
    os.environ.update(variables(text))
    assert ezpz.get_machine(host) == machine


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12))
def test_ranks_are_placed_where_they_really_run(hosts):
    places = [placement.measure(rank, hosts, hosts) for rank in range(len(hosts))]
    assert places[0].node_index == 0
    for host in set(hosts):
        here = [place for place in places if place.host == host]
        assert [place.local_rank for place in here] == list(range(len(here)))
        assert {(p.hosts[p.node_index], p.local_world_size, p.num_nodes) for p in here} == {
            (host, len(here), len(set(hosts)))
        }


@given(st.tuples(*[st.integers(1, 3)] * 4))
def test_a_layout_is_a_reshaped_range(shape):
    grid = torch.arange(torch.Size(shape).numel()).reshape(shape)
    layout = Layout.of(grid.numel(), tp=shape[3], pp=shape[1], cp=shape[2])
    for axis, name in enumerate(DIMENSIONS):
        rows = grid.movedim(axis, -1).reshape(-1, shape[axis]).tolist()
        assert layout.partition(name) == rows
        for row in rows:
            assert [(layout.peers(name, rank), layout.coordinate(name, rank)) for rank in row] == [
                (row, index) for index in range(len(row))
            ]


@given(st.integers(0, 2**64 - 1))
def test_no_two_replicas_share_a_seed(seed):
    assert len({seeds.stream_seed(seed, rank) % 2**32 for rank in range(300)}) == 300


@pytest.mark.parametrize(
    ("masks", "limit", "threads"),
    [
        ([0xFF] * 2, 8, 4),
        ([0xFF] * 2, 4, 2),
        ([0x0F, 0xF0], 8, 4),
        ([0x3] * 4, 8, 1),
        ([0xF, 0xF, 0xF0], 8, 2),
    ],
)
def test_threads_fit_the_cores(masks, limit, threads):
    assert cores.thread_share(masks[0], masks, limit) == threads


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({"OMP_NUM_THREADS": "64", "NCPUS": "64", "PBS_JOBID": "1.pbs"}, [8]),
        ({"OMP_NUM_THREADS": "2", "NCPUS": "2", "PBS_JOBID": "1.pbs"}, [2]),
        ({"OMP_NUM_THREADS": "16", "NCPUS": "64", "PBS_JOBID": "1.pbs"}, []),
    ],
)
def test_the_thread_count_that_pbs_sets_is_only_a_limit(monkeypatch, variables, threads):
    chosen = []
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setattr(cores, "thread_share", lambda *_: 8)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cores.limit_threads([1])
    assert chosen == threads


@pytest.fixture
def hardware(monkeypatch):
    """Accelerators cannot run here, so torch is told that it has some. Returns the devices that were set."""
    chosen = []

    def pretend(cuda=0, xpu=0, mps=False):
        for kind, count in (("cuda", cuda), ("xpu", xpu)):
            module = types.SimpleNamespace(
                is_available=lambda count=count: count > 0,
                device_count=lambda count=count: count,
                set_device=lambda device: chosen.append(str(device)),
            )
            monkeypatch.setattr(torch, kind, module)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
        return chosen

    return pretend


@pytest.mark.parametrize(
    ("have", "torch_device", "device", "backend"),
    [
        ({"cuda": 4, "xpu": 4, "mps": True}, "", "cuda:1", "nccl"),
        ({"xpu": 12}, "", "xpu:1", "ccl"),
        ({"cuda": 4}, "CPU", "cpu", "gloo"),
        ({"mps": True}, "", "cpu", "gloo"),
        ({}, "", "cpu", "gloo"),
    ],
)
def test_the_device_follows_the_local_rank(hardware, have, torch_device, device, backend):
    hardware(**have)
    os.environ.update(variables(HYDRA), TORCH_DEVICE=torch_device)
    assert ezpz.get_torch_device(as_torch_device=True) == torch.device(device)
    assert ezpz.get_torch_device() == ezpz.get_torch_device_type() == device.split(":")[0]
    assert ezpz.get_torch_backend() == backend


def test_xccl_is_used_where_torch_has_it(hardware, monkeypatch):
    hardware(xpu=1)
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: True)
    assert ezpz.get_torch_backend() == "xccl"


def test_claiming_a_device(hardware, capsys):
    first, second = (placement.measure(rank, "aa", "aa") for rank in range(2))
    chosen = hardware(cuda=1)
    with pytest.raises(UsageError, match="2 ranks for 1 cuda device"):
        devices.claim_device(second)
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"  # each rank was given a device of its own
    assert [devices.claim_device(second).device] == chosen == ["cuda:0"]
    hardware(mps=True)
    assert devices.claim_device(placement.measure(0, "a", "a")).device == "mps"
    assert devices.claim_device(first).device == "cpu"
    assert capsys.readouterr().err == "ezpz_nb: mps has no collectives, so the 2 ranks use the CPU.\n"


@pytest.mark.parametrize(
    ("torch_device", "words"), [("cuda", "torch sees 0 cuda"), ("gpu", "TORCH_DEVICE='gpu'")]
)
def test_a_missing_device_is_refused(hardware, torch_device, words):
    hardware()
    os.environ["TORCH_DEVICE"] = torch_device
    with pytest.raises(UsageError, match=words):
        ezpz.get_torch_device()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backend": "nccl"}, "TORCH_BACKEND=nccl"),
        ({"backend": "FSDP"}, "use_fsdp=True"),
        ({"port": "http"}, "port must be a whole number from 0 to 65535"),
        ({"port": 70000}, "port must be"),
        ({"timeout": "nan"}, "above 0"),
        ({"seed": 1.5}, "seed must be"),
        ({"tensor_parallel_backend": "pigeon"}, "no 'pigeon' backend"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, words):
    with pytest.raises(UsageError, match=words):
        ezpz.setup_torch(**arguments)
    assert "RANK" not in os.environ


def test_a_missing_framework_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for call, words in [
        (lambda: ezpz.setup_torch("ds"), "DeepSpeed is not installed"),
        (lambda: ezpz.get_backend("HVD"), "Horovod is not installed"),
        (ezpz.setup_tensorflow, "TensorFlow is not installed"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()


def test_names_and_sizes():
    names = [options.normalize_backend(name) for name in (None, "DDP", "ds", "DeepSpeed", "HVD")]
    assert names == ["ddp", "ddp", "deepspeed", "deepspeed", "horovod"]
    dtypes = "fp32 float32 float single bf16 BFloat16 fp16 float16 half"
    assert (
        list(map(options.normalize_dtype, dtypes.split()))
        == ["float32"] * 4 + ["bfloat16"] * 2 + ["float16"] * 3
    )
    assert options.check_parallel_sizes(12, 2, 3) == 2
    with pytest.raises(UsageError, match="tp 2 x pp 2 x cp 1 = 4 does not divide the world size 6"):
        options.check_parallel_sizes(6, 2, 2)
    with pytest.raises(UsageError, match="pipeline-parallel size must be"):
        options.check_parallel_sizes(6, 1, 0)
    assert ezpz.distributed.setup_torch is ezpz.dist.setup_torch


def test_the_logger_looks_up_the_rank_for_each_record(capsys):
    ezpz.get_logger("mine")
    logger = ezpz.get_logger("mine")
    logger.info("one")
    os.environ.update(RANK="1", WORLD_SIZE="2", LOG_FROM_ALL_RANKS="false")
    logger.warning("two")
    logger.error("three")
    os.environ["LOG_FROM_ALL_RANKS"] = "1"
    logger.info("four")
    lines = [line.split("[mine]")[1] for line in capsys.readouterr().out.splitlines()]
    assert lines == [" one", "[rank 1] three", "[rank 1] four"]
    assert logger.level == logging.INFO


def test_small_helpers(capsys):
    @ezpz.timeitlogit()
    def double(number):
        return 2 * number

    assert (double(4), double.__name__) == (8, "double")
    ezpz.log_dict_as_bulleted_list({"rate": "5%s"}, "mine")
    line = ezpz.print_dist_setup()
    output = capsys.readouterr().out
    assert "double took" in output
    assert "[mine]:\n  • rate=5%s\n" in output
    assert "[rank=0/1]" in line
    assert line in output
    assert len(ezpz.get_timestamp("%Y")) == 4
    assert ezpz.barrier(async_op=True).wait() is None
    assert (ezpz.broadcast("x"), ezpz.all_reduce(2.5, "mean")) == ("x", 2.5)
