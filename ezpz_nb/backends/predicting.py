"""`predict`: a model or a function over a data set, shared among the ranks."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from ezpz_nb import frameworks
from ezpz_nb.backends import modules, outputs, unsharding
from ezpz_nb.backends.meeting import meet
from ezpz_nb.backends.repeating import without_gradients
from ezpz_nb.dist import devices, mesh, placement, setup_torch
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state import code, walking

_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 64
_OWN_OPTIONS = ("shuffle", "sampler", "batch_sampler", "drop_last", "in_order")


def predict(
    fn: Callable[..., Any],
    dataset: Any,
    batch_size: int = 32,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    pad_value: float | None = None,
    progress: bool = True,
    **loader_options: Any,
) -> Any:
    """Collective: return the output for every sample, once and in order, on the CPU of every rank.

    `fn` is a model, or a function of one batch. It runs without gradients, with the models that it refers to
    in eval mode. It returns a tensor, an array or a list with one entry for each sample, or a dict or tuple
    of those. Tensors whose other dimensions differ between batches come as a list, or padded with
    `pad_value`. Other keywords, such as `num_workers`, go to the DataLoader.
    """
    dataset = _Columns(dataset) if isinstance(dataset, Mapping) else dataset
    _check_arguments(fn, dataset, batch_size, loader_options)
    if placement.world_size() > 1:
        setup_torch()
    models = models_used_by(fn)
    length, rank = len(dataset), placement.current().rank
    reporter, reporters = _share_out(models, length, batch_size)
    batches = [range(start, min(start + batch_size, length)) for start in range(0, length, batch_size)]
    own = batches[reporters.index(reporter) :: len(reporters)]
    # A forward pass may be collective, so a rank that is a batch short runs the last one again.
    padding = batches[-1:] if len(own) * len(reporters) < len(batches) else []
    loader_options.setdefault("generator", torch.Generator())  # torch's own belongs to the training
    indices = map(list, own + padding)
    loader = DataLoader(dataset, batch_sampler=list(indices), collate_fn=collate_fn, **loader_options)

    is_model = isinstance(fn, nn.Module)
    call = _model_call(fn) if is_model else fn
    device = _device_for(models)
    results = []
    bar = tqdm(total=length, desc="predict", unit=" samples", leave=None, disable=rank > 0 or not progress)
    with bar, _evaluating(models):
        for samples, batch in zip(own + padding, loader):
            output = call(_to_device(batch, device))
            results.append(outputs.read(output, len(samples), drops_others=is_model))
            bar.update(min(batch_size * len(reporters), length - bar.n))
    by_rank = outputs.exchange(results[: len(own)] if rank == reporter else [])
    count = len(reporters)
    ordered = [by_rank[reporters[number % count]][number // count] for number in range(len(batches))]
    return outputs.join(ordered, pad_value)


def _check_arguments(fn: Any, dataset: Any, batch_size: Any, loader_options: dict[str, Any]) -> None:
    if not callable(fn):
        raise UsageError(f"predict takes a model or a function first, not a {type(fn).__name__}.")
    if isinstance(dataset, DataLoader):
        raise UsageError(
            "predict makes its own loader: pass loader.dataset, and collate_fn=loader.collate_fn."
        )
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, (IterableDataset, str)) or not is_indexed:
        raise UsageError(
            f"predict needs a data set with a length and indices, not a {type(dataset).__name__}: "
            "put the samples in a list."
        )
    if not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size < 1:
        raise UsageError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
    for name in loader_options:
        if name in _OWN_OPTIONS:
            raise UsageError(f"predict takes each sample once and in order, so it has no {name}: drop it.")
        if name not in inspect.signature(DataLoader).parameters:
            raise UsageError(f"Neither predict nor DataLoader has the option {name}.")


class _Columns:
    """A dict with one sequence for each field, such as a tokenizer returns, as a data set."""

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        lengths = {len(each) if hasattr(each, "__len__") else None for each in columns.values()}
        if len(lengths) != 1 or None in lengths:
            raise UsageError("A dict is a data set only if its values are sequences of one length.")
        self._columns = dict(columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return {name: column[index] for name, column in self._columns.items()}


def _share_out(models: list[nn.Module], length: int, batch_size: int) -> tuple[int, list[int]]:
    """Collective. Ranks that compute one forward pass together take the same batches, and the last reports.

    Return the rank that reports for this one, and all that report.
    """
    rank = placement.current().rank
    (peers,) = [ranks for ranks in mesh.layout().partition("pp", "cp", "tp") if rank in ranks]
    reporter = max(set(peers).union(*map(modules.tensor_parallel_ranks, models)))
    reporters, lengths, sizes = zip(*meet("predict()", (reporter, length, batch_size)))
    for what, values in (("length of the data set", lengths), ("batch_size", sizes)):
        if len(set(values)) > 1:
            raise UsageError(
                f"The {what} differs between ranks, from {min(values)} to {max(values)}: "
                "give predict the whole data set and the same batch_size on every rank."
            )
    if not length:
        raise UsageError("The data set is empty, so there is nothing to predict.")
    return reporter, sorted(set(reporters))


def models_used_by(fn: Any) -> list[nn.Module]:
    """Return the outermost modules that a function refers to, in an order that is the same on all ranks."""
    reached = {id(fn): fn}
    level = [fn]
    for _ in range(_SEARCH_DEPTH):
        parts = {id(part): part for value in level for part in _parts_of(value) if not walking.is_atom(part)}
        level = [part for key, part in parts.items() if key not in reached]
        reached.update(parts)
    found = {key: value for key, value in reached.items() if walking.is_a(value, nn.Module)}
    inner = {id(each) for model in found.values() for each in model.modules() if each is not model}
    return [model for key, model in found.items() if key not in inner]


def _parts_of(value: Any) -> list[Any]:
    if walking.is_a(value, nn.Module):
        return []
    if walking.is_a(value, types.MethodType):
        return [value.__self__, value.__func__]
    if walking.is_a(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if walking.is_a(value, types.FunctionType):
        closure = [each for cell in value.__closure__ or () for each in code.cell_contents(cell)]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        package = str(value.__globals__.get("__name__")).partition(".")[0]
        if package in ("ezpz_nb", "torch"):  # their globals may know of every model in the process
            return [*closure, *defaults]
        return [*closure, *defaults, *code.globals_read_by(value).values()]
    if walking.is_a(value, (dict, list, tuple)):
        return [item for _, item in walking.items_of(value)] if len(value) <= _SEARCH_WIDTH else []
    return list(walking.attributes_of(value).values())


@contextmanager
def _evaluating(models: list[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for model in models for module in model.modules()]
    with ExitStack() as stack:
        stack.callback(_restore_modes, modes)
        stack.enter_context(without_gradients())
        for model in models:
            model.eval()
            stack.enter_context(unsharding.evaluating(model))
        yield


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come first. A module may have its own `train`, so setting the flag would not be enough."""
    for module, was_training in modes:
        if module.training != was_training:
            module.train(was_training)


