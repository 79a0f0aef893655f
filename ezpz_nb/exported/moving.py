"""Push and pull in an exported script. Values are packed and carried as in a notebook."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ezpz_nb import transfer
from ezpz_nb.dist import devices
from ezpz_nb.exported.kernel import Kernel
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.replies import Download
from ezpz_nb.state.shards import Shard, assemble
from ezpz_nb.views import regions

if TYPE_CHECKING:
    from ezpz_nb.exported.rank import Rank

Variables = dict[str, Any]


def _report(notices: Sequence[str]) -> None:
    for notice in notices:
        print(notice, file=sys.stderr)


def push_from_kernel(kernel: Kernel, variables: Variables, names: Sequence[str]) -> None:
    present = kernel.receive()
    packed = transfer.pack(variables, names, transfer.Destination(lambda: present))
    with contextlib.closing(transfer.Server(packed)) as server:
        kernel.send(server.listen(kernel.address))
        kernel.receive()


def push_to_rank(rank: Rank, variables: Variables, names: Sequence[str]) -> None:
    rank.to_kernel(set.intersection(*rank.gather(set(variables))))
    arrival = transfer.Arrival(variables, names, on_rank=True)
    (values,) = transfer.fetch([rank.from_kernel()], arrival)
    notices = arrival.commit(values)
    if rank.number == 0:
        _report(notices)
    rank.gather(None)
    rank.to_kernel(None)


def pull_to_kernel(kernel: Kernel, variables: Variables, names: Sequence[str], as_lists: bool) -> None:
    kernel.send(set(variables))
    value_offers, shard_offers = zip(*kernel.receive())
    arrival = transfer.Arrival(variables, () if as_lists else names)
    shards = [each["shards"] for each in transfer.fetch([offer for offer in shard_offers if offer])]
    if len({len(each) for each in shards}) > 1:
        raise UsageError(f"The ranks differ in how {', '.join(names)} is sharded: gather it, and pull that.")
    found: list[Variables] = []
    for source, offer in enumerate(value_offers):
        if offer:
            arrival.wholes = [_assemble(by_rank, source) for by_rank in zip(*shards)]
            found += transfer.fetch([offer], arrival)
    kernel.send(None)
    _report(
        arrival.commit({name: [each[name] for each in found] for name in names} if as_lists else found[0])
    )


def _assemble(by_rank: Sequence[Shard], source: int) -> Any:
    own = by_rank[source]
    holders = [*own.ranks, source]  # of equal blocks, the last one is taken
    parts = {regions.block(by_rank[holder].region()): by_rank[holder].local for holder in holders}
    parts = {block: part for block, part in parts.items() if part.numel()}
    whole = assemble(own.shape, str(own.local.dtype).removeprefix("torch."), own.flat, parts)
    if whole.missing:
        raise UsageError("The ranks' shards of a tensor do not add up to it: gather it, and pull that.")
    for block, part in parts.items():
        whole.put(block, part)
    return whole.tensor


def pull_from_rank(
    rank: Rank, variables: Variables, names: Sequence[str], expression: str | None, source: int | None
) -> None:
    """`source` is the rank to copy from, or None for every rank."""
    from ezpz_nb.inspection import expressions
    from ezpz_nb.inspection.watchdog import Watchdog

    present = rank.from_kernel()
    destination = transfer.Destination(lambda: present, assigns=source is not None)

    def read_values(alone: bool) -> Variables:
        if expression is None:
            return variables
        watchdog = Watchdog(devices.own_device(), lambda: False)
        return {
            names[0]: expressions.evaluate(expression, variables, watchdog, math.inf, still=True, alone=alone)
        }

    is_source = source in (None, rank.number)
    packed = shards = None
    if is_source:
        with contextlib.suppress(transfer.Sharded, expressions.Communicates):
            packed = transfer.pack(read_values(alone=True), names, destination, variables)
    if any(rank.gather(is_source and packed is None)):  # the other ranks must take part
        values = read_values(alone=False)
        sharded = [tensor for _, tensor in transfer.list_shards(values, names, destination, variables)]
        shards = transfer.pack({"shards": _shards_of(sharded, rank)}, ["shards"])
        if is_source:
            packed = transfer.pack(values, names, destination, variables, shards="leave out")
    with contextlib.ExitStack() as servers:

        def offer(contents: Any) -> Download:
            return servers.enter_context(contextlib.closing(transfer.Server(contents))).listen(rank.address)

        rank.to_kernel(rank.gather([offer(each) if each else None for each in (packed, shards)]))
        rank.from_kernel()


def _shards_of(tensors: Sequence[Any], rank: Rank) -> list[Shard]:
    from ezpz_nb.frameworks import shard_of

    shards = [shard_of(tensor) for tensor in tensors]
    if any(rank.gather(any(shard.start is None and rank.number in shard.ranks for shard in shards))):
        # These are partial sums, which only torch knows how to finish.
        return [Shard.whole(tensor.detach().full_tensor()) for tensor in tensors]
    return [dataclasses.replace(shard, local=shard.local.detach()) for shard in shards]
