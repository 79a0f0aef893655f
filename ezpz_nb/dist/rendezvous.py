"""How the ranks meet: rank 0 opens a store, and its address travels by MPI, variables or a file."""

from __future__ import annotations

import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.dist import cores, mpi
from ezpz_nb.dist.launcher import Launch, meeting_name, read_launch
from ezpz_nb.dist.options import read_port
from ezpz_nb.dist.placement import Placement, get_hostname, measure
from ezpz_nb.protocol.errors import EzpzError, StartError, UsageError
from ezpz_nb.protocol.ranks import name_ranks
from ezpz_nb.system.files import write_private
from ezpz_nb.system.state_dir import state_folder

LOOPBACK = "127.0.0.1"
_LOOPBACK_NAMES = ("lo", "lo0")
_FILE_VERSION = 2


@dataclass(frozen=True)
class Meeting:
    """What the ranks know once they have met. `node_masks` are the CPU masks of this node's ranks."""

    placement: Placement
    node_masks: tuple[int, ...]
    store: Any
    address: tuple[str, int] | None
    key: str = ""  # a secret, if they had a way to share one that is not the store


def meet(port: int | None, timeout: float) -> Meeting:
    """Collective: find the placement and connect every rank to one store."""
    launch = read_launch(os.environ)
    comm = mpi.connect(launch)
    meeting = _meet_by_mpi(comm, port, timeout) if comm else _meet_by_variables(launch, port, timeout)
    _choose_interface(len(set(meeting.placement.hosts)) == 1)
    return meeting


def meet_in_group(store: Any, rank: int, world_size: int, timeout: float) -> Meeting:
    """Collective: find the placement in a group that somebody else made."""
    launch = read_launch(os.environ)
    if (launch.rank, launch.world_size) != (rank, world_size):
        launch = Launch("python", rank, world_size)
    server = store
    while hasattr(server, "underlying_store"):
        server = server.underlying_store
    address = (server.host, server.port) if hasattr(server, "port") else None
    return _exchange(launch, store, address, timeout)


def place_by_mpi(comm: Any) -> tuple[Placement, tuple[int, ...]]:
    """Collective: the placement, and the CPU masks of this node's ranks."""
    return _place(comm.Get_rank(), comm.allgather(_card(mpi.node_identity(comm))))


def _meet_by_mpi(comm: Any, port: int | None, timeout: float) -> Meeting:
    place, masks = place_by_mpi(comm)
    store = None
    offer: Any = None
    if place.rank == 0:
        try:
            store, offer = _serve_anywhere(len(set(place.hosts)) == 1, port, timeout)
        except EzpzError as error:
            offer = error
    address, key = comm.bcast((offer, secrets.token_hex()))
    if isinstance(address, EzpzError):
        raise address
    store = store or _connect(address, timeout)
    _drive_mpi_until_all_have_met(comm, store, timeout)
    return Meeting(place, masks, store, address, key)


def _drive_mpi_until_all_have_met(comm: Any, store: Any, timeout: float) -> None:
    """A message may move only while its sender is inside MPI, though the call that sent it has returned."""
    key, deadline, pause = "ezpz_nb/met", time.monotonic() + timeout, 0.001
    met = store.add(key, 1)
    while met % comm.Get_size():
        if time.monotonic() > deadline:
            raise StartError(
                f"Not all ranks reached rank 0 within {timeout:g} s: "
                "name a network that all nodes share in EZPZ_NB_INTERFACE."
            )
        comm.Iprobe()
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        met = store.add(key, 0)


