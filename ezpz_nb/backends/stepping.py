"""The base class of the backends that call a torch optimizer's `step` themselves: all but DeepSpeed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ezpz_nb.backends import checkpoint, clipping, precision, tensor_files
from ezpz_nb.backends.base import Backend
from ezpz_nb.backends.options import Options
from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.compat.scaling import end_iteration
from ezpz_nb.dist import mesh


class SteppingBackend(Backend):
    checkpoint_format = "torch"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._scaler = precision.loss_scaler(self.device) if self._dtype == torch.float16 else None

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        if self.gradient_accumulation_steps > 1:
            loss = loss / self.gradient_accumulation_steps
        if self._scaler:
            loss = self._scaler.scale(loss)
        loss.backward(retain_graph=retain_graph)

    def _step(self, last: bool) -> None:
        if not last:
            return
        if self._scaler:
            self._scaler.unscale_(self.optimizer)
        if self.options.clip_norm:
            stages = mesh.group("pp") if self._layout.size("pp") > 1 else None
            self.grad_norm = clipping.clip_by_norm(self._parameters.values(), self.options.clip_norm, stages)
        elif self.options.clip_value:
            clipping.clip_by_value(self._parameters.values(), self.options.clip_value)
        self._avoid_mixed_foreach()
        if self._scaler:
            self._scaler.step(self.optimizer)
            self._scaler.update()
        else:
            self.optimizer.step()
        self._clear_gradients()

    def _avoid_mixed_foreach(self) -> None:
        """On an accelerator, torch updates a group all at once, which fails if only some are DTensors."""
        if self._layout.size("tp") == 1:
            return
        for group in self.optimizer.param_groups:
            is_automatic = group.get("foreach", False) is None and not group.get("fused")
            if is_automatic and len(set(map(is_dtensor, group["params"]))) > 1:
                group["foreach"] = False

    def _discard(self) -> None:
        self._clear_gradients()
        if self._scaler:  # after a fault between unscale_() and update(), it would refuse to unscale again
            end_iteration(self._scaler, [self.optimizer])

    def _holdings(self) -> tensor_files.RankState:
        layout = self._layout
        # Along these dimensions, ranks hold different tensors under the same names. DTensors are not such a
        # case, since they record their own shards.
        split = [name for name in ("pp", "tp") if layout.size(name) > 1]
        if "tp" in split and any(_spans_tensor_ranks(each) for each in self._parameters.values()):
            split.remove("tp")
        part = "".join(f"{name}{layout.coordinate(name, self.rank)}of{layout.size(name)}-" for name in split)
        unsplit = [name for name in mesh.DIMENSIONS if name not in split]
        is_first_replica = all(layout.coordinate(name, self.rank) == 0 for name in unsplit)
        return tensor_files.RankState(
            self._module,
            self._parameters,
            self.optimizer,
            self._scaler,
            part,
            is_first_replica,
            self.distributed,
        )

    def _write(self, folder: Path) -> dict[str, Any]:
        tensor_files.write(self._holdings(), folder)
        return {}

    def _read(self, saved: checkpoint.Saved) -> None:
        tensor_files.read(self._holdings(), saved.folder)


def _spans_tensor_ranks(parameter: Any) -> bool:
    peers = set(mesh.layout().peers("tp", dist.get_rank()))
    return is_dtensor(parameter) and peers <= set(parameter.device_mesh.mesh.flatten().tolist())
