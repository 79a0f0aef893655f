"""The interface that all backends share."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ezpz_nb.backends import checkpoint, data, modules, precision, tensor_files
from ezpz_nb.backends.data import Positions, ShardedLoader
from ezpz_nb.backends.options import Options
from ezpz_nb.compat.kinds import is_dtensor
from ezpz_nb.dist import collectives, devices, mesh, placement, randomness, setup_torch, world
from ezpz_nb.dist.logs import notice
from ezpz_nb.frameworks.compiled import plain_name
from ezpz_nb.protocol.errors import EzpzError, UsageError
from ezpz_nb.protocol.ranks import check_rank
from ezpz_nb.recovery import gradients
from ezpz_nb.recovery.registry import registry
from ezpz_nb.recovery.repairing import resync_in_script

# Who wrapped each model. Neither is kept alive by this.
_owners: weakref.WeakKeyDictionary[nn.Module, tuple[str, weakref.ref[Backend]]] = weakref.WeakKeyDictionary()
_IRREVERSIBLE = ("fsdp", "deepspeed")


class Backend(ABC):
    """Trains one model: `wrap` it, then call `backward(loss)` and `step()` for every batch."""

    name: ClassVar[str]
    distributed: ClassVar[bool] = True
    checkpoint_format: ClassVar[str]
    _mends_replicas = False  # it holds replicas that are not DDP's
    _shows_gradients = True  # they are in the parameters' `.grad`

    _before_fault: tuple[int, bool] | None = None  # `_batches` and `_has_gradients`

    def __new__(cls, *args: Any) -> Backend:
        backend = super().__new__(cls)
        data.backends.add(backend)  # here, since a snapshot restores a backend without its constructor
        return backend

    def __init__(self, options: Options) -> None:
        self.options = options
        if self.distributed:
            setup_torch(self.name if self.name in ("deepspeed", "horovod") else None)
        place = placement.current()
        self.rank = place.rank if self.distributed else 0
        self.world_size = place.world_size if self.distributed else 1
        self.device = devices.own_device()
        self.gradient_accumulation_steps = options.gradient_accumulation_steps or 1
        self.batch_size_per_device = options.batch_size_per_device
        self.steps = 0
        self.grad_norm: torch.Tensor | None = None
        self.initialized = True
        self.model: Any = None
        self.optimizer: Any = None
        self._module: Any = None
        self._parameters: dict[str, nn.Parameter] = {}
        self._layout = mesh.layout() if self.distributed else mesh.Layout.of(1)
        self._dtype = precision.low_dtype(options.precision, self.device)
        self._batches = 0  # counted by step() since the last update
        self._has_gradients = False
        self._paused = False
        self._faulted = False
        self._stepping: tuple[int, int] | None = None  # `steps`, and the optimizer's updates, as one begins
        self._spoilt: Exception | None = None  # why the last reset failed; snapshots store this name
        self._positions = Positions()
        if options.sync_batch_norm and self.world_size > 1:
            modules.require_gpu_for_batch_norm(self.device)
        world.watch_faults(self)

    def __repr__(self) -> str:
        return f"<{self.name} backend: {self.world_size} rank(s) on {self.device.type}, {self.steps} steps>"

    def __enter__(self) -> Backend:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def wrap(self, model: nn.Module, optimizer: Optimizer | Callable[..., Optimizer] | None = None) -> tuple:
        """Return the model and the optimizer to use from now on. Every replica starts from rank 0's weights.

        `optimizer` is an optimizer, or a function from parameters to one.
        """
        self._require_open()
        if model is self.model and optimizer is self.optimizer and model is not None:
            return model, optimizer
        modules.check_model(model)
        model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        taken_by, owner = modules.wrapper_of(model), None
        if model in _owners:
            taken_by, reference = _owners[model]
            owner = reference()
        if taken_by in _IRREVERSIBLE or modules.wrapper_of(model):
            raise UsageError(f"{taken_by} has already taken this model apart: build the model again.")
        self._check_optimizer(model, optimizer)
        self._require_same_layout()
        for backend in {self, owner}:
            if backend is not None:
                backend._release()
        if self.options.sync_batch_norm and self.world_size > 1:
            model = self._sync_batch_norm(model)
        precision.restore_forward(model)
        self.model, self.optimizer = self._wrap(model, optimizer)
        self._module = model
        # Recovery cannot see from the optimizer alone that these step together with other ranks.
        unseen = self._mends_replicas or self._layout.size("tp") * self._layout.size("pp") > 1
        if unseen and (part := registry.find(self.optimizer)):
            part.steps_with_all_ranks = True
        self._parameters = {plain_name(name): each for name, each in model.named_parameters()}
        _owners[model] = (self.name, weakref.ref(self))
        self.steps = self._batches = 0
        self._has_gradients = self._faulted = False
        self._clear_gradients()
        self._prepare_batch()
        return self.model, self.optimizer

    def backward(self, loss: torch.Tensor, retain_graph: bool = False) -> None:
        """Add this batch's gradients, divided by the number of accumulation steps."""
        self._require_model("backward")
        if self._spoilt is not None:
            raise EzpzError(
                f"{self.name} could not be reset after the last error ({self._spoilt}): keep the weights "
                "with state_dict(), then build the model and wrap it again."
            ) from self._spoilt
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise UsageError("backward takes the loss: a one-element tensor that the model has computed.")
        self._rejoin()
        with self._reset_on_error():
            self._backward(loss, retain_graph)
        self._has_gradients = self._has_gradients or not self._paused

    def step(self) -> bool:
        """End a batch. On the last of an accumulation, clip, update and clear, and return True."""
        self._require_model("step")
        if self._paused:
            raise UsageError("step() cannot run inside no_sync(): end with one batch outside the block.")
        if not self._has_gradients:
            raise UsageError("step() needs a backward(loss) before it, outside no_sync().")
        last = self._is_last_batch()
        self._stepping = (self.steps, registry.updates_of(self.optimizer))
        with self._reset_on_error():
            self._step(last)
        if last:
            self.steps += 1
        self._stepping = None
        self._positions.note_step()
        self._batches = 0 if last else self._batches + 1
        self._has_gradients = False
        self._prepare_batch()
        return last

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep the gradients of the block's batches on this rank. The next batch exchanges them."""
        self._require_model("no_sync")
        before, self._paused = self._paused, True
        try:
            self._prepare_batch()
            yield
        finally:
            self._paused = before
            self._prepare_batch()

    def reset(self) -> None:
        """Drop the gradients gathered since the last update. A notebook does so after any failed cell."""
        self._batches = 0
        self._has_gradients = False
        if self.model is None:
            return
        try:
            self._discard()
            self._prepare_batch()
            self._spoilt = None
        except Exception as error:  # the fault that led here is the one to report now
            self._spoilt = error

    def after_fault(self) -> None:
        """The notebook's engine calls this on every rank after a cell has failed on any."""
        self._before_fault = (self._batches, self._has_gradients)
        if self._stepping and registry.updates_of(self.optimizer) > self._stepping[1]:
            self.steps = self._stepping[0] + 1
        shown = {each: each.grad for each in self._parameters.values() if self._shows_gradients}
        self.reset()
        for parameter, gradient in shown.items():
            parameter.grad = gradient
        gradients.mark_stale(shown)
        self._faulted, self._stepping = self.world_size > 1, None

    def undo_fault(self, keeps_accumulation: bool) -> None:
        before, self._before_fault = self._before_fault, None
        if not keeps_accumulation:
            self.reset()
        elif before and self.model is not None:
            self._batches, self._has_gradients = before
            self._prepare_batch()
        self._faulted = False  # each rank goes on from a point at which its count of steps was right

    def mean(self, value: Any) -> Any:
        """Average a tensor or number over the replicas, detached and in float32.

        A list, tuple or dict of them takes one collective.
        """
        self._require_open()
        if isinstance(value, dict):
            return dict(zip(value, self.mean(list(value.values()))))
        if not isinstance(value, (list, tuple)):
            return self.mean([value])[0]
        whole = [item.full_tensor() if is_dtensor(item) else item for item in value]
        tensors = [torch.as_tensor(item).detach().to(self.device, torch.float32) for item in whole]
        if tensors:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            if self.world_size > 1:
                flat = collectives.all_reduce(flat, "mean", self._replicas)
            parts = flat.split([tensor.numel() for tensor in tensors])
            tensors = [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors)]
        return tuple(tensors) if isinstance(value, tuple) else tensors

    def barrier(self) -> None:
        """Wait for every rank."""
        self._require_open()
        if self.distributed:
            collectives.barrier()

    def print(self, msg: Any = "", rank: int | Iterable[int] = 0) -> None:
        """Print on one rank, or on a list of them."""
        ranks = [rank] if isinstance(rank, int) else list(rank)
        for each in ranks:
            check_rank(each, self.world_size)
        if self.rank in ranks:
            print(f"{msg}\n", end="", flush=True)  # one write, so that the lines of two ranks do not mix

    def loader(self, dataset: Any, **options: Any) -> ShardedLoader:
        """A DataLoader over this data-parallel rank's share of `dataset`, in a new order each pass."""
        if self.batch_size_per_device is None and "batch_size" not in options:
            raise UsageError("Give batch_size here, or batch_size_per_device to get_backend.")
        options.setdefault("batch_size", self.batch_size_per_device)
        loader = ShardedLoader(
            dataset, self._layout.coordinate("dp", self.rank), self._layout.size("dp"), **options
        )
        self._positions.add(loader)
        return loader

    def state_dict(self) -> dict[str, Any]:
        """Collective: a copy of the whole model's weights on the CPU, for the unwrapped model to load."""
        self._require_model("state_dict")
        self._rejoin()
        weights = self._module.state_dict(keep_vars=True)
        return {plain_name(name): self._whole_copy(value) for name, value in weights.items()}

    def save(self, path: str | os.PathLike[str], extra: Any = None) -> Path:
        """Collective: write all that training needs to go on, and each rank's `extra`, atomically."""
        self._require_model("save")
        self._rejoin()
        facts = {"format": self.checkpoint_format, "backend": self.name, "world_size": self.world_size}
        doing = f"save a checkpoint in {path}"
        with checkpoint.writing(path, self.distributed, {**facts, "steps": self.steps}) as draft:
            checkpoint.together(lambda: draft.write_extra(self.rank, extra), doing, self.distributed)
            draft.facts.update(self._write(draft.folder))
            # Last, in case writing drew random numbers.
            checkpoint.together(
                lambda: draft.write_progress(self.rank, self._progress()), doing, self.distributed
            )
        return Path(path).expanduser()

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Collective: go on from `save`. Return this rank's `extra`, or rank 0's if it gave none."""
        self._require_model("load")
        with checkpoint.reading(path, self.distributed) as saved:
            if saved.facts["format"] != self.checkpoint_format:
                raise UsageError(
                    f"{saved.facts['backend']} wrote {path}, and {self.name} cannot read it: "
                    f"load it with {saved.facts['backend']}, and carry the weights over with state_dict()."
                )
            rank = self.rank if saved.facts["world_size"] == self.world_size else 0
            extra, progress = checkpoint.together(
                lambda: (saved.extra(rank), saved.progress(rank)),
                f"load the checkpoint in {path}",
                self.distributed,
            )
            self._read(saved)
        self.steps = saved.facts["steps"]
        self.reset()
        if (lost := self._resume(saved, progress)) and self.rank == 0:
            notice(f"The checkpoint in {path} is loaded, but {'; '.join(lost)}.")
        return extra

    def close(self) -> None:
        """Let go of the model. The process group stays, for the next backend."""
        self._release()
        self.initialized = False

    @property
    def _replicas(self) -> Any:
        """Looked up at each use, since a notebook may have had to make the groups again."""
        if not self.distributed:
            return None
        group = mesh.group(mesh.REPLICAS)
        self._require_same_layout()
        return group

    @abstractmethod
    def _wrap(self, model: nn.Module, optimizer: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None: ...

    @abstractmethod
    def _step(self, last: bool) -> None: ...

    @abstractmethod
    def _discard(self) -> None:
        """Forget everything since the last update, without a collective."""

    @abstractmethod
    def _write(self, folder: Path) -> dict[str, Any]:
        """Fill the folder, and return further facts for the manifest."""

    @abstractmethod
    def _read(self, saved: checkpoint.Saved) -> None: ...

    def _whole_copy(self, value: Any) -> Any:
        return tensor_files.whole_copy(value)

    def _sizes(self) -> str:
        sizes = ", ".join(f"{name}={self._layout.size(name)}" for name in ("dp", "cp", "tp", "pp"))
        return f"{self.world_size} rank(s) ({sizes})"

    def _progress(self) -> dict[str, Any]:
        return {
            "sizes": self._sizes(),
            "random": randomness.get_state(),
            "loaders": self._positions.state_dict(),
            "left_early": self._positions.left_early(),
            "accumulating": bool(self._batches or self._has_gradients),
        }

    def _counts(self) -> dict[str, Any]:
        """What `restore --into` carries over, besides the model, the optimizer and the scaler."""
        return {"steps": self.steps, "sizes": self._sizes(), "loaders": self._positions.state_dict()}

    def _set_counts(self, counts: dict[str, Any]) -> None:
        self.steps = counts["steps"]
        self._positions.load_state_dict(counts["loaders"], counts["sizes"] == self._sizes())
        if self.model is not None:
            self.reset()

    def _resume(self, saved: checkpoint.Saved, progress: dict[str, Any] | None) -> list[str]:
        """Restore the random state and the loaders, and list what could not be restored."""
        if progress is None:
            self._positions.load_state_dict({}, False)
            return ["its version, 1, has neither random states nor the positions of loaders"]
        lost = []
        # Under other sizes, the ranks that must draw the same numbers are not those that did.
        same = progress["sizes"] == self._sizes()
        self._positions.load_state_dict(progress["loaders"], same)
        if same:
            randomness.set_state(progress["random"])
            if self.device.type not in progress["random"]:
                lost.append(f"it has no random state for {self.device.type}")
        else:
            lost.append(
                f"it is of {progress['sizes']}, not {self._sizes()}, so random states are not restored "
                "and a loader's half-done pass starts again"
            )
        if saved.facts["world_size"] != self.world_size:
            lost.append("every rank gets rank 0's extra")
        if progress["left_early"]:
            lost.append(
                "a loop had left its pass early, so a new pass starts (save inside the loop to finish one)"
            )
        if progress["accumulating"]:
            lost.append("it was saved in mid-accumulation, without the gradients since the last update")
        return lost

    def _rejoin(self) -> None:
        """After a fault, one rank may have made an update that another has not."""
        if not self._faulted:
            return
        steps = collectives.gather_objects(self.steps)
        self.steps = max(steps)
        if self._mends_replicas and not registry.on:  # in a notebook, they take each step together
            replicas = dist.get_process_group_ranks(self._replicas)
            source = max(replicas, key=steps.__getitem__)
            if resync_in_script(list(self._parameters.values()), self.optimizer, source, self._replicas):
                notice(f"The replicas had come apart: rank {source}'s weights and optimizer were copied.")
        self._faulted = False

    def _check_optimizer(self, model: nn.Module, optimizer: Any) -> None:
        if isinstance(optimizer, Optimizer):
            own = {id(parameter) for parameter in model.parameters()}
            if any(id(each) not in own for group in optimizer.param_groups for each in group["params"]):
                raise UsageError(
                    "The optimizer has parameters that are not this model's: make it after the model, "
                    "or pass a function such as lambda parameters: torch.optim.Adam(parameters)."
                )
        elif not callable(optimizer):
            raise UsageError(
                f"wrap needs an optimizer, or a function from parameters to one, not {optimizer!r}."
            )

    def _sync_batch_norm(self, model: nn.Module) -> nn.Module:
        return nn.SyncBatchNorm.convert_sync_batchnorm(model, self._replicas)

    def _prepare_batch(self) -> None:  # noqa: B027
        """Tell the framework whether the coming batch's gradients are to be exchanged."""

    def _is_last_batch(self) -> bool:
        return self._batches + 1 >= self.gradient_accumulation_steps

    def _clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def _release(self) -> None:
        if self._module is not None and self.name not in _IRREVERSIBLE:
            precision.restore_forward(self._module)
            _owners.pop(self._module, None)
        self.model = self.optimizer = self._module = self._spoilt = None
        self._parameters = {}

    @contextmanager
    def _reset_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not world.is_held():  # the engine first repairs the groups, and then resets every rank
                self.reset()
            raise

    def _require_same_layout(self) -> None:
        if self.distributed and mesh.layout() != self._layout:
            raise UsageError(
                "The parallel sizes have changed since get_backend: set them back, or call it again."
            )

    def _require_open(self) -> None:
        if not self.initialized:
            raise UsageError("This backend is closed: call get_backend again.")

    def _require_model(self, call: str) -> None:
        self._require_open()
        if self.model is None:
            raise UsageError(f"{call}() needs a model: call wrap(model, optimizer) on this backend first.")


def build_optimizer(optimizer: Any, model: nn.Module) -> Optimizer:
    """Call the user's function, if that is what `wrap` was given."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    built = optimizer(list(model.parameters()))
    if not isinstance(built, Optimizer):
        raise UsageError(f"The optimizer function returned a {type(built).__name__}, not a torch optimizer.")
    return built
