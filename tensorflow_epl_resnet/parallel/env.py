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
    """What `replicate` and `split` return: how the layers made under it are spread over workers.

    Use it in a `with` statement, or give it to `set_default_strategy`.
    """

    _creation_counter = itertools.count()

    def __init__(self, *, is_split: bool, is_stage: bool = False, name: str | None = None) -> None:
        self.is_split = is_split
        self.is_stage = is_stage  # whether its layers form one stage of a pipeline
        self.name = name
        self.creation_index = next(self._creation_counter)  # gives the order of the stages
        self.has_classifier = False  # set by a Classifier that is made under it

    def __enter__(self) -> "Strategy":
        Env.get().strategies.append(self)
        return self

    def __exit__(self, exception_type: Any, *_: Any) -> None:
        Env.get().strategies.pop()
        if exception_type is None and self.is_split and not self.has_classifier:
            raise UsageError("split divides a Classifier alone, and none was made under it.")


class Env:
    """The state that `init` sets up, one for the process."""

    current: ClassVar["Env | None"] = None

    def __init__(self, config: Config, cluster: Cluster) -> None:
        self.config = config
        self.cluster = cluster
        self.strategies = [Strategy(is_split=False)]  # the default, then the open `with` scopes

    @classmethod
    def get(cls) -> "Env":
        if cls.current is None:
            raise UsageError("call init() first, before TensorFlow runs anything.")
        return cls.current

    @property
    def current_strategy(self) -> Strategy:
        return self.strategies[-1]

    def info(self, text: str) -> None:
        """Print on the first worker only."""
        if self.cluster.worker_index == 0:
            print(text, flush=True)


strategy_of_layer: WeakKeyDictionary[Any, Strategy] = WeakKeyDictionary()


@functools.cache  # so that Keras is patched once
def _record_strategies_of_new_layers() -> None:
    """Patch Keras so that each new layer is entered in `strategy_of_layer`.

    Keras has no hook for a new layer, and it may build the weights after the scope has ended.
    """
    original_new = keras.layers.Layer.__new__

    def new_and_record(*args: Any, **kwargs: Any) -> Any:
        strategy = Env.get().current_strategy
        layer = original_new(*args, **kwargs)
        strategy_of_layer[layer] = strategy
        return layer

    keras.layers.Layer.__new__ = staticmethod(new_and_record)


def init(config: Config | None = None, timeout: float = 600) -> None:
    """Make `config` this process's configuration, and set Keras's precision by it.

    The first call also joins the other workers, within `timeout` seconds.
    """
    if config is None:
        config = Config()
    previous = Env.current
    cluster = previous.cluster if previous else Cluster(timeout)
    Env.current = Env(config, cluster)

    already_reported = previous.config.unused if previous else []
    if config.unused and config.unused != already_reported:
        Env.current.info(f"Unused, since they change no number: {', '.join(config.unused)}")
    _record_strategies_of_new_layers()
    policy = f"mixed_{config['amp.dtype']}" if config["amp.level"] else "float32"
    keras.config.set_dtype_policy(policy)


def replicate(device_count: int | None = None, name: str | None = None) -> Strategy:
    """Return the strategy of data parallelism, in which each worker has its layers whole.

    With a `device_count` of 1 or None, the layers made under it form one stage, so several such
    strategies make a pipeline. With the number of all devices, it begins no stage.
    """
    _check_device_count("replicate", device_count, allowed={1, Env.get().cluster.total_gpu_num})
    return Strategy(is_split=False, is_stage=device_count in (None, 1), name=name)


def split(device_count: int | None = None, name: str | None = None) -> Strategy:
    """Return the strategy under which each worker holds a slice of a `Classifier`'s classes."""
    _check_device_count("split", device_count, allowed={Env.get().cluster.total_gpu_num})
    return Strategy(is_split=True, name=name)


def set_default_strategy(strategy: Strategy) -> None:
    """Set the strategy of the layers that are made from now on outside any `with` scope."""
    if strategy.is_split:
        raise UsageError("the default strategy is replicate. Use split in a with statement.")
    Env.get().strategies[0] = strategy


def _check_device_count(function_name: str, device_count: int | None, allowed: set[int]) -> None:
    """Refuse a `device_count` that is given to `replicate` or `split` and is not `allowed`."""
    if device_count is not None and device_count not in allowed:
        counts = " or ".join(str(count) for count in sorted(allowed))
        raise UsageError(
            f"{function_name}({device_count}) is not implemented; here it takes {counts}."
        )
