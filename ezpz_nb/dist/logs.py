"""Logging that prints a message once, on rank 0, however many ranks there are."""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar, cast

from ezpz_nb.dist.options import env_flag
from ezpz_nb.dist.placement import get_rank
from ezpz_nb.protocol.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])


class _RankHandler(logging.Handler):
    """Looks up the rank and the stream for each record: both can change after a logger is made."""

    def __init__(self, rank_zero_only: bool) -> None:
        super().__init__()
        self.rank_zero_only = rank_zero_only

    def emit(self, record: logging.LogRecord) -> None:
        try:
            rank = get_rank()
            from_all_ranks = not self.rank_zero_only or env_flag("LOG_FROM_ALL_RANKS")
            if rank == 0 or from_all_ranks or record.levelno >= logging.ERROR:
                when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
                who = f"[rank {rank}]" if from_all_ranks or rank != 0 else ""
                sys.stdout.write(
                    f"[{when}][{record.levelname[0]}][{record.name}]{who} {self.format(record)}\n"
                )
                sys.stdout.flush()
        except Exception:
            self.handleError(record)


def get_logger(
    name: str | None = None, level: int | str | None = None, rank_zero_only: bool = True
) -> logging.Logger:
    """A logger that prints on rank 0, and errors on any rank. LOG_FROM_ALL_RANKS=1 prints on all."""
    env_flag("LOG_FROM_ALL_RANKS")  # a bad value is reported here, not at every record
    logger = logging.getLogger(name or "ezpz_nb.user")
    others = [handler for handler in logger.handlers if not isinstance(handler, _RankHandler)]
    if level is not None or logger.level == logging.NOTSET:
        chosen = level
        if chosen is None:
            chosen = os.environ.get("LOG_LEVEL") or "INFO"
        try:
            logger.setLevel(chosen.upper() if isinstance(chosen, str) else chosen)
        except ValueError:
            raise UsageError(f"Unknown log level {chosen!r}: choose DEBUG, INFO, WARNING or ERROR.") from None
    logger.handlers = [*others, _RankHandler(rank_zero_only)]
    logger.propagate = False
    return logger


def notice(message: str) -> None:
    """Print a message for the user on standard error."""
    sys.stderr.write(f"ezpz_nb: {message}\n")
    sys.stderr.flush()


def timeitlogit(rank: int | None = None, verbose: bool = True) -> Callable[[Function], Function]:
    """A decorator that logs how long each call took, on rank 0, and to W&B if a run is open.

    `rank` is the caller's rank, as in ezpz. It is looked up at each call when left out.
    """
    if callable(rank):
        raise UsageError("timeitlogit needs parentheses: write @timeitlogit().")

    def rank_of_caller() -> int:
        return get_rank() if rank is None else rank

    def decorate(function: Function) -> Function:
        name = getattr(function, "__qualname__", repr(function))

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            seconds = time.perf_counter() - started
            if verbose and rank_of_caller() == 0:
                get_logger("ezpz_nb.timeit").info("%s took %.4f s", name, seconds)
            run = getattr(sys.modules.get("wandb"), "run", None)
            if run is not None:
                run.log({f"timeit/{name}": seconds}, commit=False)
            return result

        return cast(Function, timed)

    return decorate


def get_timestamp(fmt: str | None = None) -> str:
    """The local time, by default like `2025-01-31-142501`."""
    return datetime.now().strftime(fmt or "%Y-%m-%d-%H%M%S")


def log_dict_as_bulleted_list(d: Mapping[Any, Any], name: str | None = None) -> None:
    """Log one `key=value` a line, under the heading `name`."""
    lines = [f"[{name or type(d).__name__}]:", *(f"  • {key}={value}" for key, value in d.items())]
    get_logger("ezpz_nb.dist").info("%s", "\n".join(lines))
