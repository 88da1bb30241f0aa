"""EPL's configuration keys. `a.b` can also be given as the variable EPL_A_B; code wins."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from common.errors import UsageError
from tensorflow_epl_resnet.config import PIPELINE_SCHEDULES, name_epl_variable

# A parser takes lower-case text. Its ValueError says what it accepts, to follow "KEY takes".
_Parser = Callable[[str], Any]


class _Key(NamedTuple):
    default: Any
    parse: _Parser


class _FixedKey(NamedTuple):
    """A key of EPL's of which only one value is implemented."""

    value: str
    reason: str


def _make_choice_parser(*choices: str) -> _Parser:
    """Return a parser that accepts only these texts."""

    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(map(repr, choices))}")
        return text

    return parse


def _parse_boolean(text: str) -> bool:
    parse_choice = _make_choice_parser("true", "false", "1", "0")
    return parse_choice(text) in ("true", "1")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ValueError("a whole number from 1 up")
    return int(text)


def _parse_stage_count(text: str) -> int:
    if text in ("-1", "0"):  # EPL's ways to ask for no pipeline
        return 1
    return _parse_count(text)


def _parse_positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError("a number above 0") from None
    if not 0 < number < math.inf:
        raise ValueError("a number above 0")
    return number


def _parse_loss_scale(text: str) -> float | str:
    return text if text == "dynamic" else _parse_positive_number(text)


_KEYS = {
    "gradient_checkpoint.type": _Key("", _make_choice_parser("", "auto", "collection")),
    "amp.level": _Key("", _make_choice_parser("", "o1")),
    "amp.loss_scale": _Key("dynamic", _parse_loss_scale),
    "amp.debug_log": _Key(default=False, parse=_parse_boolean),
    "amp.dtype": _Key("float16", _make_choice_parser("float16", "bfloat16")),
    "zero.level": _Key("", _make_choice_parser("", "v0", "v1")),
    "pipeline.num_micro_batch": _Key(1, _parse_count),
    "pipeline.strategy": _Key(
        "preferbackward", _make_choice_parser(*(name.lower() for name in PIPELINE_SCHEDULES))
    ),
    "pipeline.num_stages": _Key(1, _parse_stage_count),
    "auto.auto_parallel": _Key(default=False, parse=_parse_boolean),
    "communication.fp16": _Key(default=False, parse=_parse_boolean),
    "communication.fp16_scale": _Key(128.0, _parse_positive_number),
    "communication.max_splits": _Key(5, _parse_count),
    "communication.gradients_reduce_method": _Key("mean", _make_choice_parser("mean", "sum")),
}
# These tune EPL's speed and do not affect the result. They are accepted and reported.
_UNUSED_KEYS = (
    "cluster.colocate_split_and_replicate",
    "cluster.device_place_prefer_intra_node",
    "cluster.run_visible_devices",
    "communication.num_communicators",
    "communication.sparse_as_dense",
    "gradient_checkpoint.check_gradients",
    "gradient_checkpoint.end_taskgraph",
    "optimizer.num_apply_group",
)
_NO_INPUT_SLICING = _FixedKey("false", "give each copy of the model its own batches")
_FIXED_KEYS = {
    "offload.level": _FixedKey("", "weights stay on their device. Use stages, ZeRO or split"),
    "communication.clip_after_allreduce": _FixedKey("true", "Keras clips the reduced gradient"),
    "io.slicing": _NO_INPUT_SLICING,
    "io.drop_last_files": _NO_INPUT_SLICING,
    "io.unbalanced_io_slicing": _NO_INPUT_SLICING,
}


class Config(Mapping[str, Any]):
    """The value of each key: from `values`, or else its EPL_* variable, or else its default."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = {name: key.default for name, key in _KEYS.items()}
        self.unused: list[str] = []  # the given keys and variables that have no effect here

        all_keys = (*_KEYS, *_UNUSED_KEYS, *_FIXED_KEYS)
        key_of_variable = {name_epl_variable(key): key for key in all_keys}
        for variable, text in os.environ.items():
            if variable.startswith("EPL_"):
                self._set(key_of_variable.get(variable), text, given_as=variable)
        for key, value in (values or {}).items():
            self._set(key, value, given_as=key)

    def _set(self, key: str | None, value: Any, given_as: str) -> None:
        """Check the value of a key, and store it if the key has an effect.

        `key` is None for an unknown variable. Messages use `given_as`, the name that the user
        wrote.
        """
        text = "" if value is None else str(value).strip().lower()
        if key in _KEYS:
            try:
                self._values[key] = _KEYS[key].parse(text)
            except ValueError as error:
                raise UsageError(f"{given_as} takes {error}, not {value!r}.") from None
        elif key in _UNUSED_KEYS:
            self.unused.append(given_as)
        elif key in _FIXED_KEYS:
            fixed = _FIXED_KEYS[key]
            if text != fixed.value:
                raise UsageError(f"{given_as} is not implemented as {value!r}: {fixed.reason}.")
        else:
            raise UsageError(f"{given_as} is not one of the keys: {', '.join(_KEYS)}.")

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
