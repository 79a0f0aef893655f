"""The program that `ezpz-nb doctor` runs on every rank. It tries an all_reduce, and prints the result."""

from __future__ import annotations

import os

from ezpz_nb.job.launch.environment import launcher_rank, load_mpi_first


def _report(text: str) -> None:
    # A single write cannot be interleaved with another rank's output.
    os.write(1, f"probe: rank {text}\n".encode())


def main() -> None:
    _report(f"{launcher_rank(os.environ)} started")
    load_mpi_first(os.environ)

    import torch

    from ezpz_nb import dist
    from ezpz_nb.dist.devices import why_no_gpu
    from ezpz_nb.engine import limits

    rank = dist.setup_torch()
    count = torch.ones(1, device=dist.get_placement().device)
    torch.distributed.all_reduce(count)
    backend = torch.distributed.get_backend()
    _report(f"{rank} on {dist.get_hostname()} counted {int(count)} with {backend} on {count.device.type}")
    if dist.get_local_rank() == 0:
        if reason := why_no_gpu():
            _report(f"{rank} is limited: The ranks use the CPU: {reason}.")
        for limit in limits.describe():
            _report(f"{rank} is limited: {limit}")
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
