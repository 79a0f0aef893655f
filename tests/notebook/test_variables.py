"""%ezpz_push and %ezpz_pull."""

import pytest

from tests.notebook.helpers import assert_collectives_work, by_rank, fails_on_ranks, on_ranks

ZOO = """
import numpy, pandas, torch
def zoo():
    kinds = [k for k in vars(torch).values() if isinstance(k, torch.dtype) and 'qint' not in str(k) and 'quint' not in str(k)]
    items = {str(k): torch.arange(32, dtype=torch.uint8).view(k) for k in kinds}
    base = torch.arange(3_000_000.0)
    items.update(
        empty=torch.ones(0, 3), scalar=torch.tensor(2.5), transposed=torch.arange(6).view(2, 3).T,
        sparse=torch.eye(3).to_sparse(), large=base, slice=base[5:8], grad=torch.ones(2, requires_grad=True) * 2,
        array=numpy.arange(12).reshape(3, 4)[:, ::2], big_array=numpy.arange(1_000_000), blob=b'x' * 5_000_000,
        frame=pandas.DataFrame({'a': [1, 2], 'b': ['x', None]}),
    )
    return items
def same(a, b):
    if not isinstance(a, torch.Tensor):
        return a.equals(b) if hasattr(a, 'equals') else bool(numpy.all(a == b))
    raw = lambda t: t.detach().to_dense().contiguous().view(-1).view(torch.uint8)
    return (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad) and raw(a).equal(raw(b))
def wrong(items):
    return [name for name, value in zoo().items() if not same(items[name], value)]
"""


def test_data_of_every_kind_moves_both_ways(nb):
    nb.run(ZOO + "sent = zoo()\n%ezpz_push sent")
    on_ranks(nb, ZOO + "back = zoo()")
    assert by_rank(nb, "wrong(sent)") == [[], []]
    nb.run("%ezpz_pull back --rank 1")
    assert nb.value("wrong(back)") == [] and nb.value("len(back)") > 25
    nb.run("back['big_array'][0] = 1; back['large'].resize_(4_000_000); sent['large'].resize_(4_000_000);")


def test_a_small_slice_travels_without_its_base_and_tied_weights_stay_tied(nb):
    on_ranks(nb, "piece = torch.zeros(1_000_000)[:2]; w = torch.ones(4); tied = [w, w.view(2, 2)]")
    nb.run("%ezpz_pull piece, tied")
    assert nb.value("piece.untyped_storage().nbytes()") == 8
    assert nb.value("tied[0].data_ptr() == tied[1].data_ptr()")


def test_functions_and_instances_from_cells_move_both_ways(nb):
    nb.run("""
offset = 100
def placed(): return offset + rank
class Counter:
    def __init__(self, n): self.n = n
    def twice(self): return 2 * self.n
counter = Counter(4)
%ezpz_push placed counter""")
    assert by_rank(nb, "(placed(), counter.twice())") == [(100, 8), (101, 8)]
    on_ranks(
        nb,
        "import dataclasses\n@dataclasses.dataclass\nclass Point: x: int\npoint = Point(rank); counter.n += 1",
    )
    nb.run("%ezpz_pull point counter --all")
    assert nb.value("([p.x for p in point], isinstance(counter[1], Counter), counter[1].n)") == (
        [0, 1],
        True,
        5,
    )


