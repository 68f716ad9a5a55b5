"""A context manager that runs a two-node Slurm cluster on loopback, with its own munge key."""

import contextlib
import getpass
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# Ranks connect to a node by its name, so each name is an address on loopback.
NODES = ("127.0.0.2", "127.0.0.3")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _configuration(folder: Path) -> str:
    nodes = (
        f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=4"
        for name in NODES
    )
    settings = {
        "ClusterName": "check",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={folder}/munge.socket",
        "SlurmUser": getpass.getuser(),
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd-%n.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "JobAcctGatherType": "jobacct_gather/none",
        "PartitionName": f"all Nodes={','.join(NODES)} Default=YES State=UP OverSubscribe=FORCE:2",
    }
    return "\n".join([*nodes, *(f"{key}={value}" for key, value in settings.items()), ""])


def _wait_for(ready: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + 60
    while not ready():
        if time.monotonic() > deadline:
            raise RuntimeError(f"Slurm did not start:\n{log.read_text()[-3000:]}")
        time.sleep(0.2)


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the environment variables that point srun and sbatch at the cluster."""
    key, log, configuration = folder / "munge.key", folder / "log", folder / "slurm.conf"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    configuration.write_text(_configuration(folder))
    # slurmd always loads one of its two cgroup plugins. The v2 plugin creates a cgroup at startup.
    # The v1 plugin creates one only if another plugin asks, and no such plugin is configured.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
    env = {**os.environ, "SLURM_CONF": str(configuration)}
    with contextlib.ExitStack() as running:
        output = running.enter_context(log.open("w"))

        def start(*command: str) -> None:
            daemon = subprocess.Popen(command, env=env, stdout=output, stderr=output, cwd=folder)
            running.enter_context(daemon)
            running.callback(daemon.terminate)

        def idle() -> bool:
            command = ["sinfo", "--noheader", "--format=%t"]
            return subprocess.run(command, env=env, capture_output=True).stdout == b"idle\n"

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        _wait_for((folder / "munge.socket").exists, log)
        start("slurmctld", "-D")
        for name in NODES:
            start("slurmd", "-D", "-N", name)
        _wait_for(idle, log)
        yield {"SLURM_CONF": str(configuration)}
