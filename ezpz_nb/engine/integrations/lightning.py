"""Lightning's Trainer and Fabric: their size, their metrics, and their replicas after a fault."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.dist import get_placement
from ezpz_nb.engine.integrations import autolog
from ezpz_nb.engine.integrations.hooking import keep_step_count, when_imported
from ezpz_nb.history.cell import ranks_in_cell
from ezpz_nb.recovery.hooks import Hook, wrap_method
from ezpz_nb.recovery.registry import registry

_OWN_PROCESSES = ("single", "spawn", "fork", "notebook", "xla")
_PLACEHOLDER = "hp_metric"  # TensorBoardLogger's, which is -1

# By the id of each trainer's first logger, since the others are given the same.
_trainers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_recorded: list[bool] = []  # not empty while a trainer hands on what has been recorded already


def watch() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", "Trainer", __init__=_make, fit=_fit)
        when_imported(f"{package}.strategies.ddp", "DDPStrategy", teardown=_teardown)
        when_imported(f"{package}.loops.evaluation_loop", "_EvaluationLoop", run=_evaluate)
        connector = f"{package}.trainer.connectors.logger_connector.logger_connector"
        when_imported(connector, "_LoggerConnector", log_metrics=_trainer_logs)
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.fabric", "Fabric", __init__=_make, log_dict=_fabric_logs)


def _make(method: Hook, trainer: Any, /, *arguments: Any, **options: Any) -> None:
    pass_on(method, trainer, *arguments, **_sized(options))
    if trainer.loggers:  # LearningRateMonitor, and users, call it directly
        _trainers[id(trainer.loggers[0])] = trainer
        wrap_method(type(trainer.loggers[0]), "log_metrics", _logger_logs)


def _sized(options: dict[str, Any]) -> dict[str, Any]:
    """Lightning would count the node's devices, which on a CPU makes each rank train a model of its own."""
    place, strategy = get_placement(), options.get("strategy", "auto")
    name = (strategy if isinstance(strategy, str) else type(strategy).__name__).lower()
    if name == "dp" or name == "dataparallelstrategy" or any(word in name for word in _OWN_PROCESSES):
        return options
    devices = options.get("devices", "auto")
    if len(ranks_in_cell()) < place.world_size:  # the others would never join
        kind, _, index = place.device.partition(":")
        on_gpu = kind == "cuda" and options.get("accelerator", "auto") != "cpu"
        return {**options, "devices": [int(index)] if on_gpu else 1} if devices == "auto" else options
    if devices == "auto":
        options = {**options, "devices": place.local_world_size}
    elif name == "auto" and (devices == 1 or (isinstance(devices, list) and len(devices) == 1)):
        return options
    return {"num_nodes": place.num_nodes, **options}


def _fit(method: Hook, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    if trainer.world_size > 1:
        keep_step_count(trainer, _counters)
    return pass_on(method, trainer, *arguments, **options)


def _evaluate(method: Hook, loop: Any, /, *arguments: Any, **options: Any) -> Any:
    """Lightning puts the training mode back only after an evaluation that has ended well."""
    modes = {module: module.training for module in loop.trainer.lightning_module.modules()}
    try:
        return pass_on(method, loop, *arguments, **options)
    except BaseException:
        for module, training in modes.items():
            module.training = training
        raise


def _counters(trainer: Any) -> list[tuple[Any, str]]:
    def leaves(owner: Any, names: list[str]) -> Iterator[tuple[Any, str]]:
        for name in names:
            value = getattr(owner, name)
            if dataclasses.is_dataclass(value):
                yield from leaves(value, [each.name for each in dataclasses.fields(value)])
            else:
                yield owner, name

    epoch = trainer.fit_loop.epoch_loop
    loops = (trainer.fit_loop, epoch, epoch.automatic_optimization, epoch.manual_optimization, epoch.val_loop)
    return [
        leaf
        for loop in loops
        for leaf in leaves(loop, [name for name in vars(loop) if name.endswith(("_progress", "_stepped"))])
    ]


def _teardown(method: Hook, strategy: Any, /) -> None:
    if isinstance(strategy.model, DistributedDataParallel):
        registry.unwrap(strategy.model)
    pass_on(method, strategy)


@contextlib.contextmanager
def _handing_on() -> Iterator[None]:
    _recorded.append(True)
    try:
        yield
    finally:
        _recorded.clear()


def _trainer_logs(
    method: Callable[..., None], connector: Any, /, metrics: Mapping[str, Any], step: int | None = None
) -> None:
    trainer, row, given = connector.trainer, dict(metrics), step
    if step is None and "step" in row:
        step = int(row.pop("step"))
    elif step is None and row:
        row.setdefault("epoch", trainer.current_epoch)
        step = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
    with _handing_on():
        pass_on(method, connector, metrics, given)
    autolog.record(trainer, "lightning", row, step)


def _fabric_logs(method: Hook, fabric: Any, /, metrics: Mapping[str, Any], step: int | None = None) -> None:
    with _handing_on():
        pass_on(method, fabric, metrics, step)
    autolog.record(fabric, "lightning", metrics, step)


def _logger_logs(
    method: Hook, logger: Any, /, metrics: Mapping[str, Any], *arguments: Any, **options: Any
) -> Any:
    trainer = None if _recorded else _trainers.get(id(logger))
    result = pass_on(method, logger, metrics, *arguments, **options)
    if trainer is not None and _PLACEHOLDER not in metrics:
        autolog.record(trainer, "lightning", metrics, arguments[0] if arguments else options.get("step"))
    return result
