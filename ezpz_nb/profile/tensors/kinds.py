"""What a tensor's memory is used for, as an index into MEMORY_KINDS.

If a storage has several uses, the lowest number counts.
"""

from ezpz_nb.protocol.profile import MEMORY_KINDS

PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, OTHER, UNTRACKED = range(len(MEMORY_KINDS))


def no_bytes() -> list[int]:
    return [0] * len(MEMORY_KINDS)
