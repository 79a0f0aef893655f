"""A rank's side of push and pull."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any

from ezpz_nb import transfer
from ezpz_nb.engine.execution.shell import ZMQRankShell
from ezpz_nb.frameworks import shard_of
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.function_locals import Locals, with_locals
from ezpz_nb.inspection.holdings import Holdings
from ezpz_nb.job.hosts.network import reachable_address
from ezpz_nb.job.schedulers import job_hosts
from ezpz_nb.protocol import requests
from ezpz_nb.protocol.inspection import ShardView
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.protocol.replies import Download
from ezpz_nb.state.tensors import dtype_name


def _destination(wanted: requests.Wanted) -> transfer.Destination:
    return transfer.Destination(lambda: set(wanted.present), wanted.assigns)


class Variables:
    def __init__(
        self,
        shell: ZMQRankShell,
        evaluated: Callable[[], dict[str, Any]],
        function_locals: Callable[[], Locals],
        interface: str | None,
    ) -> None:
        """`evaluated` gives the result of a pull's expression, which no variable holds."""
        self._shell, self._namespace, self._evaluated = shell, shell.user_ns, evaluated
        self._function_locals = function_locals
        self._interface = interface
        self._offer: transfer.Server | None = None
        self.staging = transfer.Staging(shell.user_ns, self._address_for_kernel, self._address_for_ranks)

    def names(self) -> list[str]:
        """Called on a side thread."""
        return [name for name in list(self._namespace) if isinstance(name, str)]

    def commit(self) -> list[str]:
        with self._shell.setting_variables():
            return self.staging.commit()

    def list_shards(self, wanted: requests.Wanted) -> list[ShardView]:
        found, values = self._shards(wanted), self._values(wanted)
        shards = [(variable, shard_of(source)) for variable, source in found]
        if any(shard.start is None for _, shard in shards):  # then the ranks gather them, not the kernel
            for name in wanted.names:
                own = [shard for variable, shard in shards if variable == name]
                transfer.check_room(
                    name, sum(math.prod(each.shape) * each.local.element_size() for each in own)
                )
        holdings = Holdings(self._shell.variables())
        names: dict[object, str] = {}  # the first of each tensor, by its memory
        for variable in wanted.names:
            for tensor in holdings.tensors_in(values[variable], variable):
                names.setdefault(reading.place_of(tensor.value().local), tensor.name)
        spell_ranks = functools.cache(format_ranks)
        return [
            {
                **shard.region(),
                "variable": variable,
                "name": names.get(reading.place_of(shard.local), variable),
                "shape": shard.shape,
                "dtype": dtype_name(shard.local),
                "placement": shard.placement,
                "ranks": spell_ranks(shard.ranks),
            }
            for variable, shard in shards
        ]

    def help_gather(self, wanted: requests.Wanted) -> None:
        for _, shard in self._shards(wanted):
            shard.detach().full_tensor()

    def offer(self, request: requests.Offer) -> Download | None:
        """Make variables ready to be fetched. Return None if they are sharded, and that is refused."""
        self.discard()
        values, destination = self._values(request), _destination(request)
        try:
            packed = transfer.pack(values, request.names, destination, self._namespace, request.shards)
        except transfer.Sharded:
            return None
        return self._serve(packed, request.local)

    def offer_shards(self, request: requests.OfferShards) -> Download:
        self.discard()
        found = self._shards(request)
        own = [shard_of(found[entry][1]).local.detach() for entry in request.entries]
        return self._serve(transfer.pack({"shards": own}, ["shards"]), request.local)

    def _values(self, wanted: requests.Wanted) -> dict[str, Any]:
        if wanted.is_expression:
            return self._evaluated()
        variables = self._shell.variables()
        has_all = all(name in variables for name in wanted.names)
        return variables if has_all else with_locals(variables, self._function_locals())

    def _shards(self, wanted: requests.Wanted) -> list[tuple[str, Any]]:
        return transfer.list_shards(self._values(wanted), wanted.names, _destination(wanted), self._namespace)

    def _serve(self, packed: list[Any], local: bool) -> Download:
        self._offer = transfer.Server(packed)
        return self._offer.listen(None if local else self._address_for_kernel())

    def _address_for_ranks(self) -> str:
        return reachable_address(self._interface, job_hosts(os.environ))[1]

    def _address_for_kernel(self) -> str:
        """A kernel outside the job may have no route to the network that the ranks use."""
        if head := os.environ.get("EZPZ_NB_HEAD_ADDRESS"):
            return reachable_address(environ={"EZPZ_NB_ADDRESS": head})[1]
        return self._address_for_ranks()

    def discard(self) -> None:
        if self._offer:
            self._offer.close()
        self._offer = None
        self.staging.discard()
