"""Typed records of the JSON files that a run stores.

A record is a frozen dataclass whose fields are the keys of a JSON object. Reading checks each
value against its field's type. A key may be absent only if its field has a default.

A file can have keys that only one app knows. The app declares them as a *part*, which is a plain
dataclass, and reads that from the record:

    @dataclass(frozen=True)
    class TeacherPart:
        first_epoch: int
        teacher_sha256: str | None = None

    first_epoch = manifest.read_part(TeacherPart).first_epoch
    details |= dataclasses.asdict(TeacherPart(first_epoch=3))  # to store it

A field's type is str, int, float, bool, None, Any, another dataclass, or a union, list, tuple or
dict of these.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from common.errors import UsageError

Part = TypeVar("Part")


class DamagedError(UsageError):
    """A stored file is missing, has been changed, or lacks something that it must have."""


@dataclass(frozen=True, kw_only=True)
class Record:
    # The whole JSON object, also the keys that have no field. Rewriting a file starts from this.
    stored: Mapping[str, Any] = field(repr=False)
    path: Path = field(compare=False)  # of the file, for messages
    _parts: dict[type, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def read(cls, stored: Mapping[str, Any], path: Path) -> Self:
        """Return the record of a JSON object from the file `path`, or raise DamagedError."""
        guarded = _guard(stored, path)
        record: Self = _build(cls, guarded, path, given={"stored": guarded, "path": path})
        return record

    def read_part(self, part_type: type[Part]) -> Part:
        """Return the dataclass `part_type`, filled from the stored keys that it declares.

        Their types are checked at the first call, and later calls return the same object.
        """
        if part_type not in self._parts:
            self._parts[part_type] = _build(part_type, self.stored, self.path, given={})
        part: Part = self._parts[part_type]
        return part

    def add(self, entries: Mapping[str, Any]) -> Self:
        """Return a copy in which these keys are added or replaced."""
        return self.read({**self.stored, **entries}, self.path)


def _make_error(path: Path, problem: str) -> DamagedError:
    return DamagedError(f"{path.parent} is damaged: {path.name} {problem}.")


class _StoredObject(dict[str, Any]):
    """A JSON object of a stored file. Asking it for an absent key raises DamagedError."""

    path = Path()

    def __missing__(self, key: str) -> NoReturn:
        raise _make_error(self.path, f"has no {key!r}")


def _guard(value: Any, path: Path) -> Any:
    """Return a copy of a JSON value in which every object is a `_StoredObject`.

    So a key that is absent raises an error that names the file `path`, and no KeyError.
    """
    if isinstance(value, list):
        return [_guard(item, path) for item in value]
    if not isinstance(value, Mapping):
        return value
    guarded = _StoredObject({key: _guard(item, path) for key, item in value.items()})
    guarded.path = path
    return guarded


class _WrongTypeError(Exception):
    """A value does not have its field's type."""


_find_field_types = functools.cache(typing.get_type_hints)


def _build(cls: Any, stored: Mapping[str, Any], path: Path, given: Mapping[str, Any]) -> Any:
    """Make a dataclass from a JSON object. The `given` fields do not come from that object."""
    values = dict(given)
    for declared in dataclasses.fields(cls):
        name = declared.name
        if name in given or not declared.init:
            continue
        if name in stored:
            try:
                values[name] = _convert(stored[name], _find_field_types(cls)[name], path)
            except _WrongTypeError:
                raise _make_error(path, f"has an invalid {name!r}") from None
        elif not _has_default(declared):
            raise _make_error(path, f"has no {name!r}")
    return cls(**values)


def _has_default(declared: dataclasses.Field[Any]) -> bool:
    missing = dataclasses.MISSING
    return declared.default is not missing or declared.default_factory is not missing


def _convert(value: Any, expected: Any, path: Path) -> Any:
    """Return a JSON value as the `expected` type, or raise `_WrongTypeError`.

    `path` is the file that holds the value, for messages.
    """
    container = typing.get_origin(expected)
    item_types = typing.get_args(expected)
    if expected is Any:
        return value
    if container in (types.UnionType, typing.Union):
        return _convert_to_any_of(value, item_types, path)
    if container is dict and isinstance(value, dict):
        value_type = item_types[1]  # of dict[str, value_type]
        entries = _StoredObject({key: _convert(value[key], value_type, path) for key in value})
        entries.path = path
        return entries
    if container is list and isinstance(value, list | tuple):
        return [_convert(item, item_types[0], path) for item in value]
    if container is tuple and isinstance(value, list | tuple):
        return _convert_to_tuple(value, item_types, path)
    if dataclasses.is_dataclass(expected) and isinstance(value, dict):
        return _build(expected, value, path, given={})
    if container is None and _is_scalar_of_type(value, expected):
        return value
    raise _WrongTypeError


def _convert_to_any_of(value: Any, alternatives: tuple[Any, ...], path: Path) -> Any:
    """Return a JSON value as the first type of a union that fits it."""
    for alternative in alternatives:
        try:
            return _convert(value, alternative, path)
        except _WrongTypeError:
            continue
    raise _WrongTypeError


def _convert_to_tuple(items: Any, item_types: tuple[Any, ...], path: Path) -> tuple[Any, ...]:
    """Return a JSON list as a tuple, for a type such as tuple[int, ...] or tuple[int, str]."""
    if item_types[-1] is Ellipsis:
        return tuple(_convert(item, item_types[0], path) for item in items)
    if len(items) != len(item_types):
        raise _WrongTypeError
    pairs = zip(items, item_types, strict=True)
    return tuple(_convert(item, item_type, path) for item, item_type in pairs)


def _is_scalar_of_type(value: Any, expected: type) -> bool:
    if isinstance(value, bool):  # which Python would also take for an int
        return expected is bool
    if expected is float:  # JSON has one kind of number, so a float may be stored as 37
        return isinstance(value, int | float)
    return isinstance(value, expected)
