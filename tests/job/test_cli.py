"""`ezpz-nb` on one machine, with real launchers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pexpect
import psutil
import pytest

from ezpz_nb.job.launch.mpi import find_library

OPEN_MPI = shutil.which("mpiexec.openmpi")
needs_open_mpi = pytest.mark.skipif(not OPEN_MPI, reason="needs Debian's openmpi-bin")
every_launcher = pytest.mark.parametrize(
    "launcher", ["mpiexec", pytest.param("openmpi", marks=needs_open_mpi), "none"]
)
COMMAND = [sys.executable, "-m", "ezpz_nb"]

PRELUDE = """
import json, os, signal, subprocess, sys, time
from ezpz_nb.job.launch.environment import launcher_rank
rank = launcher_rank(os.environ)
def say(*words):
    os.write(1, json.dumps(words).encode() + b"\\n")
if os.environ["EZPZ_NB_MPI"] == "1":
    from mpi4py import MPI
"""
WAITS_WITH_A_DAEMON = """
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
say(os.getpid(), daemon.pid, os.getppid())
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(*parts):
    Path("job.py").write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
    return "job.py"


def run(*words, env=(), stdin=""):
    env = {**os.environ, **dict(env)}
    return subprocess.run([*COMMAND, *words], env=env, input=stdin, capture_output=True, text=True)


def printed(result):
    return sorted(json.loads(line) for line in result.stdout.splitlines())


@pytest.fixture
def start():
    started = []

    def start_two_ranks(launcher, path):
        process = subprocess.Popen(
            [*COMMAND, "launch", "-n2", "--launcher", launcher, path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        pids = [pid for _ in range(2) for pid in json.loads(process.stdout.readline())]
        return process, [*map(psutil.Process, pids), *psutil.Process(process.pid).children()]

    yield start_two_ranks
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


@every_launcher
def test_more_ranks_than_cores_get_their_arguments_variables_and_input(launcher, tmp_path):
    size = min(os.cpu_count() + 1, 5)
    path = script("""
        size = MPI.COMM_WORLD.size if "MPI" in globals() else int(os.environ["WORLD_SIZE"])
        text = sys.stdin.read() if rank == 0 else ""
        say(rank, size, sys.argv, os.environ["A"], os.environ["B"], text, len(os.sched_getaffinity(0)))
    """)
    arguments = ["-n", ":", "", "$HOME 'x'", "--", "--help"]
    flags = ["-n", str(size), "--launcher", launcher, "--env", "A=a b"]
    result = run(
        "launch", *flags, path, *arguments, env={"B": "b", "RANK": "9", "PMI_RANK": "9"}, stdin="typed"
    )
    cores = len(os.sched_getaffinity(0))
    assert (result.returncode, result.stderr) == (0, "")
    assert printed(result) == [
        [rank, size, [path, *arguments], "a b", "b", "" if rank else "typed", cores] for rank in range(size)
    ]
    assert not any((tmp_path / "home" / "runs").iterdir())


def test_a_script_and_a_module_run_as_under_python():
    Path("package").mkdir()
    Path("package/job.py").write_text(
        textwrap.dedent("""
            import multiprocessing, sys
            def double(x: int):
                return 2 * x
            if __name__ == "__main__":
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.map(double, [1, 2]), __file__, sys.argv, sys.path[:2], double.__annotations__)
        """)
    )
    for program in (["package/job.py", "a"], ["-m", "package.job", "a"]):
        expected = subprocess.check_output([sys.executable, *program], text=True)
        assert run("launch", "-n", "1", *program).stdout == expected


def test_a_command_runs_from_an_environment_that_is_not_activated():
    result = run(
        "launch", "-n", "2", "--", "sh", "-c", "echo $EZPZ_NB_MPI; exit 9", env={"PATH": "/usr/bin:/bin"}
    )
    assert (result.returncode, set(result.stdout.split())) == (9, {"1"})


@every_launcher
def test_a_failed_rank_gives_its_code_and_the_others_may_clean_up(launcher):
    path = script("""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), say("saved"), sys.exit(0)))
        if rank == 0:
            open("ready", "w").close()
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        sys.exit(6)
    """)
    result = run("launch", "-n", "2", "--launcher", launcher, path)
    assert (result.returncode, printed(result)) == (6, [["saved"]])
    assert "rank 1 on" in result.stderr and "exited with code 6" in result.stderr


def test_a_traceback_starts_at_the_script_and_a_crash_is_named():
    result = run("launch", "-n", "1", script("1 / 0"))
    assert (result.returncode, result.stderr.count("  File ")) == (1, 1)
    result = run("launch", "-n", "2", script("os.kill(os.getpid(), 9) if rank else time.sleep(600)"))
    assert result.returncode == 137
    assert "rank 1 on" in result.stderr and "died of signal 9" in result.stderr


@every_launcher
def test_signals_reach_every_rank_once_and_nothing_is_left(start, launcher, tmp_path):
    handlers = """
        signal.signal(signal.SIGUSR1, lambda *_: say("usr1"))
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(rank), say("term"), sys.exit(3)))
    """
    process, others = start(launcher, script(handlers, WAITS_WITH_A_DAEMON))
    process.send_signal(signal.SIGUSR1)
    assert [process.stdout.readline() for _ in range(2)] == ['["usr1"]\n'] * 2
    process.terminate()
    # When one rank's parent exits without MPI_Finalize, hydra may kill the other, and then prints a banner.
    output = process.stdout.read().partition("\n=====")[0]
    assert (output, process.wait()) == ('["term"]\n' * 2, 3)
    assert alive(others) == []
    assert not any((tmp_path / "home" / "runs").iterdir())


@every_launcher
def test_a_terminal_can_type_to_rank_0_and_press_ctrl_c(launcher):
    path = script("""
        try:
            say("heard " + input() if rank == 0 else "idle")
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(0.2)
            say("interrupted")
    """)
    terminal = pexpect.spawn(COMMAND[0], [*COMMAND[1:], "launch", "--launcher", launcher, path], timeout=60)
    terminal.sendline("hello")
    for _ in range(2):
        terminal.expect(["heard hello", "idle"])
    terminal.sendintr()
    assert (terminal.read().count(b"interrupted"), terminal.wait()) == (2, 0)


def test_a_second_ctrl_c_ends_ranks_that_ignore_the_first(start):
    handlers = """
        signal.signal(signal.SIGINT, lambda *_: say("ignored"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    """
    process, others = start("mpiexec", script(handlers, WAITS_WITH_A_DAEMON))
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == '["ignored"]\n'
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), alive(others)) == (130, [])


