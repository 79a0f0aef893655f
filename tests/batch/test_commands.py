"""submit, jobs and cancel, and what a job decides as it starts. No kernel runs here."""

import json
import re
import sys
from pathlib import Path

import pytest

import ezpz_nb
from ezpz_nb.batch import listing
from ezpz_nb.batch.chain import ThisJob
from ezpz_nb.batch.journal import Journal, JournalEntry
from ezpz_nb.job.batch import all_jobs
from ezpz_nb.notebook.metrics_magic import serve
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session.metrics.dashboard import SeenRuns
from tests.batch import notebooks
from tests.batch.notebooks import Output


@pytest.fixture(autouse=True)
def files(queue):
    notebooks.write(Path("a.ipynb"), [("tag = 'a'", "parameters")])
    Path("a.py").write_text("print(1)")


@pytest.mark.parametrize(
    "words, message",
    [
        ("a.ipynb --nodes 2", "add --time"),
        ("--time 5", "Nothing to submit"),
        ("b.ipynb --time 5", "Cannot read the notebook"),
        ("b.py --time 5", "There is no script b.py"),
        ("a.ipynb --time 5 -- --lr 1", "A notebook takes no arguments"),
        ("a.py --time 5 --lr 1", "own arguments go after --"),
        ("a.py --time 5 --set lr=1", "--set is for notebooks"),
        ("a.ipynb --time 5 --requeue -1", "from 0 to 50"),
        ("a.ipynb --time 5 --hosts a,b", "remove --hosts"),
        ("a.ipynb --time 5 --nodes 2 --ppn 2 -n 5", "needs more than --nodes 2"),
        ("a.ipynb --time 5 --output ./a.ipynb", "would replace ./a.ipynb itself"),
        ("a.ipynb --time 5 --output a.py", "end --output a.py with .ipynb"),
        ("a.ipynb --time 5 --output .", "is a folder"),
        ("a.ipynb --time 5 --output a.py/b.ipynb", "Cannot write"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_left(queue, words, message):
    code, said = queue.ezpz("submit", *words.split())
    assert code == 2 and message in said
    assert not all_jobs() and not list(Path().glob("outputs/jobs/*"))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text[:-20], "not a valid notebook"),
        (lambda text: "[]", "not a valid notebook"),
        (lambda text: text.replace('"source"', '"sauce"'), "not a valid notebook"),
        (lambda text: text.replace("tag = 'a'", " "), "has no code to run"),
        (lambda text: text.replace('"parameters"', '"other"'), "has none"),
        (lambda text: text.replace('"metadata": {}', '"metadata": {"language_info": {"name": "R"}}'), "in R"),
    ],
)
def test_a_notebook_that_cannot_run_is_refused_before_it_waits_in_the_queue(queue, change, message):
    Path("b.ipynb").write_text(change(Path("a.ipynb").read_text()))
    code, said = queue.ezpz("submit", "b.ipynb", "--time", 5, "--set", "tag=b")
    assert code == 2 and message in said


@pytest.mark.parametrize("encoding, version", [("utf-8-sig", 4), ("utf-16", 4), ("utf-8", 4.0)])
def test_an_older_notebook_from_another_editor_is_read(queue, encoding, version):
    cell = {
        "cell_type": "code",
        "source": ["s = 'é'\r\n", "s"],
        "metadata": {},
        "outputs": [],
        "execution_count": 3,
    }
    content = {"cells": [cell, cell], "metadata": {}, "nbformat": version, "nbformat_minor": 2}
    Path("b.ipynb").write_text(json.dumps(content, ensure_ascii=False), encoding)
    output = Output(queue.submit("b.ipynb", "--time", 5).output)
    assert [(cell.source, cell.execution_count) for cell in output.cells] == [("s = 'é'\r\ns", None)] * 2


@pytest.mark.parametrize(
    "words",
    ["a.py --time 5 -- --wait -n 3", "--time 5 a.py --wait -n 3", "--nodes 1 a.py --time=5 -- --wait -n 3"],
)
def test_a_script_keeps_its_own_arguments(queue, words):
    submission = queue.submit(*words.split())
    assert submission.program == ["a.py", "--wait", "-n", "3"] and submission.launch.n is None


