"""Parses the command line of `ezpz-nb`, and runs its subcommands."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from ezpz_nb import __version__
from ezpz_nb.cli.launch import launch
from ezpz_nb.job import jobenv
from ezpz_nb.job.hosts.hostlist import name_hosts
from ezpz_nb.job.launch.options import LaunchOptions, add_launch_arguments, attach_launcher_args
from ezpz_nb.job.schedulers.request import add_job_arguments
from ezpz_nb.protocol.errors import EzpzError, UsageError

_PROGRAM_FORMS = "SCRIPT.py | -m MODULE | -- COMMAND"
_EMPTY_PROGRAMS: tuple[list[str], ...] = ([], ["--"], ["-m"])
_TEST_MODULE = "ezpz_nb.test_dist"


def run(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    program: list[str] = []
    if words[:1] == ["launch"]:
        end = _end_of_flags(words)
        words, program = words[:end], words[end:]
    elif words[:1] == ["submit"]:
        words, program = _split_submit(words)
    parser = _parser()
    args, unknown = parser.parse_known_args(attach_launcher_args(words))
    if unknown and args.command != "test":
        hint = "\nA script's own arguments go after --." if args.command == "submit" else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    try:
        if args.command == "launch":
            return launch(LaunchOptions.from_args(args), _resolve_program(program), args.dry_run)
        if args.command == "test":
            return _run_test(args, unknown)
        if args.command == "doctor":
            return _run_doctor(args)
        if args.command == "export":
            from ezpz_nb.exporting.command import export  # nbformat takes seconds to import

            return export(args.notebook, args.output, args.force)
        if args.command == "jobenv":
            return _run_jobenv(args)
        if args.command in ("submit", "jobs", "cancel"):
            return _run_batch_command(args, program)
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
            # `args.help` becomes this parser, so that its help can be followed by the smoke test's own.
            command.add_argument("-h", "--help", action="store_const", const=command, help="show this help")
    _add_batch_commands(commands)
    purpose = "turn a notebook into a script for launch or torchrun"
    export = commands.add_parser("export", help=purpose, description=purpose, allow_abbrev=False)
    export.add_argument("notebook", metavar="NOTEBOOK")
    export.add_argument(
        "-o", "--output", metavar="SCRIPT", help="the script, or - to print it (default: beside the notebook)"
    )
    export.add_argument(
        "--force", action="store_true", help="replace a file that export did not write, or that was edited"
    )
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


def _add_batch_commands(commands: Any) -> None:
    purpose = "run a notebook or a script as a batch job"
    usage = "%(prog)s (NOTEBOOK.ipynb | SCRIPT.py) --nodes N --time LIMIT [flags] [-- the script's arguments]"
    submit = commands.add_parser("submit", help=purpose, description=purpose, usage=usage, allow_abbrev=False)
    add = submit.add_argument
    add("--output", metavar="FILE", help="the output notebook, or a script's log (default: in outputs/jobs)")
    add("--set", action="append", metavar="NAME=VALUE", help="replace a value of the cell tagged parameters")
    add("--requeue", type=int, default=0, metavar="N", help="if it is cut off, go on in up to N more jobs")
    add("--max-restarts", type=int, metavar="N", help="restarts of a cell within a job (default: 3)")
    add(
        "--spare-nodes", type=int, metavar="K", help="start no ranks on K nodes, which stand in for lost ones"
    )
    add("--wait", action="store_true", help="return when the job has ended, and fail if it failed")
    add_job_arguments(submit)
    add_launch_arguments(submit)
    purpose = "list the jobs that ezpz-nb has submitted"
    jobs = commands.add_parser("jobs", help=purpose, description=purpose)
    jobs.add_argument("--all", action="store_true", help="also those that ended long ago")
    purpose = "end jobs that ezpz-nb has submitted"
    cancel = commands.add_parser("cancel", help=purpose, description=purpose)
    cancel.add_argument("ids", nargs="+", metavar="ID", help="as `ezpz-nb jobs` shows it")


def _split_submit(words: list[str]) -> tuple[list[str], list[str]]:
    """Split the words of `submit` into its own flags, and the program with its arguments.

    Flags may also follow the file, up to `--`. But if --time comes before a script, then everything after the
    script is taken as the script's arguments.
    """
    end = _end_of_flags(words)
    flags, program = words[:end], words[end:]
    if program[:1] == ["--"]:
        return flags, program
    target_length = 2 if program[:1] == ["-m"] else 1
    target, rest = program[:target_length], program[target_length:]
    is_notebook = bool(target) and target[0].lower().endswith(".ipynb")
    has_time = any(word.partition("=")[0] == "--time" for word in flags)
    if has_time and not is_notebook:
        arguments = rest[1:] if rest[:1] == ["--"] else rest
        return flags, target + arguments
    separator = program.index("--") if "--" in program else len(program)
    return flags + program[target_length:separator], target + program[separator + 1 :]


def _run_batch_command(args: argparse.Namespace, program: list[str]) -> int:
    from ezpz_nb.cli import batch_commands

    if args.command == "jobs":
        return batch_commands.jobs(args)
    if args.command == "cancel":
        return batch_commands.cancel(args)
    if program in _EMPTY_PROGRAMS:
        raise UsageError("Nothing to submit: name a notebook or a script, as in ezpz-nb submit train.ipynb.")
    if not program[0].lower().endswith(".ipynb"):
        return batch_commands.submit(args, _resolve_program(program))
    if program[1:]:
        raise UsageError("A notebook takes no arguments: give its parameters as --set NAME=VALUE.")
    return batch_commands.submit(args, program)


def _end_of_flags(words: Sequence[str]) -> int:
    """Return the index of the program's first word. The words from there on belong to the program."""
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("--", "-m"):
        word = words[index]
        takes_no_value = word in ("--dry-run", "--wait", "-h", "--help")
        is_short_with_value = not word.startswith("--") and len(word) > 2  # such as -n2
        if takes_no_value or is_short_with_value or "=" in word:
            index += 1
        else:
            index += 2  # the next word is the flag's value
    return index


