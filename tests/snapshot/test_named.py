"""What a snapshot stores by name, and reading any part of it, in this process."""

import collections
import json
import math
import pathlib
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ezpz_nb
from ezpz_nb.snapshot import blobs, folders, plain
from ezpz_nb.snapshot.named import SavedTensors
from ezpz_nb.snapshot.outlines import outline
from ezpz_nb.snapshot.watching import Watch
from tests.snapshot.test_variables import one_rank, run, save  # noqa: F401

HOLDERS = """
import functools, types
def make():
    net = torch.nn.Linear(2, 1); opt = torch.optim.Adam(net.parameters())
    net(torch.ones(2)).sum().backward(); opt.step()
    return net, opt
def closing(net, opt):
    return lambda: (net, opt)
def batches(net):
    yield net
class Slotted:
    __slots__ = ('net',)
step, paused, bound = closing(*make()), batches(make()[0]), functools.partial(print, make()[0])
slotted = Slotted(); slotted.net = make()[0]
deep = [[[[[[[types.SimpleNamespace(_own=make()[0])]]]]]]]
class Outer(torch.nn.Linear):
    pass
model = Outer(2, 1); model.opt = torch.optim.SGD(model.parameters(), 1, momentum=1)
model(torch.ones(2)).sum().backward(); model.opt.step()
same, count, settings = model, 7, {'lr': 0.1, 'betas': (0.9, 0.99)}
"""


def test_models_and_optimizers_have_names_wherever_they_are(tmp_path):
    namespace = run(HOLDERS)
    assert "paused" in save(namespace, tmp_path / "s")
    found = ezpz_nb.read_snapshot(tmp_path / "s")
    net, opt = namespace["step"]()
    assert torch.equal(found["step.net.weight"], net.weight)
    assert torch.equal(found["step.opt.state.0.exp_avg"], opt.state[net.weight]["exp_avg"])
    assert torch.equal(found["paused.net.weight"], next(namespace["paused"]).weight)
    names = ["bound.args.0.bias", "slotted.net.bias", "deep.0.0.0.0.0.0.0._own.bias", "same.bias"]
    assert set(found) >= {*names, "vars(model).opt.state.0.momentum_buffer"}
    assert [name for name in found if name.startswith("model.")] == ["model.weight", "model.bias"]
    assert found["count"] == 7 and found.plain["settings"] == namespace["settings"]
    assert all(map(torch.is_tensor, found.values()))


def test_the_pickle_and_the_name_share_their_bytes(tmp_path):
    save(run("a = torch.nn.Linear(512, 512); b = [a]"), tmp_path / "s")
    assert folders.read(tmp_path / "s").size < 1.1 * 4 * 512 * 512


def sharded_snapshot(folder, whole, blocks, flat):
    """Write one tensor as ranks would that hold these blocks of it."""
    (folder / "files").mkdir(exist_ok=True)
    for rank, block in enumerate(blocks):
        local = (whole.flatten() if flat else whole)[tuple(slice(*each) for each in block)].clone()
        with open(folder / "files" / folders.data_file(rank), "wb") as file:
            key, pieces = blobs.hash_of(local.untyped_storage(), file.write)
        entry = {
            "storage": 0,
            "dtype": "float32",
            "offset": 0,
            "shape": local.shape,
            "stride": local.stride(),
        }
        entry.update(whole=whole.shape, at=[start for start, _ in block], team=[*range(len(blocks))])
        index = {"tensors": {"w": {**entry, "flat": True} if flat else entry}, "storages": {0: [key, "cpu"]}}
        index["places"] = {key: [rank, 0, local.untyped_storage().nbytes(), key, pieces]}
        (folder / "files" / folders.index_file(rank)).write_text(json.dumps(index))
    return folders.Snapshot(folder, 0, len(blocks), None, "save", "c", "2", "3", "files", {})


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 5), max_size=3), st.booleans(), st.booleans(), st.randoms(use_true_random=False)
)
def test_any_part_is_read_from_any_sharding(tmp_path_factory, shape, was_flat, is_flat, draw):
    whole = torch.arange(float(math.prod(shape))).view(shape)
    blocks = [()]
    for size in [whole.numel()] if was_flat else shape:
        cuts = sorted([0, size, *(draw.randint(0, size) for _ in range(draw.randrange(3)))])
        blocks = [(*block, each) for block in blocks for each in zip(cuts, cuts[1:])]
    blocks *= draw.choice((1, 2))  # replicas
    saved = SavedTensors(sharded_snapshot(tmp_path_factory.mktemp("parts"), whole, blocks, was_flat))
    source = whole.flatten() if is_flat else whole
    wanted = tuple(tuple(sorted(draw.randint(0, size) for _ in range(2))) for size in source.shape)
    found = saved.read("w", draw.randrange(len(blocks)), wanted, is_flat)
    assert torch.equal(found, source[tuple(slice(*each) for each in wanted)])


