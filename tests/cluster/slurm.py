"""A real Slurm on two nodes. Each is a set of namespaces, which ends with its first process."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import psutil

from common.watchdog import die_with_parent
from tests.contract.driver import wait_until

NODES = {"node1": "192.0.2.1", "node2": "192.0.2.2"}  # reserved for examples
PROGRAMS = ("ip", "nsenter", "unshare", "munged", "slurmctld", "slurmd", "srun")

# The nodes claim the cores and cards of the manual's lines. No task touches the cards' files.
CONFIGURATION = """ClusterName=test
SlurmctldHost=node1({node1})
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdSpoolDir={home}/spool-%n
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
LaunchParameters=use_interactive_step
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node1 NodeAddr={node1} CPUs=64 Gres=gpu:8
NodeName=node2 NodeAddr={node2} CPUs=64 Gres=gpu:8
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, home):
        self.home, self.first_processes = home, {}
        self.environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf")}

    def run(self, *words, node="node1", cwd="/", status=0, variables=None):
        enter = ["nsenter", "--target", self.first_processes[node], "--net", "--uts", "--mount"]
        done = subprocess.run(
            [str(word) for word in (*enter, "--pid", "env", "--chdir", cwd, *words)],
            env=self.environment | (variables or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert status in (None, done.returncode), f"{words}\n{done.stdout}\n{done.stderr}"
        return done

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def is_idle(self):
        return self.run("sinfo", "-h", "-p", "normal", "-o", "%D %t").stdout == "2 idle\n"

    @contextmanager
    def node(self, name):
        apart = ("--net", "--uts", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
        reaper = ("bash", "-c", "echo; while :; do sleep 1000 & wait; done")
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "preexec_fn": die_with_parent,
        }
        with subprocess.Popen(["unshare", *apart, *reaper], **options) as holder:
            assert holder.stdout.readline(), holder.stderr.read()
            (first,) = psutil.Process(holder.pid).children()
            self.first_processes[name] = first.pid
            try:
                yield
            finally:
                first.kill()

    def connect(self):
        one, other = (["eth0", "netns", str(pid)] for pid in self.first_processes.values())
        subprocess.run(["ip", "link", "add", *one, "type", "veth", "peer", *other], check=True)
        for name, address in NODES.items():
            hosts = self.home / f"hosts-{name}"
            known = {"localhost": "127.0.0.1", **NODES, name: "127.0.1.1"}  # as Debian has it
            hosts.write_text("".join(f"{where} {host}\n" for host, where in known.items()))
            self.run("mount", "--bind", hosts, "/etc/hosts", node=name)
            self.run("hostname", name, node=name)
            self.run("ip", "address", "add", f"{address}/24", "dev", "eth0", node=name)
            for interface in ("lo", "eth0"):
                self.run("ip", "link", "set", interface, "up", node=name)

    def start_daemons(self):
        home = self.home
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, **NODES))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "gres.conf").write_text(f"Name=gpu File={home}/card[0-7]\n")
        for number in range(8):
            (home / f"card{number}").symlink_to("/dev/null")
        (home / "munge.key-file").touch(0o600)
        (home / "munge.key-file").write_bytes(os.urandom(128))
        files = ("socket", "key-file", "pid-file", "log-file", "seed-file")
        self.run("munged", "--force", *(f"--{name}={home}/munge.{name}" for name in files))
        self.run("slurmctld")
        for name in NODES:
            self.run("slurmd", node=name)
        wait_until(self.is_idle)


@contextmanager
def running(home):
    slurm = Slurm(home)
    with ExitStack() as stack:
        for name in NODES:
            stack.enter_context(slurm.node(name))
        slurm.connect()
        slurm.start_daemons()
        yield slurm
