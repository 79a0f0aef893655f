"""`ezpz-nb submit` on real Slurm. One job waits for its time limit while the other tests run beside it."""

import ast
import re
import sys

import pytest

import ezpz_nb
from tests.batch import notebooks
from tests.batch.notebooks import Output
from tests.hosts.lab import Lab, wait_for, why_unavailable
from tests.hosts.notebook import kernel_on

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(300)]

PREEMPTION = """\
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=DEFAULT Nodes=ALL State=UP
PartitionName=all Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=spare PriorityTier=1
"""
SHARED = ("--ppn", 1, "--device", "cpu", "--scheduler-args", "--cpus-per-task=1")  # not whole nodes


class PreemptingLab(Lab):
    def _write_configuration(self):
        super()._write_configuration()
        file = self.root / "slurm.conf"
        file.write_text(re.sub(r"PartitionName=.*\n", "", file.read_text()) + PREEMPTION)


class Login:
    """A shell on the login host. All jobs are submitted from one folder, as in a sweep."""

    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder
        self.env = {"EZPZ_NB_HOME": str(folder / "home")}

    def run(self, *command):
        return self.lab.run("login", *command, cwd=self.folder, env=self.env, timeout=200)

    def ezpz(self, *words):
        return self.run(sys.executable, "-m", "ezpz_nb", *words)

    def submit(self, name, cells, *flags):
        notebooks.write(self.folder / f"{name}.ipynb", cells)
        done = self.ezpz("submit", f"{name}.ipynb", "--output", f"{name}-out.ipynb", *SHARED, *flags)
        assert "Submitted Slurm job" in done.stdout, done.stderr
        return re.search(r"job (\d+)", done.stdout)[1], done

    def output(self, name):
        return Output(self.folder / f"{name}-out.ipynb")

    def wait_for_heading(self, name, pattern, timeout=120):
        try:
            wait_for(lambda: re.search(pattern, self.output(name).heading), pattern, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output(name).heading}") from None
        return self.output(name)

    def queue(self):
        return self.run("squeue", "-ho", "%i").stdout.split()

    def row(self, job):
        return next(line for line in self.ezpz("jobs").stdout.splitlines() if line.startswith(f"{job} "))


@pytest.fixture(scope="module")
def login(tmp_path_factory, private_state):
    if reason := why_unavailable():
        pytest.skip(reason)
    with PreemptingLab() as lab:
        yield Login(lab, tmp_path_factory.mktemp("submit"))


@pytest.fixture(scope="module")
def long_job(login):
    flags = ("--nodes", 2, "--time", 1, "--set", "lr=3e-2", "--set", "pace=1", "--requeue", 2)
    job, _ = login.submit("long", notebooks.TRAINING, *flags)
    notebooks.write(login.folder / "long.ipynb", ["raise SystemExit('edited after the submission')"])
    wait_for(lambda: login.output("long").charts(5), "a chart in the output notebook", 120)
    return job


def test_a_running_job_shows_its_chart_its_step_and_its_metrics(login, long_job):
    output = login.output("long")
    assert re.search(r"job \d+ is running cell 6 of 7", output.heading) and "lr = 0.03" in output.heading
    assert "its own -n 1 does not apply" in output[0] and "built on 2 ranks" in output[3]
    assert re.search(r"long.ipynb lr=0.03 pace=1 +2 .* running.* \d+ +long-out.ipynb", login.row(long_job))
    with kernel_on(login.lab, "login", login.folder, env=login.env) as kernel:
        kernel.run(
            f"latest = %ezpz_metrics\nrun = %ezpz_metrics --run {long_job}\nruns = %ezpz_metrics --list"
        )
        assert kernel.value("[int(each['step'][0]) for each in (latest, run)]") == [1, 1]
        assert kernel.value("runs[['job', 'ranks', 'lr']].values.tolist()") == [[long_job, 2, 0.03]]


def test_a_failed_cell_fails_the_job_and_leaves_a_snapshot(login, long_job):
    cells = ["%%distributed\nseen = torch.arange(3)\n1 / 0", "print('not reached')"]
    job, done = login.submit("failing", cells, "--time", 5, "--requeue", 1, "--wait")
    assert done.returncode == 1 and "failed in cell 1 of 2" in done.stderr and "ZeroDivision" in done.stderr
    wait_for(lambda: not {job, str(int(job) + 1)} & set(login.queue()), "both jobs' end")
    states = login.run("squeue", "-ht", "all", "-o", "%i %T").stdout
    assert f"{job} FAILED" in states and f"{int(job) + 1} CANCELLED" in states
    output = login.output("failing")
    assert "ZeroDivisionError" in output[0] and not output[1]
    path = re.search(r"%ezpz_cluster restore (\S+)", output.heading)[1]
    assert ezpz_nb.read_snapshot(login.folder / path)["seen"].tolist() == [0, 1, 2]


