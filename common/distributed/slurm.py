"""The job step that `srun` describes in its variables."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's shell has such a number
_FIRST_PORT = 20000
_PORT_COUNT = 10000
_PORTS_BETWEEN_STEPS = 101  # so that a job's next step does not meet the next job
_HOST_PATTERN = re.compile(r"(?:[^,[]|\[[^]]*])+")  # up to a comma that is outside brackets


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def is_step(environment: Mapping[str, str]) -> bool:
    """Return whether srun started this command on each node, which Slurm calls a job step.

    A batch script and an interactive shell have Slurm's variables too, but are no such step.
    """
    # `srun --pty bash` sets SLURM_PTY_PORT. Steps that are started from that shell inherit the
    # variable, but not its terminal.
    is_shell = "SLURM_PTY_PORT" in environment and _has_terminal()
    if is_shell or int(environment.get("SLURM_STEP_ID", 0)) >= _FIRST_SPECIAL_STEP:
        return False
    has_step = "SLURM_STEP_NUM_NODES" in environment or "SLURM_STEP_NODELIST" in environment
    # A batch script runs only on node 0, so a command on any other node was started by srun.
    return has_step or environment.get("SLURM_NODEID", "0") != "0"


def count_nodes(environment: Mapping[str, str]) -> int:
    if not is_step(environment):
        return 1
    return int(environment.get("SLURM_STEP_NUM_NODES") or environment.get("SLURM_NNODES") or 1)


def list_hosts(environment: Mapping[str, str]) -> list[str]:
    """Return the step's machines in order: gpu[03-04,09],x is gpu03, gpu04, gpu09 and x."""
    listed = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "")
    hosts = []
    for pattern in _HOST_PATTERN.findall(listed):
        hosts += _expand_brackets(pattern)
    return hosts


def _expand_brackets(pattern: str) -> list[str]:
    """Return the names that a pattern such as rack[1-2]gpu[03,09] stands for."""
    match = re.fullmatch(r"([^[]*)\[([^]]*)](.*)", pattern)
    if not match:
        return [pattern]
    prefix, spans, rest = match.groups()
    names = []
    for span in spans.split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            # Keep the leading zeros of a span such as 03-09, and expand any later brackets.
            names += _expand_brackets(prefix + str(number).zfill(len(first)) + rest)
    return names


def choose_port(environment: Mapping[str, str]) -> int:
    """Return a port for the rendezvous that all nodes agree on, and other steps hardly share."""
    job = int(environment.get("SLURM_JOB_ID", 0))
    step = int(environment.get("SLURM_STEP_ID", 0))
    return _FIRST_PORT + (job + _PORTS_BETWEEN_STEPS * step) % _PORT_COUNT


def count_tasks_per_node(environment: Mapping[str, str]) -> int:
    """Return the most tasks on any node. Slurm writes 4 on two nodes and 3 on one as 4(x2),3."""
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE", "1") if is_step(environment) else "1"
    return max(int(count.partition("(")[0]) for count in counts.split(","))


def format_srun_line(environment: Mapping[str, str], command: Sequence[str]) -> str:
    """Return the srun line to use instead of one that starts several tasks on each node.

    It starts one task on each node, with the cores and GPUs of all the present ones, and has
    `command` start as many processes by --nproc.
    """
    nodes = count_nodes(environment)
    tasks = count_tasks_per_node(environment)
    cores = tasks * int(environment.get("SLURM_CPUS_PER_TASK", 1))
    words = ["srun", "--nodes", nodes, "--ntasks", nodes]
    words += ["--ntasks-per-node", 1, "--cpus-per-task", cores]
    if any(name.startswith(("SLURM_GPUS", "SLURM_STEP_GPUS")) for name in environment):
        words += ["--gpus-per-node", tasks]
    return shlex.join(map(str, [*words, *command, "--nproc", tasks]))
