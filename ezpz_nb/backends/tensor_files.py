"""A model and its optimizer in torch.distributed.checkpoint's files, keyed by parameter name.

Nothing in them depends on the backend or the number of replicas, so both may change on resuming.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ezpz_nb.backends.checkpoint import load_object, save_object, together
from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist.wire import broadcast_object, gather_objects
from ezpz_nb.frameworks.compiled import plain_name
from ezpz_nb.protocol.errors import UsageError


@dataclass(frozen=True)
class RankState:
    """What one rank has of the training state.

    `part` names its pipeline stage, or its slice of a model that was split by hand. One rank `leads` each
    part. `own_share` is this rank's share of a sharded optimizer.
    """

    module: nn.Module
    parameters: dict[str, nn.Parameter]
    optimizer: Any
    scaler: Any
    part: str
    leads: bool
    distributed: bool
    own_share: Any = None

    @property
    def stateful(self) -> Any:
        return self.optimizer if self.own_share is None else self.own_share

    @property
    def kind(self) -> str:
        return type(self.stateful).__name__

    def names_by_group(self) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return [[names[id(each)] for each in group["params"]] for group in self.optimizer.param_groups]


def whole_copy(value: Any) -> Any:
    """Collective for a sharded tensor: all of it, on the CPU."""
    if is_dtensor(value):
        value = value.detach().to(value.device_mesh.device_type).full_tensor()
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def write(own: RankState, folder: Path) -> None:
    tensors: dict[str, Any] = {}

    def describe(key: str, value: Any, writes: bool) -> dict[str, Any]:
        if not isinstance(value, torch.Tensor):
            return {"value": value}
        if writes or is_dtensor(value):
            tensors[f"{own.part}{key}"] = value.detach()
        return {"shape": tuple(value.shape), "dtype": value.dtype, "on_cpu": value.device.type == "cpu"}

    weights = {plain_name(name): value for name, value in own.module.state_dict().items()}
    model = {name: describe(f"model/{name}", value, own.leads) for name, value in weights.items()}
    writes_state = own.leads or own.own_share is not None
    state = {
        name: {
            key: describe(f"optimizer/{name}/{key}", value, writes_state)
            for key, value in own.stateful.state[parameter].items()
        }
        for name, parameter in own.parameters.items()
        if parameter in own.stateful.state
    }
    if own.own_share is not None:
        shares = gather_objects(state, own.optimizer.process_group)
        state = {name: entry for share in shares for name, entry in share.items()}
    groups = [
        {**group, "params": names} for group, names in zip(own.optimizer.param_groups, own.names_by_group())
    ]
    scale = own.scaler and own.scaler.state_dict()
    index = {"model": model, "kind": own.kind, "state": state, "groups": groups, "scaler": scale}
    file = folder / f"{own.part}index.pt"
    together(lambda: save_object(index, file) if own.leads else None, f"write {file}", own.distributed)
    _save(tensors, folder, own.distributed)


def read(own: RankState, folder: Path) -> None:
    """Read into new tensors and only then swap them in, so that a failure leaves the model as it was."""
    current = own.module.state_dict()
    index = together(lambda: _checked_index(own, current, folder), f"read {folder}", own.distributed)
    tensors: dict[str, Any] = {}

    def allocate(key: str, entry: dict[str, Any], like: Any) -> Any:
        if "value" in entry:
            return entry["value"]
        if entry["shape"] == tuple(like.shape) and (like.dim() or not entry["on_cpu"]):
            tensor = torch.empty_like(like, dtype=entry["dtype"])
        else:  # such as Adam's step count
            device = "cpu" if entry["on_cpu"] and not entry["shape"] else like.device
            tensor = torch.empty(entry["shape"], dtype=entry["dtype"], device=device)
        tensors[f"{own.part}{key}"] = tensor
        return tensor

    weights = {
        name: allocate(f"model/{plain_name(name)}", index["model"][plain_name(name)], value)
        for name, value in current.items()
    }
    held = {id(parameter) for group in own.stateful.param_groups for parameter in group["params"]}
    state = {
        parameter: {
            key: allocate(f"optimizer/{name}/{key}", entry, parameter.detach())
            for key, entry in index["state"][name].items()
        }
        for name, parameter in own.parameters.items()
        if id(parameter) in held and name in index["state"]
    }
    together(lambda: _load(tensors, folder), f"load the checkpoint in {folder.parent}", own.distributed)

    current.update(weights)  # keeps the module versions that a state dict carries
    own.module.load_state_dict(current)
    own.stateful.state.clear()
    own.stateful.state.update(state)
    for group, saved in zip(own.optimizer.param_groups, index["groups"]):
        group.update({key: value for key, value in saved.items() if key not in ("params", "param_names")})
    if own.scaler and index["scaler"]:
        own.scaler.load_state_dict(index["scaler"])


def _checked_index(own: RankState, weights: dict[str, Any], folder: Path) -> dict[str, Any]:
    file, where = folder / f"{own.part}index.pt", f"The checkpoint in {folder.parent}"
    if not file.exists():
        raise UsageError(f"{where} was saved with other pipeline or tensor-parallel sizes: use the same.")
    index = load_object(file)
    saved = {name: entry.get("shape") for name, entry in index["model"].items()}
    present = {
        plain_name(name): tuple(value.shape) if isinstance(value, torch.Tensor) else None
        for name, value in weights.items()
    }
    for name in (*present, *saved):
        there, here = saved.get(name, "absent"), present.get(name, "absent")
        if there != here:
            raise UsageError(
                f"{where} is of another model: {name} is {there} there and {here} here. Build the same model."
            )
    if index["kind"] != own.kind:
        raise UsageError(
            f"{where} has the state of {index['kind']}, not {own.kind}: build the same optimizer."
        )
    if [group["params"] for group in index["groups"]] != own.names_by_group():
        raise UsageError(f"{where} has other parameter groups: build the same optimizer.")
    return index


def _save(tensors: dict[str, Any], folder: Path, distributed: bool) -> None:
    """Take the steps of torch's own `save`, which would unpickle the ranks' plans without a signature."""
    import torch.distributed.checkpoint as dcp

    rank = torch.distributed.get_rank() if distributed else 0
    planner, writer = dcp.DefaultSavePlanner(), dcp.FileSystemWriter(folder)

    def step(action: Callable[[], Any]) -> Any:
        with _without_torchs_warnings():
            return together(action, f"save the checkpoint in {folder.parent}", distributed)

    def on_first_rank(value: Any) -> list[Any]:
        return gather_objects(value, to_first=True) if distributed else [value]

    def plan_own_part() -> Any:
        planner.set_up_planner(state_dict=tensors, is_coordinator=rank == 0)
        writer.set_up_storage_writer(rank == 0)
        return writer.prepare_local_plan(planner.create_local_plan())

    def share_out() -> tuple[Any, Any]:
        shares, metadata = planner.create_global_plan(plans)
        return writer.prepare_global_plan(shares), metadata

    plans = on_first_rank(step(plan_own_part))
    shares, metadata = step(lambda: share_out() if rank == 0 else (None, None))
    own = (broadcast_object(shares, 0) if distributed else shares)[rank]
    results = on_first_rank(step(lambda: writer.write_data(planner.finish_plan(own), planner).wait()))
    step(lambda: writer.finish(metadata, results) if rank == 0 else None)


def _load(tensors: dict[str, Any], folder: Path) -> None:
    """Each rank finds its own parts in the files, so the ranks need not talk."""
    import torch.distributed.checkpoint as dcp

    load: Any = dcp.load if torch_version() >= (2, 8) else dcp.load_state_dict  # `load` lacked `no_dist`
    try:
        with _without_torchs_warnings():
            load(tensors, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
    except dcp.CheckpointException as error:  # a BaseException, which `except Exception` would miss
        raise next(iter(error.failures.values()))[0] from None


@contextmanager
def _without_torchs_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "torch.distributed is (disabled|unavailable)|TypedStorage|`load_state_dict`"
        )
        yield
