"""Reading values and putting the ranks' summaries together, with stand-ins for the ranks."""

import argparse
import asyncio
import collections
import copy
import dataclasses
import enum
import html.parser
import itertools
import json
import logging
import math
import os
import pathlib
import sys
import time
import types

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ezpz_nb.frameworks.dtensor import locate
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.holdings import Holdings
from ezpz_nb.inspection.models import Describer
from ezpz_nb.inspection.variables import Summariser
from ezpz_nb.inspection.watchdog import Watchdog
from ezpz_nb.notebook.frontend.placement import plan_cell
from ezpz_nb.recovery import names
from ezpz_nb.session.arguments import split_pull
from ezpz_nb.session.inspection import models, variables
from ezpz_nb.session.inspection.asking import Answers
from ezpz_nb.session.inspection.differences import find_differences
from ezpz_nb.session.inspection.frame import VariableTable
from ezpz_nb.session.inspection.result import Inspection
from ezpz_nb.views import regions

CPU = torch.device("cpu")
WATCHDOG = Watchdog(CPU, lambda: False)
NASTY = "<script>alert(1)</script>$x$\x1b[31m"


def answers(by_rank):
    return Answers(dict(enumerate(json.loads(json.dumps(by_rank)))), True, [], len(by_rank))


def summariser(namespace):
    return Summariser(namespace, (), Holdings(namespace), WATCHDOG, True)


def summarise(namespace):
    return summariser(namespace).summarise()


def compared(*values):
    ranks = [summariser({"x": each}) for each in values]

    def ask(chosen, paths):
        return {rank: json.loads(json.dumps(ranks[rank].summarise_parts(paths))) for rank in chosen}

    listed = answers([each.summarise() for each in ranks])
    listed.differences.update(find_differences(listed.values, ask))
    (variable,) = variables.compare(listed, []).variables
    return variable


def describe(value):
    return Describer(Holdings({"x": value}), WATCHDOG, True).describe(value, CPU, 10**9)


def inspected(*views):
    return Inspection(models.merge("x", answers(views)))


def tags(markup):
    found, parser = set(), html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(markup)
    return found


