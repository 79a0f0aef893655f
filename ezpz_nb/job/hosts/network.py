"""The address by which the other hosts of a job reach this one."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping
from itertools import islice

import psutil

from ezpz_nb.job.hosts.hostlist import is_address, same_host
from ezpz_nb.protocol.errors import UsageError

LOOPBACK = "127.0.0.1"

_HOST_ONLY_INTERFACES = ("docker", "br-", "virbr", "veth", "cni", "podman", "lxc", "lxd", "idrac", "usb")


def interfaces() -> dict[str, list[str]]:
    """Return the IPv4 addresses of each interface that is up."""
    stats = psutil.net_if_stats()
    found = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
        if name not in stats or stats[name].isup
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def is_this_host(name: str) -> bool:
    if is_address(name):
        return is_loopback(name) or any(name in addresses for addresses in interfaces().values())
    return same_host(name, "localhost") or same_host(name, socket.gethostname())


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def reachable_address(
    interface: str | None = None, peers: Iterable[str] | None = None, environ: Mapping[str, str] | None = None
) -> tuple[str, str]:
    """Return the interface and the address by which other hosts can reach this one.

    The first of these that exists is chosen:

    1. `interface`, or the one that EZPZ_NB_INTERFACE names.
    2. The one that routes to EZPZ_NB_ADDRESS, where the launch was planned. On one machine that is loopback.
    3. The one that routes to `peers`, or to this host's own name.
    4. The one with the default route, or else any other.
    """
    environ = os.environ if environ is None else environ
    up = interfaces()
    interface = interface or environ.get("EZPZ_NB_INTERFACE")
    if interface:
        if interface not in up:
            raise UsageError(
                f"{socket.gethostname()} has no interface {interface!r} that is up with an IPv4 address: "
                f"choose --interface from {', '.join(up)}."
            )
        return interface, up[interface][0]
    interface_of = {address: name for name, addresses in up.items() for address in addresses}
    if environ.get("EZPZ_NB_ADDRESS"):
        source = _local_address_for(environ["EZPZ_NB_ADDRESS"])
        if source in interface_of:
            return interface_of[source], source
    others = (peer for peer in peers or () if not is_this_host(peer))
    for host in (*islice(others, 2), socket.gethostname()):
        source = _local_address_for(resolve(host))
        if source in interface_of and not is_loopback(source):
            return interface_of[source], source
    default = _default_interface()

    def drawbacks(address: str) -> tuple[bool, ...]:
        host_only = interface_of[address].startswith(_HOST_ONLY_INTERFACES) or address.startswith("169.254.")
        return is_loopback(address), interface_of[address] != default, host_only

    best = min(interface_of, key=drawbacks, default=LOOPBACK)
    return interface_of.get(best, "lo"), best


def resolve(host: str) -> str | None:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return None


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


def _local_address_for(address: str | None) -> str | None:
    """Return this host's address on the route to `address`."""
    if address is None:
        return None
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # consults the routing table, and sends nothing
            return str(probe.getsockname()[0])
    except OSError:
        return None


def _default_interface() -> str | None:
    try:
        with open("/proc/net/route") as table:
            for line in table:
                columns = line.split()
                if columns[1:2] == ["00000000"]:  # the destination of the default route
                    return columns[0]
            return None
    except OSError:
        return None
