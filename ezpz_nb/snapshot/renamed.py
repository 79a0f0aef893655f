"""Where the code that stored snapshots name has moved to. Every name in a pickle goes through this table."""

from __future__ import annotations

# A key is a module, or "module:name" for one of its names. When you move or rename anything that a snapshot
# can hold, add a line, and point the lines that led there to the new place.
RENAMED: dict[str, str] = {}


def module_today(module: str) -> str:
    return RENAMED.get(module, module)


def name_today(module: str, qualified_name: str) -> tuple[str, str]:
    name, dot, rest = qualified_name.partition(".")
    module, name = RENAMED.get(f"{module}:{name}", f"{module_today(module)}:{name}").split(":")
    return module, name + dot + rest
