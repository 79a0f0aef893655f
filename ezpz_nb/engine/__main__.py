"""Starts one rank: it joins torch.distributed, checks the world size, and then serves the kernel.

    python -m ezpz_nb.engine FOLDER LOG_DESCRIPTOR
    python -m ezpz_nb.engine FOLDER --fork-server SOCKET_DESCRIPTOR

The second form runs a host's fork server, whose forked ranks go on from here just as the first form does.
"""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.job.launch.environment import load_mpi_first
from ezpz_nb.protocol.errors import EzpzError, StartError
from ezpz_nb.protocol.reports import write_report
from ezpz_nb.system import imports
from ezpz_nb.system.files import read_settings

if TYPE_CHECKING:
    from ezpz_nb.engine.agent import Agent

# A collective must outlast a slow peer, and a peer that sits in the debugger.
_COLLECTIVE_TIMEOUT_SECONDS = 7 * 24 * 3600

_NCCL_DEFAULTS = {
    # 2 aborts the communicator on an error; the default, 3, ends the process and the model with it.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Otherwise each kind of collective connects at its first use, and waits there for its peers.
    "NCCL_RUNTIME_CONNECT": "0",
}
# A rank that is not forked imports these only when it needs them, at its first optimizer for example.
_IMPORTED_AHEAD = ("torch._dynamo",)


def main(folder: Path, log: int) -> None:
    try:
        agent = _set_up(folder, log)
    except BaseException as error:
        # An ordinary exit would wait in MPI_Finalize for peers who are waiting for this rank.
        text = str(error) if isinstance(error, EzpzError) else traceback.format_exc()
        write_report(log, "failed", os.getpid(), text)
        os._exit(1)
    write_report(log, "serving", os.getpid())
    agent.serve()


def _set_import_path(notebook_path: list[str]) -> None:
    # The notebook's sys.path lacks what --env or %env has put into PYTHONPATH since its kernel started.
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    given = [os.path.abspath(entry) for entry in entries if entry]
    sys.path[:] = [entry for entry in given if entry not in notebook_path] + notebook_path


def _import_everything(settings: dict[str, Any]) -> None:
    if settings["recovery"]:
        for name, value in _NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    sys.argv = [""]  # so that argparse in a pasted script finds no flags of ours
    _set_import_path(settings["path"])

    gc.disable()  # imports make no garbage, and collecting during them costs a tenth of start-up
    load_mpi_first(os.environ)
    imports.defer("ipyparallel")  # an engine needs neither its client nor its launchers
    import_module("torch")
    import_module("ezpz_nb.engine.agent")


def _serve_forks(folder: str, listener: int) -> tuple[str, int]:
    from ezpz_nb.daemons.fork_server import ForkServer

    def preload() -> None:
        _import_everything(read_settings(folder))
        for module in _IMPORTED_AHEAD:
            import_module(module)

    server = ForkServer(folder, listener)
    server.preload(preload)
    return server.serve()


def _set_up(folder: Path, log: int) -> Agent:
    os.set_inheritable(log, False)
    signal.signal(signal.SIGINT, lambda *_: None)
    faulthandler.enable(all_threads=False)
    settings = read_settings(folder)
    if "ezpz_nb.engine.agent" not in sys.modules:  # a forked rank has all that from its server
        _import_everything(settings)
    import torch

    from ezpz_nb import dist
    from ezpz_nb.dist import world
    from ezpz_nb.engine.agent import Agent

    write_report(log, "loaded", os.getpid())
    dist.setup_torch(timeout=_COLLECTIVE_TIMEOUT_SECONDS, **settings["setup"])
    world.hold(settings["key"])
    count = torch.ones(1, device=dist.get_placement().device)
    torch.distributed.all_reduce(count)
    if count.item() != settings["world_size"]:
        raise StartError(f"{count.item():.0f} ranks joined, not {settings['world_size']}.")

    agent = Agent(folder, settings, log)
    gc.freeze()
    gc.enable()
    return agent


if __name__ == "__main__":
    if sys.argv[2] == "--fork-server":
        launch_folder, log_descriptor = _serve_forks(sys.argv[1], int(sys.argv[3]))
    else:
        launch_folder, log_descriptor = sys.argv[1], int(sys.argv[2])
    # One call serves both, since recovery matches objects between ranks by the calls that made them.
    main(Path(launch_folder), log_descriptor)
