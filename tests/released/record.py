"""Record a release: `PYTHONPATH=CHECKOUT python tests/released/record.py COMMIT`.

It writes the release's stored files to a new folder beside this file, and replaces interface.json. Use the
Python and torch that the README's tests run on, since a snapshot's objects belong to that torch.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import nbformat
import surface
import torch
import training

import ezpz_nb as ezpz
from ezpz_nb import cli
from ezpz_nb.job import machines
from ezpz_nb.job.machines import machine_for

MACHINE = {
    "name": "Ours",
    "hosts": ["gpu*"],
    "when": {"SLURM_CLUSTER_NAME": "ours"},
    "devices_per_node": 2,
    "cpu_bind": {"2": "mask_cpu:0xff,0xff00"},
    "interface": "ib0",
    "env": {"NCCL_SOCKET_IFNAME": "ib0"},
    "queue": "debug",
    "account": "ours",
    "gpus_per_node": 2,
    "directives": ["--constraint=gpu"],
    "setup": ["module load cuda"],
}
JOB = {
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NODELIST": "gpu[01-02]",
    "SLURM_NTASKS": "4",
    "SLURM_TASKS_PER_NODE": "2(x2)",
    "SLURM_JOB_CPUS_PER_NODE": "16,8",
    "SLURM_JOB_END_TIME": "4102444800",
}

HERE = "/proc/self/cwd"  # an absolute path that is right wherever the files are copied to
# Keeps the recording machine's paths out of the snapshot, and changes nothing else in it.
WITHOUT_PATHS = """
import os, pathlib, sys
from ezpz_nb.state import pickling
reduce_code = pickling.reduce_code
pickling.reduce_code = lambda code: reduce_code(code.replace(co_filename=os.path.basename(code.co_filename)))
sys.kept_path, sys.path = sys.path, []
if run := history._stream.run:
    vars(run.options)["parent"] = pathlib.Path("outputs/runs")
"""


def linear():
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    return model


def train():
    """On each of two ranks."""
    backend = ezpz.get_backend("ddp")
    model, _ = backend.wrap(linear(), lambda parameters: torch.optim.SGD(parameters, lr=0.5, momentum=0.5))
    history = ezpz.History(report_dir="run", config={"lr": 0.5, "note": "naïve"}, name="first")
    for step in range(2):
        loss = model(torch.full((2,), backend.rank + 1.0)).sum()
        backend.backward(loss)
        backend.step()
        history.update({"loss": loss, "train/tokens": 8 * step}, step=step)
    history.update({"loss": float("inf" if backend.rank else "nan")}, step=2)
    backend.save(f"{HERE}/checkpoint", extra={"epoch": 7})


def write_run_and_checkpoint():
    subprocess.run([sys.executable, "-m", "ezpz_nb", "launch", "-n", "2", __file__, "train"], check=True)
    rename = "get_ipython().run_line_magic('ezpz_metrics', '--run run --name renamed')"
    subprocess.run([sys.executable, "-m", "IPython", "--ext", "ezpz_nb", "-c", rename], check=True)


def write_state():
    Path("state").mkdir()
    content = {"version": machines.VERSION, "machines": [MACHINE]}
    Path("state/machines.json").write_text(json.dumps(content, indent=1) + "\n")
    environ = {"EZPZ_NB_HOME": "state", "PATH": os.path.abspath("state"), **JOB}  # no scheduler is asked
    assert machine_for("gpu01", {**environ, **MACHINE["when"]}).name == "Ours"
    with mock.patch.dict(os.environ, environ, clear=True), mock.patch("socket.gethostname", lambda: "login1"):
        assert cli.main(["jobenv", "save"]) == 0


def write_snapshot():
    with ezpz.Cluster(n=2) as cluster:
        cluster.run(training.SET_UP)
        cluster.run(training.BEFORE_THE_SNAPSHOT)
        cluster.save("outputs/first")  # it imports all that the next save needs
        cluster.run(f"exec({WITHOUT_PATHS!r}, {{'history': history}})")
        cluster.save("snapshot")
        cluster.run(f"import sys; sys.path += sys.kept_path; {training.AS_IF_UNBROKEN};")
        Path("snapshot-expected.json").write_text(json.dumps(cluster.pull_all("state()")) + "\n")
    run = Path("snapshot-run/metrics.jsonl")
    rows = [line for line in run.read_text().splitlines(keepends=True) if json.loads(line).get("step", 0) < 2]
    run.write_text("".join(rows))


def write_submitted_job(scratch):
    """A notebook's job that has finished, under a stand-in for Slurm that runs it at once."""
    programs = Path(scratch, "bin")
    programs.mkdir()
    for name, script in (("sbatch", "cat > /dev/null; echo 77"), ("squeue", ""), ("scancel", "")):
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    tagged = nbformat.v4.new_code_cell("lr = 0.1", metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[tagged]), "sweep.ipynb")
    environ = {"EZPZ_NB_HOME": os.path.abspath("state"), "PATH": f"{programs}:{os.environ['PATH']}"}
    with mock.patch.dict(os.environ, environ):
        assert cli.main(["submit", "sweep.ipynb", "--time", "5", "--set", "lr=0.5"]) == 0
        (script,) = Path("state/batch").glob("*/job.sh")
        subprocess.run(["bash", script], check=True)
    private = {os.getcwd(): HERE, sys.executable: "python", f'"{socket.gethostname()}"': '"login1"'}
    shutil.move("outputs/jobs", "jobs")  # git ignores outputs
    private[f"{HERE}/outputs/jobs"] = f"{HERE}/jobs"
    for file in filter(Path.is_file, [*Path("jobs").rglob("*"), *Path("state/batch").rglob("*")]):
        if file.suffix == ".ipynb" and "source" not in file.parts or file.suffix == ".log":
            file.unlink()  # their text is for people, and names this machine
            continue
        text = file.read_text()
        for old, new in private.items():
            text = text.replace(old, new)
        file.write_text(text)


def write_interface():
    commands = json.loads(subprocess.check_output([sys.executable, surface.__file__]))
    interface = {
        "signatures": surface.documented_signatures(),
        "backend_options": surface.backend_options(),
        "runnable_modules": [name for name in surface.runnable_modules() if f"-m {name}" in surface.manual()],
        "commands": commands,
    }
    Path(__file__).with_name("interface.json").write_text(
        json.dumps(interface, indent=1, sort_keys=True) + "\n"
    )


def main(commit):
    target = Path(__file__).with_name(commit)
    if target.exists():
        sys.exit(f"{target} exists, and a release is recorded once.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(EZPZ_NB_HOME=f"{scratch}/home", IPYTHONDIR=f"{scratch}/ipython", TORCH_DEVICE="cpu")
        draft = Path(scratch, "draft")
        draft.mkdir()
        os.chdir(draft)
        write_run_and_checkpoint()
        write_state()
        write_snapshot()
        write_submitted_job(scratch)
        shutil.rmtree("outputs")
        private = [scratch, sys.prefix, str(surface.PACKAGE.parent), str(Path.home()), socket.gethostname()]
        for file in filter(Path.is_file, draft.rglob("*")):
            if leaked := [text for text in private if text.encode() in file.read_bytes()]:
                sys.exit(f"{file.name} names this machine: {leaked}")
        shutil.copytree(draft, target)
        write_interface()


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main(*sys.argv[1:])