@given(
    st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=20),
    st.sampled_from([1e-30, 1.0, 1e30]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_the_norm_is_right_however_large_or_small_the_values(values, scale, dtype):
    tensor = (torch.tensor(values, dtype=torch.float64) * scale).to(dtype)
    _, norm, not_finite = reading.measure(tensor)
    assert norm == pytest.approx(math.hypot(*tensor.tolist()), rel=1e-5, abs=0) and not not_finite


def test_values_are_read_alike_in_any_layout_and_every_one_counts():
    tensor = torch.randn(3, 700, 400, generator=torch.Generator().manual_seed(0))
    digest, norm, _ = reading.measure(tensor)
    assert norm == pytest.approx(float(tensor.double().norm()), rel=1e-6)
    assert reading.digest(tensor.permute(2, 1, 0).contiguous().permute(2, 1, 0)) == digest
    tensor[2, 699, 399], tensor[0, 0, 0] = math.inf, -math.inf
    assert reading.measure(tensor)[1:] == (math.inf, 2) and reading.digest(tensor) != digest
    tensor.untyped_storage().resize_(0)  # as FSDP does, which reading must not have forbidden
    assert compared(tensor, tensor).across_ranks == "not compared"


@given(st.data())
def test_a_shard_is_located_where_torch_chunks_it(data):
    placements = pytest.importorskip("torch.distributed.tensor.placement_types")
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    dims = data.draw(st.lists(st.none() | st.integers(0, len(shape) - 1), min_size=1, max_size=3))
    counts = [data.draw(st.integers(1, 3)) for _ in dims]
    placed = [placements.Replicate() if dim is None else placements.Shard(dim) for dim in dims]
    whole, blocks = torch.arange(math.prod(shape)).view(shape), set()
    for coordinate in itertools.product(*map(range, counts)):
        own = whole
        for dim, count, index in zip(dims, counts, coordinate):
            own = own if dim is None else [*own.chunk(count, dim), *[own.narrow(dim, 0, 0)] * count][index]
        start, size = locate(shape, placed, counts, coordinate)
        blocks.add(block := regions.block({"start": start, "size": size}))
        assert torch.equal(whole[tuple(slice(*ends) for ends in block)], own)
    held = data.draw(st.sets(st.sampled_from(sorted(blocks))))
    covered = torch.zeros(shape)
    for block in (*held, *regions.missing(shape, False, held)):
        covered[tuple(slice(*ends) for ends in block)] += 1
    assert (covered == 1).all()


@dataclasses.dataclass
class Config:
    lr: float
    more: object = None


class Slotted:
    __slots__ = ("a", "unset")

    def __init__(self, a):
        self.a = a


class Touchy(dict):
    def __getattribute__(self, name):
        raise SystemExit

    __repr__ = __iter__ = __len__ = __eq__ = None


Colour = enum.Enum("Colour", "RED BLUE")


def cycle(value):
    items = [value]
    return items.append(items) or items


def linear(value):
    module = torch.nn.Linear(2, 2)
    module.weight.data.fill_(1), module.bias.data.fill_(value)
    return module


def with_attribute(value, n):
    value.n = n
    return value


def counted(n):
    optimizer = torch.optim.SGD([weight := torch.ones(1)], 0.1)
    optimizer.state[weight]["step"] = n
    return optimizer


KINDS = [
    *(float, str, bool, Config, Slotted, cycle, linear),
    lambda n: 10**5000 + n,
    lambda n: [0] * 1000 + [n],
    lambda n: {"a": {"b": (n, None)}},
    lambda n: {f"key {i}": i * n for i in range(100)},
    lambda n: {"x", "y", n},
    lambda n: collections.deque([n]),
    lambda n: Touchy(a=n),
    lambda n: types.SimpleNamespace(path=pathlib.Path(str(n))),
    lambda n: list(Colour)[n],
    lambda n: np.full((300, 300), n).T,
    lambda n: np.array([n, "a"], dtype=object),
    lambda n: np.float32(n),
    lambda n: np.random.default_rng(n),
    lambda n: pd.DataFrame({"a": [1, n]}),
    lambda n: torch.tensor([math.nan, n]),
    lambda n: torch.tensor([n], dtype=torch.bfloat16),
    lambda n: torch.tensor(1j * n),
    lambda n: torch.eye(2).roll(n, 0).to_sparse(),
    lambda n: torch.zeros(2, dtype=[torch.int32, torch.float32][n]),
    lambda n: torch.zeros(6).view([(2, 3), (3, 2)][n]),
    lambda n: torch.Generator().manual_seed(n),
    lambda n: linear(0).train(bool(n)),
    lambda n: torch.optim.SGD(linear(0).parameters(), 0.1 + n),
    lambda n: torch.nn.Sequential(torch.nn.Dropout(n / 2)),
    lambda n: with_attribute(collections.OrderedDict(), n),
    lambda n: with_attribute(type("Rows", (list,), {})(), n),
    lambda n: np.ma.masked_equal([0, 1], n),
    lambda n: linear(n).forward,
    lambda n: [n].append,
    counted,
    lambda n: logging.getLogger(f"logger {n}"),
    lambda n: eval(f"lambda: {n}"),
    lambda n: lambda: n,
]


@pytest.mark.parametrize("make", KINDS, ids=range(len(KINDS)))
def test_equal_values_are_the_same_and_others_differ(make):
    assert compared(make(0), make(0)).across_ranks == "same"
    assert compared(make(0), make(1), make(0)).across_ranks == "differs"


def test_small_values_are_folded_by_rank_and_the_part_that_differs_is_named():
    variable = compared(*(Config(lr, "a") for lr in (0.1, 0.2, 0.1, 0.1)))
    assert variable.values == {"0,2-3": "Config(lr=0.1, more='a')", "1": "Config(lr=0.2, more='a')"}
    assert variable.note == "in lr"
    close = torch.tensor(0.1), torch.tensor(0.1).nextafter(torch.tensor(1.0))
    assert list(compared(*close).values.values()) == ["0.1", "0.10000001"]
    assert compared(1, 1.0).note == "in type"


Pair = collections.namedtuple("Pair", "first second")
OTHERS = {f"option{index}": index for index in range(50)}
# Each puts a value into a container, and has the step of a path that leads to it.
CONTAINERS = [
    (lambda value: {**OTHERS, "key": value}, "['key']"),
    (lambda value: argparse.Namespace(**OTHERS, decay=value), ".decay"),
    (lambda value: Config(0.1, value), ".more"),
    (lambda value: [*range(20), value], "[20]"),
    (lambda value: Pair(OTHERS, value), ".second"),
    (lambda value: set_on(torch.nn.ReLU(), config=value), ".config"),
]


@settings(max_examples=30, deadline=None)
@given(st.lists(st.sampled_from(CONTAINERS[:-1]), max_size=6), st.sampled_from(CONTAINERS))
def test_the_option_that_differs_is_named_with_its_values(inner, outer):
    def config(value):
        for wrap, _ in [*reversed(inner), CONTAINERS[1], outer]:
            value = wrap(value)
        return value

    path = "".join(step for _, step in [outer, CONTAINERS[1], *inner]).lstrip(".")
    path = f"x{path}" if path.startswith("[") else path
    variable = compared(config(0.1), config(0.25), config(0.1))
    assert variable.note == f"in {path}" and variable.values == {"0,2": f"{path}=0.1", "1": f"{path}=0.25"}


def test_a_difference_is_found_however_deep_and_past_a_cycle():
    def config(value):
        top = {"lr": value}
        for _ in range(100):
            top = {"a": top}
        top["itself"] = top
        return top

    assert compared(config(1), config(2)).values["1"].endswith("['a']['lr']=2")


def test_keys_that_are_missing_long_or_many_are_told_briefly():
    assert compared(OTHERS, {**OTHERS, "a": [1]}).values == {"0": "x['a']=<missing>", "1": "x['a']=[1]"}
    values = compared(*({"path": "x" * 300 + end} for end in "ab")).values
    assert values["1"] == f"x['path']=…{'x' * 20}b'"
    assert compared(OTHERS, dict.fromkeys(OTHERS, -1)).note.endswith("['option3'], …")
    optimizers = [torch.optim.SGD(linear(0).parameters(), lr) for lr in (0.1, 0.2)]
    assert compared(*optimizers).values["1"] == "param_groups[0]['lr']=0.2"
    assert compared(linear(0), linear(1)).note.startswith("in parameters; 2 versions")


def test_a_variable_counts_what_its_graph_holds_but_not_a_model_or_all_the_data():
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(100), torch.nn.Linear(100, 1))
    data = torch.randn(10_000, 100)
    losses = [net(data[start : start + 100]).sum() for start in (0, 100, 100)]
    found = summarise({"net": net, "data": data, "losses": losses})
    # Two batches, and three results of the first layer with their means and deviations.
    assert found["losses"]["graph"] == "its autograd graph holds 202 kB"
    assert 202_400 < found["losses"]["bytes"] < 203_000 and not found["net"]["graph"]
    sum(losses).backward()
    assert summarise({"losses": losses})["losses"]["bytes"] < 1000


