"""A real SLURM of two nodes with 8 stand-in GPUs each and no sacct, in a network namespace of its own. Needs root."""

import contextlib
import os
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

from conftest import wait_for

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=2
MessageTimeout=60
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MailProg=/bin/true
GresTypes=gpu
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
NodeName=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=16 RealMemory=512000 Gres=gpu:8
NodeName=node2 NodeAddr=127.0.0.1 Port=17002 CPUs=16 RealMemory=512000 Gres=gpu:8
PartitionName=gpu Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2 PreemptMode=OFF
"""
NODES = ("node1", "node2")


class Cluster:
    def __init__(self, home, holder):
        self.enter = ["nsenter", f"--net=/proc/{holder}/ns/net"]
        self.variables = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": str(home / "bin")}
        self.nodes = {}

    def start(self, *command, **options):
        return subprocess.Popen(
            [*self.enter, *map(str, command)], env=os.environ | self.variables, text=True, **options
        )

    def __call__(self, *command):
        return self.start(*command, stdout=subprocess.PIPE).communicate()[0].strip()

    def states(self, job):
        return self("squeue", "-h", "-r", "-t", "all", "-o", "%T", "--sort=i", "-j", job).split()

    def power_on(self, node):
        """A node's processes share a PID namespace, so that they can all be lost at once."""
        own = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # The shell is the namespace's init, and reaps the job steps that slurmd leaves to it.
        self.nodes[node] = self.start(*own, "bash", "-c", f"slurmd -D -N {node} & wait", stderr=subprocess.DEVNULL)

    def power_off(self, node):
        process = self.nodes.pop(node)
        process.kill()
        process.wait()

    def wait_until_idle(self):
        wait_for(lambda: self("sinfo", "-h", "-N", "-p", "gpu", "-o", "%T").split() == ["idle"] * len(NODES))


def _link_all_but_sacct(folder):
    for place in [*os.environ["PATH"].split(os.pathsep), "/usr/sbin", "/sbin"]:
        for program in Path(place).glob("*"):
            if program.name != "sacct":
                with contextlib.suppress(FileExistsError):
                    (folder / program.name).symlink_to(program.absolute())


@contextlib.contextmanager
def running_cluster():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        home, host = Path(name), socket.gethostname().partition(".")[0]
        home.chmod(0o755)
        for folder in ("state", "bin"):
            (home / folder).mkdir()
        for number in range(8):
            os.mknod(home / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host))
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
        _link_all_but_sacct(home / "bin")
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o400)

        def keep(process):
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        network = (
            "PATH=$PATH:/sbin; ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo up && exec sleep infinity"
        )
        holder = keep(subprocess.Popen(["unshare", "--net", "sh", "-c", network], stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"up\n"
        cluster = Cluster(home, holder.pid)
        files = [
            f"--{option}={home}/munge.{suffix}"
            for option, suffix in (
                ("socket", "socket"),
                ("key-file", "key"),
                ("pid-file", "pid"),
                ("seed-file", "seed"),
            )
        ]
        keep(cluster.start("munged", "--foreground", "--force", *files, stderr=subprocess.DEVNULL))
        wait_for((home / "munge.socket").exists)
        keep(cluster.start("slurmctld", "-D", stderr=subprocess.DEVNULL))
        for node in NODES:
            cluster.power_on(node)
            stack.callback(cluster.power_off, node)
        cluster.wait_until_idle()
        yield cluster
        cluster("scancel", "--user=root")
        wait_for(lambda: not cluster("squeue", "-h"))
