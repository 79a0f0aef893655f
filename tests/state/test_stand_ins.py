"""An attribute that cannot be pickled costs that attribute, and not its owner."""

import re

import pytest
import torch

from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot.variables import NamespacePickler
from ezpz_nb.state.stand_ins import StandIn
from tests.snapshot.test_variables import run
from tests.state.moving import moved_twice, pushed  # noqa: F401

# ruff: noqa: F811

OWNERS = """
import argparse, concurrent.futures, csv, os, socket, sqlite3, threading, types
class Job:
    def note(self, line):
        if self.log: self.log.write(line)
class Slotted: __slots__ = ("size", "rows")
def opened(): return open(os.devnull, "w")
def lines(): yield from "abc"
net = torch.nn.Sequential(torch.nn.Linear(2, 2)); job = Job(); job.net, job.step, job.log = net, 7, None
"""


def pickled(source):
    namespace = run(OWNERS + source)
    pickler = NamespacePickler(namespace, {}, lambda _: True)
    pickler.pickle_all({name: each for name, each in namespace.items() if not name.startswith("__")})
    return pickler


CASES = {
    "job.log = opened()": ["job.log"],
    "net[0].lines = lines()": ["net.0.lines"],
    "net[0].weight.source = lines()": ["net.0._parameters.weight.source"],
    "job.db = sqlite3.connect(':memory:'); job.peer = socket.socket()": ["job.db", "job.peer"],
    "job.files = {'a': [1, opened(), opened()]}": ["job.files.a.1", "job.files.a.2"],
    "job.table = csv.DictWriter(opened(), ['loss'])": ["job.table"],
    "job.pool = concurrent.futures.ThreadPoolExecutor()": ["job.pool"],
    "job.worker = threading.Thread(target=net.forward)": ["job.worker"],
    "job.rows = lines(); job.numbered = enumerate(job.rows)": ["job.rows", "job.numbered"],
    "job.log = opened(); job.write = job.log.write": ["job.log", "job.write"],
    "job.batches = iter(torch.utils.data.DataLoader(torch.ones(4)))": ["job.batches"],
    "job.part = Slotted(); job.part.rows = lines()": ["job.part.rows"],
    "job.log = opened(); job.again = job; jobs = [job, Job()]; jobs[1].log = job.log": [
        "job.log",
        "jobs.1.log",
    ],
    "options = argparse.Namespace(rate=0.1, out=opened())": ["options.out"],
    "Job.shared = lines()": ["Job.shared"],
}


@pytest.mark.parametrize("source", CASES)
def test_a_snapshot_names_what_it_leaves_out(source):
    pickler = pickled(source)
    assert (list(pickler.left_out), pickler.failed) == (CASES[source], {})
    assert not any(id(each) in pickler.references for _, each in pickler.left_out.values())


@pytest.mark.parametrize("source", CASES)
def test_the_owner_arrives_with_all_else(moved_twice, source):
    old = run(OWNERS + source)
    new = moved_twice(old)
    assert new["job"].step == 7 and new["job"].net is new["net"]
    assert torch.equal(new["net"](torch.ones(2)), old["net"](torch.ones(2)))


def test_a_stand_in_says_what_it_was_however_it_is_used(moved_twice):
    new = moved_twice(run(OWNERS + "job.log = opened(); net.lines = lines()"))
    assert repr(new["net"].lines) == "<stand-in for the generator that was `net.lines`: make it again>"
    with pytest.raises(RuntimeError, match="`job.log` is only a stand-in. Its TextIOWrapper .* assign it"):
        new["job"].note("lost")
    for use in (
        "next(x)",
        "list(x)",
        "x()",
        "x[0]",
        "len(x)",
        "x.a = 1",
        "with x: pass",
        "hasattr(x, 'send')",
    ):
        with pytest.raises(
            RuntimeError, match="`net.lines`.*(cannot pickle 'generator'|the generator lines)"
        ):
            exec(use, {"x": new["net"].lines})
    run("net.lines = lines(); assert next(net.lines) == 'a'", new)


@pytest.mark.parametrize(
    "value",
    [
        "opened()",
        "[job, lines()]",
        "{'net': net, 'rows': lines()}",
        "csv.DictWriter(opened(), [])",
        "job.log",
    ],
)
def test_a_variable_that_has_no_owner_around_it_is_refused(value):
    source = f"job.log = opened(); bad = {value}"
    pickler = pickled(source)
    assert (list(pickler.failed), list(pickler.left_out)) == (["bad"], ["job.log"])
    with pytest.raises(UsageError, match="`bad` cannot be sent"):
        pushed(run(OWNERS + source), ["job", "bad"])


def test_a_hook_stays_and_only_its_file_is_left_out(moved_twice):
    source = "net.register_forward_hook((lambda log: lambda *_: log.write('ran') and None)(opened()));"
    with pytest.raises(RuntimeError, match="stand-in. Its TextIOWrapper"):
        moved_twice(run(OWNERS + source))["net"](torch.ones(2))


@pytest.mark.parametrize(
    "source, reason",
    [
        ("net.register_forward_hook(lines().send);", "its hook net._forward_hooks"),
        ("class Odd(torch.nn.Module):\n    def __getstate__(self): 1 / 0\nnet.append(Odd());", "division"),
        ("class Odd(torch.Tensor):\n    def __reduce_ex__(self, _): 1 / 0\nnet.odd = Odd([1.]);", "division"),
    ],
)
def test_a_hook_a_submodule_or_a_tensor_is_never_left_out(source, reason):
    pickler = pickled(source)
    assert reason in pickler.failed["net"] and "job" in pickler.failed and not pickler.left_out
    with pytest.raises(UsageError, match=f"`net` cannot be sent.*{reason}"):
        pushed(run(OWNERS + source), ["net"])


def test_a_push_names_the_attributes_also_of_a_global_that_comes_along():
    old = run(OWNERS + "job.files = [opened() for _ in range(9)]\ndef step(): return job.step")
    new, (notice,) = pushed(old, ["step"])
    assert new["step"]() == 7 and type(new["job"].files[8]) is StandIn
    assert re.match(r"Not sent: `job.files.0` \(Cannot pickle files.* and 3 more\. A stand-in", notice)


def test_a_progress_bar_goes_on_counting(moved_twice, capsys):
    pytest.importorskip("tqdm")
    old = run(OWNERS + "import tqdm; job.bar = tqdm.tqdm(total=9, desc='epoch'); job.bar.update(4);")
    bar = moved_twice(old)["job"].bar
    bar.update(2)
    capsys.readouterr()
    bar.refresh()
    assert re.search("epoch.* 6/9", capsys.readouterr().err)
    bar.close(), old["job"].bar.close()