@pytest.mark.filterwarnings("ignore")
def test_lazy_and_nested_tensors_are_read():
    lazy = torch.nn.LazyLinear(3)
    assert compared(lazy, torch.nn.LazyLinear(3)).across_ranks == "same"
    assert compared(lazy, torch.nn.LazyLinear(4)).values["1"] == "out_features=4"
    assert inspected(describe(lazy)).table.note.tolist() == ["uninitialized"] * 2
    for options in ({}, *([{"layout": torch.jagged}] if hasattr(torch, "jagged") else [])):
        one, same, other = (
            torch.nested.nested_tensor(list(torch.ones(8, 2).split(rows)), **options) for rows in (5, 5, 6)
        )
        assert (compared(one, same).across_ranks, compared(one, other).across_ranks) == ("same", "differs")
        row = inspected(describe(one), describe(same)).table.iloc[0]
        assert (row.norm, row.bytes, row.note) == (4, 64, "nested, of 2 tensors")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_is_compared_by_its_weights_settings_and_code():
    def traced(bias, activation):
        return torch.jit.trace(torch.nn.Sequential(linear(bias), activation()), torch.ones(2))

    model = traced(0, torch.nn.ReLU)
    assert compared(model, traced(0, torch.nn.ReLU)).across_ranks == "same"
    assert compared(model, traced(1, torch.nn.ReLU)).note.startswith("in parameters")
    assert compared(*(torch.jit.script(torch.nn.Dropout(p)) for p in (0.1, 0.2))).across_ranks == "differs"
    assert "scripted Sequential · 6 parameters" in repr(inspected(describe(model)))


