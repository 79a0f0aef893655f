"""`ezpz-nb export`: reads the notebook, reports by cell, and writes the script."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ezpz_nb.batch import notebook_file
from ezpz_nb.exporting import checks, reading, source, writing
from ezpz_nb.exporting.plan import SKIP_TAG, Plan
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.views.text import plain

_MARK = b"# ezpz-nb export replaces this file only while it has no edits. Checksum: "


def export(notebook_name: str, output: str | None, force: bool) -> int:
    path = Path(notebook_name)
    notebook = notebook_file.read_to_run(path)
    script = None if output == "-" else Path(output) if output else path.with_suffix(".py")
    if script:
        _check_target(script, path, force)
    plan = reading.read(notebook)
    checks.check(plan, script)
    if plan.refusals:
        raise UsageError(
            f"{plain(path)} cannot be exported, and nothing was written.\n{_by_cell(plan, plan.refusals)}"
            f"To leave a cell out of the script, give it the tag {SKIP_TAG}."
        )
    if not any(step.kind == "ranks" for step in plan.steps):
        raise UsageError(
            f"{plain(path)} has no cell for the ranks, so there is nothing to launch. "
            "`jupyter nbconvert --to script` exports an ordinary notebook."
        )
    text = writing.script_text(plan, path.name, (script or path.with_suffix(".py")).name)
    try:
        source.check_compiles(text)
    except UsageError as error:
        raise UsageError(f"The cells of {plain(path)} do not form one script. {error}") from None
    content = text.encode()
    content += b"\n" + _mark_of(content + b"\n")
    print(_by_cell(plan, plan.notes), end="", file=sys.stderr)
    if script is None:
        sys.stdout.buffer.write(content)
        return 0
    _write(script, content)
    print(f"Wrote {plain(script)}. Run it with: {plain(writing.launch_command(plan, str(script)))}")
    if script.resolve().parent != path.resolve().parent:
        print("It looks for your modules in its own folder, which is not the notebook's.", file=sys.stderr)
    return 0


def _by_cell(plan: Plan, remarks: Iterable[tuple[int, str]]) -> str:
    in_order = sorted(dict.fromkeys(remarks), key=lambda remark: remark[0])
    return "".join(f"Cell {cell} ({plan.first_lines[cell]}): {plain(text)}\n" for cell, text in in_order)


def _mark_of(content: bytes) -> bytes:
    return _MARK + hashlib.sha256(content).hexdigest()[:12].encode() + b"\n"


def _check_target(script: Path, notebook: Path, force: bool) -> None:
    if script.suffix.lower() == ".ipynb" or (os.path.exists(script) and script.samefile(notebook)):
        raise UsageError(f"{plain(script)} is the name of a notebook: give -o a name that ends in .py.")
    if script.suffix == ".py" and _hides_a_module(script.stem):
        raise UsageError(
            f"A script named {plain(script.name)} would hide the module {plain(script.stem)} from torch: "
            "give it another name, with -o."
        )
    if not os.path.exists(script):
        return
    if not script.is_file():
        raise UsageError(
            f"{plain(script)} is a folder or a device: give -o the name of a file, or - to print."
        )
    if force:
        return
    try:
        content = script.read_bytes().replace(b"\r\n", b"\n")  # git may have changed its line ends
    except OSError as error:
        raise UsageError(
            f"Cannot read {plain(script)} ({error.strerror}): choose another name with -o."
        ) from None
    text, mark, _ = content.rpartition(_MARK)
    if content and content != text + _mark_of(text):
        what = "has been edited since it was exported" if mark else "exists, and export did not write it"
        raise UsageError(f"{plain(script)} {what}: choose another name with -o, or replace it with --force.")


def _hides_a_module(name: str) -> bool:
    return name in ("torch", "numpy") or (name in sys.modules and name != "__main__")


def _write(script: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, and never a part."""
    target = script.resolve()  # a link stays a link
    draft = target.with_name(f".export-{os.urandom(4).hex()}")
    try:
        draft.write_bytes(content)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        os.replace(draft, target)
    except OSError as error:
        raise UsageError(
            f"Cannot write {plain(script)} ({error.strerror}): check its folder and quota."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
