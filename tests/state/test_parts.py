"""The walker, the digests, the pickler, the table of names and the atomic folder, in this process."""

import importlib
import io
import json
import math
import operator
import os
import sys

import cloudpickle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb.state import digests, folders, stored_names, walking
from ezpz_nb.state.pickling import Pickler, Unpickler
from ezpz_nb.state.shards import assemble

nested = st.recursive(
    st.builds(set),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
    max_leaves=12,
)


def copied(value):
    file = io.BytesIO()
    Pickler(file).dump(value)
    return Unpickler(io.BytesIO(file.getvalue())).load()


@given(nested, st.integers(0, 4))
def test_a_walk_gives_each_value_with_the_path_to_it_down_to_a_depth(value, depth):
    everything = dict(walking.walk(value, walking.items_of, math.inf))
    for path, item in everything.items():
        found = value
        for step in path:
            found = found[step]
        assert found is item
    assert set(dict(walking.walk(value, walking.items_of, depth))) == {
        p for p in everything if len(p) <= depth
    }


def test_all_that_is_reachable_comes_once_and_what_is_skipped_or_closed_hides_the_rest():
    hidden, skipped = [], [[]]
    value = [skipped, (hidden,), {"a": (inner := [])}]
    inner.append(value)
    levels = walking.reachable(value, {id(skipped)}, lambda kind: walking.nothing if kind is tuple else None)
    assert sorted(id(item) for level in levels for item in level) == sorted(
        map(id, (value, *value[1:], inner))
    )


def test_the_digests_that_submitted_jobs_store_stay_the_same():
    """These are what the release f72a25b gives."""
    values = [0.5, "naïve", {"lr": 1, "sizes": [2, 3]}, torch.arange(6.0).view(2, 3).T]
    assert [digests.summarize(value).digest[:8] for value in values] == [
        "db10cbcb",
        "e9847639",
        "67b40b73",
        "04247240",
    ]


def test_closures_that_share_a_variable_and_call_themselves_still_do():
    scope = {"__name__": "script"}
    source = "step = 2\ndef make():\n    def down(n): return n if n < 1 else down(n - step)\n    return lambda: down(5)"
    exec(source, scope)
    assert copied(scope["make"]())() == -1


def test_a_module_that_is_registered_by_value_need_not_be_there(tmp_path, monkeypatch):
    (tmp_path / "travels.py").write_text("offset = 3\ndef add(x): return x + offset")
    monkeypatch.syspath_prepend(tmp_path)
    module, file = importlib.import_module("travels"), io.BytesIO()
    cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(file).dump(module.add)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    monkeypatch.setitem(sys.modules, "travels", None)
    assert Unpickler(io.BytesIO(file.getvalue())).load()(1) == 4


@pytest.mark.parametrize("entry", sorted({*stored_names.STABLE, *stored_names.RENAMED.values()}))
def test_every_stable_name_and_every_new_place_exists(entry):
    module, _, name = entry.partition(":")
    assert operator.attrgetter(name or "__name__")(importlib.import_module(module))


def test_a_whole_is_put_together_from_its_blocks_and_knows_its_gaps():
    top, bottom = ((0, 1), (0, 2)), ((1, 3), (0, 2))
    assert assemble((3, 2), "float32", False, [top]).missing == [bottom]
    whole = assemble((3, 2), "int64", True, [((0, 1),), ((1, 6),)])
    whole.put(((1, 6),), torch.arange(1, 6))
    whole.put(((0, 1),), torch.tensor([0]))
    assert (whole.missing, whole.tensor.tolist(), whole.fill_with_nan()) == (
        [],
        [[0, 1], [2, 3], [4, 5]],
        False,
    )


def test_a_manifest_is_on_the_disk_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    folder = folders.AtomicFolder(tmp_path / "f", "manifest.json", "data-", "*", is_private=False)
    folder.commit(old := folder.new_subfolder(), {"data": old.name})
    new, seen = folder.new_subfolder(), []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(json.loads(folder.manifest.read_text())["data"]))
    folder.commit(new, {"data": new.name})
    assert seen == [old.name, old.name, new.name]  # the draft, its subfolder, and then the folder
    folder.remove_subfolders(but=new.name)
    assert folder.subfolders() == [new]
