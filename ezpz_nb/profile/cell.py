"""`%%distributed --profile` and `--profile python`, on one rank."""

from __future__ import annotations

from pathlib import Path

from ezpz_nb.dist import accelerator
from ezpz_nb.dist.devices import own_device
from ezpz_nb.profile.python_recorder import PythonRecorder
from ezpz_nb.profile.torch_recorder import TorchRecorder
from ezpz_nb.protocol.profile import Report


class CellProfiler:
    """Enter it around the cell's code, on the main thread. Then call `report`, also if the cell failed."""

    def __init__(self, kind: str, outdir: Path) -> None:
        self._recorder = TorchRecorder(outdir) if kind == "torch" else PythonRecorder(outdir, in_cell=True)

    def __enter__(self) -> CellProfiler:
        self._recorder.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._recorder.stop(failed=True)  # so that it does not wait, since the device may be stuck

    def wait_for_kernels(self) -> None:
        """Call this if the cell has succeeded. The recording would otherwise end before its last kernels.

        It waits for the current stream only. Another may hold a receive that a later cell will answer.
        """
        accelerator.wait_for_current_stream(own_device())

    def report(self) -> Report:
        return self._recorder.report()
