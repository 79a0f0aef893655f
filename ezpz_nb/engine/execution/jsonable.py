"""Turns the content of a display or a widget's message into what JSON can carry."""

from __future__ import annotations

from typing import Any

from jupyter_client.jsonutil import json_default


def jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if value is None or isinstance(value, (str, int, float)):
        return value
    return jsonable(json_default(value))