def _meet_by_variables(launch: Launch, port: int | None, timeout: float) -> Meeting:
    env = os.environ
    one_node = launch.num_nodes == 1 or launch.local_world_size == launch.world_size
    host, given_port = env.get("MASTER_ADDR"), read_port(env.get("MASTER_PORT"), "MASTER_PORT")
    if launch.name == "torchrun" and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        address = (host or LOOPBACK, given_port or 0)
        return _exchange(launch, _connect(address, timeout), address, timeout)
    if launch.world_size in (1, None):
        return _exchange(replace(launch, world_size=1), *_serve_anywhere(True, port, timeout), timeout)
    file = _meeting_file(launch)
    if file is not None and not (launch.name == "srun" and host and given_port and not _is_loopback(host)):
        return _meet_by_file(launch, file, one_node, port, timeout)
    port = given_port or port
    if not host or not port:
        raise UsageError(
            f"The environment says that this is rank {launch.rank} of {launch.world_size}, but not where "
            "rank 0 is: set MASTER_ADDR and MASTER_PORT, or start the script with `ezpz-nb launch`."
        )
    local = _is_loopback(host) or (one_node and not _interface())
    address = (LOOPBACK if local else host, port)
    if launch.rank == 0:
        store, _ = _serve(LOOPBACK if local else "", LOOPBACK if local else host, port, timeout)
    else:
        store = _connect(address, timeout)
    return _exchange(launch, store, address, timeout)


def _meeting_file(launch: Launch) -> Path | None:
    if os.environ.get("EZPZ_NB_RENDEZVOUS"):
        return Path(os.environ["EZPZ_NB_RENDEZVOUS"])
    name = meeting_name(launch, os.environ)
    return None if name is None else state_folder("rendezvous") / f"{name}.json"


def _meet_by_file(launch: Launch, file: Path, one_node: bool, port: int | None, timeout: float) -> Meeting:
    remedy = "Set EZPZ_NB_HOME to a folder that all nodes share, or set MASTER_ADDR and MASTER_PORT."
    if launch.rank != 0:
        address, key = _await_address(file, timeout, remedy)
        return replace(_exchange(launch, _connect(address, timeout), address, timeout), key=key)
    (store, address), key = _serve_anywhere(one_node, port, timeout), secrets.token_hex()
    try:
        write_private(file, {"version": _FILE_VERSION, "host": address[0], "port": address[1], "key": key})
    except OSError as error:
        raise StartError(f"Cannot write rank 0's address to {file}: {error.strerror}. {remedy}") from None
    try:
        return replace(_exchange(launch, store, address, timeout), key=key)
    finally:
        file.unlink(missing_ok=True)


def _await_address(file: Path, timeout: float, remedy: str) -> tuple[tuple[str, int], str]:
    deadline = time.monotonic() + min(timeout, 300)
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            os.listdir(file.parent)  # makes NFS forget that the file was missing
            note = json.loads(file.read_text())
            if note["version"] != _FILE_VERSION:
                raise StartError(f"Another version of ezpz_nb wrote {file}: install the same on every node.")
            return (note["host"], note["port"]), note["key"]
        time.sleep(0.02)
    raise StartError(f"{get_hostname()} did not find rank 0's address in {file}. {remedy}")


def _serve_anywhere(one_node: bool, port: int | None, timeout: float) -> tuple[Any, tuple[str, int]]:
    """Open the store where the peers can reach it, when they can still be told the address."""
    host = LOOPBACK if one_node and not _interface() else _reachable_address()[1]
    wished = None if port else read_port(os.environ.get("MASTER_PORT"), "MASTER_PORT")
    if wished:
        with suppress(StartError):  # a parent process may have left the variable, and still hold the port
            return _serve(host, host, wished, timeout)
    return _serve(host, host, port or 0, timeout)


