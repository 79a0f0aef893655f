"""A rank's side of a push: it makes room, takes the variables, and sets them once all ranks have them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ezpz_nb.protocol import requests
from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.replies import Listening
from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.wire import Receiver


class Staging:
    def __init__(
        self, namespace: dict[str, Any], for_kernel: Callable[[], str], for_ranks: Callable[[], str]
    ) -> None:
        """The two functions give this host's address, as the kernel and as other ranks reach it."""
        self._namespace, self._for_kernel, self._for_ranks = namespace, for_kernel, for_ranks
        self._receiver: Receiver | None = None
        self._staged: tuple[Arrival, dict[str, Any]] | None = None

    def expect(self, request: requests.Expect) -> Listening:
        self.discard()
        receiver = self._receiver = Receiver(request.sizes, request.ranks_on_host)
        listening: Listening = {"kernel": None, "children": None}
        if request.is_first:
            listening["kernel"] = receiver.listen_for_sender(None if request.local else self._for_kernel())
        if request.has_children:
            listening["children"] = receiver.listen_for_children(None if request.local else self._for_ranks())
        return listening

    def stage(self, request: requests.Stage) -> None:
        if not (receiver := self._receiver):
            raise EzpzError("The push was dropped here: push again. Nothing was changed.")
        relay = f"Rank {request.sender}, which passes the variables on,"
        try:
            receiver.fill(request.source, "The kernel" if request.sender is None else relay, request.children)
        finally:
            self._receiver = None
        arrival = Arrival(self._namespace, receiver.names, on_rank=True)
        self._staged = arrival, receiver.unpack(arrival)

    def cancel(self) -> None:
        """Called on a side thread."""
        if receiver := self._receiver:
            receiver.cancel()

    def commit(self) -> list[str]:
        """Return the lines that the user should read."""
        staged = self._staged
        self.discard()
        if not staged:
            return []
        arrival, values = staged
        return arrival.commit(values)

    def discard(self) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = None
        self._staged = None
