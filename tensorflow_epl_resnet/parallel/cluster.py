"""Joining the workers that TF_CONFIG names."""

import json
import os
import subprocess
import sys
from typing import Any

import tensorflow as tf

from common.errors import RunError, UsageError
from tensorflow_epl_resnet.parallel.collectives import Group

_MAX_CAUSE_LENGTH = 200  # characters of TensorFlow's message that an error quotes

# TensorFlow waits for ever and holds the interpreter's lock, so only another process can end it.
# This one kills its parent unless its input is closed in time. Arguments: seconds, a message.
_WATCHDOG_SCRIPT = """
import os, select, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not select.select([sys.stdin], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), signal.SIGKILL)
"""


class Cluster(Group):
    """All workers. Each has one device: its first visible GPU, or else its CPU."""

    gpu_num_per_worker = 1  # like total_gpu_num, a name of EPL's

    def __init__(self, timeout: float) -> None:
        """Read TF_CONFIG, and wait up to `timeout` seconds for any other workers."""
        worker_index, worker_count = _read_tf_config()
        self.total_gpu_num = worker_count
        self._subgroups: dict[int, Group] = {}
        device = ""
        if worker_count > 1:
            # The strategy only connects the workers. Variables stay outside its scope.
            self._strategy = _join_workers(timeout)
            device = self._strategy.extended.worker_devices[0]
        super().__init__(key=0, index=worker_index, size=worker_count, device=device)

    def get_subgroup(self, members: range) -> Group:
        """Return the group of the workers with the indices `members`, which include this one.

        Each group needs a key of its own, on which all members agree without talking. The members
        are either two neighbours (a step of 1 or -1, which make two groups) or every n-th worker.
        So the range's start and step identify the group, and `step_code` makes the step a number
        from 0 up.
        """
        if members.step == -1:
            step_code = 0
        elif members.step == 1:
            step_code = 1
        else:
            step_code = members.step + 2
        key = 1 + step_code * self.worker_num + members.start  # 0 is the cluster's key
        if key not in self._subgroups:
            index = members.index(self.worker_index)
            self._subgroups[key] = Group(key, index, len(members), self._device)
        return self._subgroups[key]


def _read_tf_config() -> tuple[int, int]:
    """Return this worker's index and the number of workers. A chief counts as the first."""
    if not os.environ.get("TF_CONFIG"):
        return 0, 1
    try:
        tf_config = json.loads(os.environ["TF_CONFIG"])
        jobs = tf_config["cluster"]
        task = tf_config["task"]
        addresses = [*jobs.get("chief", ()), *jobs.get("worker", ())]
        if len(set(addresses)) < sum(len(job) for job in jobs.values()):
            raise ValueError("an address comes twice, or a job is neither chief nor worker")
        index_in_job = int(task["index"])
        if index_in_job < 0:
            raise ValueError("the index is negative")
        address = jobs[task["type"]][index_in_job]
        return addresses.index(address), len(addresses)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            'TF_CONFIG must be {"cluster": {"worker": ["HOST:PORT", ...]}, "task": {"type": '
            '"worker", "index": N}}, with different addresses and N from 0. Mend or unset it.'
        ) from error


def _join_workers(timeout: float) -> Any:
    """Start TensorFlow's server, wait for the other workers, and return the strategy.

    A child process ends this one if the workers have not all arrived after `timeout` seconds.
    """
    timeout_message = (
        f"error: not every worker arrived in {timeout:g} s. Start each index of TF_CONFIG once."
    )
    watchdog = [sys.executable, "-I", "-c", _WATCHDOG_SCRIPT, str(timeout), timeout_message]
    try:
        with subprocess.Popen(watchdog, stdin=subprocess.PIPE):
            return tf.distribute.MultiWorkerMirroredStrategy()
    except tf.errors.OpError as error:
        cause = error.message.splitlines()[0][:_MAX_CAUSE_LENGTH]
        raise RunError(f"cannot join the other workers ({cause}). Check TF_CONFIG.") from error
    except RuntimeError as error:
        if "program startup" not in str(error):  # TensorFlow has no class for this error
            raise
        raise UsageError("call init() before making any tensor, layer or optimiser.") from error
