"""What a stand-in says of itself: the replies of a rank that trains a DDP model of GPT-2's build."""

from __future__ import annotations

import functools
from typing import Any

from ezpz_nb.protocol.inspection import split

VARIABLES, TENSORS = 20, 148
GROUP = "0@0"
_SHAPE = (3072, 768)
_LAYOUTS = 9  # GPT-2 has this many shapes of parameters


@functools.cache
def _shared_variables() -> dict[str, Any]:
    def view(kind: str, *parts: str, **fields: Any) -> dict[str, Any]:
        digests = {part: f"{len(part):012x}" for part in parts or [""]}
        empty = {"shape": None, "devices": [], "bytes": None, "text": "", "about": "", "unread": ""}
        return {
            **empty,
            "type": kind,
            "digests": digests,
            "shards": [],
            "has_parts": False,
            "graph": "",
            **fields,
        }

    large = {"devices": ["cpu"], "bytes": 10**9, "about": "124M parameters"}
    return {
        "model": view("DistributedDataParallel", "parameters", "gradients", "layers", "settings", **large),
        "optimizer": view("AdamW", "settings", "state", **large),
        "batch": view("Tensor", shape=[8, 1024], devices=["cpu"], bytes=1 << 16, about="int64"),
        "loss": view("Tensor", shape=[], devices=["cpu"], bytes=4, about="float32"),
        **{f"setting_{index}": view("int", text=str(index)) for index in range(VARIABLES - 4)},
    }


def variables(rank: int) -> dict[str, Any]:
    """The batch and the loss are the rank's own."""
    shared, own = _shared_variables(), {"": f"{rank:012x}"}
    return {
        **shared,
        "batch": {**shared["batch"], "digests": own},
        "loss": {**shared["loss"], "digests": own, "text": f"{1 / (rank + 1):.6f}"},
    }


def _tensors(start: int, rows: int, placement: str) -> dict[str, Any]:
    def figures(numbers: range) -> dict[str, Any]:
        return {
            "digests": [f"{number:08x}{start:08x}" for number in numbers],
            "norms": [1 / (number + 1) for number in numbers],
            "not_finite": [0] * TENSORS,
        }

    region = {"start": [start, 0], "size": [rows, _SHAPE[1]], "flat": False}
    fixed = {"role": "parameter", "stage": None, "shape": _SHAPE, "dtype": "float32", "item_size": 4}
    layout = {**fixed, "placement": placement, "value": region, "gradient": region, "note": ""}
    return {
        "names": [f"layers.{index}.weight" for index in range(TENSORS)],
        "layouts": [layout] * _LAYOUTS,
        "layout_indices": [index % _LAYOUTS for index in range(TENSORS)],
        "values": figures(range(0, 2 * TENSORS, 2)),
        "gradients": figures(range(1, 2 * TENSORS, 2)),
    }


def model(rank: int, size: int, is_sharded: bool) -> tuple[Any, str, Any]:
    """Return the brief, the digest and the details."""
    rows = [_SHAPE[0] * each // size for each in (rank, rank + 1)] if is_sharded else [0, _SHAPE[0]]
    return _model(*rows, is_sharded)


@functools.lru_cache(maxsize=1)
def _model(start: int, end: int, is_sharded: bool) -> tuple[Any, str, Any]:
    view = {
        "type": "GPT",
        **_tensors(start, end - start, "Shard(0)" * is_sharded),
        "modules": {"layers": "ModuleList", **{f"layers.{index}": "Linear" for index in range(TENSORS)}},
        "memory": {"parameters": 10**9, "gradients": 10**9, "optimizer": 10**9, "rest": 0, "offloaded": 0},
        "is_state_sharded": is_sharded,
    }
    return split(view)


def survey(cell: int, size: int, raised: bool, compare: list[str]) -> dict[str, Any]:
    """The cell was cut off inside an iteration, with the replicas still equal."""

    def part(key: str, role: str) -> dict[str, Any]:
        digest = "0" * 16 if key in compare else ""
        return {
            **{"name": f"`{role}`", "role": role, "model": "`model`", "ranks": f"0-{size - 1}"},
            **{
                "group": GROUP,
                "is_sharded": False,
                "optimizer": "",
                "updates": 0,
                "mid_update": False,
                "behind": "",
            },
            **{"changed": False, "gradients": True, "mid_iteration": role == "model", "structure": "0" * 16},
            **{"digest": digest, "baseline": digest, "samples": [digest, digest]},
        }

    parts = {f"{GROUP}|{role}": part(f"{GROUP}|{role}", role) for role in ("model", "optimizer")}
    return {"cell": cell, "raised": raised, "mid_iteration": False, "parts": parts, "loaders": {}}
