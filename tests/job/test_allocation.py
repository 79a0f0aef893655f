import socket
import time

import pytest

from ezpz_nb import UsageError
from ezpz_nb.job import LaunchOptions, find_allocation
from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.schedulers import SCHEDULERS, job_end_time, job_status, require_running
from ezpz_nb.job.schedulers.slurm import Slurm
from ezpz_nb.system import programs
from tests.job import qstat

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "nid[001-003,007]",
    "SLURM_JOB_CPUS_PER_NODE": "72(x3),36",
    "SLURM_TASKS_PER_NODE": "2(x3),1",
}


def find(site, options=None, **variables):
    return find_allocation(options, {**site.environ, **variables})


def test_outside_a_job_it_is_this_machine(site):
    allocation = find(site)
    assert allocation == Allocation((socket.gethostname(),))
    assert job_end_time(allocation) is None


def test_slurm(site):
    job = find(site, **SLURM, SLURM_NTASKS="7")
    assert (str(job), job.hosts) == ("Slurm job 7", ("nid001", "nid002", "nid003", "nid007"))
    assert (job.slots, job.cpus) == ((2, 2, 2, 1), (72, 72, 72, 36))


def test_slurms_task_counts_are_used_only_where_the_job_asked_for_tasks(site):
    assert find(site, **SLURM).slots == ()
    assert find(site, **SLURM, SLURM_NTASKS="7", SLURM_STEP_ID="0").slots == ()
    assert find(site, **SLURM, SLURM_NTASKS="7", SLURM_STEP_ID="4294967290").slots == (2, 2, 2, 1)


def test_slurms_gpus_come_from_the_controller_and_else_from_variables(site):
    job, slurm = find(site, **SLURM), Slurm()
    assert slurm.count_gpus(job, {**site.environ, "SLURM_GPUS_PER_NODE": "a100:4"}) == (4, 4, 4, 4)
    details = """JobId=7 JobName=x
   JOB_GRES=gpu:11
     Nodes=nid[001-002] CPU_IDs=0-71 Mem=0 GRES=gpu:a100:4(IDX:0-3)
     Nodes=nid003 CPU_IDs=0-71 Mem=0 GRES=nic:1,gpu:h100:1(IDX:0),gpu:a100:2(IDX:1,3)
     Nodes=nid007 CPU_IDs=0-35 Mem=0 GRES=
"""
    site.program("scontrol", f"cat {site.file('details', details)}")
    assert slurm.count_gpus(job, {**site.environ, "SLURM_GPUS_ON_NODE": "1"}) == (4, 4, 3, 0)


def test_slurms_end_time_without_squeue(site):
    assert job_status(find(site, **SLURM), {**site.environ, "SLURM_JOB_END_TIME": "99"}).end_time == 99


def test_pbs_reads_the_nodefile_and_leaves_qstat_alone(site):
    site.program("qstat", f"touch {site.folder}/asked")
    job = find(site, PBS_JOBID="5.pbs", PBS_NODEFILE=site.file("nodes", "b.site\nb.site\na.site\na.site\n"))
    assert (str(job), job.hosts, job.slots) == ("PBS job 5.pbs", ("b.site", "a.site"), (2, 2))
    assert not (site.folder / "asked").exists()


@pytest.mark.parametrize(
    "json_text", [None, '{"Jobs": {"5.pbs": {"Variable_List": "a"b\\"}}', "usage: qstat"]
)
def test_pbs_falls_back_on_qstat_whatever_its_json(site, json_text):
    qstat.install(site, {"5.pbs.site": qstat.job(), "6.pbs.site": qstat.job("c/0")}, json_text)
    job = find(site, PBS_JOBID="5.pbs", PBS_NODEFILE=str(site.folder / "on-another-host"))
    assert (job.hosts, job.source) == (("a", "b"), "qstat")
    assert job_status(job, site.environ).end_time == pytest.approx(time.time() + 29 * 3600, abs=120)


@pytest.mark.parametrize(
    "script", [None, "sleep 600", "echo nonsense", "echo 'Unknown Job Id' >&2; exit 153"]
)
def test_a_missing_slow_or_broken_qstat_gets_a_remedy(site, monkeypatch, script):
    monkeypatch.setattr(programs, "TIMEOUT", 0.2)
    if script:
        site.program("qstat", script)
    with pytest.raises(UsageError, match="give --hostfile"):
        find(site, PBS_JOBID="5.pbs")


def test_cobalt(site):
    job = find(site, COBALT_JOBID="3", COBALT_NODEFILE=site.file("nodes", "thetagpu02\nthetagpu01\n"))
    assert (str(job), job.hosts) == ("Cobalt job 3", ("thetagpu02", "thetagpu01"))


def test_lsf(site):
    for variables in (
        {"LSB_MCPU_HOSTS": "b 2 a 1 "},
        {"LSB_HOSTS": "b b a"},
        {"LSB_DJOB_HOSTFILE": site.file("nodes", "b\nb\na\n")},
        {"LSB_MCPU_HOSTS": "batch1 1 b 2 a 1", "CSM_ALLOCATION_ID": "9"},
    ):
        job = find(site, LSB_JOBID="4", **variables)
        assert (str(job), job.hosts, job.cpus) == ("LSF job 4", ("b", "a"), (2, 1))
    site.program("bjobs", "echo 'RUN 1:30 L'")
    assert job_status(job, site.environ).end_time == pytest.approx(time.time() + 5400, abs=120)


def test_every_scheduler_has_a_printed_name():
    names = [str(Allocation(("a",), scheduler.name, "1")) for scheduler in SCHEDULERS]
    assert names == ["Slurm job 1", "PBS job 1", "Cobalt job 1", "LSF job 1"]


def test_only_the_nodefile_of_pbs_proves_that_a_job_runs(site):
    nodes = site.file("nodes", "a\n")
    site.program("qstat", "echo 'Unknown Job Id' >&2; exit 153")
    site.program("bjobs", "echo 'PEND -'")
    require_running(find(site, PBS_JOBID="5.pbs", PBS_NODEFILE=nodes), site.environ)
    with pytest.raises(UsageError, match="LSF job 4 is still pending"):
        require_running(find(site, LSB_JOBID="4", LSB_DJOB_HOSTFILE=nodes), site.environ)


def test_named_hosts_narrow_the_job_and_take_its_spelling(site):
    job = find(site, LaunchOptions(hosts="NID007.site:3,nid001"), **SLURM)
    assert (job.job_id, job.hosts, job.slots, job.cpus) == ("7", ("nid007", "nid001"), (3, 1), (36, 72))


def test_named_hosts_win_over_any_job(site):
    options = LaunchOptions(hostfile=site.file("hosts", "elsewhere\n"))
    for job in (find(site, options, **SLURM), find(site, options, PBS_JOBID="5.unreadable")):
        assert (job.scheduler, job.hosts) == (None, ("elsewhere",))
