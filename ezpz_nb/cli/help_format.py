"""ezpz's `cli.help_format`. See `ezpz_nb.ezpz_names`."""

from argparse import ArgumentDefaultsHelpFormatter as DefaultsFormatter
from argparse import HelpFormatter as ColorFormatter

__all__ = ["ColorFormatter", "DefaultsFormatter"]
