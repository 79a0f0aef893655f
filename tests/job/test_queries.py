import socket
import subprocess

import pytest

import ezpz_nb as ezpz
from tests.job import qstat


@pytest.fixture
def only_site_programs(site, monkeypatch):
    monkeypatch.setenv("PATH", site.environ["PATH"])


@pytest.mark.parametrize(
    "variable, name",
    [
        ("SLURM_JOB_ID", "SLURM"),
        ("PBS_JOBID", "PBS"),
        ("COBALT_JOBID", "COBALT"),
        ("LSB_JOBID", "LSF"),
        ("X", "UNKNOWN"),
    ],
)
def test_scheduler(monkeypatch, variable, name):
    monkeypatch.setenv(variable, "1")
    assert ezpz.get_scheduler() == name


def test_the_fallback_never_touches_a_hostfile_in_the_working_folder(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    mine = site.file("hostfile", "mine\n")
    assert ezpz.get_hostfile_with_fallback().read_text() == f"{socket.gethostname()}\n"
    monkeypatch.setenv("PBS_NODEFILE", site.file("nodes", "a\n"))
    assert ezpz.get_hostfile_with_fallback() == site.folder / "nodes"
    assert ezpz.get_hostfile_with_fallback(mine).read_text() == "mine\n"
    with pytest.raises(ezpz.UsageError, match="Cannot read the hostfile"):
        ezpz.get_hostfile_with_fallback("absent")


def test_writing_hostfiles(tmp_path, monkeypatch):
    with pytest.raises(ezpz.UsageError, match="SLURM_JOB_NODELIST"):
        ezpz.make_hostfile_from_slurm_env()
    monkeypatch.setenv("SLURM_NODELIST", "nid[009-010]")
    assert ezpz.make_hostfile_from_slurm_env().read_text() == "nid009\nnid010\n"
    assert ezpz.make_hostfile_from_slurm_env(tmp_path / "new" / "hosts") == tmp_path / "new" / "hosts"
    path = ezpz.write_hostfile_from_list_of_hosts(["b", "a"], tmp_path / "hosts")
    with pytest.raises(ezpz.UsageError, match="not a host name"):
        ezpz.write_hostfile_from_list_of_hosts(["a", "-b"], path)
    monkeypatch.setenv("PMI_RANK", "1")
    assert ezpz.write_localhost_to_hostfile(path).read_text() == "b\na\n"
    monkeypatch.setenv("PMI_RANK", "0")
    assert ezpz.write_localhost_to_hostfile(path).read_text() == f"{socket.gethostname()}\n"


def test_the_job_is_the_one_that_holds_this_host(site, hostname, only_site_programs):
    jobs = {
        "5.pbs": qstat.job("a/0+b/0"),
        "6.pbs": qstat.job("c/0+d/0"),
        "7.pbs": qstat.job("d/1"),
        "8.pbs": qstat.job("", state="Q"),
        "9.pbs": qstat.job("b/1", owner="another"),
    }
    qstat.install(site, jobs)
    hostname("b.site")
    assert ezpz.get_running_jobs_from_qstat() == [5, 6, 7]
    assert ezpz.get_pbs_jobid_from_qstat() == 5
    assert ezpz.get_pbs_nodefile_from_qstat().read_text() == "a\nb\n"
    for host, message in (("d", "6.pbs, 7.pbs all hold d"), ("login", "No running job")):
        hostname(host)
        with pytest.raises(ezpz.UsageError, match=message):
            ezpz.get_pbs_jobid_from_qstat()


def test_no_qstat(only_site_programs):
    with pytest.raises(ezpz.UsageError, match="qstat is missing"):
        ezpz.get_running_jobs_from_qstat()


def test_launch_information(site, monkeypatch):
    assert ezpz.get_pbs_env() == {}
    monkeypatch.setenv("PBS_NODEFILE", site.file("nodes", "x3001\nx3002\nx3003\n"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("ezpz_nb.job.hosts.network.interfaces", lambda: {"eth0": ["10.1.0.5"]})
    info = ezpz.get_pbs_env()
    assert [info[key] for key in ("NHOSTS", "NGPU_PER_HOST", "NGPUS", "MACHINE")] == [
        "3",
        "4",
        "12",
        "Polaris",
    ]
    assert (info["PBS_NODEFILE"], info["LAUNCH_CMD"]) == (info["HOSTFILE"], ezpz.get_pbs_launch_cmd())
    assert " -n 6 " in ezpz.get_pbs_launch_cmd(nhosts=2, ngpu_per_host=3)
    with pytest.raises(ezpz.UsageError, match="drop one"):
        ezpz.get_pbs_launch_cmd(ngpus=5, nhosts=2, ngpu_per_host=3)


def test_the_launch_command_runs():
    assert subprocess.check_output(f"{ezpz.get_pbs_launch_cmd(ngpus=3)} echo hi", shell=True) == b"hi\n" * 3
