"""Classes that are pushed, pulled or defined again."""

import pytest

from tests.notebook import moving
from tests.notebook.helpers import CLUSTER, by_rank, on_ranks
from tests.notebook.moving import one_line, quietly

lab = moving.lab

KINDS = """
import abc, collections, dataclasses, enum, typing, torch
class Colour(enum.Enum):
    RED = 1; CRIMSON = 1; BLUE = 2
    def other(self): return Colour(3 - self.value)
class Planet(enum.Enum):
    EARTH = (6, 9.8)
    def __init__(self, radius, pull): self.pull = pull
class Mode(enum.IntFlag): A = 1; B = 2
Pair = collections.namedtuple('Pair', 'a b')
class Typed(typing.NamedTuple):
    a: int
    b: str = 'b'
class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
    @staticmethod
    def unit(): return Square()
class Square(Shape):
    corners = {'a', 'b', 'c', 'd'}
    def __init__(self): super().__init__(); self.side = 2
    def area(self): return self.side ** 2
class Slim:
    __slots__ = ('x',)
    def __init__(self): self.x = 1
class Outer:
    class Inner: pass
T = typing.TypeVar('T')
class Box(typing.Generic[T]):
    @property
    def size(self): return 1
class Trouble(Exception): pass
@dataclasses.dataclass
class Setup:
    steps: int
    colour: Colour = Colour.RED
    tags: list = dataclasses.field(default_factory=list)
class Tiny(torch.nn.Linear):
    offset = torch.ones(2)
    @torch.no_grad()
    def forward(self, x): return super().forward(x) + self.offset
things = [Colour.BLUE, Planet.EARTH, Mode.A | Mode.B, Pair(1, 2), Typed(1), Square(), Slim(), Outer.Inner(), Box(), Trouble('x'), Setup(3), Tiny(2, 2)]
"""
NAMES = "Colour Planet Mode Pair Typed Square Slim Outer Box Trouble Setup Tiny"
THEY_WORK = """
import dataclasses, io, pickle, torch
kinds = [Colour, Planet, Mode, Pair, Typed, Square, Slim, Outer.Inner, Box, Trouble, Setup, Tiny]
file = io.BytesIO(); torch.save(things, file); file.seek(0)
for copies in (things, pickle.loads(pickle.dumps(things)), torch.load(file, weights_only=False)):
    assert [*map(type, copies)] == kinds
assert things[0].other() is Colour.CRIMSON and things[1].pull == 9.8 and isinstance(Shape.unit(), Square)
assert things[6].x == 1 and not hasattr(things[6], '__dict__') and things[11](torch.ones(2)).shape == (2,)
assert dataclasses.asdict(dataclasses.replace(things[10], steps=4)) == {'steps': 4, 'colour': Colour.RED, 'tags': []}
assert dataclasses.fields(Setup)[0].default is dataclasses.MISSING
"""


def test_instances_bring_their_classes_and_come_back_as_they_left(lab):
    quietly(lab, f"{KINDS}\n%ezpz_push things")
    on_ranks(lab, f"{THEY_WORK}\ndist.broadcast_object_list(things, 1)\n{THEY_WORK}")
    quietly(lab, f"%ezpz_push {NAMES}")
    on_ranks(lab, THEY_WORK)
    quietly(
        lab,
        f"{THEY_WORK}\nwere = [(each, dict(vars(each))) for each in kinds]\n%ezpz_pull things {NAMES} --rank 1",
    )
    lab.run(f"{THEY_WORK}\nassert were == [(each, dict(vars(each))) for each in kinds]")


def test_classes_that_all_ranks_defined_are_one_class_everywhere(lab):
    on_ranks(lab, f"{KINDS}\n{THEY_WORK}\nwere = kinds")
    quietly(lab, "%ezpz_pull things --all\nassert [*map(type, things[0])] == [*map(type, things[1])]")
    quietly(lab, f"things = things[1]\n{THEY_WORK}\n%ezpz_push things\n%ezpz_push {NAMES}")
    on_ranks(lab, f"{THEY_WORK}\nassert kinds == were")


def test_moved_classes_come_back_from_a_snapshot(lab, tmp_path):
    lab.run(f"{KINDS}\n%ezpz_push things")
    lab.run(f"%ezpz_cluster save {tmp_path}/s")
    # With the old classes gone, the restore has to make them, as it does in new processes.
    on_ranks(lab, f"del things, Shape, {NAMES.replace(' ', ', ')}; import gc; gc.collect();")
    lab.run(f"%ezpz_cluster restore {tmp_path}/s\n{CLUSTER}.session.snapshots.paths.clear()")
    on_ranks(lab, THEY_WORK)
    quietly(lab, "Box.more = 5\n%ezpz_push things")
    assert by_rank(lab, "things[8].more") == [5, 5]


