"""Stand-ins for the commands of PBS and LSF, which refuse what those schedulers and ALCF's sites refuse.

The rules come from OpenPBS's source, IBM's manual and ALCF's user guides. Run as a program, this file is one
of the commands: `stand_in_scheduler.py FOLDER SITE COMMAND ARGUMENT...`. A job runs only when a test runs it.
"""

import getopt
import json
import re
import shlex
import sys
import time
from pathlib import Path

# For each queue: the least and the most chunks, the most minutes, and the most jobs of one user.
SITES = {
    "polaris": {
        "filesystems": {"home", "eagle"},
        "node": {"ncpus": 64, "ngpus": 4},
        "queues": {
            "debug": (1, 2, 60, 99),
            "debug-scaling": (1, 10, 60, 1),
            "prod": (10, 496, 1440, 99),
            "capacity": (1, 4, 10080, 2),
            "preemptable": (1, 10, 4320, 20),
        },
    },
    "aurora": {
        "filesystems": {"home", "flare"},
        "node": {"ncpus": 208, "ngpus": 6},
        "queues": {
            "debug": (1, 2, 60, 1),
            "debug-scaling": (2, 256, 60, 1),
            "prod": (256, 10624, 1440, 99),
            "capacity": (1, 16, 10080, 5),
        },
    },
    "sophia": {
        "filesystems": {"home", "eagle"},
        "node": {"ncpus": 256, "ngpus": 8},
        "default_queue": "by-gpu",
        "queues": {"by-gpu": (1, 8, 1440, 20), "by-node": (1, 8, 1440, 20)},
    },
    "plain": {
        "node": {"ncpus": 32, "ngpus": 4},
        "default_queue": "work",
        "queues": {"work": (1, 99, 9999, 99), "single": (1, 99, 9999, 1)},
    },
}
PBS = ("qsub", "qselect", "qstat", "qdel")
LSF = ("bsub", "bjobs", "bkill")
LEAVING_SECONDS = 0.6  # for which a deleted PBS job that ran stays in the state E


class Refusal(Exception):
    pass


