"""Which job a kernel holds after a Stop or a refusal. Slurm and the job's first node are stand-ins."""

import threading
from unittest.mock import Mock

import pytest

from ezpz_nb.batch import listing
from ezpz_nb.daemons import programs
from ezpz_nb.daemons.cluster_dir import ClusterDir
from ezpz_nb.job.batch import BatchJob
from ezpz_nb.notebook.frontend.kept_report import describe_kept
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.session import arguments, kept
from ezpz_nb.session.cluster import Cluster
from ezpz_nb.session.nodes import Nodes
from ezpz_nb.session.operations import AttachRanks, RestartRanks, StartRanks, StopRanks
from ezpz_nb.session.ranks import starting
from ezpz_nb.session.ranks.allocating import HeldJob
from ezpz_nb.session.ranks.head import Head
from tests.job.stand_in_scheduler import Server
from tests.notebook.helpers import eventually

NOTEBOOK = {"path": "train.ipynb", "kernel": None}
SETTINGS = arguments.settings_from(arguments.cluster_parser().read("start --time 1h --keep 30"))


class FirstNode(Head):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def plan(self, options, folder):
        return Mock(world_size=2)


def reach(held):
    held.head = FirstNode(held.job)


@pytest.fixture(autouse=True)
def launches(site, monkeypatch, tmp_path):
    """Every start gets as far as its launch, and fails there."""
    for name, value in site.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    site.program("sbatch", "echo 7")
    site.program("squeue", "[ -e cancelled ] || echo '7|PENDING|1:00|N/A|Priority'")
    site.program("scancel", "touch cancelled")
    monkeypatch.setattr(kept, "this_notebook", lambda: NOTEBOOK)
    monkeypatch.setattr(programs, "start_detached", lambda *_: None)  # the guard
    monkeypatch.setattr(HeldJob, "wait", lambda held, show: reach(held))
    monkeypatch.setattr(starting, "start", start := Mock(side_effect=StartError("No ranks.")))
    return start


@pytest.fixture
def job(launches):
    """An earlier kernel has left it in the queue."""
    (held := HeldJob.new(SETTINGS, NOTEBOOK)).submit(SETTINGS, NOTEBOOK)
    ClusterDir(held.job.folder).drop_role("submitter")
    return held.job


def test_an_attach_that_was_stopped_can_be_tried_again(job, monkeypatch):
    (queued,) = kept.waiting()
    running = kept.KeptCluster(queued.folder, {**queued.record, "members": [["n1", 100, "cpu"]]})
    monkeypatch.setattr(kept, "waiting", lambda: [running])
    monkeypatch.setattr(HeldJob, "reach", Mock(side_effect=KeyboardInterrupt))
    cluster = Cluster()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            cluster.execute(AttachRanks())
        assert not job.withdrawn and not cluster.status().job


def test_attach_after_a_refused_restart_keeps_the_place_in_the_queue(job):
    cluster = Cluster()
    with pytest.raises(UsageError, match="attach takes it over"):
        cluster.execute(RestartRanks(keep_variables=True, take_back=True))
    with pytest.raises(StartError, match="job 7 is held"):
        cluster.execute(AttachRanks())
    assert not job.withdrawn


@pytest.mark.parametrize("then", ["start", "stop"])
def test_a_job_that_another_kernel_has_taken_meanwhile_is_left_alone(job, launches, capsys, then):
    late = Cluster()
    with pytest.raises(UsageError):
        late.execute(RestartRanks(keep_variables=True, take_back=True))  # found, and not awaited yet
    with pytest.raises(StartError, match="job 7 is held"):
        Cluster().execute(AttachRanks())
    if then == "start":
        with pytest.raises(UsageError, match="Another kernel has taken Slurm job 7"):
            late.execute(StartRanks(SETTINGS, take_back=True))
    else:
        late.execute(StopRanks(report=True))
        assert "Another kernel has taken Slurm job 7" in capsys.readouterr().out
    assert launches.call_count == 1 and not job.withdrawn and not late.status().job


def test_a_kept_job_that_was_cancelled_in_the_queue_is_forgotten(job, tmp_path):
    assert "job 7 is still pending" in kept.mention()
    (tmp_path / "cancelled").touch()
    assert kept.waiting() == [] and not ClusterDir(job.folder).record.exists()


