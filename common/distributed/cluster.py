"""How many ranks there are, and the addresses at which they rendezvous."""

import ipaddress
import os
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.distributed import slurm
from common.errors import UsageError
from common.protocols import RunConfig


@dataclass(frozen=True)
class Cluster:
    nproc: int
    nnodes: int
    node_rank: int
    master: str | None  # HOST:PORT, for several machines

    @property
    def size(self) -> int:
        return self.nproc * self.nnodes


def find_cluster(config: RunConfig, environment: Mapping[str, str] = os.environ) -> Cluster:
    """Return the cluster that the launch flags and Slurm's variables describe."""
    if config.nnodes != 1 and (tasks := slurm.tasks_per_node(environment)) > 1:
        line = slurm.one_task_per_node(environment, config.command)
        raise UsageError(
            f"srun started {tasks} tasks on a node, and the app starts a node's ranks itself. "
            f"(For runs that are independent, pass --nnodes 1.) Use:\n{line}"
        )
    nnodes = config.nnodes or slurm.node_count(environment)
    node_rank, master, hosts = config.node_rank, config.master, slurm.list_hosts(environment)
    if nnodes == 1:
        if master or node_rank:
            raise UsageError("--master and --node-rank need --nnodes 2 or more.")
        return Cluster(config.nproc, 1, 0, None)
    if node_rank is None and "SLURM_NODEID" in environment:
        node_rank = int(environment["SLURM_NODEID"])
    if node_rank is None or node_rank >= nnodes:
        raise UsageError(f"--nnodes {nnodes} needs a --node-rank from 0 to {nnodes - 1}.")
    if master is None and hosts:
        master = f"{hosts[0]}:{slurm.port(environment)}"
    parts = re.fullmatch(r"([^:]+):(\d+)", master or "")
    if not parts or not 0 < int(parts[2]) < 65536:
        raise UsageError(f"--nnodes {nnodes} needs --master HOST:PORT, an address of node 0.")
    peers = [host for host in hosts if host != parts[1]]
    return Cluster(config.nproc, nnodes, node_rank, f"{_reachable(parts[1], peers)}:{parts[2]}")


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"the host {host} is unknown. Give node 0's address as --master ADDRESS:PORT."
        ) from error


def _reachable(master: str, peers: Sequence[str]) -> str:
    """The master's address for other machines. Debian maps a machine's own name to loopback."""
    address = _resolve(master)
    if master in (address, "localhost") or not ipaddress.ip_address(address).is_loopback:
        return address
    if not peers:
        raise UsageError(
            f"{master} is {address} here, which no other machine can reach. "
            "Give node 0's address as --master ADDRESS:PORT."
        )
    return find_route(_resolve(peers[0]))[0]


def find_route(master: str | None) -> tuple[str, str]:
    """Return this machine's address and network interface on the route to the master."""
    import psutil

    address = "127.0.0.1"
    if master:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master.partition(":")[0], 9))  # chooses a route and sends nothing
            address = probe.getsockname()[0]
    cards = psutil.net_if_addrs().items()
    return address, next(name for name, held in cards if any(a.address == address for a in held))
