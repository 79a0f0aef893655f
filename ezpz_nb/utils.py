"""ezpz's `utils`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.dist import get_timestamp
from ezpz_nb.ezpz_names.figures import model_summary
from ezpz_nb.ezpz_names.values import grab_tensor, summarize_dict
from ezpz_nb.profile import get_memory_metrics

__all__ = ["get_memory_metrics", "get_timestamp", "grab_tensor", "model_summary", "summarize_dict"]
