"""What a job asks for, as the strict stand-ins for qsub and bsub read it. No real site has run these."""

import json
import subprocess
from unittest.mock import Mock

import pytest

from ezpz_nb import Cluster
from ezpz_nb.batch.submitting import Draft
from ezpz_nb.job import LaunchOptions
from ezpz_nb.job.batch import BatchJob, all_jobs
from ezpz_nb.job.launch import mpi
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.programs import ProgramOutput
from tests.job.stand_in_scheduler import LSF, Server
from tests.job.test_batch import directives, prepare

LOGIN_HOSTS = {"polaris": "polaris-login-02", "aurora": "aurora-uan-0009", "sophia": "sophia-login-01"}


@pytest.fixture
def at(login, hostname):
    def log_in(site):
        hostname(LOGIN_HOSTS.get(site, "login1"))
        return Server.install(login, site)

    return log_in


@pytest.fixture
def machines(login, monkeypatch):
    def write(version=3, **entry):
        content = {"version": version, "machines": [{"name": "Ours", "hosts": ["*"], **entry}]}
        monkeypatch.setenv("EZPZ_NB_MACHINES", login.file("m.json", json.dumps(content)))

    return write


def request(nodes=2, time="1h", account="physics", **flags):
    return JobRequest.from_flags(nodes, time, account, **flags)


def submit(server, ranks_per_node=None, **flags):
    """Return the job as the scheduler has understood it."""
    job = prepare(request(**flags), ranks_per_node=ranks_per_node)
    job.submit()
    return next(each for each in server.jobs().values() if each["name"] == job.name)


def submit_script(requeue=0, launch=None, **flags):
    return Draft(["-m", "train"], request(**flags), launch or LaunchOptions(), requeue=requeue).submit()


@pytest.mark.parametrize(
    "machine, flags, queue, nodes, gpus",
    [
        ("polaris", {}, "debug", 2, 4),
        ("polaris", {"nodes": 8}, "debug-scaling", 8, 4),
        ("polaris", {"time": "6h"}, "capacity", 2, 4),
        ("polaris", {"nodes": 32, "time": "6h"}, "prod", 32, 4),
        ("polaris", {"nodes": 8, "time": "6h", "queue": "preemptable"}, "preemptable", 8, 4),
        ("polaris", {"scheduler_args": "-q capacity", "ranks_per_node": 2}, "capacity", 2, 4),
        ("aurora", {}, "debug", 2, 6),
        ("aurora", {"gpus_per_node": 12}, "debug", 2, 6),
        ("aurora", {"nodes": 512, "time": "2h"}, "prod", 512, 6),
        ("sophia", {}, "by-node", 2, 8),
        ("sophia", {"nodes": 1}, "by-node", 1, 8),
        ("sophia", {"nodes": 1, "gpus_per_node": 4}, "by-gpu", 1, 4),
        ("sophia", {"nodes": 1, "scheduler_args": "-q by-gpu -l select=2"}, "by-gpu", 1, 2),
    ],
)
def test_alcf_takes_the_job_and_gives_what_was_asked_for(at, machine, flags, queue, nodes, gpus):
    job = submit(at(machine), **flags)
    assert (job["queue"], job["nodes"], job["node"]["ngpus"]) == (queue, nodes, gpus)
    assert job["node"]["ncpus"] >= 16 * gpus and all_jobs()[0].job_id == "1.pbs"


@pytest.mark.parametrize(
    "machine, flags, message",
    [
        ("polaris", {"account": None}, "Polaris charges every job to a project: add --account PROJECT"),
        ("polaris", {"nodes": 8, "time": "6h"}, "No queue of Polaris .* Give --queue preemptable"),
        ("polaris", {"time": "2m"}, "debug: 1 to 2 nodes, 5 to 60 minutes"),
        ("polaris", {"nodes": 12, "time": "6h", "queue": "prod"}, "prod: 10 to 24 nodes, 5 to 180 minutes"),
        ("aurora", {"queue": "debug", "requeue": 2}, "not take 3 jobs .* Give --queue capacity"),
        ("sophia", {"queue": "by-gpu"}, "by-gpu: --nodes 1 with --gpus-per-node 1 or 2 or 4 or 8"),
    ],
)
def test_a_job_that_alcf_would_refuse_or_misread_is_refused_with_the_remedy(at, machine, flags, message):
    server = at(machine)
    with pytest.raises(UsageError, match=message):
        submit_script(**flags)
    assert not server.jobs() and not all_jobs() and not (server.folder.parent / "outputs").exists()


