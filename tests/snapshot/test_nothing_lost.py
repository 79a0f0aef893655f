"""No command that replaces variables or ranks loses work, or leaves the ranks apart."""

import re
import time

import pytest

import ezpz_nb
from tests.notebook.helpers import CLUSTER, by_rank, eventually, fails_on_ranks, on_ranks
from tests.snapshot.test_cluster import KILL, lab, saved  # noqa: F401
from tests.support import odd_values

# ruff: noqa: F811

pytestmark = pytest.mark.restarts


def test_an_odd_variable_costs_only_itself(lab, tmp_path):
    on_ranks(lab, odd_values.SOURCE)
    lab.run("table = %ezpz_whos")
    verdicts = lab.value("dict(zip(table.name, table.across_ranks))")
    assert verdicts["ordinary"] == verdicts["model"] == "same" and {"jagged", "touchy"} <= verdicts.keys()
    unsaved = re.findall(r"(?m)^  `(\w+)`", lab.run("%ezpz_cluster save").text)
    assert "exiting" in unsaved and not {"nested", "jagged", "in_a_dict", "model"} & {*unsaved}
    assert {"ordinary", "in_a_dict.plain"} <= ezpz_nb.read_snapshot(saved(tmp_path)[0].path).keys()
    lab.run("%ezpz_cluster restart\n%ezpz_cluster restore")
    lengths = "[len(part) for each in (nested, jagged) for part in each.unbind()]"
    assert by_rank(lab, f"(ordinary.tolist(), {lengths})") == [([0, 1, 2], [3, 2, 3, 2])] * 2


def test_a_restart_that_would_lose_tensors_is_refused(lab, tmp_path):
    code = """file = open(os.devnull); batches = iter(torch.utils.data.DataLoader(torch.ones(4)))
each_weight = model.parameters(); best = (lambda kept, own: lambda: (kept, own))(torch.ones(2), file)
head = nn.Linear(2, 2); head_optimizer = torch.optim.SGD(head.parameters(), 1); head.log = file if rank else None
head.rows = (row for row in [torch.ones(2)]) if rank else None"""
    on_ranks(lab, code)
    before = by_rank(lab, "os.getpid()")
    error = lab.fail("%ezpz_cluster restart --keep-variables").error
    assert re.findall(r"(?m)^  (.*?):", error) == ["`best`", "`head.rows` on rank 1"]
    assert by_rank(lab, "os.getpid()") == before and not saved(tmp_path)
    on_ranks(lab, "del best, head.rows")
    said = lab.run("%ezpz_cluster restart --keep-variables").text
    assert "back, except" in said and re.findall(r"(?m)^  `([\w.]+)`", said) == [
        "file",
        "each_weight",
        "head.log",
    ]
    assert by_rank(lab, "head_optimizer.param_groups[0]['params'][0] is head.weight") == [True, True]
    assert "`head.log` is only a stand-in" in fails_on_ranks(lab, "rank and head.log.read()").error


def test_a_restore_happens_on_all_ranks_or_on_none(lab, tmp_path):
    code = """class Part:
    size = 1
    def __setstate__(self, state): open(state["path"]).close()
model.module.part = Part(); model.module.part.path = f"part{rank}"; open(f"part{rank}", "w").close()"""
    on_ranks(lab, code)
    lab.run("%ezpz_cluster save")
    state = "(weights(), schedule.last_epoch, mine, Part.size)"
    on_ranks(lab, "train(2); mine += '!'; Part.size = 2")
    before = by_rank(lab, state)
    (tmp_path / "part1").rename(tmp_path / "aside")
    assert "`model` on rank 1: FileNotFoundError" in lab.fail("%ezpz_cluster restore").error
    assert by_rank(lab, state) == before
    on_ranks(lab, "del model, opt, schedule")
    assert "none of them has got `model`, `opt`, `schedule`" in lab.run("%ezpz_cluster restore").text
    assert by_rank(lab, "('model' in globals(), mine, Part.size)") == [
        (False, f"part-{r}", 1) for r in (0, 1)
    ]


def test_a_restore_frees_what_it_replaces(lab):
    code = """import weakref
b = ezpz.get_backend("fsdp"); sharded, _ = b.wrap(nn.Linear(4, 4), lambda p: torch.optim.Adam(p))
b.backward(sharded(torch.ones(4)).sum()); b.step()
def note(): os.old = [weakref.ref(each) for each in (model, opt, b, sharded, *model.parameters(), *sharded.parameters())]"""
    on_ranks(lab, code)
    lab.run("%ezpz_cluster save")
    for last_cell in ("note(); model", "note(); (lambda own: 1 / 0)(model)"):
        lab.run(f"%%distributed\n{last_cell}", check=False)
        lab.run("%ezpz_cluster restore")
        assert by_rank(lab, "[type(each()).__name__ for each in os.old if each() is not None]") == [[], []]


