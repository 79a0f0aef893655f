"""`%%distributed --profile`, on one rank."""

from __future__ import annotations

from pathlib import Path

from ezpz_nb.profile.python_recorder import PythonRecorder
from ezpz_nb.profile.torch_recorder import TorchRecorder
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.profile import PROFILERS, Report


class CellProfiler:
    """Enter it round the cell's code on the main thread; then `report()`, also if the cell failed."""

    def __init__(self, kind: str, outdir: Path) -> None:
        if kind not in PROFILERS:
            raise UsageError(f"Unknown profiler {kind!r}: choose torch or python.")
        self._recorder = TorchRecorder(outdir) if kind == "torch" else PythonRecorder(outdir, in_cell=True)

    def __enter__(self) -> CellProfiler:
        self._recorder.start()
        return self

    def __exit__(self, *_: object) -> None:
        # The shell keeps a cell's error to itself, so never wait for a device that may be stuck.
        self._recorder.stop(failed=True)

    def report(self) -> Report:
        return self._recorder.report()