def _device_for(models: list[nn.Module]) -> torch.device:
    """A model that is not wrapped may have been left on another device than the rank's."""
    own = devices.own_device()
    if any(map(frameworks.is_sharded, models)):
        return own
    used = {parameter.device for model in models for parameter in model.parameters()}
    return used.pop() if len(used) == 1 else own


def _to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, (list, tuple)):
        items = [_to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        moved: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        for key, item in value.items():
            moved[key] = _to_device(item, device)
        return moved
    return value.to(device) if callable(getattr(value, "to", None)) else value  # such as a batch of graphs


def _model_call(model: Any) -> Callable[[Any], Any]:
    """Return a function that gives a model the items of a batch that its `forward` asks for."""
    inner = model
    while (wrapper := frameworks.model_of(inner)) and wrapper.inner_name:
        inner = wrapper.module()
    try:
        parameters = list(inspect.signature(inner.forward).parameters.values())
    except ValueError:  # a traced model has no signature
        return lambda batch: model(batch[0] if _is_fields(batch) else batch)
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = [each.name for each in positional if each.default is each.empty]
    names = {each.name for each in parameters}
    kinds = {each.kind for each in parameters}

    def call(batch: Any) -> Any:
        if isinstance(batch, Mapping) and all(name in batch for name in required):
            takes_all = inspect.Parameter.VAR_KEYWORD in kinds
            return model(**{name: item for name, item in batch.items() if takes_all or name in names})
        if not _is_fields(batch):
            return model(batch)
        count = max(len(required), 1)
        if len(batch) > count and (len(positional) > count or inspect.Parameter.VAR_POSITIONAL in kinds):
            raise UsageError(
                f"A sample has {len(batch)} items, and predict cannot tell which of them "
                f"{type(inner).__name__} takes: pass a function, such as lambda batch: model(batch[0])."
            )
        return model(*batch[:count])

    return call


def _is_fields(batch: Any) -> bool:
    """Whether it has the fields of the samples, as [inputs, labels] does, and is no list of texts."""
    return isinstance(batch, (list, tuple)) and not all(isinstance(item, str) for item in batch)
