"""Runs `hwcfg check --bench` under torchrun on four nodes, each a network namespace.

Usage: python scripts/network_check.py [throttled] [even] [unshaped] [dead]
It needs Linux, root, iproute2 and torch. The namespaces reach only each other, and are deleted at
the end. As in a cluster, the ranks use one network for the store and another for the all-reduces.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

NODES = 4
HUB = f"hwcfg{os.getpid()}"
LINK_FINDINGS = ("slow-", "dead-link", "collective", "rank-silent", "exchange-failed")


class Case(NamedTuple):
    """One network to test.

    Attributes:
        mbits: Each node's link rate in Mbit/s. None is unlimited, and 0 is a cut cable.
        expected: The id and the ranks of each finding about links that the check must report.
        timeout: The check's --timeout.
    """

    mbits: tuple[int | None, ...]
    expected: list[tuple[str, list[int]]]
    timeout: int = 120


CASES = {
    "throttled": Case((800, 800, 80, 800), [("slow-link", [2])]),
    "even": Case((800,) * NODES, []),
    "unshaped": Case((None,) * NODES, []),
    "dead": Case((800, 0, 800, 800), [("dead-link", [1])], timeout=30),
}


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def cluster(mbits: tuple[int | None, ...]) -> Iterator[list[str]]:
    """Creates the nodes' namespaces. Node N is 10.0.0.N+1 on `control`, 10.0.1.N+1 on `data`."""
    nodes = [f"{HUB}-{number}" for number in range(NODES)]
    with contextlib.ExitStack() as cleanup:
        for name in (HUB, *nodes):
            run(f"ip netns add {name}")
            cleanup.callback(run, f"ip netns delete {name}")
            run(f"ip -n {name} link set lo up")
        for subnet, network in enumerate(("control", "data")):
            run(f"ip -n {HUB} link add {network} up type bridge")
            for number, node in enumerate(nodes):
                port = f"{network}{number}"
                run(f"ip -n {HUB} link add {port} type veth peer name {network} netns {node}")
                run(f"ip -n {HUB} link set {port} master {network} up")
                run(f"ip -n {node} address add 10.0.{subnet}.{number + 1}/24 dev {network}")
                run(f"ip -n {node} link set {network} up")
        for number, (node, rate) in enumerate(zip(nodes, mbits, strict=True)):
            if rate == 0:
                run(f"ip -n {HUB} link set data{number} nomaster")
            for name, device in ((node, "data"), (HUB, f"data{number}")) if rate else ():
                limit = f"tbf rate {rate}mbit burst 256kb latency 100ms"
                run(f"tc -n {name} qdisc add dev {device} root {limit}")
        yield nodes


def check(case: Case) -> tuple[dict[str, Any], list[int]]:
    """Returns rank 0's result, and the exit status of each node's torchrun."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "data", "CUDA_VISIBLE_DEVICES": ""}
    with (
        cluster(case.mbits) as nodes,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as log,
        contextlib.ExitStack() as cleanup,
    ):
        agents = []
        for number, node in enumerate(nodes):
            command = ["ip", "netns", "exec", node, sys.executable, "-m", "torch.distributed.run"]
            command += f"--nnodes {NODES} --node-rank {number} --master-addr 10.0.0.1".split()
            command += f"-m hwcfg check --bench --json --timeout {case.timeout}".split()
            agent = subprocess.Popen(command, env=env, stdout=output, stderr=log)
            cleanup.enter_context(agent)
            cleanup.callback(agent.terminate)
            agents.append(agent)
        statuses = [agent.wait(timeout=900) for agent in agents]
        output.seek(0)
        log.seek(0)
        if not (text := output.read()):
            raise SystemExit(f"the check printed nothing:\n{log.read().decode()[-4000:]}")
    return json.loads(text), statuses


def main(names: list[str]) -> int:
    if unknown := set(names) - set(CASES):
        raise SystemExit(f"no such case: {', '.join(unknown)}; choose from {', '.join(CASES)}")
    failures = 0
    for name in names or CASES:
        case = CASES[name]
        result, statuses = check(case)
        about_links = [f for f in result["findings"] if f["id"].startswith(LINK_FINDINGS)]
        passed = [(finding["id"], finding["ranks"]) for finding in about_links] == case.expected
        passed &= statuses == [int(not result["ok"])] * NODES
        passed &= not (case.expected and result["ok"])
        failures += not passed
        print(f"{name}, {case.mbits} Mbit/s: {'as expected' if passed else 'WRONG'}")
        print(f"  exit statuses: {statuses}")
        if collectives := result["collectives"]:
            pairs = [pair["bus_gbps"] for pair in collectives["pairs"]]
            print(f"  bus GB/s: all {collectives['all_reduce']['bus_gbps']}, pairs {pairs}")
        for finding in result["findings"]:
            print(f"  {finding['severity']} {finding['id']}: {finding['message']}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
