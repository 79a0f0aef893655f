"""`ezpz-nb submit`, `jobs` and `cancel`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ezpz_nb.batch import listing
from ezpz_nb.job.launch.options import LaunchOptions
from ezpz_nb.job.schedulers.request import JobRequest
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.snapshot.folders import shown
from ezpz_nb.views.text import plain

_RECENT = 20  # how many jobs that are over are listed
_LONGEST_PAUSE_SECONDS = 30.0  # between polls, to spare the site's scheduler


def submit(args: argparse.Namespace, program: Sequence[str]) -> int:
    from ezpz_nb.batch.submitting import Draft  # nbformat takes seconds to import

    request = JobRequest.from_args(args)
    if request is None:
        raise UsageError("A job needs a time limit: add --time, as in --nodes 2 --time 1h.")
    launch = LaunchOptions.from_args(args)
    draft = Draft(program, request, launch, args.output, args.set or (), args.requeue, args.max_restarts)
    values = [f"{name} = {plain(value, 80)}" for name, value in draft.submission.parameters.items()]
    if args.dry_run:
        print(draft.prepare().script, end="")
        remarks = list(values)
        if args.requeue:
            remarks.append(f"{args.requeue} more would follow it, each after the one before.")
        for line in (*remarks, *draft.notes):
            print(line, file=sys.stderr)
        return 0
    submitted = draft.submit()
    first, *later = submitted
    size = "the ranks that you asked for" if launch.n or launch.ppn else "all of the job's devices"
    if draft.notebook:
        size += ", whatever its own start line asks for"
    what = f"a copy of {plain(draft.title)}" if draft.submission.source else plain(draft.title)
    lines = [f"Submitted {first}: {first.request}.", f"It runs {what} on {size}."]
    if values:
        lines.append(f"With {', '.join(values)}.")
    if later:
        lines.append(f"If it is cut off, these go on: {', '.join(str(job.job_id) for job in later)}.")
    lines += draft.notes
    lines.append(f"Output: {plain(shown(Path(draft.submission.output)))}")
    print("\n".join(lines), flush=True)
    return _wait(listing.Entry(submitted)) if args.wait else 0


def _wait(entry: listing.Entry) -> int:
    first = entry.jobs[0]
    began = time.monotonic()
    printed = ""
    try:
        while not (state := entry.state()).is_over:
            if str(state) != printed:
                printed = str(state)
                print(f"{first}: {plain(printed)}", flush=True)
            time.sleep(min(_LONGEST_PAUSE_SECONDS, 1 + (time.monotonic() - began) / 60))
        # The job has said how it ended, and is still writing its output and giving back its nodes.
        submission = entry.submission
        begun = len(submission.job_records()) if submission else 0
        while begun and entry.jobs[begun - 1].status().running:
            time.sleep(1)
    except KeyboardInterrupt:
        print(f"{first} goes on: `ezpz-nb cancel {first.job_id}` ends it.", file=sys.stderr)
        raise
    state = entry.state()
    entry.correct_output(state)
    print(plain(state.message or f"{first}: {state}"), file=sys.stderr if state.exit_code else None)
    return state.exit_code


def jobs(args: argparse.Namespace) -> int:
    found = []
    for entry in listing.entries(lambda error: print(f"ezpz-nb: {error}", file=sys.stderr)):
        try:
            found.append((entry, state := entry.state()))
            entry.correct_output(state)
        except UsageError as error:
            print(f"ezpz-nb: {error}", file=sys.stderr)
    over = [(entry, state) for entry, state in found if state.is_over]
    old = [] if args.all else over[:-_RECENT]
    if not found:
        print("No jobs have been submitted: `ezpz-nb submit` does that.")
        return 0
    print(listing.table([pair for pair in found if pair not in old]))
    if old:
        print(f"--all also shows {len(old)} older.")
    return 0


def cancel(args: argparse.Namespace) -> int:
    entries = [listing.find(wanted) for wanted in args.ids]  # if one id is wrong, none is cancelled
    for entry in entries:
        print(entry.cancel(), flush=True)
    return 0
