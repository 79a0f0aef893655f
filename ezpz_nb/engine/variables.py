"""A rank's side of push and pull."""

from __future__ import annotations

import os
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.job.hosts.network import reachable_address
from ezpz_nb.job.schedulers import job_hosts
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.replies import Ticket


def _terms(wanted: requests.Wanted) -> transfer.Terms:
    return transfer.Terms(lambda: set(wanted.present), wanted.assigns)


class Variables:
    def __init__(self, namespace: dict[str, Any], interface: str | None) -> None:
        self._namespace = namespace
        self._interface = interface
        self._offer: transfer.Offer | None = None
        self._staged: tuple[transfer.Arrival, dict[str, Any]] | None = None

    def names(self) -> list[str]:
        """Called on a side thread."""
        return [name for name in list(self._namespace) if isinstance(name, str)]

    def list_shards(self, wanted: requests.Wanted) -> list[Any]:
        return transfer.list_shards(self._namespace, wanted.names, _terms(wanted))

    def help_gather(self, wanted: requests.Wanted) -> None:
        transfer.help_gather(self._namespace, wanted.names, _terms(wanted))

    def offer(self, request: requests.Offer) -> Ticket | None:
        """Make variables ready to be fetched. Return None if other ranks must help to gather them."""
        self.discard()
        try:
            parcels = transfer.pack(self._namespace, request.names, _terms(request), gather=request.gather)
        except transfer.Sharded:
            return None
        address = None if request.local else reachable_address(self._interface, job_hosts(os.environ))[1]
        self._offer = transfer.Offer(parcels, address)
        return self._offer.ticket

    def stage(self, ticket: Ticket, sharers: int) -> None:
        self.discard()
        names = [name for name, *_ in ticket["parcels"]]
        arrival = transfer.Arrival(self._namespace, names, on_rank=True)
        self._staged = arrival, transfer.fetch(ticket, sharers, arrival)

    def commit(self) -> list[str]:
        """Return the lines that the user should read."""
        staged = self._staged
        self.discard()
        return staged[0].commit(staged[1]) if staged else []

    def discard(self) -> None:
        if self._offer:
            self._offer.close()
        self._offer, self._staged = None, None
