"""ezpz's `cli.flags`. See `ezpz_nb.ezpz_names`."""

from ezpz_nb.ezpz_names.flags import add_profiling_args, build_test_parser

__all__ = ["add_profiling_args", "build_test_parser"]
