"""Keeps released module paths and names importable. Each package lists its own in aliases.py."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any


class Aliases(MetaPathFinder, Loader):
    """`table` has `old: new` for a module, and `old.name: new.name [OLD=NEW...]` for a member.

    Paths are below `package`. OLD=NEW stands for a parameter that has been renamed as well.
    """

    def __init__(self, package: str, table: Mapping[str, str]) -> None:
        self.package, self.table = package, table
        self.modules = {f"{package}.{old.partition('.')[0]}" for old in table}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        if name.partition(".")[2] in self.table:
            return ModuleSpec(name, self)
        spec: Any = PathFinder.find_spec(name, path)  # the module stayed, and a member did not
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: load(self._with_old_names(module, name))
        return spec  # type: ignore[no-any-return]

    def exec_module(self, module: ModuleType) -> None:
        moved = import_module(f"{self.package}.{self.table[module.__name__.partition('.')[2]]}")
        sys.modules[module.__name__] = self._with_old_names(moved, module.__name__)

    def _with_old_names(self, module: ModuleType, old_path: str) -> ModuleType:
        def find(name: str) -> Any:
            if not (entry := self.table.get(f"{old_path.partition('.')[2]}.{name}")):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            path, *renamed = entry.split()
            home, _, member = f"{self.package}.{path}".rpartition(".")
            found = getattr(import_module(home), member)
            return (
                _with_old_parameters(found, dict(p.split("=") for p in renamed))
                if renamed
                else found
            )

        vars(module)["__getattr__"] = find
        return module


def _with_old_parameters(function: Callable[..., Any], new_names: dict[str, str]) -> Any:
    old_names, current = {new: old for old, new in new_names.items()}, inspect.signature(function)
    parameters = [p.replace(name=old_names.get(n, n)) for n, p in current.parameters.items()]
    signature = current.replace(parameters=parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if ranks := given.get("ranks"):  # it may be a program's own, with only the released methods
            methods = {"all_reduce_sum": ranks.sum, "info": ranks.say}
            given["ranks"] = SimpleNamespace(rank=ranks.rank, size=ranks.size, **methods)
        return function(**{new_names.get(name, name): value for name, value in given.items()})

    vars(call)["__signature__"] = signature
    return call
