"""Completion, help, input, the debugger, workers and background cells."""

import os

import pytest

from tests.notebook.helpers import (
    assert_collectives_work,
    by_rank,
    completions,
    eventually,
    fails_on_ranks,
    on_ranks,
    states,
    stop,
)

TRAIN = """import time
lr, used, step = 1, [], 0
while lr:
    step += 1
    total = torch.ones(1); dist.all_reduce(total)
    used.append(lr)
    time.sleep(0.01 * rank)
    ezpz.log(step=step, lr=lr)"""


def test_completion_and_help_come_from_rank_0(nb):
    on_ranks(
        nb, "class Thing:\n    'A remote thing.'\nremote = Thing(); setattr(remote, f'made_on_{rank}', 1)"
    )
    lines = ("%distributed ", "%ezpz_inspect ", "found = %ezpz_inspect ", "%ezpz_pull x ")
    for start in ("%%distributed --ranks 0\nx = 1\n", *lines):
        assert completions(nb, f"{start}remote.made") == [f"{start}remote.made_on_0"]
    assert completions(nb, "remote.made") == []
    help_text = nb.client.inspect("%%distributed\nremote", reply=True, timeout=10)["content"]["data"]
    assert "A remote thing." in help_text["text/plain"]
    assert "A remote thing." in on_ranks(nb, "remote?").text
    signature = nb.client.inspect(
        "%%distributed\ntorch.nn.parallel.DistributedDataParallel(", reply=True, timeout=10
    )
    assert "device_ids" in signature["content"]["data"]["text/plain"].partition("Docstring")[0]


def test_completion_does_not_wait_for_busy_ranks(nb):
    on_ranks(nb, "import time; time.sleep(600)", "--background")
    assert "%%distributed\nprint" in completions(nb, "%%distributed\nprin")
    nb.run("%ezpz_cluster interrupt")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_can_use_a_dataset_from_a_cell(nb, method):
    code = f"""scale = 3
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, i):
        if i == 0: print('in a worker')
        return torch.tensor(i * scale)
loader = torch.utils.data.DataLoader(Numbers(), 2, num_workers=2, multiprocessing_context={method!r}, collate_fn=lambda b: sum(b))
[int(batch) for batch in loader]"""
    assert on_ranks(nb, code, "--ranks 1").text.endswith("[1] in a worker\n[1] [3, 15]\n")


def test_autoreload_picks_up_an_edit(nb, tmp_path):
    module = tmp_path / "edited.py"
    module.write_text("def value(): return 1")
    on_ranks(
        nb,
        f"%load_ext autoreload\n%autoreload 2\nimport sys; sys.path.append({str(tmp_path)!r})\nimport edited",
    )
    module.write_text("def value(): return 22")
    os.utime(module, (module.stat().st_mtime + 5,) * 2)
    assert by_rank(nb, "edited.value()") == [22, 22]
    on_ranks(nb, "%autoreload 0")


def test_input_asks_once(nb):
    nb.answers[:] = ["only zero", "Ada", "secret"]
    on_ranks(
        nb,
        "import getpass\nif rank == 0: input('first? ')\ndist.barrier()\nname = input('name? '); word = getpass.getpass()",
    )
    assert nb.prompts == ["first? ", "name? ", "Password: "]
    assert by_rank(nb, "(name, word)") == [("Ada", "secret")] * 2


def test_stop_ends_a_wait_for_input(nb):
    cell = nb.send("%%distributed\ninput('never answered')")
    nb.wait_until(lambda: nb.prompts)
    assert stop(nb, cell).reply["ename"] == "CellInterrupted" and "Stopped" in cell.error
    assert_collectives_work(nb)


def test_the_lowest_rank_at_a_breakpoint_gets_the_prompt(nb):
    nb.answers[:] = ["p f'I am {rank}'", "x += 10", "next", "next", "continue"]
    cell = on_ranks(nb, "x = torch.ones(1)\nbreakpoint()\ndist.all_reduce(x)\ny = 1\nz = 2")
    assert "[0] 'I am 0'" in cell.text and "I am 1" not in cell.text
    assert nb.prompts == ["ipdb> "] * 5
    assert by_rank(nb, "x.item()") == [12, 12]


def test_a_breakpoint_on_one_rank_can_be_quit(nb):
    nb.answers[:] = ["p f'I am {rank}'", "quit"]
    cell = fails_on_ranks(nb, "def f():\n    if rank == 1: breakpoint()\n    dist.barrier()\nf()")
    assert "[1] 'I am 1'" in cell.text and "debugger was quit" in cell.error
    assert_collectives_work(nb)


def test_post_mortem_opens_on_the_rank_that_failed(nb):
    fails_on_ranks(nb, "def f(secret):\n    assert rank == 0\n    dist.barrier()\nf(40 + rank)")
    nb.answers[:] = ["p secret", "quit"]
    assert "[1] 41" in nb.run("%ezpz_debug").text
    assert_collectives_work(nb)


def test_a_background_cell_can_be_watched_and_steered(nb):
    cell = on_ranks(nb, f"{TRAIN}\nprint('ended')", "--background")
    assert nb.run("print('local')").text == "local\n"
    assert states(nb) == ["busy", "busy"]
    assert "background cell is running" in fails_on_ranks(nb, "pass").error
    nb.run("%ezpz_pull step --all")
    first, second = nb.value("step")
    assert first == second > 0
    nb.wait_until(lambda: cell.data("text/html"))
    assert nb.value("len(get_ipython().run_line_magic('ezpz_metrics', ''))") > 0
    nb.run("lr = 2\n%ezpz_push lr\nlr = 0\n%ezpz_push lr")
    assert nb.run("%ezpz_cluster wait").text == ""
    nb.wait_for_text(cell, "[0-1] ended")
    used = by_rank(nb, "used")
    assert used[0] == used[1] and used[0][0] == 1 and used[0][-1] == 2


def test_a_background_failure_is_never_lost(nb):
    cell = on_ranks(nb, "import time; time.sleep(0.2); 1 / rank; dist.barrier()", "--background")
    nb.wait_for_text(cell, "ZeroDivisionError: division by zero")
    eventually(lambda: "The background cell failed (Rank 0 raised ZeroDivisionError)" in nb.run("pass").text)
    assert_collectives_work(nb)
    assert "ZeroDivisionError" in nb.fail("%ezpz_cluster wait").error
    assert nb.run("%ezpz_cluster wait").text == ""


def test_completion_goes_through_modules_and_calls_nothing(nb):
    on_ranks(
        nb,
        "net = torch.nn.ModuleDict({'encoder': torch.nn.Sequential(torch.nn.Linear(2, 2))})\n"
        "deep = torch.nn.parallel.DistributedDataParallel(net)",
    )
    for path in ("deep.module.encoder[0].", "print(deep.module['encoder'][-1]."):
        assert completions(nb, f"%%distributed\n{path}wei") == [f"%%distributed\n{path}weight"]
    assert "%%distributed\ndeep.module.encoder" in completions(nb, "%%distributed\ndeep.module.")
    completions(nb, "%%distributed\ndeep.module.eval().encoder.")
    assert by_rank(nb, "net.training") == [True, True]
