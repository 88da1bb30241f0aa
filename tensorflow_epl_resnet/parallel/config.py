"""EPL's configuration keys. `a.b` can also be given as the variable EPL_A_B; code wins."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from common.errors import UsageError
from tensorflow_epl_resnet.config import SCHEDULES


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(map(repr, choices))}")
        return text

    return read


def _truth(text: str) -> bool:
    return _one_of("true", "false", "1", "0")(text) in ("true", "1")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ValueError("a whole number from 1 up")
    return int(text)


def _scale(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number above 0")


_KEYS: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "gradient_checkpoint.type": ("", _one_of("", "auto", "collection")),
    "amp.level": ("", _one_of("", "o1")),
    "amp.loss_scale": ("dynamic", lambda text: text if text == "dynamic" else _scale(text)),
    "amp.debug_log": (False, _truth),
    "amp.dtype": ("float16", _one_of("float16", "bfloat16")),
    "zero.level": ("", _one_of("", "v0", "v1")),
    "pipeline.num_micro_batch": (1, _count),
    "pipeline.strategy": ("preferbackward", _one_of(*(name.lower() for name in SCHEDULES))),
    "pipeline.num_stages": (1, lambda text: 1 if text in ("-1", "0") else _count(text)),
    "auto.auto_parallel": (False, _truth),
    "communication.fp16": (False, _truth),
    "communication.fp16_scale": (128.0, _scale),
    "communication.max_splits": (5, _count),
    "communication.gradients_reduce_method": ("mean", _one_of("mean", "sum")),
}
# These only tune how EPL reaches the same numbers.
_UNUSED = (
    "cluster.colocate_split_and_replicate",
    "cluster.device_place_prefer_intra_node",
    "cluster.run_visible_devices",
    "communication.num_communicators",
    "communication.sparse_as_dense",
    "gradient_checkpoint.check_gradients",
    "gradient_checkpoint.end_taskgraph",
    "optimizer.num_apply_group",
)
# These have one value here, for that reason.
_FIXED = {
    "offload.level": ("", "weights stay on their device. Use stages, ZeRO or split"),
    "communication.clip_after_allreduce": ("true", "Keras clips the reduced gradient"),
    **dict.fromkeys(
        ("io.slicing", "io.drop_last_files", "io.unbalanced_io_slicing"),
        ("false", "give each copy of the model its own batches"),
    ),
}


class Config(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = {key: default for key, (default, _) in _KEYS.items()}
        by_variable = {
            "EPL_" + key.replace(".", "_").upper(): key for key in (*_KEYS, *_UNUSED, *_FIXED)
        }
        self.unused: list[str] = []
        for name, text in os.environ.items():
            if name.startswith("EPL_"):
                self._set(by_variable.get(name), name, text)
        for key, value in (values or {}).items():
            self._set(key, key, value)

    def _set(self, key: str | None, name: str, value: Any) -> None:
        text = "" if value is None else str(value).strip().lower()
        if key in _UNUSED:
            self.unused.append(name)
        elif key in _FIXED:
            if text != _FIXED[key][0]:
                raise UsageError(f"{name} is not implemented as {value!r}: {_FIXED[key][1]}.")
        elif key not in _KEYS:
            raise UsageError(f"{name} is not one of the keys: {', '.join(_KEYS)}.")
        else:
            try:
                self._values[key] = _KEYS[key][1](text)
            except ValueError as error:
                raise UsageError(f"{name} takes {error}, not {value!r}.") from None

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Any:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