class Server:
    """The jobs, as both the commands and the tests see them. Each is a JSON file."""

    def __init__(self, folder, site):
        self.folder = Path(folder)
        self.site = SITES[site]

    @classmethod
    def install(cls, login, site="plain", commands=PBS):
        folder = login.folder / "server"
        folder.mkdir()
        for name in commands:
            command = shlex.join([sys.executable, "-S", "-E", __file__, str(folder), site, name])
            login.program(name, f'exec {command} "$@"')
        return cls(folder, site)

    def jobs(self):
        jobs = {int(path.stem): json.loads(path.read_text()) for path in self.folder.glob("*.json")}
        for job in jobs.values():
            if job["state"] == "E" and time.time() > job["deleted_at"] + LEAVING_SECONDS:
                job["state"] = "F"
        return dict(sorted(jobs.items()))

    def change(self, job_id, **fields):
        number = int(str(job_id).partition(".")[0])
        unfinished = self.folder / f"{number}.new"
        unfinished.write_text(json.dumps({**self.jobs().get(number, {}), **fields}))
        unfinished.replace(self.folder / f"{number}.json")

    def start(self, job_id):
        self.change(job_id, state="R", stime=time.ctime(), comment="Job run at noon on (n1)")

    def add(self, **fields):
        number = len(self.jobs()) + 1
        self.change(number, **fields)
        return number

    def keep_no_history(self):
        (self.folder / "no-history").touch()

    # PBS

    def qsub(self):
        script = sys.stdin.read()
        flags = {}
        resources = {}
        for words in _directives(script, "#PBS"):
            for flag, value in getopt.getopt(words, "A:j:k:l:m:M:N:o:p:q:r:S:v:VW:")[0]:
                flags[flag] = value
                for resource in value.split(",") if flag == "-l" else ():
                    name, _, amount = resource.strip().partition("=")
                    resources.setdefault(name, amount)  # the first one wins
        if "-V" in flags:
            raise Refusal("-V would show the whole environment to every user")
        if "filesystems" in self.site:
            if "-A" not in flags:
                raise Refusal("Account_Name is required to be set.")
            if "filesystems" not in resources:
                raise Refusal("Resource: filesystems is required to be set.")
            if not set(resources["filesystems"].split(":")) <= self.site["filesystems"]:
                raise Refusal("Resource: filesystems is not valid.")
        queue = flags.get("-q") or self.site.get("default_queue")
        if queue not in self.site["queues"]:
            raise Refusal("Unknown queue" if queue else "No default queue specified")
        chunks, node = self._read_select(resources, queue)
        least, most, most_minutes, most_jobs = self.site["queues"][queue]
        hours, minutes, _ = map(int, resources["walltime"].split(":"))
        least_minutes = 5 if "filesystems" in self.site else 0
        if not (least <= chunks <= most and least_minutes <= 60 * hours + minutes <= most_minutes):
            raise Refusal("Job violates queue and/or server resource limits")
        if sum(job["queue"] == queue and job["state"] != "F" for job in self.jobs().values()) >= most_jobs:
            raise Refusal("would exceed queue generic's per-user limit")
        number = self.add(
            name=flags["-N"],
            state="Q",
            queue=queue,
            account=flags.get("-A"),
            resources=resources,
            nodes=1 if queue == "by-gpu" else chunks,
            node=node,
            script=script,
        )
        print(f"{number}.pbs")

    def _read_select(self, resources, queue):
        """Return the number of chunks, and what the job gets on each node."""
        count, *parts = resources["select"].split("+")[0].split(":")
        asked = dict(part.split("=") for part in parts)
        if queue == "by-gpu":
            if asked or count not in ("1", "2", "4", "8") or "scatter" in resources.get("place", ""):
                raise Refusal("by-gpu takes select=1, 2, 4 or 8, which are GPUs of one node")
            return int(count), {"ncpus": 32 * int(count), "ngpus": int(count)}
        node = dict(self.site["node"]) if "filesystems" in self.site else {"ncpus": 1, "ngpus": 0}
        node.update({name: int(asked[name]) for name in node if name in asked})
        if any(node[name] > most for name, most in self.site["node"].items()):
            raise Refusal("no node has that much, so the job could never run")
        return int(count), node

    def _visible(self, with_history):
        if with_history and (self.folder / "no-history").exists():
            raise Refusal("PBS is not configured to maintain job history")
        return {number: job for number, job in self.jobs().items() if with_history or job["state"] != "F"}

    def qselect(self, *words):
        flags = dict(getopt.getopt(words, "u:N:s:x")[0])
        for number, job in self._visible("-x" in flags).items():
            if job["name"] == flags["-N"]:
                print(f"{number}.pbs")

    def qstat(self, *words):
        flags, (job_id,) = getopt.getopt(words, "xfF:")
        job = self._visible("-x" in dict(flags)).get(int(job_id.partition(".")[0]))
        if job is None:
            raise Refusal(f"{job_id} Job has finished, use -x or -H to obtain historical job information")
        record = {"job_state": job["state"], "Resource_List": job["resources"]}
        shown = ("comment", "stime", "resources_used", "Exit_status")
        record.update({name: job[name] for name in shown if name in job})
        print(json.dumps({"Jobs": {job_id: record}}))

    def qdel(self, job_id, by="user@login"):
        """PBS's scheduler pre-empts a job in the same way, under the name Scheduler."""
        job = self.jobs()[int(job_id.partition(".")[0])]
        if job["state"] == "R":
            comment = f"{job['comment']} and terminated by {by}"
            self.change(job_id, state="E", deleted_at=time.time(), comment=comment, Exit_status=271)
        else:
            self.change(job_id, state="F")

    # LSF

    def bsub(self):
        script = sys.stdin.read()
        flags = {}
        requirements = []
        for words in _directives(script, "#BSUB"):
            for flag, value in re.findall(r"(?:^|\n)(-\w+)(?:\n([^-].*))?", "\n".join(words)):
                if flag == "-R":
                    requirements.append(value)
                elif flag in flags:
                    raise Refusal(f"{flag} is given twice, and the manual does not say which one counts")
                flags[flag] = value
        spans = re.findall(r"span\[(.*?)\]", " ".join(requirements))
        if len(spans) > 1:
            raise Refusal("Error in span section: it may be given only once")
        slots = int(flags["-n"])
        per_host = int(spans[0][len("ptile=") :]) if spans and spans[0].startswith("ptile=") else slots
        number = self.add(
            name=flags["-J"],
            state="Q",
            flags=flags,
            requirements=requirements,
            nodes=-(-slots // per_host),
            node={"ncpus": per_host},
            script=script,
        )
        print(f"Job <{number}> is submitted to queue <{flags.get('-q', 'normal')}>.")

    def bjobs(self, *words):
        name = words[words.index("-J") + 1] if "-J" in words else None
        for number, job in self.jobs().items():
            state = {"Q": "PEND", "R": "RUN", "F": "EXIT"}[job["state"]]
            left = job.get("time_left", "-")
            if name == job["name"]:
                return print(f"{number}|{state}|{left}|-|-")
            if name is None and words[-1] == str(number):
                return print(state, left)
        raise Refusal("Job is not found")

    def bkill(self, job_id):
        self.change(job_id, state="F")


def _directives(script, prefix):
    """Yield the words of each directive. Those after the first command do not count."""
    for line in script.splitlines():
        if line.startswith(prefix):
            yield shlex.split(line)[1:]
        elif line.strip() and not line.startswith("#"):
            return


if __name__ == "__main__":
    folder, site, command, *arguments = sys.argv[1:]
    try:
        getattr(Server(folder, site), command)(*arguments)
    except (Refusal, getopt.GetoptError) as refusal:
        sys.exit(f"{command}: {refusal}")
