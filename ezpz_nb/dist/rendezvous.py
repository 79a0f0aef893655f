"""The rendezvous: rank 0 opens a TCPStore, and the others get its address by MPI, variables or a file."""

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
from ezpz_nb.dist.launcher import LauncherInfo, read_launcher_info, rendezvous_name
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
class Rendezvous:
    """The result of a rendezvous. `node_masks` are the CPU masks of this node's ranks."""

    placement: Placement
    node_masks: tuple[int, ...]
    store: Any
    address: tuple[str, int] | None
    key: str = ""  # a shared secret; empty if the ranks share nothing but the unauthenticated store


def join(port: int | None, timeout: float) -> Rendezvous:
    """Collective: find the placement and connect every rank to one store."""
    launch = read_launcher_info(os.environ)
    comm = mpi.connect(launch)
    result = _join_by_mpi(comm, port, timeout) if comm else _join_by_variables(launch, port, timeout)
    _set_interface_variables(len(set(result.placement.hosts)) == 1)
    return result


def join_existing_group(store: Any, rank: int, world_size: int, timeout: float) -> Rendezvous:
    """Collective: find the placement in a process group that the user's code created."""
    launch = read_launcher_info(os.environ)
    if (launch.rank, launch.world_size) != (rank, world_size):
        launch = LauncherInfo("python", rank, world_size)
    server = store
    while hasattr(server, "underlying_store"):
        server = server.underlying_store
    address = (server.host, server.port) if hasattr(server, "port") else None
    return _exchange_locations(launch, store, address, timeout)


def place_by_mpi(comm: Any) -> tuple[Placement, tuple[int, ...]]:
    """Collective: the placement, and the CPU masks of this node's ranks."""
    return _place(comm.Get_rank(), comm.allgather(_own_location(mpi.node_identity(comm))))


def _join_by_mpi(comm: Any, port: int | None, timeout: float) -> Rendezvous:
    place, masks = place_by_mpi(comm)
    store = None
    address_or_error: Any = None
    if place.rank == 0:
        try:
            store, address_or_error = _open_reachable_store(len(set(place.hosts)) == 1, port, timeout)
        except EzpzError as error:
            address_or_error = error
    address, key = comm.bcast((address_or_error, secrets.token_hex()))
    if isinstance(address, EzpzError):
        raise address
    store = store or _connect(address, timeout)
    _poll_mpi_until_all_have_joined(comm, store, timeout)
    return Rendezvous(place, masks, store, address, key)


def _poll_mpi_until_all_have_joined(comm: Any, store: Any, timeout: float) -> None:
    """Call into MPI until every rank has joined the store.

    Some MPI libraries deliver a message only while its sender is inside an MPI call, even after the call that
    sent it has returned.
    """
    key = "ezpz_nb/met"
    deadline = time.monotonic() + timeout
    pause = 0.001
    joined = store.add(key, 1)
    while joined % comm.Get_size() != 0:  # the counter is never reset, so any multiple means all ranks
        if time.monotonic() > deadline:
            raise StartError(
                f"Not all ranks reached rank 0 within {timeout:g} s: "
                "name a network that all nodes share in EZPZ_NB_INTERFACE."
            )
        comm.Iprobe()
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        joined = store.add(key, 0)


def _join_by_variables(launch: LauncherInfo, port: int | None, timeout: float) -> Rendezvous:
    env = os.environ
    one_node = launch.num_nodes == 1 or launch.local_world_size == launch.world_size
    host = env.get("MASTER_ADDR")
    given_port = read_port(env.get("MASTER_PORT"), "MASTER_PORT")
    if launch.name == "torchrun" and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        address = (host or LOOPBACK, given_port or 0)
        return _exchange_locations(launch, _connect(address, timeout), address, timeout)
    if launch.world_size in (1, None):
        store, address = _open_reachable_store(True, port, timeout)
        return _exchange_locations(replace(launch, world_size=1), store, address, timeout)
    file = _rendezvous_file(launch)
    user_gave_address = launch.name == "srun" and host and given_port and not _is_loopback(host)
    if file is not None and not user_gave_address:
        return _join_by_file(launch, file, one_node, port, timeout)
    port = given_port or port
    if not host or not port:
        raise UsageError(
            f"The environment says that this is rank {launch.rank} of {launch.world_size}, but not where "
            "rank 0 is: set MASTER_ADDR and MASTER_PORT, or start the script with `ezpz-nb launch`."
        )
    local = _is_loopback(host) or (one_node and not _chosen_interface())
    address = (LOOPBACK if local else host, port)
    if launch.rank == 0:
        bind_to = LOOPBACK if local else ""  # "" is every interface
        store, _ = _open_store(bind_to, address[0], port, timeout)
    else:
        store = _connect(address, timeout)
    return _exchange_locations(launch, store, address, timeout)


def _rendezvous_file(launch: LauncherInfo) -> Path | None:
    if os.environ.get("EZPZ_NB_RENDEZVOUS"):
        return Path(os.environ["EZPZ_NB_RENDEZVOUS"])
    name = rendezvous_name(launch, os.environ)
    return None if name is None else state_folder("rendezvous") / f"{name}.json"