def test_work_that_is_too_slow_or_raises_costs_no_other_work():
    done = []

    def endless(allow):
        allow(0.05)
        while True:
            time.sleep(0.01)

    works = [done.append, endless, lambda _: 1 / 0, done.append, lambda _: sys.exit()]
    errors = {index: type(error).__name__ for index, error in WATCHDOG.run_each(works, 60).items()}
    assert errors == {1: "TooSlow", 2: "ZeroDivisionError", 4: "RuntimeError"} and len(done) == 2


def test_what_cannot_be_seen_is_never_called_the_same():
    for hidden in (iter([1]), (each for each in "ab"), torch.empty(2, device="meta"), object):
        assert compared(Config(0.1, hidden), Config(0.2, hidden)).across_ranks == "differs"
    for hidden in (iter([1]), (each for each in "ab"), torch.empty(2, device="meta")):
        assert compared(Config(0.1, hidden), Config(0.1, hidden)).across_ranks == "not compared"


def test_a_tensor_that_raises_costs_only_its_own_row():
    class Raising(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise KeyError("on purpose")

    state = {"good": torch.ones(4), "bad": torch.ones(1).as_subclass(Raising)}
    table = inspected(describe(state)).table.set_index("name")
    assert table.norm["good"] == 2 and "KeyError: on purpose" in table.note["bad"]
    assert [each["unread"] for each in summarise(state).values()] == [
        "",
        "reading it raised KeyError: on purpose",
    ]


def test_a_proxy_or_a_half_made_module_costs_no_other_row():
    class Proxy:
        __dict__ = __class__ = property(lambda self: 1 / 0)

    class HalfMade(torch.nn.Module):
        def __init__(self):
            self.width = 3

    found = summarise({"proxy": Proxy(), "half": HalfMade(), "x": 1})
    assert (
        found["proxy"]["unread"]
        and found["half"]["text"] == "HalfMade(width=3)"
        and found["x"]["text"] == "1"
    )


def test_a_task_among_the_variables_is_looked_past():
    async def look():
        namespace = {"task": asyncio.current_task(), "x": 1}
        return [name for name, _ in names.variables(namespace)], summarise(namespace)

    listed, found = asyncio.run(look())
    assert listed == ["task", "x"] and "raised" not in found["task"]["unread"]


def blocks(count):
    def block():
        return torch.nn.ModuleDict({"q": torch.nn.Linear(4, 4), "k": torch.nn.Linear(4, 4)})

    return torch.nn.ModuleDict({"h": torch.nn.ModuleList(block() for _ in range(count))})


def test_like_blocks_are_folded_but_not_one_with_a_problem():
    model = blocks(12)
    other = copy.deepcopy(model)
    other.h[7].k.weight.data[0, :2] = math.nan
    view = inspected(describe(model), describe(other), describe(model))
    text = repr(view)
    assert "1 … 6 (6 more like 0)" in text and "8 … 11 (4 more like 0)" in text
    assert "2 values not finite, on rank 1; replicas differ: 0,2 | 1" in text
    assert "Replicas differ in h.7.k.weight." in text and text.count("k.weight") == 4
    table = view.table.set_index("name")
    assert len(table) == 48 and table.not_finite.sum() == 2 and list(table.across_ranks).count("differs") == 1


def test_a_tied_weight_counts_once():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    view = inspected(describe(model))
    assert view.table[["name", "note", "bytes"]].values.tolist() == [["0.weight", "also 1.weight", 60]]
    assert view.memory.parameters[0] == 60


def test_names_and_values_stay_text():
    module = type(NASTY, (torch.nn.Module,), {})()
    module.register_buffer(NASTY, torch.ones(1))
    listing = variables.compare(answers([summarise({NASTY: NASTY + each, "m": module}) for each in "ab"]), [])
    for shown in (
        inspected(describe(module)),
        inspected(describe({NASTY: module})),
        VariableTable.of(listing),
    ):
        assert "script" not in tags(shown._repr_html_()) and "&lt;script&gt;" in shown._repr_html_()
        assert "<script>" in repr(shown) and "\x1b" not in repr(shown)


def test_a_table_that_was_changed_shows_what_it_now_holds():
    table = VariableTable.of(variables.compare(answers([summarise({"a": 1, "b": 2})]), []))
    assert "Variables: 2 same" in repr(table) and type(table.set_index("name")) is pd.DataFrame
    del table["type"]
    assert "Variables:" not in repr(table) + table._repr_html_()


@settings(max_examples=30)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=8))
def test_replicas_that_share_their_details_merge_as_if_each_had_its_own(kinds):
    weights = [torch.ones(2), torch.zeros(2), torch.full((2,), math.nan), torch.ones(3)]
    known = [describe({"w": weight, "b": torch.ones(1)}) for weight in weights]
    known.append(describe({"b": torch.ones(1)}))
    known.append(copy.deepcopy(known[0]))
    known[-1]["layouts"][0]["value"].update(start=[1], size=[1])
    shared = Answers({rank: known[kind] for rank, kind in enumerate(kinds)}, True, [], len(kinds))
    assert repr(models.merge("x", shared)) == repr(
        models.merge("x", answers([known[kind] for kind in kinds]))
    )


