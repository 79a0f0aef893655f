"""Reads the notebook that is submitted, and writes the one that shows how its job is doing."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat

from ezpz_nb.batch.parameters import tags_of
from ezpz_nb.batch.submission import JobRecord, Submission
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.system.state_dir import read_text
from ezpz_nb.views.text import escape_markdown, plain

HEADING = "ezpz-nb-job"  # the tag of the first cell, which says how the job stands
# In that cell's metadata: the name of the submission's folder, and the Python that runs its jobs.
_SUBMISSION_KEY = "ezpz_nb_submission"
_PYTHON_KEY = "ezpz_nb_python"
_EXECUTED = "executed.ipynb"  # the output without that cell, where no editor will save over it


def read(path: Path) -> Any:
    text = read_text(path, "notebook")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # nbformat warns of missing or repeated cell ids, and mends them
            notebook = nbformat.convert(nbformat.reader.reads(text), 4)
            notebook.nbformat = 4
            notebook.nbformat_minor = max(int(notebook.nbformat_minor), 5)  # the first with cell ids
            _, notebook = nbformat.validator.normalize(notebook)
    except Exception as error:  # nbformat raises many types for a file that is no notebook
        cause = error.__cause__ if isinstance(error.__cause__, json.JSONDecodeError) else error
        raise _invalid(path, cause) from None
    return notebook


def _invalid(path: Path, cause: object) -> UsageError:
    reason = plain(str(cause).partition("\n")[0], 200)
    return UsageError(f"{path} is not a valid notebook ({reason}): open it in Jupyter, and save it again.")


def read_to_run(path: Path) -> Any:
    """Return the notebook without the traces of an earlier run."""
    notebook = read(path)
    try:
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = []
                cell.execution_count = None
                cell.metadata.pop("execution", None)
        notebook.cells = [cell for cell in notebook.cells if HEADING not in tags_of(cell)]
        notebook.metadata.pop("widgets", None)
        nbformat.validate(notebook)
    except (nbformat.ValidationError, AttributeError, TypeError) as error:
        raise _invalid(path, error) from None
    metadata = notebook.metadata
    language = metadata.get("kernelspec", {}).get("language") or metadata.get("language_info", {}).get("name")
    if language and not str(language).lower().startswith("python"):
        raise UsageError(f"{path} is a notebook in {plain(language, 40)}, and only Python can be used.")
    if not any(cell.cell_type == "code" and cell.source.strip() for cell in notebook.cells):
        raise UsageError(f"{path} has no code to run: save it in Jupyter first.")
    return notebook


def describe_kernel(notebook: Any) -> None:
    """Write the metadata that JupyterLab would add on opening it, and would count as a change to save."""
    from ipykernel.ipkernel import IPythonKernel
    from ipykernel.kernelspec import KERNEL_NAME, get_kernel_dict

    default = {"name": KERNEL_NAME, "display_name": get_kernel_dict()["display_name"]}
    kernelspec = {"language": "python", **notebook.metadata.get("kernelspec", default)}
    notebook.metadata.update(kernelspec=kernelspec, language_info=IPythonKernel.language_info)


def write(path: Path, notebook: Any) -> None:
    """A reader sees the old file or the new one, and never a part."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(nbformat.v4.writes(notebook) + "\n", encoding="utf-8", errors="replace")
        os.replace(draft, path)
    except OSError as error:
        raise UsageError(f"Cannot write {path} ({error.strerror}): check its folder and quota.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def executed(submission: Submission) -> Any:
    """Return the notebook as the latest job left it."""
    with contextlib.suppress(UsageError):
        return read(submission.state / _EXECUTED)
    return read(submission.copy)


def publish(submission: Submission, notebook: Any, state: str, records: Sequence[JobRecord]) -> None:
    """Write the output notebook. `state` is a sentence or two, and comes first in it."""
    if records:
        write(submission.state / _EXECUTED, notebook)
    metadata = {"tags": [HEADING], _SUBMISSION_KEY: submission.folder.name, _PYTHON_KEY: sys.executable}
    text = _heading_text(submission, state, records, sys.executable)
    heading = nbformat.v4.new_markdown_cell(text, id=HEADING, metadata=metadata)
    write(Path(submission.output), nbformat.NotebookNode({**notebook, "cells": [heading, *notebook.cells]}))


def restate(submission: Submission, state: str) -> None:
    """Rewrite only the first cell of the output notebook, while no job is writing it.

    The user may since have edited that file, or given its name to another job's output.
    """
    path = Path(submission.output)
    notebook = read(path)
    for cell in notebook.cells[:1]:
        if cell.metadata.get(_SUBMISSION_KEY) == submission.folder.name:
            python = cell.metadata.get(_PYTHON_KEY)
            cell.source = _heading_text(submission, state, submission.job_records(), python)
            write(path, notebook)


def _heading_text(submission: Submission, state: str, records: Sequence[JobRecord], python: str) -> str:
    values = ", ".join(f"{name} = {plain(value, 80)}" for name, value in submission.parameters.items())
    with_values = f", with {values}" if values else ""
    facts = [f"A copy of {submission.source}{with_values}, run by {python}."]
    for record in records:
        remarks = list(record.notes)
        if record.message != state:
            remarks.append(record.message)
        facts += [f"{record.job}: {remark}" for remark in remarks if remark]
    facts.append(f"Written at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}.")
    return "\n".join([f"**{escape_markdown(state)}**", "", *(f"- {escape_markdown(fact)}" for fact in facts)])