def _join_by_file(
    launch: LauncherInfo, file: Path, one_node: bool, port: int | None, timeout: float
) -> Rendezvous:
    remedy = "Set EZPZ_NB_HOME to a folder that all nodes share, or set MASTER_ADDR and MASTER_PORT."
    if launch.rank != 0:
        address, key = _await_address(file, timeout, remedy)
        return replace(_exchange_locations(launch, _connect(address, timeout), address, timeout), key=key)
    store, address = _open_reachable_store(one_node, port, timeout)
    key = secrets.token_hex()
    try:
        write_private(file, {"version": _FILE_VERSION, "host": address[0], "port": address[1], "key": key})
    except OSError as error:
        raise StartError(f"Cannot write rank 0's address to {file}: {error.strerror}. {remedy}") from None
    try:
        return replace(_exchange_locations(launch, store, address, timeout), key=key)
    finally:
        file.unlink(missing_ok=True)


def _await_address(file: Path, timeout: float, remedy: str) -> tuple[tuple[str, int], str]:
    deadline = time.monotonic() + min(timeout, 300)
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            os.listdir(file.parent)  # makes NFS forget that the file was missing
            record = json.loads(file.read_text())
            if record["version"] != _FILE_VERSION:
                raise StartError(f"Another version of ezpz_nb wrote {file}: install the same on every node.")
            return (record["host"], record["port"]), record["key"]
        time.sleep(0.02)
    raise StartError(f"{get_hostname()} did not find rank 0's address in {file}. {remedy}")


def _open_reachable_store(one_node: bool, port: int | None, timeout: float) -> tuple[Any, tuple[str, int]]:
    """Open the store where the other ranks can reach it. The caller must tell them the address."""
    host = LOOPBACK if one_node and not _chosen_interface() else _reachable_address()[1]
    preferred_port = None if port else read_port(os.environ.get("MASTER_PORT"), "MASTER_PORT")
    if preferred_port:
        with suppress(StartError):  # a parent process may have left the variable, and still hold the port
            return _open_store(host, host, preferred_port, timeout)
    return _open_store(host, host, port or 0, timeout)


def _open_store(bind_to: str, host: str, port: int, timeout: float) -> tuple[Any, tuple[str, int]]:
    from torch.distributed import TCPStore

    try:
        # torch would listen on every interface. Handing over a bound socket also leaves no race for the port.
        listener = socket.create_server((bind_to, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise StartError(
            f"Rank 0 cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}): choose another port."
        ) from None
    port = listener.getsockname()[1]
    server_options: dict[str, Any] = {}
    if (2, 4) <= torch_version() < (2, 8):
        server_options["use_libuv"] = False  # in these releases, the libuv server refuses a bound socket
    store = TCPStore(
        host if bind_to else LOOPBACK,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,  # a later init_process_group("env://") in this process shares the server
        master_listen_fd=listener.detach(),
        **server_options,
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


def _exchange_locations(launch: LauncherInfo, store: Any, address: Any, timeout: float) -> Rendezvous:
    """Collective: share every rank's node, host and CPU mask through the store, and find the placement."""
    world_size = launch.world_size or 1
    prefix = f"ezpz_nb/locations/{attempt()}/"
    # Two torchrun agents on one host are two nodes, each with its own local ranks.
    node = f"{get_hostname()}/{launch.node_index}"
    store.set(f"{prefix}{launch.rank}", json.dumps(_own_location(node)))
    keys = [f"{prefix}{rank}" for rank in range(world_size)]
    try:
        if launch.rank == 0:
            store.wait(keys, timedelta(seconds=timeout))
            store.set(f"{prefix}all", b"[" + b",".join(map(store.get, keys)) + b"]")
        locations = json.loads(store.get(f"{prefix}all"))
    except RuntimeError as error:
        absent = []
        if launch.rank == 0 and hasattr(store, "check"):
            absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise StartError(
            f"{name_ranks(absent) if absent else 'Some ranks'} of {world_size} did not call setup_torch "
            f"within {timeout:g} s: look for an earlier error there."
        ) from error
    place, masks = _place(launch.rank, locations)
    if launch.name in ("torchrun", "variables") and launch.local_rank is not None:
        place = replace(place, local_rank=launch.local_rank)
    return Rendezvous(place, masks, store, address)


def attempt() -> str:
    """torchrun's restart count. Keys include it, because torchrun reuses its store after a restart."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def _own_location(node: str) -> tuple[str, str, int]:
    return node, get_hostname(), cores.cpu_mask()


def _place(rank: int, locations: Sequence[Sequence[Any]]) -> tuple[Placement, tuple[int, ...]]:
    nodes, hosts, masks = zip(*locations)
    place = measure(rank, nodes, hosts)
    return place, tuple(mask for host, mask in zip(hosts, masks) if host == place.host)


def _chosen_interface() -> str | None:
    name = os.environ.get("EZPZ_NB_INTERFACE")
    return name if name and name not in _LOOPBACK_NAMES else None


def _reachable_address() -> tuple[str, str]:
    from ezpz_nb.job.hosts.network import reachable_address
    from ezpz_nb.job.schedulers import job_hosts

    return reachable_address(_chosen_interface(), job_hosts(os.environ))


def _is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def _set_interface_variables(one_node: bool) -> None:
    """Name the interface for gloo and NCCL. The host's name, gloo's default, may resolve to 127.0.1.1."""
    env = os.environ
    chosen = _chosen_interface()
    if chosen:
        env["GLOO_SOCKET_IFNAME"] = chosen
        env.setdefault("NCCL_SOCKET_IFNAME", chosen)
    elif one_node:
        env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    elif env.get("GLOO_SOCKET_IFNAME", "lo") in _LOOPBACK_NAMES:
        env["GLOO_SOCKET_IFNAME"] = _reachable_address()[0]
    if not one_node and any(name.startswith("hsn") for _, name in socket.if_nameindex()):
        env.setdefault("NCCL_SOCKET_IFNAME", "hsn")  # Slingshot; NCCL would take the management network
