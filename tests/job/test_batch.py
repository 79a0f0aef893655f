"""Job scripts and their submission. Slurm runs for real in tests/hosts; PBS and LSF are stand-ins only."""

import json
import os
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb import Cluster
from ezpz_nb.job import batch
from ezpz_nb.job.batch import BatchJob, all_jobs
from ezpz_nb.job.schedulers.request import JobRequest, parse_limit
from ezpz_nb.job.schedulers.slurm import Slurm
from ezpz_nb.protocol.errors import StartError, UsageError

REQUEST = JobRequest.from_flags(2, "90m", "physics", "debug", 4, "--comment 'a b'")


def prepare(request=REQUEST, command=("true",), **more):
    return BatchJob.prepare(request, lambda folder: command, title="test", **more)


def directives(job):
    lines = job.script.replace(str(job.folder), "FOLDER").replace(job.name, "NAME").splitlines()
    return [line.partition(" ")[2] for line in lines[1:] if line.startswith("#")]


@pytest.mark.parametrize(
    "text, seconds",
    [(30, 1800), ("0.5", 30), ("90m", 5400), ("2h", 7200), ("1.1H", 3960), ("1h30m", 5400), ("45 min", 2700)]
    + [("1:30:00", 5400), ("36:00:00", 129600), ("1-12:00:00", 129600), ("2d", 172800)],
)
def test_time_limits(text, seconds):
    assert parse_limit(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5", "1:30", "nan", "inf", "2 hours", "1e3", "0:00:00", True])
def test_a_limit_that_is_no_time_or_could_mean_two_is_refused(text):
    with pytest.raises(UsageError, match="Cannot read --time"):
        parse_limit(text)


@given(st.integers(1, 10**7))
def test_a_limit_reads_back_from_its_walltime(seconds):
    assert parse_limit(JobRequest(1, seconds).walltime) == seconds


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"nodes": 2}, "add --time"),
        ({"nodes": 0, "time": 5}, "--nodes takes a whole number"),
        ({"time": 5, "account": "a\n#SBATCH --nodes=99"}, "--account takes a name on one line"),
        ({"time": 5, "scheduler_args": "--comment='a\nrm x'"}, "holds a line break"),
        ({"time": 5, "scheduler_args": "'open"}, "check its quotes"),
        ({"time": 5, "hosts": "a,b"}, "drop --hosts"),
        ({"time": 5, "n": 3, "tp": 2}, "3"),
        ({"time": 5, "n": 5, "ppn": 2, "nodes": 2}, "needs more than --nodes 2"),
    ],
)
def test_a_mistake_is_named_before_anything_is_submitted(login, flags, message):
    login.program("sbatch", "touch submitted")
    with pytest.raises(UsageError, match=message):
        Cluster(**flags).start()
    assert not os.path.exists("submitted") and all_jobs() == []


def test_a_host_with_no_scheduler_says_so(login):
    with pytest.raises(UsageError, match="sbatch, qsub and bsub are all missing"):
        Cluster(nodes=2, time="1h").start()


@pytest.mark.parametrize(
    "program, expected",
    [
        (
            "sbatch",
            "--cpus-per-task=4|--nodes=2|--time=1:30:00|--gpus-per-node=4|--ntasks-per-node=4|--account=physics|"
            '--partition=debug|--comment "a b"|--job-name=NAME|--output=FOLDER/scheduler.log|--export=ALL|'
            "--no-requeue",
        ),
        (
            "qsub",
            "-l place=scatter|-l select=2:ncpus=16:mpiprocs=4:ngpus=4|-l walltime=1:30:00|-A physics|-q debug|"
            '--comment "a b"|-N NAME|-o FOLDER/scheduler.log|-j oe|-S /bin/bash|-r n',
        ),
        (
            "bsub",
            '-n 32|-R "span[ptile=16]"|-gpu num=4|-W 1:30|-P physics|-q debug|--comment "a b"|-J NAME|'
            "-o FOLDER/scheduler.log|-rn",
        ),
    ],
)
def test_each_scheduler_has_its_directives(login, program, expected):
    login.program(program, "")
    assert directives(prepare()) == expected.split("|")
    assert not prepare().folder.parent.exists()


