"""Describes the interface of whichever ezpz_nb is imported. As a program, it prints the commands' flags."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from functools import partial
from pathlib import Path
from unittest import mock

import ezpz_nb

PACKAGE = Path(ezpz_nb.__file__).parent
MODULES = """
    dist distributed tp history profile backends job examples configs data.vision flops models models.minimal
    utils cli.flags cli.help_format examples.fsdp test_dist
"""
FOR_DEVELOPERS = ("architecture", "glossary", "testing")
RETURNED_CLASSES = ("ezpz_nb.profile.context:ProfilingContext", "ezpz_nb.profile.result:Profile")


def find(name):
    """The object that `module:Class.member` names."""
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def parameters_of(value):
    """As text, with no annotations and `...` for each default. None for what is not called."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "...")


def manual():
    """The text of the pages and notebooks that are for users."""
    root = PACKAGE.parent
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("notebooks/*.ipynb")]
    return "\n".join(page.read_text(encoding="utf-8") for page in pages if page.stem not in FOR_DEVELOPERS)


def public_names(module):
    """Its `__all__`, or else what it defines itself."""
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name for name, each in vars(module).items() if getattr(each, "__module__", "").startswith("ezpz_nb")
    ]


def documented_signatures():
    """The parameters of each public name that the manual shows as code."""
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", manual(), re.DOTALL))
    for start, choices, end in re.findall(r"(\w+)\{([\w,]+)\}(\w+\{[\w,]+\})", code):  # get_{a,b}_x_{c,d}
        middle, endings = end.rstrip("}").split("{")
        code += "".join(f" {start}{a}{middle}{b}" for a in choices.split(",") for b in endings.split(","))
    shown = {word for word in re.findall(r"\w+", code) if word[0] != "_"}
    modules = map(importlib.import_module, ["ezpz_nb", *(f"ezpz_nb.{each}" for each in MODULES.split())])
    names = [f"{module.__name__}:{name}" for module in modules for name in shown & {*public_names(module)}]
    names += RETURNED_CLASSES
    for name in [name for name in names if inspect.isclass(find(name))]:
        ours = [kind for kind in find(name).__mro__ if kind.__module__.startswith("ezpz_nb")]
        members = {member for kind in ours for member in vars(kind)}
        names += [f"{name}.{each}" for each in members & {*shown, "__enter__", "__exit__"}]
    return {name: parameters_of(find(name)) for name in names}


def backend_options():
    from ezpz_nb.backends.options import _OPTIONS

    return {
        name: [each.name for each in dataclasses.fields(kind) if each.metadata]
        for name, kind in _OPTIONS.items()
    }


def runnable_modules():
    """What `python -m` can run."""
    files = [
        file.relative_to(PACKAGE.parent).with_suffix("")
        for file in PACKAGE.rglob("*.py")
        if file.name == "__main__.py" or '__name__ == "__main__"' in file.read_text(encoding="utf-8")
    ]
    return sorted(".".join(file.parts).removesuffix(".__main__") for file in files)


class _Reached(BaseException):
    """Carries a parser out of the command that was about to use it."""


def _parser_of(command):
    def stop(parser, *_, **__):
        raise _Reached(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            command()
    except _Reached as reached:
        return reached.args[0]
    except ezpz_nb.UsageError:  # it reads its words by itself
        pass
    return argparse.ArgumentParser(add_help=False)


def _words(command, parser):
    """Each command, flag, positional argument and choice, with the number of values that it takes."""
    found = {command: "command"}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found.update(_words(f"{command} {name}", subparser))
            continue
        for flag in action.option_strings or [f"<{positionals.index(action) + 1}>"]:
            is_required = action.required and action.nargs not in ("?", "*")
            found[f"{command} {flag}"] = (
                f"{'needs' if is_required else 'takes'} {1 if action.nargs is None else action.nargs}"
            )
            found.update({f"{command} {flag}={choice}": "choice" for choice in action.choices or ()})
    return found


def commands():
    """The words of the magics and of the programs. It makes an IPython shell, so give it a process of its own."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from ezpz_nb import cli

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    ezpz_nb.load_ipython_extension(shell)
    runs = {
        "ezpz-nb": partial(cli.main, []),
        "ezpz_nb.test_dist": partial(ezpz_nb.test_dist.main, []),
        "ezpz_nb.examples.fsdp": partial(ezpz_nb.examples.fsdp.main, []),
    }
    for kind, prefix, arguments in (("line", "%", [""]), ("cell", "%%", ["", "pass"])):
        for name, magic in shell.magics_manager.magics[kind].items():
            if getattr(magic, "__module__", "").startswith("ezpz_nb"):
                runs[prefix + name] = partial(magic, *arguments)
    with contextlib.redirect_stdout(io.StringIO()):
        parsers = {name: _parser_of(run) for name, run in runs.items()}
    return {word: use for name, parser in parsers.items() for word, use in _words(name, parser).items()}


if __name__ == "__main__":
    print(json.dumps(commands()))
