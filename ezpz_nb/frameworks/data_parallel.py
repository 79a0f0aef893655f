"""`nn.DataParallel`, which spreads each batch over the devices of one process."""

from __future__ import annotations

from ezpz_nb.frameworks.base import ModelAdapter
from ezpz_nb.frameworks.lookup import register


@register
class DataParallel(ModelAdapter):
    package = "torch.nn.parallel"
    class_name = "DataParallel"
    inner_name = "module"
    is_distributed = False
    is_tracked = False
