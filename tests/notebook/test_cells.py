"""What a %%distributed cell does and shows when nothing goes wrong, and its plain errors."""

import re
from pathlib import Path

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks


def test_ranks_start_with_the_standard_names(nb):
    assert by_rank(nb, "(rank, local_rank, world_size, str(device), dist.get_rank(), ezpz.get_rank())") == [
        (0, 0, 2, "cpu", 0, 0),
        (1, 1, 2, "cpu", 1, 1),
    ]
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
    on_ranks(nb, "import os\nfrom mpi4py import MPI")
    assert by_rank(nb, f"[os.environ[name] for name in {names}]")[1] == ["1", "1", "2", "2", "127.0.0.1"]
    assert by_rank(nb, "(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)") == [(0, 2), (1, 2)]
    assert sum(by_rank(nb, "torch.get_num_threads()")) <= max(2, by_rank(nb, "os.cpu_count()")[0])


def test_ddp_equals_one_process_on_the_joined_batch(nb):
    code = """
torch.manual_seed(0)
x, y = torch.randn(8, 5), torch.randn(8, 1)
def train(wrap, rows):
    torch.manual_seed(1)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in model.parameters()])
mine = slice(rank, None, 2)
together, alone, half = train(ezpz.wrap_model, mine), train(lambda m: m, slice(None)), train(lambda m: m, mine)
"""
    on_ranks(nb, code)
    assert max(by_rank(nb, "(together - alone).abs().max().item()")) < 1e-6
    assert min(by_rank(nb, "(half - alone).abs().max().item()")) > 1e-3


def test_equal_lines_appear_once_and_others_by_rank(nb):
    cell = on_ranks(
        nb, "print('same'); print('mine', rank)\nif rank: print('extra')\nprint('end')\nworld_size"
    )
    assert cell.text == "[0-1] same\n[0] mine 0\n[1] mine 1\n[1] extra\n[0-1] end\n[0-1] 2\n"


def test_output_streams_while_the_cell_runs(nb, tmp_path):
    flag = tmp_path / "go"
    wait = f"import os, time\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.02)"
    cell = nb.send(
        f"%%distributed\nif rank == 0: print('early')\nprint('working', end='')\n{wait}\nprint('.')"
    )
    nb.wait_for_text(cell, "working")
    flag.touch()
    assert nb.finish(cell).text == "[0] early\n[0-1] working.\n"


def test_python_c_and_subprocess_output_keep_their_order(nb):
    code = """import ctypes, logging, os, subprocess, sys
print('python')
ctypes.CDLL(None).printf(b'from C\\n')
subprocess.run(['echo', 'child'])
word = 'shell'
!echo {word}
os.write(2, b'raw\\n')
logging.getLogger('mine').warning('logged')
print('caf\\u00e9 <b>')"""
    cell = on_ranks(nb, code)
    lines = ["python", "from C", "child", "shell", "raw", "logged", "caf\u00e9 <b>"]
    assert cell.text == "".join(f"[0-1] {line}\n" for line in lines)
    assert cell.stream("stderr") == "[0-1] raw\n[0-1] logged\n"


def test_a_large_write_that_holds_the_gil_does_not_hang(nb):
    cell = on_ranks(nb, "import ctypes; n = ctypes.PyDLL(None).write(1, b'x' * 400_000 + b'\\n', 400_001)")
    assert "Too much output" in cell.text


def test_a_child_that_truncates_the_stream_loses_nothing_later(nb):
    cell = on_ranks(nb, "import os; os.system('echo replaced > /dev/stdout'); print('after')")
    assert cell.text == "[0-1] replaced\n[0-1] after\n"


def test_ipython_syntax_works(nb):
    cell = on_ranks(
        nb, "import asyncio\n%time x = 3\nawait asyncio.sleep(0.01)\nnames = !echo a\nx, list(names)"
    )
    assert "Wall time" in cell.text
    assert cell.text.endswith("[0-1] (3, ['a'])\n")
    assert on_ranks(nb, "x;").text == ""
    assert "Wall time" in on_ranks(nb, "%%time\nx").text
    assert "Docstring" in on_ranks(nb, "torch.ones?").text


def test_rich_output_is_folded_too(nb):
    code = """import pandas, matplotlib.pyplot as plt
display(pandas.DataFrame({'same': [1]}))
display(pandas.DataFrame({'mine': [rank]}))
plt.plot([1, 2]);"""
    cell = on_ranks(nb, code)
    assert [("same" in html, "mine" in html) for html in cell.data("text/html")] == [
        (True, False),
        (False, True),
        (False, True),
    ]
    assert len(cell.data("image/png")) == 1
    assert re.findall(r"\[[\d-]+\]", cell.stream("stdout"))[:3] == ["[0-1]", "[0]", "[1]"]


