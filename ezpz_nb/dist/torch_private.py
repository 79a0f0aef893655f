"""The private torch API that set-up needs."""

from __future__ import annotations

from typing import Any

from ezpz_nb.protocol.errors import EzpzError


def default_store() -> Any:
    """The store of the default process group."""
    import torch
    from torch.distributed import distributed_c10d

    if not hasattr(distributed_c10d, "_get_default_store"):
        raise EzpzError(
            f"Cannot adopt an existing process group on torch {torch.__version__}: "
            "call setup_torch in place of init_process_group."
        )
    return distributed_c10d._get_default_store()
