"""The wrappers that `checkpoint_wrapper` and `offload_wrapper` put around a block."""

from __future__ import annotations

from ezpz_nb.compat.abilities import UNWRAP
from ezpz_nb.frameworks.base import ModelAdapter
from ezpz_nb.frameworks.lookup import register


@register
class ActivationWrapper(ModelAdapter):
    package = "torch.distributed.algorithms"
    class_name = "ActivationWrapper"
    inner_name = "_checkpoint_wrapped_module"
    is_distributed = False
    is_tracked = False

    def check_can_unwrap(self) -> None:
        UNWRAP.require()
