"""Every call, magic and command that the latest release's manual shows is still accepted."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import surface


@pytest.fixture
def interface():
    return json.loads(Path(__file__).with_name("interface.json").read_text())


def accepts_all_calls(new, old):
    """Whether the parameters `new` take every call that `old` took, with each value in the same place."""
    new, old = (inspect.signature(eval(f"lambda {text}: None")) for text in (new, old))
    named = [
        each for each in old.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    kinds = {each.kind for each in old.parameters.values()}
    ordered = [each.name for each in named if each.kind != each.KEYWORD_ONLY]
    required = [each.name for each in named if each.default is each.empty]
    more = ["more"] * 20 if inspect.Parameter.VAR_POSITIONAL in kinds else []
    everything = [each.name for each in named] + ["other"] * (inspect.Parameter.VAR_KEYWORD in kinds)
    calls = [(ordered + more, everything)]
    calls += [
        (ordered[:count], given) for count in range(len(ordered) + 1) for given in (required, everything)
    ]
    for positional, given in calls:
        keywords = {name: name for name in given if name not in positional}
        try:
            old.bind(*positional, **keywords)
        except TypeError:
            continue
        try:
            bound = new.bind(*positional, **keywords).arguments
        except TypeError:
            return False
        if any(bound.get(name, name) != name for name in positional if name in ordered):
            return False
    return True


@pytest.mark.parametrize(
    "old, new, accepted",
    [
        ("a, b=...", "a, b=..., c=..., *, d=...", True),
        ("a, /", "renamed", True),
        ("*, a", "a=...", True),
        ("a=...", "a", False),
        ("a", "a, b", False),
        ("a", "renamed", False),
        ("a", "*, a", False),
        ("a", "a, /", False),
        ("a, b=...", "a", False),
        ("a=..., b=...", "b=..., a=...", False),
        ("a, *rest", "a, b=...", False),
        ("a, **rest", "a", False),
    ],
)
def test_the_comparison_of_signatures(old, new, accepted):
    assert accepts_all_calls(new, old) == accepted


def test_every_call_is_still_accepted(interface):
    refused = {}
    for name, old in interface["signatures"].items():
        new = surface.parameters_of(surface.find(name))
        if old is not None and (new is None or not accepts_all_calls(new, old)):
            refused[name] = f"({old}) became ({new})"
    assert refused == {}


def test_every_backend_still_takes_its_options(interface):
    today = surface.backend_options()
    for backend, names in interface["backend_options"].items():
        assert set(names) <= set(today[backend]), backend


def test_every_magic_and_command_still_takes_its_flags(interface, tmp_path):
    environ = {**os.environ, "PYTHONPATH": str(surface.PACKAGE.parent), "IPYTHONDIR": str(tmp_path)}
    today = json.loads(subprocess.check_output([sys.executable, surface.__file__], env=environ))
    old = interface["commands"]
    assert {word: today.get(word) for word in old} == old
    required = [word for word, use in today.items() if use.startswith("needs") and word not in old]
    assert [word for word in required if word.rpartition(" ")[0] in old] == []


def test_every_module_that_could_be_run_still_can(interface):
    assert set(interface["runnable_modules"]) <= set(surface.runnable_modules())


def test_every_module_that_the_source_starts_by_name_can_be_run():
    source = "\n".join(file.read_text(encoding="utf-8") for file in surface.PACKAGE.rglob("*.py"))
    spellings = (r'"-m",\s*"ezpz_nb\.', r"-m ezpz_nb\.", r'_MODULE = "ezpz_nb\.', r'\b_module\(\s*"')
    started = {f"ezpz_nb.{name}" for name in re.findall(rf"(?:{'|'.join(spellings)})([\w.]*\w)", source)}
    assert {"ezpz_nb.cli.probe", "ezpz_nb.engine", "ezpz_nb.daemons.head"} <= started
    assert started <= set(surface.runnable_modules())