def test_a_rank_reads_little_more_than_its_own_part(tmp_path):
    whole, sizes = torch.rand(4096, 1024), []
    snapshot = sharded_snapshot(tmp_path, whole, [((0, 2048), (0, 1024)), ((2048, 4096), (0, 1024))], False)
    (tmp_path / "files" / folders.index_file(0)).unlink()
    part = SavedTensors(snapshot, sizes.append).read("w", 1, ((2300, 2800), (0, 1024)))
    assert torch.equal(part, whole[2300:2800]) and sum(sizes) <= part.nbytes + (2 << 20)


@pytest.mark.parametrize(
    "value",
    [
        *(
            None,
            True,
            10**5000,
            -0.0,
            math.inf,
            1j,
            "é\ud800",
            [(), {1: {"tensor": "x"}}],
            {(1, 2): frozenset({3})},
        ),
        *(collections.Counter([1, 1]), collections.deque([1], 5), collections.defaultdict(list, a=[1])),
        *(np.float32(0.1), np.zeros((0, 2), int), torch.bfloat16, torch.Size([2]), pathlib.Path("a")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_plain_value_comes_back_from_json_as_it_was(value):
    back = plain.decode(json.loads(json.dumps(plain.encode(value))))
    assert type(back) is type(value) and (back == value if type(value) is int else repr(back) == repr(value))


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_generator_of_the_users_goes_on_in_place(make):
    old, new = make(1), make(2)
    assert plain.overwrite(new, plain.decode(json.loads(json.dumps(plain.encode(old)))))
    assert new.random() == old.random()


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "[n] * 5000",
            "{str(i): n for i in range(500)}",
            "{n, 'a'}",
            "[{'x': [n]}] * 300_000",
            "'a' * 5000 + str(n)",
        ),
        *(
            "torch.eye(3) * n",
            "torch.eye(3).to_sparse() * n",
            "np.full((3, 3), n).T",
            "np.full(3_000_000, n * 1.0)",
        ),
        *(
            "torch.Generator().manual_seed(n)",
            "np.random.default_rng(n)",
            "random.Random(n)",
            "range(n)",
            "np.float32(n)",
        ),
        *("pathlib.Path(str(n))", "(lambda k: lambda: k)(n)", "lambda k=n: k", "functools.partial(print, n)"),
        *(
            "pd.DataFrame({'a': [1, n]})",
            "collections.Counter([n])",
            "type('A', (), {'k': n})",
            "re.compile(str(n))",
        ),
        "torch.nn.init.constant_((net := torch.nn.Linear(2, 2, bias=False)).weight, n) is None or net",
        "torch.utils.data.DataLoader(torch.utils.data.Subset([1, 2, 3], [n]))",
    ],
)
def test_outlines_are_equal_only_for_equal_values(expression):
    imports = "import collections, functools, pathlib, random, re, numpy as np, pandas as pd"
    one, again, other = (
        outline(run(f"{imports}\nn = {n}\nvalue = {expression}")["value"]) for n in (1, 1, 2)
    )
    assert one.is_complete and one == again and one.entries != other.entries


def test_an_outline_runs_no_code_of_the_users_classes():
    code = """calls = []
class Touchy:
    def __getattr__(self, name): calls.append(name); raise AttributeError(name)
    def __reduce_ex__(self, protocol): calls.append('reduce')
    def __eq__(self, other): calls.append('eq')
    def __len__(self): calls.append('len')
value = [Touchy()]"""
    namespace = run(code)
    assert outline(namespace["value"]).is_complete and namespace["calls"] == []


def test_only_what_changes_after_an_update_counts_as_trained(tmp_path):
    watch, variables = Watch(tmp_path, 0), {"step": 0, "share": 4, "cfg": {"lr": 1, "size": 2}}

    def cell(number, before, after=None):
        watch.begin_cell(f"{before} {after}", "")
        exec(before, {}, variables)
        if after:
            watch.begin_training(variables, number, made_optimizer=False)
            exec(after, {}, variables)
        watch.end_cell(variables, number, made_optimizer=False)

    cell(1, "pass")
    cell(2, "share = 3", "step += 1; cfg['lr'] = 0.5; late = 1")
    cell(3, "share = 2; cfg['size'] = 4")
    assert watch.trained == {"step": {(): True}, "cfg": {(("key", "lr"),): True}, "late": {(): False}}
