"""A namespace through files and back, in this process."""

import importlib.util
import json
import linecache
import random
import socket
import sys
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ezpz_nb
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.snapshot import folders, saving
from ezpz_nb.snapshot.definitions import plain_names
from ezpz_nb.snapshot.restoring import Restore
from ezpz_nb.state import stored_names


@pytest.fixture(autouse=True, scope="module")
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "all_ranks", lambda: frozenset({0}))
        yield


def run(source, namespace=None):
    namespace = {"__name__": "__main__", "torch": torch} if namespace is None else namespace
    file = f"<ipython-input-1-{abs(hash(source))}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    return namespace


def save(namespace, path):
    values = {name: value for name, value in namespace.items() if not name.startswith("__")}
    work, places, offset = saving.Save(namespace, values, [], True, int), {}, 0
    for key, size in work.contents(None, None)["blobs"].items():
        places[key], offset = (folders.data_file(0), offset, 0, 1), offset + size
    with folders.draft(path) as folder:
        sizes = work.place(places).write(folder)["sizes"]
        folders.Snapshot(path, time.time(), 1, None, "save", "c", "2", "3", folder.name, sizes).write()
    return work.failed


def restore(path):
    namespace, work = {"__name__": "__main__"}, Restore(path, None, int)
    failed = work.load(namespace, [])["failed"]
    work.commit(namespace)
    return namespace, failed


def carried(namespace, folder):
    assert save(namespace, folder / "s") == {}
    restored, failed = restore(folder / "s")
    assert failed == {}
    return restored


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 7), max_size=4), min_size=8, max_size=8),
    st.lists(st.integers(0, 7), max_size=8),
)
def test_any_graph_of_shared_objects_keeps_its_shape(tmp_path_factory, edges, named):
    nodes = [[number] for number in range(8)]
    for node, targets in zip(nodes, edges):
        node += [nodes[target] for target in targets]
    restored = carried({f"v{i}": nodes[n] for i, n in enumerate(named)}, tmp_path_factory.mktemp("graph"))
    found, waiting = {}, [restored[f"v{index}"] for index in range(len(named))]
    assert [node[0] for node in waiting] == named
    while waiting:
        node = waiting.pop()
        if node[0] not in found:
            waiting += node[1:]
        assert found.setdefault(node[0], node) is node and [each[0] for each in node[1:]] == edges[node[0]]


@pytest.mark.parametrize("kind", [list, set, dict.fromkeys])
def test_a_large_container_of_text_stays_shared(tmp_path, kind):
    texts = kind(f"sample {number}" for number in range(20_000))
    source = "class Data: pass\ndata = Data(); data.texts = [texts, texts]; other = {'same': texts}"
    namespace = run(source, {"__name__": "__main__", "texts": texts})
    del namespace["texts"]
    restored = carried({**namespace, "labels": ["cat" * 9, "dog" * 9] * 10_000}, tmp_path)
    first, second = restored["data"].texts
    assert first == texts and first is second is restored["other"]["same"]
    assert len(set(map(id, restored["labels"]))) == 2
    restored = carried({"holder": [texts], "texts": texts}, tmp_path)
    assert restored["holder"][0] is restored["texts"] and restored["texts"] == texts


CODE = """
import dataclasses, enum, functools, xml.dom.minidom
scale = 2
def times(x, *, more=1): return x * scale + more
def counter():
    n = 0
    def up():
        nonlocal n; n += 1
    return up, lambda: n
up, read = counter()
class Base:
    def name(self): return 'base'
@dataclasses.dataclass
class Config(Base):
    size: int = 3
    def name(self): return super().name() + str(self.size * scale)
    @property
    def twice(self): return 2 * self.size
class Colour(enum.Enum): RED = 1
@functools.lru_cache
def cached(x): return x + scale
@torch.no_grad()
def quiet(): return torch.is_grad_enabled(), scale
config, colour = Config(4), Colour.RED
"""
CODE_WORKS = """
scale = 10; up(); up()
assert (times(2), read(), config.name(), config.twice, quiet(), cached(1)) == (21, 2, 'base40', 8, (False, 10), 11)
assert type(config) is Config and colour is Colour.RED and dataclasses.asdict(config) == {'size': 4}
assert xml.dom.minidom
"""


