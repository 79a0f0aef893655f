"""Moves variables between the kernel and a rank, with no needless copy. Nothing here is public."""

from ezpz_nb.transfer.arrival import Arrival
from ezpz_nb.transfer.functions import Destination
from ezpz_nb.transfer.packing import Sharded, check_room, list_shards, pack
from ezpz_nb.transfer.staging import Staging
from ezpz_nb.transfer.tree import senders
from ezpz_nb.transfer.wire import BYTES_AT_ONCE, Receiver, Server, fetch, size_of, sizes_of

__all__ = [
    "BYTES_AT_ONCE",
    "Arrival",
    "Server",
    "Receiver",
    "Sharded",
    "Staging",
    "Destination",
    "check_room",
    "fetch",
    "list_shards",
    "pack",
    "senders",
    "size_of",
    "sizes_of",
]
