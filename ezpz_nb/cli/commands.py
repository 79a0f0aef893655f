"""The subcommands, and how their words are read."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence

from ezpz_nb import __version__
from ezpz_nb.cli.launch import launch
from ezpz_nb.job import jobenv
from ezpz_nb.job.hosts.hostlist import name_hosts
from ezpz_nb.job.launch.options import LaunchOptions, add_launch_arguments, attach_launcher_args
from ezpz_nb.protocol.errors import EzpzError, UsageError

_PROGRAM_FORMS = "SCRIPT.py | -m MODULE | -- COMMAND"
_TEST_MODULE = "ezpz_nb.test_dist"


def run(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    program: list[str] = []
    if words[:1] == ["launch"]:
        end = _end_of_flags(words)
        words, program = words[:end], words[end:]
    parser = _parser()
    args, others = parser.parse_known_args(attach_launcher_args(words))
    if others and args.command != "test":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        if args.command == "launch":
            return launch(LaunchOptions.from_args(args), _checked(program), args.dry_run)
        if args.command == "test":
            return _test(args, others)
        if args.command == "doctor":
            return _doctor(args)
        if args.command == "jobenv":
            return _jobenv(args)
    except EzpzError as error:
        print(f"ezpz-nb: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    parser.print_help()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ezpz-nb", description="Start ranks on this machine or this job's nodes."
    )
    parser.add_argument("--version", action="version", version=f"ezpz-nb {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", prog="ezpz-nb")
    launching = {
        "launch": ("run a program on every rank", f"%(prog)s [flags] ({_PROGRAM_FORMS}) [arguments]"),
        "test": ("train a small model on every rank", "%(prog)s [flags] [flags of the smoke test]"),
        "doctor": ("check MPI, the scheduler, devices, the network and a collective", "%(prog)s [flags]"),
    }
    for name, (purpose, usage) in launching.items():
        command = commands.add_parser(
            name, help=purpose, description=purpose, usage=usage, allow_abbrev=False, add_help=name != "test"
        )
        add_launch_arguments(command)
        if name == "doctor":
            command.add_argument(
                "--recovery", action="store_true", help="also try an error, Stop and a deadlock"
            )
        if name == "test":
            command.add_argument("-h", "--help", action="store_const", const=command, help="show this help")
    purpose = "use a running job from outside it"
    actions = commands.add_parser("jobenv", help=purpose, description=purpose).add_subparsers(
        dest="action", metavar="ACTION", required=True
    )
    actions.add_parser("save", help="inside a job: record it")
    load = actions.add_parser(
        "load", help="outside it: launch on its nodes from now on, and print its variables"
    )
    load.add_argument("job", nargs="?", help="the job's id, if several are running")
    actions.add_parser("unload", help="stop using the loaded job")
    return parser


def _end_of_flags(words: Sequence[str]) -> int:
    """Return where the program starts. All words from there on are its own, whatever they look like."""
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("--", "-m"):
        word = words[index]
        complete = (
            word in ("--dry-run", "-h", "--help") or "=" in word or (word[1:2] != "-" and len(word) > 2)
        )
        index += 1 if complete else 2
    return index


def _checked(program: Sequence[str]) -> list[str]:
    if list(program) in ([], ["--"], ["-m"]):
        raise UsageError(f"Nothing to launch: end the command with {_PROGRAM_FORMS}.")
    first, *rest = program
    if first == "-m":
        return list(program)
    if first == "--":
        first, *rest = rest
    elif first in ("python", "python3"):
        is_plain = rest[:1] == ["-m"] or (rest and rest[0].endswith(".py"))
        return _checked(rest) if is_plain else ["--", sys.executable, *rest]
    elif first.endswith(".py") or (os.path.isfile(first) and not os.access(first, os.X_OK)):
        if not os.path.isfile(first):
            raise UsageError(f"There is no script {first}: check its path.")
        if first.endswith(".ipynb"):
            raise UsageError(f"{first} is a notebook, which starts its own ranks: use `jupyter execute`.")
        return list(program)
    # The search also covers this environment's programs, since it may not have been activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    found = shutil.which(first, path=path)
    if found is None:
        raise UsageError(f"There is no program {first}: give its path, and check that it is executable.")
    return ["--", os.path.abspath(found), *rest]


def _test(args: argparse.Namespace, flags: list[str]) -> int:
    command = ["-m", _TEST_MODULE]
    if args.help:
        print(args.help.format_help(), flush=True)
        os.execv(sys.executable, [sys.executable, *command, "--help"])
    return launch(LaunchOptions.from_args(args), [*command, *(f for f in flags if f != "--")], args.dry_run)


def _doctor(args: argparse.Namespace) -> int:
    from ezpz_nb.job.doctor import Report, run_checks

    options, checks = LaunchOptions.from_args(args), []
    found = run_checks(options, args.dry_run)
    if args.recovery and not args.dry_run:
        from ezpz_nb.notebook.drills import with_drills

        found = with_drills(found, options)
    for check in found:
        print(check, flush=True)
        checks.append(check)
    return 0 if Report(tuple(checks)).ok else 1


def _jobenv(args: argparse.Namespace) -> int:
    if args.action == "save":
        job = jobenv.save(os.environ).allocation
        message = f"Saved {job} ({name_hosts(job.hosts)}). In another shell, run `ezpz-nb jobenv load`."
    elif args.action == "load":
        saved = jobenv.load(args.job, os.environ)
        job = saved.allocation
        message = f"Loaded {job}: launches and notebooks outside a job now use {name_hosts(job.hosts)}."
        if not sys.stdout.isatty():  # for `eval "$(ezpz-nb jobenv load)"`
            print(saved.exports())
    else:
        message = "Unloaded the job." if jobenv.unload(os.environ) else "No job was loaded."
    print(message, file=sys.stderr)
    return 0
