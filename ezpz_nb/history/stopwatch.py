"""Timing a block or a function."""

from __future__ import annotations

import time
from contextlib import ContextDecorator

from ezpz_nb.dist.logs import get_logger
from ezpz_nb.history.sinks import wandb_setup


class StopWatch(ContextDecorator):
    """Logs `msg` and the time taken, which it stores in `seconds`.

    With `wbtag`, an open W&B run gets `<wbtag>/dt` and `<wbtag>/iter` under `prefix`.
    """

    def __init__(
        self,
        msg: str,
        wbtag: str | None = None,
        iter: int | None = None,
        commit: bool | None = False,
        prefix: str = "StopWatch/",
        log_output: bool = True,
    ) -> None:
        self.msg = msg
        self.wbtag = wbtag
        self.iter = iter
        self.commit = commit
        self.prefix = prefix
        self.log_output = log_output
        self.seconds: float | None = None
        self._starts: list[float] = []  # a decorated function may call itself

    def __enter__(self) -> StopWatch:
        self._starts.append(time.perf_counter())
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._starts.pop()
        if self.log_output:
            get_logger("ezpz_nb.timeit").info("%s took %.4f s", self.msg, self.seconds)
        run = wandb_setup.active_run()
        if self.wbtag is not None and run is not None:
            figures = {"dt": self.seconds, "iter": self.iter}
            row = {f"{self.wbtag}/{name}": value for name, value in figures.items() if value is not None}
            run.log({self.prefix: row}, commit=self.commit)