def test_a_dry_run_prints_the_script_and_writes_nothing(queue):
    code, said = queue.ezpz("submit", "a.ipynb", "--nodes", 8, "--time", "6h", "--set", "tag=b", "--dry-run")
    assert code == 0 and "#SBATCH --nodes=8\n#SBATCH --time=6:00:00" in said and "tag = 'b'" in said
    assert not all_jobs() and not Path("outputs").exists()


def test_a_sweep_is_kept_apart_and_its_text_stays_text(queue):
    text = "<img src=x> **$a$** \x1b[2J"
    one, other = (queue.submit("a.ipynb", "--time", 5, "--set", f"tag={tag}") for tag in ("1", text))
    assert one.output != other.output and one.snapshots != other.snapshots
    assert (
        r"\<img src=x\> \*\*\$a\$\*\*" in json.loads(Path(other.output).read_text())["cells"][0]["source"][2]
    )
    table = queue.ezpz("jobs")[1]
    assert re.search(r"101 +a.ipynb tag='1' +1 .* waiting \(Priority\)", table) and "\x1b" not in table


def test_an_output_is_not_shared_or_lost(queue):
    Path("out.ipynb").write_text("last night's")
    flags = ("a.ipynb", "--time", 5, "--output", "out.ipynb")
    (queue.folder / "full-at-103").touch()
    code, said = queue.ezpz("submit", *flags, "--requeue", 3)
    assert code == 2 and "QOSMaxSubmitJobPerUserLimit" in said and "--requeue 1 asks for no more" in said
    assert queue.cancelled() == ["102", "101"] and Path("out.ipynb").read_text() == "last night's"
    (queue.folder / "full-at-103").unlink()
    assert (queue.submit(*flags).folder / "replaced-out.ipynb").read_text() == "last night's"
    assert "Slurm job 103 is writing out.ipynb" in queue.ezpz("submit", *flags)[1]


def test_an_id_that_has_gone_to_another_job_is_not_cancelled(queue):
    queue.set_state(queue.submit("a.py", "--time", 5).jobs()[0], None)
    assert "is over already" in queue.ezpz("cancel", 101)[1]
    assert queue.ezpz("cancel", 7)[0] == 2 and not queue.cancelled()


@pytest.mark.parametrize("state, said", [("CANCELLED", "101 was cancelled"), (None, "101 left the queue")])
@pytest.mark.parametrize("command", [["jobs"], ["cancel", 101]])
def test_the_output_says_that_its_job_was_cancelled_by_the_schedulers_own_command(
    queue, state, said, command
):
    submission = queue.submit("a.ipynb", "--time", 5)
    queue.ezpz("jobs")
    assert "Waiting for" in Output(submission.output).heading
    queue.set_state(submission.jobs()[0], state)
    queue.ezpz(*command)
    heading = Output(submission.output).heading
    assert said in heading and "Waiting for" not in heading and sys.executable in heading


def test_the_output_of_a_job_that_has_vanished_says_so_and_keeps_the_users_edit(queue, monkeypatch):
    submission = queue.submit("a.ipynb", "--time", 5)
    assert ThisJob(submission, submission.jobs()[0]).begin()
    output = Path(submission.output)
    output.write_text(output.read_text().replace("tag = 'a'", "edited"))
    queue.set_state(submission.jobs()[0], "NODE_FAIL")
    queue.ezpz("jobs")
    assert "cut off" not in Output(output).heading  # it may still be writing
    monkeypatch.setattr(listing, "_SILENT_SECONDS", -1)
    queue.ezpz("jobs")
    assert "101 was cut off" in Output(output).heading and Output(output).cells[0].source == "edited"


def test_a_cancelled_job_leaves_the_next_ones_output_of_the_same_name_alone(queue):
    flags = ("a.ipynb", "--time", 5, "--output", "out.ipynb")
    queue.set_state(queue.submit(*flags).jobs()[0], "CANCELLED")
    queue.submit(*flags)
    queue.ezpz("jobs")
    assert "Waiting for" in Output("out.ipynb").heading