def test_a_job_takes_whole_nodes_unless_it_says_what_it_needs(login):
    login.program("sbatch", "")
    assert "--exclusive" in directives(prepare(JobRequest(2, 60)))
    assert "--exclusive" not in directives(prepare(JobRequest(2, 60, scheduler_args=("--gres=gpu:a100:2",))))


def test_a_site_gives_defaults_which_flags_override(login, hostname, monkeypatch):
    login.program("sbatch", "")
    hostname("login7")
    ours = {"name": "Ours", "hosts": ["login*"], "queue": "gpu", "account": "lab", "gpus_per_node": 8}
    lines = {"directives": ["#SBATCH -C a100", "--qos=high"], "setup": ["module load cuda"]}
    monkeypatch.setenv(
        "EZPZ_NB_MACHINES", login.file("m.json", json.dumps({"version": 2, "machines": [{**ours, **lines}]}))
    )
    job = prepare(JobRequest(1, 60, account="mine"))
    assert {"-C a100", "--qos=high"} <= set(directives(job)) and "\nmodule load cuda\ncd " in job.script
    assert {"--account=mine", "--partition=gpu", "--gpus-per-node=8"} <= set(directives(job))


@pytest.mark.parametrize(
    "text", ["a b", "$(touch ran)", "`touch ran`", "it's", '"; touch ran; "', "*", "é#\\", "a\nb"]
)
def test_user_text_stays_text_in_the_script(login, monkeypatch, tmp_path, text):
    login.program("sbatch", "")
    (tmp_path / text).mkdir()
    monkeypatch.chdir(tmp_path / text)
    job = prepare(command=("/bin/sh", "-c", 'printf "%s|%s" "$PWD" "$1"', "sh", text))
    job.create_folder()
    subprocess.run(["/bin/bash", "-c", job.script], check=True, cwd="/")
    assert job.log.read_text() == f"{tmp_path / text}|{text}" and not list(tmp_path.rglob("ran"))


@given(st.text(st.characters(whitelist_categories=("L", "N", "P", "S")) | st.just(" "), min_size=1))
def test_a_slurm_directive_reads_back_as_one_word(text):
    assert shlex.split(Slurm().quote(text), comments=True) == [text]


def test_text_that_pbs_might_misread_is_refused(login):
    login.program("qsub", "")
    with pytest.raises(UsageError, match="#PBS line cannot hold"):
        prepare(JobRequest(1, 60, account='a" -l select=99 "'))


