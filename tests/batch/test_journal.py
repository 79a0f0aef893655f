"""No way to the ranks escapes the journal. No ranks run here: an inner wrapper stands for them."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ezpz_nb.batch import journal
from ezpz_nb.batch.job_rules import JobRules
from ezpz_nb.batch.resuming import Resumer
from ezpz_nb.notebook.magics import EzpzMagics
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session import arguments, operations
from ezpz_nb.session.cluster import Cluster
from tests.batch import notebooks

READ_ONLY = {"profile", "status", "world_size"}
# For each other method that takes any, the arguments to call it with.
ARGUMENTS = {
    "debug": [0],
    "execute": [operations.WaitForCell()],
    "inspect": ["x"],
    "pull": ["x"],
    "pull_all": ["x"],
    "run": ["x"],
}
MAGIC_LINES = {
    "ezpz_cluster": [action for action in arguments.ACTIONS if action not in ("status", "doctor")],
    "distributed": ["x"],
    "ezpz_resume": [""],
    "ezpz_push": ["x"],
    "ezpz_pull": ["x"],
    "ezpz_whos": [""],
    "ezpz_inspect": ["x"],
    "ezpz_metrics": [""],
    "ezpz_debug": ["0"],
}
READ_ONLY_MAGICS = {"ezpz_profile", "ezpz_auto"}


class Executed(Exception):
    pass


@pytest.fixture
def sealed(monkeypatch):
    """A Cluster that has no session to act on, and that raises Executed from `execute`."""

    def execute(self, operation):
        if isinstance(operation, operations.ReadSettings):
            return None
        raise Executed

    cluster = Cluster()
    del cluster.session
    monkeypatch.setattr(Cluster, "execute", execute)
    return cluster


@pytest.mark.parametrize("name", sorted({name for name in vars(Cluster) if name[0] != "_"} - READ_ONLY))
def test_every_method_that_is_not_read_only_goes_through_execute(sealed, name):
    with pytest.raises(Executed):
        getattr(sealed, name)(*ARGUMENTS.get(name, []))


def test_every_magic_that_is_not_read_only_goes_through_execute(sealed):
    shell = MagicMock(InteractiveShell, user_ns={"x": 1}, configurables=[], config=Config())
    shell.configure_mock(var_expand=lambda line, depth: line, input_transformers_cleanup=[])
    magics = EzpzMagics(shell, sealed)
    assert set(magics.magics["line"]) == set(MAGIC_LINES) | READ_ONLY_MAGICS
    for name, lines in MAGIC_LINES.items():
        for line in lines:
            with pytest.raises(Executed):
                getattr(magics, name)(line)


def test_the_journal_knows_every_operation():
    classes = {each for _, each in inspect.getmembers(operations, inspect.isclass)}
    declared = {each for each in classes if issubclass(each, operations.Operation)} - {operations.Operation}
    assert declared == set(journal.RECORDED) | journal.NOT_RECORDED
    assert not set(journal.RECORDED) & journal.NOT_RECORDED


@pytest.fixture
def submission(queue):
    return queue.submit(notebooks.write(Path("a.ipynb"), ["pass"]), "--time", 5, "--requeue", 1)


def resuming_cluster(submission, namespace, ranks):
    cluster = Cluster()
    resumer = Resumer(cluster, JobRules(cluster, submission), submission, namespace)
    cluster.wrappers = [resumer, lambda proceed, operation: ranks(operation)]
    return cluster, resumer


@dataclass(frozen=True)
class Novel(operations.Operation):
    pass


class NovelLogs(operations.ReadLogs):
    pass


@pytest.mark.parametrize("operation", [Novel(), NovelLogs()])
def test_an_operation_that_the_journal_does_not_know_is_refused(submission, operation):
    reached = []
    cluster, _ = resuming_cluster(submission, {}, reached.append)
    with pytest.raises(UsageError, match=type(operation).__name__):
        cluster.execute(operation)
    assert reached == []


def test_the_next_job_is_answered_from_the_journal(submission, monkeypatch):
    def ask(cluster, namespace):
        cluster.push(x=1)
        cluster.execute(operations.PullVariables(["y"], [0], "2 * x", into=namespace))
        return cluster.pull("x"), cluster.metrics(), namespace["y"]

    def ranks(operation):
        if isinstance(operation, operations.PullVariables) and operation.into is not None:
            operation.into["y"] = 2
        return {operations.PullVariables: [{"x": 1}], operations.ReadMetrics: "table"}.get(type(operation))

    namespace = {}
    cluster, resumer = resuming_cluster(submission, namespace, ranks)
    assert ask(cluster, namespace) == (1, "table", 2)
    calls = resumer._journal.calls
    assert [call.what for call in calls] == [
        "%ezpz_push x",
        "%ezpz_pull 2 * x as y",
        "%ezpz_pull x",
        "%ezpz_metrics",
    ]

    monkeypatch.setattr(journal, "resume_points", lambda _: [journal.ResumePoint("unread", calls, None)])
    namespace, reached = {}, []
    cluster, _ = resuming_cluster(submission, namespace, reached.append)
    assert ask(cluster, namespace) == (1, "table", 2)
    assert reached == []


def test_wrappers_are_called_from_the_first_to_the_last():
    cluster = Cluster()
    cluster.wrappers.append(lambda proceed, operation: ["outer", *proceed(operation)])
    cluster.wrappers.append(lambda proceed, operation: ["inner", proceed(operation)])
    assert cluster.execute(operations.TakeBackgroundFailure()) == ["outer", "inner", None]