def test_a_preempted_cell_goes_on_in_the_next_job(login, long_job):
    cells = [
        "%ezpz_cluster start --autosave 0.03",
        "%%distributed\nimport os, time\nseen = []\nfor i in range(1000):\n    seen.append(i)\n"
        "    time.sleep(0 if os.path.exists('hurry') else 0.1)\n    ezpz.log(loss=1 / (i + 1))\n"
        "print('each once:', seen == list(range(1000)))",
    ]
    flags = ("--time", 5, "--requeue", 2, "--queue", "spare", "--gpus-per-node", 3)
    job, _ = login.submit("again", cells, *flags, "--scheduler-args", "--nodelist=n1")
    wait_for(lambda: re.search(r"Autosaved.*step [1-9]", login.output("again")[0]), "a snapshot", 120)
    assert (
        login.run("sbatch", "--nodelist=n1", "--gres=gpu:3", "--output=/dev/null", "--wrap=true").returncode
        == 0
    )
    login.wait_for_heading("again", "preempted")
    (login.folder / "hurry").touch()
    output = login.wait_for_heading("again", r"^\*\*Slurm job \d+ (finished\.\*\*|failed)")
    assert f"job {job}: It was cut off: it was preempted" in output.heading
    assert "Cell 2 goes on from its snapshot" in output.heading and "each once: True" in output[1]
    wait_for(lambda: str(int(job) + 2) not in login.queue(), "the last job's cancelling")


def test_waiting_and_cancelling_leave_other_jobs_alone(login, long_job):
    foreign = login.run("sbatch", "--parsable", "--hold", "--wrap=true").stdout.strip()
    job, _ = login.submit("queued", ["1"], "--time", 5, "--requeue", 1, "--scheduler-args=--begin=now+1hour")
    assert "waiting (BeginTime" in login.row(job) and "Waiting for 1 node" in login.output("queued").heading
    refused = login.ezpz("cancel", job, foreign)
    assert refused.returncode == 2 and f"Job {foreign} is not one that ezpz-nb submitted" in refused.stderr
    assert {job, foreign} <= set(login.queue())
    assert f"Cancelled Slurm job {job}" in login.ezpz("cancel", job).stdout
    assert set(login.queue()) & {job, str(int(job) + 1), foreign} == {foreign}
    table = login.ezpz("jobs").stdout
    assert re.search(rf"(?m)^{job} .* cancelled", table) and not re.search(rf"(?m)^{foreign} ", table)
    assert "was cancelled" in login.output("queued").heading


def test_the_output_says_that_a_waiting_job_was_cancelled_with_scancel(login, long_job):
    job, _ = login.submit("held", ["1"], "--time", 5, "--scheduler-args=--hold")
    login.run("scancel", job)
    wait_for(lambda: " cancelled " in login.row(job), "the job's end", 60)
    assert f"job {job} was cancelled" in login.output("held").heading


def test_scancel_does_not_requeue(login, long_job):
    cells = ["import time\nprint('asleep', flush=True)\ntime.sleep(600)"]
    job, _ = login.submit("ended", cells, "--time", 5, "--requeue", 1)
    wait_for(lambda: "asleep" in login.output("ended")[0], "the cell's start", 120)
    login.run("scancel", job)
    wait_for(lambda: not {job, str(int(job) + 1)} & set(login.queue()), "both jobs' end", 60)
    assert f"job {job} was cancelled" in login.output("ended").heading and " cancelled " in login.row(job)


def test_a_script_runs_as_it_was_submitted_with_its_own_arguments(login, long_job):
    (login.folder / "code").mkdir()
    (login.folder / "code" / "beside.py").write_text("CODE = 3")
    script = login.folder / "code" / "train.py"
    script.write_text(
        "import beside, socket, sys\nprint(socket.gethostname(), sys.argv[1:])\nsys.exit(beside.CODE)"
    )
    flags = (*SHARED, "--time", 5, "--output", "script.log", "--scheduler-args", "--hold --nodelist=n2")
    job = re.search(r"job (\d+)", login.ezpz("submit", script, *flags, "--", "--time", "$(a b)").stdout)[1]
    script.write_text("print('edited')")
    login.run("scontrol", "release", job)
    wait_for(lambda: job not in login.queue(), "the job's end", 60)
    log = (login.folder / "script.log").read_text()
    assert "n2 ['--time', '$(a b)']" in log and "failed, with exit code 3" in log


def test_a_run_goes_on_past_the_time_limit_to_the_same_weights(login, long_job):
    _, done = login.submit(
        "whole", notebooks.TRAINING, "--nodes", 2, "--time", 5, "--set", "lr=3e-2", "--wait"
    )
    assert done.returncode == 0, done.stderr
    output = login.wait_for_heading("long", r"^\*\*Slurm job \d+ (finished\.\*\*|failed)", 200)
    assert f"job {long_job}: It was cut off: it reached its time limit" in output.heading, output.heading
    assert re.search(r"Cell 6 goes on from its snapshot of step [1-9]", output[5]), output[5]
    assert f"in job {long_job}" in output[3] and len(output.charts(5)) == 1
    first_step, steps, weights = ast.literal_eval(output[6])
    assert (first_step, steps) == (0, list(range(1, 301)))
    assert weights == ast.literal_eval(login.output("whole")[6])[2]
    wait_for(lambda: str(int(long_job) + 2) not in login.queue(), "the last job's cancelling")
    assert re.search(r" finished +300 ", login.row(long_job))