def test_a_chain_of_jobs_goes_to_a_queue_that_has_room_for_all(at):
    server = at("aurora")
    submit_script(requeue=2)
    assert [job["queue"] for job in server.jobs().values()] == ["capacity"] * 3


def test_a_full_queue_is_passed_over_unless_it_was_named(at):
    server = at("aurora")
    assert [submit(server)["queue"] for _ in range(3)] == ["debug", "debug-scaling", "capacity"]
    assert str(all_jobs()[-1].request) == "2 nodes for 1:00:00 in the queue capacity"
    with pytest.raises(UsageError, match="(?s)per-user limit.*as many jobs as that queue allows"):
        submit(server, queue="debug")
    assert len(all_jobs()) == 3


def test_a_job_that_was_just_cancelled_is_waited_for(at):
    server = at("aurora")
    submit(server)
    server.start(1)
    all_jobs()[0].cancel()
    assert submit(server)["queue"] == "debug"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_entry_of_any_version_is_completed_from_the_built_in_one(at, machines, version):
    server = at("polaris")
    machines(version, **({"account": "mine", "directives": ["-l filesystems=home"]} if version > 1 else {}))
    job = submit(server, account=None if version > 1 else "mine")
    assert (job["account"], job["queue"]) == ("mine", "debug")
    assert job["resources"]["filesystems"] == ("home" if version > 1 else "home:eagle")


def test_an_entry_can_correct_the_built_in_limits(at, machines):
    server = at("polaris")
    machines(queues=[{"name": "preemptable"}])
    assert submit(server)["queue"] == "preemptable"


def test_a_compute_node_submits_as_its_login_host_does(at, hostname, monkeypatch):
    server = at("polaris")
    hostname("x3005c0s7b1n0")
    monkeypatch.setenv("PBS_O_HOST", "polaris-login-02.hsn.cm.polaris.alcf.anl.gov")
    assert submit(server)["resources"]["filesystems"] == "home:eagle"


def test_pbs_gets_each_resource_once_and_the_strongest_value(at, machines):
    server = at("plain")
    machines(directives=["-l filesystems=home,walltime=0:10:00", "-lselect=1:ncpus=24:mem=9gb", "-q single"])
    own = "-l filesystems=scratch,place=pack -l select=mem=50gb -q work -A other -N mine -V"
    job = submit(server, gpus_per_node=2, scheduler_args=own)
    assert job["resources"] == {
        "filesystems": "scratch",
        "place": "pack",
        "select": "2:ncpus=24:mpiprocs=2:mem=50gb:ngpus=2",
        "walltime": "1:00:00",
    }
    assert (job["queue"], job["account"], job["script"].count("#PBS -l ")) == ("work", "other", 4)


def test_a_select_of_several_kinds_of_chunks_is_left_as_it_is(at):
    job = submit(at("plain"), gpus_per_node=2, scheduler_args="-l select=1:ncpus=2+3:ngpus=1")
    assert job["resources"]["select"] == "1:ncpus=2+3:ngpus=1"


def test_lsf_gets_each_option_once(login, machines):
    server = Server.install(login, commands=LSF)
    machines(directives=["-q short -W 0:10", "-R 'span[hosts=1] rusage[mem=8000]'"], account="lab")
    job = submit(server, gpus_per_node=2, scheduler_args="-q long -gpu mode=shared -J mine -R 'select[a100]'")
    assert (job["flags"]["-q"], job["flags"]["-W"], job["nodes"]) == ("long", "1:00", 2)
    assert job["flags"]["-gpu"] == "num=2:mode=shared"
    assert job["requirements"] == ["rusage[mem=8000]", "span[ptile=8]", "select[a100]"]


