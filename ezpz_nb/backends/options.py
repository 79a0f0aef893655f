"""The options of each backend, checked before anything is changed."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ezpz_nb.dist.options import normalize_dtype, positive_number, whole_number
from ezpz_nb.protocol.errors import UsageError


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return value


def _flag_or_count(value: Any, name: str) -> bool | int:
    return value if isinstance(value, bool) else whole_number(value, name)


def _flag_or_settings(value: Any, name: str) -> dict | None:
    if not isinstance(value, (bool, Mapping)):
        raise UsageError(f"{name} must be True, False or a dict of settings, not {value!r}.")
    if isinstance(value, bool):
        return {} if value else None
    return dict(value)


def _offload(value: Any, name: str) -> dict | None:
    if value in ("cpu", "nvme"):
        return {"device": value}
    settings = _flag_or_settings(value, name)
    return None if settings is None else {"device": "cpu", **settings}


def _classes(value: Any, name: str) -> tuple[type, ...]:
    classes = tuple(value) if isinstance(value, (list, tuple, set)) else (value,)
    if not all(isinstance(each, type) for each in classes):
        raise UsageError(f"{name} must be a module class or a list of them, not {value!r}.")
    return classes


def _one_of(*choices: str) -> Any:
    def read(value: Any, name: str) -> str:
        if str(value).lower() not in choices:
            raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        return str(value).lower()

    return read


def _dtype(value: Any, name: str) -> str:
    return normalize_dtype(value)


def _option(read: Any = None, default: Any = None) -> Any:
    """Declare an option. `read(value, name)` checks a given value, and returns it in its stored form."""
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True)
class Options:
    """What every backend takes. None means that the option was not given."""

    gradient_accumulation_steps: int | None = _option(whole_number)
    clip_norm: float | None = _option(positive_number)
    clip_value: float | None = _option(positive_number)
    precision: str | None = _option(_dtype)
    batch_size_per_device: int | None = _option(whole_number)
    sync_batch_norm: bool = _option(_flag, False)

    def check(self) -> None:
        if self.clip_norm is not None and self.clip_value is not None:
            raise UsageError("Give clip_norm or clip_value, not both.")


@dataclass(frozen=True)
class DDPOptions(Options):
    shard_optimizer: bool = _option(_flag, False)
    keywords: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FSDPOptions(Options):
    reshard_after_forward: bool = _option(_flag, True)
    hybrid_shard: bool | int = _option(_flag_or_count, False)
    cpu_offload: bool = _option(_flag, False)
    blocks: tuple[type, ...] | None = _option(_classes)


@dataclass(frozen=True)
class DeepSpeedOptions(Options):
    config: Any = _option()
    zero_stage: int | None = _option(lambda value, name: whole_number(value, name, 0, 3))
    zero: dict | None = _option(_flag_or_settings)
    offload_optimizer: dict | None = _option(_offload)
    offload_param: dict | None = _option(_offload)
    aio: dict | None = _option(_flag_or_settings)
    fp16: dict | None = _option(_flag_or_settings)
    bf16: dict | None = _option(_flag_or_settings)
    activation_checkpointing: dict | None = _option(_flag_or_settings)
    blocks: tuple[type, ...] | None = _option(_classes)
    flops_profiler: dict | None = _option(_flag_or_settings)
    tensorboard: dict | None = _option(_flag_or_settings)
    progressive_layer_drop: dict | None = _option(_flag_or_settings)
    comms_logger: dict | None = _option(_flag_or_settings)
    steps_per_print: int | None = _option(whole_number)
    wall_clock_breakdown: bool | None = _option(_flag)
    dump_state: bool | None = _option(_flag)
    communication_data_type: str | None = _option(_dtype)
    prescale_gradients: bool | None = _option(_flag)
    gradient_predivide_factor: float | None = _option(positive_number)

    def check(self) -> None:
        if self.clip_value is not None:
            raise UsageError("DeepSpeed cannot clip by value: use clip_norm, or another backend.")
        if self.blocks is not None and self.activation_checkpointing is None:
            raise UsageError("On DeepSpeed, blocks only chooses what activation_checkpointing recomputes.")


@dataclass(frozen=True)
class HorovodOptions(Options):
    op: str = _option(_one_of("average", "sum", "adasum"), "average")
    fp16_compression: bool = _option(_flag, False)
    gradient_predivide_factor: float = _option(positive_number, 1.0)

    def check(self) -> None:
        super().check()
        if self.gradient_predivide_factor != 1 and self.op != "average":
            raise UsageError(
                f"gradient_predivide_factor splits an average, so it cannot go with op={self.op}."
            )
        if self.op == "adasum" and (self.clip_norm or self.clip_value or self.precision == "float16"):
            raise UsageError(
                "Adasum combines updates, not gradients, so there is no shared gradient to clip or to scale "
                "for fp16: drop that option, or use op='average'."
            )


_OPTIONS: dict[str, type[Options]] = {
    "single": Options,
    "ddp": DDPOptions,
    "fsdp": FSDPOptions,
    "deepspeed": DeepSpeedOptions,
    "horovod": HorovodOptions,
}


def read_options(backend: str, given: Mapping[str, Any]) -> Options:
    readers = {each.name: each.metadata["read"] for each in fields(_OPTIONS[backend]) if each.metadata}
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _option_names(backend):
            raise UsageError(_unknown_option_message(backend, name))
        if name not in readers:  # a keyword of DistributedDataParallel
            values.setdefault("keywords", {})[name] = value
        elif value is not None:
            values[name] = readers[name](value, name) if readers[name] else value
    options = _OPTIONS[backend](**values)
    options.check()
    return options


def _option_names(backend: str) -> list[str]:
    names = [each.name for each in fields(_OPTIONS[backend]) if each.metadata]
    if backend == "ddp":
        from torch.nn.parallel import DistributedDataParallel

        set_by_backend = ("module", "process_group", "device_mesh")
        names += [
            name
            for name in inspect.signature(DistributedDataParallel).parameters
            if name not in set_by_backend
        ]
    return names


def _unknown_option_message(backend: str, name: str) -> str:
    owners = [other for other in _OPTIONS if name in _option_names(other)]
    close = difflib.get_close_matches(name, _option_names(backend), 1)
    if owners:
        remedy = f"it belongs to {' and '.join(owners)}."
    elif close:
        remedy = f"did you mean {close[0]}?"
    else:
        remedy = f"it takes {', '.join(_option_names(backend))}."
    return f"The {backend} backend has no option {name!r}: {remedy}"