def test_a_copy_follows_its_sender_and_an_original_changes_only_when_asked(lab):
    lab.run(
        "factor = 2\nclass Gauge:\n    base = 1\n    def read(self): return self.base * factor\ngauge = Gauge()"
    )
    quietly(lab, "%ezpz_push gauge\nfactor = 3; Gauge.base = 2\n%ezpz_push gauge factor")
    assert by_rank(lab, "gauge.read()") == [6, 6]
    lab.run("stream = (n for n in ()); Gauge.base = 4")
    lab.fail("%ezpz_push gauge stream")
    on_ranks(lab, "assert Gauge.base == 2; Gauge.base = 7")
    assert "`Gauge` differs between the two sides in `base`" in one_line(lab.run("%ezpz_push gauge"))
    assert "`Gauge` differs between the two sides in `base`" in one_line(lab.run("%ezpz_pull gauge"))
    assert (lab.value("Gauge.base"), by_rank(lab, "Gauge.base")) == (4, [7, 7])
    quietly(lab, "%ezpz_pull Gauge\nfactor = 10; assert gauge.read() == 70")


@pytest.mark.parametrize("theirs", ["Clash = 5", "class Clash:\n    def who(self): return 'ranks'"])
def test_a_name_that_is_taken_stays_and_is_mentioned(lab, theirs):
    on_ranks(lab, f"{theirs}\nwas = Clash")
    cell = lab.run("class Clash:\n    def who(self): return 'notebook'\nclash = Clash()\n%ezpz_push clash")
    assert "`Clash` is something else there" in one_line(cell)
    assert by_rank(lab, "(Clash is was, clash.who())") == [(True, "notebook")] * 2
    quietly(lab, "%ezpz_push Clash")
    assert by_rank(lab, "isinstance(clash, Clash)") == [True, True]


def test_equal_classes_that_read_different_globals_are_mentioned(lab):
    on_ranks(lab, "mine = rank\nclass Reader:\n    def read(self): return mine\nreader = Reader()")
    assert "`Reader.read` reads the first rank's `mine`" in one_line(lab.run("%ezpz_pull reader --all"))
    assert lab.value("[each.read() for each in reader]") == [0, 0]
    line = one_line(lab.run("reader = reader[0]\n%ezpz_push reader"))
    assert line.startswith("On rank 1: `Reader.read`") and "`mine`" in line
    assert by_rank(lab, "isinstance(reader, Reader)") == [True, True]


def test_the_hooks_on_an_optimizer_are_no_part_of_its_class(lab):
    code = """class Plain(torch.optim.SGD): pass
class Own(torch.optim.SGD):
    def step(self): return 'own'
both = [kind([torch.zeros(1, requires_grad=True)], 0.1) for kind in (Plain, Own)]"""
    on_ranks(lab, code)
    quietly(lab, "%ezpz_pull both\nassert both[1].step() == 'own'\n%ezpz_push both")
    assert by_rank(lab, "[*map(type, both)] == [Plain, Own]") == [True, True]


def test_a_class_that_failed_to_arrive_can_be_pushed_again(lab):
    lab.run("""class Fails:
    def __reduce__(self): return int, ('no',)
class Whole:
    part, n = Fails(), 3
whole = Whole()""")
    assert "`whole` cannot be received" in lab.fail("%ezpz_push whole").error
    assert by_rank(lab, "'Whole' in globals()") == [False, False]
    quietly(lab, "del Whole.part\n%ezpz_push whole")
    assert by_rank(lab, "(whole.n, type(whole) is Whole)") == [(3, True)] * 2


def test_a_nested_class_moves_even_if_its_outer_one_cannot(lab):
    code = "class Held:\n    stream = (n for n in ())\n    class Part: n = 3\npart = Held.Part()"
    assert "`Held` could not come along" in one_line(lab.run(f"{code}\n%ezpz_push part"))
    assert by_rank(lab, "part.n") == [3, 3]


def test_a_push_that_brings_a_new_definition_names_the_old_instances(lab):
    code = "class Plan:\n    n = {}\nplan = Plan()\n%ezpz_push plan".format
    lab.run(code(1))
    quietly(lab, code(2))
    on_ranks(lab, "kept = [plan]")
    quietly(lab, code(2))
    line = one_line(lab.run(code(3)))
    assert "`Plan` has a new definition" in line and "`kept` still" in line
    assert by_rank(lab, "(Plan.n, type(plan) is Plan, kept[0].n)") == [(3, True, 2)] * 2


def test_redefining_a_class_with_instances_gets_one_line(lab):
    define = "class Block(torch.nn.Module): pass\n"
    make = "block = Block(); block.me = [block]; stack = torch.nn.Sequential(Block())\n"
    on_ranks(lab, f"{define}{make}block")  # the output history keeps this one
    assert on_ranks(lab, define + make).text == ""
    for _ in range(2):
        line = one_line(on_ranks(lab, define))
        assert (
            "`Block` has a new definition, but `block`, `stack` still" in line and "make them again" in line
        )
        assert on_ranks(lab, "pass").text == ""
    assert on_ranks(lab, f"{define}{make}class Child(Block): pass\nchild = Child()").text == ""
    assert "but `child` still" in one_line(on_ranks(lab, define + make))
