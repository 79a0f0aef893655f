"""Builds DeepSpeed's config from the backend's options, and from the user's own config if there is one."""

from __future__ import annotations

import copy
import difflib
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ezpz_nb.backends.options import DeepSpeedOptions
from ezpz_nb.dist.options import whole_number
from ezpz_nb.protocol.errors import UsageError

BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
_SHORT_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# Options that become a section of the same name, with "enabled": True.
_ENABLED_SECTIONS = (
    "fp16",
    "bf16",
    "flops_profiler",
    "tensorboard",
    "comms_logger",
    "progressive_layer_drop",
)
# Options that are copied into the config under the same name.
_COPIED_OPTIONS = (
    "aio",
    "activation_checkpointing",
    "steps_per_print",
    "wall_clock_breakdown",
    "dump_state",
    "prescale_gradients",
    "gradient_predivide_factor",
    "gradient_accumulation_steps",
)
# Valid top-level keys that are missing from DeepSpeed's module of constants.
SECTIONS = frozenset(
    """zero_optimization aio activation_checkpointing flops_profiler tensorboard wandb comet csv_monitor
    comms_logger autotuning hybrid_engine pipeline data_efficiency datastates_ckpt deterministic_mode
    weight_quantization compile timers tensor_parallel expert_parallel sequence_parallel_size
    data_parallel_size progressive_layer_drop memory_breakdown""".split()  # noqa: SIM905
)


def build_config(options: DeepSpeedOptions, replicas: int, device_type: str) -> dict[str, Any]:
    config = read_config(options.config)
    for key in (BATCH, ACCUMULATION, "train_batch_size", "gradient_clipping"):
        if config.get(key) == "auto":  # Hugging Face's way to leave a value to the caller
            del config[key]
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    for settings in _settings_of(options):
        _merge(config, settings, ())
    _resolve_batch_sizes(config, replicas)
    config.setdefault("gradient_clipping", 0.0)  # DeepSpeed's own default clips
    # Without these two, DeepSpeed accepts only its own optimizers, which it must first compile.
    config.setdefault("zero_allow_untested_optimizer", True)
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    if device_type == "cpu":
        for offload in ("offload_optimizer", "offload_param"):
            if isinstance(section(config, "zero_optimization").get(offload), dict):
                config["zero_optimization"][offload].setdefault("pin_memory", False)
    _refuse_what_would_be_ignored(config, device_type)
    return config


