"""Lightning's Trainer and Fabric: their size, their metrics, their replicas after a fault, and going on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ezpz_nb.compat.c10d import pass_on
from ezpz_nb.dist import get_placement, randomness
from ezpz_nb.frameworks import autolog, data_loaders, trainers
from ezpz_nb.frameworks.ddp import DDP
from ezpz_nb.frameworks.hooking import Hook, wrap_method, wrap_when_imported
from ezpz_nb.frameworks.lookup import register
from ezpz_nb.frameworks.process_bound import ProcessBound
from ezpz_nb.state import rebuilding

# A strategy with one of these words in its name runs in one process, or starts processes of its own.
_OWN_PROCESSES = ("single", "spawn", "fork", "notebook", "xla")
_PLACEHOLDER = "hp_metric"  # TensorBoardLogger logs -1 under this name

# By the id of each trainer's first logger. Its other loggers get the same metrics.
_trainers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_is_recorded = False  # true while a trainer gives its loggers metrics that have been recorded already


@register
class Lightning(ProcessBound):
    package = "lightning.pytorch"
    class_name = "Trainer"
    environment_prefixes = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")  # its samplers and workers read these

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            wrap_when_imported(f"{package}.trainer.trainer", "Trainer", __init__=_make, fit=_fit)
            wrap_when_imported(f"{package}.strategies.strategy", "Strategy", connect=_connect)
            wrap_when_imported(f"{package}.strategies.ddp", "DDPStrategy", teardown=_teardown)
            wrap_when_imported(f"{package}.loops.evaluation_loop", "_EvaluationLoop", run=_evaluate)
            advance = _advance_with_recovery if with_recovery else _advance
            wrap_when_imported(f"{package}.loops.training_epoch_loop", "_TrainingEpochLoop", advance=advance)
            connector = f"{package}.trainer.connectors.logger_connector.logger_connector"
            wrap_when_imported(connector, "_LoggerConnector", log_metrics=_trainer_logs)
        for package in ("lightning.fabric", "lightning_fabric"):
            wrap_when_imported(f"{package}.fabric", "Fabric", __init__=_make, log_dict=_fabric_logs)

    def reduce(self) -> Any:
        """A LightningModule is pickled without its trainer, and would then give 0 as its `global_step`."""
        trainer = self.item
        module = trainer.lightning_module
        is_attached = module is not None and vars(module).get("_trainer") is trainer
        state = (vars(trainer), module if is_attached else None)
        return rebuilding.allocate, (type(trainer),), state, None, None, fill_trainer


@register
class StandaloneLightning(Lightning):
    package = "pytorch_lightning"

    @classmethod
    def install(cls, with_recovery: bool) -> None:
        """The base class has done it for both packages."""


def fill_trainer(trainer: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, module = state
    vars(trainer).update(attributes)
    if module is not None:
        rebuilding.after_loading.append(functools.partial(setattr, module, "trainer", trainer))
    rebuilding.after_loading.append(functools.partial(_watch_logger, trainer))


def _make(method: Hook, trainer: Any, /, *arguments: Any, **options: Any) -> None:
    if not arguments:  # the first would be Fabric's accelerator
        options = _with_cluster_device(options)
    pass_on(method, trainer, *arguments, **_with_cluster_size(options))
    _watch_logger(trainer)


def _watch_logger(trainer: Any) -> None:
    """LearningRateMonitor, and users, call it directly."""
    if trainer.loggers and hasattr(type(trainer.loggers[0]), "log_metrics"):  # a stand-in has no such method
        _trainers[id(trainer.loggers[0])] = trainer
        wrap_method(type(trainer.loggers[0]), "log_metrics", _logger_logs)


def _with_cluster_device(options: dict[str, Any]) -> dict[str, Any]:
    """Lightning would take the node's GPUs, even if the ranks were started on the CPU."""
    strategy = options.get("strategy", "auto")
    # A strategy for a single device has no `parallel_devices`, and always names its device.
    strategy_has_chosen = not isinstance(strategy, str) and (
        getattr(strategy, "accelerator", None) or getattr(strategy, "parallel_devices", True)
    )
    if get_placement().device != "cpu" or options.get("accelerator", "auto") != "auto" or strategy_has_chosen:
        return options
    return {**options, "accelerator": "cpu"}