def output_size(shown):
    return len(json.dumps([repr(shown), shown._repr_html_()], ensure_ascii=False).encode())


@pytest.mark.parametrize("ranks, tensors", [(1024, 40), (4, 4000)])
def test_the_output_is_bounded(ranks, tensors):
    template = describe({f"{i}x{'名' * 70}": torch.ones(1) for i in range(tensors)})
    (layout,) = template["layouts"]
    views = {
        rank: {
            **template,
            "names": list(template["names"]),
            "layouts": [
                {**layout, "shape": [ranks * size], "value": {"start": [rank * size], "size": [size], "flat": False}}
                for size in range(1, tensors + 1)
            ],
            "layout_indices": list(range(tensors)),
            "values": {**template["values"], "not_finite": [rank % 2] * tensors},
        }
        for rank in range(ranks)
    }  # fmt: skip
    view = Inspection(models.merge("x", Answers(views, True, [], ranks)))
    assert output_size(view) < 300_000 and len(view.table) == tensors and len(view.memory) == ranks
    assert view.table.norm[0] == pytest.approx(math.sqrt(ranks))
    one = summarise({"x": "名" * 100})["x"]
    listed = {
        rank: {f"x{i}": {**one, "digests": {"": str(rank % 100)}} for i in range(tensors) if (rank + i) % 3}
        for rank in range(ranks)
    }
    table = VariableTable.of(variables.compare(Answers(listed, True, [], ranks), []))
    assert output_size(table) < 300_000 and len(table) == tensors


