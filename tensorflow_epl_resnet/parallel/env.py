"""The process's configuration and cluster, and the strategy under which layers are made."""

from typing import Any, ClassVar

import keras

from common.errors import UsageError
from tensorflow_epl_resnet.parallel.cluster import Cluster
from tensorflow_epl_resnet.parallel.config import Config


class Strategy:
    """Use it in a `with` statement, or give it to `set_default_strategy`."""

    def __init__(self, splits: bool) -> None:
        self.splits, self.was_used = splits, False

    def __enter__(self) -> "Strategy":
        Env.get().strategies.append(self)
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        Env.get().strategies.pop()
        if self.splits and not (self.was_used or failure):
            raise UsageError("split divides a Classifier alone, and none was made under it.")


class Env:
    current: ClassVar["Env | None"] = None

    def __init__(self, config: Config, cluster: Cluster) -> None:
        self.config, self.cluster = config, cluster
        self.strategies = [Strategy(splits=False)]  # the default, then the open scopes

    @classmethod
    def get(cls) -> "Env":
        if cls.current is None:
            raise UsageError("call init() first, before TensorFlow runs anything.")
        return cls.current

    def info(self, text: str) -> None:
        if self.cluster.worker_index == 0:
            print(text, flush=True)


def init(config: Config | None = None, timeout: float = 600) -> None:
    """Join the other workers within `timeout` seconds. A later call only changes the keys."""
    config = config or Config()
    Env.current = Env(config, Env.current.cluster if Env.current else Cluster(timeout))
    policy = f"mixed_{config['amp.dtype']}" if config["amp.level"] else "float32"
    keras.config.set_dtype_policy(policy)


def _check(name: str, device_count: int | None, *allowed: int) -> None:
    if device_count not in (None, *allowed):
        counts = " or ".join(map(str, sorted(set(allowed))))
        raise UsageError(f"{name}({device_count}) is not implemented; here it takes {counts}.")


def replicate(device_count: int | None = None) -> Strategy:
    """A copy on each worker. As in EPL, the count is 1, or all devices beside a `split`."""
    _check("replicate", device_count, 1, Env.get().cluster.total_gpu_num)
    return Strategy(splits=False)


def split(device_count: int | None = None) -> Strategy:
    """A slice of the classes on each worker."""
    _check("split", device_count, Env.get().cluster.total_gpu_num)
    return Strategy(splits=True)


def set_default_strategy(strategy: Strategy) -> None:
    if strategy.splits:
        raise UsageError("the default strategy is replicate. Use split in a with statement.")
    Env.get().strategies[0] = strategy