def test_a_dead_rank_gets_its_variables_from_the_snapshot_that_was_restored(lab):
    lab.run("%ezpz_cluster save first\n%ezpz_cluster restore first")
    on_ranks(lab, "mine = 'abandoned'")
    lab.run("%ezpz_cluster save\n%ezpz_cluster restore first")
    assert (
        "back to the snapshot first ("
        in fails_on_ranks(lab, f"train(1); rank and {KILL}; dist.barrier()").error
    )
    assert "the only copy" in lab.fail("%ezpz_cluster save first").error
    lab.run("%ezpz_cluster restart --keep-variables")
    assert by_rank(lab, "(mine, schedule.last_epoch)") == [("part-0", 4), ("part-1", 4)]


def test_what_the_survivors_hold_is_saved_before_all_go_back(lab, tmp_path):
    code = """from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
shards = distribute_tensor(torch.arange(4.0), init_device_mesh(device.type, (2,)), [Shard(0)])"""
    on_ranks(lab, code)
    lab.run("%ezpz_cluster save")
    fails_on_ranks(
        lab, f"train(2); results = {{'best': torch.ones(1), 'name': 'b'}}; rank and {KILL}; dist.barrier()"
    )
    assert "step 3), taken" in lab.value(f"{CLUSTER}.status().going_back")
    said = lab.run("%ezpz_cluster restart --keep-variables").text
    whole, survivors = saved(tmp_path)
    assert said.index(survivors.path.name) < said.index("Cluster ready")
    tensors = ezpz_nb.read_snapshot(survivors.path)
    assert tensors["results.best"] == 1 and survivors.step == 5
    with pytest.raises(ezpz_nb.UsageError, match="Some shards"):
        tensors["shards"]
    assert lab.value(f"{CLUSTER}.restore().files") == whole.files
    assert "`shards` would stay" in lab.fail(f"%ezpz_cluster restore {survivors.path}").error
    lab.run(f"%distributed del shards\n%ezpz_cluster restore {survivors.path}")
    on_ranks(lab, "assert results['name'] == 'b' and 'shards' not in globals()", "--ranks 0")


def test_a_bare_restore_takes_this_notebooks_latest_in_a_new_kernel_too(new_kernel, tmp_path):
    def notebook(name):
        kernel = new_kernel(env={"JPY_SESSION_NAME": str(tmp_path / name)})
        kernel.run("%ezpz_cluster start -n 1")
        return kernel

    notebook("a.ipynb").run(
        "%distributed day = 1\n%ezpz_cluster save\n%distributed day = 2\n%ezpz_cluster save evening"
    )
    other = notebook("b.ipynb")
    assert "is of a.ipynb: %ezpz_cluster restore evening" in other.fail("%ezpz_cluster restore").error
    other.run("%distributed day = 3\n%ezpz_cluster save")
    tomorrow = notebook("a.ipynb")
    rows = tomorrow.run("%ezpz_cluster snapshots").text.splitlines()[1:]
    assert [re.split("  +", row)[1] for row in rows] == ["this notebook", "this notebook", "b.ipynb"]
    tomorrow.run("%ezpz_cluster restore")
    assert by_rank(tomorrow, "day") == [2]


def test_a_restart_changes_only_the_flags_that_it_is_given(lab):
    found = "(world_size, os.environ.get('A'), os.environ.get('B'), ezpz.tp.get_tensor_parallel_world_size())"
    lab.run("%ezpz_cluster restart --keep-variables --tp 2 --env A=1")
    assert by_rank(lab, found) == [(2, "1", None, 2)] * 2
    lab.run("%ezpz_cluster restart --keep-variables --tp 1 --env B=2")
    assert by_rank(lab, found) == [(2, "1", "2", 1)] * 2


def test_a_failed_save_ahead_of_the_jobs_end_is_tried_again(lab, tmp_path):
    lab.run("%ezpz_cluster restart --keep-variables")  # so that its one such save is still to come
    code = f"""snapshots, errors = {CLUSTER}.session.snapshots, [OSError("the disk is full"), KeyError("unexpected")]
def take(*arguments, **options):
    if errors: raise errors.pop()
    del snapshots.take
    return snapshots.take(*arguments, **options)
snapshots.take, ranks = take, {CLUSTER}.session.ranks
ranks.owner.call(lambda: ranks.change.job_end_found({time.time()}))"""
    lab.run(code)
    eventually(lambda: saved(tmp_path))
    assert [each.reason for each in saved(tmp_path)] == ["job end"]
    assert "tried again. KeyError: 'unexpected'" in lab.run("%ezpz_cluster logs").text
