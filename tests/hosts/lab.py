"""A login host and two compute hosts, with real Slurm and sshd, in namespaces that have no route out.

No namespace has a name, so runs cannot collide. Each lasts as long as its first process, which waits on a
pipe from this one, so nothing is left even if the tests are killed.
"""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

ADDRESSES = {"login": "10.44.0.10", "n1": "10.44.0.11", "n2": "10.44.0.12"}
SECOND_NETWORK = "10.45.0."  # on eth1; the first is on eth0
DAEMONS = ("bash", "munged", "slurmctld", "slurmscriptd", "slurmd", "sshd")
TOOLS = ("ip", "unshare", "nsenter", "munged", "slurmctld", "slurmd", "srun", "sshd", "ssh", "ssh-keygen")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

SALLOC = ("salloc", "--quiet", "--nodes=2")
IN_A_STEP = ("srun", "--nodes=1", "--ntasks=1")  # as JupyterHub starts a server

SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
StateSaveLocation={root}/state
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/%n/slurmd.log
SlurmdSpoolDir={root}/%n/spool
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
TmpFS=/run
KillWait=15
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=bf_interval=1
ReturnToService=2
GresTypes=gpu
NodeName=n[1-2] CPUs=8 RealMemory=8000 Gres=gpu:3
PartitionName=all Nodes=ALL Default=YES State=UP
"""

# $1 is the lab's folder and $2 the host. It starts the daemons once its network is wired.
BOOT = """
hostname "$2"
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs none /dev/shm
mount --bind "$1/$2/hosts" /etc/hosts
mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
mount --bind "$1/ssh_config" /etc/ssh/ssh_config
mkdir /run/munge /run/sshd
echo unshared
read -r wired
mount -t sysfs none /sys
install -m 600 "$1/munge.key" /run/munge/key
munged --force --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
/usr/sbin/sshd -f "$1/sshd_config" -E "$1/$2/sshd.log"
if [ "$2" = login ]; then slurmctld; else slurmd; fi
echo booted
read -r never
"""


def why_unavailable():
    if os.environ.get("EZPZ_NB_TEST_HOSTS") != "1":
        return "set EZPZ_NB_TEST_HOSTS=1 to start the Slurm test hosts"
    if os.geteuid() != 0:
        return "the Slurm test hosts need root"
    return None


def wait_for(condition, what, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Not within {timeout} s: {what}"
        time.sleep(0.1)
    return result


class Lab:
    def __init__(self):
        missing = [tool for tool in TOOLS if not shutil.which(tool, path=SYSTEM_PATH)]
        assert not missing, f"No {missing}: install iproute2 slurm-wlm munge openssh-server openssh-client"
        self.root = Path(tempfile.mkdtemp(prefix="lab-"))  # short, for the sockets in Slurm's spool
        self.env = {"PATH": SYSTEM_PATH, "SLURM_CONF": str(self.root / "slurm.conf")}
        self.holders = {}
        self.pids = {}
        self.login_is_blocked = False

    def __enter__(self):
        try:
            self._write_configuration()
            self._start_switch()
            for host in ADDRESSES:
                self._boot(host)
            wait_for(lambda: self.run("login", "sinfo", "-ho", "%D %T").stdout == "2 idle\n", "idle nodes")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for holder in self.holders.values():
            holder.stdin.close()
        for holder in self.holders.values():
            holder.wait(30)
            holder.stdout.close()
        shutil.rmtree(self.root)

    def prefix(self, host, cwd=None):
        """Return the words that run a command on a host."""
        enter = ["nsenter", f"--target={self.pids[host]}", "--net", "--uts", "--ipc", "--mount", "--pid"]
        # The hosts share this machine's cores, which MPICH cannot know, so a waiting rank must sleep.
        variables = [f"SLURM_CONF={self.env['SLURM_CONF']}", "MPIR_CVAR_ENABLE_HEAVY_YIELD=1"]
        return [*enter, f"--wdns={cwd or self.root}", "env", *variables]

    def run(self, host, *command, cwd=None, env=None, timeout=90):
        return subprocess.run(
            [*self.prefix(host, cwd), *map(str, command)],
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def processes(self, host):
        """Return the live processes of a host, as this machine numbers them."""
        namespace = os.readlink(f"/proc/{self.pids[host]}/ns/pid")
        found = []
        for process in psutil.process_iter(["cmdline", "name"]):
            try:
                if process.info["cmdline"] and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                    found.append(process)
            except OSError:
                continue
        return found

    def strays(self):
        """Return what runs on the hosts besides their daemons."""
        everything = [process.info for host in ADDRESSES for process in self.processes(host)]
        return [info["cmdline"] for info in everything if info["name"] not in DAEMONS]

    def wait_until_idle(self, except_for=(), timeout=30):
        def left():
            lines = map(" ".join, self.strays())
            return [line for line in lines if not any(word in line for word in except_for)]

        try:
            wait_for(lambda: not left(), "idle hosts", timeout)
        except AssertionError:
            raise AssertionError(f"Still running: {left()}") from None

    def reset(self):
        for host, address in ADDRESSES.items():
            self.set_cable(host, plugged=True)
            self.set_own_address(host, address)
        self.block_login(False)
        self.cancel_jobs()

    def block_login(self, blocked):
        """Refuse the connections that compute hosts open to the login host, but for Slurm's own."""
        if blocked == self.login_is_blocked:
            return
        self.login_is_blocked, verb = blocked, "add" if blocked else "del"
        # A socket that is about to connect has no port of its own yet.
        rules = ["dport 6817 lookup main", "sport 1-65534 lookup main", "prohibit"]
        for host in ("n1", "n2"):
            for address in (ADDRESSES["login"], f"{SECOND_NETWORK}10"):
                lines = (
                    f"rule {verb} pref {n + 1} to {address} ipproto tcp {rule}"
                    for n, rule in enumerate(rules)
                )
                self._ip(host, *lines)

    def new_socket_path(self):
        return Path(tempfile.mkdtemp(dir=self.root), "socket")

    def set_cable(self, host, plugged):
        """An unplugged host answers nothing, as one that has lost power."""
        for network in (0, 1):
            bridge = f"master br{network}" if plugged else "nomaster"
            self._ip("switch", f"link set {host}-{network} {bridge}")

    def set_own_address(self, host, address):
        """Make a host's own name mean `address` on that host, or nothing."""
        known = {**ADDRESSES, host: address}
        lines = [f"{ip} {name}\n" for name, ip in known.items() if ip]
        (self.root / host / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def cancel_jobs(self):
        jobs = self.run("login", "squeue", "-ho", "%i").stdout.split()
        if jobs:
            self.run("login", "scancel", *jobs)
            wait_for(lambda: not self.run("login", "squeue", "-h").stdout, "an empty queue")

    def _write_configuration(self):
        root = self.root
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", root / key], check=True)
        files = {
            "slurm.conf": SLURM_CONF.format(root=root),
            "gres.conf": "".join(
                f"Name=gpu File=/dev/{stand_in}\n" for stand_in in ("zero", "full", "random")
            ),
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # unused, but slurmd cannot detect one here
            "munge.key": os.urandom(64).hex(),
            "nsswitch.conf": "".join(f"{table}: files\n" for table in ("passwd", "group", "shadow", "hosts")),
            "known_hosts": f"* {(root / 'host_key.pub').read_text()}",
            "ssh_config": f"BatchMode yes\nIdentitiesOnly yes\nIdentityFile {root}/user_key\n"
            f"UserKnownHostsFile {root}/known_hosts\nKexAlgorithms curve25519-sha256\n",
            "sshd_config": f"HostKey {root}/host_key\nAuthorizedKeysFile {root}/user_key.pub\n"
            "StrictModes no\nAuthenticationMethods publickey\nPidFile none\n",
        }
        for name, text in files.items():
            (root / name).write_text(text)
        (root / "state").mkdir()
        for host, address in ADDRESSES.items():
            (root / host / "spool").mkdir(parents=True)
            self.set_own_address(host, address)

    def _hold(self, name, namespaces, script):
        holder = self.holders[name] = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-ec", script, "lab", self.root, name],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert holder.stdout.readline() == "unshared\n", f"{name} could not have its own namespaces"
        return holder

    def _start_switch(self):
        self.pids["switch"] = self._hold("switch", ["--net"], "echo unshared; read -r never").pid
        self._ip("switch", "link add br0 up type bridge", "link add br1 up type bridge")

    def _boot(self, host):
        namespaces = ["--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc"]
        holder = self._hold(host, namespaces, BOOT)
        self.pids[host] = psutil.Process(holder.pid).children()[0].pid
        second = SECOND_NETWORK + ADDRESSES[host].rpartition(".")[2]
        for network, address in enumerate((ADDRESSES[host], second)):
            self._ip(
                "switch",
                f"link add {host}-{network} type veth peer name eth{network} netns {self.pids[host]}",
                f"link set {host}-{network} master br{network} up",
            )
            self._ip(
                host, f"addr add {address}/24 dev eth{network}", f"link set eth{network} up", "link set lo up"
            )
        print("wired", file=holder.stdin, flush=True)
        assert holder.stdout.readline() == "booted\n", f"{host} did not boot"

    def _ip(self, name, *commands):
        enter = ["nsenter", f"--target={self.pids[name]}", "--net"]
        subprocess.run(
            [*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, env=self.env, check=True
        )
