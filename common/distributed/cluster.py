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

_MAX_PORT = 65535
_DISCARD_PORT = 9


@dataclass(frozen=True)
class Cluster:
    nproc: int  # on each machine
    nnodes: int
    node_rank: int
    master: str | None  # HOST:PORT, for several machines

    @property
    def size(self) -> int:
        return self.nproc * self.nnodes


def find_cluster(config: RunConfig, environment: Mapping[str, str] = os.environ) -> Cluster:
    """Return the cluster that the launch flags and Slurm's variables describe.

    A flag that is not given is None, and Slurm's value then counts. The master is the HOST:PORT of
    machine 0, at which the ranks meet.
    """
    if config.nnodes != 1:
        _require_one_task_per_node(config, environment)
    nnodes = config.nnodes or slurm.count_nodes(environment)
    if nnodes == 1:
        if config.master or config.node_rank:
            raise UsageError("--master and --node-rank need --nnodes 2 or more.")
        return Cluster(config.nproc, nnodes=1, node_rank=0, master=None)

    node_rank = config.node_rank
    if node_rank is None and "SLURM_NODEID" in environment:
        node_rank = int(environment["SLURM_NODEID"])
    if node_rank is None or node_rank >= nnodes:
        raise UsageError(f"--nnodes {nnodes} needs a --node-rank from 0 to {nnodes - 1}.")

    hosts = slurm.list_hosts(environment)
    master = config.master
    if master is None and hosts:
        master = f"{hosts[0]}:{slurm.choose_port(environment)}"
    match = re.fullmatch(r"([^:]+):(\d+)", master or "")
    if not match or not 0 < int(match[2]) <= _MAX_PORT:
        raise UsageError(f"--nnodes {nnodes} needs --master HOST:PORT, an address of node 0.")
    master_host, port = match.groups()
    peers = [host for host in hosts if host != master_host]
    address = _find_reachable_address(master_host, peers)
    return Cluster(config.nproc, nnodes, node_rank, f"{address}:{port}")


def _require_one_task_per_node(config: RunConfig, environment: Mapping[str, str]) -> None:
    """Refuse an srun that starts the app several times on a node, and show the right line."""
    tasks = slurm.count_tasks_per_node(environment)
    if tasks > 1:
        line = slurm.format_srun_line(environment, config.command)
        raise UsageError(
            f"srun started {tasks} tasks on a node, and the app starts a node's ranks itself. "
            f"(For runs that are independent, pass --nnodes 1.) Use:\n{line}"
        )


def _resolve_host(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"the host {host} is unknown. Give node 0's address as --master ADDRESS:PORT."
        ) from error


def _find_reachable_address(master: str, peers: Sequence[str]) -> str:
    """Return the address at which other machines reach the host `master`.

    Debian maps a machine's own name to loopback, which is of no use to others. The master then
    takes its address on the route to one of its `peers`, the job's other hosts.
    """
    address = _resolve_host(master)
    # Whoever gives an IP address or "localhost" means it, even if it is loopback.
    is_meant_literally = master in (address, "localhost")
    if is_meant_literally or not ipaddress.ip_address(address).is_loopback:
        return address
    if not peers:
        raise UsageError(
            f"{master} is {address} here, which no other machine can reach. "
            "Give node 0's address as --master ADDRESS:PORT."
        )
    address_towards_peer, _ = find_route(_resolve_host(peers[0]))
    return address_towards_peer


def find_route(master: str | None) -> tuple[str, str]:
    """Return this machine's address and network interface on the route to the master.

    `master` is HOST or HOST:PORT. Without one, the result is the loopback interface.
    """
    import psutil

    address = "127.0.0.1"
    if master:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master.partition(":")[0], _DISCARD_PORT))  # this sends nothing
            address = probe.getsockname()[0]
    interfaces = (
        name
        for name, entries in psutil.net_if_addrs().items()
        if address in [entry.address for entry in entries]
    )
    return address, next(interfaces)
