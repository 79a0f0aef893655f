"""Who waits for whom, worked out from each rank's count of the operations that it has begun.

`Counts` maps a channel to a count. A channel is a process group (`GROUP`), the messages from one of
its members to another (`GROUP|SENDER>RECEIVER`), or `NEW_GROUP`. Ranks that are in step have equal
counts on every channel that they share.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

Counts = Mapping[str, int]
NEW_GROUP = "new_group"


def message_channel(group: str, sender: int, receiver: int) -> str:
    return f"{group}|{sender}>{receiver}"


def group_of(channel: str) -> str:
    return channel.partition("|")[0]


def _counts_by_channel(by_rank: Mapping[int, Counts]) -> dict[str, dict[int, int]]:
    channels: dict[str, dict[int, int]] = {}
    for rank, own in by_rank.items():
        for channel, count in own.items():
            channels.setdefault(channel, {})[rank] = count
    for channel, counts in channels.items():
        # For messages, the other rank has no entry until its own first one.
        _, _, ends = channel.partition("|")
        if ends:
            for rank in map(int, ends.split(">")):
                if rank in by_rank:
                    counts.setdefault(rank, 0)
    return channels


def _ahead_of(by_rank: Mapping[int, Counts], others: Collection[int]) -> Iterator[tuple[str, int]]:
    """Yield each channel and rank that has begun an operation which one of `others` has not."""
    for channel, counts in _counts_by_channel(by_rank).items():
        lowest = min((count for rank, count in counts.items() if rank in others), default=None)
        if lowest is not None:
            yield from ((channel, rank) for rank, count in counts.items() if count > lowest)


def blocked_groups(by_rank: Mapping[int, Counts], gone: Collection[int]) -> set[str]:
    """Name the groups in which some rank waits for one of `gone`, which will begin no more operations."""
    return {group_of(channel) for channel, _ in _ahead_of(by_rank, gone)}


def ranks_ahead(by_rank: Mapping[int, Counts], peers: Collection[int] | None = None) -> set[int]:
    """Find the ranks that have begun an operation which one of `peers`, or any peer, has not."""
    return {rank for _, rank in _ahead_of(by_rank, by_rank if peers is None else peers)}


def has_reached(progress: Counts, targets: Counts) -> bool:
    """Whether a rank has come as far as `targets`, on every channel that it has."""
    return all(progress.get(channel, count) >= count for channel, count in targets.items())
