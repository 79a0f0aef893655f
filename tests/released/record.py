"""Record a release in a new folder beside this file: `PYTHONPATH=CHECKOUT python tests/released/record.py`.

Use the oldest Python and torch that we support. Their files open on all later ones, and that torch keeps
no path in a checkpoint.
"""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import surface
import torch

import ezpz_nb as ezpz
from ezpz_nb import cli, job

MACHINE = {
    "name": "Ours",
    "hosts": ["gpu*"],
    "when": {"SLURM_CLUSTER_NAME": "ours"},
    "devices_per_node": 2,
    "cpu_bind": {"2": "mask_cpu:0xff,0xff00"},
    "interface": "ib0",
    "env": {"NCCL_SOCKET_IFNAME": "ib0"},
}
JOB = {
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NODELIST": "gpu[01-02]",
    "SLURM_NTASKS": "4",
    "SLURM_TASKS_PER_NODE": "2(x2)",
    "SLURM_JOB_CPUS_PER_NODE": "16,8",
    "SLURM_JOB_END_TIME": "4102444800",
}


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
    backend.save("checkpoint", extra={"epoch": 7})


def write_run_and_checkpoint():
    subprocess.run([sys.executable, "-m", "ezpz_nb", "launch", "-n", "2", __file__, "train"], check=True)
    rename = "get_ipython().run_line_magic('ezpz_metrics', '--run run --name renamed')"
    subprocess.run([sys.executable, "-m", "IPython", "--ext", "ezpz_nb", "-c", rename], check=True)


def write_state():
    Path("state").mkdir()
    Path("state/machines.json").write_text(json.dumps({"version": 1, "machines": [MACHINE]}, indent=1) + "\n")
    environ = {"EZPZ_NB_HOME": "state", "PATH": os.path.abspath("state"), **JOB}  # no scheduler is asked
    assert job.machine_for("gpu01", {**environ, **MACHINE["when"]}).name == "Ours"
    with mock.patch.dict(os.environ, environ, clear=True), mock.patch("socket.gethostname", lambda: "login1"):
        assert cli.main(["jobenv", "save"]) == 0


def write_pickle():
    from ezpz_nb.backends.deepspeed import _recomputed
    from ezpz_nb.job.doctor import Check, Report
    from ezpz_nb.profile.result import Profile
    from ezpz_nb.protocol.status import ClusterStatus, RankStatus

    backend = ezpz.get_backend("single", precision="bf16")
    model, _ = backend.wrap(linear(), lambda parameters: torch.optim.SGD(parameters, lr=0.5))
    history = ezpz.History.load("run")
    history._loaded = Path("run/metrics.jsonl")  # not this machine's path
    with ezpz.Cluster(n=1) as cluster:
        result, status = cluster.run("print(rank + 41)"), cluster.status()
        profile = cluster.run("sum(range(10))", profile="torch").profile
    assert isinstance(status, ClusterStatus) and isinstance(profile, Profile)
    options = job.LaunchOptions(n=2, env={"A": "1"})
    plan = job.plan_launch(options, ["true"], Path("run"))
    library = type(plan.library)("mpich", "4.2")
    vars(plan).update(
        allocation=job.Allocation(("gpu01",), "slurm", "4242"),
        hosts=("gpu01",),
        launcher=library,
        library=library,
        machine=job.Machine("Ours"),
        commands=(job.Command(("true",), {}),),
        files=(),
        inherited={},
    )
    objects = {
        "model": model,
        "recomputed": _recomputed,  # in each block that DeepSpeed recomputes
        "loader": backend.loader(list(range(6)), batch_size=2, shuffle=False),
        "history": history,
        "summary": ezpz.model_summary(linear()),
        "profile": Profile({0: {**profile._reports[0], "traces": []}}),
        "result": result,
        "status": ClusterStatus("idle", (RankStatus(0, "gpu01", "cpu", 7, "idle", 1000),)),
        "placement": ezpz.dist.Placement(1, 2, 0, 1, 1, 2, "gpu02"),
        "options": options,
        "plan": plan,
        "doctor": Report((Check("MPI", "ok", "MPICH 4.2"),)),
        "errors": [
            *(kind("why") for kind in (ezpz.EzpzError, ezpz.UsageError, ezpz.StartError)),
            *(
                kind("why", (1,), "KeyError")
                for kind in (ezpz.CellError, ezpz.CellInterrupted, ezpz.RankDied)
            ),
        ],
    }
    Path("objects.pickle").write_bytes(pickle.dumps(objects, 4))


def write_interface():
    interface = {
        "exports": surface.exports(),
        "signatures": surface.signatures(),
        "backend_options": surface.backend_options(),
        "runnable_modules": surface.runnable_modules(),
        "commands": json.loads(subprocess.check_output([sys.executable, surface.__file__])),
    }
    Path("interface.json").write_text(json.dumps(interface, indent=1, sort_keys=True) + "\n")


def main():
    target = Path(__file__).absolute().with_name(ezpz.__version__)
    if target.exists():
        sys.exit(f"{target} exists, and a release is recorded once.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(EZPZ_NB_HOME=f"{scratch}/home", IPYTHONDIR=f"{scratch}/ipython", TORCH_DEVICE="cpu")
        draft = Path(scratch, "draft")
        draft.mkdir()
        os.chdir(draft)
        write_run_and_checkpoint()
        write_state()
        write_pickle()
        write_interface()
        shutil.rmtree("outputs", ignore_errors=True)  # the profile's traces
        private = [scratch, sys.prefix, str(surface.PACKAGE.parent), str(Path.home()), socket.gethostname()]
        for file in filter(Path.is_file, draft.rglob("*")):
            if leaked := [text for text in private if text.encode() in file.read_bytes()]:
                sys.exit(f"{file.name} names this machine: {leaked}")
        shutil.copytree(draft, target)


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
