"""Full disks and deleted folders. A limit on the size of files stands in for a full disk, and needs no root."""

import contextlib
import os

import pytest

from ezpz_nb.history.storage.spill import Spill
from tests.notebook.helpers import assert_collectives_work, by_rank, eventually, on_ranks

LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))"
METRICS = "get_ipython().run_line_magic('ezpz_metrics', '')"


@contextlib.contextmanager
def full_disks(kernel, room=0):
    on_ranks(kernel, LIMIT.format(room))
    try:
        yield
    finally:
        on_ranks(kernel, LIMIT.format(-1))


def test_print_works_without_room_and_other_output_is_not_lost_in_silence(nb):
    with full_disks(nb):
        cell = on_ranks(nb, "import os, sys; print('é' * 3); sys.stdout.buffer.write(b'bytes\\n');")
        assert cell.stream("stdout") == "[0-1] ééé\n[0-1] bytes\n"
        assert "Cannot write in $TMPDIR" in on_ranks(nb, "os.system('echo lost');").stream("stderr")
    assert on_ranks(nb, "print('one'); os.system('echo two');").text == "[0-1] one\n[0-1] two\n"


def test_a_run_without_a_file_is_not_mistaken_for_the_one_before(nb):
    log = "ezpz.History(name='twice').update({{'x': {}}});"
    on_ranks(nb, log.format(1))
    with full_disks(nb):
        on_ranks(nb, log.format(2))
        for flags in ("", "--run -1", "--run twice", "--plot", "--name other"):
            assert "twice has no file. Cannot write" in nb.fail(f"%ezpz_metrics {flags}").error
    assert nb.value(f"{METRICS}.x.tolist()") == [2]
    assert nb.value("len(__import__('glob').glob('outputs/runs/*twice*'))") == 2


def test_a_part_of_a_run_says_so_and_the_rest_is_written_unasked(nb, tmp_path):
    path = tmp_path / "run.jsonl"
    on_ranks(nb, f"history = ezpz.History(jsonl_path={str(path)!r}); history.update({{'x': 1}});")
    with full_disks(nb, room=path.stat().st_size + 10):
        on_ranks(nb, "history.update({'x': 2});")
        assert by_rank(nb, "history.history") == [{"x": [1, 2]}] * 2
        cell = nb.run(f"print({METRICS}.x.tolist())")
        assert cell.stream("stdout") == "[1]\n" and "is not whole" in cell.stream("stderr")
    eventually(lambda: len(path.read_text().splitlines()) == 5)
    assert nb.run(f"print({METRICS}.x.tolist())").text == "[1, 2]\n"


def test_bytes_that_cannot_spill_stay_in_memory(monkeypatch):
    spill, write, data = Spill(4), os.pwrite, bytes(range(40))

    def fill_up(descriptor, chunk, offset):
        if offset >= 13:
            raise OSError(28, "No space left on device")
        return write(descriptor, chunk[: 13 - offset], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", fill_up)
        for start in (0, 10, 20):
            spill.append(data[start : start + 10])
        assert all(spill.read(start, 9) == data[:30][start : start + 9] for start in range(35))
    spill.append(data[30:])
    assert spill.read(0, 100) == data


def test_a_restart_without_room_in_the_home_folder_keeps_the_ranks(nb):
    on_ranks(nb, "kept = 3")
    code = f"{LIMIT.format(100_000)}\ntry:\n    %ezpz_cluster restart\nfinally:\n    {LIMIT.format(-1)}"
    error = nb.fail(code).error
    assert error.startswith("UsageError: Cannot write in") and "EZPZ_NB_HOME" in error
    assert by_rank(nb, "kept") == [3, 3]


def test_a_push_without_a_temporary_folder_says_so(nb, tmp_path):
    on_ranks(nb, "import tempfile; kept = 4; real, tempfile.tempdir = tempfile.tempdir, '/no/such/folder'")
    try:
        assert "Variables move through a socket in $TMPDIR" in nb.fail("kept = 5\n%ezpz_push kept").error
    finally:
        on_ranks(nb, "tempfile.tempdir = real")
    assert by_rank(nb, "kept") == [4, 4]


@pytest.fixture
def folder(nb, tmp_path):
    """The working directory of the notebook and its ranks."""
    (path := tmp_path / "work").mkdir()
    nb.run(f"import os; home = os.getcwd(); os.chdir({str(path)!r})\n%distributed import os")
    yield path
    nb.run("os.chdir(home)")


def test_a_deleted_working_directory_is_named_and_one_made_again_is_used(nb, folder):
    folder.rmdir()
    for line in ("distributed 1", "ezpz_metrics --list", "ezpz_cluster restart", "ezpz_cluster doctor"):
        assert nb.fail(f"%{line}").error.startswith("UsageError: The working directory has been deleted")
    folder.mkdir()
    nb.run(f"%cd {folder}")
    assert by_rank(nb, "os.getcwd()") == [str(folder)] * 2
    assert_collectives_work(nb)


def test_logging_outlives_the_working_directory(nb, folder):
    code = "dist.barrier(); rank or os.rmdir(os.getcwd()); dist.barrier(); ezpz.log(x=7)"
    assert "so this run is in" in on_ranks(nb, code).text
    assert nb.value(f"{METRICS}.x.tolist()") == [7]
