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
    values = ", ".join(f"{name} = {plain(value, 80)}" for name, value in submission.parameters.items())
    with_values = f", with {values}" if values else ""
    facts = [f"A copy of {submission.source}{with_values}, run by {sys.executable}."]
    for record in records:
        remarks = list(record.notes)
        if record is not records[-1]:  # the last job's message is the state
            remarks.append(record.message)
        facts += [f"{record.job}: {remark}" for remark in remarks if remark]
    facts.append(f"Written at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}.")
    lines = [f"**{escape_markdown(state)}**", "", *(f"- {escape_markdown(fact)}" for fact in facts)]
    heading = nbformat.v4.new_markdown_cell("\n".join(lines), id=HEADING, metadata={"tags": [HEADING]})
    write(Path(submission.output), nbformat.NotebookNode({**notebook, "cells": [heading, *notebook.cells]}))
