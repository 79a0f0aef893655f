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

_RECENT = 20  # of the jobs that are over
_LONGEST_PAUSE_SECONDS = 30.0  # a site's scheduler serves everyone


def submit(args: argparse.Namespace, program: Sequence[str]) -> int:
    from ezpz_nb.batch.submitting import Draft  # nbformat takes seconds to import

    if (request := JobRequest.from_args(args)) is None:
        raise UsageError("A job needs a time limit: add --time, as in --nodes 2 --time 1h.")
    launch = LaunchOptions.from_args(args)
    draft = Draft(program, request, launch, args.output, args.set or (), args.requeue)
    values = [f"{name} = {plain(value, 80)}" for name, value in draft.submission.parameters.items()]
    if args.dry_run:
        print(draft.prepare().script, end="")
        more = [f"{args.requeue} more would follow it, each after the one before."] * bool(args.requeue)
        for line in (*values, *more, *draft.notes):
            print(line, file=sys.stderr)
        return 0
    first, *later = jobs = draft.submit()
    size = "the ranks that you asked for" if launch.n or launch.ppn else "all of the job's devices"
    whatever = ", whatever its own start line asks for" * bool(draft.notebook)
    what = f"a copy of {plain(draft.title)}" if draft.submission.source else plain(draft.title)
    lines = [f"Submitted {first}: {first.request}.", f"It runs {what} on {size}{whatever}."]
    lines += [f"With {', '.join(values)}."] * bool(values)
    lines += [f"If it is cut off, these go on: {', '.join(str(job.job_id) for job in later)}."] * bool(later)
    print(
        *lines, *draft.notes, f"Output: {plain(shown(Path(draft.submission.output)))}", sep="\n", flush=True
    )
    return _wait(listing.Entry(jobs)) if args.wait else 0


def _wait(entry: listing.Entry) -> int:
    began, told = time.monotonic(), ""
    try:
        while not (state := entry.state()).is_over:
            if str(state) != told:
                print(f"{entry.jobs[0]}: {plain(told := str(state))}", flush=True)
            time.sleep(min(_LONGEST_PAUSE_SECONDS, 1 + (time.monotonic() - began) / 60))
        # The job has said how it ended, and is still writing its output and giving back its nodes.
        begun = len(submission.legs()) if (submission := entry.submission) else 0
        while begun and entry.jobs[begun - 1].status().running:
            time.sleep(1)
    except KeyboardInterrupt:
        job = entry.jobs[0]
        print(f"{job} goes on: `ezpz-nb cancel {job.job_id}` ends it.", file=sys.stderr)
        raise
    state = entry.state()
    print(plain(state.message or f"{entry.jobs[0]}: {state}"), file=sys.stderr if state.exit_code else None)
    return state.exit_code


def jobs(args: argparse.Namespace) -> int:
    found = []
    for entry in listing.entries(lambda error: print(f"ezpz-nb: {error}", file=sys.stderr)):
        try:
            found.append((entry, entry.state()))
        except UsageError as error:
            print(f"ezpz-nb: {error}", file=sys.stderr)
    old = [] if args.all else [pair for pair in found if pair[1].is_over][:-_RECENT]
    if not found:
        print("No jobs have been submitted: `ezpz-nb submit` does that.")
        return 0
    print(listing.table([pair for pair in found if pair not in old]))
    if old:
        print(f"--all also shows {len(old)} older.")
    return 0


def cancel(args: argparse.Namespace) -> int:
    for entry in [listing.find(wanted) for wanted in args.ids]:  # one wrong id, and none is cancelled
        print(entry.cancel(), flush=True)
    return 0
