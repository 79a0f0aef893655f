"""Distributed PyTorch that feels like an ordinary notebook.

Every public name loads on first use, so importing the package costs neither torch nor MPI.
"""

from __future__ import annotations

import sys
from importlib import import_module

__version__ = "0.2.0"


def _lazy_exports(package: str, star_modules: bool = True) -> tuple:
    """Return a package's `__getattr__`, `__dir__` and `__all__`, which import each name on first use.

    The names are those of each `from M import N as N` in the package's `__init__.pyi`. With `star_modules`,
    `import *` also imports the submodules among them.

    The lazy_loader package does the same, but its imports would slow the parent process of every rank.
    """
    namespace = vars(sys.modules[package])
    words = []
    with open(f"{namespace['__path__'][0]}/__init__.pyi", encoding="utf-8") as stub:
        for line in stub:
            code = line.partition("#")[0]
            words += [word.strip("(),") for word in code.split()]
    module_of = {}
    for word, following in zip(words, words[1:]):
        if word == "from":
            module = following
        elif word == "as":
            module_of[following] = module

    def load(name: str) -> object:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if module_of[name] == package:
            return import_module(f"{package}.{name}")
        value = getattr(import_module(module_of[name]), name)
        namespace[name] = value
        return value

    def list_names() -> list[str]:
        names = list(module_of)
        if "__version__" in namespace:
            names.append("__version__")
        return names

    starred = sorted(name for name, module in module_of.items() if star_modules or module != package)
    return load, list_names, starred


__getattr__, __dir__, __all__ = _lazy_exports(__name__, star_modules=False)


def load_ipython_extension(shell: object) -> None:
    """Register the magics. `%load_ext ezpz_nb` calls this."""
    import_module(f"{__name__}.notebook.magics").register(shell)