def test_code_from_cells_uses_the_new_globals(tmp_path):
    run(CODE_WORKS, carried(run(CODE), tmp_path))


def test_another_python_compiles_the_cells_again(tmp_path, monkeypatch):
    save(run("scale = 2\ndef times(x): return x * scale\nboth = (lambda: 1, lambda: 2)"), tmp_path / "s")
    monkeypatch.setattr(importlib.util, "MAGIC_NUMBER", b"else")
    restored, failed = restore(tmp_path / "s")
    assert restored["times"](4) == 8 and list(failed) == ["both"] and "another version" in failed["both"]


def test_tensors_keep_their_views_ties_gradients_and_hooks(tmp_path):
    source = """
net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)); net[1].weight = net[0].weight
net[0].bias.register_hook(lambda grad: grad * 0); net.register_forward_hook(lambda *given: given[2] * 2)
loss = net(torch.ones(3)).sum(); loss.backward()
base = torch.arange(12.); part = base[2:8].view(2, 3).t(); zeros = [torch.zeros(4), torch.zeros(4)]
odd = [torch.eye(3).to_sparse(), torch.tensor(1j).conj(), torch.empty(2, device='meta'), torch.empty(0), base.bfloat16()]
generator = torch.Generator().manual_seed(3); torch.rand(2, generator=generator)
"""
    old = run(source)
    new = carried(old, tmp_path)
    net = new["net"]
    assert net[0].weight is net[1].weight and torch.equal(net[0].weight.grad, old["net"][0].weight.grad)
    assert net(torch.ones(3)).sum() == old["loss"] == new["loss"] and not new["loss"].requires_grad
    net(torch.ones(3)).sum().backward()
    new["base"].zero_(), new["zeros"][0].add_(1)
    assert not net[0].bias.grad.any() and not new["part"].any() and not new["zeros"][1].any()
    assert repr(new["odd"]) == repr(old["odd"])
    assert torch.rand(1, generator=new["generator"]) == torch.rand(1, generator=old["generator"])


def test_weak_references_lead_to_the_restored_objects(tmp_path):
    source = """import weakref
net = torch.nn.Linear(1, 1); weak = weakref.ref(net), weakref.proxy(net), weakref.WeakMethod(net.eval)"""
    new = carried(run(source), tmp_path)
    reference, proxy, method = new["weak"]
    assert reference() is method()() is new["net"] and not proxy.training


def test_random_generators_go_on(tmp_path):
    save({}, tmp_path / "s")
    expected = random.random(), np.random.rand(), torch.rand(1)
    restore(tmp_path / "s")
    assert (random.random(), np.random.rand(), torch.rand(1)) == expected


def test_a_mapped_file_is_not_copied(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.int32, "w+", shape=(1 << 20,))
    mapped[5] = 7
    restored = carried({"mapped": mapped, "array": np.arange(3), "lock": threading.Lock()}, tmp_path)
    assert restored["mapped"][5] == 7 and folders.read(tmp_path / "s").size < 1 << 20
    restored["array"] += 1


def test_a_variable_that_cannot_be_saved_or_loaded_costs_only_itself(tmp_path, monkeypatch):
    (tmp_path / "going.py").write_text("class Holder: pass")
    monkeypatch.syspath_prepend(tmp_path)
    holder, shared = importlib.import_module("going").Holder(), [1]
    holder.shared = shared
    with socket.socket() as connection, open(__file__) as file:
        bad = {"both": [shared, connection], "stream": (each for each in shared), "file": file}
        failed = save(
            {**bad, "holder": holder, "holds_it": [holder], "shared": shared, "last": 2}, tmp_path / "s"
        )
    assert list(failed) == list(bad) and "socket" in failed["both"] and "generator" in failed["stream"]
    (tmp_path / "going.py").unlink()
    del sys.modules["going"]
    importlib.invalidate_caches()
    restored, failed = restore(tmp_path / "s")
    assert (restored["shared"], restored["last"], list(failed)) == ([1], 2, ["holder", "holds_it"])
    assert "No module named 'going'" in failed["holder"] and "`holder`" in failed["holds_it"]


