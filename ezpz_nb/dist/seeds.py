"""Seeds for Python, NumPy and torch."""

from __future__ import annotations

import random

from ezpz_nb.dist.options import whole_number

# NumPy and torch's CPU generator use only 32 bits of a seed.
_SEEDS = 2**32
# Odd, so that no two ranks share a seed; large, so that rank 1 of seed 0 is not rank 0 of seed 1.
_STRIDE = 0x9E3779B1


def read_seed(seed: int | str) -> int:
    return whole_number(seed, "The seed", 0, 2**64 - 1)


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch (every device) in this process with exactly `seed`."""
    import numpy
    import torch

    seed = read_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % _SEEDS)
    torch.manual_seed(seed)


def stream_seed(seed: int, data_parallel_rank: int) -> int:
    """The seed of one replica. The first gets `seed` itself, so it draws what a single process would."""
    return (seed + data_parallel_rank * _STRIDE) % _SEEDS if data_parallel_rank else seed