def _with_cluster_size(options: dict[str, Any]) -> dict[str, Any]:
    """Lightning would count the node's devices, which on a CPU makes each rank train a model of its own."""
    from ezpz_nb.history.cell import ranks_in_cell

    place, strategy = get_placement(), options.get("strategy", "auto")
    name = (strategy if isinstance(strategy, str) else type(strategy).__name__).lower()
    if name in ("dp", "dataparallelstrategy") or any(word in name for word in _OWN_PROCESSES):
        return options
    devices = options.get("devices", "auto")
    if len(ranks_in_cell()) < place.world_size:  # the other ranks would never join, so it trains alone
        if devices != "auto":
            return options
        kind, _, index = place.device.partition(":")
        on_gpu = kind == "cuda" and options.get("accelerator", "auto") != "cpu"
        return {**options, "devices": [int(index)] if on_gpu else 1}
    asks_for_one_device = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
    if asks_for_one_device and name == "auto":
        return options
    if devices == "auto":
        options = {**options, "devices": place.local_world_size}
    return {"num_nodes": place.num_nodes, **options}


def _fit(method: Hook, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    if trainer.world_size > 1:
        trainers.sync_step_count(trainer, _counters)
    with trainers.in_loop(trainer, method, arguments, options):
        return pass_on(method, trainer, *arguments, **options)


class AtBatch(trainers.TrainerPlace):
    """Just before a batch, or after one and before the validation that may follow it.

    Lightning resumes from a checkpoint of the state that it has in memory. It would then read the epoch's
    batches from the first again, and skip some hooks, so all of that is put right before its first batch.
    """

    def __init__(self, trainer: Any, fetcher: Any, before: AtBatch | None) -> None:
        super().__init__(trainer, "fit")
        self.gradient_order = DDP.learned_order(trainer.lightning_module)
        self.counts = trainers.StepCount(trainer, _counters).state_dict()
        self.is_after_batch = before is not None
        # From these counts, Lightning surely comes to a batch of this epoch.
        self.counts_to_save: list[Any] = before.counts_to_save if before else self.counts
        self.fetched = fetcher.fetched, fetcher.done
        self.step = trainer.global_step
        self.positions = [*map(data_loaders.position_of, _iterators_of(fetcher))]
        if not all(self.positions) or getattr(fetcher, "batches", None):
            self.problem = "Lightning's batches do not come from a DataLoader with a length."

    def describe(self, is_left: bool) -> str:
        if self.is_after_batch:
            return f"What follows step {self.step} of `fit`, such as its validation, runs again."
        return f"Step {self.step + 1} of `fit` is taken again." if is_left else ""

    def go_on(self, random: Any) -> Any:
        trainer = self.trainer
        if not self.checkpoint:
            self.random = random
            folder = os.path.join(trainer.default_root_dir, f"resuming-{self.step}")
            trainers.StepCount(trainer, _counters).load_state_dict(self.counts_to_save)
            trainer.save_checkpoint(os.path.join(folder, "last.ckpt"))
            self.checkpoint = folder
        # The checkpoint has the first rank's buffers, and each rank validates with its own.
        self.buffers = [each.clone() for each in trainer.lightning_module.buffers()]
        arguments = {**self.arguments, "ckpt_path": os.path.join(self.checkpoint, "last.ckpt")}
        if "weights_only" in inspect.signature(trainer.fit).parameters:
            arguments["weights_only"] = False  # these ranks have written the file just now
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            return self._call(arguments)

    def arrive(self, fetcher: Any) -> None:
        trainer = self.trainer
        epoch = trainer.fit_loop.epoch_loop
        for loop in (trainer.fit_loop, epoch, epoch.val_loop):
            loop.on_iteration_done()  # it no longer counts as restarting
        trainers.StepCount(trainer, _counters).load_state_dict(self.counts)
        fetcher.fetched, fetcher.done = self.fetched
        for iterator, position in zip(_iterators_of(fetcher), self.positions):
            assert position
            data_loaders.pause(iterator, position)
        for buffer, own in zip(trainer.lightning_module.buffers(), self.buffers):
            buffer.data.copy_(own)
        randomness.set_state(self.random)


def _iterators_of(fetcher: Any) -> list[Any]:
    return fetcher.iterator._iterator.iterators


def _advance(method: Hook, loop: Any, /, fetcher: Any) -> None:
    loop.ezpz_steps_at_batch = {loop._batches_that_stepped: loop.trainer.global_step}
    pass_on(method, loop, fetcher)


def _as_global_step(trainer: Any, step: int | None) -> int | None:
    """Turn the count that Lightning gives its loggers into `global_step`, as the batch saw it.

    That count gains one each time that `fit` goes on from a checkpoint which was saved after an error.
    """
    loop = trainer.fit_loop.epoch_loop if hasattr(trainer, "fit_loop") else None  # Fabric has no loops
    if loop is None or step != loop._batches_that_stepped:
        return step
    return int(getattr(loop, "ezpz_steps_at_batch", {}).get(step, trainer.global_step))


def _advance_with_recovery(method: Hook, loop: Any, /, fetcher: Any) -> None:
    trainer, loops = loop.trainer, trainers.loops
    if loops is None or trainer not in trainers.calls:
        return _advance(method, loop, fetcher)
    before = trainers.note_arrival(trainer)
    if isinstance(before, AtBatch):
        before.arrive(fetcher)
    if not (isinstance(before, AtBatch) and before.is_after_batch):
        before = AtBatch(trainer, fetcher, None)
        loops.trainer_top(before, can_hold=True, keeps_previous=True)
        _advance(method, loop, fetcher)
    loops.trainer_top(AtBatch(trainer, fetcher, before), can_hold=False)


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
    counters: list[tuple[Any, str]] = []
    for loop in loops:
        counters += leaves(loop, [name for name in vars(loop) if name.endswith(("_progress", "_stepped"))])
    return counters


def _connect(method: Hook, strategy: Any, /, model: Any) -> None:
    """A module remembers its metrics by their ids, which a restore or a push has changed."""
    pass_on(method, strategy, model)
    if vars(model).get("_metric_attributes"):
        model._metric_attributes = None


def _teardown(method: Hook, strategy: Any, /) -> None:
    trainers.note_unwrapped(strategy.model)
    pass_on(method, strategy)


@contextlib.contextmanager
def _already_recorded() -> Iterator[None]:
    global _is_recorded
    _is_recorded = True
    try:
        yield
    finally:
        _is_recorded = False


def _trainer_logs(
    method: Callable[..., None], connector: Any, /, metrics: Mapping[str, Any], step: int | None = None
) -> None:
    trainer, row = connector.trainer, dict(metrics)
    given_step = step
    if step is None and "step" in row:
        step = int(row.pop("step"))
    elif step is None and row:
        row.setdefault("epoch", trainer.current_epoch)
        step = _as_global_step(trainer, trainer.fit_loop.epoch_loop._batches_that_stepped)
    with _already_recorded():
        pass_on(method, connector, metrics, given_step)
    autolog.record(trainer, "lightning", row, step)


def _fabric_logs(method: Hook, fabric: Any, /, metrics: Mapping[str, Any], step: int | None = None) -> None:
    with _already_recorded():
        pass_on(method, fabric, metrics, step)
    autolog.record(fabric, "lightning", metrics, step)


def _logger_logs(
    method: Hook, logger: Any, /, metrics: Mapping[str, Any], *arguments: Any, **options: Any
) -> Any:
    trainer = None if _is_recorded else _trainers.get(id(logger))
    result = pass_on(method, logger, metrics, *arguments, **options)
    if trainer is not None and _PLACEHOLDER not in metrics:
        step = arguments[0] if arguments else options.get("step")
        autolog.record(trainer, "lightning", metrics, _as_global_step(trainer, step))
    return result