@pytest.mark.parametrize(
    "line, expression, rest",
    [
        ("a b --rank 1", None, "a b --rank 1"),
        ("a # such as b", None, "a # such as b"),
        ("x[0, 1] as y", "x[0, 1]", "y"),
        ("--rank 1 d['a as b'] as y  # or as z", "d['a as b']", "y --rank 1"),
        ("d['#'] - -x as y --all", "d['#'] - -x", "y --all"),
        ("{'r': rank} as y --rank $r", "{'r': rank}", "y --rank $r"),
    ],
)
def test_an_expression_is_parted_from_its_name_and_flags(line, expression, rest):
    found, left = split_pull(line)
    assert (found, left.split()) == (expression, rest.split())


def test_automatic_mode_takes_only_the_new_name_for_the_notebooks():
    pieces = plan_cell("%ezpz_pull model.weight as w\nmodel.train()\n%ezpz_whos\nprint(w)").pieces
    assert [each.place for each in pieces] == ["notebook", "ranks", "notebook", "notebook"]


def set_on(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def hooked(module, rank):
    if rank:
        module.register_forward_hook(lambda *_: None)
    return module


def imported(name, source):
    """A module of the user's own, and not of the notebook."""
    module = sys.modules[name] = set_on(types.ModuleType(name), __file__=f"/project/{name}.py")
    exec(source, vars(module))
    return module


def quantized(rank):
    torch.manual_seed(rank)
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4)))


BY_RANK = {
    "stride": lambda rank: torch.nn.Conv2d(1, 1, 3, stride=1 + rank),
    "frozen": lambda rank: torch.nn.Linear(2, 2).requires_grad_(rank == 0),
    "tensor that trains": lambda rank: torch.ones(2, requires_grad=rank == 0),
    "quantised": quantized,
    "mask that is no buffer": lambda rank: set_on(torch.nn.ReLU(), mask=torch.full([2], rank)),
    "private setting": lambda rank: set_on(torch.nn.LSTM(2, 2), _sizes=[rank]),
    "config of a model": lambda rank: set_on(torch.nn.ReLU(), config=types.SimpleNamespace(a={"b": rank})),
    "activation": lambda rank: torch.nn.TransformerEncoderLayer(2, 1, 2, activation=("relu", "gelu")[rank]),
    "compiled": lambda rank: torch.compile(torch.nn.Dropout(rank / 2)),
    "cached hash": lambda rank: types.SimpleNamespace(size=rank, _hash=os.urandom(4)),
    "hook": lambda rank: hooked(torch.nn.ReLU(), rank),
    "scale of a weight": lambda rank: set_on(torch.ones(2), scale=rank),
    "imported class": lambda rank: imported("my_config", f"class Config: lr = [{rank}]").Config,
    "its instance": lambda rank: imported("my_config", f"class Config: lr = [{rank}]").Config(),
    "its subclass": lambda rank: imported("my_config", f"class A: lr = {rank}\nclass B(A): pass").B,
    "imported module": lambda rank: imported("my_config", f"import os\nlr = {rank}"),
    "dtype of a table": lambda rank: pd.Series([1], dtype=("int32", "int64")[rank]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", BY_RANK)
def test_same_is_said_only_of_what_is_the_same(kind):
    def make(rank):
        torch.manual_seed(0)
        return BY_RANK[kind](rank)

    assert compared(make(1), make(1)).across_ranks == "same"
    assert compared(make(0), make(1)).across_ranks == "differs"


def test_a_part_of_a_model_that_is_not_compared_is_named():
    variable = compared(
        *(set_on(torch.nn.ReLU(), _owner=types.SimpleNamespace(rank=rank)) for rank in (0, 1))
    )
    assert variable.across_ranks == "not compared" and "ReLU._owner" in variable.note
