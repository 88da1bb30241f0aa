"""The process's configuration and cluster, and the strategy under which layers are made."""

import functools
import itertools
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import keras

from common.errors import UsageError
from tensorflow_epl_resnet.parallel.cluster import Cluster
from tensorflow_epl_resnet.parallel.config import Config


class Strategy:
    """Use it in a `with` statement, or give it to `set_default_strategy`."""

    _numbers = itertools.count()

    def __init__(self, splits: bool, is_stage: bool = False, name: str | None = None) -> None:
        self.splits, self.is_stage, self.was_used = splits, is_stage, False
        self.number, self.name = next(self._numbers), name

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


made_under: WeakKeyDictionary[Any, Strategy] = WeakKeyDictionary()  # of each layer


@functools.cache
def _watch_layers() -> None:
    """Keras has no hook for a new layer, and it may build the weights outside the scope."""
    original = keras.layers.Layer.__new__

    def noted(*args: Any, **kwargs: Any) -> Any:
        made_under[layer := original(*args, **kwargs)] = Env.get().strategies[-1]
        return layer

    keras.layers.Layer.__new__ = staticmethod(noted)


def init(config: Config | None = None, timeout: float = 600) -> None:
    """Join the other workers within `timeout` seconds. A later call only changes the keys."""
    config = config or Config()
    before = Env.current
    Env.current = Env(config, before.cluster if before else Cluster(timeout))
    if config.unused and not (before and before.config.unused == config.unused):
        Env.current.info(f"Unused, since they change no number: {', '.join(config.unused)}")
    _watch_layers()
    policy = f"mixed_{config['amp.dtype']}" if config["amp.level"] else "float32"
    keras.config.set_dtype_policy(policy)


def _check(name: str, device_count: int | None, *allowed: int) -> None:
    if device_count not in (None, *allowed):
        counts = " or ".join(map(str, sorted(set(allowed))))
        raise UsageError(f"{name}({device_count}) is not implemented; here it takes {counts}.")


def replicate(device_count: int | None = None, name: str | None = None) -> Strategy:
    """With a count of 1, a stage of a pipeline or the whole model. With all devices, no stage."""
    _check("replicate", device_count, 1, Env.get().cluster.total_gpu_num)
    return Strategy(splits=False, is_stage=device_count in (None, 1), name=name)


def split(device_count: int | None = None, name: str | None = None) -> Strategy:
    """A slice of the classes on each worker."""
    _check("split", device_count, Env.get().cluster.total_gpu_num)
    return Strategy(splits=True, name=name)


def set_default_strategy(strategy: Strategy) -> None:
    if strategy.splits:
        raise UsageError("the default strategy is replicate. Use split in a with statement.")
    Env.get().strategies[0] = strategy
