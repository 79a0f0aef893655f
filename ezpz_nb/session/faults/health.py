"""Tells from the ranks' measurements when a run is unwell. It stays silent unless the signs are clear."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from ezpz_nb.protocol.health import Fingerprints, Window
from ezpz_nb.views.text import format_bytes, name_ranks_briefly, plain

_WINDOWS = 3  # in a row, for any statement about time
_MOSTLY = 0.5
_GROWING_WINDOWS = 5
_LEAST_GROWTH = 100_000_000  # bytes
_STEADY_FACTOR = 2  # by which one window's growth for each step may differ from the one before
# Ranks on different processors may round differently, which stays far below this share of the values.
_DRIFT_TOLERANCE = 1e-5
_MOMENTS_KEPT = 256


class _Growth:
    """Follows a stretch of windows in each of which memory has grown at about the same rate."""

    def __init__(self) -> None:
        self._latest: int | None = None
        self._rate = 0.0
        self._windows = self._bytes = self._updates = 0

    def add(self, memory: int, updates: int) -> None:
        grown = 0 if self._latest is None else memory - self._latest
        rate = grown / updates
        if not 0 < self._rate / _STEADY_FACTOR <= rate <= self._rate * _STEADY_FACTOR:
            self._windows = self._bytes = self._updates = 0
        self._windows += 1
        self._bytes += grown
        self._updates += updates
        self._latest, self._rate = memory, rate

    def per_step(self) -> float:
        """Return 0 unless the growth is long and large."""
        is_clear = self._windows >= _GROWING_WINDOWS and self._bytes >= _LEAST_GROWTH
        return self._bytes / self._updates if is_clear else 0


class HealthCheck:
    def __init__(self, patience: float, warn: Callable[[str, str], None]) -> None:
        """`warn(kind, text)` is called once for each kind of trouble.

        That is `patience` seconds after the first sign, by when all ranks have reported on the same stretch.
        """
        self._patience = patience
        self._warn = warn
        self._windows: dict[int, deque[Window]] = defaultdict(lambda: deque(maxlen=_WINDOWS))
        self._growth: dict[str, dict[int, _Growth]] = {
            key: defaultdict(_Growth) for key in ("host", "device")
        }
        self._first_fingerprints: dict[str, tuple[int, Fingerprints]] = {}  # by moment
        self._drift = ""
        self._checks = {
            "drift": lambda: self._drift,
            "data": self._check_data,
            "slow rank": self._check_for_slow_rank,
            "device memory": lambda: self._check_memory("device"),
            "host memory": lambda: self._check_memory("host"),
        }
        self._first_signs: dict[str, float] = {}
        self._checked_at = -math.inf

    def add(self, rank: int, window: Window | None, fingerprints: Sequence[Fingerprints]) -> None:
        if window is not None:
            self._windows[rank].append(window)
            self._growth["host"][rank].add(window["memory"], window["updates"])
            self._growth["device"][rank].add(window["device_memory"], window["updates"])
        for each in fingerprints:
            self._drift = self._drift or self._compare(rank, each)

    def tick(self, now: float, is_last: bool = False) -> None:
        if not is_last and now < self._checked_at + self._patience / 2:
            return
        self._checked_at = now
        for kind, check in list(self._checks.items()):
            if not (text := check()):
                self._first_signs.pop(kind, None)
            elif is_last or now >= self._first_signs.setdefault(kind, now) + self._patience:
                del self._checks[kind]
                self._warn(kind, text)

    def _compare(self, rank: int, own: Fingerprints) -> str:
        other_rank, other = self._first_fingerprints.setdefault(own["moment"], (rank, own))
        if len(self._first_fingerprints) > _MOMENTS_KEPT:
            del self._first_fingerprints[next(iter(self._first_fingerprints))]
        for name, (total, magnitude) in own["sums"].items():
            other_total, _ = other["sums"].get(name, (total, magnitude))
            if abs(total - other_total) > _DRIFT_TOLERANCE * magnitude:  # which is false for NaN
                first, second = sorted((rank, other_rank))
                return (
                    f"The replicas have drifted apart: {plain(name, 120)} differs between ranks {first} and "
                    f"{second} at step {own['updates']:,}. DDP does not average the gradients after a "
                    "forward pass through .module, or if the model was cast after it was wrapped."
                )
        return ""

    def _full_windows(self) -> dict[int, deque[Window]]:
        return {rank: windows for rank, windows in self._windows.items() if len(windows) == _WINDOWS}

    def _check_data(self) -> str:
        shares = {
            rank: statistics.mean(each["data_share"] for each in windows)
            for rank, windows in self._full_windows().items()
            if all(each["data_share"] > _MOSTLY for each in windows)
        }
        if not shares:
            return ""
        share = min(1, statistics.median(shares.values()))
        return (
            f"Training mostly waits for data: the DataLoader takes {share:.0%} of the time on "
            f"{name_ranks_briefly(sorted(shares))}. Give it more workers, or prepare the samples ahead."
        )

    def _check_for_slow_rank(self) -> str:
        """Every rank spends some time in collectives. The others wait for one that spends far less."""
        shares_by_group: dict[str, dict[int, list[float]]] = defaultdict(dict)
        for rank, windows in self._full_windows().items():
            for group in set.intersection(*(set(each["groups"]) for each in windows)):
                shares_by_group[group][rank] = [each["waiting_share"] for each in windows]
        for shares in shares_by_group.values():
            slowest = min(shares, key=lambda rank: max(shares[rank]))
            others = [each for rank, each in shares.items() if rank != slowest]
            if others and min(map(min, others)) - max(shares[slowest]) > _MOSTLY:
                lost = statistics.median(map(statistics.mean, others)) - statistics.mean(shares[slowest])
                return (
                    f"Training mostly waits for rank {slowest}: the others spend {lost:.0%} of their time "
                    "waiting for it in collectives. %%distributed --profile python shows what it does."
                )
        return ""

    def _check_memory(self, place: str) -> str:
        rates = {rank: rate for rank, growth in self._growth[place].items() if (rate := growth.per_step())}
        if not rates:
            return ""
        return (
            f"Memory on the {place} grows by {format_bytes(round(max(rates.values())))} with each step, on "
            f"{name_ranks_briefly(sorted(rates))}. A list of tensors is the usual cause: keep loss.item(), "
            "not loss. %ezpz_whos shows the largest variables."
        )
