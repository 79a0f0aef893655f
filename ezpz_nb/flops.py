"""ezpz's `flops`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.ezpz_names.figures import try_estimate
from ezpz_nb.profile import compute_mfu, estimate_model_flops, get_peak_flops

__all__ = ["compute_mfu", "estimate_model_flops", "get_peak_flops", "try_estimate"]
