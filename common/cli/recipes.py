"""Reading a recipe: a YAML file whose keys are settings."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from common import upgrade
from common.errors import UsageError
from common.settings import convert, get_spellings, suggest_nearest
from common.yaml_files import check_yaml_limits, read_settings

_INDENT_AND_KEY = re.compile(r"^[^\S\n]*([\w-]+:[^\S\n]*)?", re.MULTILINE)


def find_recipe(name: str, folder: Path) -> Path:
    """Return the recipe of that name in an app's `folder`, or else the file at that path."""
    known = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    path = known.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"--recipe {name} is neither a file nor one of: {', '.join(known)}.")
    return path


class _RecipeLoader(yaml.BaseLoader):
    """Leaves every value as text, for `convert`: YAML would read 1e-4 as a word and 010 as 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, and refuse a repeated key. YAML would silently keep its last value."""
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for key, count in Counter(keys).items():
            if count > 1:
                raise yaml.YAMLError(f"{key} is set twice")
        return super().construct_mapping(node, deep)


def read_recipe(schema: type, path: Path) -> dict[str, Any]:
    """Return a recipe's typed values by setting. `schema` is the app's dataclass of settings."""
    return convert_settings(schema, read_yaml(path), path)


def read_yaml(
    path: Path, *, first_of_several: bool = False, example: str = "epochs: 10"
) -> dict[str, Any]:
    """Return a YAML file's mapping. With `first_of_several`, later documents in it are ignored.

    `example` is a line that such a file may hold, for messages.
    """
    try:
        # Text that was copied from a web page has no-break spaces in its indents and after keys.
        text = _INDENT_AND_KEY.sub(lambda start: start[0].replace("\xa0", " "), read_settings(path))
        text = text.expandtabs(2)
        check_yaml_limits(text, path)
        if first_of_several:
            written = next(yaml.load_all(text, _RecipeLoader), None) or {}
        else:
            written = yaml.load(text, _RecipeLoader) or {}
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not written:
        raise UsageError(f"{path} is empty. Write lines such as {example!r} in it.")
    if not isinstance(written, dict):
        raise UsageError(f"{path} must hold lines such as {example!r}.")
    return written


def convert_settings(schema: type, written: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Turn the text `written` in the file `path` into typed values, by `schema`'s field names.

    An unknown key is refused, and so is a setting with two different values. Settings that no
    longer exist are dropped. The `expected` block, with the recipe's scores, is passed on as it is.
    """
    name_by_spelling = get_spellings(schema) | {"expected": "expected"}
    values: dict[str, Any] = {}
    for key, value in written.items():
        spelling = key.lower().replace("-", "_")
        if spelling in upgrade.RETIRED:
            continue
        if spelling not in name_by_spelling:
            raise UsageError(
                f"{path}: unknown key {key!r}.{suggest_nearest(spelling, name_by_spelling)}"
            )
        name = name_by_spelling[spelling]
        converted = value if name == "expected" else convert(schema, name, value, f"{path}: {key}")
        if name in values and values[name] != converted:
            raise UsageError(f"{path}: {name} is set twice, once as {key!r}. Keep one.")
        values[name] = converted
    return values
