"""A submitted notebook on a real kernel, in a job that nothing cuts off."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import nbformat

import ezpz_nb
from tests.batch import notebooks
from tests.batch.notebooks import Output

TALKING = [
    "import logging, sys, time\nfrom IPython.display import clear_output, display\n"
    "def say(*words, **options): print(*words, **options, flush=True); time.sleep(0.05)",
    "print('one'); time.sleep(0.5); print('two')",
    "for number in range(5): say(number, end=' é')",
    "say('a'); display('shown'); say('b'); say('c'); say('d', file=sys.stderr); say('e', file=sys.stderr); 6 * 7",
    "logging.basicConfig(format='%(message)s', force=True)\n"
    "for number in range(3): logging.warning(number); time.sleep(0.05)",
    "say('a'); say('b'); handle = display('old', display_id=True); say('c'); say('d'); handle.update('new')",
    "for number in range(3): clear_output(wait=True); say('round'); say(number)",
    ("say('a'); say('b'); 1 / 0", "raises-exception"),
]


def shown_by(cell):
    """Each output's kind and text. Text that a front end would show in one piece is joined."""
    found = []
    for kind, alike in itertools.groupby(cell.outputs, lambda each: each.get("name", each.output_type)):
        texts = (each.get("text") or each.get("ename") or each.data["text/plain"] for each in alike)
        found.append((kind, "".join(texts)))
    return found


def test_the_output_has_the_text_that_nbconvert_gives(queue):
    source = notebooks.write(Path("a.ipynb"), [*TALKING, "for part in 'abc': say(f'\\r{part}', end='')"])
    submission = queue.submit(source, "--time", 5)
    assert queue.run(submission.jobs()[0]) == 0
    command = ["-m", "nbconvert", "--to", "notebook", "--execute", source, "--output", "plain.ipynb"]
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    output, expected = Output(submission.output), nbformat.read("plain.ipynb", 4).cells[:-1]
    assert list(map(shown_by, output.cells[:-1])) == list(map(shown_by, expected))
    assert (output[1], output[-1]) == ("one\ntwo\n", "c")


def test_a_notebook_that_ends_with_stop_leaves_a_snapshot_with_what_its_parameters_gave(queue):
    Path("sub").mkdir()
    Path("sub/beside.py").touch()
    cells = [
        "import beside\n%load_ext ezpz_nb\n%ezpz_cluster start -n 2",
        ("%%distributed\nlr = 1.0\nleast = lr / 4\nwidth = 8", "parameters"),
        "%%distributed\nimport beside, time\nrates = torch.tensor([lr, least])\nprint('a'); time.sleep(0.3); print('b')",
        "%%distributed\nezpz.log(loss=1.0)",
        "runs = %ezpz_metrics --list\nprint(runs[['lr', 'least', 'width']].values.tolist())",
        "%ezpz_cluster stop",
    ]
    submission = queue.submit(
        notebooks.write(Path("sub/a.ipynb"), cells), "--time", 5, "-n", 1, "--set", "lr=2"
    )
    assert queue.run(submission.jobs()[0]) == 0
    output = Output(submission.output)
    assert output[4] == "[[2, 'lr / 4', 8]]\n"
    path = re.search(r"%ezpz_cluster restore (\S+)", output.heading)[1]
    assert ezpz_nb.read_snapshot(path)["rates"].tolist() == [2, 0.5] and re.findall("[ab]", output[2]) == [
        "a",
        "b",
    ]
