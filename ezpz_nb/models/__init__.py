"""ezpz's `models`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.ezpz_names.figures import model_summary as summarize_model
from ezpz_nb.models import minimal

__all__ = ["minimal", "summarize_model"]
