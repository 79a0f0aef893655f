"""Every kind of model and trainer goes through an error, Stop, pull, push, inspection, a save and a restore.

After each, its weights are those that one process has after as many steps.
"""

from pathlib import Path

import pytest
import torch

import ezpz_nb
from ezpz_nb.state.stored_names import STABLE
from tests.frameworks import kinds, toy  # noqa: F401  # importing the toys adds them to KINDS
from tests.notebook.helpers import begin, by_rank, fails_on_ranks, on_ranks, stop

pytestmark = [pytest.mark.faults, pytest.mark.restarts, pytest.mark.timeout(300)]
every_kind = pytest.mark.parametrize("kind", kinds.KINDS)
IMPORTS = f"import sys, torch; sys.path.append({str(Path(__file__).parents[2])!r})\nfrom tests.frameworks import kinds, toy"


class Lab:
    """Two ranks, which have a variable for each kind, and the number of steps that each has taken."""

    def __init__(self, kernel):
        self.kernel, self.steps = kernel, dict.fromkeys(kinds.KINDS, 0)
        kernel.run(f"{IMPORTS}\n%ezpz_cluster start -n 2")
        on_ranks(kernel, IMPORTS)
        for kind in kinds.KINDS:
            on_ranks(kernel, f"{kind} = kinds.KINDS[{kind!r}]()")
            self.step(kind)

    def step(self, kind):
        on_ranks(self.kernel, f"{kind}.step()")
        self.steps[kind] += 1

    def expected(self, kind):
        reference = kinds.Plain()
        for _ in range(self.steps[kind]):
            reference.step()
        return reference.model

    def check(self, kind, weights):
        torch.testing.assert_close(weights, self.expected(kind).state_dict())

    def pull(self, kind):
        """The stages of a pipeline each have some of the weights."""
        self.kernel.run(f"%ezpz_pull {kinds.KINDS[kind].pulled.format(kind)} as pulled --all")
        listed = "{name: p.tolist() for each in pulled for name, p in (each if type(each) is dict else each.state_dict()).items()}"
        return {name: torch.tensor(values) for name, values in self.kernel.value(listed).items()}

    def check_that_it_trains_on(self, kind):
        self.step(kind)
        self.check(kind, self.pull(kind))


@pytest.fixture(scope="module")
def lab(own_kernel):
    return Lab(own_kernel)


@every_kind
def test_it_trains_on_after_an_error_on_one_rank(lab, kind):
    failed = fails_on_ranks(lab.kernel, f"kinds.fault = 'error' if rank == 1 else None; {kind}.step()")
    assert failed.reply["ename"] == "CellError" and "on purpose" in failed.error
    lab.check_that_it_trains_on(kind)


@every_kind
def test_it_trains_on_after_stop(lab, kind):
    cell = begin(lab.kernel, f"kinds.fault = 'hang' if rank == 1 else None; {kind}.step()")
    lab.kernel.wait_for_text(cell, "hanging")
    stop(lab.kernel, cell)
    lab.check_that_it_trains_on(kind)


@every_kind
def test_what_is_pulled_is_plain_and_can_be_pushed_back(lab, kind):
    lab.check(kind, lab.pull(kind))
    lab.kernel.run("""plain = kinds.network()
for each in pulled:
    if type(each) is dict:
        plain.load_state_dict(each)
    else:
        assert type(each) is torch.nn.Sequential
        for name, layer in each.named_children():
            plain[int(name)] = layer
%ezpz_push plain""")
    outputs = torch.tensor(by_rank(lab.kernel, "plain(kinds.batch()).tolist()"))
    torch.testing.assert_close(outputs, lab.expected(kind)(kinds.batch()).expand(2, -1, -1))


@every_kind
def test_inspection_shows_the_whole_parameters_and_no_difference(lab, kind):
    lab.kernel.run(f"view = %ezpz_inspect {kind}.model")
    rows = lab.kernel.value(
        "{name: [*shape, norm] for name, shape, norm in view.table[['name', 'shape', 'norm']].values.tolist()}"
    )
    expected = {
        name: [*each.shape, each.norm().item()] for name, each in lab.expected(kind).named_parameters()
    }
    assert rows == {name: pytest.approx(row, rel=1e-4) for name, row in expected.items()}
    on_ranks(lab.kernel, f"model = {kind}.model")
    lab.kernel.run("table = %ezpz_whos model")
    assert lab.kernel.value("table.across_ranks[0]") in ("same", "sharded")


def test_a_toy_replica_that_is_a_step_behind_is_given_a_copy(lab):
    code = """toy_model, optimizer = CopiedToy.model, CopiedToy.optimizer
optimizer.zero_grad(); kinds.loss_of(toy_model(kinds.batch())).backward()
assert rank == 0
optimizer.step()"""
    fails_on_ranks(lab.kernel, code)
    lab.steps["CopiedToy"] += 1
    lab.check_that_it_trains_on("CopiedToy")


@pytest.fixture(scope="module")
def snapshot(lab, tmp_path_factory):
    """Its path and the steps in it. New ranks have restored it."""
    path = tmp_path_factory.mktemp("conformance") / "snapshot"
    # Ranks that are not forked share no addresses and no hash seed with those that saved, or with each other.
    lab.kernel.run(f"%ezpz_cluster save {path}\n%ezpz_cluster restart --no-fork", timeout=240)
    on_ranks(
        lab.kernel,
        "from unittest import mock; from ezpz_nb.state import pickling\npickling.name_today = mock.Mock(wraps=pickling.name_today)",
    )
    lab.kernel.run(f"%ezpz_cluster restore {path}", timeout=240)
    return path, {kind: lab.expected(kind).state_dict() for kind in kinds.KINDS}


@every_kind
def test_a_snapshot_has_its_whole_weights_by_name(snapshot, kind):
    path, expected = snapshot
    weights, prefix = {}, f"{kind}.model."
    for rank in range(2):
        tensors = ezpz_nb.read_snapshot(path, rank)
        weights.update(
            {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
        )
    torch.testing.assert_close(weights, expected[kind])


@every_kind
def test_new_ranks_train_it_on_and_recover_it(lab, snapshot, kind):
    lab.check_that_it_trains_on(kind)
    fails_on_ranks(lab.kernel, f"kinds.fault = 'error' if rank == 1 else None; {kind}.step()")
    lab.check_that_it_trains_on(kind)


def test_the_pickles_name_only_what_is_listed_as_stable(lab, snapshot):
    names = by_rank(lab.kernel, "sorted({call.args for call in pickling.name_today.call_args_list})")[0]
    ours = [(module, name) for module, name in names if module.startswith("ezpz_nb")]
    assert ("ezpz_nb.state.rebuilding", "tensor") in ours
    assert [each for each in ours if each[0] not in STABLE and ":".join(each) not in STABLE] == []
