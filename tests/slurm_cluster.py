"""A real one-node SLURM with 8 stand-in GPUs, in a network namespace of its own. It needs root."""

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
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=2
MailProg=/bin/true
GresTypes=gpu
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:8
PartitionName=gpu Nodes=ALL Default=YES State=UP
"""
# sacct needs an accounting database; squeue knows the same while the test lasts.
SACCT = "#!/bin/sh\necho 'JobID|State|NodeList'\nsqueue -h -r -t all -o '%i|%T|%N'\n"


class Cluster:
    def __init__(self, home, holder):
        self.enter = ["nsenter", f"--net=/proc/{holder}/ns/net"]
        self.variables = {
            "SLURM_CONF": str(home / "slurm.conf"),
            "PATH": f"{home}/bin:{os.environ['PATH']}:/usr/sbin:/sbin",
        }

    def start(self, *command, **options):
        return subprocess.Popen(
            [*self.enter, *map(str, command)], env=os.environ | self.variables, text=True, **options
        )

    def __call__(self, *command):
        return self.start(*command, stdout=subprocess.PIPE).communicate()[0].strip()

    def states(self, job):
        return self("squeue", "-h", "-r", "-t", "all", "-o", "%T", "--sort=i", "-j", job).split()


@contextlib.contextmanager
def running_cluster():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        home, host = Path(name), socket.gethostname().partition(".")[0]
        home.chmod(0o755)
        for folder in ("state", "spool", "bin"):
            (home / folder).mkdir()
        for number in range(8):
            os.mknod(home / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host))
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
        (home / "bin/sacct").write_text(SACCT)
        (home / "bin/sacct").chmod(0o755)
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
        for daemon in ("slurmctld", "slurmd"):
            keep(cluster.start(daemon, "-D", stderr=subprocess.DEVNULL))
        wait_for(lambda: cluster("sinfo", "-h", "-o", "%T") == "idle")
        yield cluster
        cluster("scancel", "--user=root")
        wait_for(lambda: not cluster("squeue", "-h"))