def test_code_that_has_moved_is_found_through_the_table_of_renames(tmp_path, monkeypatch):
    source = "class {}:\n    class Inner: pass\nscale = {}\ndef make(): return lambda: scale"
    (tmp_path / "before.py").write_text(source.format("Old", 1))
    (tmp_path / "after.py").write_text(source.format("New", 2))
    monkeypatch.syspath_prepend(tmp_path)
    before = importlib.import_module("before")
    save({"inner": before.Old.Inner(), "make": before.make, "closure": before.make()}, tmp_path / "s")
    monkeypatch.setattr(stored_names, "RENAMED", {"before": "after", "before:Old": "after:New"})
    restored, after = restore(tmp_path / "s")[0], sys.modules["after"]
    assert (type(restored["inner"]), restored["make"], restored["closure"]()) == (
        after.New.Inner,
        after.make,
        2,
    )


def test_tensors_are_read_by_name_without_any_pickle(tmp_path, monkeypatch):
    old = run(
        "net = torch.nn.Linear(2, 2); opt = torch.optim.Adam(net.parameters()); kept = {'best': [torch.ones(2)]}"
    )
    run("net(torch.ones(2)).sum().backward(); opt.step()", old)
    save(old, tmp_path / "s")
    monkeypatch.setattr("pickle.Unpickler", None)
    tensors = ezpz_nb.read_snapshot(tmp_path / "s")
    assert torch.equal(tensors["net.weight"], old["net"].weight) and tensors["kept.best.0"].sum() == 2
    assert tensors["opt.state.1.step"] == 1
    (folders.read(tmp_path / "s").folder / folders.data_file(0)).unlink()
    assert "net.weight" in tensors and "net.other" not in tensors


def test_damage_is_refused_by_its_cause(tmp_path):
    save({"x": torch.ones(1000)}, path := tmp_path / "s")
    snapshot = folders.read(path)
    assert {file.stat().st_mode & 0o077 for file in (path, *path.rglob("*"))} == {0}
    data = snapshot.folder / "rank-0.data"
    whole = data.read_bytes()
    data.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(EzpzError, match="is damaged"):
        restore(path)
    data.write_bytes(whole[:-1])
    with pytest.raises(UsageError, match="cut off"):
        snapshot.check_files()
    fields = json.loads((path / folders.MANIFEST).read_text())
    for text, cause in [
        (json.dumps({**fields, "version": 99, "new": 1}), "has format 99.*upgrade"),
        (json.dumps(fields)[:50], "cut off"),
        (json.dumps({**fields, "files": "../x"}), "not a snapshot's"),
        ("[]", "not a snapshot's"),
    ]:
        (path / folders.MANIFEST).write_text(text)
        with pytest.raises(UsageError, match=cause):
            folders.read(path)


def test_a_save_replaces_only_a_snapshot_and_only_once_it_is_whole(tmp_path):
    save({"x": 1}, path := tmp_path / "s")
    with pytest.raises(ZeroDivisionError), folders.draft(path):
        raise ZeroDivisionError
    assert restore(path)[0]["x"] == 1
    save({"x": 2}, path)
    assert restore(path)[0]["x"] == 2 and len(list(path.iterdir())) == 2
    (tmp_path / "mine" / "files-of-mine").mkdir(parents=True)
    (tmp_path / "mine" / "files-of-mine" / "notes").touch()
    with pytest.raises(UsageError, match="is no snapshot"):
        save({}, tmp_path / "mine")


@pytest.mark.parametrize(
    "source, is_code",
    [
        ("def f(x=1): return rank", True),
        (
            "from torch import nn\nclass f(nn.Module):\n    size: int = 3\n    def g(self, n=size): return rank",
            True,
        ),
        ("@torch.no_grad()\ndef f(): pass", True),
        ("import os.path as f", True),
        ("f = lambda: rank", True),
        ("def f(x=rank): pass", False),
        ("def f(x=torch.distributed.get_rank()): pass", False),
        ("import os\nclass f:\n    where = os.environ['RANK']", False),
        ("if rank:\n    def f(): pass", False),
        ("def f(): pass\nf = wrap(f)", False),
        ("def f(): pass\ndef g():\n    global f", False),
        ("def f(): pass\nf.rank = rank", False),
        ("id = rank\ndef f(x=id): pass", False),
    ],
)
def test_only_code_that_cannot_differ_between_ranks_counts_as_such(source, is_code):
    assert ("f" in plain_names([(source, True)], ["torch"])) == is_code
    assert "f" not in plain_names([("def f(): pass", True), (source, False)], ["torch"])
