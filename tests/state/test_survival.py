"""What survives a snapshot also survives a push, a pull and the way to a spawned worker."""

import pytest

from tests.notebook import moving
from tests.notebook.helpers import by_rank, on_ranks

lab = moving.lab

AWKWARD = """
import functools, threading, warnings, weakref, xml.dom.minidom, torch

def counter():
    count = 0
    def up():
        nonlocal count; count += 1
    return up, lambda: count

def make():
    net = torch.nn.Linear(2, 1, bias=False); torch.nn.init.ones_(net.weight)
    net.weight.register_hook(lambda gradient: 2 * gradient); net.weight.label = 'first'
    optimizer = torch.optim.SGD(net.parameters(), 1.0); optimizer.steps = []
    optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.steps.append('taken'))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    generator = torch.Generator().manual_seed(1)
    return dict(
        net=net, optimizer=optimizer, scheduler=scheduler, lock=threading.Lock(), weak=weakref.ref(net),
        closures=counter(), cached=functools.lru_cache(lambda x: x + 1), generator=generator,
        parse=lambda: xml.dom.minidom.parseString('<a/>').firstChild.tagName,
    )

def use(things):
    net, optimizer, (up, read) = things['net'], things['optimizer'], things['closures']
    net.weight.register_hook(lambda gradient: gradient)  # it must not replace the hook that has arrived
    with things['lock'], warnings.catch_warnings():
        warnings.simplefilter('error')  # a scheduler warns if it has lost track of its optimizer
        net(torch.ones(2)).backward(); optimizer.step(); things['scheduler'].step(); up()
    drawn = torch.randint(1000, (), generator=things['generator']).item()
    is_same_draw = drawn == torch.randint(1000, (), generator=torch.Generator().manual_seed(1)).item()
    return [
        net.weight.tolist(), net.weight.label, optimizer.steps, optimizer.param_groups[0]['lr'],
        things['weak']() is net, read(), things['cached'](1), is_same_draw, things['parse'](),
    ]
"""
EXPECTED = [[[-1, -1]], "first", ["taken"], 0.5, True, 1, 2, True, "a"]


def test_a_snapshot(lab, tmp_path):
    on_ranks(lab, f"{AWKWARD}things = make()")
    lab.run(
        f"%ezpz_cluster save {tmp_path}/snapshot\n%distributed del things\n%ezpz_cluster restore {tmp_path}/snapshot"
    )
    assert by_rank(lab, "use(things)") == [EXPECTED] * 2


def test_a_push(lab):
    lab.run(f"{AWKWARD}things = make()\n%ezpz_push things use")
    assert by_rank(lab, "use(things)") == [EXPECTED] * 2


def test_a_pull(lab):
    on_ranks(lab, f"{AWKWARD}things = make()")
    lab.run("%ezpz_pull things use")
    assert lab.value("use(things)") == EXPECTED


def test_a_spawned_worker(lab):
    code = f"""import multiprocessing
things = make(); wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3))
def work(): return use(things), wrapped(torch.ones(2)).shape
if rank == 0:
    with multiprocessing.get_context('spawn').Pool(1) as pool:
        assert pool.apply_async(work).get(90) == ({EXPECTED}, (3,))"""
    assert "Workers do not get" not in on_ranks(lab, AWKWARD + code).text


@pytest.mark.timeout(300)
def test_a_compiled_function_is_pulled_as_the_call_that_made_it(lab):
    on_ranks(lab, "double = torch.compile(lambda x: 2 * x, backend='eager')")
    lab.run("import torch\n%ezpz_pull double")
    assert lab.value("double(torch.ones(1)).item()") == 2
