"""The doctor's collective, run as each rank."""

from __future__ import annotations

import os

from ezpz_nb.job import launcher_rank


def _say(text: str) -> None:
    os.write(1, f"probe: rank {text}\n".encode())  # one write, so that ranks cannot split each other's lines


def main() -> None:
    _say(f"{launcher_rank(os.environ)} started")

    import torch

    from ezpz_nb import dist

    rank = dist.setup_torch()
    count = torch.ones(1, device=dist.get_placement().device)
    torch.distributed.all_reduce(count)
    backend = torch.distributed.get_backend()
    _say(f"{rank} on {dist.get_hostname()} counted {int(count)} with {backend} on {count.device.type}")
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
