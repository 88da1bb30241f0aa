"""The launcher that TensorFlow lacks: machines exchange addresses, then each starts its workers.

    spawn.py HOST NPROC NNODES NODE_RANK MASTER WORKER_COMMAND...

`build_command` gives that line. Each machine (node) finds a free port for each of its workers and
sends those addresses to node 0, which listens at MASTER and answers with the addresses of all.
From them, each worker gets its TF_CONFIG. As a script, this uses the standard library alone.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

_MAX_MESSAGE_BYTES = 1 << 20
_RETRY_SECONDS = 0.2


def build_command(host: str, cluster: Any, script_and_arguments: Sequence[str]) -> list[str]:
    """Return the command that runs a Python script in each worker of the machine `host`."""
    layout = [str(cluster.nproc), str(cluster.nnodes), str(cluster.node_rank)]
    launcher = [sys.executable, "-I", __file__, host, *layout, cluster.master or ""]
    return [*launcher, sys.executable, *script_and_arguments]


def _find_free_addresses(host: str, count: int) -> list[str]:
    """Return `count` addresses HOST:PORT with different free ports.

    Each port is held open until all are found, so that the system cannot give one out twice.
    """
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [f"{host}:{server.getsockname()[1]}" for server in servers]


def _send_json(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive_json(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(_MAX_MESSAGE_BYTES))


def _exchange_as_master(
    master: tuple[str, int], local_addresses: list[str], nnodes: int
) -> list[list[str]]:
    """Wait for every other node's addresses, then send all of them to each, and return them."""
    received = {0: local_addresses}
    connections = []
    with socket.create_server(master) as server:
        while len(received) < nnodes:
            connection, _ = server.accept()
            connections.append(connection)
            node_rank, addresses = _receive_json(connection)
            if node_rank in received or node_rank >= nnodes:
                sys.exit(f"--node-rank {node_rank} came twice, or with another --nnodes.")
            received[node_rank] = addresses
    addresses_by_node = [received[node_rank] for node_rank in range(nnodes)]
    for connection in connections:
        _send_json(connection, addresses_by_node)
    return addresses_by_node


def _exchange_as_client(
    master: tuple[str, int], local_addresses: list[str], node_rank: int
) -> list[list[str]]:
    """Send this node's addresses to node 0 once it listens, and return those of all nodes."""
    while True:  # until the supervisor's time limit
        with socket.socket() as connection:
            if connection.connect_ex(master) == 0:
                _send_json(connection, [node_rank, local_addresses])
                return list(_receive_json(connection))
        time.sleep(_RETRY_SECONDS)


def _exchange_addresses(
    master: str, local_addresses: list[str], nnodes: int, node_rank: int
) -> list[list[str]]:
    """Return the workers' addresses of each node, in the order of the nodes' ranks."""
    if nnodes == 1:
        return [local_addresses]
    master_host, _, master_port = master.partition(":")
    master_address = (master_host, int(master_port))
    try:
        if node_rank == 0:
            return _exchange_as_master(master_address, local_addresses, nnodes)
        return _exchange_as_client(master_address, local_addresses, node_rank)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"The machines could not meet at {master}: {error}")


def main(
    host: str, nproc: int, nnodes: int, node_rank: int, master: str, *worker_command: str
) -> None:
    """Start this node's workers, and exit with 1 if any of them fails.

    The arguments are those of the command line in this module's docstring.
    """
    local_addresses = _find_free_addresses(host, nproc)
    addresses_by_node = _exchange_addresses(master, local_addresses, nnodes, node_rank)
    all_addresses = [address for addresses in addresses_by_node for address in addresses]
    first_rank = sum(len(addresses) for addresses in addresses_by_node[:node_rank])

    workers = []
    for local_rank in range(nproc):
        rank = first_rank + local_rank
        tf_config = {
            "cluster": {"worker": all_addresses},
            "task": {"type": "worker", "index": rank},
        }
        environment = {
            **os.environ,
            "RANK": str(rank),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(nproc),
            "TF_CONFIG": json.dumps(tf_config),
        }
        workers.append(subprocess.Popen(worker_command, env=environment))
    statuses = [worker.wait() for worker in workers]
    sys.exit(1 if any(statuses) else 0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), *sys.argv[5:])
