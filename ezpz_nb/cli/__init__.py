"""The `ezpz-nb` command."""

from __future__ import annotations


def main(argv: list[str] | None = None) -> int:
    from ezpz_nb.cli.commands import run  # not at the top: each rank imports this package too

    return run(argv)