def test_displays_can_be_updated_and_cleared(nb):
    assert on_ranks(nb, "handle = display('a', display_id=True); handle.update('b')").text == "[0-1] 'b'\n"
    code = "from IPython.display import clear_output\nfor i in range(3): clear_output(wait=True); print(i)"
    assert on_ranks(nb, code).text == "[0-1] 2\n"


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_tqdm_gives_one_bar(nb, module):
    code = f"""import time\nfrom {module} import tqdm
for i in tqdm(range(5), mininterval=0):
    for j in tqdm(range(2), leave=False, mininterval=0): time.sleep(0.01 * (1 + rank))"""
    cell = on_ranks(nb, code)
    assert re.fullmatch(r"\[0-1\] 100%\|.*\| 5/5 \[.*\]\n", cell.text), cell.text


def test_an_inner_bar_never_takes_the_outer_ones_place(nb):
    # The kernel reads what a rank has written at any moment. Here it does so after every write.
    code = """import sys, time, tqdm
outer = tqdm.tqdm(total=2, desc='outer', bar_format='{desc} {n}')
write = sys.stderr.write
sys.stderr.write = lambda text: (write(text), time.sleep(0.08))[0]
try: inner = tqdm.tqdm(total=2, desc='inner', leave=False); time.sleep(0.3); inner.close()
finally: del sys.stderr.write
outer.leave = False; outer.close()"""
    cell = on_ranks(nb, code, "--ranks 0")
    looks = [message["content"].get("data", {}).get("text/plain") for message in cell.messages]
    assert all(look.startswith("[0] outer") for look in looks if look), looks
    assert cell.text == ""


def test_rich_gives_one_block_and_shows_what_is_printed(nb):
    pytest.importorskip("rich")
    code = """import rich.console, rich.progress
console = rich.console.Console(force_terminal=True); dist.barrier()
with console.status('thinking'): print('inside')
with rich.progress.Progress(console=console) as progress:
    tasks = [progress.add_task(name, total=30) for name in 'ab']
    for i in range(30):
        for task in tasks: progress.update(task, advance=1, refresh=True)
        if i % 20 == 0: print('step', i)
print('end')"""
    cell = on_ranks(nb, code)
    expected = r"\[0-1\] inside\n\[0-1\] a ━+ 100% \S+\n +b ━+ 100% \S+\n\[0-1\] step 0\n\[0-1\] step 20\n\[0-1\] end\n"
    assert re.fullmatch(expected, cell.text), cell.text


@pytest.mark.parametrize("heading", ["# why\n", "\n\n", " \n# why\n\n  # and how\n"])
def test_a_heading_may_stand_above_the_magic_and_counts_as_lines(nb, heading):
    place = "print(__import__('sys')._getframe().f_lineno)"
    line = heading.count("\n") + 2
    assert nb.run(f"{heading}%%distributed --ranks 1\n{place}").text == f"[1] {line}\n"
    assert "Wall time" in nb.run(f"{heading}%%distributed\n%%time\npass").text
    assert "no flags" in nb.fail(f"{heading}%%local --ranks 1\npass").error
    on_ranks(nb, "only_on_the_ranks = 1")
    code = f"{heading}%%distributed\nonly_on_the_r"
    reply = nb.client.complete(code, reply=True, timeout=30)["content"]
    assert reply["matches"] == ["only_on_the_ranks"] and code[reply["cursor_start"] :] == "only_on_the_r"
    nb.run("%ezpz_auto on")
    try:
        assert nb.run(f"{heading}%%local\n{place}").text == f"{line}\n"
        assert nb.run(f"{heading}%%distributed\n{place}").text == f"[0-1] {line}\n"
        assert nb.run(f"{heading}pass\n{place}").text == f"[0-1] {line}\n"
    finally:
        nb.run("%ezpz_auto off")


def test_a_flood_is_capped_and_stored_whole_in_a_file(nb):
    cell = on_ranks(nb, "for i in range(50_000): print('line', i)\nprint('the end')")
    assert len(cell.text) < 100_000 and len(cell.messages) < 200
    assert cell.text.startswith("[0-1] line 0\n") and cell.text.endswith("[0-1] the end\n")
    log = Path(re.search(r"All 100,002 lines are in (\S+)", cell.text)[1]).read_text().splitlines()
    assert [line for line in log if line.startswith("[1] line")] == [f"[1] line {i}" for i in range(50_000)]