def test_pbs_gets_the_environment_in_a_private_file_that_the_job_removes(login, monkeypatch):
    token = "s3cret 'a' \"b\" $(touch ran) \\ é\nmore"
    given = {
        "HF_TOKEN": token,
        "BASH_FUNC_greet%%": "() { echo hello\n}",
        "TMPDIR": "/login",
        "PBS_JOBID": "1",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    login.program("qsub", "echo 12.pbs")
    login.program("qselect", "")
    command = ("/bin/bash", "-c", 'greet; printf "%s|" "$HF_TOKEN" "$TMPDIR" "$PBS_JOBID"')
    job, cancelled = prepare(command=command), prepare()
    for each in (job, cancelled):
        each.submit()
        (holder,) = (file for file in each.folder.iterdir() if "s3cret" in file.read_text())
        assert (
            holder.stat().st_mode & 0o077 == 0
            and "-V" not in directives(each)
            and "s3cret" not in each.script
        )
    subprocess.run(["/bin/bash", "-c", job.script], check=True, env={"TMPDIR": "/job", "PBS_JOBID": "12.pbs"})
    assert job.log.read_text() == f"hello\n{token}|/job|12.pbs|" and not os.path.exists("ran")
    cancelled.cancel()
    assert not list(job.folder.parent.glob("*/environment.sh"))


def test_pbs_explains_its_wait_and_cancels_by_the_name(login):
    record = {"job_state": "Q", "comment": "Not Running: Insufficient amount of resource: ngpus"}
    record["estimated"] = {"start_time": "Tue Dec 29 10:00:00 2026"}
    login.program("qsub", "cat > script; echo 12.pbs")
    login.program("qselect", 'grep -q -e "-N $4" script && [ ! -e deleted ] && echo 12.pbs; true')
    login.program("qstat", f"echo {shlex.quote(json.dumps({'Jobs': {'12.pbs': record}}))}")
    login.program("qdel", 'echo "$@" > deleted')
    job = prepare()
    job.submit()
    (found,) = all_jobs()
    status = found.status()
    assert (str(found), status.waiting, status.reason) == ("PBS job 12.pbs", "pending", record["comment"])
    assert status.start_time == "Tue Dec 29 10:00:00 2026" and found.request == REQUEST
    assert "-W depend=afterany:12.pbs" in directives(prepare(after=job))
    found.cancel()
    assert (login.folder / "deleted").read_text() == "12.pbs\n" and job.withdrawn and job.status().finished


def test_lsf_explains_its_wait(login):
    login.program("bsub", "echo 'Job <31> is submitted to queue <debug>.'")
    login.program("bjobs", "echo '31|PEND|-|Dec 29 10:00|Not enough hosts;'")
    job = prepare()
    job.submit()
    status = job.status()
    assert (job.job_id, status.reason, status.start_time) == ("31", "Not enough hosts;", "Dec 29 10:00")
    assert '-w "ended(31)"' in directives(prepare(after=job))


def test_an_id_that_now_belongs_to_another_job_is_not_cancelled(login):
    login.program("sbatch", "echo 7")
    login.program("squeue", "")
    login.program("scancel", "touch cancelled")
    job = prepare()
    job.submit()
    job.cancel()
    assert job.job_id == "7" and not os.path.exists("cancelled")


def test_a_job_that_was_accepted_without_an_answer_is_found(login, monkeypatch):
    monkeypatch.setattr(batch, "SUBMIT_SECONDS", 0.1)
    login.program("sbatch", "sleep 30")
    login.program("squeue", "echo '8|PENDING|1:00|N/A|Priority'")
    prepare().submit()
    assert [job.job_id for job in all_jobs()] == ["8"]


def test_a_withdrawn_job_does_nothing_if_it_starts_after_all(login):
    login.program("sbatch", "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1")
    login.program("squeue", "exit 1")
    job = prepare(command=("/usr/bin/touch", "ran"))
    with pytest.raises(UsageError, match="Socket timed out"):
        job.submit()
    subprocess.run(["/bin/bash", "-c", job.script], check=True)
    assert not os.path.exists("ran") and [each.name for each in all_jobs()] == [job.name]


def test_flags_win_over_sbatchs_variables(login, monkeypatch):
    for name in ("ACCOUNT", "PARTITION", "TIMELIMIT", "QOS"):
        monkeypatch.setenv(f"SBATCH_{name}", "theirs")
    login.program("sbatch", "env | grep -o '^SBATCH_[A-Z]*' | sort > seen; echo '9;other'")
    job = prepare(JobRequest(1, 60, account="mine"))
    job.submit()
    assert (login.folder / "seen").read_text().split() == ["SBATCH_PARTITION", "SBATCH_QOS"]
    assert BatchJob.open(job.folder).variables == {"SLURM_CLUSTERS": "other"}


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"submitted_at": None}, '"submitted_at" is missing or of the wrong type'),
        ({"job_id": 7}, '"job_id" is missing or of the wrong type'),
        ({"scheduler": "Slurm"}, "no scheduler 'Slurm'"),
        ({"remarks": ""}, "remarks"),
    ],
)
def test_a_damaged_record_is_named_and_costs_no_other_job(login, change, cause):
    login.program("sbatch", "")
    whole, damaged, errors = prepare(), prepare(), []
    whole.create_folder()
    damaged.create_folder()
    path = damaged.folder / "job.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    assert [job.name for job in all_jobs(errors.append)] == [whole.name]
    assert cause in str(errors[0]) and str(path) in str(errors[0])


def test_a_job_that_fails_at_once_shows_its_output(login):
    login.program(
        "sbatch", 'echo "No module named ezpz_nb" > "$(sed -n "s/^exec >>\\(.*\\) 2>&1/\\1/p")"; echo 4'
    )
    login.program("squeue", "echo '4|FAILED|1:00|N/A|NonZeroExitCode'")
    with pytest.raises(
        StartError, match="(?s)job 4 has finished.*  No module named ezpz_nb.*Every node must see"
    ):
        Cluster(time=5).start()
