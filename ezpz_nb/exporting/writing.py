"""Writes the text of the script."""

from __future__ import annotations

import re
import shlex

from ezpz_nb.exported.cells import SETUP_ARGUMENTS
from ezpz_nb.exporting import checks, source
from ezpz_nb.exporting.plan import Plan, Start, Step
from ezpz_nb.exporting.source import quoted
from ezpz_nb.views.text import plain

# A process has read these before its first line runs.
_READ_BY_PYTHON = re.compile(r"PYTHON(PATH|HOME|HASHSEED|OPTIMIZE|UTF8)|LD_\w+")
_EXITS = re.compile(r"\b(exit|quit)\(|\bSystemExit\b")
_LINE_LENGTH = 100

_ABOUT_THE_KERNEL = """\
The blocks under on_ranks() run on the ranks. Those under in_kernel() run once, in a further
process that rank 0 starts. As in the notebook, only push() and pull() move variables between them."""


def launch_command(plan: Plan, script_name: str) -> str:
    start = plan.start or Start()
    variables = [word for item in _split_variables(plan)[1].items() for word in ("--env", "=".join(item))]
    return shlex.join(["ezpz-nb", "launch", *start.launch_flags, *variables, script_name])


def script_text(plan: Plan, notebook_name: str, script_name: str) -> str:
    has_kernel = checks.needs_kernel(plan)
    about = f"Exported from {plain(notebook_name)}. Run it under torchrun, or with:\n\n"
    about += f"    {plain(launch_command(plan, script_name))}"
    if has_kernel:
        about += f"\n\n{_ABOUT_THE_KERNEL}"
    parts = [source.comment(about), *_set_up(plan, has_kernel), *_cells(plan, has_kernel)]
    return "\n".join([*parts, f"{plan.module}.finish()\n"])


def _split_variables(plan: Plan) -> tuple[dict[str, str], dict[str, str]]:
    """Return the environment variables that the script can set for itself, and the others."""
    variables = {**plan.early_variables, **(plan.start or Start()).variables}
    required = {name: value for name, value in variables.items() if _READ_BY_PYTHON.fullmatch(name)}
    return {name: value for name, value in variables.items() if name not in required}, required


def _call(function: str, given: list[str]) -> str:
    line = f"{function}({', '.join(given)})\n"
    if len(line) <= _LINE_LENGTH:
        return line
    return f"{function}(\n" + "".join(f"    {each},\n" for each in given) + ")\n"


def _set_up(plan: Plan, has_kernel: bool) -> list[str]:
    start = plan.start or Start()
    own_variables, required = _split_variables(plan)
    settings = [f"os.environ[{quoted(name)}] = {quoted(value)}\n" for name, value in own_variables.items()]
    if start.device and start.device.lower() != "auto":
        settings.append(f'os.environ.setdefault("TORCH_DEVICE", {quoted(start.device.lower())})\n')

    parts = ["from __future__ import annotations\n"] if plan.future_annotations else []
    if settings:
        parts.append("import os\n")
    imports = f"from ezpz_nb import exported as {plan.module}\n"
    if any(checks.unbound_names(plan, side, "display") for side in ("kernel", "ranks")):
        imports = "from IPython.display import display\n\n" + imports
    parts.append(imports)
    defaults = [f"{name}={value or plan.module + '.COMPUTED'}" for name, value in plan.parameters.items()]
    parts.append(_call(f"{plan.flags} = {plan.module}.read_flags", defaults))
    if required:
        given = [f"{name}={quoted(value)}" for name, value in required.items()]
        settings.append(_call(f"{plan.module}.require_variables", given))
    if settings:
        parts.append("".join(settings))

    options = [
        f"{SETUP_ARGUMENTS[name]}={quoted(text) if name == 'backend' else int(text)}"
        for name, text in start.setup.items()
        if not start.names_variables
    ]
    names = (
        "import torch\nimport torch.distributed as dist\n\nimport ezpz_nb as ezpz\n\n"
        + _call("rank = ezpz.setup_torch", options)
        + "local_rank = ezpz.get_local_rank()\nworld_size = ezpz.get_world_size()\n"
        + "device = torch.device(ezpz.get_placement().device)\n"
    )
    given = [f"world_size={start.world_size}"] if start.world_size else []
    if has_kernel:
        names = source.under(f"if {plan.module}.is_rank():", names)
        given.append("kernel=True")
    return [*parts, names + _call(f"{plan.module}.begin", given)]


def _cells(plan: Plan, has_kernel: bool) -> list[str]:
    parts: list[str] = []
    cell = 0
    may_exit = False
    for step in plan.steps:
        if step.kind in ("kernel", "ranks") and _EXITS.search(step.code):
            may_exit = True  # also in later cells, which may call a function from this one
        text = _step(plan, step, has_kernel, may_exit)
        if not text:
            continue
        if step.cell == 0:
            parts.append(text)
        elif step.cell != cell:
            parts.append(f"# %% Cell {step.cell}\n{text}")
        else:
            parts[-1] += text
        cell = step.cell
    return parts


def _step(plan: Plan, step: Step, has_kernel: bool, may_exit: bool) -> str:
    module, code = plan.module, step.code
    if step.kind == "kernel" and has_kernel:
        return source.under(f"if {module}.in_kernel():", code)
    if step.kind == "ranks":
        if may_exit:
            code = source.under(f"with {module}.exit_ends_cell():", code)
        if step.ranks is not None:
            return source.under(f"if {module}.on_ranks({quoted(step.ranks)}):", code)
        return (
            source.under(f"if {module}.on_ranks():", code) if has_kernel else f"{module}.begin_cell()\n{code}"
        )
    if not has_kernel and (step.kind == "push" or code == f"{module}.start()\n"):
        return ""
    return code
