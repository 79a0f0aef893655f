"""Makes tqdm's notebook bar a text bar, since a widget on a rank has no browser to talk to."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "tqdm.notebook" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_with_text_bar(module: ModuleType) -> None:
                load(module)
                vars(module).update(dict.fromkeys(("tqdm", "tqdm_notebook"), sys.modules["tqdm.std"].tqdm))

            spec.loader.exec_module = load_with_text_bar  # type: ignore[method-assign]
        return spec


def use_text_bars() -> None:
    sys.meta_path.insert(0, _Finder)
