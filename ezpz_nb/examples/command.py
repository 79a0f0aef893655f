"""The flags, error reports and output folders that let an example run as a command or as a function."""

from __future__ import annotations

import argparse
import hashlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from ezpz_nb import dist
from ezpz_nb.dist import options, placement, rendezvous, world
from ezpz_nb.protocol.errors import EzpzError, UsageError


@dataclass(frozen=True)
class Result:
    """An example's output folder, its History, the trained model, and the last step's metrics."""

    outdir: Path
    history: Any
    model: Any
    metrics: Mapping[str, float]

    def __repr__(self) -> str:
        return f"<Result in {self.outdir}>"


class ExampleParser(argparse.ArgumentParser):
    """Raises UsageError where argparse would exit, since an example may be running in a notebook's cell."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.removeprefix('argument ').rstrip('.')}. See {self.prog} --help.")

    def add_option(
        self, name: str, read: Callable[[str], Any], default: Any, text: str, metavar: str = "N"
    ) -> None:
        def checked(word: str) -> Any:
            try:
                return read(word)
            except UsageError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        shown = text if default is None else f"{text} (default: %(default)s)"
        self.add_argument(name, type=checked, default=default, help=shown, metavar=metavar)

    def parse_keywords(self, keywords: Mapping[str, Any]) -> argparse.Namespace:
        """Read `batch_size=8` as `--batch-size 8`, and `compile=True` as `--compile`."""
        words = []
        for name, value in keywords.items():
            flag = f"--{name.replace('_', '-')}"
            if isinstance(value, (list, tuple)):
                value = ",".join(map(str, value))
            if flag not in self._option_string_actions or name == "help":
                self.error(f"There is no option {name!r}")
            if value is False and f"--no-{flag[2:]}" in self._option_string_actions:
                words.append(f"--no-{flag[2:]}")
            elif value is not None and value is not False:
                words.append(flag if value is True else f"{flag}={value}")
        return self.parse_args(words)


def at_least(least: int) -> Callable[[str], int]:
    return lambda word: options.whole_number(word, "it", least)


def positive(word: str) -> float:
    return options.positive_number(word, "it")


def exit_status(
    parser: ExampleParser, train: Callable[[argparse.Namespace], Any], argv: Sequence[str] | None
) -> int:
    """Run an example as a command. A message that many ranks have is printed once."""
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        if dist.get_rank() and {"-h", "--help"} & set(words):
            return 0
        train(parser.parse_args(words))
    except EzpzError as error:
        _print_once(f"{parser.prog}: {error}\n")
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _print_once(message: str) -> None:
    store = None
    key = f"ezpz_nb/said/{rendezvous.attempt()}/{hashlib.sha256(message.encode()).hexdigest()}"
    with suppress(RuntimeError):  # if the store cannot be reached, every rank prints
        if dist.get_world_size() > 1 and placement.has_group():
            store = world.default_store()
            if store.add(f"{key}/ranks", 1) > 1:
                # A launcher ends all ranks when one fails, so wait until the first rank has printed.
                store.wait([key], timedelta(seconds=10))
                return
    sys.stderr.write(message)
    sys.stderr.flush()
    with suppress(RuntimeError):
        if store is not None:
            store.set(key, "")


def on_every_rank(action: Callable[[], Any], doing: str, first_only: bool = False) -> Any:
    """Collective: run `action` on all ranks, or with `first_only` on rank 0. If one fails, all raise."""
    from ezpz_nb.backends.checkpoint import together

    return together(action, doing, distributed=True, first_only=first_only)


def new_outdir(root: str | os.PathLike[str], name: str) -> Path:
    """Collective: make `root/name/<timestamp>`, a folder that no earlier run has used."""

    def make() -> Path:
        parent = Path(root).expanduser().absolute() / name
        stamp = dist.get_timestamp()
        parent.mkdir(parents=True, exist_ok=True)
        for attempt in count(1):
            folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
        return folder

    return on_every_rank(make, f"make a folder under {root} (choose another with --outdir)", first_only=True)