def _resolve_program(program: Sequence[str]) -> list[str]:
    """Check that the program exists, and return it in one of the forms that `launch` takes."""
    if list(program) in _EMPTY_PROGRAMS:
        raise UsageError(f"Nothing to launch: end the command with {_PROGRAM_FORMS}.")
    first, *rest = program
    if first == "-m":
        return list(program)
    if first == "--":
        first, *rest = rest
    elif first in ("python", "python3"):
        if rest and (rest[0] == "-m" or rest[0].endswith(".py")):
            return _resolve_program(rest)
        return ["--", sys.executable, *rest]
    elif first.endswith(".py") or (os.path.isfile(first) and not os.access(first, os.X_OK)):
        if not os.path.isfile(first):
            raise UsageError(f"There is no script {first}: check its path.")
        if first.endswith(".ipynb"):
            raise UsageError(
                f"{first} is a notebook: use `jupyter execute`, `ezpz-nb submit` for a job, "
                "or `ezpz-nb export` to make a script of it."
            )
        return list(program)
    # The search also covers this environment's programs, since it may not have been activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    found = shutil.which(first, path=path)
    if found is None:
        raise UsageError(f"There is no program {first}: give its path, and check that it is executable.")
    return ["--", os.path.abspath(found), *rest]


def _run_test(args: argparse.Namespace, flags: list[str]) -> int:
    command = ["-m", _TEST_MODULE]
    if args.help:
        print(args.help.format_help(), flush=True)
        os.execv(sys.executable, [sys.executable, *command, "--help"])
    test_flags = [flag for flag in flags if flag != "--"]
    return launch(LaunchOptions.from_args(args), [*command, *test_flags], args.dry_run)


def _run_doctor(args: argparse.Namespace) -> int:
    from ezpz_nb.job.doctor import FAIL, run_checks

    options = LaunchOptions.from_args(args)
    checks = run_checks(options, args.dry_run)
    if args.recovery and not args.dry_run:
        from ezpz_nb.session.drills import with_drills

        checks = with_drills(checks, options)
    exit_code = 0
    for check in checks:
        print(check, flush=True)
        if check.verdict == FAIL:
            exit_code = 1
    return exit_code


def _run_jobenv(args: argparse.Namespace) -> int:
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