def test_an_error_fails_the_cell_once_after_its_output(nb):
    cell = fails_on_ranks(nb, "print('before')\ndef f():\n    raise ValueError('boom')\nf()")
    assert cell.text.startswith("[0-1] before\nRanks 0-1 raised ValueError")
    assert cell.text.count("ValueError: boom") == 1
    assert f"Cell In[{cell.reply['execution_count']}], line 4, in f()" in cell.error
    assert "ezpz_nb" not in cell.error and "interactiveshell" not in cell.error


def test_different_errors_are_each_told(nb):
    assert "rank 1: bad 1" in fails_on_ranks(nb, "raise ValueError(f'bad {rank}')").error
    error = fails_on_ranks(nb, "if rank == 0: 1 / 0\n[][1]").error
    assert "Rank 0 raised ZeroDivisionError" in error and "Rank 1 raised IndexError" in error


@pytest.mark.parametrize(
    "code, shown",
    [
        ("x = (", "SyntaxError"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("%no_such_magic", "no_such_magic"),
        ("%time 1 / 0", "ZeroDivisionError"),
        ("%%capture\n1 / 0", "ZeroDivisionError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise ValueError('\\ud800')", "ValueError"),
    ],
)
def test_every_kind_of_failure_fails_the_cell_and_leaves_the_rank_alive(nb, code, shown):
    on_ranks(nb, "kept = 1")
    assert shown in fails_on_ranks(nb, code).error
    assert by_rank(nb, "kept") == [1, 1]


def test_ranks_can_be_chosen(nb):
    assert on_ranks(nb, "print(rank)", "--ranks 1").text == "[1] 1\n"
    assert nb.run("%distributed --ranks 0 print({rank})").text == "[0] {0}\n"
    assert nb.run("which = 1\n%distributed --ranks $which print('$which')").text == "[1] $which\n"


def test_ranks_follow_the_notebooks_folder_and_path(nb, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "only_here.py").write_text("VALUE = 7")
    nb.run(f"import os, sys; old = os.getcwd(); os.chdir({str(tmp_path)!r}); sys.path.append('library')")
    try:
        on_ranks(nb, "import os, only_here")
        assert by_rank(nb, "(os.getcwd(), only_here.VALUE)") == [(str(tmp_path), 7)] * 2
    finally:
        nb.run("os.chdir(old); sys.path.remove('library')")


def test_a_destroyed_default_group_is_replaced(nb):
    assert "new one" in on_ranks(nb, "dist.destroy_process_group.__wrapped__()").text
    assert "ZeroDivisionError" in fails_on_ranks(nb, "1 / rank; dist.barrier()").error
    assert on_ranks(nb, "x = torch.ones(1); dist.all_reduce(x); x.item()").text == "[0-1] 2.0\n"


@pytest.mark.parametrize(
    "code, advice",
    [
        ("%%distributed --ranks 2\nmark = 1", "choose from ranks 0-1"),
        ("%%distributed --ranks one\nmark = 1", "like 0,2-3"),
        ("%%distributed --rank 1\nmark = 1", "did you mean --ranks?"),
        ("%%distributed --timeout -1\nmark = 1", "above 0"),
        ("%%distributed --timeout nan\nmark = 1", "above 0"),
        ("%%distributed --profile gpu\nmark = 1", "torch"),
        ("%distributed", "Give a statement"),
        ("%ezpz_cluster start -n 0", "from 1"),
        ("%ezpz_cluster start -n 3", "restart"),
        ("%ezpz_cluster restart -n 100000", "memory"),
        ("%ezpz_cluster restart -n 2 --tp 3", "3"),
        ("%ezpz_cluster restart --keep -1", "minutes"),
        ("%ezpz_cluster stop -n 2", "no flags"),
        ("%ezpz_cluster strat", "start"),
        ("%ezpz_cluster start --env 'A=1", "quotes"),
        ("%ezpz_cluster attach", "stop first"),
        ("%ezpz_pull", "Name the variables"),
        ("%ezpz_pull a.b", "names of variables"),
        ("%ezpz_pull rank --rank 5", "no rank 5"),
        ("%ezpz_push not_defined", "no variable"),
        ("%ezpz_auto maybe", "on or off"),
        ("%ezpz_debug 9", "no rank 9"),
    ],
)
def test_a_mistake_gets_one_sentence_and_changes_nothing(nb, code, advice):
    on_ranks(nb, "mark = 0")
    error = nb.fail(code).error
    assert advice in error and error.startswith("UsageError: ") and error.count("\n") == 1
    assert by_rank(nb, "mark") == [0, 0]
