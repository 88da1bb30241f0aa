"""EPL's configuration keys. `a.b` can also be given as the variable EPL_A_B; code wins."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from common.errors import UsageError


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
    "communication.fp16": (False, _truth),
    "communication.fp16_scale": (128.0, _scale),
    "communication.max_splits": (5, _count),
    "communication.gradients_reduce_method": ("mean", _one_of("mean", "sum")),
    "cluster.colocate_split_and_replicate": (True, lambda text: bool(_one_of("true", "1")(text))),
}


class Config(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = {key: default for key, (default, _) in _KEYS.items()}
        by_variable = {"EPL_" + key.replace(".", "_").upper(): key for key in _KEYS}
        for name, text in os.environ.items():
            if name.startswith("EPL_"):
                self._set(by_variable.get(name), name, text)
        for key, value in (values or {}).items():
            self._set(key, key, value)

    def _set(self, key: str | None, name: str, value: Any) -> None:
        if key is None or key not in _KEYS:
            raise UsageError(f"{name} is not implemented. The keys are: {', '.join(_KEYS)}.")
        try:
            self._values[key] = _KEYS[key][1]("" if value is None else str(value).strip().lower())
        except ValueError as error:
            raise UsageError(f"{name} takes {error}, not {value!r}.") from None

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Any:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
