"""The doctor's collective, run as each rank."""

from __future__ import annotations

import os

from ezpz_nb.job.launch.environment import launcher_rank, load_mpi_first


def _say(text: str) -> None:
    os.write(1, f"probe: rank {text}\n".encode())  # one write, so that ranks cannot split each other's lines


def main() -> None:
    _say(f"{launcher_rank(os.environ)} started")
    load_mpi_first(os.environ)

    import torch

    from ezpz_nb import dist
    from ezpz_nb.dist.devices import why_no_gpu
    from ezpz_nb.engine import limits

    rank = dist.setup_torch()
    count = torch.ones(1, device=dist.get_placement().device)
    torch.distributed.all_reduce(count)
    backend = torch.distributed.get_backend()
    _say(f"{rank} on {dist.get_hostname()} counted {int(count)} with {backend} on {count.device.type}")
    if dist.get_local_rank() == 0:
        reason = why_no_gpu()
        for limit in filter(None, [reason and f"The ranks use the CPU: {reason}.", *limits.describe()]):
            _say(f"{rank} is limited: {limit}")
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
