"""A function that is pushed or pulled reads the variables of the side that calls it."""

from tests.notebook import moving
from tests.notebook.helpers import CLUSTER, by_rank, fails_on_ranks, on_ranks
from tests.notebook.moving import one_line, quietly

lab = moving.lab


def test_a_pushed_function_or_method_reads_and_sets_the_ranks_variables(lab):
    code = """scale, calls, device = 2, 0, 'mine'
def times(x):
    global calls, last
    calls, last = calls + 1, x
    return scale * x, rank, device == 'mine'
class Scaler:
    def __setstate__(self, state): self.first = scale
    def now(self): return scale
scaler = Scaler(); scaler.first = 0
%ezpz_push scaler times"""
    quietly(lab, code)
    on_ranks(lab, "assert scale == 2; scale = 3 + rank")
    assert by_rank(lab, "times(10)") == [(30, 0, False), (40, 1, False)]
    assert by_rank(lab, "(calls, last, scaler.first, scaler.now())") == [(1, 10, 2, 3), (1, 10, 2, 4)]
    line = one_line(lab.run("%ezpz_push times"))
    assert "the ranks' own `calls`, `scale`, which are different" in line
    assert by_rank(lab, "scale") == [3, 4]


def test_a_global_that_the_ranks_have_stays_behind(lab):
    code = """import numpy
gate, table, extra = (n for n in ()), numpy.broadcast_to(0.0, 1 << 40), 1
def size():
    return extra + len(table) + sum(gate)
%ezpz_push size"""
    on_ranks(lab, "table = [1, 2]")
    assert "`gate`, which `size` reads, cannot be sent" in lab.fail(code).error
    on_ranks(lab, "gate = (n for n in ())")
    lab.run("class Fails:\n    def __reduce__(self): return int, ('no',)\nfails = Fails()")
    assert "`fails` cannot be received" in lab.fail("%ezpz_push size fails").error
    assert by_rank(lab, "'extra' in globals()") == [False, False]
    assert "`table`, which is too large to compare" in one_line(lab.run("%ezpz_push size"))
    assert by_rank(lab, "size()") == [3, 3]


def test_an_edited_helper_is_named_however_deep_it_lies(lab):
    code = """import functools
def inner(): return 1
@functools.lru_cache(0)
def middle(): return inner()
def outer(): return middle()
%ezpz_push outer"""
    quietly(lab, code)
    quietly(lab, code)
    line = one_line(lab.run("more = 5\ndef inner(): return more\n%ezpz_push outer"))
    assert "`middle` reads the ranks' own `inner`" in line and "%ezpz_push inner" in line
    quietly(lab, "%ezpz_push inner")
    assert by_rank(lab, "outer()") == [5, 5]


def test_a_pushed_function_has_its_source_and_comes_back_from_a_snapshot(lab, tmp_path):
    source = "def share():\n    return [12 // parts for _ in 'a'][0]\n"
    lab.run(f"parts = 0\n{source}%ezpz_push share")
    assert "12 // parts" in fails_on_ranks(lab, "share()").error
    lab.run(f"%ezpz_cluster save {tmp_path}/s")
    on_ranks(lab, "import inspect, linecache; del linecache.cache[share.__code__.co_filename], share")
    lab.run(f"%ezpz_cluster restore {tmp_path}/s\n{CLUSTER}.session.snapshots.paths.clear()")
    on_ranks(lab, "parts = 4")
    assert by_rank(lab, "(share(), inspect.getsource(share))") == [(3, source)] * 2


def test_a_pulled_function_overwrites_nothing(lab):
    source = "def total(): return ours + theirs\n"
    on_ranks(lab, f"ours, theirs = 1, 10 + rank\n{source}")
    quietly(lab, "ours = 2\n%ezpz_pull total --all")
    assert lab.value("([each() for each in total], 'theirs' in globals())") == ([11, 12], False)
    assert "`total` reads the notebook's own `ours`" in one_line(lab.run("%ezpz_pull total"))
    assert lab.value("(ours, theirs, total(), __import__('inspect').getsource(total))") == (2, 10, 12, source)
