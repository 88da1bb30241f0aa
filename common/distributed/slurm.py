"""The job step that `srun` describes in its variables."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's shell has such a number


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def is_step(environment: Mapping[str, str]) -> bool:
    """Whether srun started this command on each node. A batch script or a shell is on one alone."""
    # The steps that such a shell starts inherit its SLURM_PTY_PORT, but not its terminal.
    is_shell = "SLURM_PTY_PORT" in environment and _has_terminal()
    if is_shell or int(environment.get("SLURM_STEP_ID", 0)) >= _FIRST_SPECIAL_STEP:
        return False
    has_step = "SLURM_STEP_NUM_NODES" in environment or "SLURM_STEP_NODELIST" in environment
    return has_step or environment.get("SLURM_NODEID", "0") != "0"


def node_count(environment: Mapping[str, str]) -> int:
    if not is_step(environment):
        return 1
    return int(environment.get("SLURM_STEP_NUM_NODES") or environment.get("SLURM_NNODES") or 1)


def list_hosts(environment: Mapping[str, str]) -> list[str]:
    """The step's machines in order: gpu[03-04,09],x is gpu03, gpu04, gpu09 and x."""
    listed = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "")
    return [host for word in re.findall(r"(?:[^,[]|\[[^]]*])+", listed) for host in _expand(word)]


def _expand(word: str) -> list[str]:
    if not (parts := re.fullmatch(r"([^[]*)\[([^]]*)](.*)", word)):
        return [word]
    names = []
    for span in parts[2].split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            names += _expand(f"{parts[1]}{number:0{len(first)}}{parts[3]}")
    return names


def port(environment: Mapping[str, str]) -> int:
    """The same on each node, and another for each step that may share the first one."""
    job, step = (int(environment.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
    return 20000 + (job + 101 * step) % 10000


def tasks_per_node(environment: Mapping[str, str]) -> int:
    """The most on any node. Slurm writes 4 tasks on two nodes and 3 on another as 4(x2),3."""
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE", "1") if is_step(environment) else "1"
    return max(int(count.partition("(")[0]) for count in counts.split(","))


def one_task_per_node(environment: Mapping[str, str], command: Sequence[str]) -> str:
    """The srun line that gives one task on each node what all of that node's tasks have now."""
    tasks = tasks_per_node(environment)
    cores = tasks * int(environment.get("SLURM_CPUS_PER_TASK", 1))
    has_gpus = any(name.startswith(("SLURM_GPUS", "SLURM_STEP_GPUS")) for name in environment)
    words = ["srun", "--nodes", node_count(environment), "--ntasks", node_count(environment)]
    words += ["--ntasks-per-node", 1, "--cpus-per-task", cores]
    words += ["--gpus-per-node", tasks] if has_gpus else []
    return shlex.join(map(str, [*words, *command, "--nproc", tasks]))