def _serve(bind_to: str, host: str, port: int, timeout: float) -> tuple[Any, tuple[str, int]]:
    from torch.distributed import TCPStore

    try:
        # torch would listen on every interface. Handing over a bound socket also leaves no race for the port.
        listener = socket.create_server((bind_to, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise StartError(
            f"Rank 0 cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}): choose another port."
        ) from None
    port = listener.getsockname()[1]
    # In these releases the default server, libuv, refuses a socket that is handed over.
    server: dict[str, Any] = {"use_libuv": False} if (2, 4) <= torch_version() < (2, 8) else {}
    store = TCPStore(
        host if bind_to else LOOPBACK,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,  # a later init_process_group("env://") in this process shares the server
        master_listen_fd=listener.detach(),
        **server,
    )
    return store, (host, port)


def _connect(address: tuple[str, int], timeout: float) -> Any:
    from torch.distributed import TCPStore

    try:
        return TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout))
    except (RuntimeError, TimeoutError) as error:
        raise StartError(
            f"{get_hostname()} could not reach rank 0 at {address[0]}:{address[1]} within {timeout:g} s: "
            "check that rank 0 started, or name a network that all nodes share in EZPZ_NB_INTERFACE."
        ) from error


def _exchange(launch: Launch, store: Any, address: Any, timeout: float) -> Meeting:
    """Tell each other through the store where everybody runs."""
    world_size = launch.world_size or 1
    prefix = f"ezpz_nb/cards/{attempt()}/"
    # Two torchrun agents on one host are two nodes, each with its own local ranks.
    node = f"{get_hostname()}/{launch.node_index}"
    store.set(f"{prefix}{launch.rank}", json.dumps(_card(node)))
    keys = [f"{prefix}{rank}" for rank in range(world_size)]
    try:
        if launch.rank == 0:
            store.wait(keys, timedelta(seconds=timeout))
            store.set(f"{prefix}all", b"[" + b",".join(map(store.get, keys)) + b"]")
        cards = json.loads(store.get(f"{prefix}all"))
    except RuntimeError as error:
        can_check = launch.rank == 0 and hasattr(store, "check")
        absent = [rank for rank, key in enumerate(keys) if can_check and not store.check([key])]
        raise StartError(
            f"{name_ranks(absent) if absent else 'Some ranks'} of {world_size} did not call setup_torch "
            f"within {timeout:g} s: look for an earlier error there."
        ) from error
    place, masks = _place(launch.rank, cards)
    if launch.name in ("torchrun", "variables") and launch.local_rank is not None:
        place = replace(place, local_rank=launch.local_rank)
    return Meeting(place, masks, store, address)


def attempt() -> str:
    """torchrun keeps its store when it restarts the ranks, so keys carry the attempt."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def _card(node: str) -> tuple[str, str, int]:
    return node, get_hostname(), cores.cpu_mask()


def _place(rank: int, cards: Sequence[Sequence[Any]]) -> tuple[Placement, tuple[int, ...]]:
    nodes, hosts, masks = zip(*cards)
    place = measure(rank, nodes, hosts)
    return place, tuple(mask for host, mask in zip(hosts, masks) if host == place.host)


def _interface() -> str | None:
    name = os.environ.get("EZPZ_NB_INTERFACE")
    return name if name and name not in _LOOPBACK_NAMES else None


def _reachable_address() -> tuple[str, str]:
    from ezpz_nb.job.hosts.network import reachable_address
    from ezpz_nb.job.schedulers import job_hosts

    return reachable_address(_interface(), job_hosts(os.environ))


def _is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def _choose_interface(one_node: bool) -> None:
    """gloo would use the address of the host's name, which may be 127.0.1.1 or none."""
    env, chosen = os.environ, _interface()
    if chosen:
        env["GLOO_SOCKET_IFNAME"] = chosen
        env.setdefault("NCCL_SOCKET_IFNAME", chosen)
    elif one_node:
        env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    elif env.get("GLOO_SOCKET_IFNAME", "lo") in _LOOPBACK_NAMES:
        env["GLOO_SOCKET_IFNAME"] = _reachable_address()[0]
    if not one_node and any(name.startswith("hsn") for _, name in socket.if_nameindex()):
        env.setdefault("NCCL_SOCKET_IFNAME", "hsn")  # Slingshot; NCCL would take the management network
