"""A rank's side of push and pull."""

from __future__ import annotations

import os
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.job.hosts.network import reachable_address
from ezpz_nb.job.schedulers import job_hosts
from ezpz_nb.protocol.replies import Ticket


class Variables:
    def __init__(self, namespace: dict[str, Any], standard: dict[str, Any], interface: str | None) -> None:
        self._namespace = namespace
        self._standard = standard
        self._interface = interface
        self._offer: transfer.Offer | None = None
        self._staged: tuple[transfer.Arrival, dict[str, Any]] | None = None

    def offer(self, names: list[str], local: bool, gather: bool) -> Ticket | None:
        """Make variables ready to be fetched. Return None if other ranks must help to gather them."""
        self.discard()
        try:
            parcels = transfer.pack(self._namespace, names, gather)
        except transfer.Sharded:
            return None
        address = None if local else reachable_address(self._interface, job_hosts(os.environ))[1]
        self._offer = transfer.Offer(parcels, address)
        return self._offer.ticket

    def stage(self, ticket: Ticket, sharers: int) -> None:
        self.discard()
        names = [name for name, *_ in ticket["parcels"]]
        arrival = transfer.Arrival(self._namespace, names, self._standard)
        self._staged = arrival, transfer.fetch(ticket, sharers, self._standard, arrival)

    def commit(self) -> list[str]:
        """Return the lines that the user should read."""
        staged = self._staged
        self.discard()
        return staged[0].commit(staged[1]) if staged else []

    def discard(self) -> None:
        if self._offer:
            self._offer.close()
        self._offer, self._staged = None, None
