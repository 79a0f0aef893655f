"""Moves variables between the kernel and a rank, with no needless copy. Nothing here is public."""

from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.functions import Terms
from ezpz_nb.transfer.packing import check_room, list_shards, pack
from ezpz_nb.transfer.tensors import Sharded
from ezpz_nb.transfer.tree import senders
from ezpz_nb.transfer.wire import Offer, Receiver, fetch, sizes_of

__all__ = [
    "Arrival",
    "Offer",
    "Receiver",
    "Sharded",
    "Terms",
    "check_room",
    "fetch",
    "list_shards",
    "pack",
    "senders",
    "sizes_of",
]
