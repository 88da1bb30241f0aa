"""The launcher that TensorFlow lacks: machines exchange addresses, then each starts its ranks.

spawn.py ADDRESS NPROC NNODES NODE_RANK MASTER COMMAND...    `command` gives that line.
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


def command(address: str, cluster: Any, rank: Sequence[str]) -> list[str]:
    """Return the launcher's line for the supervisor. `rank` is a script and its arguments."""
    place = (address, cluster.nproc, cluster.nnodes, cluster.node_rank, cluster.master or "")
    return [sys.executable, "-I", __file__, *map(str, place), sys.executable, *rank]


def _free_addresses(host: str, count: int) -> list[str]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [f"{host}:{probe.getsockname()[1]}" for probe in held]


def _send(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(1 << 20))


def _gather(master: tuple[str, int], own: list[str], nnodes: int) -> list[list[str]]:
    nodes, connections = {0: own}, []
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


def _report(master: tuple[str, int], own: list[str], node_rank: int) -> list[list[str]]:
    while True:  # until the supervisor's time limit
        with socket.socket() as connection:
            if connection.connect_ex(master) == 0:
                _send(connection, [node_rank, own])
                return list(_receive(connection))
        time.sleep(0.2)


def main(host: str, nproc: int, nnodes: int, node_rank: int, master: str, *words: str) -> None:
    nodes = [_free_addresses(host, nproc)]
    if nnodes > 1:
        place = (master.partition(":")[0], int(master.partition(":")[2]))
        try:
            own = nodes[0]
            nodes = _report(place, own, node_rank) if node_rank else _gather(place, own, nnodes)
        except (OSError, TypeError, ValueError) as error:
            sys.exit(f"The machines could not meet at {master}: {error}")
    workers = [address for node in nodes for address in node]
    first, ranks = sum(map(len, nodes[:node_rank])), []
    for local_rank in range(nproc):
        task = {"type": "worker", "index": first + local_rank}
        variables = {"RANK": task["index"], "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": nproc}
        variables["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        ranks.append(subprocess.Popen(words, env=environment))
    statuses = [rank.wait() for rank in ranks]
    sys.exit(int(any(statuses)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), *sys.argv[5:])