def test_a_jobs_run_is_found_by_its_id_wherever_it_is(queue, monkeypatch):
    submission = queue.submit("a.py", "--time", 5)
    with pytest.raises(UsageError, match="Slurm job 101 has logged nothing yet"):
        serve(SeenRuns(), "--run 101")
    monkeypatch.setenv(
        "EZPZ_NB_SUBMISSION", json.dumps({"folder": str(submission.folder), "id": "101", "parameters": {}})
    )
    history = ezpz_nb.History(report_dir=queue.folder / "scratch")
    history.update({"loss": 2.0}, step=41)
    assert history.path and serve(SeenRuns(), "--run 101")["loss"].tolist() == [2]
    assert re.search(r"waiting \(Priority\) +41 ", queue.ezpz("jobs")[1])


@pytest.mark.parametrize(
    "state, last_words, outcome, snapshot, said",
    [
        ("TIMEOUT", None, "signalled", "new", None),
        ("TIMEOUT", None, "signalled", None, "left no new snapshot"),
        ("PREEMPTED", None, "signalled", None, None),
        ("CANCELLED", None, "running", "new", "job 101 was cancelled"),
        (None, None, "running", None, None),
        (None, None, "signalled", "new", "taken to be cancelled"),
        (None, "", "running", "new", "job 101 was cancelled"),
        (None, " DUE TO PREEMPTION", "signalled", "new", None),
        (None, " DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS", "signalled", "new", None),
    ],
)
def test_the_next_job_goes_on_only_if_that_is_wanted_and_of_use(
    queue, state, last_words, outcome, snapshot, said
):
    submission = queue.submit("a.ipynb", "--time", 5, "--requeue", 2)
    first, second, third = submission.jobs()
    this_job = ThisJob(submission, first)
    assert this_job.begin()
    this_job.end(outcome, "")
    queue.set_state(first, state)
    if last_words is not None:
        line = f"slurmstepd: error: *** JOB 101 ON n1 CANCELLED AT 2026-01-01T00:00:00{last_words} ***\n"
        (first.folder / "scheduler.log").write_text(line)
    this_job = ThisJob(submission, second)
    assert this_job.begin(snapshot) == (said is None)
    assert this_job.close() == bool(said) and queue.cancelled() == [third.job_id] * bool(said)
    assert said is None or said in Output(submission.output).heading


def test_a_job_does_not_run_beside_the_first_when_the_one_between_is_cancelled(queue):
    submission = queue.submit("a.ipynb", "--time", 5, "--requeue", 3)
    first, second, third, fourth = submission.jobs()
    assert ThisJob(submission, first).begin()
    queue.set_state(second, "CANCELLED")
    assert not ThisJob(submission, third).begin()
    assert queue.cancelled() == [fourth.job_id] and [each.outcome for each in submission.job_records()] == [
        "running"
    ]


def test_ranks_that_die_twice_at_one_snapshot_end_the_chain(queue):
    submission = queue.submit("a.ipynb", "--time", 5, "--requeue", 2)
    *dying, last = submission.jobs()
    for job in dying:
        assert (this_job := ThisJob(submission, job)).begin()
        this_job.end("rank died", "Rank 1 was killed.")
        queue.set_state(job, "FAILED")
    assert not ThisJob(submission, last).begin()
    assert " failed " in queue.ezpz("jobs")[1] and "two jobs in a row" in Output(submission.output).heading


def test_a_pulled_value_comes_back_with_the_next_jobs_classes_and_globals(queue):
    submission, call = queue.submit("a.ipynb", "--time", 5), JournalEntry(1, "%ezpz_pull x")
    source = "class Own: pass\ndef make(n): return lambda: n * scale\nscale = {}"
    first, second = ({"__name__": "__main__"} for _ in range(2))
    exec(source.format(1), first)
    exec(source.format(5), second)
    Journal(submission, first).store_result(0, call, (first["Own"](), first["make"](2)), first)
    own, function = Journal(submission, second).result(0, call)
    assert type(own) is second["Own"] and function() == 10
    Journal(submission, first).store_result(0, call, (each for each in ()), first)
    with pytest.raises(UsageError, match="result of %ezpz_pull x is lost"):
        Journal(submission, second).result(0, call)