def read_config(source: Any) -> dict[str, Any]:
    """A copy of a dict, or the contents of a JSON file."""
    if source is None or isinstance(source, Mapping):
        return copy.deepcopy(dict(source or {}))
    if not isinstance(source, (str, os.PathLike)):
        raise UsageError(f"config must be a dict or the path of a JSON file, not {source!r}.")
    try:
        config = json.loads(Path(source).expanduser().read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise UsageError(f"Cannot read the DeepSpeed config {source}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The DeepSpeed config {source} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise UsageError(f"The DeepSpeed config {source} must hold one JSON object.")
    return config


def check_keys(config: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse an unknown top-level key. DeepSpeed checks the keys inside a section, but ignores these."""
    for key in config:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            remedy = f"did you mean {close[0]!r}?" if close else "remove it."
            raise UsageError(f"This DeepSpeed does not read the config key {key!r}: {remedy}")


def section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = config.get(name, {})
    if not isinstance(value, dict):
        raise UsageError(f"{name} in the DeepSpeed config must be a dict of settings, not {value!r}.")
    return value


def zero_stage(config: Mapping[str, Any]) -> int:
    return whole_number(section(config, "zero_optimization").get("stage", 0), "The ZeRO stage", 0, 3)


def precision_of(config: Mapping[str, Any]) -> str | None:
    enabled = [
        name for name in ("float16", "bfloat16") if section(config, _SHORT_NAMES[name]).get("enabled") is True
    ]
    if len(enabled) > 1:
        raise UsageError("Both fp16 and bf16 are switched on: choose one.")
    return enabled[0] if enabled else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def _settings_of(options: DeepSpeedOptions) -> list[dict[str, Any]]:
    """Return the options as partial configs. They stay separate so that `_merge` finds contradictions."""
    settings: dict[str, Any] = {name: getattr(options, name) for name in _COPIED_OPTIONS}
    for name in _ENABLED_SECTIONS:
        if getattr(options, name) is not None:
            settings[name] = {"enabled": True, **getattr(options, name)}
    zero = {
        "stage": options.zero_stage,
        "offload_optimizer": options.offload_optimizer,
        "offload_param": options.offload_param,
    }
    given_zero = {key: value for key, value in zero.items() if value is not None}
    if given_zero:
        settings["zero_optimization"] = given_zero
    if options.communication_data_type:
        settings["communication_data_type"] = _SHORT_NAMES[options.communication_data_type]
    settings[BATCH] = options.batch_size_per_device
    settings["gradient_clipping"] = options.clip_norm
    partial_configs = [settings, {"zero_optimization": options.zero}]
    if options.precision:
        chosen = _SHORT_NAMES[options.precision]
        partial_configs.append({"fp16": {"enabled": chosen == "fp16"}, "bf16": {"enabled": chosen == "bf16"}})
    return partial_configs


def _merge(config: dict[str, Any], settings: Mapping[str, Any], path: tuple[str, ...]) -> None:
    """Add the settings that are not None to `config`. Raise UsageError if it has another value for one."""
    for key, value in settings.items():
        if value is None:
            continue
        if isinstance(value, Mapping) and isinstance(config.setdefault(key, {}), dict):
            _merge(config[key], value, (*path, key))
        elif config.get(key, "auto") in ("auto", value):
            config[key] = copy.deepcopy(value)
        else:
            raise UsageError(
                f"{'.'.join((*path, key))} is given twice, as {config[key]!r} and {value!r}: remove one."
            )


def _resolve_batch_sizes(config: dict[str, Any], replicas: int) -> None:
    for key in (BATCH, ACCUMULATION, "train_batch_size"):
        if key in config:
            config[key] = whole_number(config[key], key)
    total = config.get("train_batch_size")
    if total is not None and BATCH in config:
        config.setdefault(ACCUMULATION, max(1, total // (config[BATCH] * replicas)))
    steps = config.setdefault(ACCUMULATION, 1)
    # DeepSpeed needs a batch size, but only to count samples for its reports.
    batch = config.setdefault(BATCH, max(1, (total or 0) // (steps * replicas)))
    if total not in (None, batch * steps * replicas):
        raise UsageError(
            f"train_batch_size is {total}, but {batch} a device x {steps} accumulation step(s) x "
            f"{replicas} rank(s) is {batch * steps * replicas}: correct it, or leave it out."
        )


def _refuse_what_would_be_ignored(config: dict[str, Any], device_type: str) -> None:
    stage = zero_stage(config)
    zero = section(config, "zero_optimization")
    targets = {
        name: section(zero, name).get("device", "none")
        for name in ("offload_optimizer", "offload_param")
        if zero.get(name)
    }
    for name, target in targets.items():
        needs_stage_3 = name == "offload_param" or target == "nvme"
        least_stage = 3 if needs_stage_3 else 1
        if target != "none" and stage < least_stage:
            needed = "3" if needs_stage_3 else "1 or more"
            raise UsageError(f"{name} to {target} needs zero_stage {needed}, not {stage}.")
        if target == "nvme" and not zero[name].get("nvme_path"):
            raise UsageError(f"{name} to nvme needs a folder: give {{'device': 'nvme', 'nvme_path': ...}}.")
    if "aio" in config and "nvme" not in targets.values() and not section(config, "checkpoint").get("writer"):
        raise UsageError(
            "aio only tunes offloading to nvme: add offload_optimizer or offload_param, or drop it."
        )
    if config.get("managed_gradient_accumulation") is False:
        raise UsageError("The backend counts accumulation steps itself: drop managed_gradient_accumulation.")
    if precision_of(config) == "float16" and device_type == "cpu":
        raise UsageError("DeepSpeed has no fp16 on the CPU: use bf16.")


def check_release(config: dict[str, Any], version: str) -> None:
    """Refuse a config with which this version of DeepSpeed would silently train wrongly."""
    release = tuple(map(int, re.findall(r"[0-9]+", version)[:3]))
    zero = section(config, "zero_optimization")
    target = (zero.get("offload_optimizer") or {}).get("device", "none")
    offloads = target != "none" or zero.get("cpu_offload")
    at_risk = zero_stage(config) == 2 and config[ACCUMULATION] > 1 and not offloads
    if at_risk and (0, 17, 6) <= release < (0, 18, 3):
        raise UsageError(
            f"Under ZeRO stage 2, DeepSpeed {version} loses the gradients that it should accumulate: "
            "install 0.18.3 or later, or use stage 1 or 3."
        )
