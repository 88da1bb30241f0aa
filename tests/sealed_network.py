"""Runs a command with no way out, and records each name and address that it tries to reach.

    python sealed_network.py FOLDER COMMAND...

The command gets a network namespace, the empty home FOLDER/home, and none of the variables that
keep libraries quiet. Every address in the namespace leads to its loopback device, where this
program reads the packets, so it also sees what native code does.
"""

import ipaddress
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

# Opt-outs, the signs of a build server (on which onnxruntime is quiet), and ways round the watch.
REMOVED_VARIABLES = re.compile(
    r"(ORT|HF|XDG|GITHUB|GITLAB|JENKINS|BUILDKITE)_.*|.*TELEMETRY.*|DO_NOT_TRACK|NO_GCE_CHECK"
    r"|CI|TF_BUILD|.*_PROXY",
    re.IGNORECASE,
)
ALL_PROTOCOLS = 3
IPV4 = 0x0800
IPV6 = 0x86DD
DNS_PORT = 53
UDP_HEADER_BYTES = 8
DNS_HEADER_BYTES = 12
SEALED = "--sealed"


def wrapper(folder):
    """Return the words to put before a command."""
    return [sys.executable, "-I", __file__, str(folder)]


def attempts(folder):
    """Return the names and addresses that the commands run with this folder have tried."""
    lines = (folder / "attempts.jsonl").read_text().splitlines()
    return sorted({json.loads(line) for line in lines})


def home_files(folder):
    home = folder / "home"
    return sorted(str(path.relative_to(home)) for path in home.rglob("*") if path.is_file())


@cache
def why_unavailable():
    """Return why this user cannot seal a command on this machine, or None."""
    if missing := [name for name in ("unshare", "ip", "mount") if not find_program(name)]:
        return f"needs the programs {', '.join(missing)}"
    # Each privilege is tried on its own, so that a fault in this file is no reason to skip.
    steps = [
        [find_program("ip"), "link", "set", "lo", "up"],
        [find_program("mount"), "--bind", "/etc/hosts", "/etc/hosts"],
        [sys.executable, "-c", "import socket; socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)"],
    ]
    command = [*unshare(), "sh", "-c", " && ".join(map(shlex.join, steps))]
    done = subprocess.run(command, capture_output=True, text=True)
    return f"cannot make a network namespace: {done.stderr.strip()}" if done.returncode else None


def find_program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def unshare():
    as_user = ["--map-root-user"] if os.geteuid() else []
    return [find_program("unshare"), *as_user, "--net", "--mount"]


def route_everything_to_loopback():
    ip = find_program("ip")
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    route = ["route", "add", "local", "default", "dev", "lo"]
    subprocess.run([ip, "-4", *route], check=True)
    if Path("/proc/net/if_inet6").exists() and Path("/proc/net/if_inet6").read_text():
        subprocess.run([ip, "-6", *route], check=True)


def resolve_names_on_loopback(folder):
    """Turn each look-up into a packet. A resolver's Unix socket would lead out unseen."""
    mount = find_program("mount")
    files = {
        "nsswitch.conf": "hosts: files dns\n",
        "resolv.conf": "nameserver 127.0.0.1\n",
        "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n",
    }
    for name, text in files.items():
        if Path("/etc", name).exists():
            (folder / name).write_text(text)
            subprocess.run([mount, "--bind", folder / name, f"/etc/{name}"], check=True)
    if Path("/var/run/nscd").is_dir():
        subprocess.run([mount, "-t", "tmpfs", "none", "/var/run/nscd"], check=True)


def read_question(message):
    """Return the name that a DNS query asks for."""
    labels = []
    rest = message[DNS_HEADER_BYTES:]
    while rest and (length := rest[0]):
        labels.append(rest[1 : 1 + length].decode(errors="replace"))
        rest = rest[1 + length :]
    return ".".join(labels)


def read_target(packet, kind):
    """Return the name or outside address that a packet is after, or None."""
    if kind == IPV4:
        protocol = packet[9]
        address = ipaddress.ip_address(packet[16:20])
        payload = packet[4 * (packet[0] & 0x0F) :]
    elif kind == IPV6:
        protocol = packet[6]
        address = ipaddress.ip_address(packet[24:40])
        payload = packet[40:]
    else:
        return None
    if not address.is_loopback:
        return str(address)
    if protocol == socket.IPPROTO_UDP and int.from_bytes(payload[2:4]) == DNS_PORT:
        return read_question(payload[UDP_HEADER_BYTES:])
    return None


def watch(folder, command):
    """Run the command, record its attempts, and return its exit status."""
    environment = {k: v for k, v in os.environ.items() if not REMOVED_VARIABLES.fullmatch(k)}
    environment["HOME"] = str(folder / "home")
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ALL_PROTOCOLS)) as packets,
        (folder / "attempts.jsonl").open("a") as record,
        subprocess.Popen(command, env=environment) as process,
    ):
        packets.settimeout(0.05)
        while True:
            has_ended = process.poll() is not None
            try:
                packet, (_, kind, *_) = packets.recvfrom(2048)
            except TimeoutError:
                if has_ended:
                    return process.returncode
                continue
            if target := read_target(packet, kind):
                print(json.dumps(target), file=record, flush=True)


def main(arguments):
    if arguments[0] != SEALED:
        command = [*unshare(), sys.executable, "-I", __file__, SEALED, *arguments]
        os.execv(command[0], command)
    folder = Path(arguments[1]).absolute()
    (folder / "home").mkdir(parents=True, exist_ok=True)
    route_everything_to_loopback()
    resolve_names_on_loopback(folder)
    return watch(folder, arguments[2:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
