"""The loader processes: how many there are, and how they end."""

import math
import os
import shutil
import signal
import sys
import tempfile
import threading

from common import watchdog
from common.errors import UsageError
from common.signals import FROM_A_SCHEDULER
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.process_group import ProcessGroup

BATCHES_AHEAD = 2  # per worker
_MOST_DEFAULT_WORKERS = 32
_LONGEST_TMPDIR = 70  # multiprocessing adds 32 bytes, and a socket's path has at most 103


def start_worker(_number: int) -> None:
    """Set up a loader process so that it ends with its parent, and only then."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
    watchdog.die_with_parent()
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, FROM_A_SCHEDULER)
        threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()


def _exit_when_the_parent_says() -> None:
    """Exit on a signal from the parent, and ignore those of other senders.

    Slurm signals every process of a job, and the rank needs its batches until it has saved.
    """
    while signal.sigwaitinfo(FROM_A_SCHEDULER).si_pid != os.getppid():
        pass
    os._exit(0)


def _check_shared_memory(config: Config, workers: int, ranks: int) -> None:
    """Refuse if /dev/shm cannot hold the batches of that many `workers` for each of the `ranks`."""
    batch_bytes = config.batch_size * 3 * config.image_size**2
    needed_by_rank = workers * (BATCHES_AHEAD + 1) * batch_bytes
    needed = ranks * needed_by_rank
    usage = shutil.disk_usage("/dev/shm")
    # The other ranks may have taken their part already, so only this one's must still be free.
    if needed > usage.total or needed_by_rank > usage.free:
        raise UsageError(
            f"{ranks * workers} loader processes need {needed // 2**20} MB of shared memory, and "
            f"{usage.free // 2**20} are free. Enlarge /dev/shm (docker run --shm-size "
            f"{math.ceil((needed + usage.used) / 2**30)}g), or lower --workers."
        )


def count_workers(config: Config, group: ProcessGroup) -> int:
    """Return the number of loader processes: by default none on a CPU, whose cores all train.

    Refuse a number that the shared memory or the temporary folder would not allow.
    """
    if config.workers:
        processes = config.workers
    elif group.device.kind == "cpu":
        processes = 1
    else:
        processes = min(group.cores, _MOST_DEFAULT_WORKERS)
    count = processes - 1  # one of them is the rank itself
    if sys.platform == "linux":
        _check_shared_memory(config, count, group.ranks_on_machine)
    if count and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR:
        raise UsageError(
            f"loader processes need a TMPDIR of at most {_LONGEST_TMPDIR} bytes for their sockets. "
            "Set a shorter one, or pass --workers 1."
        )
    return count