WRAPPERS = {
    "ddp": "net = nn.parallel.DistributedDataParallel(net)",
    "fsdp": "from torch.distributed.fsdp import fully_shard; fully_shard(net.a); fully_shard(net)",
    "tp": """from torch.distributed.tensor import parallel as tp
tp.parallelize_module(net, dist.init_device_mesh('cpu', (2,)), {'a': tp.ColwiseParallel(), 'b': tp.RowwiseParallel()})""",
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_model_arrives_whole_and_plain(nb, kind):
    code = f"""from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__(); self.a, self.b = nn.Linear(4, 6), nn.Linear(6, 3)
    def forward(self, x): return self.b(self.a(x).relu())
torch.manual_seed(0); net = Net(); expected = net(torch.ones(2, 4)).tolist()
{WRAPPERS[kind]}
net(torch.ones(2, 4)).sum().backward(); weights = net.state_dict()"""
    on_ranks(nb, code)
    nb.run("%ezpz_pull net expected weights --rank 1\nimport torch")
    assert nb.value("type(net).__name__") == "Net"
    assert nb.value("net(torch.ones(2, 4)).tolist() == expected")
    assert nb.value("{type(p).__name__ for p in net.parameters()}") == {"Parameter"}
    assert nb.value("[tuple(w.shape) for w in weights.values()]") == [(6, 4), (6,), (3, 6), (3,)]
    on_ranks(nb, "net(torch.ones(2, 4)).sum().backward()")


def test_a_shard_that_only_one_rank_has_is_refused(nb):
    code = """from torch.distributed.tensor import Shard, distribute_tensor
shard = distribute_tensor(torch.arange(5.0), dist.init_device_mesh('cpu', (2,)), [Shard(0)])"""
    on_ranks(nb, code)
    nb.run("%ezpz_pull shard")
    assert nb.value("shard.tolist()") == [0, 1, 2, 3, 4]
    on_ranks(nb, "del shard", "--ranks 1")
    assert "On rank 1: There is no variable `shard`" in nb.fail("%ezpz_pull shard").error
    assert_collectives_work(nb)


def test_what_cannot_move_is_named_and_nothing_changes(nb):
    nb.run("fine = 'local'; stream = (n for n in ())")
    on_ranks(nb, "fine = 'remote'; group = dist.group.WORLD")
    assert "`stream` cannot be sent" in nb.fail("%ezpz_push fine stream").error
    assert "`group` cannot be sent" in nb.fail("%ezpz_pull fine group").error
    nb.run("""
def only_on_rank_0():
    import os; assert os.environ['RANK'] == '0', 'not here'
class Picky:
    def __reduce__(self): return only_on_rank_0, ()
picky = Picky()""")
    assert "On rank 1: `picky` cannot be received: not here" in nb.fail("%ezpz_push fine picky").error
    assert (nb.value("fine"), by_rank(nb, "fine")) == ("local", ["remote", "remote"])


def test_an_attribute_that_cannot_move_is_named_and_its_owner_arrives(nb):
    nb.run("import torch; owner = torch.nn.Linear(2, 1); owner.lines = (n for n in ())")
    assert "On ranks 0-1: Not sent: `owner.lines` (cannot pickle" in nb.run("%ezpz_push owner").text
    assert "`owner.lines` is only a stand-in" in fails_on_ranks(nb, "next(owner.lines)").error
    on_ranks(nb, "owner.group = dist.group.WORLD; torch.nn.init.ones_(owner.weight)")
    assert "Not sent: `owner.group` (" in nb.run("%ezpz_pull owner").text
    assert nb.value("owner.weight.tolist()") == [[1, 1]]
    nb.run("del owner\n%distributed del owner")


def test_what_would_not_fit_in_memory_is_refused(nb, tmp_path):
    # A mapping of a sparse file is as large as we like, and takes no memory.
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(1 << 42)
    make = f"import numpy; huge = numpy.asarray(numpy.memmap({str(path)!r}, mode='r'))"
    on_ranks(nb, make)
    assert "`huge` needs 4398.0 GB" in nb.fail("%ezpz_pull huge").error
    assert "`huge` needs 8796.1 GB" in nb.fail(f"{make}\n%ezpz_push huge").error
    nb.run("del huge\n%distributed del huge")
    path.unlink()


def test_a_name_on_the_other_side_gets_a_hint(nb):
    nb.run("local_only = 1")
    on_ranks(nb, "only_there = 1")
    assert "%ezpz_push local_only" in fails_on_ranks(nb, "local_only").error
    assert "%ezpz_pull only_there" in nb.fail("only_there").error
    assert "%ezpz_" not in nb.fail("nowhere").error + fails_on_ranks(nb, "nowhere").error
