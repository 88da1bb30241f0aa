"""The launcher that TensorFlow lacks: machines exchange addresses, then each starts its ranks.

spawn.py ADDRESS NPROC NNODES NODE_RANK MASTER COMMAND...    `build_command` gives that line.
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


def build_command(address: str, cluster: Any, rank: Sequence[str]) -> list[str]:
    """Return the command line that runs this launcher on a machine with that `address`.

    `rank` is the script and the arguments that each rank is to run.
    """
    place = (address, cluster.nproc, cluster.nnodes, cluster.node_rank, cluster.master or "")
    return [sys.executable, "-I", __file__, *map(str, place), sys.executable, *rank]


def _find_free_addresses(host: str, count: int) -> list[str]:
    """Return HOST:PORT of `count` free ports. They are held together, so that they differ."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [f"{host}:{probe.getsockname()[1]}" for probe in held]


def _send(connection: socket.socket, message: Any) -> None:
    """Send a message as one line of JSON."""
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(_MAX_MESSAGE_BYTES))


def _gather(master: tuple[str, int], local: list[str], nnodes: int) -> list[list[str]]:
    """On the first machine: collect each machine's addresses, send all to each, and return them.

    `master` is the host and port to listen on, and `local` has the addresses of this machine's
    ranks.
    """
    nodes = {0: local}
    connections = []
    with socket.create_server(master) as server:
        while len(nodes) < nnodes:
            connections.append(server.accept()[0])
            node_rank, addresses = _receive(connections[-1])
            if node_rank in nodes or node_rank >= nnodes:
                sys.exit(f"--node-rank {node_rank} came twice, or with another --nnodes.")
            nodes[node_rank] = addresses
    everyone = [nodes[node_rank] for node_rank in range(nnodes)]
    for connection in connections:
        _send(connection, everyone)
    return everyone


def _report(master: tuple[str, int], local: list[str], node_rank: int) -> list[list[str]]:
    """Send this machine's addresses, `local`, to the first machine; return those of all."""
    while True:  # until the supervisor's time limit
        with socket.socket() as connection:
            if connection.connect_ex(master) == 0:
                _send(connection, [node_rank, local])
                return list(_receive(connection))
        time.sleep(_RETRY_SECONDS)


def main(host: str, nproc: int, nnodes: int, node_rank: int, master: str, *words: str) -> None:
    """Start the command `words` as each of this machine's ranks; exit with 1 if any fails."""
    local = _find_free_addresses(host, nproc)
    nodes = [local]
    if nnodes > 1:
        master_host, _, master_port = master.partition(":")
        master_address = (master_host, int(master_port))
        try:
            if node_rank == 0:
                nodes = _gather(master_address, local, nnodes)
            else:
                nodes = _report(master_address, local, node_rank)
        except (OSError, TypeError, ValueError) as error:
            sys.exit(f"The machines could not meet at {master}: {error}")
    workers = [address for node in nodes for address in node]
    first_rank = sum(len(node) for node in nodes[:node_rank])
    processes = []
    for local_rank in range(nproc):
        rank = first_rank + local_rank
        tf_config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}}
        environment = os.environ | {
            "RANK": str(rank),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(nproc),
            "TF_CONFIG": json.dumps(tf_config),
        }
        processes.append(subprocess.Popen(words, env=environment))
    statuses = [process.wait() for process in processes]
    sys.exit(1 if any(statuses) else 0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), *sys.argv[5:])
