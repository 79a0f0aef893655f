"""Profilers, FLOPs and memory. Importing this package does not load torch."""

from ezpz_nb.profile.arguments import add_profiling_args, profiling_context_from_args
from ezpz_nb.profile.context import get_profiling_context
from ezpz_nb.profile.flops import compute_mfu, compute_tflops, estimate_model_flops, get_peak_flops
from ezpz_nb.profile.memory import get_memory_metrics
from ezpz_nb.profile.summary import model_summary

__all__ = [
    "add_profiling_args",
    "compute_mfu",
    "compute_tflops",
    "estimate_model_flops",
    "get_memory_metrics",
    "get_peak_flops",
    "get_profiling_context",
    "model_summary",
    "profiling_context_from_args",
]
