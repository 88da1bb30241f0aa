"""Lists a release's public interface. In a checkout of that release, run this file:

python PATH/TO/interface.py > PATH/TO/COMMIT.txt

A line is `MODULE NAME [PARAMETER...]`, where = marks a default, or `flag APP COMMAND FLAG DEFAULT`.
"""

import ast
import importlib
import sys
from pathlib import Path


def assigned(node):
    """The names, and the attributes of self, that a statement assigns to."""
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    for part in (part for target in targets if target for part in ast.walk(target)):
        if isinstance(getattr(part, "ctx", None), ast.Store):
            if isinstance(part, ast.Name):
                yield part.id
            elif isinstance(part, ast.Attribute) and getattr(part.value, "id", "") == "self":
                yield f"self.{part.attr}"


def instance_attributes(tree):
    names = (name for node in ast.walk(tree) for name in assigned(node))
    return {name.removeprefix("self.") for name in names if name.startswith("self.")}


def parameters(function):
    given = function.args
    required = len(given.args) - len(given.defaults)
    names = [argument.arg + "=" * (place >= required) for place, argument in enumerate(given.args)]
    names += ["*"] * bool(given.kwonlyargs)
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    return names + [argument.arg + "=" * (default is not None) for argument, default in pairs]


def members(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, parameters(node)
        elif isinstance(node, ast.ClassDef):
            fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
            marks = " ".join(map(ast.unparse, (*node.decorator_list, *node.bases)))
            is_record = "dataclass" in marks or "NamedTuple" in marks
            fields = [f for f in fields if is_record and "init=False" not in ast.unparse(f)]
            keywords = ["*"] if node.name.endswith("Config") and "dataclass" in marks else []
            yield node.name, keywords + [f.target.id + "=" * bool(f.value) for f in fields]
            if not node.name.startswith("_"):
                yield from members(node.body, f"{node.name}.")
                yield from ((f"{node.name}.{n}", []) for n in sorted(instance_attributes(node)))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and "setting(" not in ast.unparse(node):
            yield from ((prefix + name, []) for name in assigned(node))


def is_public(name):
    return all(not part.startswith("_") or part.endswith("__") for part in name.split("."))


def flags(app):
    """Each command's flags, with their defaults."""
    schema = importlib.import_module(f"{app}.config").Config
    rules = importlib.import_module("common.settings").rules(schema)
    for command, groups in importlib.import_module(f"{app}.arguments").GROUPS.items():
        for name, rule in rules.items():
            if rule.group in groups.split():
                default = str(getattr(schema, name)).replace(" ", "")
                yield from (f"{command} {flag} {default}" for flag in (name, *rule.aliases))


def main():
    sys.path.insert(0, "")
    apps = sorted(run.parent.name for run in Path().glob("*/run.sh"))
    for package in ("common", *apps):
        for file in sorted(Path(package).rglob("*.py")):
            module = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
            print(module, "__name__")
            for name, names in members(ast.parse(file.read_text()).body):
                if is_public(name):
                    print(module, name, *names)
    for app in apps:
        print(*(f"flag {app} {line}" for line in flags(app)), sep="\n")


if __name__ == "__main__":
    main()