@pytest.mark.parametrize("commands", [None, LSF], ids=["pbs", "lsf"])
@pytest.mark.parametrize("cpus_per_gpu, cpus", [(None, 8), (12, 24)])
def test_each_gpu_gets_several_cpus(login, machines, commands, cpus_per_gpu, cpus):
    server = Server.install(login, commands=commands) if commands else Server.install(login)
    machines(cpus_per_gpu=cpus_per_gpu)
    job = submit(server, gpus_per_node=2)
    assert (job["nodes"], job["node"]["ncpus"]) == (2, cpus)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({"gpus_per_node": 2}, ["--cpus-per-task=4"]),
        ({"gpus_per_node": 2, "queue": "lean"}, ["--cpus-per-task=3"]),
        ({"gpus_per_node": 2, "scheduler_args": "-p lean"}, ["--cpus-per-task=3"]),
        ({"gpus_per_node": 2, "queue": "tuned"}, []),
        ({"gpus_per_node": 2, "scheduler_args": "-c 7"}, ["-c 7"]),
        ({"scheduler_args": "--gres=gpu:a100:2"}, ["--cpus-per-gpu=4"]),
        ({"scheduler_args": "--gres=scratch:1"}, []),
        ({}, []),
    ],
)
def test_slurm_is_asked_for_several_cpus_unless_it_has_fewer_or_a_default(login, flags, expected):
    login.program("sbatch", "")
    login.program("sinfo", "echo 'big*|64|gpu:4(S:0-1)'; echo 'lean|12|gpu:v100:4'; echo 'lean|2|(null)'")
    login.program("scontrol", '[ "$3" = tuned ] && echo JobDefaults=DefCpuPerGPU=16')
    assert [line for line in directives(prepare(request(**flags))) if line.startswith(("--cpus", "-c"))] == (
        expected
    )


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, {"--constraint=gpu", "--qos=regular"}),
        ({"queue": "debug"}, {"--constraint=gpu", "--qos=debug"}),
        ({"scheduler_args": "-C cpu -q shared"}, {"-C cpu", "-q shared"}),
    ],
)
def test_perlmutter_has_a_constraint_and_a_qos_for_a_queue(login, monkeypatch, flags, expected):
    login.program("sbatch", "")
    monkeypatch.setenv("NERSC_HOST", "perlmutter")
    chosen = ("--constraint", "--qos", "--partition", "-C", "-q")
    assert {line for line in directives(prepare(request(**flags))) if line.startswith(chosen)} == expected


def test_a_thread_count_that_the_user_set_reaches_a_pbs_job(at, monkeypatch):
    at("plain")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    job = prepare(request(), command=("/usr/bin/printenv", "OMP_NUM_THREADS"))
    job.submit()
    subprocess.run(["/bin/bash", "-c", job.script], check=True, env={"OMP_NUM_THREADS": "64", "NCPUS": "64"})
    assert job.log.read_text() == "3\n"


@pytest.fixture
def missing(monkeypatch):
    """Make the import of mpi4py fail for want of this file."""

    def fail(name):
        error = f"RuntimeError: cannot load MPI library\n/usr/lib/{name}: cannot open shared object file\n"
        monkeypatch.setattr(mpi, "_mpich_wheel", lambda environ: None)
        monkeypatch.setattr(mpi, "ask", Mock(return_value=ProgramOutput(False, "", error)))

    return fail


@pytest.mark.parametrize("ask", [submit_script, Cluster(nodes=2, time=5).start], ids=["submit", "start"])
def test_two_nodes_without_mpi_are_refused_before_the_wait(login, missing, ask):
    login.program("sbatch", "touch submitted")
    missing("libmpi.so.12")
    with pytest.raises(
        UsageError, match="A job on 2 nodes needs MPI.*no job was submitted.*pip install mpich"
    ):
        ask()
    assert not (login.folder / "submitted").exists() and not all_jobs()


@pytest.mark.parametrize(
    "name, flags, setup",
    [
        ("libmpi.so.12", {"nodes": 1}, []),
        ("libmpi.so.12", {"launch": LaunchOptions(n=2, ppn=2)}, []),
        ("libmpi.so.12", {}, ["module load mpi"]),
        ("libcuda.so.1", {}, []),
    ],
    ids=["one node", "ranks on one node", "loaded in the job", "no driver on the login host"],
)
def test_a_job_that_may_run_is_not_refused_for_mpi(at, machines, missing, name, flags, setup):
    at("plain")
    machines(setup=setup)
    missing(name)
    (job,) = submit_script(**flags)
    assert BatchJob.open(job.folder).job_id == "1.pbs"


def test_two_nodes_without_a_launcher_are_refused(at):
    at("plain")
    with pytest.raises(UsageError, match="--launcher none starts ranks on one node only"):
        submit_script(launch=LaunchOptions(launcher="none"))
