import base64
import os
import re
import subprocess
import sys
import textwrap
import time

from ezpz_nb.history.pipeline.batch import Axes, make_batch
from ezpz_nb.history.pipeline.live_run import LiveRun, RunOptions
from ezpz_nb.history.storage.run_curves import make_dashboard_data


def launch(source, folder, ranks=1, env=None):
    """Run a script on plain processes, with no launcher that would end one for another's sake."""
    (folder / "script.py").write_text(textwrap.dedent(source))
    shared = {"WORLD_SIZE": str(ranks), "EZPZ_NB_MPI": "0", "EZPZ_NB_RENDEZVOUS": str(folder / "meeting")}
    processes = []
    try:
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}
            with open(folder / f"out{rank}", "w") as out, open(folder / f"err{rank}", "w") as err:
                environment = {**os.environ, **shared, **place, **(env or {})}
                command = [sys.executable, "script.py"]
                processes.append(
                    subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err)
                )
        codes = [process.wait(100) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        subprocess.CompletedProcess(
            [], code, *((folder / f"{name}{rank}").read_text() for name in ("out", "err"))
        )
        for rank, code in enumerate(codes)
    ]


def gathered(rows_by_rank, name="run"):
    """The LiveRun that rank 0 makes of `{rank: [(step, metrics), ...]}`."""
    run = LiveRun(name, len(rows_by_rank), RunOptions())
    for rank, rows in rows_by_rank.items():
        run.add(make_batch("key", name, rank, [(step, step / 50, metrics) for step, metrics in rows], Axes()))
    return run


def dashboard_data(rows_by_rank, name="run"):
    return make_dashboard_data([gathered(rows_by_rank, name)])


def picture_in(html):
    """The first panel."""
    return base64.b64decode(re.search(r'src="data:image/svg\+xml;base64,([^"]+)"', html)[1]).decode()


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result