def test_a_damaged_record_of_a_kept_job_keeps_no_cluster_from_starting(job):
    (job.folder / "job.json").write_text("{")
    assert kept.waiting() == []


def test_a_submission_that_the_scheduler_does_not_show_yet_is_still_kept(tmp_path):
    held = HeldJob.new(SETTINGS, NOTEBOOK)
    held.job.create_folder()
    held.claim(SETTINGS, NOTEBOOK)
    ClusterDir(held.job.folder).drop_role("submitter")
    (tmp_path / "cancelled").touch()  # squeue prints nothing
    assert [each.name for each in kept.waiting()] == [held.job.name]


def test_the_panel_does_not_wait_for_the_scheduler(job, monkeypatch):
    answering, status = threading.Event(), BatchJob.status
    monkeypatch.setattr(BatchJob, "status", lambda job: answering.wait(30) and status(job))
    assert describe_kept() == []
    answering.set()
    eventually(lambda: [each["state"] for each in describe_kept()] == ["Slurm job 7 is still pending"])


def test_a_page_that_looks_only_once_finds_a_kept_job(job):
    assert [each["name"] for each in describe_kept(may_block=True)] == [job.name]
    eventually(lambda: describe_kept()[0]["state"])  # its thread must not outlast the stand-ins


def test_a_job_that_was_given_back_is_not_listed_as_cancelled():
    cluster = Cluster()
    with pytest.raises(StartError, match="job 7 is held"):
        cluster.execute(StartRanks(SETTINGS, take_back=True))
    cluster.stop()
    assert [str(entry.state()) for entry in listing.entries()] == ["ended (it was given back)"]


def test_a_bare_restart_waits_for_the_kept_job(job, launches):
    with pytest.raises(StartError):
        Cluster().execute(RestartRanks(take_back=True))
    _, settings, _, head, *_ = launches.call_args.args
    assert settings == SETTINGS and head.job.folder == job.folder


def test_a_bare_restart_after_a_failed_start_uses_the_job_and_not_the_login_node(launches):
    cluster = Cluster()
    with pytest.raises(StartError):
        cluster.execute(StartRanks(SETTINGS, take_back=True))
    with pytest.raises(StartError):
        cluster.execute(RestartRanks(take_back=True))
    first, second = (call.args[3] for call in launches.call_args_list)
    assert first.job and second is first


def test_a_second_stop_does_not_leave_the_job_in_the_queue(monkeypatch, tmp_path):
    def stop_twice(held, show):
        status = BatchJob.status

        def slow_status(job):
            monkeypatch.setattr(BatchJob, "status", status)
            raise KeyboardInterrupt

        monkeypatch.setattr(BatchJob, "status", slow_status)
        raise KeyboardInterrupt

    monkeypatch.setattr(HeldJob, "wait", stop_twice)
    with pytest.raises(KeyboardInterrupt):
        Cluster().execute(StartRanks(SETTINGS, take_back=True))
    assert (tmp_path / "cancelled").exists()


@pytest.fixture
def pbs(site):
    (site.folder / "bin" / "sbatch").unlink()
    return Server.install(site)


def hold_a_job(pbs, flags):
    nodes = Nodes()
    nodes.renew(settings_of(flags))
    pbs.start(nodes.held.job.job_id)
    return nodes


def settings_of(flags):
    return arguments.settings_from(arguments.cluster_parser().read(f"start {flags}"))


def test_a_restart_in_a_queue_for_one_job_gives_the_old_job_back_first(pbs):
    nodes = hold_a_job(pbs, "--time 1h --queue single")
    states_when_vacated = []
    nodes.renew(settings_of("--time 2h --queue single"), lambda: states_when_vacated.append(pbs.jobs()[1]))
    assert [job["state"] for job in states_when_vacated] == ["R"] and nodes.held.job.job_id == "2.pbs"
    assert [job["state"] for job in pbs.jobs().values()] == ["F", "Q"]


def test_a_restart_keeps_its_job_if_another_job_fills_the_new_queue(pbs):
    nodes = hold_a_job(pbs, "--time 1h --queue work")
    hold_a_job(pbs, "--time 1h --queue single")
    vacate = Mock()
    with pytest.raises(UsageError, match="as many jobs as that queue allows"):
        nodes.renew(settings_of("--time 2h --queue single"), vacate)
    assert not vacate.called and nodes.held.job.job_id == "1.pbs" and pbs.jobs()[1]["state"] == "R"
