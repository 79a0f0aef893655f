"""A run's configuration and environment, as plain data that is safe to publish."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from ezpz_nb import __version__
from ezpz_nb.dist import placement
from ezpz_nb.job.schedulers import SCHEDULERS

# Only these leave the process: the whole environment would carry secrets to W&B and into reports.
_SHARED_VARIABLES = (
    *(scheduler.job_id_variable for scheduler in SCHEDULERS),
    "FLUX_JOB_ID",
    "CUDA_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "OMP_NUM_THREADS",
)


def to_plain(value: Any, depth: int = 0) -> Any:
    """Strict JSON data from a dict, a Namespace or a dataclass. Anything else becomes its text."""
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if depth > 8:
        return "…"
    if isinstance(value, (argparse.Namespace, SimpleNamespace)):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(item, depth + 1) for item in value]
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return to_plain(value.item(), depth + 1)
    return str(value)


def flatten(content: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, each with its dotted path."""
    if isinstance(content, dict):
        for key, item in content.items():
            yield from flatten(item, f"{path}.{key}" if path else key)
    elif content is not None or path:
        yield path or "value", content


def describe_environment() -> dict[str, Any]:
    place = placement.current()
    facts = {
        "host": place.host,
        "world_size": place.world_size,
        "nodes": place.num_nodes,
        "device": place.device,
        "python": platform.python_version(),
        "torch": str(getattr(sys.modules.get("torch"), "__version__", "")),
        "ezpz_nb": __version__,
        **{name: os.environ.get(name) for name in _SHARED_VARIABLES},
    }
    return {name: fact for name, fact in facts.items() if fact}