@every_launcher
def test_nothing_is_left_when_the_command_itself_is_killed(start, launcher):
    process, others = start(launcher, script(WAITS_WITH_A_DAEMON))
    late_parent = others[5]
    late_parent.suspend()
    process.kill()
    time.sleep(0.1)
    late_parent.resume()
    process.communicate(timeout=30)  # ends when the last holder of the pipe has gone
    psutil.wait_procs(alive(others), timeout=1)
    assert alive(others) == []


def test_a_dry_run_prints_a_command_that_works_and_starts_nothing(tmp_path):
    result = run("launch", "--dry-run", "-n", "2", "--env", "A=$x y", script("say(rank, os.environ['A'])"))
    assert result.stdout.startswith("Ranks:      2 ranks on")
    assert not (tmp_path / "home").exists()
    command = result.stdout.split("Command:")[1]
    assert printed(subprocess.run(command, shell=True, capture_output=True)) == [[0, "$x y"], [1, "$x y"]]


@pytest.mark.parametrize(
    "words, message",
    [
        ("launch", "Nothing to launch"),
        ("launch absent.py", "There is no script absent.py"),
        ("launch -- absent", "There is no program absent"),
        ("launch -n 0 -m this", "-n takes"),
        ("launch -n 1000000 -m this", "GB of memory"),
        ("jobenv load", "No job has been saved"),
    ],
)
def test_a_mistake_gets_one_line(words, message):
    result = run(*words.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_a_flag_that_the_launcher_refuses_is_explained():
    result = run("launch", "--launcher-args", "--frobnicate", "--", "true")
    assert result.returncode != 0
    assert "check --launcher-args" in result.stderr and "The command was:" in result.stderr


def test_the_smoke_test_gets_the_flags_that_are_not_the_launchs():
    result = run("test", "--train-iters", "3", "-n", "2", "--backend=ds", "--dry-run", "--pp", "2")
    assert result.stdout.rstrip().endswith("-m ezpz_nb.test_dist --train-iters 3 --backend=ds --pp 2")
    assert "2 ranks" in result.stdout


def test_the_doctor_proves_a_collective_even_without_mpi(tmp_path):
    result = run("doctor", env={"MPI4PY_LIBMPI": str(tmp_path / "absent.so")})
    assert result.returncode == 0, result.stdout
    assert "warn  MPI         No MPI found" in result.stdout and "pip install mpich" in result.stdout
    assert "ok    Collective  all_reduce counted 2 of 2 ranks" in result.stdout


@needs_open_mpi
def test_the_doctor_names_a_launcher_that_does_not_suit_the_library():
    library = find_library(os.environ)
    if library.kind != "mpich":
        pytest.skip("needs the mpich wheel")
    result = run("doctor", "--launcher", OPEN_MPI, env={"MPI4PY_LIBMPI": library.path})
    assert result.returncode == 1
    assert "FAIL  MPI" in result.stdout and "FAIL  Collective" in result.stdout
